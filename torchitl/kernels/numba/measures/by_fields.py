"""Measures that are made of fields: one pass for the fields, and one for all gradients.

Each function returns the values, (B,), and adds the gradients to its spaces.
"""

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np

from torchitl._core import thresholds
from torchitl._core.jit import jit_reordered
from torchitl.kernels.numba.arrays import Array, Declined, Extent
from torchitl.kernels.numba.measures import field_formulas as formulas
from torchitl.kernels.numba.measures.space import Space
from torchitl.kernels.numba.series.series import series_pays
from torchitl.kernels.numba.two_pass.fields import Fields
from torchitl.kernels.numba.two_pass.log_fields import LEAST_SUM, log_sum_in_arrays
from torchitl.kernels.numba.two_pass.small_sets import (
    SmallSets,
    are_small,
    even_weights,
)
from torchitl.kernels.operations.hsic import coefficients
from torchitl.kernels.operations.log_sum import LogSum

# A few pairs foretell whether a total underflows, which spares a wasted pass.
_MOST_EXPONENT = {size: -0.75 * math.log(least) for size, least in LEAST_SUM.items()}
_TRIAL_PAIRS = 16


def totals(space: Space, factors: Array, logarithm: bool, relative: bool) -> Array:
    """See `Totals`. The sets are small. Where both need a total, they are channels of a union."""
    points, values, x = space.points, np.empty(len(space.sigma)), space.points[0]
    is_union, is_cross = len(factors) > 1 and bool(factors[0, 0]), not factors[0, 0]
    if is_union:
        union, rows = _union(space)
        points, columns = [union], rows
    else:
        rows = columns = _weights(space, 0)
        if is_cross:
            factors, columns = factors[:1, 1:], _weights(space, 1)
    for size in precisions(space, relative):
        if size != x.itemsize:
            rows, columns, *points = (each.astype(np.float64) for each in (rows, columns, *points))
        path = SmallSets(points, [space.sigma], columns)
        fields = path.forward(leave_one_out=False)
        if formulas.totals(fields, rows, factors, logarithm, LEAST_SUM[size] * relative, values):
            if is_cross:
                _pull_back_field(path, fields, space, 0, 1)
            else:
                _pull_back(path, fields, (space,), is_union)
            return values
    raise Declined


def precisions(space: Space, relative: bool, is_large: bool = False) -> Sequence[int]:
    """The bytes per number in which a total between two sets is worth trying."""
    own = space.points[0].itemsize
    if not relative:
        return (own,)
    exponent = _least_exponent(*space.points, space.sigma)
    if is_large:  # the series and skipped tiles hold little more in float64
        return () if exponent > _MOST_EXPONENT[4] else (own,)
    return [size for size in range(own, 9, 4) if not exponent > _MOST_EXPONENT[size]]


def dependence(x: Space, y: Space, hsic: bool, unbiased: bool) -> Array:
    """The HSIC, or else the Cauchy-Schwarz mutual information."""
    sets, count, _ = x.points[0].shape
    if unbiased and count < 4:
        raise Declined
    path = _path(x.points + y.points, (x, y), _channel(x, 0), may_skip_tiles=False)
    fields, values = path.forward(leave_one_out=unbiased), np.empty(sets)
    formulas.dependence(fields, path.weights, hsic, *coefficients(count, unbiased), values)
    _pull_back(path, fields, (x, y))
    return values


def renyi_information(x: Space, y: Space, power: float) -> Array:
    path = _path(x.points + y.points, (x, y), _channel(x, 0))
    fields = path.forward(leave_one_out=False)
    logs = np.empty(path.x.shape[:2])
    if not formulas.log_ratios(fields, path.weights, LEAST_SUM[path.x.itemsize], logs):
        raise Declined
    values = _log_power_mean(logs, x, power, 1.0)
    if _has_gradient(x) or _has_gradient(y):
        _pull_back(path, logs[:, None, None] * fields, (x, y))
    return values


def renyi_entropy(space: Space, power: float) -> Array:
    """Without its normaliser."""
    logs, pull_back = log_field(space, rows=0, columns=0)
    values = _log_power_mean(logs, space, power, -1.0)
    pull_back(logs)
    return values


def renyi_divergence(space: Space, power: float) -> Array:
    cross, pull_back_cross = log_field(space, rows=0, columns=1)
    logs, pull_back = log_field(space, rows=0, columns=0)
    logs -= cross
    values = _log_power_mean(logs, space, power, 1.0)
    pull_back(logs)
    pull_back_cross(-logs)
    return values


