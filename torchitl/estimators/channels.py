"""The capacity of a known discrete channel."""

import math
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from torchitl.estimators._arguments import nats_per_unit
from torchitl.estimators._masses import as_transition

_TOLERANCE = 1e-11  # nats between the upper and the lower bound on the capacity
_BLAHUT_ARIMOTO_STEPS = 100
_NEWTON_STEPS = 300


class Capacity(NamedTuple):
    """A channel's capacity, and an input distribution that attains it."""

    capacity: float
    input_distribution: np.ndarray


def channel_capacity(transition: Any, *, base: float = math.e) -> Capacity:
    """The most information that one use of a channel can carry: `max I(X; Y)` over `p(x)`.

    Blahut-Arimoto iterations run until the bounds on the capacity meet within 1e-11 nats. They
    crawl where inputs are nearly alike, so Newton's method finishes such channels.

    Args:
        transition: `p(y|x)`, of shape `(inputs, outputs)`. Each row sums to 1.
        base: Base of the logarithm; 2 gives bits.

    >>> capacity, inputs = channel_capacity([[1, 0], [0.5, 0.5]], base=2)
    >>> round(capacity, 4), inputs.round(4).tolist()
    (0.3219, [0.6, 0.4])
    """
    unit = nats_per_unit(base)
    channel = as_transition(transition)
    channel = channel[:, channel.any(axis=0)]
    noise = special.entr(channel).sum(axis=1)
    inputs = np.full(len(channel), 1 / len(channel))
    barrier = math.inf
    for step in range(_BLAHUT_ARIMOTO_STEPS + _NEWTON_STEPS):
        outputs = np.maximum(inputs @ channel, np.finfo(float).tiny)
        # The mean of these divergences is the information, and their maximum bounds the capacity.
        divergences = -noise - channel @ np.log(outputs)
        information = float(inputs @ divergences)
        gains = divergences - information
        if (gap := gains.max()) < _TOLERANCE:
            return Capacity(max(0.0, information) / unit, inputs)
        if step < _BLAHUT_ARIMOTO_STEPS:
            inputs = inputs * np.exp(gains)
        else:
            barrier = min(barrier, 0.2 * gap / len(inputs))
            inputs = _newton_step(channel, np.maximum(inputs, 1e-3 * barrier), gains, barrier)
        inputs /= inputs.sum()
    raise RuntimeError(f"the capacity's bounds are still {gap:.1e} nats apart")


def _newton_step(
    channel: np.ndarray, inputs: np.ndarray, gains: np.ndarray, barrier: float
) -> np.ndarray:
    """A step up `I(X; Y) + barrier Σ log p(x)`, solved for the relative change of each p(x)."""
    root = inputs[:, None] * channel / np.sqrt(np.maximum(inputs @ channel, np.finfo(float).tiny))
    sides = np.column_stack([inputs * gains + barrier, inputs])
    # Solve (root rootᵀ + barrier) u = sides through the smaller of the two Gram matrices.
    if len(root) <= root.shape[1]:
        solved = np.linalg.solve(root @ root.T + barrier * np.eye(len(root)), sides)
    else:
        left, singular, _ = np.linalg.svd(root, full_matrices=False)
        along = left.T @ sides
        across = sides - left @ along
        across -= left @ (left.T @ across)
        solved = left @ (along / (singular[:, None] ** 2 + barrier)) + across / barrier
    ascent, normal = solved.T
    change = ascent - normal * (inputs @ ascent) / (inputs @ normal)  # keeps the sum at 1
    return inputs * (1 + change / max(1, -change.min() / 0.9))
