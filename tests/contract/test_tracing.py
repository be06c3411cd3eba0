"""Every measure in a captured graph, which must then serve other samples, gradients included."""

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

from tests.contract.checks import assert_near, converted, differentiable, value_and_gradients
from torchitl import bandwidth


class Wrapper(torch.nn.Module):
    """The measure as a function of its tensors."""

    def __init__(self, measure, arguments):
        super().__init__()
        self.measure, self.arguments = measure.__call__, arguments
        self.names = [name for name, each in arguments.items() if isinstance(each, torch.Tensor)]

    def forward(self, *tensors):
        return self.measure(**self.arguments | dict(zip(self.names, tensors, strict=True)))

    def tensors(self, arguments):
        return tuple(arguments[name] for name in self.names)


def _value_and_gradient(function, tensors):
    first = tensors[0].detach().requires_grad_()
    value = function(first, *tensors[1:])
    return value, *torch.autograd.grad(value.add(1).sin().sum(), first)


CAPTURES = {
    "export": lambda module, example: torch.export.export(module, example).module(),
    "make_fx": lambda module, example: make_fx(module)(*example),
    "make_fx-fake": lambda module, example: make_fx(module, tracing_mode="fake")(*example),
}


@pytest.mark.parametrize("sigma", [0.75, "median", "robust_rms"])
@pytest.mark.parametrize("capture", CAPTURES)
def test_a_graph_captured_without_gradients_serves_other_samples(measure, capture, sigma):
    example, other = (measure.arguments(2, sigma=sigma, weighted=True, shrink=9) for _ in range(2))
    module = Wrapper(measure, example)
    graph = CAPTURES[capture](module, module.tensors(example))
    found, expected = (_value_and_gradient(each, module.tensors(other)) for each in (graph, module))
    assert_near(found[0], expected[0], 1e-10, 1e-3)
    assert_near(found[1], expected[1], 1e-9)


def test_an_exported_graph_serves_any_number_of_samples(measure):
    example, other = (measure.arguments(2, sigma="robust_rms", shrink=each) for each in (7, 3))
    module = Wrapper(measure, example)
    tensors = module.tensors(example)
    counts = {len(each): torch.export.Dim(f"n{len(each)}", min=4) for each in tensors}
    shapes = tuple({0: counts[len(each)]} for each in tensors)
    graph = torch.export.export(module, tensors, dynamic_shapes=(shapes,)).module()
    found, expected = (_value_and_gradient(each, module.tensors(other)) for each in (graph, module))
    assert_near(found[0], expected[0], 1e-10, 1e-3)
    assert_near(found[1], expected[1], 1e-9)


def test_make_fx_captures_the_backward_pass(measure):
    example, other = (measure.arguments(2, shrink=9) for _ in range(2))
    module = Wrapper(measure, example)

    def step(*tensors):
        return _value_and_gradient(module, tensors)

    graph = make_fx(step)(*module.tensors(example))
    assert_near(graph(*module.tensors(other))[1], step(*module.tensors(other))[1], 1e-9)


def test_fake_tensors_get_the_shapes_and_dtypes(measure):
    arguments = converted(measure.arguments(2, (3,), "median", True, shrink=9), torch.float32)
    module = Wrapper(measure, arguments)
    real = _value_and_gradient(module, module.tensors(arguments))
    with FakeTensorMode() as mode:
        fake = _value_and_gradient(module, [*map(mode.from_tensor, module.tensors(arguments))])
    assert [(each.shape, each.dtype) for each in fake] == [
        (each.shape, each.dtype) for each in real
    ]


def test_a_gradient_penalty_inside_a_checkpoint(measure):
    arguments = measure.arguments(2, shrink=9)
    name = differentiable(arguments)[0]

    def penalty(x):
        value = measure(**arguments | {name: x}).sin().sum()
        return torch.autograd.grad(value, x, create_graph=True)[0].square().sum()

    x = arguments[name].requires_grad_()
    (expected,) = torch.autograd.grad(penalty(x), x)
    assert_near(
        torch.autograd.grad(checkpoint(penalty, x, use_reentrant=False), x)[0], expected, 1e-10
    )


@pytest.mark.parametrize("weighted", [False, True])
def test_the_users_tensors_can_still_grow(measure, weighted):
    arguments = measure.arguments(2, sigma=torch.ones(2).double(), weighted=weighted, shrink=4)
    module = Wrapper(measure, arguments)
    for sigma in [arguments["sigma"], 0.75, *([] if not weighted else bandwidth.RULES)]:
        value_and_gradients(measure, arguments | {"sigma": sigma})
    assert [
        name for name in module.names if not arguments[name].untyped_storage().resizable()
    ] == []
