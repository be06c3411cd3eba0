"""The exact entropy rate of a known Markov chain."""

import math
from typing import Any

import numpy as np
from scipy import special
from scipy.sparse.csgraph import connected_components

from torchitl.estimators._arguments import nats_per_unit
from torchitl.estimators._arrays import in_order_of
from torchitl.estimators._masses import as_transition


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
    chain = as_transition(in_order_of(transition, getattr(transition, "index", None)))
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
