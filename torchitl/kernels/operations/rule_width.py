"""The width that a named rule gives one or two sets, with the gradient that it passes on."""

from typing import Any, NamedTuple

from torch import Tensor

QUICK_RULES = ("robust_rms", "median", "silverman")  # the others search, and take far longer
NORMAL_IQR = 1.349


class RuleWidth(NamedTuple):
    """The sets have equal batch axes, and weights that sum to 1. `functional` has the reference."""

    x: Tensor
    y: Tensor | None
    rule: str
    weights_x: Tensor | None
    weights_y: Tensor | None

    def empty_result(self) -> Tensor:
        *batch, _, dimensions = self.x.shape
        return self.x.new_empty((*batch, 1, dimensions if self.rule == "silverman" else 1))


def silverman_factor(count: Any, dimensions: int) -> Any:
    """The width for normal samples of unit spread."""
    return (4 / (dimensions + 2) / count) ** (1 / (dimensions + 4))
