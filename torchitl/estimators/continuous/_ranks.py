"""Ranks, which no increasing function of a coordinate changes."""

import numpy as np
from scipy.special import ndtri

from torchitl.estimators._input.arguments import generator
from torchitl.estimators._input.levels import count_ties, levels_of, merge_roundoff


def ranks(sample: np.ndarray, seed: int) -> np.ndarray:
    """`column_ranks` of each coordinate of a `(d, N)` sample."""
    return np.stack([column_ranks(column, seed, axis) for axis, column in enumerate(sample)])


def column_ranks(column: np.ndarray, seed: int, stream: int) -> np.ndarray:
    """Each value's place, from 0 to N - 1, with ties in random order."""
    order = np.argsort(column)
    if count_ties(ordered := column[order]):
        merged = np.empty_like(column)
        merged[order] = np.repeat(*merge_roundoff(*levels_of(ordered)))
        shuffle = generator(seed, stream).permutation(len(column))
        order = shuffle[np.argsort(merged[shuffle])]
    places = np.empty_like(order)
    places[order] = np.arange(len(column))
    return places


def normal_scores(places: np.ndarray) -> np.ndarray:
    """The standard normal sample that has these ranks."""
    return ndtri((places + 0.5) / places.shape[-1])
