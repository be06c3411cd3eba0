"""Rows that would spoil a fit or a score: totals, and those that the model has seen."""

import hashlib

import numpy as np
from torch import Tensor

_FEWEST_TERMS = 5  # fewer add up to another value too often by chance
_ROUNDING = 1e-3


def totals(targets: np.ndarray) -> np.ndarray:
    """The indices of the rows with a target that is its column's largest, and the others' sum."""
    values = np.nan_to_num(targets)
    is_sum = np.isclose(values.sum(0) - values, values, _ROUNDING, 0)
    is_largest = abs(values) == abs(values).max(0)
    return np.flatnonzero((is_sum & is_largest & ((values != 0).sum(0) > _FEWEST_TERMS)).any(1))


def fingerprints(inputs: Tensor) -> np.ndarray:
    """64 bits for each packed row. A gap and a zero each have several spellings in bits."""
    rows = (inputs.nan_to_num(np.inf) + 0.0).numpy().astype("<f4", order="C")
    digests = (hashlib.blake2b(row, digest_size=8).digest() for row in rows)
    return np.frombuffer(b"".join(digests), "<u8")


def as_text(prints: np.ndarray) -> str:
    return prints.tobytes().hex()


def from_text(text: str) -> np.ndarray:
    return np.frombuffer(bytes.fromhex(text), "<u8")
