"""The Triton kernels with their real tiles, on sizes that take several tiles, runs and launches."""

import math

import pytest
import torch

from tests.gpu.paths import DEVICE, RUNS_TRITON

if not RUNS_TRITON:
    pytest.skip("needs CUDA or TRITON_INTERPRET=1", allow_module_level=True)

import torchitl
from tests import dense
from tests.contract.checks import TOLERANCE, assert_near, converted, value_and_gradients
from torchitl import functional
from torchitl._core import thresholds
from torchitl.kernels.pairs import Pairs
from torchitl.kernels.triton import exact, mee, products
from torchitl.kernels.triton.job import Job
from torchitl.kernels.triton.standardised import standardise


@pytest.fixture(autouse=True)
def _strict(deterministic):
    """In this mode `torch.empty` holds NaN, which exposes any result that was not written."""
    with torchitl.use_backend("triton"):
        yield


@pytest.fixture
def series(monkeypatch):
    monkeypatch.setattr(thresholds, "TRITON_SERIES_MIN_PAIRS", 0)
    monkeypatch.setattr(thresholds, "LINE_MIN_PARTNERS", {"cpu": 0, "gpu": 0})


@pytest.fixture
def by_products(monkeypatch):
    monkeypatch.setattr(thresholds, "TRITON_PRODUCTS_MIN_ELEMENTS", 0)


def _assert_right(name, dtype=torch.float32, **arguments):
    arguments = converted(converted(arguments, torch.float32), torch.float64)
    wanted = [key for key in arguments if key in ("x", "y", "at", "input")]
    expected, gradients = value_and_gradients(getattr(dense, name), arguments, wanted)
    inputs = converted(arguments, dtype, DEVICE)
    value, found = value_and_gradients(getattr(functional, name), inputs, wanted)
    assert_near(value, expected, TOLERANCE[dtype])
    for key in wanted:
        assert_near(found[key], gradients[key], TOLERANCE[dtype], what=f"gradient by {key}")


def test_fused_rows_shared_among_programs():
    x, at = torch.randn(531, 2), torch.randn(7, 2)
    _assert_right("information_forces", x=x, sigma=0.4, at=at, weights=torch.rand(531))


def test_fused_diagonal_in_a_later_run():
    _assert_right("quadratic_entropy", x=torch.randn(141, 1), sigma=0.3, leave_one_out=True)


def test_many_equal_terms_add_up_without_drift():
    x = torch.tensor([0.0, 0.7]).repeat_interleave(300)[:, None]
    _assert_right("potential_field", x=x, sigma=0.5, at=torch.linspace(-1, 2, 31)[:, None])


def test_a_shift_that_moves_from_tile_to_tile():
    """Each tile of columns is nearer than the last, and the nearest weigh nothing."""
    x, at = torch.linspace(0, 30, 301)[:, None].repeat(1, 3), 60 + torch.randn(11, 3)
    weights = (torch.arange(301) < 250).float()
    _assert_right("parzen_log_density", x=x, sigma=1.0, at=at, weights=weights)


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


def _doubtful_share(x, sigma):
    """Of the rows, after TF32 products and after float64 products."""
    job = Job.of(Pairs(x.to(DEVICE), None, sigma))
    standardised = standardise(job, split=True)
    sums, doubtful = products.product_sums(job, *standardised, order=1)
    first = doubtful.float().mean().item()
    exact.redo_rows(job, sums, None, doubtful, standardised)
    return first, doubtful.float().mean().item()


def _tied_in_pairs(x):
    return torch.cat([x, x])


@pytest.mark.usefixtures("by_products")
@pytest.mark.parametrize(
    ("draw", "sigma", "shares"),
    [
        pytest.param(lambda: 1000 + torch.randn(150, 40), 3.0, (0, 0), id="ordinary"),
        pytest.param(lambda: torch.randn(150, 40), 0.5, (1, 0), id="narrow kernel"),
        pytest.param(
            lambda: _tied_in_pairs(torch.randn(35, 40).sign()) + 1e-3 * torch.randn(70, 40),
            1.0,
            (1, 0),
            id="near ties",
        ),
        pytest.param(lambda: _tied_in_pairs(torch.randn(35, 40)), 0.4, (1, 1), id="ties"),
        pytest.param(
            lambda: torch.cat([torch.randn(63, 40), 1e6 + torch.randn(7, 40)]),
            3.0,
            (0.1, 0.1),
            id="distant cluster",
        ),
    ],
)
def test_each_kind_of_product_takes_the_rows_it_can(draw, sigma, shares):
    x = draw()
    assert _doubtful_share(x, sigma) == pytest.approx(shares, abs=0.01)
    _assert_right("quadratic_entropy", x=x, sigma=sigma)


@pytest.mark.usefixtures("by_products")
def test_products_at_the_edge_of_their_range():
    """Points on a line, as far out as TF32 is trusted, give the largest products."""
    x = torch.linspace(-1, 1, 131)[:, None] * torch.randn(100).sign()
    _assert_right("potential_field", x=x, sigma=10 / (2 * math.sqrt(8)))


@pytest.mark.usefixtures("series")
@pytest.mark.parametrize("shared", [False, True], ids=["one program", "several programs"])
@pytest.mark.parametrize("dtype", TOLERANCE)
def test_mee_over_several_blocks(monkeypatch, shared, dtype):
    monkeypatch.setattr(mee, "_BLOCK", 64)
    monkeypatch.setattr(mee, "_PARTS", 2)
    monkeypatch.setattr(mee, "_ONE_PROGRAM_MAX_SAMPLES", 0 if shared else math.inf)
    target = torch.randn(150, 2)
    target[:100, 1] = 0
    input = target + 0.02 * torch.empty(150, 2).cauchy_()
    _assert_right("mee_loss", dtype, input=input, target=target, width=0.35, tail=0.3)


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


def test_under_torch_compile():
    def loss(x, y):
        return functional.cs_divergence(x, y, 0.7) + functional.mee_loss(x, y)

    arguments = {"x": torch.randn(9, 2, device=DEVICE), "y": 9 + torch.randn(9, 2, device=DEVICE)}
    expected, gradients = value_and_gradients(loss, arguments)
    compiled = torch.compile(loss, fullgraph=True, backend="aot_eager")
    value, found = value_and_gradients(compiled, arguments)
    torch.testing.assert_close((value, found), (expected, gradients))