def _log_power_mean(logs: Array, space: Space, power: float, sign: float) -> Array:
    """Over the first set, times the sign. The logarithms turn into the gradients by them."""
    values = np.empty(len(logs))
    formulas.log_power_mean(logs, _weights(space, 0), power, sign, values)
    return values


def log_field(space: Space, rows: int, columns: int) -> tuple[Array, Callable[[Array], None]]:
    """Of one set at the points of another, (B, N), and a function to take the gradient by it."""
    x, y = space.points[rows], space.points[columns]
    if are_small(len(x), x.shape[1], y.shape[1], x.shape[2], saving=2.5):
        path = SmallSets([x] if x is y else [x, y], [space.sigma], _channel(space, columns))
        fields, logs = path.forward(leave_one_out=False), np.empty(x.shape[:2])
        pull_back = functools.partial(_pull_back_logs, path, fields, space, rows, columns)
        if formulas.logarithms(fields, LEAST_SUM[x.itemsize], logs):
            return logs, functools.partial(pull_back, None)
        if x is not y:
            shifts = path.shift_rows(fields, LEAST_SUM[x.itemsize])
            return np.log(fields[:, 0, 0]) + shifts, functools.partial(pull_back, shifts)
    if x.shape[2] <= 2 and (x.size > thresholds.NUMPY_MAX_ELEMENTS or space.sigma_from_points):
        raise Declined  # the series may serve, beside which NumPy's operations would count
    sides = {"x": rows} if rows == columns else {"x": rows, "y": columns}
    moving = [name for name, index in sides.items() if space.moves[index]]
    wanted = [*moving, "sigma"] if space.wants_sigma else moving
    sigma, weights = space.sigma[:, None], space.weights[columns]
    arrays = LogSum(x, None if rows == columns else y, sigma, None, weights, per_row=True)
    found, pullback = log_sum_in_arrays(arrays, wanted)  # type: ignore[misc]

    def pull_back_any(by_logs: Array) -> None:
        gradients = pullback(by_logs.astype(found.dtype)) if wanted else {}
        for name in moving:
            space.add(sides[name], gradients[name])
        if space.wants_sigma:
            space.by_sigma += gradients["sigma"][:, 0]

    return found.astype(np.float64), pull_back_any


def _pull_back_logs(
    path: SmallSets, fields: Array, space: Space, rows: int, columns: int,
    shifts: Array | None, by_logs: Array,
) -> None:  # fmt: skip
    if _has_gradient(space):
        np.divide(by_logs.reshape(fields.shape), fields, fields)
        _pull_back_field(path, fields, space, rows, columns)
        if space.wants_sigma and shifts is not None:
            space.by_sigma -= 2 * (by_logs * shifts).sum(1, keepdims=True) / space.sigma


def _pull_back_field(
    path: SmallSets, by_fields: Array, space: Space, rows: int, columns: int
) -> None:
    moves_x, moves_y = space.moves[rows], rows != columns and space.moves[columns]
    if moves_x or moves_y or space.wants_sigma:
        by_x, by_y, by_sigmas = path.backward(
            by_fields, range(by_fields.shape[3] * moves_x), moves_y, True
        )
        if moves_x:
            space.add(rows, by_x)
        if moves_y:
            space.add(columns, by_y)
        if space.wants_sigma:
            space.by_sigma += by_sigmas[:, :1]


def conditional_divergence(conditions: Space, outcomes: Space) -> Array:
    """The two sets are two channels of their union."""
    spaces = conditions, outcomes
    (points, members), others = _union(conditions), np.concatenate(outcomes.points, 1)
    values, count = np.empty(len(points)), conditions.points[0].shape[1]
    for size in range(points.itemsize, 9, 4):
        points, others, members = (
            each.astype(f"f{size}", copy=False) for each in (points, others, members)
        )
        path = _path([points, others], spaces, members)
        fields = path.forward(leave_one_out=False)
        if formulas.conditional(fields, count, LEAST_SUM[size], values):
            _pull_back(path, fields, spaces, union=True)
            return values
    raise Declined


