"""The dense code that people paste in place of each module. Without σ it takes the median rule."""

import torch
from torch import Tensor

import torchitl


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
    of_x, of_y = _kernel(x, sigma), _kernel(y, sigma)
    field_x, field_y = of_x.mean(1), of_y.mean(1)
    cross = (field_x * field_y).mean()
    return ((of_x * of_y).mean() * field_x.mean() * field_y.mean() / cross**2).log()


def error_entropy(input: Tensor, target: Tensor, sigma: float = 1.0) -> Tensor:
    errors = (target - input).flatten()
    return -torch.exp(-((errors[:, None] - errors) ** 2) / (4 * sigma**2)).mean().log()


# The module, its snippet, and how many sets they take.
MODULES = {
    "`EntropyLoss`": (torchitl.EntropyLoss, entropy, 1),
    "`CSDivergenceLoss`": (torchitl.CSDivergenceLoss, cs_divergence, 2),
    "`MutualInformationLoss`": (torchitl.MutualInformationLoss, mutual_information, 2),
}
