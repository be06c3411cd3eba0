"""Turn what users pass into checked NumPy arrays."""

import math
import numbers
from collections.abc import Iterator, Mapping, Sized, ValuesView
from typing import Any

import numpy as np
import torch

from torchitl._core.devices import to_numpy

EXACT_INTEGERS = 2**53  # float64 holds every integer up to here


def as_array(name: str, values: Any) -> np.ndarray:
    """Any array-like or tensor as a non-empty array, with no loss of precision."""
    if isinstance(values, torch.Tensor):
        values = values.detach().cpu().to_dense()
        array = to_numpy(values.double() if values.is_floating_point() else values)
    elif isinstance(values, list | tuple | ValuesView | Iterator):
        array = _from_list(name, list(values))
    elif isinstance(values, np.ma.MaskedArray) and values.mask.any():
        raise ValueError(f"{name} has masked entries; remove them first")
    elif hasattr(getattr(values, "dtype", None), "tz"):  # pandas times with a time zone
        array = np.asarray(values, f"datetime64[{values.dtype.unit}]")
    else:
        array = np.asarray(values)
    if array.size == 0:
        raise ValueError(f"{name} is empty: its shape is {array.shape}")
    return array


def _from_list(name: str, values: list) -> np.ndarray:
    if values and isinstance(values[0], torch.Tensor):
        values = [as_array(name, item) for item in values]
    try:
        array = np.asarray(values)
    except ValueError as error:
        raise ValueError(f"{name} has rows of different lengths") from error
    # NumPy would turn 1 and NaN into text next to a string, and round huge integers.
    kind = array.dtype.kind
    lossy = kind in "US" or (kind == "f" and np.abs(array).max(initial=0) > EXACT_INTEGERS)
    return np.array(values, dtype=object) if lossy else array


def as_columns(name: str, values: Any) -> list[np.ndarray]:
    """The columns of an `(N,)` or `(N, d)` input, each in its own dtype."""
    if hasattr(values, "columns") and hasattr(values, "items") and values.size:  # a DataFrame
        return [as_array(name, column) for _, column in values.items()]
    array = as_array(name, values)
    if array.ndim not in (1, 2):
        raise ValueError(f"{name} must have shape (N,) or (N, d), got {array.shape}")
    return [array] if array.ndim == 1 else list(array.T)


def in_order_of(name: str, table: Any, labels: Any) -> Any:
    """A DataFrame with its columns in the order of these labels. Anything else stays as it is."""
    own = getattr(table, "columns", None)
    if own is None or labels is None or not own.is_unique or set(own).isdisjoint(labels):
        return table
    if len(own) != len(labels) or set(own) != set(labels):
        raise ValueError(
            f"{name} must have the columns {list(labels)}, got {list(own)}; "
            "pass .to_numpy() to match them by position"
        )
    return table[list(labels)]


def is_missing(item: Any) -> bool:
    """Whether this is `None`, NaN, or pandas' NA or NaT."""
    if isinstance(item, float | np.floating):
        return math.isnan(item)
    return item is None or type(item).__name__ in ("NAType", "NaTType")


def find_missing(column: np.ndarray) -> np.ndarray:
    """Which values of a one-dimensional array are missing."""
    if column.dtype.kind in "fmM":
        return np.isnan(column)
    if column.dtype != object or set(map(type, column)) == {str}:
        return np.zeros(len(column), bool)
    return np.fromiter(map(is_missing, column), bool, len(column))


def check_present(name: str, array: np.ndarray) -> None:
    """Refuse missing times and objects. NaN among floats is left to `check_finite`."""
    if array.dtype.kind in "mMO" and (rows := np.flatnonzero(find_missing(array.ravel()))).size:
        raise ValueError(
            f"{name} must have no missing values, got {array.flat[rows[0]]} at index {rows[0]}"
        )


def check_finite(name: str, array: np.ndarray) -> tuple[float, float]:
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


def check_paired(columns: Mapping[str, Sized], *originals: Any) -> None:
    """Refuse variables that differ in length, or that came as pandas objects of unequal index."""
    check_equal({name: len(column) for name, column in columns.items()}, "number of samples")
    indexes = [each.index for each in originals if hasattr(each, "axes")]
    if not all(index.equals(indexes[0]) for index in indexes[1:]):
        raise ValueError(
            f"{' and '.join(columns)} must have the same index; match their rows by label with "
            ".align(), or by position with .to_numpy()"
        )


def check_equal(sizes: Mapping[str, int], what: str) -> None:
    """Refuse named arguments that differ in `what`."""
    if len(set(sizes.values())) > 1:
        found = " and ".join(map(str, sizes.values()))
        raise ValueError(f"{' and '.join(sizes)} must have the same {what}, got {found}")


def as_reals(name: str, array: np.ndarray) -> np.ndarray:
    """Floats or integers; the latter as Python objects if they came so."""
    if array.dtype.kind in "biuf":
        return array
    for item in array.flat:
        if array.dtype != object or isinstance(item, str | bytes) or not hasattr(item, "__float__"):
            raise ValueError(f"{name} must hold real numbers, got {item!r}")
    integers = all(isinstance(item, numbers.Integral) for item in array.flat)
    return array if integers else array.astype(np.float64)
