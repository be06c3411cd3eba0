"""The two-pass path serves the sums that it is for, in one pass each way."""

from unittest import mock

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.checkpoint import checkpoint

from tests.contract.checks import assert_matches_reference
from tests.contract.measures import MEASURES
from tests.paths import AS_IF_LARGE
from torchitl import functional as F
from torchitl._core import thresholds
from torchitl.kernels.numba.direct import sums
from torchitl.kernels.numba.two_pass import fields

ONE_CALL = (
    "potential_field",
    "parzen_log_density",
    "cross_information_potential",
    "renyi_entropy",
    "conditional_cs_divergence",
    "group_cs_divergence",
    "cs_mutual_information",
    "renyi_mutual_information",
)
served = pytest.mark.parametrize("measure", [m for m in MEASURES if m.name in ONE_CALL], ids=str)


@pytest.fixture
def calls():
    """Of the forward pass, the backward pass and the direct path."""
    with (
        mock.patch.multiple(thresholds, **AS_IF_LARGE),
        mock.patch.object(fields, "add_fields", wraps=fields.add_fields) as forward,
        mock.patch.object(fields, "add_gradients", wraps=fields.add_gradients) as backward,
        mock.patch.object(sums, "add_moments", wraps=sums.add_moments) as moments,
    ):
        yield lambda: (forward.call_count, backward.call_count, moments.call_count)


@served
@pytest.mark.parametrize("kept", [0, 2**20])
def test_one_pass_each_way(measure, kept, calls):
    arguments = measure.arguments(20, (2,), torch.tensor(2.0).double(), weighted=True)
    with mock.patch.object(thresholds, "KEEP_MAX_PAIRS", kept):
        assert_matches_reference(measure, arguments, torch.float32)
    assert calls() == (1, 1, 0)


@pytest.mark.parametrize(("sigma", "expected"), [(0.5, (2, 1, 0)), (0.1, (2, 0, 3))])
def test_tiny_fields_go_to_float64_and_then_to_the_log_domain(sigma, expected, calls):
    (measure,) = (m for m in MEASURES if m.name == "parzen_log_density")
    assert_matches_reference(measure, measure.arguments(64, sigma=sigma), torch.float32)
    assert calls() == expected


@pytest.mark.parametrize("learned", ["sigma", "sigma_y"])
def test_variables_of_different_widths_and_dimensions(learned):
    (measure,) = (m for m in MEASURES if m.name == "renyi_mutual_information")
    arguments = measure.arguments(300, sigma=9.0, weighted=True)
    arguments |= {"y": arguments["x"][:, :2].sin().float().double(), "sigma_y": 0.25}
    arguments[learned] = torch.tensor(arguments[learned]).double()
    for wanted in (["x"], ["y"], ["x", "y", learned]):
        assert_matches_reference(measure, arguments, torch.float32, wanted=wanted)


def test_an_input_that_changed_before_the_backward_pass_is_refused():
    x = torch.randn(40, 3, requires_grad=True).clone()
    value = F.renyi_entropy(x, 1.0, alpha=1)
    x.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        value.backward()


@pytest.mark.parametrize("measure", [F.cs_divergence, F.cs_mutual_information])
@pytest.mark.parametrize("way", ["checkpoint", "mutation"])
def test_hooks_on_saved_tensors_govern_all_that_is_kept(measure, way):
    x, y = torch.randn(2, 64, 16)
    (expected,) = torch.autograd.grad(measure(x.requires_grad_(), y, 3.0), x)

    def of_hidden(x):
        hidden = x * 1
        value = measure(hidden, y, 3.0)
        memory.append(StorageWeakRef(hidden.untyped_storage()))
        if way == "mutation":
            hidden.relu_()
        return value

    memory = []
    if way == "checkpoint":
        value = checkpoint(of_hidden, x, use_reentrant=False)
        assert memory[0].expired()
        (gradient,) = torch.autograd.grad(value, x)
    else:
        with torch.autograd.graph.allow_mutation_on_saved_tensors():
            (gradient,) = torch.autograd.grad(of_hidden(x), x)
    torch.testing.assert_close(gradient, expected)
