"""Higher derivatives of sums that are too large for one tile."""

import pytest
import torch
from torch import func
from torch.utils.checkpoint import checkpoint

from tests import dense
from tests.contract.checks import assert_near
from torchitl import functional as F
from torchitl._core import thresholds
from torchitl.kernels import by_rows


def _penalty(function, x):
    (gradient,) = torch.autograd.grad(function(x), x, create_graph=True)
    return gradient.square().sum()


def _slope(value, x):
    return torch.autograd.grad(value, x)[0]


def _along(function):
    return lambda x: func.jvp(function, (x,), (x.detach().cos(),))[1]


MODES = {
    "third": lambda f, x: _slope(_penalty(lambda x: _penalty(f, x), x), x),
    "forward over forward": lambda f, x: _along(_along(f))(x),
    "reverse over forward": lambda f, x: func.grad(_along(f))(x),
    "per set": lambda f, x: func.vmap(func.grad(f), 1)(torch.stack([x, 2 * x], 1)),
    "vectorised": lambda f, x: torch.autograd.functional.hessian(f, x, vectorize=True),
    "functionalised": lambda f, x: func.functionalize(f)(x),
    "checkpointed": lambda f, x: _slope(checkpoint(_penalty, f, x, use_reentrant=False), x),
}


@pytest.mark.parametrize("mode", MODES.values(), ids=MODES)
def test_every_nesting_of_modes(mode, monkeypatch):
    monkeypatch.setitem(thresholds.TILE_ELEMENTS, "cpu", 50)
    x, y = torch.randn(9, 2).double().requires_grad_(), torch.randn(7, 2).double()
    found, expected = (
        mode(lambda x: each.cs_divergence(x, y, 0.7), x)  # noqa: B023
        for each in (F, dense)
    )
    assert_near(found, expected, 1e-9)


@pytest.mark.parametrize(
    ("spread", "origin"), [(1, 0), (1, 1e4), (6, 0)], ids=["usual", "off centre", "narrow"]
)
@pytest.mark.parametrize("outlier", [0, 1e7])
def test_a_penalty_on_embeddings_is_exact_in_float32(spread, origin, outlier):
    x = torch.randn(300, 16) * spread + origin
    x[0] += outlier
    found, expected = (
        _slope(_penalty(lambda x: each.quadratic_entropy(x, 2.0), own), own)  # noqa: B023
        for each, own in ((F, x.requires_grad_()), (dense, x.detach().double().requires_grad_()))
    )
    assert_near(found, expected, 1e-5)


@pytest.mark.parametrize("threads", [1, 3])
def test_the_cpu_takes_a_penalty_with_a_moving_width_as_kernel_sums(threads, monkeypatch):
    monkeypatch.setattr(by_rows, "_pull_back", None)
    torch.set_num_threads(threads)
    x, y, weights = torch.randn(601, 5).double(), torch.randn(333, 5).double(), torch.rand(601)

    def slope(divergence):
        return _slope(_penalty(lambda x: divergence(x, y, x.std(), weights_x=weights), x), x)

    x, weights = x.requires_grad_(), weights.double()
    assert_near(slope(F.cs_divergence), slope(dense.cs_divergence), 1e-9)
