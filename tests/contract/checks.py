"""Comparison of a measure's value and gradients with its dense float64 definition."""

import shutil

import pytest
import torch

TOLERANCE = {torch.float32: 1e-5, torch.float64: 1e-10}

needs_inductor = pytest.mark.skipif(
    not shutil.which("g++") or " " in torch.__file__,
    reason="inductor needs a C++ compiler, and a path to torch without spaces",
)


def assert_near(actual, expected, tolerance, floor=0.0, what="value"):
    """The error in norm, relative to the norm of `expected` or to `floor`."""
    assert actual.shape == expected.shape, what
    error = (actual.detach().cpu().double() - expected.detach()).norm()
    scale = max(expected.detach().norm().item(), floor)
    assert error <= tolerance * scale + 1e-36, f"{what} is off by {error / scale:.1e}"


def converted(arguments, dtype, device="cpu"):
    return {
        name: value.to(device, dtype if value.is_floating_point() else None)
        if isinstance(value, torch.Tensor)
        else value
        for name, value in arguments.items()
    }


def differentiable(arguments):
    return [
        name
        for name, value in arguments.items()
        if isinstance(value, torch.Tensor) and value.is_floating_point()
    ]


def value_and_gradients(function, arguments, wanted=None):
    """The gradients are those of a fixed mixture of the value's entries."""
    wanted = wanted or differentiable(arguments)
    leaves = {name: arguments[name].detach().requires_grad_() for name in wanted}
    value = function(**arguments | leaves)
    mixture = (torch.arange(value.numel()) % 5 - 1.25).reshape(value.shape).to(value)
    gradients = torch.autograd.grad(value, list(leaves.values()), mixture)
    return value, dict(zip(leaves, gradients, strict=True))


def assert_matches_reference(measure, arguments, dtype, device="cpu", wanted=None, function=None):
    expected, expected_gradients = value_and_gradients(measure.reference, arguments, wanted)
    inputs = converted(arguments, dtype, device)
    value, gradients = value_and_gradients(function or measure, inputs, wanted)
    terms = measure.size_of_terms(arguments)
    assert (value.dtype, value.device.type) == (dtype, device)
    assert_near(value, expected, TOLERANCE[dtype], terms)
    for name, gradient in gradients.items():
        floor = (
            0.0 if measure.kernel_sum else 1e-9 * terms
        )  # what rounding in the reference leaves of a gradient of 0
        if callable(measure.terms) and name in measure.samples:
            floor = terms / torch.as_tensor(arguments["sigma"]).max().item() / 1000
        if name not in measure.samples:
            # Normalising makes these gradients differences too, of terms that scale with the value.
            size = arguments[name].norm() if name == "sigma" else arguments[name].sum(-1).max()
            scale = max(terms, 1.0 if measure.logarithmic else expected.norm().item())
            floor = (
                scale * max(1, arguments[next(iter(measure.samples))].shape[-1] / 4) / size.item()
            )
        assert_near(
            gradient, expected_gradients[name], TOLERANCE[dtype], floor, f"gradient by {name}"
        )
