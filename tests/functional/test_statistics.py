"""MMD and HSIC against their textbook forms, and what they must tell apart."""

import itertools

import pytest
import torch

import torchitl
from tests import dense
from tests.contract.checks import assert_near, value_and_gradients
from torchitl import functional as F

each_backend = pytest.mark.parametrize("backend", ["numba", "torch"])


def _kernel(x, sigma):
    return (-torch.cdist(x, x).square() / (4 * sigma**2)).exp()


@each_backend
def test_hsic_is_the_trace_and_the_form_of_song(backend):
    n, x = 41, torch.randn(41, 3, dtype=torch.float64)
    y = x[:, :2].square() + torch.randn(n, 2)
    first, second, centring = _kernel(x, 0.8), _kernel(y, 1.5), torch.eye(n).double() - 1 / n
    trace = (first @ centring @ second @ centring).trace() / n**2
    first, second = first.fill_diagonal_(0), second.fill_diagonal_(0)
    song = (
        (first @ second).trace()
        + first.sum() * second.sum() / ((n - 1) * (n - 2))
        - 2 * (first @ second).sum() / (n - 2)
    ) / (n * (n - 3))
    with torchitl.use_backend(backend):
        assert_near(F.hsic(x, y, 0.8, sigma_y=1.5), trace, 1e-10)
        assert_near(F.hsic(x, y, 0.8, sigma_y=1.5, unbiased=True), song, 1e-10)


def test_weighted_unbiased_hsic_is_the_mean_over_distinct_quadruples():
    x, y = torch.randn(2, 7, 2, dtype=torch.float64)
    weights = torch.rand(7, dtype=torch.float64) ** 3
    quadruples = torch.tensor(list(itertools.permutations(range(7), 4)))
    (i, j, q, r), products = quadruples.T, weights[quadruples].prod(1)
    first, second = _kernel(x, 1), _kernel(y, 1)
    terms = first[i, j] * (second[i, j] + second[q, r] - 2 * second[i, q])
    expected = (products * terms).sum() / products.sum()
    for hsic in (F.hsic, dense.hsic):
        assert_near(hsic(x, y, 1.0, unbiased=True, weights=weights), expected, 1e-10)


@pytest.mark.parametrize("ours", [F.mmd, F.hsic])
def test_they_are_the_euclidean_measures_without_the_normaliser(ours):
    x, y = torch.randn(2, 30, 2, dtype=torch.float64)
    euclidean, dimensions = (
        (F.euclidean_divergence, 2) if ours is F.mmd else (F.euclidean_mutual_information, 4)
    )
    normaliser = (4 * torch.pi * 0.7**2) ** (-dimensions / 2)
    assert_near(ours(x, y, 0.7) * normaliser, euclidean(x, y, 0.7), 1e-10)


@pytest.mark.parametrize(
    "scales",
    [(3,), (1, 1), (2, 0.5, 1), (0.25, 0.5, 1, 2, 4), (0.1, 1, 10), torchitl.MMDLoss().scales],
)
@pytest.mark.parametrize("shape", [(9, 1), (300, 5), (2, 35, 270)])
def test_mmd_over_any_scales(scales, shape):
    x, sigma = torch.randn(shape), torch.tensor(shape[-1] ** 0.5 / 2)
    arguments = {"x": x, "y": 1.3 * torch.randn(shape)[..., 2:, :] + 0.3, "sigma": sigma}
    options = {"scales": scales, "unbiased": True}
    value, gradients = value_and_gradients(F.mmd, arguments | options)
    exact = {name: each.double() for name, each in arguments.items()}
    expected, slopes = value_and_gradients(dense.mmd, exact | options)
    assert_near(value, expected, 1e-6, 1)
    for name in arguments:
        assert_near(gradients[name], slopes[name], 1e-5, 0.1 / sigma.item() * (name == "sigma"))


@pytest.mark.parametrize("shape", [(9, 2), (300, 5), (2, 35, 270)])
@pytest.mark.parametrize("wanted", [["x"], ["sigma"], ["x", "y", "sigma"]])
def test_mmd_with_a_width_per_coordinate_far_from_the_origin(shape, wanted):
    units = torch.rand(shape[-1]) + 0.1
    x, y = (units * torch.randn(2, *shape) + 1000).unbind()
    arguments = {"x": x, "y": y[..., 2:, :] + 0.3, "sigma": units * shape[-1] ** 0.5 / 2}
    options = {"scales": (0.5, 1, 3), "unbiased": True}
    value, gradients = value_and_gradients(F.mmd, arguments | options, wanted)
    exact = {name: each.double() for name, each in arguments.items()}
    expected, slopes = value_and_gradients(dense.mmd, exact | options, wanted)
    assert_near(value, expected, 1e-6, 1)
    for name in wanted:
        assert_near(gradients[name], slopes[name], 1e-5)


def test_the_defaults_tell_independent_from_identical_in_a_small_wide_batch():
    x, y = torch.randn(2, 50, 32, 384)
    independent, identical = torchitl.HSICLoss()(x, y), torchitl.HSICLoss()(x, x)
    assert identical.min() > 3 * independent.abs().max()
    assert independent.mean().abs() < 3 * independent.std() / 50**0.5
    same, shifted = torchitl.MMDLoss()(x, y), torchitl.MMDLoss()(x, y + 0.3)
    assert shifted.min() > 3 * same.abs().max()
    assert same.mean().abs() < 3 * same.std() / 50**0.5


def test_the_default_mmd_does_not_reward_collapse():
    """Where two domains match, neither a smaller scale nor fewer directions lower it."""
    x, y = torch.randn(2, 2000, 8, 16)
    for squeeze in (1e-4, torch.arange(16) < 1):
        values = torchitl.MMDLoss()(x * squeeze, y * squeeze) - torchitl.MMDLoss()(x, y)
        assert values.mean().abs() < 3 * values.std() / 2000**0.5 + 1e-7


@pytest.mark.parametrize(("loss", "least"), [(torchitl.MMDLoss(), 2), (torchitl.HSICLoss(), 4)])
def test_too_few_samples_for_the_unbiased_form_are_refused(loss, least):
    x, y = torch.randn(2, 9, 3)
    message = f"needs at least {least} samples .* x has {least - 1}; pass unbiased=False"
    weights = (torch.arange(9) < least - 1).float()
    with pytest.raises(ValueError, match=message):
        loss(x[: least - 1], y[: least - 1])
    with pytest.raises(ValueError, match=message):
        loss(x, y, weights)
    assert torch.func.vmap(lambda each: loss(x, y, each))(weights[None]).isnan().all()
    with pytest.raises(ValueError, match=r"feature maps, pass them as flatten\(1\)"):
        loss(x[..., None, None], y[..., None, None])
    assert loss(x[:least], y[:least]).isfinite()


@pytest.mark.parametrize("scales", [(), 2.0, "wide", (1, 0), (1, torch.nan), (None,)])
def test_bad_scales_are_refused_by_name(scales):
    with pytest.raises((TypeError, ValueError), match=r"^scales must"):
        torchitl.MMDLoss(scales=scales)
