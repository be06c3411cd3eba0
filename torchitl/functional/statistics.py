"""MMD and HSIC: the Euclidean measures without their normaliser, so they serve in any dimension."""

import math
from collections.abc import Sequence

from torch import Tensor

from torchitl._core.devices import can_read
from torchitl._core.inputs import as_positive, check_flag
from torchitl.functional._at_once import at_once
from torchitl.functional._estimates import two_sets
from torchitl.functional._joint import paired_variables
from torchitl.functional._parzen import Parzen
from torchitl.functional._sigma import Sigma
from torchitl.kernels.operations.broadcast import has_other_batch
from torchitl.kernels.operations.hsic import HSIC, independence_criterion
from torchitl.kernels.operations.mmd import MMD, squared_mmd
from torchitl.kernels.operations.public import OfTwoSets, OfTwoVariables


@at_once(OfTwoSets)
def mmd(
    x: Tensor,
    y: Tensor,
    sigma: Sigma,
    *,
    scales: Sequence[float] = (1,),
    unbiased: bool = False,
    weights_x: Tensor | None = None,
    weights_y: Tensor | None = None,
) -> Tensor:
    """The squared maximum mean discrepancy of two sets (Gretton et al.), at most 2.

        MMD² = mean k(x, x) + mean k(y, y) - 2 mean k(x, y)
        k(a, b) = mean_s exp(-|a - b|² / 4(sσ)²)

    Args:
        x: Samples, (N,), (N, d) or (..., N, d).
        y: Samples, (M,), (M, d) or (..., M, d).
        sigma: The window's standard deviation. A rule sees both sets together.
        scales: The multiples s of σ. They share one pass over the distances.
        unbiased: Leave out each sample's pair with itself. The result then averages 0 for sets
            from one distribution, and can be negative. Each set needs 2 samples.
        weights_x: (..., N), not negative.
        weights_y: (..., M), not negative.

    Returns:
        (...), one value per pair of sets.

    Example:
        >>> x, y = torch.tensor([0.0, 0.5, 3.0]), torch.tensor([0.0, 1.0, 2.0])
        >>> mmd(x, y, 1.0), mmd(x, y, 1.0, scales=(0.5, 1, 2), unbiased=True)
        (tensor(0.0739), tensor(-0.2016))
    """
    scales = as_scales(scales)
    check_flag("unbiased", unbiased)
    p, q = two_sets(x, y, sigma, weights_x, weights_y)
    a, b = p.weights, q.weights
    if unbiased:
        a, b = weights_of_enough(p, "x", least=2), weights_of_enough(q, "y", least=2)
    compute = squared_mmd.reference if has_other_batch(p.points, q.points) else squared_mmd
    return p.result(compute(MMD(p.points, q.points, p.sigma, a, b, scales, unbiased)))


@at_once(OfTwoVariables)
def hsic(
    x: Tensor,
    y: Tensor,
    sigma: Sigma,
    *,
    sigma_y: Sigma | None = None,
    unbiased: bool = False,
    discrete_y: bool = False,
    weights: Tensor | None = None,
) -> Tensor:
    """The Hilbert-Schmidt independence criterion of two variables (Gretton et al.), at most 1.

        HSIC = tr(K H L H) / N²,   K_ij = exp(-|x_i - x_j|² / 4σ²),   H = I - 1/N

    L is the like matrix of y.

    Args:
        x: Samples, (N,), (N, d) or (..., N, d).
        y: The samples that go with them, in any dimension.
        sigma: The window's standard deviation. A rule is applied to each variable by itself.
        sigma_y: y's own, if it differs.
        unbiased: Take the form of Song et al., which averages 0 for independent variables, and can
            be negative. It needs 4 samples.
        discrete_y: y holds class labels, (..., N), and L is 1 within a class and 0 elsewhere.
        weights: (..., N), not negative.

    Returns:
        (...), one value per set.

    Example:
        >>> x, y = torch.tensor([0.0, 0.5, 3.0, 4.0]), torch.tensor([0.0, 1.0, 2.0, 2.5])
        >>> hsic(x, y, 1.0), hsic(x, y, 1.0, unbiased=True)
        (tensor(0.0983), tensor(0.1928))
    """
    check_flag("unbiased", unbiased)
    p, q = paired_variables(x, y, sigma, sigma_y, weights, discrete_y=discrete_y)
    weights = weights_of_enough(p, "x", least=4) if unbiased else p.weights
    return p.result(
        independence_criterion(HSIC(p.points, q.points, p.sigma, q.sigma, weights, unbiased))
    )


def as_scales(scales: Sequence[float]) -> tuple[float, ...]:
    if not isinstance(scales, Sequence) or isinstance(scales, str):
        raise TypeError(f"scales must be a list or tuple of numbers, got {type(scales).__name__}")
    if not scales:
        raise ValueError("scales must hold at least one number, got none")
    return tuple([as_positive("scales", scale) for scale in scales])


def weights_of_enough(p: Parzen, name: str, least: int) -> Tensor | None:
    """The weights, if the set has enough samples for an unbiased form; else an error or NaN."""
    count, weights = p.points.shape[-2], p.weights
    if weights is not None:
        counts = weights.count_nonzero(-1)
        if can_read(counts) and counts.numel():
            count = int(counts.min())
        else:
            weights = weights.where(counts[..., None] >= least, math.nan)
    if count < least:
        maps = p.points.ndim > 2 and weights is None
        raise ValueError(
            f"the unbiased form needs at least {least} samples of positive weight, but {name} has "
            f"{count}; pass unbiased=False, or skip a short last batch with drop_last=True"
            + maps
            * "; if these are feature maps, pass them as flatten(1)"
        )
    return weights
