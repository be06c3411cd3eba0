"""Conditional mutual information from neighbour counts, for any mix of numbers and labels.

This is Frenzel and Pompe's estimator. Without a condition it is Kraskov, Stögbauer and
Grassberger's. Labels keep each search within a class, as in Ross's.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy.special import digamma

from torchitl.estimators._input.arguments import generator
from torchitl.estimators._input.symbols import Symbols, join
from torchitl.estimators._neighbors.search import count_within, neighbor_distances
from torchitl.estimators.continuous._scales import tame
from torchitl.estimators.discrete._counts import count_entropy

# On a grid, other points lie at exactly the neighbour's distance. Rounding must not let them in.
_JUST_INSIDE = 1 - 1e-10
_SHUFFLED_ROWS = 50_000  # in all, to learn what chance puts in a table
_MOST_SHUFFLES = 20
_SMALLEST_CLASS = 5  # rows of one label of the condition, for any dependence to show among them
_OWN_STREAM = 2**31  # of random numbers, beyond those of the columns


class Variable(NamedTuple):
    """N samples, each a point and a label. There may be no coordinates, or only one label."""

    points: np.ndarray  # (d, N), as `tame` returns them
    labels: Symbols

    @classmethod
    def empty(cls, size: int) -> "Variable":
        return cls(np.empty((0, size)), Symbols.constant(size))

    def is_constant(self) -> bool:
        return not len(self.points) and self.labels.occupied() == 1

    def take(self, rows: np.ndarray) -> "Variable":
        return Variable(self.points.take(rows, axis=1), self.labels.take(rows))

    def with_residuals(self, residuals: np.ndarray) -> "Variable":
        """These in place of the points, at unit scale, but not those that are only roundoff."""
        spreads = residuals.std(axis=1)
        return self._replace(points=residuals[spreads > 1e-10] / spreads[spreads > 1e-10, None])

    def beside(self, other: "Variable") -> "Variable":
        return Variable(
            np.concatenate([self.points, other.points]), join(self.labels, other.labels)
        )


def information(x: Variable, y: Variable, z: Variable | None = None, *, k: int, seed: int) -> float:
    """`I(x; y | z)` in nats. For independent variables it scatters around 0."""
    z = Variable.empty(len(x.labels.codes)) if z is None else z
    _check_classes(z.labels)
    if len(x.points) + len(y.points) + len(z.points):
        return raw_information(x, y, z, k=k, seed=seed)
    return _less_chance(x.labels, y.labels, z.labels, seed)


def raw_information(x: Variable, y: Variable, z: Variable, *, k: int, seed: int) -> float:
    """`information`, with nothing taken off a table for chance."""
    if not len(x.points) + len(y.points) + len(z.points):
        return _plug_in(x.labels, y.labels, z.labels)
    x, y = less_linear_trend(x, z), less_linear_trend(y, z)
    if x.is_constant() or y.is_constant():
        return 0.0
    y, x = sorted((y, x), key=lambda each: each.labels.occupied())
    if y.labels.occupied() > 1:  # rare pairs of two variables' classes would have no neighbours
        codes = tame(y.labels.codes.astype(float), seed, _OWN_STREAM)
        y = Variable(np.vstack([y.points, codes]), Symbols.constant(len(codes)))
    joint = x.beside(y).beside(z)
    # A sample alone in its class reaches everywhere, and so adds nothing.
    radii, terms = np.full(len(x.labels.codes), np.inf), 0.0
    for rows, points in classes(joint):
        depth = min(k, points.shape[1] - 1)
        radii[rows] = neighbor_distances(points, depth, chebyshev=True) * _JUST_INSIDE
        terms += points.shape[1] * (digamma(depth) - digamma(1))
    crowding = _crowding(x.beside(z), radii) + _crowding(y.beside(z), radii) - _crowding(z, radii)
    return float(digamma(1) + (terms - crowding) / len(radii))


def less_linear_trend(variable: Variable, z: Variable) -> Variable:
    """The residuals of a linear regression on z, at unit scale. Given z, they tell the same.

    What z explains would otherwise set the size of the cubes, and hide the rest.
    """
    if not (len(variable.points) and len(z.points)):
        return variable
    given, points = (
        each - each.mean(axis=1, keepdims=True) for each in (z.points, variable.points)
    )
    return variable.with_residuals(points - np.linalg.lstsq(given.T, points.T)[0].T @ given)


def shuffle_within(groups: Symbols, random: np.random.Generator) -> np.ndarray:
    """A random permutation that moves each row only within its group."""
    order = random.permutation(len(groups.codes))
    if groups.size > 1:
        order[groups.order()] = order[groups.take(order).order()]
    return order


def classes(variable: Variable) -> Iterator[tuple[np.ndarray | slice, np.ndarray]]:
    """The rows and the points of each class that has several."""
    if variable.labels.size == 1:
        yield slice(None), variable.points
        return
    order, sizes = variable.labels.order(), variable.labels.counts()
    for stop, size in zip(sizes.cumsum()[sizes > 1], sizes[sizes > 1], strict=True):
        yield (rows := order[stop - size : stop]), variable.points.take(rows, axis=1)


def _check_classes(labels: Symbols) -> None:
    """Refuse a condition whose classes are so small that any estimate would be about 0."""
    if labels.size == 1:
        return
    sizes = labels.counts()
    if sizes[sizes < _SMALLEST_CLASS].sum() > sizes.sum() / 2 and labels.occupied() > 1:
        raise ValueError(
            f"the condition has {labels.occupied()} different labels in {sizes.sum()} rows, too "
            "many to compare rows within each; use fewer labels, or convert them to numbers"
        )


def _crowding(variable: Variable, radii: np.ndarray) -> float:
    """The sum of ψ(n), where n counts the samples of its class within each sample's radius."""
    if not len(variable.points):
        sizes = variable.labels.counts()
        return float(sizes @ digamma(np.maximum(sizes, 1)))
    counts = np.ones(len(radii), np.int64)
    for rows, points in classes(variable):
        counts[rows] = count_within(points, radii[rows])
    frequencies = np.bincount(np.maximum(counts, 1))
    counts = np.flatnonzero(frequencies)
    return float(frequencies[counts] @ digamma(counts))


def _less_chance(x: Symbols, y: Symbols, z: Symbols, seed: int) -> float:
    """The information of a table of labels, less what chance puts in a sparse one."""
    size, random = len(x.codes), generator(seed, _OWN_STREAM)
    found, most = _plug_in(x, y, z), min(_plug_in(x, x, z), _plug_in(y, y, z))
    chances: list[float] = []
    while len(chances) < _MOST_SHUFFLES:
        chances.append(_plug_in(x.take(shuffle_within(z, random)), y, z))
        if len(chances) * size >= _SHUFFLED_ROWS and chances[0] < most / 2:
            break
    excess = found - float(np.mean(chances))
    # Stretching the excess lets full dependence reach the most. Noise must not be stretched, or
    # a column of names with one repeat would tell everything half of the time.
    ceiling = float(np.mean(chances) + 3 * np.std(chances))
    if found - ceiling < 1e-9:
        return excess if abs(excess) > 1e-9 else 0.0
    return max(excess, most * (found - ceiling) / (most - ceiling))


def _plug_in(x: Symbols, y: Symbols, z: Symbols) -> float:
    xz, yz, xyz, of_z = (
        count_entropy(each.counts()) for each in (join(x, z), join(y, z), join(x, y, z), z)
    )
    return xz + yz - xyz - of_z
