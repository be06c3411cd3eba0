"""Information that flows from one series to another."""

import itertools
import math
from typing import Any

from torchitl.estimators._input.arguments import as_fewer_than, as_integer, as_seed, nats_per_unit
from torchitl.estimators.continuous._ksg import Variable, information
from torchitl.estimators.mixed._columns import Column, Missing, as_variables, read_variables


def transfer_entropy(
    source: Any,
    target: Any,
    *,
    lag: int = 1,
    source_history: int = 1,
    target_history: int = 1,
    k: int = 3,
    missing: Missing = "raise",
    base: float = math.e,
    seed: int = 0,
) -> float:
    """What the source's past tells about the target's next step, beyond the target's own past.

    For a source s and a target t this is `I(t[n]; s[n - lag], ... | t[n - 1], ...)` (Schreiber,
    2000), estimated as by `conditional_mutual_information`. The series must be stationary: take
    differences of one that drifts.

    Args:
        source: A series of numbers or labels at even steps, `(N,)` or `(N, d)`.
        target: A series at the same steps, `(N,)` or `(N, e)`.
        lag: How many steps back the source's past begins.
        source_history: How many steps of the source are used.
        target_history: How many steps of the target are conditioned on. If they do not cover its
            memory, a source that merely echoes the target's past seems to drive it.
        k: Which neighbour. A further one lowers the spread and raises the bias.
        missing: As in `mutual_information`. `"drop"` leaves out each step whose histories have a
            gap, and keeps the others in time.
        base: Base of the logarithm; 2 gives bits.
        seed: For ordering tied values.

    >>> import numpy as np
    >>> source, noise = np.random.default_rng(0).normal(size=(2, 5000))
    >>> target = np.roll(source, 3) + noise
    >>> [round(transfer_entropy(source, target, lag=lag, base=2), 1) for lag in (2, 3)]
    [0.0, 0.5]
    """
    unit, seed = nats_per_unit(base), as_seed(seed)
    past, present, own_past = delayed(
        source,
        target,
        lag=lag,
        source_history=source_history,
        target_history=target_history,
        missing=missing,
        seed=seed,
    )
    k = as_fewer_than("k", k, len(present.labels.codes))
    return max(0.0, information(past, present, own_past, k=k, seed=seed)) / unit


def delayed(
    source: Any,
    target: Any,
    *,
    lag: int,
    source_history: int,
    target_history: int,
    missing: Missing,
    seed: int,
) -> list[Variable]:
    """The source's past, the target's present and the target's past, at each step that has all."""
    lag, source_history = as_integer("lag", lag), as_integer("source_history", source_history)
    target_history = as_integer("target_history", target_history)
    sources, targets = read_variables({"source": source, "target": target}, missing, seed)
    size, first = len(targets[0]), max(lag + source_history - 1, target_history)
    if first > size - 2:
        raise ValueError(f"lag and the histories reach {first} steps back, too far for N={size}")
    streams = itertools.count()

    def at(columns: list[Column], delays: range) -> list[Column]:
        steps = [slice(first - delay, size - delay) for delay in delays]
        return [column.part(rows, next(streams)) for rows in steps for column in columns]

    return as_variables(
        at(sources, range(lag, lag + source_history)),
        at(targets, range(1)),
        at(targets, range(1, 1 + target_history)),
    )
