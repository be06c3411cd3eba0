"""The Triton kernels on sizes that take several tiles, runs and launches."""

import math
from unittest import mock

import pytest
import torch

from tests.gpu.paths import DEVICE, INTERPRETED, RUNS_TRITON, WIDE_TILES

if not RUNS_TRITON:
    pytest.skip("needs CUDA or TRITON_INTERPRET=1", allow_module_level=True)


import torchitl
from tests import dense
from tests.contract.checks import TOLERANCE, assert_near, converted, value_and_gradients
from torchitl import functional
from torchitl._core import thresholds
from torchitl.kernels.operations import rms_width as rule
from torchitl.kernels.pairs import Pairs
from torchitl.kernels.triton import (
    inliers,
    log_domain,
    mee,
    mee_statistics,
    panels,
    registers,
    rms_width,
)
from torchitl.kernels.triton.job import Job


@pytest.fixture(autouse=True)
def _strict(deterministic, monkeypatch):
    """In this mode `torch.empty` holds NaN, which exposes any result that was not written."""
    for target, value in WIDE_TILES.items() if INTERPRETED else ():
        monkeypatch.setattr(target, value)
    with torchitl.use_backend("triton"):
        yield


@pytest.fixture(params=[0, 2**24], ids=["by rows", "whole matrix"])
def either_way(monkeypatch, request):
    monkeypatch.setattr(
        thresholds, "WHOLE_MATRIX_MAX_PAIRS", dict.fromkeys(("cpu", "gpu"), request.param)
    )


@pytest.fixture
def by_rows(monkeypatch):
    monkeypatch.setattr(thresholds, "WHOLE_MATRIX_MAX_PAIRS", {"cpu": 0, "gpu": 0})


@pytest.fixture
def series(monkeypatch, by_rows):
    monkeypatch.setattr(thresholds, "TRITON_SERIES_MIN_PAIRS", 0)
    monkeypatch.setattr(thresholds, "LINE_MIN_PARTNERS", {"cpu": 0, "gpu": 0})


@pytest.fixture
def by_products(monkeypatch):
    monkeypatch.setattr(thresholds, "TRITON_PRODUCTS_MIN_ELEMENTS", 0)


def _assert_right(name, dtype=torch.float32, **arguments):
    arguments = converted(converted(arguments, torch.float32), torch.float64)
    wanted = [key for key in arguments if key in ("x", "y", "at", "input")]
    wanted += ["sigma"] * isinstance(arguments.get("sigma"), torch.Tensor)
    expected, gradients = value_and_gradients(getattr(dense, name), arguments, wanted)
    inputs = converted(arguments, dtype, DEVICE)
    value, found = value_and_gradients(getattr(functional, name), inputs, wanted)
    assert_near(value, expected, TOLERANCE[dtype])
    for key in wanted:
        assert_near(found[key], gradients[key], TOLERANCE[dtype], what=f"gradient by {key}")


def test_rows_shared_among_programs():
    x, at = torch.randn(531, 2), torch.randn(7, 2)
    _assert_right("information_forces", x=x, sigma=0.4, at=at, weights=torch.rand(531))


@pytest.mark.usefixtures("by_rows")
def test_a_diagonal_in_a_later_run():
    _assert_right("quadratic_entropy", x=torch.randn(141, 1), sigma=0.3, leave_one_out=True)


@pytest.mark.usefixtures("either_way")
def test_many_equal_terms_add_up_without_drift():
    x = torch.tensor([0.0, 0.7]).repeat_interleave(300)[:, None]
    _assert_right("potential_field", x=x, sigma=0.5, at=torch.linspace(-1, 2, 31)[:, None])


@pytest.mark.usefixtures("either_way")
def test_a_shift_that_moves_from_tile_to_tile():
    """Each tile of columns is nearer than the last, and the nearest weigh nothing."""
    x, at = torch.linspace(0, 30, 301)[:, None].repeat(1, 3), 60 + torch.randn(11, 3)
    weights = (torch.arange(301) < 250).float()
    _assert_right("parzen_log_density", x=x, sigma=1.0, at=at, weights=weights)


@pytest.mark.usefixtures("either_way")
def test_a_huge_shift_cancels_in_the_transposed_pass():
    at = 1e12 * torch.randn(3, 21)
    _assert_right("parzen_log_density", x=1e12 * torch.randn(19, 21), sigma=0.7, at=at)


