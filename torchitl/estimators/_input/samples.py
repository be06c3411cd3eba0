"""Continuous samples, held as C-contiguous float64 arrays `(d, N)`: one row per coordinate."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from torchitl.estimators._input.arrays import (
    EXACT_INTEGERS,
    as_columns,
    as_reals,
    check_equal,
    check_finite,
    check_paired,
    check_present,
    in_order_of,
)
from torchitl.estimators._input.times import as_times, common_tick


def as_sample(name: str, values: Any) -> np.ndarray:
    """A `(d, N)` sample. It may be shifted, and may share memory with the input."""
    return _stack([as_floats({name: column})[0] for column in as_columns(name, values)])


def as_scalars(name: str, values: Any) -> np.ndarray:
    """A `(1, N)` sample, for the estimators that work in one dimension only."""
    sample = as_sample(name, values)
    if len(sample) != 1:
        raise ValueError(f"{name} must have shape (N,) or (N, 1), got {sample.T.shape}")
    return sample


def as_paired_samples(x: Any, y: Any) -> tuple[np.ndarray, np.ndarray]:
    """Two samples whose i-th points were observed together."""
    first, second = as_sample("x", x), as_sample("y", y)
    check_paired({"x": first[0], "y": second[0]}, x, y)
    return first, second


def as_samples_of_one_space(named: Mapping[str, Any]) -> list[np.ndarray]:
    """Samples of one dimension that keep their positions relative to each other."""
    labels = getattr(next(iter(named.values())), "columns", None)
    columns = {
        name: as_columns(name, in_order_of(name, each, labels)) for name, each in named.items()
    }
    check_equal({name: len(each) for name, each in columns.items()}, "number of dimensions")
    shifted = [
        as_floats(dict(zip(named, group, strict=True)))
        for group in zip(*columns.values(), strict=True)
    ]
    return [_stack(list(sample)) for sample in zip(*shifted, strict=True)]


def as_floats(named: Mapping[str, np.ndarray]) -> list[np.ndarray]:
    """Finite float64 arrays. Huge integers, such as timestamps, move to a common origin."""
    for name, array in named.items():
        check_present(name, array)
    named = {name: as_times(array) for name, array in named.items()}
    if (tick := common_tick(*named.values())) is not None:
        named = {name: array.astype(tick).astype(np.int64) for name, array in named.items()}
    arrays = [as_reals(name, array) for name, array in named.items()]
    origin = next((_middle(array) for array in arrays if _would_round(array)), 0)
    floats = [_subtract(array, origin) for array in arrays]
    for name, array in zip(named, floats, strict=True):
        check_finite(name, array)
    return floats


def varying(sample: np.ndarray) -> np.ndarray:
    """Which coordinates are not constant."""
    return sample.min(axis=1) < sample.max(axis=1)


def _stack(columns: list[np.ndarray]) -> np.ndarray:
    return np.ascontiguousarray(columns[0])[None] if len(columns) == 1 else np.stack(columns)


def _would_round(array: np.ndarray) -> bool:
    return array.dtype.kind in "iuO" and max(-int(array.min()), int(array.max())) > EXACT_INTEGERS


def _middle(integers: np.ndarray) -> int:
    """An integer near the median that float64 holds exactly."""
    half = len(integers) // 2
    return int(float(np.partition(integers, half)[half]))


def _subtract(array: np.ndarray, origin: int) -> np.ndarray:
    if origin == 0:
        return array.astype(np.float64, copy=False)
    if array.dtype == object:
        return np.array([int(item) - origin for item in array], dtype=np.float64)
    rounded = array.astype(np.float64) - float(origin)
    if array.dtype.kind == "f":
        return rounded
    exact = (array.astype(np.uint64) - np.uint64(origin % 2**64)).view(np.int64)
    return np.where(np.abs(rounded) < 2.0**62, exact, rounded)
