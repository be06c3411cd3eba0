"""What a test of conditional independence needs: to take z's trend off, and to shuffle near z."""

import numpy as np
from scipy.spatial.distance import cdist

from torchitl.estimators._input.symbols import Symbols
from torchitl.estimators.continuous._ksg import Variable, classes, less_linear_trend

_SMALLEST_CELL = 3  # rows that are shuffled among themselves; the largest has 5
_FEWEST_TO_FIT = 20
_MOST_LABELS = 8
_PROPENSITY_WEIGHT = 10  # a chance of 0.1 counts like one deviation of z
_CENTERS = 150
_WIDTHS = (0.5, 1, 2, 4)  # times √d, with the coordinates at unit scale
_RIDGES = np.geomspace(1e-10, 1, 21)[:, None]  # of the greatest variance among the features


def detrended(variable: Variable, z: Variable, random: np.random.Generator) -> Variable:
    """A variable less its regression on z, which leaves any information given z as it is.

    Otherwise x and y both follow z across each neighbourhood, and seem to depend on each other.
    """
    variable = less_linear_trend(variable, z)
    if not (len(variable.points) and len(z.points)):
        return variable
    return variable.with_residuals(_residuals_by_class(variable.points, z, random))


def with_propensities(z: Variable, labels: Symbols, random: np.random.Generator) -> Variable:
    """z, and the chances that it gives the commonest labels.

    Labels have no residuals. Rows that trade labels must instead be alike in these chances.
    """
    if labels.size == 1 or not len(z.points):
        return z
    common = np.argsort(-labels.counts(), kind="stable")[: min(_MOST_LABELS, labels.size - 1)]
    indicators = 1.0 * (labels.codes == common[:, None])
    chances = indicators - _residuals_by_class(indicators, z, random)
    return z._replace(points=np.vstack([z.points, _PROPENSITY_WEIGHT * chances]))


def _residuals_by_class(values: np.ndarray, z: Variable, random: np.random.Generator) -> np.ndarray:
    """Of `(d, N)` values. Classes that are too small for a fit keep theirs."""
    residuals = values.copy()
    for rows, given in classes(z):
        if given.shape[1] >= _FEWEST_TO_FIT:
            residuals[:, rows] = _residuals(values[:, rows].T, given.T, random).T
    return residuals


def _residuals(values: np.ndarray, given: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """Of a ridge regression on z and Gaussian bumps, tuned by generalised cross-validation."""
    size, dimensions = given.shape
    values = values - values.mean(axis=0)
    centers = given[random.permutation(size)[: min(_CENTERS, size // 2)]]
    distances = cdist(given, centers, "sqeuclidean") / dimensions
    best, lowest = values.copy(), np.full(values.shape[1], np.inf)
    for width in _WIDTHS:
        features = np.hstack([given, np.exp(-distances / width**2)])
        axes, norms, _ = np.linalg.svd(features - features.mean(axis=0), full_matrices=False)
        along = axes.T @ values
        for shares in norms**2 / (norms**2 + _RIDGES * norms[0] ** 2):
            residuals = values - axes @ (shares[:, None] * along)
            errors = (residuals**2).sum(axis=0) / (size - 1 - shares.sum()) ** 2
            best, lowest = np.where(errors < lowest, residuals, best), np.minimum(errors, lowest)
    return best


def local_cells(z: Variable) -> Symbols:
    """Halve each class along its widest coordinate, and so on, down to a few rows."""
    cells = np.unique(z.labels.codes, return_inverse=True)[1]
    rows = np.arange(len(cells))
    while len(z.points) and (sizes := np.bincount(cells)).max() >= 2 * _SMALLEST_CELL:
        means = np.array([np.bincount(cells, each) for each in z.points]) / sizes
        spreads = [np.bincount(cells, each**2) for each in z.points - means[:, cells]]
        order = np.lexsort((z.points[np.argmax(spreads, axis=0)[cells], rows], cells))
        upper = np.empty(len(cells), bool)
        upper[order] = rows >= (sizes.cumsum() - sizes // 2)[cells[order]]
        halves = 2 * cells + (upper & (sizes >= 2 * _SMALLEST_CELL)[cells])
        cells = np.unique(halves, return_inverse=True)[1]
    return Symbols(cells, int(cells.max()) + 1)
