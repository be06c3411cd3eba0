"""The measures as users write them without torchitl, in the fastest dense forms we know."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

Width = float | Tensor
Kernel = Callable[[Tensor, Tensor, Width], Tensor]


def by_differences(x: Tensor, y: Tensor, sigma: Width) -> Tensor:
    differences = (x / (2 * sigma))[..., :, None, :] - (y / (2 * sigma))[..., None, :, :]
    return (-(differences * differences).sum(-1)).exp()


def by_product(x: Tensor, y: Tensor, sigma: Width) -> Tensor:
    """Faster in all but the fewest dimensions, but inexact away from the origin."""
    a = x / (2 * sigma)
    b = a if y is x else y / (2 * sigma)
    norms = (a * a).sum(-1)[..., :, None] + (b * b).sum(-1)[..., None, :]
    return torch.sub(norms, a @ b.mT, alpha=2).neg_().exp()


def log_normaliser(x: Tensor, sigma: Width) -> Width:
    width = 2 * math.sqrt(math.pi) * sigma
    if not isinstance(width, Tensor):
        return -x.shape[-1] * math.log(width)
    return -x.shape[-1] * (width.log().mean((-2, -1)) if width.ndim else width.log())


def median(x: Tensor) -> Tensor:
    """On at most 64 samples, which is as many pairs as ours takes."""
    return (
        torch.cdist(x[..., :64, :], x[..., :64, :]).flatten(-2).median(-1).values[..., None, None]
        / 2
    )


def silverman(x: Tensor) -> Tensor:
    (count, dimensions), ordered = x.shape[-2:], x.sort(-2).values
    robust = (ordered[..., 3 * count // 4, :] - ordered[..., count // 4, :]) / 1.349
    factor = (4 / (dimensions + 2) / count) ** (1 / (dimensions + 4))
    return factor * torch.minimum(x.std(-2), robust)[..., None, :]


RULES = {"median": median, "silverman": silverman}


def keops_entropy(x: Tensor, sigma: float) -> Tensor:
    from pykeops.torch import LazyTensor

    z = x / (2 * sigma)
    sums = (-LazyTensor(z[:, None, :]).sqdist(LazyTensor(z[None, :, :]))).exp().sum(1)
    return -log_normaliser(x, sigma) - (sums.mean() / len(x)).log()


def geomloss_divergence(x: Tensor, y: Tensor, sigma: float, backend: str) -> Tensor:
    from geomloss import SamplesLoss

    half_mmd = SamplesLoss("gaussian", blur=sigma * math.sqrt(2), backend=backend)(x, y)
    return 2 * half_mmd * math.exp(log_normaliser(x, sigma))


class Dense:
    """Methods are named as in `torchitl.functional`, and all take (x, y, sigma)."""

    def __init__(self, kernel: Kernel, weights: Tensor | None = None) -> None:
        self.kernel, self.weights = kernel, weights

    def field(self, x: Tensor, y: Tensor, sigma: Width) -> Tensor:
        return self.kernel(x, y, sigma).mean(-1)

    def potential(self, x: Tensor, y: Tensor, sigma: Width) -> Tensor:
        if self.weights is None:
            return self.kernel(x, y, sigma).mean((-2, -1))
        shares = (self.weights / self.weights.sum(-1, keepdim=True)).to(x.dtype)
        return ((self.kernel(x, y, sigma) @ shares[..., None]).squeeze(-1) * shares).sum(-1)

    def scale(self, x: Tensor, sigma: Width) -> Width:
        return math.e ** log_normaliser(x, sigma)

    def information_potential(self, x: Tensor, _: Tensor, sigma: Width) -> Tensor:
        return self.potential(x, x, sigma) * self.scale(x, sigma)

    def cross_information_potential(self, x: Tensor, y: Tensor, sigma: Width) -> Tensor:
        return self.potential(x, y, sigma) * self.scale(x, sigma)

    def potential_field(self, x: Tensor, _: Tensor, sigma: Width) -> Tensor:
        return self.field(x, x, sigma) * self.scale(x, sigma)

    def information_forces(self, x: Tensor, _: Tensor, sigma: Width) -> Tensor:
        kernel = self.kernel(x, x, sigma)
        pull = kernel @ x - kernel.sum(-1, keepdim=True) * x
        return pull * (self.scale(x, sigma) / (2 * sigma**2 * x.shape[-2]))

    def parzen_log_density(self, x: Tensor, y: Tensor, sigma: Width) -> Tensor:
        sigma = sigma / math.sqrt(2)
        return self.field(y, x, sigma).log() + log_normaliser(x, sigma)

    def quadratic_entropy(self, x: Tensor, _: Tensor, sigma: Width) -> Tensor:
        return -log_normaliser(x, sigma) - self.potential(x, x, sigma).log()

    def renyi_entropy(self, x: Tensor, _: Tensor, sigma: Width) -> Tensor:
        return -log_normaliser(x, sigma) - self.field(x, x, sigma).log().mean(-1)

    def cs_divergence(self, x: Tensor, y: Tensor, sigma: Width) -> Tensor:
        within = self.potential(x, x, sigma) * self.potential(y, y, sigma)
        return (within / self.potential(x, y, sigma) ** 2).log()

    def euclidean_divergence(self, x: Tensor, y: Tensor, sigma: Width) -> Tensor:
        within = self.potential(x, x, sigma) + self.potential(y, y, sigma)
        return (within - 2 * self.potential(x, y, sigma)) * self.scale(x, sigma)

    def renyi_divergence(self, x: Tensor, y: Tensor, sigma: Width) -> Tensor:
        return (self.field(x, x, sigma) / self.field(x, y, sigma)).log().mean(-1)

    def conditional_cs_divergence(self, x: Tensor, y: Tensor, sigma: Width) -> Tensor:
        """Of p(y | x) from q(x | y), which reuses no matrix in the general case."""

        def half(a: Tensor, b: Tensor, c: Tensor, d: Tensor) -> Tensor:
            own, cross = self.kernel(a, a, sigma), self.kernel(a, c, sigma)
            within = (own * self.kernel(b, b, sigma)).sum(-1) / own.sum(-1) ** 2
            between = (cross * self.kernel(b, d, sigma)).sum(-1) / (own.sum(-1) * cross.sum(-1))
            return (within.sum(-1) / between.sum(-1)).log()

        return half(x, y, y, x) + half(y, x, x, y)

    def group_cs_divergence(self, x: Tensor, y: Tensor, sigma: Width) -> Tensor:
        assignments = groups(y)
        overlaps = assignments.mT @ self.kernel(x, x, sigma) @ assignments
        norms, count = overlaps.diagonal(0, -2, -1).sqrt(), assignments.shape[-1]
        cosines = (overlaps / norms[..., None] / norms[..., None, :]).triu(1)
        return -2 * (cosines.sum((-2, -1)) / math.comb(count, 2)).log()

    def _fields(self, x: Tensor, y: Tensor, sigma: Width) -> tuple[Tensor, Tensor, Tensor]:
        of_x, of_y = self.kernel(x, x, sigma), self.kernel(y, y, sigma)
        return (of_x * of_y).mean(-1), of_x.mean(-1), of_y.mean(-1)

    def cs_mutual_information(self, x: Tensor, y: Tensor, sigma: Width) -> Tensor:
        both, of_x, of_y = self._fields(x, y, sigma)
        return (both.mean(-1) * of_x.mean(-1) * of_y.mean(-1) / (of_x * of_y).mean(-1) ** 2).log()

    def euclidean_mutual_information(self, x: Tensor, y: Tensor, sigma: Width) -> Tensor:
        both, of_x, of_y = self._fields(x, y, sigma)
        value = both.mean(-1) + of_x.mean(-1) * of_y.mean(-1) - 2 * (of_x * of_y).mean(-1)
        return value * self.scale(x, sigma) ** 2

    def renyi_mutual_information(self, x: Tensor, y: Tensor, sigma: Width) -> Tensor:
        both, of_x, of_y = self._fields(x, y, sigma)
        return (both / (of_x * of_y)).log().mean(-1)

    def correntropy(self, x: Tensor, y: Tensor, sigma: Width) -> Tensor:
        """Centred."""
        sigma = sigma / math.sqrt(2)
        kernel = self.kernel(x, y, sigma)
        return (kernel.diagonal(0, -2, -1).mean(-1) - kernel.mean((-2, -1))) * self.scale(x, sigma)

    def matrix_entropy(self, x: Tensor, _: Tensor, sigma: Width, alpha: float = 2) -> Tensor:
        values = torch.linalg.eigvalsh(self.kernel(x, x, sigma / math.sqrt(2)) / x.shape[-2])
        return (values.abs() ** alpha).sum(-1).log() / (1 - alpha)


def groups(y: Tensor) -> Tensor:
    """Soft assignments to four groups."""
    return (y[..., :1] * torch.arange(4) / 2).softmax(-1)
