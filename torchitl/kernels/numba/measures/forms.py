"""The fast forms of `operations.public`: which sums each measure takes."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchitl._core.inputs import result_dtype
from torchitl._core.jit import jit
from torchitl.kernels.interface import FastForm, Result, Wanted
from torchitl.kernels.numba.arrays import Array, Declined, as_array
from torchitl.kernels.numba.measures import by_fields, results
from torchitl.kernels.numba.measures.by_totals import (
    CAUCHY_SCHWARZ,
    CENTRING,
    CROSS_POTENTIAL,
    ENTROPY,
    EUCLIDEAN,
    LOG_POTENTIAL,
    POTENTIAL,
    add_paired,
    totals,
)
from torchitl.kernels.numba.measures.forces import forces
from torchitl.kernels.numba.measures.mmd import pooled_mmd, pooling_pays
from torchitl.kernels.numba.measures.space import Space, as_points
from torchitl.kernels.operations.hsic import CLASS_DISTANCE
from torchitl.kernels.operations.public import (
    AtPoints,
    OfConditionals,
    OfGroups,
    OfOneSet,
    OfPartners,
    OfTwoSets,
    OfTwoVariables,
)
from torchitl.kernels.operations.rule_width import RuleWidth
from torchitl.kernels.operations.sums import NEAR_ONE

_X, _XY, _WEIGHTS, _BOTH_WEIGHTS = ("x",), ("x", "y"), ("weights",), ("weights_x", "weights_y")
_DENSITIES = "euclidean_divergence", "cross_information_potential", "euclidean_mutual_information"
_HALF_VARIANCE = math.sqrt(0.5)
_OF_TWO_SETS = {
    "cs_divergence": CAUCHY_SCHWARZ,
    "cross_information_potential": CROSS_POTENTIAL,
    "euclidean_divergence": EUCLIDEAN,
    "mmd": EUCLIDEAN,
}


class _Classes(NamedTuple):
    y: Array
    sigma: float = 1.0


def _declining(form: Callable[[Any, Wanted], Result]) -> FastForm:
    """None of these forms has a gradient by weights."""

    @functools.wraps(form)
    def fast_form(call: Any, wanted: Wanted) -> Result | None:
        if "weights" in wanted or "weights_x" in wanted or "weights_y" in wanted:
            return None
        try:
            return form(call, wanted)
        except Declined:
            return None

    return fast_form


@_declining
def of_one_set(call: OfOneSet, wanted: Wanted) -> Result:
    name, dtype = call.name, result_dtype(call.x)
    is_matrix = name == "_matrix_entropy_of_order_two"
    space = Space(call, _X, _WEIGHTS, "sigma", wanted, dtype, 0.5 if is_matrix else 1.0)
    if call.alpha != 2:
        values = by_fields.renyi_entropy(space, call.alpha - 1.0)
        return results.entropy(call, wanted, values, space)
    if name == "information_potential":
        return results.density(call, wanted, totals(space, POTENTIAL), [space])
    values = totals(space, LOG_POTENTIAL if name == "log_mean_kernel" else ENTROPY)
    if name.endswith("entropy"):
        return results.entropy(call, wanted, values, space)
    if is_matrix and dtype == torch.float32 and np.count_nonzero(values < -NEAR_ONE):
        raise Declined
    return results.plain(call, wanted, values, [space])


@_declining
def of_two_sets(call: OfTwoSets, wanted: Wanted) -> Result:
    name, dtype = call.name, result_dtype(call.x, call.y)
    space = Space(call, _XY, _BOTH_WEIGHTS, "sigma", wanted, dtype)
    finish = results.density if name in _DENSITIES else results.plain
    if name == "renyi_divergence":
        values = by_fields.renyi_divergence(space, call.alpha - 1.0)
    elif _OF_TWO_SETS[name] is EUCLIDEAN and (
        call.unbiased or call.scales != (1,) or pooling_pays(space)
    ):
        values = pooled_mmd(space, call.scales, call.unbiased)
    else:
        values = totals(space, _OF_TWO_SETS[name])
    return finish(call, wanted, values, [space])


@_declining
def of_partners(call: OfPartners, wanted: Wanted) -> Result:
    dtype = result_dtype(call.x, call.y)
    space = Space(call, _XY, _WEIGHTS * 2, "sigma", wanted, dtype, _HALF_VARIANCE)
    values = totals(space, CENTRING) if call.centered else np.zeros(len(space.sigma))
    add_paired(space, values)
    return results.density(call, wanted, values, [space])


@_declining
def of_two_variables(call: OfTwoVariables, wanted: Wanted) -> Result:
    name, dtype = call.name, result_dtype(call.x, call.y)
    if call.unbiased and call.weights is not None:
        raise Declined
    x = Space(call, _X, _WEIGHTS, "sigma", wanted, dtype)
    if call.discrete_y:
        y = Space(_Classes(_places(call.y, x)), ("y",), (), "sigma", (), dtype)
    else:
        sigma_name = _second_width(call)
        weights = _WEIGHTS if type(getattr(call, sigma_name)) is str else ()  # only a rule asks
        y = Space(call, ("y",), weights, sigma_name, wanted, dtype)
    if name == "renyi_mutual_information":
        values = by_fields.renyi_information(x, y, call.alpha - 1.0)
    else:
        values = by_fields.dependence(x, y, name != "cs_mutual_information", call.unbiased)
    finish = results.density if name in _DENSITIES else results.plain
    return finish(call, wanted, values, [x] if call.discrete_y else [x, y])


@_declining
def of_conditionals(call: OfConditionals, wanted: Wanted) -> Result:
    dtype = result_dtype(*call[:4])
    conditions = Space(call, ("x", "u"), (), "sigma", wanted, dtype)
    outcomes = Space(call, ("y", "v"), (), _second_width(call), wanted, dtype)
    values = by_fields.conditional_divergence(conditions, outcomes)
    return results.plain(call, wanted, values, [conditions, outcomes])


@_declining
def of_groups(call: OfGroups, wanted: Wanted) -> Result:
    dtype = result_dtype(call.x)
    space = Space(call, _X, (), "sigma", wanted, dtype)
    values, by_assignments = by_fields.group_divergence(
        space, as_points(call.assignments, torch.float64)
    )
    gradients = {"assignments": by_assignments} if "assignments" in wanted else {}
    space.add_gradients(None, gradients)
    return results.per_set(call, values, space, gradients)


@_declining
def at_points(call: AtPoints, wanted: Wanted) -> Result:
    rows = call.x if call.at is None else call.at
    dtype, logarithm = result_dtype(call.x, rows), call.name == "parzen_log_density"
    names, narrowing = _X if call.at is None else ("x", "at"), _HALF_VARIANCE if logarithm else 1.0
    space = Space(call, names, _WEIGHTS, "sigma", wanted, dtype, narrowing, seen=1)
    if wanted:
        space.points = [each.copy() for each in space.points]
    log_unit = space.log_normaliser()
    if not logarithm and np.count_nonzero(abs(log_unit) > results.MAX_LOG_FACTOR):
        raise Declined
    if call.name == "information_forces":
        values, pull_back = forces(space, log_unit)
    else:
        values, pull_back = _field(space, log_unit, logarithm)
    shapes = results.shapes_of(call, wanted)

    def pullback(grad: Tensor) -> dict[str, Tensor]:
        gradients: dict[str, Array] = {}
        with np.errstate(all="ignore"):
            space.add_gradients(pull_back(as_array(grad, values.shape, keep=False)), gradients)
        return results.as_gradients(gradients, shapes)

    return results.as_value(values, space, call.result_shape()), pullback


def _field(space: Space, log_unit: Array, logarithm: bool) -> tuple[Array, Callable[[Array], Any]]:
    """As `forces`."""
    if space.sigma_from_points:
        raise Declined  # that gradient may prove inexact, and a backward pass cannot decline
    logs, of_logs = by_fields.log_field(space, rows=len(space.points) - 1, columns=0)
    values = logs + log_unit[:, None] if logarithm else np.exp(logs + log_unit[:, None])

    def pull_back(by_values: Array) -> Array | None:
        by_logs = by_values.astype(np.float64) if logarithm else by_values * values
        of_logs(by_logs)
        return by_logs.sum(1) if space.varies else None

    return values, pull_back


@_declining
def of_rule(call: RuleWidth, wanted: Wanted) -> Result:
    x, count = call.x, 1 if call.y is None else 2
    if not x.numel():
        raise Declined
    space = Space(call, _XY[:count], _BOTH_WEIGHTS[:count], "rule", wanted, x.dtype)
    rule_gradient, widths, shapes = (
        space.rule_gradient,
        space.sigma,
        results.shapes_of(call, wanted),
    )
    starts = {"x": 0, "y": x.shape[-2]}

    def pullback(grad: Tensor) -> dict[str, Tensor]:
        by_sigma, gradients = as_array(grad, widths.shape, keep=False).astype(np.float64), {}
        for name, shape in shapes.items():
            by_points = np.zeros(shape, rule_gradient.slopes.dtype)  # type: ignore[union-attr]
            rule_gradient.add_to(by_points.reshape(-1, *shape[-2:]), by_sigma, starts[name])  # type: ignore[union-attr]
            gradients[name] = torch.from_numpy(by_points)
        return gradients

    return results.as_value(widths, space, (*x.shape[:-2], 1, -1)), pullback


def as_public(form: FastForm, family: Any, name: str) -> FastForm:
    """For an inner operation whose fields are the first of that family's."""

    def fast_form(arguments: Any, wanted: Wanted) -> Result | None:
        return form(family(*arguments, name=name), wanted) if arguments.x.numel() else None

    return fast_form


def _second_width(call: OfTwoVariables | OfConditionals) -> str:
    return "sigma" if call.sigma_y is None else "sigma_y"


def _places(labels: Tensor, x: Space) -> Array:
    """Classes as points on a line, out of each other's reach under a width of 1."""
    places = np.empty((*x.points[0].shape[:2], 1), x.points[0].dtype)
    if not _fill_places(as_array(labels.long(), (-1,), keep=False), places.reshape(-1)):
        raise Declined
    return places


@jit
def _fill_places(labels: Array, places: Array) -> bool:
    """Return whether float32 tells all of them apart."""
    for i in range(len(labels)):
        places[i] = labels[i] * CLASS_DISTANCE
        if not -(2**24) < labels[i] < 2**24:
            return False
    return True
