"""Data that is rounded, heaped, periodic or repeated."""

import math
from functools import partial

import numpy as np
import pytest
import torch
from scipy import special, stats

from tests.estimators.data import (
    NORMAL_ENTROPY,
    informations,
    normal,
    scalar_entropies,
    vector_entropies,
)
from torchitl import estimators as est

X, Y, Z = normal(3, 3000, seed=1)
BOOTSTRAP = np.random.default_rng(2).integers(3000, size=3000)


def ratings(random, size):
    """Five levels, four codes for a missing answer, and a noisy reading of the levels."""
    x = random.integers(1, 6, size) * 1.0
    y = x + random.normal(0, 0.3, size)
    x[:4] = [999, -999, 9999, 2019]
    return x, y


def sine(_, size):
    return np.sin(2 * np.pi * np.arange(size) / 100)


def price_changes(random, size, dtype=np.float32):
    return np.diff((1000 + random.normal(0, 0.3, size).cumsum()).round(2).astype(dtype))


def shop_prices(random, size, shares=None):
    return np.floor(random.lognormal(4, 0.7, size)) + random.choice([0.99, 0.95, 0], size, p=shares)


def heights(random, size):
    exact = random.normal(170, 10, size)
    return np.where(random.random(size) < 0.5, exact.round(), (exact / 2.54).round() * 2.54)


@scalar_entropies
@pytest.mark.parametrize(
    ("draw", "size", "expected"),
    [
        (lambda random, size: ratings(random, size)[0], 5000, math.log(5)),
        (sine, 2000, math.log(math.pi / 2)),
        (sine, 50_000, math.log(math.pi / 2)),
        (lambda _, size: sine(_, size).astype(np.float32), 20_000, math.log(math.pi / 2)),
        (price_changes, 5000, NORMAL_ENTROPY + math.log(0.3)),
        (partial(price_changes, dtype=np.float64), 5000, NORMAL_ENTROPY + math.log(0.3)),
        (shop_prices, 5000, 5.06),
        (shop_prices, 50_000, 5.06),
        (partial(shop_prices, shares=[0.7, 0.2, 0.1]), 5000, 5.06),
        (heights, 500, 3.72),
        (heights, 5000, 3.72),
        (lambda random, size: random.poisson(3, size), 5000, stats.poisson(3).entropy()),
    ],
)
def test_entropy_of_tied_values(entropy, draw, size, expected):
    found = entropy(draw(np.random.default_rng(0), size))
    assert found == pytest.approx(expected, abs=0.08 if size > 500 else 0.15)


@scalar_entropies
@pytest.mark.parametrize("shares", [[5, 5, 10, 20, 60], [37, 37, 18, 6, 2], [50, 50], [90, 10]])
@pytest.mark.parametrize("strays", [[0.98], [0.01, 0.5, -999, 999, 2019]])
def test_strays_do_not_set_the_step_of_common_values(entropy, shares, strays):
    x = np.append(np.repeat(np.arange(len(shares)), 50 * np.array(shares)), strays)
    assert entropy(x) == pytest.approx(stats.entropy(shares), abs=0.15)


@pytest.mark.parametrize("entropy", [est.spacing_entropy, est.knn_entropy, est.mixture_entropy])
@pytest.mark.parametrize("size", [500, 2000, 20_000])
def test_tight_clusters_with_ties_ask_for_a_resolution(entropy, size):
    x = torch.sin(2 * torch.pi * torch.arange(size) / 100)
    with pytest.raises(ValueError, match=r"has ties.* 0\.0\d+.*resolution="):
        entropy(x)
    assert est.spacing_entropy(x, resolution=0.05) == pytest.approx(math.log(math.pi / 2), abs=0.2)


@pytest.mark.parametrize("entropy", [est.spacing_entropy, est.knn_entropy, est.mixture_entropy])
@pytest.mark.parametrize("filler", [0.1, 999])
def test_a_few_uneven_values_ask_for_a_resolution(entropy, filler):
    x = np.repeat([0, 1, filler], [1600, 200, 200])
    with pytest.raises(ValueError, match=r"gaps that run from .*resolution="):
        entropy(x)
    expected = stats.entropy([8, 1, 1]) + math.log(0.1)
    assert est.spacing_entropy(x, resolution=0.1) == pytest.approx(expected, abs=0.1)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("level", [100, 1000, 5e4])
@pytest.mark.parametrize("spread", [0.005, 0.02, 0.3])
def test_price_changes_are_right_or_ask_for_a_resolution(level, spread, dtype):
    changes = np.diff((level + spread * X.cumsum()).round(2).astype(dtype))
    try:
        found = est.spacing_entropy(changes)
    except ValueError:
        found = est.spacing_entropy(changes, resolution=0.01)
    assert found == pytest.approx(est.spacing_entropy(changes.round(2)), abs=0.25)


@pytest.mark.parametrize("level", [5000, 5e4])
def test_errors_of_float64_need_no_resolution(level):
    changes = np.diff((level + 0.01 * X.cumsum()).round(2))
    assert est.spacing_entropy(changes) == pytest.approx(est.spacing_entropy(changes.round(2)))


def test_integers_in_far_blocks_stay_distinct():
    codes = np.arange(3000) % 5
    blocks = 10**12 * (np.arange(3000) % 3) + codes
    assert est.mutual_information(blocks, codes) == pytest.approx(math.log(5))


