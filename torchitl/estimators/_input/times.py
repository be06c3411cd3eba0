"""Dates, times and durations, which count in their own ticks."""

import datetime
from typing import Any

import numpy as np

from torchitl.estimators._input.arrays import as_array

_TIMES = (datetime.date, datetime.timedelta)


def as_times(name: str, array: np.ndarray) -> np.ndarray:
    """Python's and pandas' dates, times and durations as NumPy's. Other arrays stay as they are."""
    if array.dtype != object or not all(isinstance(item, _TIMES) for item in array.flat):
        return array
    return as_array(name, np.array([_numpy_time(item) for item in array.flat])).reshape(array.shape)


def common_tick(*arrays: np.ndarray) -> np.dtype | None:
    """The dtype with the finest unit, if all of these are times or durations."""
    return np.result_type(*arrays) if all(array.dtype.kind in "mM" for array in arrays) else None


def _numpy_time(item: Any) -> np.datetime64 | np.timedelta64:
    if hasattr(item, "to_numpy"):  # pandas, with nanoseconds
        return item.to_numpy()
    if isinstance(item, datetime.timedelta):
        return np.timedelta64(item)
    if getattr(item, "tzinfo", None) is not None:
        item = item.astimezone(datetime.UTC).replace(tzinfo=None)
    return np.datetime64(item)
