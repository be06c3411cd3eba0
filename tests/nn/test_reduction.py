"""MEELoss takes `reduction` as nn.MSELoss does."""

import pytest
import torch
from torch import nn

import torchitl


@pytest.mark.parametrize("reduction", ["mean", "sum"])
@pytest.mark.parametrize("shape", [(), (7,), (7, 3), (2, 7, 3)])
def test_equal_errors_give_the_value_and_gradient_of_the_mse(reduction, shape):
    input, target = torch.zeros(shape, requires_grad=True), torch.full(shape, 2.5)
    losses = [kind(reduction=reduction)(input, target) for kind in (torchitl.MEELoss, nn.MSELoss)]
    torch.testing.assert_close(*((loss, torch.autograd.grad(loss, input)) for loss in losses))


def test_the_sum_is_near_the_mses_on_normal_errors():
    input, target = torch.randn(2, 20_000, 3)
    expected = (target - input).square().sum().item()
    assert torchitl.MEELoss(reduction="sum")(input, target).item() == pytest.approx(expected, 0.03)


def test_none_is_refused_with_the_reason():
    with pytest.raises(ValueError, match=r"'none'.*no sample has a loss of its own"):
        torchitl.MEELoss(reduction="none")
    loss = torchitl.MEELoss()
    loss.reduction = "none"
    with pytest.raises(ValueError, match="'none'"):
        loss(torch.zeros(3), torch.ones(3))
