"""Second derivatives and the forces' gradients from the numba back end's own passes."""

import pytest
import torch

from tests import dense
from tests.contract.checks import assert_near
from torchitl import functional as F
from torchitl.kernels import engine
from torchitl.kernels.operations import pull

TOLERANCES = {torch.float32: 2e-5, torch.float64: 1e-10}


def _inputs(dtype, learned):
    tensors = {"x": torch.randn(2, 37, 3), "y": torch.randn(2, 21, 3) + 0.5}
    tensors["sigma"] = torch.tensor([0.7, 1.3])[:, None, None]
    return {k: v.to(dtype).requires_grad_(k in learned) for k, v in tensors.items()}


def _check(gradients, inputs, dtype):
    """`gradients` takes the library, the inputs and those of them that are learned."""
    wide = {k: v.detach().double().requires_grad_(v.requires_grad) for k, v in inputs.items()}
    found, expected = (
        gradients(library, own, [each for each in own.values() if each.requires_grad])
        for library, own in ((F, inputs), (dense, wide))
    )
    for pair in zip(found, expected, strict=True):
        assert_near(*pair, TOLERANCES[dtype])


def _padding(count, dtype):
    return (torch.arange(2 * count).reshape(2, count) % 4).to(dtype)


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("learned", [("x",), ("y",), ("sigma",), ("x", "y", "sigma")])
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize(
    ("name", "options"),
    [("cs_divergence", {}), ("mmd", {}), ("mmd", {"scales": (0.5, 2), "unbiased": True})],
)
def test_a_penalty_takes_no_reference(name, options, weighted, learned, dtype, monkeypatch):
    monkeypatch.setattr(engine, "second_vjp", None)

    def gradients(library, inputs, leaves):
        own = inputs["x"].dtype
        weights = {"weights_x": _padding(37, own), "weights_y": _padding(21, own)}
        values = getattr(library, name)(**inputs, **options, **weights if weighted else {})
        firsts = torch.autograd.grad(values.square().sum(), leaves, create_graph=True)
        return torch.autograd.grad(sum(each.square().sum() for each in firsts), leaves)

    _check(gradients, _inputs(dtype, learned), dtype)


@pytest.mark.parametrize("apart", [8, 60], ids=["beyond float32", "beyond float64"])
def test_a_penalty_on_distant_sets(apart):
    inputs = _inputs(torch.float32, ("x",))
    inputs["y"] += apart

    def gradients(library, inputs, leaves):
        value = library.cs_divergence(**inputs).sum()
        (first,) = torch.autograd.grad(value, leaves, create_graph=True)
        return torch.autograd.grad(first.square().sum(), leaves)

    _check(gradients, inputs, torch.float32)


@pytest.mark.parametrize(
    ("dtype", "stretch"), [(torch.float32, 1), (torch.float64, 1), (torch.float32, [1, 2, 3])]
)
@pytest.mark.parametrize("elsewhere", [False, True])
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("outlier", [0, 15, 1e6])
def test_the_forces_gradients(outlier, weighted, elsewhere, dtype, stretch, monkeypatch):
    monkeypatch.setattr(pull, "vjp", None)
    inputs = _inputs(dtype, ("x", "y", "sigma") if elsewhere else ("x", "sigma"))
    inputs["x"].data[:, 1] += outlier

    def gradients(library, inputs, leaves):
        x, y, sigma = inputs.values()
        sigma = sigma * torch.tensor(stretch)
        weights = _padding(37, x.dtype) if weighted else None
        forces = library.information_forces(x, sigma, at=y if elsewhere else None, weights=weights)
        direction = torch.arange(forces.numel()).reshape(forces.shape).cos().to(x.dtype)
        return forces, *torch.autograd.grad(forces, leaves, direction)

    _check(gradients, inputs, dtype)