@vector_entropies
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("digits", [1, 15])
def test_a_linear_function_adds_no_volume_in_any_storage(entropy, digits, dtype):
    x, y = X.round(digits), Y.round(digits)
    assert entropy(np.column_stack([x + 273.15, y, 1.8 * x + y]).astype(dtype)) == -math.inf


def test_a_shared_outlier_makes_no_linear_function():
    x = np.vstack([np.column_stack([X, Y]).round(1), [1e20, 1e20]]).astype(np.float32)
    assert est.knn_entropy(x) == pytest.approx(2 * NORMAL_ENTROPY, abs=0.1)


@pytest.mark.parametrize("step", [1, 0.1])
@pytest.mark.parametrize("y", [Y, Y > 0, np.argsort(Y)], ids=["number", "label", "grid"])
def test_a_grid_is_independent_of_noise(y, step):
    assert est.feature_information(step * np.arange(3000), y)[0] < 0.025


@informations
def test_codes_for_missing_answers_leave_the_information(information):
    assert information(*ratings(np.random.default_rng(0), 5000)) == pytest.approx(1.37, abs=0.06)


@pytest.mark.parametrize("seed", range(6))
def test_every_row_of_rounded_heavy_tails_counts(seed):
    x = np.random.default_rng(seed).lognormal(3, 2, 3000).round()
    assert est.spacing_entropy(x) == pytest.approx(3 + NORMAL_ENTROPY + math.log(2), abs=0.12)
    assert math.isfinite(est.knn_entropy(x, k=2999))


def test_repeated_rows_are_data():
    sold = np.random.default_rng(0).integers(200, size=5000)
    price, weight = np.exp(X[sold]), np.exp(Y[sold])
    assert est.knn_mutual_information(price, weight) == pytest.approx(5.28, abs=0.05)
    assert est.knn_mutual_information(*np.unique([price, weight], axis=1)) < 0.08


@scalar_entropies
@pytest.mark.parametrize("digits", [2, 3, 15])
def test_a_bootstrap_keeps_the_entropy_of_a_scalar(entropy, digits):
    assert entropy(X.round(digits)[BOOTSTRAP]) == pytest.approx(NORMAL_ENTROPY, abs=0.07)


@informations
def test_tiny_values_keep_their_order_beside_ties(information):
    chances = special.expit(20 * X - 30).clip(max=0.5)  # from 1e-45 up to a mass
    assert information(chances, X + Y) == pytest.approx(information(X.clip(max=1.5), X + Y))


@scalar_entropies
def test_rounded_clusters_stay_apart(entropy):
    found = entropy(X.round(1) + 1e4 * (Y > 0))
    assert found == pytest.approx(NORMAL_ENTROPY + math.log(2), abs=0.08)


@vector_entropies
def test_spreading_keeps_close_coordinates_close(entropy):
    found = entropy(np.column_stack([X, X + 0.02 * Y]).round(2))
    assert found == pytest.approx(2 * NORMAL_ENTROPY + math.log(0.02), abs=0.1)


@vector_entropies
def test_a_resolution_for_each_coordinate(entropy):
    x = np.column_stack([np.zeros(3000), X, 10 * (Y > 0)])
    expected = math.log(0.5) + NORMAL_ENTROPY + math.log(2 * 3)
    assert entropy(x, resolution=[0.5, 0, 3]) == pytest.approx(expected, abs=0.35)


@scalar_entropies
def test_logarithms_of_rounded_values(entropy):
    x = np.log(np.exp(X[:1000] / 2 + 3).round())
    assert entropy(x) == pytest.approx(NORMAL_ENTROPY - math.log(2), abs=0.08)


def test_one_value_for_each_class():
    labels = np.arange(400) % 50
    found = est.knn_mutual_information(X[labels], labels, discrete_y=True)
    assert found == pytest.approx(math.log(50), abs=0.25)


@scalar_entropies
@pytest.mark.parametrize("coarse", [1500, 2900])
@pytest.mark.parametrize("digits", [2, 3, 15])
def test_some_values_are_rounded_more_than_others(entropy, coarse, digits):
    x = np.concatenate([X[:coarse].round(1), X[coarse:].round(digits)])
    assert entropy(x) == pytest.approx(NORMAL_ENTROPY, abs=0.08)


def test_heaps_among_many_tied_levels():
    x = normal(30_000)
    x = np.concatenate([x[:6000].round(1), x[6000:].round(3)])
    assert est.spacing_entropy(x) == pytest.approx(NORMAL_ENTROPY, abs=0.03)


@pytest.mark.parametrize("alpha", [None, 0.8])
@pytest.mark.parametrize(
    ("x", "y"),
    [
        (X.round(1), Y),
        (X.round(2), Y.round(1)),
        (torch.tensor(X).bfloat16(), Y),
        (X.clip(0).round(1), Y.clip(0)),
        (X.clip(0)[BOOTSTRAP], Y.clip(0)),
    ],
)
def test_storage_makes_no_divergence(x, y, alpha):
    assert est.mst_divergence(x, y, alpha=alpha) < 0.07


def test_divergence_survives_unequal_rounding():
    assert est.mst_divergence(X.round(1), Y + 1) == pytest.approx(0.2041, abs=0.04)


@informations
def test_errors_of_arithmetic_carry_no_information(information):
    prices = (100 + 0.02 * X.cumsum()).round(2)
    steps = np.diff(prices)
    assert information(steps, prices[1:]) == pytest.approx(information(steps.round(2), prices[1:]))