@pytest.mark.usefixtures("series")
@pytest.mark.parametrize("dtype", TOLERANCE)
def test_series_over_several_runs(dtype):
    x = torch.empty(1301, 1).cauchy_()
    x[:3] = torch.tensor([[1e12], [1e12], [-3e9]])
    _assert_right("quadratic_entropy", dtype, x=x, sigma=0.5, weights=torch.rand(1301))


@pytest.mark.usefixtures("series")
def test_a_scattered_set_leaves_the_series_by_itself():
    x = torch.stack([torch.randn(61, 1), 10 * torch.arange(61.0)[:, None] ** 1.5])
    x[1, 1] = 0.3
    _assert_right("quadratic_entropy", x=x, sigma=0.2)


@pytest.mark.usefixtures("by_rows")
def test_programs_share_the_columns_of_one_distant_query(monkeypatch):
    monkeypatch.setattr(log_domain, "_PROGRAMS", 8)
    at = torch.randn(20, 2)
    at[13] = 40
    _assert_right("parzen_log_density", x=torch.randn(700, 2), sigma=torch.tensor(0.5), at=at)


@pytest.mark.usefixtures("by_products", "either_way")
@pytest.mark.parametrize(
    ("change", "sigma", "marked"),
    [
        pytest.param(lambda x: x.add_(1000), 3.0, 0, id="ordinary"),
        pytest.param(lambda x: x, 0.7, 4, id="narrow kernel"),
        pytest.param(lambda x: x[3].copy_(x[140] + 1e-3), 3.0, 2, id="a near tie"),
        pytest.param(lambda x: x[130:137].add_(1e6), 3.0, 3, id="distant cluster"),
    ],
)
def test_products_take_the_squares_that_they_can(change, sigma, marked):
    x = torch.randn(150, 20 if sigma > 1 else 30)
    change(x)
    geometry = panels.Panels(Job.of(Pairs(x.to(DEVICE), None, sigma)), by_products=True)
    geometry.exponents(slice(0, 150))
    assert geometry.marks.sum() == marked
    _assert_right("cs_divergence", x=x, y=x[::7] * 0.9 + 0.1 * x[0], sigma=torch.tensor(sigma))


@pytest.mark.usefixtures("by_products", "by_rows")
def test_several_panels_and_spans(monkeypatch):
    monkeypatch.setattr(thresholds, "TRITON_PANEL_PAIRS", 0)
    monkeypatch.setattr(panels, "_MIN_SPAN", 128)
    x = torch.randn(2, 141, 17)
    x[1, 135] = x[1, 5]
    arguments = {"sigma": torch.tensor(2.0), "weights": torch.rand(2, 141), "leave_one_out": True}
    _assert_right("renyi_entropy", x=x, alpha=1, **arguments)


@pytest.mark.parametrize("shape", [(1, 1), (2, 77, 3), (20, 130)])
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("tied", [0, 0.6, 0.9])
@pytest.mark.parametrize("backend", ["triton", "torch"])
def test_the_default_width(monkeypatch, shape, weighted, tied, backend):
    monkeypatch.setattr(rms_width, "_ONE_PROGRAM_MAX_ELEMENTS", 500)
    monkeypatch.setattr(inliers, "_MAX_ELEMENTS", 2**18 if weighted or tied else 500)
    x = torch.empty(shape, dtype=torch.float64).cauchy_()
    x[..., 3:5, :] *= torch.tensor([[1e3], [1e6]])[: max(0, shape[-2] - 3)]
    x[torch.rand(shape[:-1]) < tied] = 0.5
    weights = None
    if weighted:
        weights = torch.rand(shape[:-1], dtype=torch.float64) * (torch.arange(shape[-2]) % 3 != 1)
        weights /= weights.sum(-1, keepdim=True)
    expected, gradients = value_and_gradients(
        lambda x: rule._reference(rule.RmsWidth(x, weights)), {"x": x}
    )
    weights = weights if weights is None else weights.to(DEVICE)
    with torchitl.use_backend(backend):
        value, found = value_and_gradients(
            lambda x: rule.rms_width(x, weights)[..., 0, 0], {"x": x.to(DEVICE)}
        )
    assert_near(value, expected, 1e-10)
    assert_near(found["x"], gradients["x"], 1e-10)


def test_a_huge_outlier_does_not_make_a_smaller_one_typical():
    x = torch.randn(64, 1)
    x[:4, 0] = torch.tensor([1e9, 1e6, 1e3, 1e30])
    assert_near(
        rule.rms_width(x.to(DEVICE), None),
        rule.rms_width(x[4:].to(DEVICE), None).cpu().double(),
        1e-5,
    )


