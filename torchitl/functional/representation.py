"""Measures of a network's features: how alike two layers are, and how many directions one uses."""

from torch import Tensor

from torchitl._core.devices import can_read, widest_float
from torchitl._core.inputs import as_alpha, as_points, batch_shape, check_flag, result_dtype
from torchitl._core.weights import as_weights
from torchitl.functional._alignment import kernel_alignment, largest_magnitude
from torchitl.functional._at_once import at_once
from torchitl.functional._joint import two_variables
from torchitl.functional._sigma import Sigma
from torchitl.functional.statistics import weights_of_enough
from torchitl.kernels.operations.hsic import CKA
from torchitl.kernels.operations.inner_products import inner_products
from torchitl.kernels.operations.public import OfMatrices
from torchitl.kernels.operations.spectral_entropy import check_matrix_size, spectral_entropy


@at_once(OfMatrices)
def cka(
    x: Tensor,
    y: Tensor,
    sigma: Sigma | None = None,
    *,
    sigma_y: Sigma | None = None,
    unbiased: bool = False,
    weights: Tensor | None = None,
) -> Tensor:
    """The centred kernel alignment of two sets of features of the same samples.

        CKA = HSIC(x, y) / √(HSIC(x, x) HSIC(y, y))

    It is 1 if y is x turned, scaled and shifted, and 0 if either is constant.

    Args:
        x: Features, (N,), (N, d) or (..., N, d). Flatten feature maps with `x.flatten(1)`.
        y: Other features of the same samples, in any dimension.
        sigma: None for the linear kernel, or the width of `hsic`'s Gaussian one.
        sigma_y: y's own, if it differs.
        unbiased: Take the unbiased HSIC, which needs 4 samples. Without it, independent features
            score near 1 once they outnumber the samples.
        weights: (..., N), not negative.

    Returns:
        (...), one value per set.

    Example:
        >>> x = torch.tensor([[0.0, 1.0], [0.5, 0.0], [3.0, 2.0], [4.0, 0.0]])
        >>> cka(x, x[:, 0]), cka(x, x[:, 1])
        (tensor(0.9712), tensor(0.2429))
    """
    check_flag("unbiased", unbiased)
    if sigma is None and sigma_y is not None:
        raise ValueError(f"the linear kernel has no width, but got sigma_y={sigma_y!r} alone")
    p, q = two_variables(x, y, 1.0 if sigma is None else sigma, sigma_y, weights)
    weights = weights_of_enough(p, "x", least=4) if unbiased else p.weights
    width, width_y = (None, None) if sigma is None else (p.sigma, q.sigma)
    # Under the linear kernel, only the CPU has a quicker way than the reference.
    compute = kernel_alignment if sigma is not None or can_read(x) else kernel_alignment.reference
    return p.result(compute(CKA(p.points, q.points, width, width_y, weights, unbiased)))


def effective_rank(x: Tensor, *, alpha: float = 1.0, weights: Tensor | None = None) -> Tensor:
    """How many directions the samples use, from 1 to min(N, d). It is 0 if all are 0.

        exp(-Σ λ log λ),   for the eigenvalues λ of xᵀx / tr xᵀx

    x is not centred, so a collapse to one point scores 1 whatever noise is left. On rows of unit
    length this is the Vendi score.

    Args:
        x: Features, (N,), (N, d) or (..., N, d).
        alpha: The order of the entropy, from 0 to inf. 2 gives the participation ratio, which needs
            no eigenvalues, and inf the stable rank.
        weights: (..., N), not negative.

    Returns:
        (...), one value per set.

    Example:
        >>> effective_rank(torch.eye(3)), effective_rank(torch.ones(3, 3))
        (tensor(3.), tensor(1.))
    """
    alpha, result = as_alpha(alpha), result_dtype(points := as_points("x", x))
    points = points.to(widest_float(x.device))
    if weights is not None:
        weights = as_weights("weights", weights, points)
        batch_shape({"x": points.shape[:-2], "weights": weights.shape[:-1]})
        present = weights > 0
        points = points * (weights.where(present, 1).sqrt() * present)[..., None]
    if points.dtype == result:  # otherwise it was widened, and no square can overflow
        size = largest_magnitude(points.detach()).amax(-1)
        points = points / size.masked_fill(size == 0, 1)[..., None, None]
    points = points if points.shape[-2] < points.shape[-1] else points.mT
    if alpha != 2:
        check_matrix_size(points.shape[:-2], points.shape[-2])
    matrix = inner_products(points)
    is_zero = matrix.diagonal(0, -2, -1).sum(-1) == 0
    matrix = matrix.masked_fill(is_zero[..., None, None], 1)
    matrix = matrix / matrix.diagonal(0, -2, -1).sum(-1)[..., None, None]
    if alpha == 2:
        rank = 1 / matrix.square().sum((-2, -1))
    else:
        rank = spectral_entropy(matrix, alpha, matrix.dtype).exp()
    return rank.masked_fill(is_zero, 0).to(result)
