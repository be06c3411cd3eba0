"""The dense code that people paste in place of each module. Without σ it takes the median rule."""

import torch
from torch import Tensor

import torchitl

_SCALES = torchitl.MMDLoss().scales


def _squared_distances(x: Tensor, y: Tensor) -> Tensor:
    norms = (x * x).sum(-1)
    return (norms[:, None] + (norms if y is x else (y * y).sum(-1)) - 2 * x @ y.T).clamp(min=0)


def _kernel(x: Tensor, sigma: float | None) -> Tensor:
    squares = _squared_distances(x, x)
    return torch.exp(-squares / (squares.detach().median() if sigma is None else 4 * sigma**2))


def entropy(x: Tensor, sigma: float | None = None) -> Tensor:
    return -_kernel(x, sigma).mean().log()


def cs_divergence(x: Tensor, y: Tensor, sigma: float | None = None) -> Tensor:
    squares = [_squared_distances(a, b) for a, b in ((x, x), (y, y), (x, y))]
    width = squares[2].detach().median() if sigma is None else 4 * sigma**2
    of_x, of_y, cross = (torch.exp(-each / width).mean().log() for each in squares)
    return of_x + of_y - 2 * cross


def mutual_information(x: Tensor, y: Tensor, sigma: float | None = None) -> Tensor:
    return _information(_kernel(x, sigma), _kernel(y, sigma))


def _information(of_x: Tensor, of_y: Tensor) -> Tensor:
    field_x, field_y = of_x.mean(1), of_y.mean(1)
    cross = (field_x * field_y).mean()
    return ((of_x * of_y).mean() * field_x.mean() * field_y.mean() / cross**2).log()


def mmd(
    x: Tensor, y: Tensor, sigma: float | None = None, scales: tuple[float, ...] = _SCALES
) -> Tensor:
    """Unbiased."""
    squares = [_squared_distances(a, b) for a, b in ((x, x), (y, y), (x, y))]
    width = squares[2].detach().median() if sigma is None else 4 * sigma**2
    of_x, of_y, cross = (
        sum(torch.exp(each * (-1 / (width * scale**2))).sum() for scale in scales) / len(scales)
        for each in squares
    )
    n, m = len(x), len(y)
    return (of_x - n) / (n * (n - 1)) + (of_y - m) / (m * (m - 1)) - 2 * cross / (n * m)


def hsic(x: Tensor, y: Tensor, sigma: float | None = None) -> Tensor:
    """Unbiased, from row sums, which is far quicker than the usual products with H."""
    of_x, of_y, n = _kernel(x, sigma), _kernel(y, sigma), len(x)
    rows_x, rows_y = of_x.sum(1) - 1, of_y.sum(1) - 1
    apart = rows_x.sum() * rows_y.sum() / ((n - 1) * (n - 2))
    return ((of_x * of_y).sum() - n + apart - 2 * (rows_x @ rows_y) / (n - 2)) / (n * (n - 3))


def label_information(x: Tensor, labels: Tensor, sigma: float | None = None) -> Tensor:
    return _information(_kernel(x, sigma), (labels[:, None] == labels).to(x.dtype))


def matrix_entropy(x: Tensor, sigma: float | None = None) -> Tensor:
    return entropy(x, None if sigma is None else sigma / 2)


def correntropy_loss(input: Tensor, target: Tensor, sigma: float | None = None) -> Tensor:
    squares = (target - input) ** 2
    width = 2 * (squares.detach().median() if sigma is None else sigma**2)
    return 1 - torch.exp(-squares / width).mean()


def error_entropy(input: Tensor, target: Tensor, sigma: float = 1.0) -> Tensor:
    errors = (target - input).flatten()
    return -torch.exp(-((errors[:, None] - errors) ** 2) / (4 * sigma**2)).mean().log()


# The module, its snippet, and how many sets they take.
MODULES = {
    "`EntropyLoss`": (torchitl.EntropyLoss, entropy, 1),
    "`CSDivergenceLoss`": (torchitl.CSDivergenceLoss, cs_divergence, 2),
    "`MutualInformationLoss`": (torchitl.MutualInformationLoss, mutual_information, 2),
}
