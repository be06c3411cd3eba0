"""Threads for compiled functions that release the GIL.

numba's own `parallel=True` changes torch's thread count and kills forked DataLoader workers.
"""

import ctypes
import functools
import multiprocessing
import os
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import torch

from torchitl._core import thresholds
from torchitl._core.private import TORCH_LIBRARY

Job = TypeVar("Job")
Result = TypeVar("Result")
Team = Callable[[Callable[[], None], int], None]  # runs a function on so many threads

_IMPORTED_IN = os.getpid()
_CALLBACK = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


class _State(threading.local):
    busy = False  # this thread is working inside a `thread_map`, and must not start another


_state = _State()


def thread_count(nanoseconds: float) -> int:
    """How many of torch's threads are free, and worth using on a job of about this duration."""
    affordable = int(nanoseconds / thresholds.MIN_NANOSECONDS_PER_THREAD)
    return min(affordable, torch.get_num_threads()) if affordable > 1 and not _state.busy else 1


def split(count: int, parts: int) -> list[slice]:
    """Cut `range(count)` into `parts` nearly equal slices."""
    return [slice(count * part // parts, count * (part + 1) // parts) for part in range(parts)]


def thread_map(function: Callable[[Job], Result], jobs: Iterable[Job]) -> list[Result]:
    """Run the jobs on as many threads, one of them the caller's."""
    pending = list(enumerate(jobs))
    if len(pending) == 1:
        return [function(pending[0][1])]
    results: dict[int, Result] = {}
    failures: list[BaseException] = []
    queue = iter(pending)

    def work() -> None:
        try:
            _state.busy = True
            for index, job in queue:
                results[index] = function(job)
        except BaseException as failure:  # Ctrl-C too, which a C caller would swallow
            failures.append(failure)
        finally:
            _state.busy = False

    _team(os.getpid())(work, len(pending))
    if failures:
        raise failures[0]
    return [results[index] for index, _ in pending]


@functools.cache
def _team(process: int) -> Team:
    """Torch's own OpenMP threads where they can be reached, and otherwise a pool.

    Torch's threads spin for milliseconds after each operation, so they would take a third of the
    cores from a pool. A forked child has lost them.
    """
    parallel = getattr(ctypes.CDLL(TORCH_LIBRARY), "GOMP_parallel", None)
    if parallel and process == _IMPORTED_IN and not multiprocessing.parent_process():
        return lambda work, threads: parallel(_CALLBACK(lambda _: work()), None, threads, 0)
    pool = ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="torchitl")

    def on_own_threads(work: Callable[[], None], threads: int) -> None:
        others = [pool.submit(work) for _ in range(threads - 1)]
        work()
        for other in others:
            other.result()

    return on_own_threads
