"""Continuous mutual informations and divergences against closed forms and peers."""

import math
from functools import partial

import numpy as np
import pytest
from hypothesis import given
from scipy import special, stats
from scipy.spatial.distance import cdist
from sklearn.feature_selection import mutual_info_classif, mutual_info_regression

from tests.estimators.data import normal, normal_information, normal_pair, quick, seeds
from torchitl import estimators as est

SHANNON = [
    est.knn_mutual_information,
    est.adaptive_mutual_information,
    partial(est.copula_mutual_information, alpha=0.999),
]


def uniform_sum(size):
    x, noise = np.random.default_rng(0).random((2, size))
    return x, x + noise


def shared_exponential(size):
    x, noise = np.random.default_rng(0).exponential(size=(2, size))
    return x, x + noise


def shared_zeros(size):
    return normal_pair(size) * (np.random.default_rng(1).random(size) < 0.5)


def sawtooth(size):
    """The quarters of every large cell are equally full."""
    x, noise = np.random.default_rng(0).random((2, size))
    return x, (4 * x + noise / 2) % 1


@pytest.mark.parametrize("estimator", SHANNON)
@pytest.mark.parametrize(
    ("draw", "expected", "tolerance"),
    [
        (partial(normal_pair, r=0), 0, 0.015),
        (normal_pair, normal_information(0.6), 0.025),
        (partial(normal_pair, r=-0.99), normal_information(0.99), 0.04),
        (uniform_sum, 0.5, 0.04),
        (shared_exponential, np.euler_gamma, 0.04),
        (shared_zeros, math.log(2) + normal_information(0.6) / 2, 0.05),
        (sawtooth, math.log(2), 0.12),
    ],
)
def test_closed_forms(estimator, draw, expected, tolerance):
    assert estimator(*draw(20_000)) == pytest.approx(expected, abs=tolerance)


@quick
@given(seeds)
@pytest.mark.parametrize("estimator", [*SHANNON, est.histogram_mutual_information])
def test_symmetric_and_blind_to_the_order_of_pairs(estimator, seed):
    x, y = normal_pair(150, seed=seed)
    assert 0 <= estimator(x, y) == pytest.approx(estimator(y[::-1], x[::-1]), abs=1e-12)


@quick
@given(seeds)
@pytest.mark.parametrize("estimator", SHANNON[1:])
def test_rank_estimators_ignore_increasing_functions(estimator, seed):
    x, y = normal_pair(150, seed=seed)
    assert estimator(np.exp(x), y**3) == estimator(x, y)


def test_ksg_equals_scikit_learn():
    x, y = normal_pair(1000)
    expected = mutual_info_regression(x[:, None], y, random_state=0)[0]
    assert est.knn_mutual_information(x, y) == pytest.approx(expected, abs=1e-9)


def test_ksg_of_vectors_follows_the_formula():
    x, y = map(stats.zscore, normal_pair((300, 3)))
    apart = [cdist(each, each, "chebyshev") for each in (x, y[:, :2])]
    radii = np.sort(np.maximum(*apart))[:, [4]]
    crowding = sum(special.digamma((each < radii).sum(axis=1)).mean() for each in apart)
    expected = special.digamma(300) + special.digamma(4) - crowding
    with_constant = np.column_stack([y[:, :2], np.ones(300)])
    assert est.knn_mutual_information(x, with_constant, k=4) == pytest.approx(expected)


def test_labels_equal_scikit_learn():
    labels = np.append(np.arange(600) % 3, [7, 7])  # the last class has two
    x = normal(602) + labels
    expected = mutual_info_classif(x[:, None], labels, random_state=0)[0]
    found = est.knn_mutual_information(x, [f"class {each}" for each in labels], discrete_y=True)
    assert found == pytest.approx(expected, abs=1e-9)


def test_either_variable_may_be_labels():
    labels = np.arange(600) % 3
    x, information = normal(600) + labels, est.knn_mutual_information
    assert information(labels, x, discrete_x=True) == information(x, labels, discrete_y=True)
    assert information(labels, -labels, discrete_x=True, discrete_y=True) == pytest.approx(
        math.log(3)
    )


