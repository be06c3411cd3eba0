"""Bring the coordinates of a `(d, N)` sample to one scale, so that distances can mix them.

No coordinate may be constant.
"""

import math

import numpy as np

from torchitl.estimators.continuous._ties import (
    check_resolved,
    check_step,
    has_ties,
    levels_of,
    near_zero,
    normal_scores,
    off_grid,
    quartile_range,
    spread_ties,
    untied_ranks,
)

# In interquartile ranges, the deviation of normal data is 0.74 and that of Laplace data 1.02.
_HEAVY_TAILED = 1.25
_WIDEST_SPAN = 1e150  # in interquartile ranges; squared distances must not overflow
_CLUSTERED = 3  # how much wider than its bulk a sample's interquartile range may be
_COLLINEAR = 0.01  # the least variance in any direction, with each coordinate's at 1
_THICKEST_FLAT = 1e-4  # of the typical spread; coarser rounding is a step, and not an error
_OUTLIER = 10  # at unit scale; a sample further out would fake a correlation
_PROBES = 2000  # samples that the correlations are taken from


def standardize(sample: np.ndarray, seed: int) -> tuple[np.ndarray, float]:
    """Spread ties, and divide by the standard deviation unless outliers or gaps blow that up.

    Returns the new sample, and the entropy that it lost to the change of scale.
    """
    points, log_volume = np.empty_like(sample), 0.0
    for axis, column in enumerate(sample):
        ordered = np.sort(column)
        scale, _ = _scale(ordered)
        if math.isinf(scale):
            raise ValueError(
                f"the samples run from {ordered[0]} to {ordered[-1]}, over {_WIDEST_SPAN} times "
                "their typical spread; take logarithms or remove the outliers"
            )
        if has_ties(ordered):
            column = spread_ties(column, seed, axis, scalar=len(sample) == 1)
        points[axis] = near_zero(column) / scale
        log_volume += math.log(scale)
    return points, log_volume


def whiten(sample: np.ndarray, seed: int) -> tuple[np.ndarray, float]:
    """As `standardize`, and nearly collinear coordinates are pulled apart.

    The lost entropy is `-inf` if one coordinate is a linear function of the others.
    """
    points, log_volume = standardize(sample, seed)
    tied = [axis for axis, column in enumerate(sample) if has_ties(np.sort(column))]
    for axis in tied:
        check_step(np.sort(sample[axis]))
        check_resolved(np.sort(points[axis]) * np.ptp(sample[axis]) / np.ptp(points[axis]))
    if tied and _is_flat(sample):  # spreading has hidden that
        return points, -math.inf
    if len(points) == 1:
        return points, log_volume
    probes = points[:, :: 1 + points.shape[1] // _PROBES]
    center = np.sort(probes)[:, probes.shape[1] // 2, None]
    probes = (probes - center)[:, np.abs(probes - center).max(axis=0) < _OUTLIER]
    if probes.shape[1] < 5 * len(points):
        return points, log_volume
    probes -= probes.mean(axis=1, keepdims=True)
    products = probes @ probes.T
    if np.linalg.eigvalsh(products - _COLLINEAR * np.diag(products.diagonal()))[0] > 0:
        return points, log_volume
    directions, norms, _ = np.linalg.svd(probes, full_matrices=False)
    if norms[-1] < 1e-14 * norms[0] or _is_flat(sample):
        return points, -math.inf
    deviations = norms / math.sqrt(probes.shape[1])
    whitened = (directions / deviations).T @ (points - center)
    return whitened, log_volume + float(np.log(deviations).sum())


def _is_flat(sample: np.ndarray) -> bool:
    """Whether one coordinate is a linear function of the others, up to the dtype's rounding."""
    if not 5 < 5 * len(sample) <= sample.shape[1]:
        return False
    centers = np.median(sample, axis=1, keepdims=True)
    offsets = sample - centers
    spreads = np.array([[np.median(np.abs(each[each != 0]))] for each in offsets])
    design = np.vstack([offsets / spreads, np.ones(sample.shape[1])])
    design /= np.abs(design).max(axis=0)  # keeps the rank, and tames outliers
    with np.errstate(over="ignore"):
        dtype = np.float32 if (sample == sample.astype(np.float32)).all() else np.float64
    rounding = 4 * float(np.finfo(dtype).eps) * (1 + np.abs(centers / spreads).max())
    thickness = np.linalg.svd(design.T, compute_uv=False)[-1] / math.sqrt(sample.shape[1])
    return bool(thickness < min(rounding, _THICKEST_FLAT))


def tame(column: np.ndarray, seed: int, stream: int) -> np.ndarray:
    """One coordinate at unit scale, or as its normal scores if it has ties or heavy tails.

    That changes an entropy, but not a mutual information.
    """
    if not has_ties(ordered := np.sort(column)):
        scale, heavy_tailed = _scale(ordered)
        if not heavy_tailed:
            return off_grid(column, ordered, seed, stream) / scale
    return normal_scores(untied_ranks(column, seed, stream))


def _scale(ordered: np.ndarray) -> tuple[float, bool]:
    """What to divide a coordinate by, or inf, and whether its tails are heavy.

    Quartiles count each value once, which keeps a mass of zeros from collapsing their range.
    """
    levels = levels_of(ordered)[0] if has_ties(ordered) else ordered
    middle, occupied = quartile_range(levels), _occupied_range(levels)
    bulk = middle if middle < _CLUSTERED * occupied else occupied
    if float(levels[-1] - levels[0]) / bulk > _WIDEST_SPAN:
        return math.inf, True
    deviations = (ordered - ordered[len(ordered) // 2]) / middle
    variance = deviations @ deviations / len(ordered) - (deviations.sum() / len(ordered)) ** 2
    deviation = middle * math.sqrt(variance)
    return min(deviation, _HEAVY_TAILED * bulk), deviation > _HEAVY_TAILED * middle


def _occupied_range(levels: np.ndarray) -> float:
    """The room that half the levels take at their typical spacing, which skips wide gaps."""
    if len(levels) < 64:
        return math.inf
    stride = max(8, len(levels) // 64)
    gaps = np.sort(levels[stride::stride] - levels[:-stride:stride])
    return float(gaps[len(gaps) // 2]) * (len(levels) / (2 * stride))
