"""Sets whose weights or density vary by many orders of magnitude, on the default paths."""

from unittest import mock

import pytest
import torch

import torchitl
from tests import dense
from tests.contract.checks import assert_matches_reference, assert_near, value_and_gradients
from tests.contract.measures import Measure
from torchitl import functional as F
from torchitl.kernels.numba import moments

ENTROPY = Measure("quadratic_entropy", {"x": 0}, terms=1)
DIVERGENCE = Measure("cs_divergence", {"x": 0, "y": 0}, terms=1)


@pytest.mark.parametrize("heavy", [3, 1e3, 1e7])
def test_one_heavy_sample(heavy):
    weights = torch.ones(1000).double().index_fill(0, torch.tensor(0), heavy)
    arguments = {"x": torch.randn(1000, 1).double(), "weights": weights, "sigma": 0.01}
    assert_matches_reference(ENTROPY, arguments, torch.float32, wanted=["x"])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("tilt", [3, 10, 20])
def test_weights_that_favour_the_distant_samples(dtype, tilt):
    x, y = torch.randn(1000, 1).double(), (torch.randn(1000, 1) + 6).double()
    weights = (-tilt * x[:, 0]).softmax(0).float().double()
    arguments = {"x": x, "y": y, "weights_x": weights, "sigma": 0.25}
    assert_matches_reference(DIVERGENCE, arguments, dtype, wanted=["x", "y"])


@pytest.mark.parametrize(
    ("weight", "dtype"), [(1e-20, torch.float32), (1e-40, torch.float32), (1e-50, torch.float64)]
)
def test_a_tiny_weight_on_the_only_near_sample(weight, dtype):
    x, y, weights = (
        torch.tensor([[0.0], [40.0]]),
        torch.tensor([[39.0]]),
        torch.tensor([1, weight], dtype=dtype),
    )
    arguments = {"x": x, "y": y, "weights_x": weights}
    value, gradients = value_and_gradients(F.cs_divergence, arguments | {"sigma": 1.0})
    exact = {name: tensor.double() for name, tensor in arguments.items()}
    expected, slopes = value_and_gradients(dense.cs_divergence, exact | {"sigma": 1.0})
    assert value.dtype == torch.float32
    assert_near(value, expected, 1e-6)
    assert_near(gradients["x"], slopes["x"], 1e-6)
    assert gradients["weights_x"].isfinite().all()


@pytest.mark.parametrize("gap", [30, 60, 90, 100, 120])
@pytest.mark.parametrize("dying", [0, -95, -300])
def test_groups_under_a_confident_softmax(gap, dying):
    labels = torch.arange(30) % 2
    x = (torch.randn(30, 2) + 40 * labels[:, None]).requires_grad_()
    logits = (gap * torch.eye(3)[labels] + torch.tensor([0, 0, dying])).requires_grad_()
    assignments = logits.softmax(-1)
    value = F.group_cs_divergence(x, assignments, 1.0)
    value.backward()
    filled = assignments.detach()[:, assignments.any(0)].double()
    assert_near(value, dense.group_cs_divergence(x.double(), filled, 1.0), 1e-5, 1)
    assert x.grad.isfinite().all()
    assert logits.grad.isfinite().all()


def test_a_single_filled_group_is_refused():
    with pytest.raises(ValueError, match="at least 2 groups"):
        F.group_cs_divergence(torch.randn(4), torch.eye(3)[[1, 1, 1, 1]], 1.0)


@pytest.mark.parametrize(
    "measure",
    [
        ENTROPY,
        Measure(
            "renyi_entropy", {"x": 0}, {"weights": "x"}, {"alpha": 1, "leave_one_out": True}, 1
        ),
        Measure("parzen_log_density", {"x": 0, "at": 0}, {"weights": "x"}),
    ],
    ids=str,
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    ("count", "dimensions"), [(900, 1), pytest.param(3300, 2, marks=pytest.mark.slow)]
)
def test_a_crowd_among_scattered_points_keeps_the_series(measure, dtype, count, dimensions):
    def draw(*shape):
        return torch.randn(shape) * torch.where(
            torch.rand(count, 1) < 0.4, 10 ** (7 * torch.rand(count, 1)), 1
        )

    measure.samples = dict.fromkeys(measure.samples, count)
    arguments = measure.arguments(dimensions, weighted=True, draw=draw)
    with mock.patch.object(moments, "direct_sums", wraps=moments.direct_sums) as direct:
        assert_matches_reference(measure, arguments, dtype, wanted=list(measure.samples))
    pairs = [
        call.args[0].x.shape[1] * call.args[0].columns.shape[1] for call in direct.call_args_list
    ]
    assert 0 < max(pairs) < count**2 / 2


@pytest.mark.parametrize("name", ["quadratic_entropy", "potential_field"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_crowded_and_sparse_cells_on_a_line(name, dtype):
    measure = Measure(name, {"x": 2000}, {"weights": "x"}, logarithmic=name != "potential_field")
    for weighted in (False, True):
        arguments = measure.arguments(1, (), torch.tensor(0.375).double(), weighted, draw=_cauchy)
        assert_matches_reference(measure, arguments, dtype)


def _cauchy(*shape):
    return torch.empty(shape).cauchy_()


@pytest.mark.parametrize("threads", [1, 2])
def test_sets_that_share_a_grid_keep_their_own_results(threads):
    torch.set_num_threads(threads)
    x, sigma = _cauchy(300, 600, 1), 0.1 + torch.rand(300, 1, 1)
    x[3] *= 1e6  # too scattered for a grid
    x[70] *= 1e-3  # too flat for the coarse one
    x[200, 5] = torch.nan
    value, gradients = value_and_gradients(F.quadratic_entropy, {"x": x, "sigma": sigma})
    assert value.isnan().nonzero().tolist() == [[200]]
    some = [0, 2, 3, 4, 69, 70, 71, 199, 201, 299]
    arguments = {"x": x[some].double().requires_grad_(), "sigma": sigma[some].double()}
    expected = dense.quadratic_entropy(**arguments)
    expected.backward((torch.tensor(some) % 5 - 1.25).double())
    for place, index in enumerate(some):
        assert_near(value[index], expected[place], 1e-5, 1)
        assert_near(gradients["x"][index], arguments["x"].grad[place], 1e-5)


@pytest.mark.parametrize("backend", ["numba", "torch"])
@pytest.mark.parametrize("distance", [10, 100, 1e4])
def test_one_distant_condition_leaves_the_gradient_exact(backend, distance):
    arguments = dict(zip("xyuv", torch.randn(4, 64, 1), strict=True))
    arguments["x"][0], arguments["sigma"] = distance, torch.tensor(1.0)
    with torchitl.use_backend(backend):
        _, gradients = value_and_gradients(F.conditional_cs_divergence, arguments)
    wide = {name: each.double() for name, each in arguments.items()}
    _, expected = value_and_gradients(dense.conditional_cs_divergence, wide)
    for name, gradient in gradients.items():
        assert_near(gradient, expected[name], 1e-5, what=name)
