"""Counts and probabilities, as checked float64 arrays."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from torchitl.estimators._input.arrays import as_array, as_reals, check_finite


def as_masses(name: str, values: Any) -> np.ndarray:
    """Counts or probabilities of any shape, as float64."""
    masses = as_reals(name, as_array(name, values)).astype(np.float64, copy=False)
    lowest, highest = check_finite(name, masses)
    if lowest < 0:
        raise ValueError(f"{name} must not be negative, got {lowest}")
    if highest == 0:
        raise ValueError(f"{name} must not be all 0")
    return masses


def as_shares(masses: np.ndarray) -> np.ndarray:
    """Masses divided by their sum, even where that would overflow."""
    with np.errstate(over="ignore"):
        total = masses.sum()
    return masses / total if total < math.inf else as_shares(masses / masses.max())


def as_paired_shares(p: Any, q: Any) -> tuple[np.ndarray, np.ndarray]:
    """Two flat distributions over the same outcomes, matched by label if both have labels."""
    if _is_labelled(p) and _is_labelled(q):
        p, q = _by_label(p), _by_label(q)
        labels = p | q
        p, q = ([masses.get(label, 0) for label in labels] for masses in (p, q))
    p, q = as_masses("p", p), as_masses("q", q)
    if p.shape != q.shape:
        raise ValueError(f"p and q must have the same shape, got {p.shape} and {q.shape}")
    return as_shares(p).ravel(), as_shares(q).ravel()


def _is_labelled(values: Any) -> bool:
    """Whether this is a mapping, or a pandas object in which no label repeats."""
    if not hasattr(values, "axes"):
        return isinstance(values, Mapping)
    return all(labels.is_unique for labels in values.axes)


def _by_label(values: Any) -> dict:
    if not hasattr(values, "columns"):
        return dict(values.items())
    return {(row, name): mass for name, column in values.items() for row, mass in column.items()}
