"""Where the torch back end's quick paths must give way, and devices without float64."""

from unittest import mock

import pytest
import torch

from tests import dense
from tests.contract.checks import assert_near, converted, value_and_gradients
from tests.gpu.paths import DEVICE, TORCH_PATHS
from torchitl import functional, use_backend
from torchitl._core import devices, thresholds
from torchitl.kernels.operations.rms_width import rms_width
from torchitl.kernels.torch import products, tiled

PATHS = {path.name: path for path in TORCH_PATHS}


@pytest.fixture
def no_float64(monkeypatch):
    monkeypatch.setattr(devices, "_HAVE_FLOAT64", ())


def _assert_right(name, path, tolerance=1e-5, **arguments):
    expected, gradients = value_and_gradients(
        getattr(dense, name), converted(arguments, torch.float64)
    )
    with PATHS[path].forced():
        value, found = value_and_gradients(
            getattr(functional, name), converted(arguments, arguments["x"].dtype, DEVICE)
        )
    assert_near(value, expected, tolerance)
    for key, gradient in gradients.items():
        assert_near(found[key], gradient, tolerance, what=key)


@pytest.mark.usefixtures("no_float64")
@pytest.mark.parametrize("path", ["torch-tiles", "torch-products", "torch-whole-products"])
@pytest.mark.parametrize("distance", [0.3, 3])
def test_float32_alone_serves_two_sets(path, distance):
    x, y = torch.randn(50, 5), distance + torch.randn(40, 5)
    _assert_right("cs_divergence", path, x=x, y=y, sigma=0.75)


@pytest.mark.usefixtures("no_float64")
@pytest.mark.parametrize("origin", [0, 512_695])
@pytest.mark.parametrize("sigma", [0.34, 0.5, 0.67])  # the spacing is a power of two
def test_the_series_in_float32(origin, sigma):
    x = origin + torch.empty(1500, 1).cauchy_()
    x[:2] = 1e12
    with mock.patch.object(tiled, "Differences", side_effect=AssertionError):
        _assert_right("quadratic_entropy", "torch-series", x=x, sigma=sigma)


@pytest.mark.parametrize("float64", [True, False])
def test_the_series_takes_many_heavy_tailed_errors_without_a_tile(monkeypatch, float64):
    errors = torch.empty(200_000).cauchy_()
    errors[:3] = 1e12
    arguments = {"x": errors, "sigma": 0.3}
    expected, gradients = value_and_gradients(
        functional.quadratic_entropy, converted(arguments, torch.float64)
    )
    monkeypatch.setattr(devices, "_HAVE_FLOAT64", ("cpu", "cuda") * float64)
    with use_backend("torch"), mock.patch.object(tiled, "Differences", side_effect=AssertionError):
        value, found = value_and_gradients(
            functional.quadratic_entropy, converted(arguments, torch.float32, DEVICE)
        )
    assert_near(value, expected, 1e-5)
    assert_near(found["x"], gradients["x"], 1e-5)


@pytest.mark.parametrize("spacing", [9.0, 0.01], ids=["scattered", "one row underflows"])
def test_the_series_gives_way_where_it_would_be_inexact(spacing):
    x = spacing * torch.arange(2.0 * thresholds.LINE_MIN_PARTNERS["cpu"]).double()[:, None]
    arguments = {"x": x, "sigma": 1.0, "at": torch.cat([x, x[:1] - 50]) + 0.5}
    expected, gradients = value_and_gradients(dense.parzen_log_density, arguments)
    with use_backend("torch"):
        value, found = value_and_gradients(functional.parzen_log_density, arguments)
    assert_near(value, expected, 1e-10)
    assert_near(found["x"], gradients["x"], 1e-10)


def _twice(x):
    return torch.cat([x, x])


@pytest.mark.parametrize("path", ["torch-products", "torch-whole-products"])
@pytest.mark.parametrize(
    ("draw", "sigma", "most_exact"),
    [
        pytest.param(lambda: 1000 + torch.randn(90, 40), 3.0, torch.float32, id="ordinary"),
        pytest.param(lambda: torch.randn(90, 40), 0.7, torch.float64, id="narrow kernel"),
        pytest.param(
            lambda: torch.tensor([[-1.0], [1.0]]).repeat(45, 40) + 1e-3 * torch.randn(90, 40),
            1.5,
            torch.float64,
            id="two tight clusters",
        ),
        pytest.param(lambda: _twice(torch.randn(45, 40)), 0.5, None, id="ties"),
    ],
)
def test_products_are_as_exact_as_the_data_needs(path, draw, sigma, most_exact):
    with (
        mock.patch.object(
            products.Products, "moments", autospec=True, side_effect=products.Products.moments
        ) as moments,
        mock.patch.object(products, "Differences", wraps=products.Differences) as differences,
    ):
        _assert_right("quadratic_entropy", path, x=draw(), sigma=sigma)
    assert (None if differences.called else moments.call_args.args[0].dtypes[0]) == most_exact


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("name", ["width", "mee"])
def test_a_small_job_on_the_host_equals_that_on_the_device(monkeypatch, name, weighted):
    x, target = torch.randn(2, 3, 40, 5, device=DEVICE) ** 3
    weights = torch.rand(3, 40, device=DEVICE).softmax(1) if weighted else None

    def measure(x):
        if name == "width":
            return rms_width(x, weights).flatten() * torch.arange(3, device=DEVICE)
        return 3 * functional.mee_loss(
            x, target, weights=weights if weights is None else weights[..., None]
        )

    results = []
    for device_types in (), (DEVICE,):
        monkeypatch.setattr(devices, "_QUICK_TO_WAIT_FOR", device_types)
        with use_backend("torch"):
            results.append(value_and_gradients(measure, {"x": x}))
    torch.testing.assert_close(*results)


def test_matrix_information_of_order_two_keeps_its_digits_under_a_wide_kernel():
    x = 0.01 * torch.randn(50, 3, dtype=torch.float64)
    expected = dense.matrix_mutual_information(x, x**2 + x, 1.0, alpha=2)
    with PATHS["torch-whole-differences"].forced():
        x = x.to(DEVICE, torch.float32)
        found = functional.matrix_mutual_information(x, x**2 + x, 1.0, alpha=2)
    assert found.item() == pytest.approx(expected.item(), rel=1e-2)
