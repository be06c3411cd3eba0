"""The room around samples, whose mean logarithm is an entropy up to a constant."""

import math

import numpy as np

from torchitl.estimators._neighbors.search import neighbor_distances, sorted_neighbor_distances
from torchitl.estimators.continuous._scales import whiten
from torchitl.estimators.continuous._ties import sorted_without_ties


def log_lengths(lengths: np.ndarray, sample: np.ndarray) -> np.ndarray:
    """Logs of distances in a sample. Points too close for float64 are one rounding error apart."""
    if lengths.min() == 0:
        lengths = np.where(lengths > 0, lengths, np.spacing(np.median(np.abs(sample))))
    return np.log(lengths)


def log_ball_volumes(radii: np.ndarray, sample: np.ndarray, log_scale: float = 0.0) -> np.ndarray:
    """Log of the volumes of Euclidean balls in a sample's space, plus `log_scale`."""
    dimensions = len(sample)
    logs = log_lengths(radii, sample)
    logs *= dimensions
    logs += dimensions / 2 * math.log(math.pi) - math.lgamma(dimensions / 2 + 1) + log_scale
    return logs


def log_neighbor_volumes(sample: np.ndarray, k: int, seed: int) -> np.ndarray:
    """Log of the volume around each sample that reaches its k-th neighbour."""
    if len(sample) == 1:
        points, log_scale = sorted_without_ties(sample[0], seed)[None], 0.0
        distances = sorted_neighbor_distances(points[0], k)
    else:
        points, log_scale = whiten(sample, seed)
        distances = neighbor_distances(points, k)
    return log_ball_volumes(distances, points, log_scale)
