"""Sums and differences of the entropies of Gram matrices, and of their elementwise product."""

import functools
import math
import operator
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from torchitl._core.devices import widest_float
from torchitl._core.inputs import batch_shape
from torchitl.kernels.engine import Operation
from torchitl.kernels.operations.gram import Gram, gram_matrix, log_trace_of_power
from torchitl.kernels.operations.spectral_entropy import check_matrix_size, spectral_entropy
from torchitl.kernels.pairs import Width

_WHOLE_ORDERS = (3, 4, 5, 6, 7, 8)  # up to four products, which cost less than eigenvalues
# A given matrix must be symmetric to this share of its diagonal, which is more than bfloat16's
# rounding. Its first rows are enough to catch the kernel between two different sets.
MAX_SKEW, ROWS_CHECKED = 0.02, 8

# Samples with their width, or a Gram matrix with None.
Variable = tuple[Tensor, Width | None]


class MatrixEntropies(NamedTuple):
    """The measure of one or two variables, with equal batch axes and one dtype."""

    x: Tensor
    y: Tensor | None
    sigma: Width | None
    sigma_y: Width | None
    signs: tuple[int, ...]
    alpha: float
    result: torch.dtype


def entropies_at_once(
    variables: Sequence[Variable], signs: tuple[int, ...], alpha: float, result: torch.dtype
) -> Tensor | None:
    """`matrix_entropies` in one operation. None if there is none, or a given matrix is at fault."""
    (x, sigma), (y, sigma_y) = variables[0], variables[-1]
    if alpha == 2 or (sigma is not None and alpha in _WHOLE_ORDERS) or len(variables) > 2:
        return None
    if x.shape[:-2] != y.shape[:-2] or not x.dtype == y.dtype in (torch.float32, torch.float64):
        return None
    check_matrix_size(x.shape[:-2], x.shape[-2])
    if len(variables) == 2:
        return _at_once(MatrixEntropies(x, y, sigma, sigma_y, signs, alpha, result), optional=True)
    alone = MatrixEntropies(x, None, sigma, None, signs, alpha, result)
    return _at_once(alone, optional=True) if len(signs) == 1 else None


def matrix_entropies(
    variables: Sequence[Variable], signs: tuple[int, ...], alpha: float, result: torch.dtype
) -> Tensor:
    """`signs[0]` times the joint entropy, plus each further sign times a variable's own."""
    if alpha != 2:
        batch = batch_shape({str(i): each.shape[:-2] for i, (each, _) in enumerate(variables)})
        check_matrix_size(batch, variables[0][0].shape[-2])
    given = variables[0][1] is None
    dtype = result if alpha == 2 else widest_float(variables[0][0].device)
    grams = [
        _unit_scaled(each.to(dtype)) if sigma is None else gram_matrix(Gram(each, sigma, result))
        for each, sigma in variables
    ]

    def entropy(indices: Sequence[int]) -> Tensor:
        matrix, entries = functools.reduce(operator.mul, [grams[i] for i in indices]), dtype
        if alpha == 2:
            trace = matrix.diagonal(0, -2, -1).sum(-1)
            return 2 * trace.log() - (matrix * matrix).sum((-2, -1)).log()
        if alpha in _WHOLE_ORDERS and not given and dtype == torch.float64:
            return log_trace_of_power(matrix, int(alpha)) / (1 - alpha)
        for own in [variables[index][0].dtype for index in indices if given]:
            if own.is_floating_point and torch.finfo(own).eps > torch.finfo(entries).eps:
                entries = own
        return spectral_entropy(matrix, alpha, entries)

    value = entropy(range(len(grams)))
    value = value if signs[0] > 0 else 0 - value  # a plain minus could give -0
    for index, sign in enumerate(signs[1:]):
        if sign:
            value = value + entropy([index]) if sign > 0 else value - entropy([index])
    return value.to(result)


def _unit_scaled(gram: Tensor) -> Tensor:
    largest = gram.detach().diagonal(0, -2, -1).amax(-1)
    return gram / largest.where(largest > 0, math.nan)[..., None, None]


def _reference(arguments: MatrixEntropies) -> Tensor:
    x, y, sigma, sigma_y, signs, alpha, result = arguments
    variables = [(x, sigma)] if y is None else [(x, sigma), (y, sigma_y)]
    return matrix_entropies(variables, signs, alpha, result)


_at_once = Operation(
    MatrixEntropies,
    reference=_reference,
    result=lambda each: each.x.new_empty(each.x.shape[:-2], dtype=each.result),
    per_set=lambda each: True,
)
