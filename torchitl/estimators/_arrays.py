"""Turn what users pass into checked NumPy arrays.

Inside the package a sample is a C-contiguous float64 array `(d, N)`: one row per coordinate.
"""

import datetime
import math
import numbers
from collections.abc import Iterator, Mapping, Sized, ValuesView
from typing import Any

import numpy as np
import torch

_EXACT_INTEGERS = 2**53  # float64 holds every integer up to here
_TIMES = (datetime.date, datetime.timedelta)


def as_array(values: Any, name: str) -> np.ndarray:
    """Any array-like or tensor as a non-empty array, with no loss of precision."""
    if isinstance(values, torch.Tensor):
        values = values.detach().cpu().to_dense()
        array = (values.double() if values.is_floating_point() else values).numpy(force=True)
    elif isinstance(values, list | tuple | ValuesView | Iterator):
        array = _from_list(list(values), name)
    elif isinstance(values, np.ma.MaskedArray) and values.mask.any():
        raise ValueError(f"{name} has masked entries; remove them first")
    elif hasattr(getattr(values, "dtype", None), "tz"):  # pandas times with a time zone
        array = np.asarray(values, f"datetime64[{values.dtype.unit}]")
    else:
        array = np.asarray(values)
    if array.size == 0:
        raise ValueError(f"{name} is empty: its shape is {array.shape}")
    if array.dtype.kind in "mM" and np.isnat(array).any():
        raise ValueError(f"{name} must have no missing times, got NaT")
    return array


def _from_list(values: list, name: str) -> np.ndarray:
    if values and isinstance(values[0], torch.Tensor):
        values = [as_array(item, name) for item in values]
    try:
        array = np.asarray(values)
    except ValueError as error:
        raise ValueError(f"{name} has rows of different lengths") from error
    # NumPy would turn 1 and NaN into text next to a string, and round huge integers.
    kind = array.dtype.kind
    lossy = kind in "US" or (kind == "f" and np.abs(array).max(initial=0) > _EXACT_INTEGERS)
    return np.array(values, dtype=object) if lossy else array


def as_columns(values: Any, name: str) -> list[np.ndarray]:
    """The columns of an `(N,)` or `(N, d)` input, each in its own dtype."""
    if hasattr(values, "columns") and hasattr(values, "items") and values.size:  # a DataFrame
        return [as_array(column, name) for _, column in values.items()]
    array = as_array(values, name)
    if array.ndim not in (1, 2):
        raise ValueError(f"{name} must have shape (N,) or (N, d), got {array.shape}")
    return [array] if array.ndim == 1 else list(array.T)


def as_sample(values: Any, name: str) -> np.ndarray:
    """A `(d, N)` sample. It may be shifted, and may share memory with the input."""
    return _stack([as_floats({name: column})[0] for column in as_columns(values, name)])


def as_scalars(values: Any, name: str) -> np.ndarray:
    """A `(1, N)` sample, for the estimators that work in one dimension only."""
    sample = as_sample(values, name)
    if len(sample) != 1:
        raise ValueError(f"{name} must have shape (N,) or (N, 1), got {sample.T.shape}")
    return sample


def as_samples_of_one_space(named: Mapping[str, Any]) -> list[np.ndarray]:
    """Samples of one dimension that keep their positions relative to each other."""
    labels = getattr(next(iter(named.values())), "columns", None)
    columns = {name: as_columns(in_order_of(each, labels), name) for name, each in named.items()}
    _check_equal({name: len(each) for name, each in columns.items()}, "dimension")
    shifted = [
        as_floats(dict(zip(named, group, strict=True)))
        for group in zip(*columns.values(), strict=True)
    ]
    return [_stack(list(sample)) for sample in zip(*shifted, strict=True)]


def as_floats(named: Mapping[str, np.ndarray]) -> list[np.ndarray]:
    """Finite float64 arrays. Huge integers, such as timestamps, move to a common origin."""
    named = {name: as_times(array, name) for name, array in named.items()}
    if (tick := common_tick(*named.values())) is not None:
        named = {name: array.astype(tick).astype(np.int64) for name, array in named.items()}
    arrays = [_numeric(array, name) for name, array in named.items()]
    origin = next((_middle(array) for array in arrays if _would_round(array)), 0)
    floats = [_subtract(array, origin) for array in arrays]
    for name, array in zip(named, floats, strict=True):
        check_finite(array, name)
    return floats