def group_divergence(space: Space, assignments: Array) -> tuple[Array, Array]:
    """Also the gradient by the (B, N, K) assignments. It declines groups that barely overlap."""
    sets, _, groups = assignments.shape
    members = assignments.swapaxes(1, 2).astype(np.float64, order="C")
    totals = members.sum(2, keepdims=True)
    if not (members.min() >= 0 and 1e-15 < totals.min() <= totals.max() < 1e15):
        raise Declined
    members /= totals
    path = _path(space.points, [space], members.astype(space.points[0].dtype))
    fields = path.forward(leave_one_out=False)[:, 0]
    overlaps, values = members @ fields.swapaxes(1, 2), np.empty(sets)
    if not formulas.groups(overlaps, LEAST_SUM[4] * groups * groups, values):
        raise Declined
    _pull_back(path, (overlaps @ members)[:, None], [space])
    return values, (overlaps @ fields * (2 / totals)).swapaxes(1, 2).copy()


def _has_gradient(space: Space) -> bool:
    return space.varies or True in space.moves


def _channel(space: Space, index: int) -> Array | None:
    weights = space.weights[index]
    return None if weights is None else weights[:, None]


def _weights(space: Space, index: int) -> Array:
    """As `_channel`, with even ones for None."""
    points, weights = space.points[index], space.weights[index]
    if weights is None:
        return even_weights(len(points), points.shape[1], points.dtype)
    return weights[:, None]


def _union(space: Space) -> tuple[Array, Array]:
    """Both sets as one, and their weights as its two channels."""
    (x, y), (weights_x, weights_y) = space.points, space.weights
    count, members = x.shape[1], _even_members(len(x), x.shape[1], y.shape[1], x.dtype)
    if weights_x is not None or weights_y is not None:
        members = members.copy()
        if weights_x is not None:
            members[:, 0, :count] = weights_x
        if weights_y is not None:
            members[:, 1, count:] = weights_y
    return np.concatenate(space.points, 1), members


@functools.lru_cache(maxsize=4)
def _even_members(sets: int, count: int, others: int, dtype: np.dtype) -> Array:
    members = np.zeros((sets, 2, count + others), dtype)
    members[:, 0, :count], members[:, 1, count:] = 1 / count, 1 / others
    return members


def _path(
    points: list[Array], spaces: Sequence[Space], weights: Array | None, may_skip_tiles: bool = True
) -> Fields | SmallSets:
    """For one or two variables. It declines where another path takes less than quadratic time."""
    first, last = spaces[0], spaces[-1]
    sets, count, dimensions = points[0].shape
    sigmas = [first.sigma] if first is last else [first.sigma, last.sigma]
    dimensions += 0 if first is last else points[1].shape[2]
    if are_small(sets, count, count, dimensions):
        return SmallSets(points, sigmas, weights)
    if (may_skip_tiles and count * count >= thresholds.SKIP_TILES_MIN_PAIRS) or series_pays(
        Extent(sets, count, count, dimensions, True), points[0].itemsize == 4
    ):
        raise Declined
    return Fields.of(points, sigmas, weights, _has_gradient(first) or _has_gradient(last))


def _pull_back(
    path: Fields | SmallSets, by_fields: Array, spaces: Sequence[Space], union: bool = False
) -> None:
    """Each variable is its space's first set, or the union of both."""
    first, last = spaces[0], spaces[-1]
    count, total = first.points[0].shape[1], by_fields.shape[3]
    rows = range(0 if first.moves[0] else count, total if union and first.moves[1] else count)
    by_y, wants_sigma = path.joint and True in last.moves, first.wants_sigma or last.wants_sigma
    if not (rows or by_y or wants_sigma):
        return
    found = path.backward(by_fields, rows, by_y, wants_sigma)
    for index, space in enumerate(spaces):
        if space.moves[0]:
            space.add(0, np.ascontiguousarray(found[index][:, :count]) if union else found[index])
        if union and space.moves[1]:
            space.add(1, np.ascontiguousarray(found[index][:, count:]))
        if space.wants_sigma:
            space.by_sigma += found[2][:, index : index + 1]


@jit_reordered
def _least_exponent(x: Array, y: Array, sigma: Array) -> float:
    """The least |t|² among a few pairs, in the set where that is largest."""
    largest = 0.0
    for s in range(len(x)):
        least = math.inf
        for trial in range(_TRIAL_PAIRS):
            i, j, squared = trial * x.shape[1] // _TRIAL_PAIRS, trial % y.shape[1], 0.0
            for k in range(x.shape[2]):
                t = (x[s, i, k] - y[s, j, k]) / (2 * sigma[s, k if sigma.shape[1] > 1 else 0])
                squared += t * t
            least = squared if squared < least else least
            if least < 10:
                break
        largest = least if least > largest else largest
    return largest
