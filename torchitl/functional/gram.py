"""Matrix-based entropy and information from the user's own Gram matrices, of any kernel."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from torchitl._core.devices import can_read, numpy_view
from torchitl._core.inputs import (
    as_alpha,
    batch_shape,
    check_device,
    check_list,
    check_tensor,
    result_dtype,
)
from torchitl.kernels.operations.matrix_entropies import (
    MAX_SKEW,
    ROWS_CHECKED,
    entropies_at_once,
    matrix_entropies,
)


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
    return _entropies({"gram": gram}, (1,), alpha)


def gram_joint_entropy(grams: Sequence[Tensor], *, alpha: float) -> Tensor:
    """The `gram_entropy` of the elementwise product of a list of (..., N, N) matrices.

        S(K, L, ...) = S(K ∘ L ∘ ...)

    Example:
        >>> gram_joint_entropy([torch.eye(4), torch.ones(4, 4)], alpha=2)
        tensor(1.3863)
    """
    return _entropies(_named(grams), (1, *[0] * len(grams)), alpha)


def gram_conditional_entropy(gram_x: Tensor, gram_y: Tensor, *, alpha: float) -> Tensor:
    """The `gram_entropy` of x given y, from their (..., N, N) matrices K and L.

        S(K | L) = S(K ∘ L) - S(L)

    Example:
        >>> gram_conditional_entropy(torch.eye(4), torch.ones(4, 4), alpha=2)
        tensor(1.3863)
    """
    return _entropies({"gram_x": gram_x, "gram_y": gram_y}, (1, 0, -1), alpha)


def gram_mutual_information(gram_x: Tensor, gram_y: Tensor, *, alpha: float) -> Tensor:
    """The mutual information of x and y, from their (..., N, N) matrices K and L.

        I = S(K) + S(L) - S(K ∘ L)

    Example:
        >>> labels = torch.tensor([0, 0, 1, 1])
        >>> gram_mutual_information(torch.eye(4), labels[:, None] == labels, alpha=1)
        tensor(0.6931)
    """
    return _entropies({"gram_x": gram_x, "gram_y": gram_y}, (-1, 1, 1), alpha)


def gram_total_correlation(grams: Sequence[Tensor], *, alpha: float) -> Tensor:
    """The dependence among the variables behind a list of (..., N, N) matrices.

        T = S(K) + S(L) + ... - S(K ∘ L ∘ ...)

    Example:
        >>> gram_total_correlation([torch.eye(4)] * 3, alpha=2)
        tensor(2.7726)
    """
    return _entropies(_named(grams), (-1, *[1] * len(grams)), alpha)


def _entropies(grams: dict[str, Tensor], signs: tuple[int, ...], alpha: float) -> Tensor:
    _check_shapes(grams)
    variables = [(gram, None) for gram in grams.values()]
    job = variables, signs, as_alpha(alpha), result_dtype(*grams.values())
    value = entropies_at_once(*job)
    if value is not None:
        return value
    batch_shape({name: gram.shape[:-2] for name, gram in grams.items()})
    for name, gram in grams.items():
        if can_read(gram):
            _check_values(name, gram.detach().to(result_dtype(gram)))
    return matrix_entropies(*job)


def _named(grams: Sequence[Tensor]) -> dict[str, Tensor]:
    check_list("grams", grams)
    return {f"grams[{index}]": gram for index, gram in enumerate(grams)}


def _check_shapes(grams: dict[str, Tensor]) -> None:
    first_name, first = next(iter(grams.items()))
    for name, gram in grams.items():
        check_tensor(name, gram)
        check_device(name, gram, first_name, first)
        if gram.ndim < 2 or gram.shape[-2:] != first.shape[-1:] * 2 or not gram.shape[-1]:
            raise ValueError(
                f"{name} must be shaped (..., N, N), with the same N > 0 for all matrices, "
                f"got {tuple(gram.shape)}"
            )


def _check_values(name: str, gram: Tensor) -> None:
    """Catch a matrix of distances, or the kernel between two different sets."""
    entries = numpy_view(gram)
    largest = entries.diagonal(0, -2, -1).max(-1)
    if (largest <= 0).any():
        raise ValueError(f"{name} must have a positive diagonal, got at most {largest.min():g}")
    with np.errstate(all="ignore"):  # inf must reach the result in silence
        skew = abs(entries[..., :ROWS_CHECKED, :] - entries.mT[..., :ROWS_CHECKED, :]).max((-2, -1))
    if (skew > MAX_SKEW * largest).any():
        raise ValueError(f"{name} must be symmetric, got entries that differ by {skew.max():g}")
