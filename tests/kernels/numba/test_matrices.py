"""The forms that hold whole matrices, against dense float64, on sizes that no register divides."""

import contextlib
import functools
import math

import numpy as np
import pytest
import torch

import torchitl
from tests import dense
from tests.contract.checks import assert_near, value_and_gradients
from tests.paths import Path
from torchitl import functional as F
from torchitl.kernels.numba.matrices import low_rank
from torchitl.kernels.numba.matrices.kernels import gaussian
from torchitl.kernels.numba.matrices.tridiagonal import Tridiagonal
from torchitl.kernels.operations.inner_products import inner_products

THREADS = Path("threads", "numba", (), "torchitl._core.threads.split", threads=3)
DRAWS = {
    "normal": lambda x: x,
    "repeated": lambda x: x[torch.randint(1 + len(x) // 3, (len(x),))],
    "on a line": lambda x: x[:, :1] * torch.randn(x.shape[1]),
    "heavy-tailed": lambda x: x / torch.randn(len(x), 1),
}


def assert_as_dense(name, arguments):
    value, gradients = value_and_gradients(getattr(F, name), arguments)
    expected, slopes = value_and_gradients(getattr(dense, name), arguments)
    assert_near(value, expected, 1e-11, 1)
    for each in slopes:
        assert_near(gradients[each], slopes[each], 1e-9, 1e-3)


@pytest.mark.parametrize("alpha", [1, 1.01, 1.5, 1.99, 2.5])
@pytest.mark.parametrize("draw", DRAWS)
def test_spectra_from_all_ones_to_the_identity(alpha, draw):
    for count, dimensions in (1, 2), (2, 1), (17, 3), (45, 20), (75, 1):
        x = DRAWS[draw](torch.randn(count, dimensions, dtype=torch.float64))
        for width in 0.03, 0.3, 1, 30:
            sigma = width * math.sqrt(dimensions)
            assert_as_dense("matrix_entropy", {"x": x, "sigma": sigma, "alpha": alpha})


@pytest.mark.parametrize("threads", [False, True])
@pytest.mark.parametrize("shape", [(43, 301), (37, 3), (11, 59, 2)])
def test_threads_and_chunks_of_a_batch(shape, threads):
    x, y = torch.randn(2, *shape, dtype=torch.float64)
    sigma = math.sqrt(shape[-1]) * (0.5 + torch.rand(shape[-1], dtype=torch.float64))
    arguments = {"x": x, "y": x + y, "sigma": sigma}
    with THREADS.forced() if threads else contextlib.nullcontext():
        assert_as_dense("matrix_mutual_information", arguments | {"alpha": 1.01})
        assert_as_dense("cka", arguments)
        assert_as_dense("pairwise_forces", {"x": x[..., :3], "sigma": sigma[:3]})


@pytest.mark.parametrize("shape", [(2, 131, 531), (531, 19), (1, 1), (3, 9, 9)])
def test_inner_products_in_either_layout(shape):
    x = torch.randn(shape, dtype=torch.float64)
    for rows in x, x.mT, x[..., ::2]:
        assert_near(inner_products(rows), rows @ rows.mT, 1e-14)


def test_fixed_weights_in_cka():
    x, y = torch.randn(2, 3, 21, 17, dtype=torch.float64, requires_grad=True)
    weights = torch.rand(3, 21, dtype=torch.float64) * (torch.arange(21) < 18)
    found, expected = (each(x, x + y, 3.0, weights=weights) for each in (F.cka, dense.cka))
    assert_near(found, expected, 1e-12)
    slopes = (torch.autograd.grad(each.sum(), x)[0] for each in (found, expected))
    assert_near(*slopes, 1e-10)


@pytest.mark.parametrize(("sigma", "most"), [(1.0, 40), (1e-9, 0)])
def test_low_ranks_and_the_identity_take_few_reflections(sigma, most):
    points = torch.randn(1, 300, 1).numpy()
    entries = gaussian(points, np.full((1, 1), sigma), 2, 1e3).entries
    assert np.count_nonzero(Tridiagonal.of(entries, 300, 2.0**-52).starts) <= most


@pytest.mark.parametrize("alpha", [1, 1.01, 2.5])
@pytest.mark.parametrize("sigma", [0.5, 30.0])
def test_a_thin_factor_is_exact_in_float32(alpha, sigma, monkeypatch):
    monkeypatch.setattr(low_rank, "MIN_COUNT", 0)
    x, y = torch.randn(2, 250, 1)
    assert low_rank.thin_factor(dense.gram(x.double(), sigma).numpy()).shape[1] < 40
    assert low_rank.thin_factor(np.eye(250)) is None
    options = {"sigma": sigma, "alpha": alpha}
    value, gradients = value_and_gradients(F.matrix_conditional_entropy, {"x": x, "y": y} | options)
    wide = {"x": x.double(), "y": y.double()}
    expected, slopes = value_and_gradients(dense.matrix_conditional_entropy, wide | options)
    assert_near(value, expected, 1e-6)
    assert_near(gradients["x"], slopes["x"], 1e-5)


@pytest.mark.parametrize(
    "measure",
    [
        F.cka,
        functools.partial(F.matrix_conditional_entropy, alpha=1.01),
        lambda x, y, sigma: F.matrix_total_correlation([x, y], sigma, alpha=1),
    ],
)
@pytest.mark.parametrize("sigma", ["robust_rms", "median", "silverman", torch.tensor([2.0])])
@pytest.mark.parametrize("wanted", [["x"], ["y"], None])
def test_a_whole_call_is_its_formula(measure, sigma, wanted):
    x, y = torch.randn(3, 23, 3, dtype=torch.float64), torch.randn(3, 23, 2, dtype=torch.float64)
    arguments = {"x": x, "y": y, "sigma": sigma if isinstance(sigma, str) else sigma.double()}
    value, gradients = value_and_gradients(measure, arguments, wanted)
    with torchitl.use_backend("torch"):
        expected, slopes = value_and_gradients(measure, arguments, wanted)
    assert_near(value, expected, 1e-11)
    for name in slopes:
        assert_near(gradients[name], slopes[name], 1e-9)


def test_forces_that_cancel_leave_no_gradient():
    x = torch.randn(50, 3, requires_grad=True)
    F.pairwise_forces(x, 0.3).sum().backward()
    assert not x.grad.any()