@pytest.mark.usefixtures("by_products")
def test_products_at_the_edge_of_their_range():
    """Points on a line, as far out as products are trusted, give the largest products."""
    x = torch.linspace(-1, 1, 131)[:, None] * torch.randn(100).sign()
    _assert_right("renyi_entropy", x=x, alpha=1, sigma=10 / (2 * math.sqrt(8)))


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("dtype", TOLERANCE)
def test_mee_over_several_blocks(monkeypatch, weighted, dtype):
    monkeypatch.setattr(mee, "_BLOCK", 64)
    monkeypatch.setattr(mee_statistics, "_BLOCK", 64)
    monkeypatch.setattr(registers, "_MIN_SPAN", 128)
    target, weights = torch.randn(150, 3), torch.rand(150, 3) * (torch.rand(150, 3) > 0.3)
    input = target + 0.02 * torch.empty(150, 3).cauchy_()
    input[:110, 1], weights[:, 2] = target[:110, 1], 0
    options = {"weights": weights} if weighted else {}
    _assert_right("mee_loss", dtype, input=input, target=target, width=0.35, tail=0.3, **options)


@pytest.mark.usefixtures("series")
def test_mee_of_long_outputs_takes_the_series():
    with mock.patch.object(mee, "ordered_errors", side_effect=AssertionError):
        _assert_right("mee_loss", input=torch.empty(150, 2).cauchy_(), target=torch.randn(150, 2))


@pytest.mark.parametrize("backend", ["triton", "torch"])
@pytest.mark.parametrize(("offset", "spread"), [(0, 0), (0, 1e-3), (1e18, 0)])
def test_mee_bears_a_fill_value_near_the_largest_float(backend, offset, spread):
    target = offset + spread * torch.randn(20, 1)
    target[0] = 9.97e36
    with torchitl.use_backend(backend):
        _assert_right("mee_loss", input=torch.zeros(20, 1), target=target)


def test_mee_keeps_its_digits_under_a_wide_kernel():
    _assert_right("mee_loss", input=1e-3 * torch.randn(99, 1), target=torch.zeros(99, 1), sigma=1.0)


@pytest.mark.parametrize("count", [1, 2, 3, 10])
@pytest.mark.parametrize("sigma", [None, 0.7])
def test_mee_on_few_and_tied_errors(count, sigma):
    target = torch.randn(count, 3).round()
    errors = torch.stack([torch.randn(count), torch.full((count,), 2.0), torch.zeros(count)], 1)
    errors[0, 2] = 1
    _assert_right("mee_loss", torch.float64, input=target - errors, target=target, sigma=sigma)


@pytest.mark.parametrize("output_dim", [None, 0, 1])
def test_mee_along_any_axis(output_dim):
    arguments = {"input": torch.randn(2, 3, 5).double(), "target": torch.randn(2, 3, 5).double()}

    def last(values):
        return values.reshape(-1, 1) if output_dim is None else values.movedim(output_dim, -1)

    expected, gradients = value_and_gradients(
        lambda input, target: dense.mee_loss(last(input), last(target)), arguments
    )
    inputs = converted(arguments, torch.float64, DEVICE) | {"output_dim": output_dim}
    value, found = value_and_gradients(functional.mee_loss, inputs)
    assert_near(value, expected, 1e-10)
    assert_near(found["input"], gradients["input"], 1e-10)


def test_an_empty_batch():
    assert functional.quadratic_entropy(torch.randn(0, 5, 2, device=DEVICE), 1.0).shape == (0,)


def test_an_operator_gives_each_gradient_its_own_storage():
    x, y = (torch.randn(7, 3, device=DEVICE) for _ in range(2))
    layout = "('tensor','tensor','float',None,None,)"
    arguments = "CSDivergence", "triton", layout, [x, y], torch.ones(1).double(), [1, 1]
    for each in torch.ops.torchitl.value(*arguments):
        assert each.untyped_storage().nbytes() == each.nbytes


def test_under_torch_compile():
    def loss(x, y):
        return functional.cs_divergence(x, y, 0.7) + functional.mee_loss(x, y)

    arguments = {"x": torch.randn(9, 2, device=DEVICE), "y": 9 + torch.randn(9, 2, device=DEVICE)}
    expected, gradients = value_and_gradients(loss, arguments)
    compiled = torch.compile(loss, fullgraph=True, backend="aot_eager")
    value, found = value_and_gradients(compiled, arguments)
    torch.testing.assert_close((value, found), (expected, gradients))
