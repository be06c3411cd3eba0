"""Matrix-based entropy and information from the user's own Gram matrices, of any kernel."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from torchitl._core.devices import can_read, numpy_view, widest_float
from torchitl._core.inputs import (
    as_alpha,
    batch_shape,
    check_device,
    check_list,
    check_tensor,
    result_dtype,
)
from torchitl.kernels.operations.spectral_entropy import check_matrix_size, spectral_entropy


def gram_entropy(gram: Tensor, *, alpha: float) -> Tensor:
    """The `matrix_entropy` of a given kernel matrix.

        S(K) = log Σ λ^α / (1 - α),   for the eigenvalues λ of K / tr K

    Args:
        gram: (..., N, N), symmetric and positive semi-definite. Orders other than 2 take up to
            2^26 elements.
        alpha: The order, from 0 to inf.

    Returns:
        (...), one value per matrix, in nats.

    Example:
        >>> gram_entropy(torch.eye(4), alpha=1.01)
        tensor(1.3863)
    """
    return _combined(_checked({"gram": gram}), as_alpha(alpha))


def gram_joint_entropy(grams: Sequence[Tensor], *, alpha: float) -> Tensor:
    """The `gram_entropy` of the elementwise product of a list of (..., N, N) matrices.

        S(K, L, ...) = S(K ∘ L ∘ ...)

    Example:
        >>> gram_joint_entropy([torch.eye(4), torch.ones(4, 4)], alpha=2)
        tensor(1.3863)
    """
    return _combined(_checked_list(grams), as_alpha(alpha))


def gram_conditional_entropy(gram_x: Tensor, gram_y: Tensor, *, alpha: float) -> Tensor:
    """The `gram_entropy` of x given y, from their (..., N, N) matrices K and L.

        S(K | L) = S(K ∘ L) - S(L)

    Example:
        >>> gram_conditional_entropy(torch.eye(4), torch.ones(4, 4), alpha=2)
        tensor(1.3863)
    """
    grams, alpha = _checked({"gram_x": gram_x, "gram_y": gram_y}), as_alpha(alpha)
    return _combined(grams, alpha, less=[1])


def gram_mutual_information(gram_x: Tensor, gram_y: Tensor, *, alpha: float) -> Tensor:
    """The mutual information of x and y, from their (..., N, N) matrices K and L.

        I = S(K) + S(L) - S(K ∘ L)

    Example:
        >>> labels = torch.tensor([0, 0, 1, 1])
        >>> gram_mutual_information(torch.eye(4), labels[:, None] == labels, alpha=1)
        tensor(0.6931)
    """
    return _total_correlation(_checked({"gram_x": gram_x, "gram_y": gram_y}), as_alpha(alpha))


def gram_total_correlation(grams: Sequence[Tensor], *, alpha: float) -> Tensor:
    """The dependence among the variables behind a list of (..., N, N) matrices.

        T = S(K) + S(L) + ... - S(K ∘ L ∘ ...)

    Example:
        >>> gram_total_correlation([torch.eye(4)] * 3, alpha=2)
        tensor(2.7726)
    """
    return _total_correlation(_checked_list(grams), as_alpha(alpha))


def _total_correlation(grams: list[Tensor], alpha: float) -> Tensor:
    return 0 - _combined(grams, alpha, less=range(len(grams)))  # a plain minus could give -0


def _combined(grams: list[Tensor], alpha: float, less: Sequence[int] = ()) -> Tensor:
    """The entropy of the matrices' elementwise product, less the entropies of some of them."""
    result = result_dtype(*grams)
    dtype = result if alpha == 2 else widest_float(grams[0].device)
    if alpha != 2:
        check_matrix_size(
            torch.broadcast_shapes(*(gram.shape[:-2] for gram in grams)), grams[0].shape[-1]
        )
    scaled = [_unit_scaled(gram.to(dtype)) for gram in grams]

    def entropy(indices: Sequence[int]) -> Tensor:
        matrix, entries = scaled[indices[0]], dtype
        for index in indices[1:]:
            matrix = matrix * scaled[index]
        if alpha == 2:
            trace = matrix.diagonal(0, -2, -1).sum(-1)
            return 2 * trace.log() - (matrix * matrix).sum((-2, -1)).log()
        for own in [grams[index].dtype for index in indices]:
            if own.is_floating_point and torch.finfo(own).eps > torch.finfo(entries).eps:
                entries = own
        return spectral_entropy(matrix, alpha, entries, result)

    value = entropy(range(len(grams)))
    for index in less:
        value = value - entropy([index])
    return value.to(result)


def _unit_scaled(gram: Tensor) -> Tensor:
    largest = gram.detach().diagonal(0, -2, -1).amax(-1)
    return gram / largest.where(largest > 0, math.nan)[..., None, None]


def _checked_list(grams: Sequence[Tensor]) -> list[Tensor]:
    check_list("grams", grams)
    return _checked({f"grams[{index}]": gram for index, gram in enumerate(grams)})


def _checked(grams: dict[str, Tensor]) -> list[Tensor]:
    first_name, first = next(iter(grams.items()))
    for name, gram in grams.items():
        check_tensor(name, gram)
        check_device(name, gram, first_name, first)
        if gram.ndim < 2 or gram.shape[-2:] != first.shape[-1:] * 2 or not gram.shape[-1]:
            raise ValueError(
                f"{name} must be shaped (..., N, N), with the same N > 0 for all matrices, "
                f"got {tuple(gram.shape)}"
            )
        if can_read(gram):
            _check_values(name, gram.detach().to(result_dtype(gram)))
    batch_shape({name: gram.shape[:-2] for name, gram in grams.items()})
    return list(grams.values())


def _check_values(name: str, gram: Tensor) -> None:
    """Catch a matrix of distances, or the kernel between two different sets."""
    entries = numpy_view(gram)
    largest = entries.diagonal(0, -2, -1).max(-1)
    if (largest <= 0).any():
        raise ValueError(f"{name} must have a positive diagonal, got at most {largest.min():g}")
    with np.errstate(all="ignore"):  # inf must reach the result in silence
        skew = abs(entries[..., :8, :] - entries.mT[..., :8, :]).max((-2, -1))
    if (skew > 0.02 * largest).any():  # more than bfloat16's rounding
        raise ValueError(f"{name} must be symmetric, got entries that differ by {skew.max():g}")
