"""Exact values for a known transition matrix: a channel's capacity and a Markov chain's rate."""

import math
from typing import Any, NamedTuple

import numpy as np
from scipy import special
from scipy.sparse.csgraph import connected_components

from torchitl.estimators._input.arguments import nats_per_unit
from torchitl.estimators._input.arrays import in_order_of
from torchitl.estimators._input.masses import as_masses

_ROW_SUM_SLACK = 0.02  # lets in matrices that were rounded for print, or to bfloat16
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
    channel = _as_transition(transition)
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


def markov_entropy_rate(transition: Any, *, base: float = math.e) -> float:
    """Entropy rate of a Markov chain: `-Σ_i π_i Σ_j P_ij log P_ij`, where `π P = π`.

    Args:
        transition: P, of shape `(states, states)`. Row i is the distribution after state i.
            The columns of a DataFrame are matched to its rows by label.
        base: Base of the logarithm.

    >>> round(markov_entropy_rate([[0.9, 0.1], [0.8, 0.2]], base=2), 4)
    0.4971
    """
    unit = nats_per_unit(base)
    chain = _as_transition(
        in_order_of("transition", transition, getattr(transition, "index", None))
    )
    if chain.shape[0] != chain.shape[1]:
        raise ValueError(f"transition must be square, got shape {chain.shape}")
    surprise = special.entr(chain).sum(axis=1)
    rates = [
        float(_stationary(chain[np.ix_(states, states)]) @ surprise[states]) / unit
        for states in _closed_classes(chain)
    ]
    if max(rates) - min(rates) > 1e-12:
        raise ValueError(
            f"transition has {len(rates)} closed sets of states, so the entropy rate depends on "
            f"the start: it ranges from {min(rates):.6g} to {max(rates):.6g}"
        )
    return rates[0]


def _closed_classes(chain: np.ndarray) -> list[np.ndarray]:
    """The sets of states that reach each other and that the chain never leaves."""
    count, classes = connected_components(chain > 0, connection="strong")
    leaves = ((chain > 0) & (classes[:, None] != classes)).any(axis=1)
    return [np.flatnonzero(classes == each) for each in np.setdiff1d(range(count), classes[leaves])]


def _stationary(chain: np.ndarray) -> np.ndarray:
    # The diagonal comes from the other entries: P_ii - 1 would round a rare exit to 0.
    flow = chain - np.diag(chain.diagonal())
    flow -= np.diag(flow.sum(axis=1))
    flow[:, -1] = 1
    return np.linalg.solve(flow.T, np.eye(len(chain))[-1])


def _as_transition(transition: Any) -> np.ndarray:
    """A matrix whose rows sum to exactly 1."""
    matrix = as_masses("transition", transition)
    if matrix.ndim != 2:
        raise ValueError(f"transition must be a matrix, got shape {matrix.shape}")
    sums = matrix.sum(axis=1)
    worst = np.abs(sums - 1).argmax()
    if abs(sums[worst] - 1) > _ROW_SUM_SLACK:
        raise ValueError(f"each row of transition must sum to 1, got {sums[worst]} in row {worst}")
    return matrix / sums[:, None]
