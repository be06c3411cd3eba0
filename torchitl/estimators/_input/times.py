"""Dates, times and durations, which count in their own ticks."""

import datetime
from typing import Any

import numpy as np

_TIMES = (datetime.date, datetime.time, datetime.timedelta)


def as_times(array: np.ndarray) -> np.ndarray:
    """Python's and pandas' dates, times and durations as NumPy's. Other arrays stay as they are."""
    if array.dtype != object or not all(map(_is_time, array.flat)):
        return array
    return np.array([_numpy_time(item) for item in array.flat]).reshape(array.shape)


def common_tick(*arrays: np.ndarray) -> np.dtype | None:
    """The dtype with the finest unit, if all of these are times or durations."""
    return np.result_type(*arrays) if all(array.dtype.kind in "mM" for array in arrays) else None


def _is_time(item: Any) -> bool:
    return isinstance(item, _TIMES) or hasattr(item, "start_time")


def _numpy_time(item: Any) -> np.datetime64 | np.timedelta64:
    item = getattr(item, "start_time", item)  # of a pandas Period
    if isinstance(item, datetime.time):
        item = datetime.datetime.combine(datetime.date(2000, 1, 1), item)
    if hasattr(item, "to_numpy"):  # pandas, with nanoseconds
        return item.to_numpy()
    if isinstance(item, datetime.timedelta):
        return np.timedelta64(item)
    if getattr(item, "tzinfo", None) is not None:
        item = item.astimezone(datetime.UTC).replace(tzinfo=None)
    return np.datetime64(item)
