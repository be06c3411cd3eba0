"""The place of each layer in the information plane."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from torchitl._core.inputs import as_floats
from torchitl.functional import matrix_entropy
from torchitl.functional._sigma import Sigma, resolve_sigma

_CLASS_DISTANCE = 16.0  # in widths, where the kernel between two classes is 0


class LayerScores(NamedTuple):
    entropy: float
    input_information: float
    target_information: float


def layer_scores(
    x: Tensor, y: Tensor, layers: Sequence[Tensor], sigma: Sigma, alpha: float
) -> Iterator[LayerScores]:
    """From samples shaped (N, d). `matrix_mutual_information` would repeat S(X), S(Y) and S(T)."""

    def in_widths(samples: Tensor) -> Tensor:
        """Centred and in units of σ, so that a joint kernel is that of the concatenation."""
        (points,) = as_floats(samples)
        return (points - points[0]) / resolve_sigma("sigma", sigma, [points], [None])

    def entropy(*variables: Tensor) -> float:
        return matrix_entropy(torch.cat(variables, 1), 1.0, alpha=alpha).item()

    x = in_widths(x)
    if y.is_floating_point():
        y = in_widths(y)
    else:
        y = y.unique(dim=0, return_inverse=True)[1][:, None] * _CLASS_DISTANCE
    of_x, of_y = entropy(x), entropy(y)
    for t in map(in_widths, layers):
        of_t = entropy(t)
        yield LayerScores(of_t, of_x + of_t - entropy(x, t), of_t + of_y - entropy(t, y))
