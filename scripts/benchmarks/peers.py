"""The measures as users write them without torchitl, in the fastest dense forms we know."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

Width = float | Tensor
Kernel = Callable[[Tensor, Tensor, Width], Tensor]
ALPHA = 1.01  # of the matrix measures of two variables


def by_differences(x: Tensor, y: Tensor, sigma: Width) -> Tensor:
    differences = (x / (2 * sigma))[..., :, None, :] - (y / (2 * sigma))[..., None, :, :]
    return (-(differences * differences).sum(-1)).exp()


def by_product(x: Tensor, y: Tensor, sigma: Width) -> Tensor:
    """Faster in all but the fewest dimensions, but inexact away from the origin."""
    a = x / (2 * sigma)
    b = a if y is x else y / (2 * sigma)
    norms = (a * a).sum(-1)[..., :, None] + (b * b).sum(-1)[..., None, :]
    return torch.sub(norms, a @ b.mT, alpha=2).neg_().exp()


def gram(kernel: Kernel, x: Tensor, sigma: Width) -> Tensor:
    return kernel(x, x, sigma / math.sqrt(2))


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


# Those who paste a default paste the median heuristic.
RULES = {"robust_rms": median, "median": median, "silverman": silverman}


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

    def sums(self, kernel: Tensor) -> Tensor:
        """The weighted mean of each row."""
        if self.weights is None:
            return kernel.mean(-1)
        return (kernel @ self._shares(kernel)[..., None]).squeeze(-1)

    def mean(self, values: Tensor) -> Tensor:
        return values.mean(-1) if self.weights is None else (values * self._shares(values)).sum(-1)

    def _shares(self, like: Tensor) -> Tensor:
        return (self.weights / self.weights.sum(-1, keepdim=True)).to(like.dtype)

    def field(self, x: Tensor, y: Tensor, sigma: Width) -> Tensor:
        return self.sums(self.kernel(x, y, sigma))

    def potential(self, x: Tensor, y: Tensor, sigma: Width) -> Tensor:
        if self.weights is None:
            return self.kernel(x, y, sigma).mean((-2, -1))
        return self.mean(self.field(x, y, sigma))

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
        return -log_normaliser(x, sigma) - self.mean(self.field(x, x, sigma).log())

    def cs_divergence(self, x: Tensor, y: Tensor, sigma: Width) -> Tensor:
        within = self.potential(x, x, sigma) * self.potential(y, y, sigma)
        return (within / self.potential(x, y, sigma) ** 2).log()

    def euclidean_divergence(self, x: Tensor, y: Tensor, sigma: Width) -> Tensor:
        return self.mmd(x, y, sigma) * self.scale(x, sigma)

    def mmd(self, x: Tensor, y: Tensor, sigma: Width) -> Tensor:
        within = self.potential(x, x, sigma) + self.potential(y, y, sigma)
        return within - 2 * self.potential(x, y, sigma)

    def renyi_divergence(self, x: Tensor, y: Tensor, sigma: Width) -> Tensor:
        return self.mean((self.field(x, x, sigma) / self.field(x, y, sigma)).log())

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
        of_x = self.kernel(x, x, sigma)
        of_y = (
            self.kernel(y, y, sigma)
            if y.is_floating_point()
            else (y[..., None] == y[..., None, :]).to(x.dtype)
        )
        return self.sums(of_x * of_y), self.sums(of_x), self.sums(of_y)

    def _potentials(self, x: Tensor, y: Tensor, sigma: Width) -> tuple[Tensor, Tensor, Tensor]:
        both, of_x, of_y = self._fields(x, y, sigma)
        return self.mean(both), self.mean(of_x) * self.mean(of_y), self.mean(of_x * of_y)

    def cs_mutual_information(self, x: Tensor, y: Tensor, sigma: Width) -> Tensor:
        together, apart, cross = self._potentials(x, y, sigma)
        return (together * apart / cross**2).log()

    def label_information(self, x: Tensor, y: Tensor, sigma: Width) -> Tensor:
        return self.cs_mutual_information(x, labels(y), sigma)

    def euclidean_mutual_information(self, x: Tensor, y: Tensor, sigma: Width) -> Tensor:
        return self.hsic(x, y, sigma) * self.scale(x, sigma) ** 2

    def hsic(self, x: Tensor, y: Tensor, sigma: Width) -> Tensor:
        together, apart, cross = self._potentials(x, y, sigma)
        return together + apart - 2 * cross

    def cka(self, x: Tensor, y: Tensor, sigma: Width) -> Tensor:
        def aligned(a: tuple[Tensor, Tensor], b: tuple[Tensor, Tensor]) -> Tensor:
            apart = self.mean(a[1]) * self.mean(b[1]) - 2 * self.mean(a[1] * b[1])
            return self.mean(self.sums(a[0] * b[0])) + apart

        of_x, of_y = ((k, self.sums(k)) for k in (self.kernel(z, z, sigma) for z in (x, y)))
        return aligned(of_x, of_y) / (aligned(of_x, of_x) * aligned(of_y, of_y)).sqrt()

    def renyi_mutual_information(self, x: Tensor, y: Tensor, sigma: Width) -> Tensor:
        both, of_x, of_y = self._fields(x, y, sigma)
        return self.mean((both / (of_x * of_y)).log())

    def error_entropy(self, x: Tensor, y: Tensor, sigma: Width) -> Tensor:
        return self.quadratic_entropy(y - x, y, sigma)

    def mee_loss(self, x: Tensor, y: Tensor, sigma: Width) -> Tensor:
        """Only each output's entropy, without the robust terms that ours adds."""
        return self.quadratic_entropy((y - x).mT[..., None], y, sigma).mean()

    def correntropy_loss(self, x: Tensor, y: Tensor, sigma: Width) -> Tensor:
        return 1 - ((y - x) ** 2 / (-2 * sigma**2)).exp().mean()

    def pairwise_forces(self, x: Tensor, _: Tensor, sigma: Width) -> Tensor:
        kernel = self.kernel(x, x, sigma) * (self.scale(x, sigma) / (2 * sigma**2))
        return kernel[..., None] * (x[..., None, :, :] - x[..., :, None, :])

    def correntropy(self, x: Tensor, y: Tensor, sigma: Width) -> Tensor:
        """Centred."""
        sigma = sigma / math.sqrt(2)
        kernel = self.kernel(x, y, sigma)
        return (kernel.diagonal(0, -2, -1).mean(-1) - kernel.mean((-2, -1))) * self.scale(x, sigma)

    def matrix_entropy(self, x: Tensor, _: Tensor, sigma: Width, alpha: float = 2) -> Tensor:
        return _spectral(gram(self.kernel, x, sigma), alpha)

    def matrix_joint_entropy(self, x: Tensor, y: Tensor, sigma: Width) -> Tensor:
        return _spectral(gram(self.kernel, x, sigma) * gram(self.kernel, y, sigma))

    def matrix_conditional_entropy(self, x: Tensor, y: Tensor, sigma: Width) -> Tensor:
        of_y = gram(self.kernel, y, sigma)
        return _spectral(gram(self.kernel, x, sigma) * of_y) - _spectral(of_y)

    def matrix_mutual_information(self, x: Tensor, y: Tensor, sigma: Width) -> Tensor:
        of_x, of_y = gram(self.kernel, x, sigma), gram(self.kernel, y, sigma)
        return _spectral(of_x) + _spectral(of_y) - _spectral(of_x * of_y)

    matrix_total_correlation = gram_mutual_information = matrix_mutual_information


def _spectral(matrix: Tensor, alpha: float = ALPHA) -> Tensor:
    values = torch.linalg.eigvalsh(matrix / matrix.shape[-1])
    return (values.abs() ** alpha).sum(-1).log() / (1 - alpha)


def labels(y: Tensor) -> Tensor:
    """Of five classes."""
    return y[..., 0].round().clamp(-2, 2).long()


def groups(y: Tensor) -> Tensor:
    """Soft assignments to four groups."""
    return (
        y[..., :1].to(torch.promote_types(y.dtype, torch.float32)) * torch.arange(4) / 2
    ).softmax(-1)