def as_times(array: np.ndarray, name: str) -> np.ndarray:
    """Python's and pandas' dates, times and durations as NumPy's. Other arrays stay as they are."""
    if array.dtype != object or not all(isinstance(item, _TIMES) for item in array.flat):
        return array
    return as_array(np.array([_numpy_time(item) for item in array.flat]), name).reshape(array.shape)


def common_tick(*arrays: np.ndarray) -> np.dtype | None:
    """The dtype with the finest unit, if all of these are times or durations."""
    return np.result_type(*arrays) if all(array.dtype.kind in "mM" for array in arrays) else None


def in_order_of(table: Any, labels: Any) -> Any:
    """A DataFrame with its columns in this order, if it has just these. Anything else as it is."""
    own = getattr(table, "columns", None)
    if own is None or labels is None or len(set(own)) < len(own) or len(own) != len(labels):
        return table
    return table[list(labels)] if set(own) == set(labels) else table


def as_masses(values: Any, name: str) -> np.ndarray:
    """Counts or probabilities of any shape, as float64."""
    masses = _numeric(as_array(values, name), name).astype(np.float64, copy=False)
    lowest, highest = check_finite(masses, name)
    if lowest < 0:
        raise ValueError(f"{name} must not be negative, got {lowest}")
    if highest == 0:
        raise ValueError(f"{name} must not be all 0")
    return masses


def as_shares(masses: np.ndarray) -> np.ndarray:
    """Masses divided by their sum, even where that would overflow."""
    with np.errstate(over="ignore"):
        total = masses.sum()
    return masses / total if total < math.inf else as_shares(masses / masses.max())


def check_finite(array: np.ndarray, name: str) -> tuple[float, float]:
    """Refuse NaN and inf, and return the lowest and highest value."""
    lowest, highest = float(array.min()), float(array.max())
    if math.isfinite(highest - lowest):
        return lowest, highest
    bad = np.flatnonzero(~np.isfinite(array))
    if bad.size:
        value = array.flat[bad[0]]
        shown = "NaN" if np.isnan(value) else value
        raise ValueError(f"{name} must be finite, got {shown} at index {bad[0]}")
    raise ValueError(f"{name} spans {lowest} to {highest}, a range that overflows float64")


def check_paired(x: Sized, y: Sized) -> None:
    """Refuse columns of x and y that differ in length."""
    _check_equal({"x": len(x), "y": len(y)}, "length")


def _check_equal(sizes: Mapping[str, int], what: str) -> None:
    if len(set(sizes.values())) > 1:
        found = " and ".join(map(str, sizes.values()))
        raise ValueError(f"{' and '.join(sizes)} must have the same {what}, got {found}")


def _stack(columns: list[np.ndarray]) -> np.ndarray:
    return np.ascontiguousarray(columns[0])[None] if len(columns) == 1 else np.stack(columns)


def _numpy_time(item: Any) -> np.datetime64 | np.timedelta64:
    if hasattr(item, "to_numpy"):  # pandas, with nanoseconds
        return item.to_numpy()
    if isinstance(item, datetime.timedelta):
        return np.timedelta64(item)
    if getattr(item, "tzinfo", None) is not None:
        item = item.astimezone(datetime.UTC).replace(tzinfo=None)
    return np.datetime64(item)


def _numeric(array: np.ndarray, name: str) -> np.ndarray:
    """Floats or integers; the latter as Python objects if they came so."""
    if array.dtype.kind in "biuf":
        return array
    for item in array.flat:
        if array.dtype != object or isinstance(item, str | bytes) or not hasattr(item, "__float__"):
            raise ValueError(f"{name} must hold real numbers, got {item!r}")
    integers = all(isinstance(item, numbers.Integral) for item in array.flat)
    return array if integers else array.astype(np.float64)


def _would_round(array: np.ndarray) -> bool:
    return array.dtype.kind in "iuO" and max(-int(array.min()), int(array.max())) > _EXACT_INTEGERS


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
