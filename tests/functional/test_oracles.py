"""The measures against other mathematics: quadrature, Gaussian closed forms, MMD and HSIC."""

import math

import numpy as np
import pytest
import torch
from scipy import stats
from sklearn.metrics.pairwise import rbf_kernel

from tests.contract.checks import assert_near, value_and_gradients
from torchitl import functional as F

SIGMA = 0.4
GRID = np.linspace(-9, 9, 601)
STEP = GRID[1] - GRID[0]


@pytest.fixture
def pair():
    x = torch.randn(60, dtype=torch.float64)
    return x, x.sin() + 0.5 * torch.randn_like(x)


def _windows(x):
    return stats.norm.pdf(GRID, x.numpy()[:, None], SIGMA)


def _cs_and_euclidean(p, q, volume):
    return math.log((p * p).sum() * (q * q).sum() / (p * q).sum() ** 2), (
        (p - q) ** 2
    ).sum() * volume


def test_entropy_and_divergences_are_integrals_of_parzen_densities(pair):
    p, q = (_windows(samples).mean(0) for samples in pair)
    assert F.quadratic_entropy(pair[0], SIGMA) == pytest.approx(-math.log((p * p).sum() * STEP))
    found = F.cs_divergence(*pair, SIGMA), F.euclidean_divergence(*pair, SIGMA)
    assert found == pytest.approx(_cs_and_euclidean(p, q, STEP))


def test_mutual_informations_are_integrals_of_parzen_densities(pair):
    x, y = pair
    labels = (y > 0).long() + (y > 1)
    for other, windows, volume in [(y, _windows(y), STEP**2), (labels, np.eye(3)[labels], STEP)]:
        together = _windows(x).T @ windows / len(x)
        apart = np.outer(_windows(x).mean(0), windows.mean(0))
        measures = F.cs_mutual_information, F.euclidean_mutual_information
        found = [each(x, other, SIGMA, discrete_y=other is labels) for each in measures]
        assert found == pytest.approx(_cs_and_euclidean(together, apart, volume))


def test_log_density_is_scipys_kernel_density(pair):
    x, at = pair
    estimate = stats.gaussian_kde(x.numpy(), SIGMA / x.std().item())
    assert F.parzen_log_density(x, SIGMA, at=at).numpy() == pytest.approx(
        estimate.logpdf(at.numpy())
    )


def test_euclidean_measures_are_mmd_and_hsic():
    x, y = torch.randn(2, 50, 3, dtype=torch.float64)
    gamma, normaliser = 1 / (4 * SIGMA**2), (4 * math.pi * SIGMA**2) ** -1.5
    of_x, of_y = rbf_kernel(x, gamma=gamma), rbf_kernel(y, gamma=gamma)
    mmd = of_x.mean() + of_y.mean() - 2 * rbf_kernel(x, y, gamma).mean()
    centring = np.eye(50) - 1 / 50
    hsic = np.trace(of_x @ centring @ of_y @ centring) / 50**2
    assert F.euclidean_divergence(x, y, SIGMA) == pytest.approx(mmd * normaliser)
    assert F.euclidean_mutual_information(x, y, SIGMA) == pytest.approx(hsic * normaliser**2)


@pytest.fixture
def quantiles():
    """Normal samples without sampling noise."""
    return torch.special.ndtri((torch.arange(200_000, dtype=torch.float64) + 0.5) / 200_000).float()


@pytest.mark.parametrize("alpha", [0.8, 1, 1.01, 2, 5, math.inf])
def test_renyi_entropy_of_a_normal_distribution(quantiles, alpha):
    variance, power = 1 + 2 * SIGMA**2, alpha - 1  # the field is a normal density
    excess = (
        0
        if alpha == math.inf
        else 1 / variance
        if alpha == 1
        else math.log1p(power / variance) / power
    )
    expected = (math.log(2 * math.pi * variance) + excess) / 2
    assert F.renyi_entropy(quantiles, SIGMA, alpha=alpha) == pytest.approx(expected, rel=1e-4)


def test_divergences_and_correntropy_of_shifted_normal_distributions(quantiles):
    shifted, variance = quantiles + 1.5, 1 + 2 * SIGMA**2
    assert F.cs_divergence(quantiles, shifted, SIGMA) == pytest.approx(
        1.5**2 / (2 + 2 * SIGMA**2), 1e-4
    )
    assert F.renyi_divergence(quantiles, shifted, SIGMA, alpha=1) == pytest.approx(
        1.5**2 / 2 / variance, 1e-3
    )
    expected = stats.norm.pdf(0, scale=math.sqrt(1 + SIGMA**2))
    assert F.correntropy(quantiles, 0 * quantiles, SIGMA) == pytest.approx(expected, 1e-4)
    # Conditions that say nothing leave the divergence of the outcomes.
    x, y = quantiles[::100], shifted[::100]
    assert F.conditional_cs_divergence(0 * x, x, 0 * y, y, SIGMA) == pytest.approx(
        F.cs_divergence(x, y, SIGMA).item(), 1e-5
    )


def test_shannon_information_of_correlated_normal_samples():
    x, correlation = torch.randn(200_000), 0.8
    y = correlation * x + 0.6 * torch.randn_like(x)
    margin = 1 + 2 * SIGMA**2
    determinant = margin**2 - correlation**2
    expected = (
        math.log(margin**2 / determinant) / 2 - (margin - correlation**2) / determinant + 1 / margin
    )
    assert F.renyi_mutual_information(x, y, SIGMA, alpha=1) == pytest.approx(expected, abs=0.005)


def test_forces_are_the_gradient_of_the_potential():
    x = torch.randn(30, 2, dtype=torch.float64, requires_grad=True)
    (gradient,) = torch.autograd.grad(F.information_potential(x, SIGMA), x)
    assert_near(F.information_forces(x, SIGMA) * 2 / 30, gradient, 1e-12)
    assert_near(F.pairwise_forces(x, SIGMA).mean(-2) * 2 / 30, gradient, 1e-12)


@pytest.mark.parametrize(
    "name", ["renyi_entropy", "renyi_divergence", "renyi_mutual_information", "matrix_entropy"]
)
@pytest.mark.parametrize("offset", [-1e-3, -1e-6, 1e-12, 1e-7, 1e-4])
def test_float32_is_continuous_through_order_one(name, offset):
    x, y = torch.randn(2, 90, 3)
    arguments = {"x": x} if "entropy" in name else {"x": x, "y": y}
    (near, near_slopes), (at, at_slopes) = (
        value_and_gradients(getattr(F, name), arguments | {"sigma": 0.7, "alpha": alpha})
        for alpha in (1 + offset, 1)
    )
    assert_near(near, at, 3 * abs(offset) + 3e-6, 1)
    assert_near(near_slopes["x"], at_slopes["x"], 3 * abs(offset) + 3e-6)