def test_classes_of_one_count_as_telling_nothing():
    labels = np.where(np.arange(4000) < 2000, np.arange(4000) % 2, np.arange(4000))
    x = normal(4000) + 30 * np.minimum(labels, 2)
    found = est.knn_mutual_information(x, labels, discrete_y=True)
    assert found == pytest.approx(math.log(4) / 2, abs=0.01)


def test_labels_of_vectors():
    labels = np.arange(3000) % 4
    information = partial(est.knn_mutual_information, discrete_y=True)
    x = normal(3000, 2)
    assert information(x + 30 * labels[:, None], labels) == pytest.approx(math.log(4), abs=0.01)
    assert information(x.round(), labels) < 0.02
    assert information(x, np.zeros(3000)) == 0
    with pytest.raises(ValueError, match="needs a label that repeats"):
        information(x, np.arange(3000))


def test_renyi_information_from_ranks():
    found = est.copula_mutual_information(*normal_pair(4000, 0.8), alpha=0.9)
    assert found == pytest.approx(normal_information(0.8, 0.9), abs=0.045)


def test_darbellay_and_vajda_worked_example():
    cells = np.array([[24, 23, 32, 46], [23, 23, 47, 32], [46, 33, 23, 23], [32, 46, 23, 24]])
    rows, columns = np.divmod(np.repeat(np.arange(16), cells.ravel()), 4)
    # Points of a lattice fill each cell evenly, so that no smaller cell is cut.
    steps = np.concatenate([np.arange(count) for count in cells.ravel()])
    x = rows + (steps * 0.754877666 + np.arange(500) * 1e-6) % 1
    y = columns + (steps * 0.569840291 + np.arange(500) * 1e-6) % 1
    found = est.adaptive_mutual_information(x, y, significance=0.25)
    assert found == pytest.approx(0.043216, abs=1e-6)
    # The example's two finer cuts have a χ² of 5.4 and 4.7, which the 5% level does not accept.
    coarse = stats.entropy([93, 157, 157, 93], [1] * 4)
    assert est.adaptive_mutual_information(x, y) == pytest.approx(coarse)


def test_kmeans_partition_of_vectors():
    x, y = normal_pair((3000, 2))
    assert est.adaptive_mutual_information(x, y) == pytest.approx(0.446, abs=0.1)
    assert est.adaptive_mutual_information(x[:, 0], y) == pytest.approx(0.223, abs=0.06)
    assert est.adaptive_mutual_information(x, y[::-1]) < 0.01
    with pytest.raises(ValueError, match="partition='ranks' needs scalars"):
        est.adaptive_mutual_information(x, y, partition="ranks")


@pytest.mark.parametrize("d", [1, 2, 5])
@pytest.mark.parametrize(("alpha", "expected"), [(None, 0.2041), (0.8, 0.4)])
def test_divergence_of_normals_one_apart(d, alpha, expected):
    x, y = normal(2, 4000, d)
    divergence = partial(est.mst_divergence, alpha=alpha)
    shifted, units = y + np.eye(d)[0], 1e6 ** np.arange(d)
    assert divergence(x, shifted) == pytest.approx(expected, abs=0.06)
    assert divergence(x * units, shifted * units) == pytest.approx(divergence(x, shifted))
    assert divergence(x.round(1), shifted.round(1)) == pytest.approx(expected, abs=0.07)
    assert divergence(x, y[:1500]) < 0.05
    assert divergence(x, x) == 0


def test_renyi_divergence_is_of_x_from_y():
    narrow, wide = np.random.default_rng(0).random((2, 5000)) * [[1], [2]]
    assert est.mst_divergence(narrow, wide, alpha=0.3) == pytest.approx(math.log(2), abs=0.05)
    assert est.mst_divergence(wide, narrow, alpha=0.3) == pytest.approx(0.297, abs=0.05)


def test_henze_penrose_bounds_and_errors():
    x, y = normal(2, 200, 2)
    assert est.mst_divergence(x, y + 50) == pytest.approx(1 - 1 / 200)
    assert est.mst_divergence(x, y + 1) == est.mst_divergence(y + 1, x, base=2)
    assert est.mst_divergence([1, 1], [1]) == 0
    assert est.mst_divergence(np.zeros(100), np.ones(100)) == pytest.approx(0.99)
    with pytest.raises(ValueError, match="same number of dimensions, got 2 and 1"):
        est.mst_divergence(x, y[:, 0])
