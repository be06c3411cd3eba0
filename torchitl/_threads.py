"""Threads for compiled functions that release the GIL.

numba's own `parallel=True` changes torch's thread count and kills forked DataLoader workers.
"""

import functools
import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import torch

Job = TypeVar("Job")
Result = TypeVar("Result")

# Waking a thread takes tens of microseconds, so it must be given several times that.
MIN_NANOSECONDS_PER_THREAD = 150_000


def thread_count(nanoseconds: float) -> int:
    """How many of torch's threads are worth using on a job of about this duration."""
    affordable = int(nanoseconds / MIN_NANOSECONDS_PER_THREAD)
    return min(affordable, torch.get_num_threads()) if affordable > 1 else 1


def split(count: int, parts: int) -> list[slice]:
    """Cut `range(count)` into `parts` nearly equal slices."""
    return [slice(count * part // parts, count * (part + 1) // parts) for part in range(parts)]


def thread_map(function: Callable[[Job], Result], jobs: Iterable[Job]) -> list[Result]:
    """Run each job on its own thread, the first on the caller's. Calls must not be nested."""
    first, *others = jobs
    pending = [_pool().submit(function, job) for job in others]
    return [function(first), *(future.result() for future in pending)]


@functools.cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="torchitl")


if hasattr(os, "register_at_fork"):  # a child inherits the pool, but not its threads
    os.register_at_fork(after_in_child=_pool.cache_clear)
