"""What every benchmark shares: the clock, the table and the machine's name."""

import platform
import statistics
import time
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

import torch

# A script that stays on one thread may set `time.process_time`, which other programs cannot upset.
clock = time.perf_counter


def step(loss: Callable[..., torch.Tensor], *inputs: torch.Tensor) -> None:
    """Value and gradients, as in a training loop."""
    for each in inputs:
        each.grad = None
    loss(*inputs).backward()


def time_side_by_side(
    contenders: Mapping[str, Callable[[], object]], seconds: float = 0.2, rounds: int = 5
) -> dict[str, float]:
    """Median seconds a call, after a warm-up. Contenders take turns, so they share any noise."""
    repeats = {}
    for name, run in contenders.items():
        run()
        repeats[name] = seconds / rounds / _seconds_per_call(run, 1)
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for turn in range(rounds):
        for name, run in contenders.items():
            if turn == 0 or repeats[name] > 0.1:  # a slow call is timed once
                times[name].append(_seconds_per_call(run, max(1, round(repeats[name]))))
    return {name: statistics.median(values) for name, values in times.items()}


def _seconds_per_call(run: Callable[[], object], repeats: int) -> float:
    _wait_for_device()
    start = clock()
    for _ in range(repeats):
        run()
    _wait_for_device()
    return (clock() - start) / repeats


def _wait_for_device() -> None:
    if torch.accelerator.is_available():
        torch.accelerator.synchronize()


def print_row(cells: Iterable[object]) -> None:
    """Print one row of a Markdown table."""
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_header(*titles: str) -> None:
    """Start a Markdown table."""
    print()
    print_row(titles)
    print_row("---" for _ in titles)


def machine() -> str:
    """The processor and the versions that a result belongs to."""
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    names = [line.split(": ")[1] for line in lines if line.startswith("model name")]
    return (
        f"{names[0] if names else platform.processor()} "
        f"({torch.backends.cpu.get_cpu_capability()}), Python {platform.python_version()}, "
        f"torch {torch.__version__}, {torch.get_num_threads()} thread(s)"
    )
