"""Data that is copied, heaped, clustered, collinear, labelled or timed."""

import datetime as dt
import math
import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch

from tests.estimators.data import NORMAL_ENTROPY, normal, normal_information, normal_pair
from torchitl import estimators as est
from torchitl.estimators._input.copies import drop_copies

X, Y, Z = normal(3, 3000, seed=1)
BOOTSTRAP = np.random.default_rng(2).integers(3000, size=3000)
JOINS = {
    "30 of each": np.repeat(np.arange(3000), 30),
    "power law": np.repeat(np.arange(3000), np.random.default_rng(3).zipf(2, 3000).clip(0, 200)),
}

scalar_entropies = pytest.mark.parametrize(
    "entropy", [est.spacing_entropy, est.knn_entropy, est.maxent_entropy]
)
vector_entropies = pytest.mark.parametrize(
    "entropy",
    [
        est.knn_entropy,
        partial(est.graph_entropy, alpha=0.999),
        partial(est.graph_entropy, alpha=0.999, graph="mst"),
        est.mixture_entropy,
    ],
)
informations = pytest.mark.parametrize(
    "information",
    [
        est.knn_mutual_information,
        est.adaptive_mutual_information,
        partial(est.copula_mutual_information, alpha=0.99),
    ],
)
joins = pytest.mark.parametrize("rows", JOINS.values(), ids=JOINS.keys())


@joins
@scalar_entropies
def test_a_join_leaves_the_entropy(entropy, rows):
    assert entropy(X[rows]) == pytest.approx(entropy(X))


@joins
@informations
def test_a_join_leaves_the_information(information, rows):
    assert information(X[rows], (X + Y)[rows]) == pytest.approx(information(X, X + Y))


@informations
def test_a_small_bootstrap_counts_each_row_once(information):
    rows = np.sort(np.random.default_rng(0).integers(25, size=25))
    once = np.unique(rows)
    assert information(X[rows], Y[rows]) == information(X[once], Y[once])


@informations
@pytest.mark.parametrize(("r", "step"), [(0, 0.1), (0.6, 0.1), (0.6, 0.05), (0.95, 0.03)])
def test_a_bootstrap_of_coarsely_rounded_pairs(information, r, step):
    x, y = np.round(np.array(normal_pair(3000, r)) / step)[:, BOOTSTRAP]
    assert information(x, y) == pytest.approx(normal_information(r), abs=0.08)


@scalar_entropies
@pytest.mark.parametrize("digits", [2, 3])
def test_a_bootstrap_of_rounded_values(entropy, digits):
    assert entropy(X.round(digits)[BOOTSTRAP]) == pytest.approx(NORMAL_ENTROPY, abs=0.07)


@vector_entropies
def test_a_join_of_rounded_vectors(entropy):
    found = entropy(np.column_stack([X, Y]).round(1).repeat(3, axis=0))
    assert found == pytest.approx(2 * NORMAL_ENTROPY, abs=0.1)


@pytest.mark.parametrize("row", BOOTSTRAP[:4])
def test_thinning_keeps_a_rare_value(row):
    x = np.column_stack([X.round(1), np.arange(3000) == row])[BOOTSTRAP]
    assert est.knn_mutual_information(x, Y.round(1)[BOOTSTRAP]) < 0.05


def test_a_bootstrap_of_many_rounded_coordinates():
    x = normal(300, 40).round(1)
    assert est.knn_entropy(x.repeat(2, axis=0)) == pytest.approx(est.knn_entropy(x))


ROUNDED_ONLY = {
    "independent": np.round([X, Y], 1),
    "coarse": np.round([2 * X, 2 * Y]),
    "narrow": np.round([X, X + 0.04 * Y], 1)[:, :500],
    "sum and difference": np.array([[1, 1], [1, -1]]) @ np.round([10 * X, 10 * Y]),
    "often equal": np.round([X, np.where(Z > 0.5, X, Y)], 1)[:, :500],
    "bfloat16": torch.tensor(X[None]).bfloat16().double().numpy(),
    "differences": np.diff(100 + X.round(2).cumsum())[None],
}


@pytest.mark.parametrize("sample", ROUNDED_ONLY.values(), ids=ROUNDED_ONLY.keys())
def test_rounding_alone_loses_no_row(sample):
    assert drop_copies(sample).shape == sample.shape


@informations
def test_a_bootstrap_of_zero_inflated_data(information):
    x, y = np.maximum([X, Y], 0)[:, BOOTSTRAP]
    assert information(x, y) < 0.04


def test_a_bootstrap_keeps_the_information_in_shared_zeros():
    x, y = (np.array([X, Y]) * (Z > 0))[:, BOOTSTRAP]
    assert est.adaptive_mutual_information(x, y) == pytest.approx(
        est.adaptive_mutual_information(X * (Z > 0), Y * (Z > 0)), abs=0.08
    )


@scalar_entropies
def test_logarithms_of_rounded_values_are_no_copies(entropy):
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


@vector_entropies
def test_clusters_far_apart(entropy):
    found = entropy(np.column_stack([X + 1e4 * (Y > 0), Z]))
    assert found == pytest.approx(2 * NORMAL_ENTROPY + math.log(2), abs=0.08)


@pytest.mark.parametrize("clusters", [2, 5])
def test_maximum_entropy_of_clusters_far_apart(clusters):
    found = est.maxent_entropy(X + 1e4 * (np.arange(3000) % clusters))
    assert found == pytest.approx(NORMAL_ENTROPY + math.log(clusters), abs=0.05)


@informations
def test_information_within_clusters(information):
    x, y = normal_pair(3000)
    assert information(x + 1e4 * (Z > 0), y) == pytest.approx(normal_information(0.6), abs=0.05)


@vector_entropies
def test_collinear_coordinates(entropy):
    found = entropy(np.column_stack([X, X + 1e-5 * Y]))
    assert found == pytest.approx(2 * NORMAL_ENTROPY + math.log(1e-5), abs=0.08)
    assert entropy(np.column_stack([X, Y, X - 2 * Y])) == -math.inf


def test_a_mixture_needs_more_samples_than_coordinates():
    with pytest.raises(ValueError, match=r"more samples .* \(5, 8\)"):
        est.mixture_entropy(normal(5, 8))


def test_mixtures_in_threads_leave_the_warning_filters():
    fit = partial(est.mixture_entropy, components=2)
    expected, filters = fit(X), list(warnings.filters)
    with ThreadPoolExecutor(2) as threads:
        assert set(threads.map(fit, [X] * 8)) == {expected}
    assert warnings.filters == filters


def test_masses_at_the_ends_of_float64():
    assert est.entropy_from_counts(np.exp([0, 0, 0, -745])) == pytest.approx(math.log(3))
    assert est.entropy_from_counts([1e308, 1e308]) == pytest.approx(math.log(2))
    assert est.discrete_divergence([1e308, 1e308], [9, 1]) == pytest.approx(0.5108256238)


@pytest.mark.parametrize("alphabet", [10**6, 10**12])
def test_a_vast_alphabet_does_not_swamp_the_correction(alphabet):
    found = est.discrete_entropy(np.arange(500) % 4, correction="bub", alphabet_size=alphabet)
    assert found == pytest.approx(math.log(4), abs=0.4)


def test_tables_are_matched_by_label():
    chain = pd.DataFrame([[0.9, 0.1], [0.8, 0.2]], index=["a", "b"], columns=["a", "b"])
    assert est.markov_entropy_rate(chain[["b", "a"]], base=2) == pytest.approx(0.4970992048)
    assert est.discrete_divergence(chain, chain.iloc[::-1, ::-1]) == 0
    points = pd.DataFrame({"a": X, "b": Y + 5})
    assert est.mst_divergence(points, pd.DataFrame({"b": Z + 5, "a": Y})) < 0.04
    density = partial(est.parzen_density, points, width=1)
    assert density(at=points[["b", "a"]][:3]) == pytest.approx(density(at=points[:3]))


def test_repeated_labels_are_matched_by_position():
    p, q = pd.Series([5, 5], index=[0, 0]), pd.Series([9, 1], index=[0, 0])
    assert est.discrete_divergence(p, q) == pytest.approx(0.5108256238)


def test_python_times_count_in_their_own_ticks():
    ticks = (1000 * X).astype(int).tolist()
    start, expected = dt.datetime(2020, 1, 1, tzinfo=dt.UTC), est.spacing_entropy(ticks)
    for times in (
        [dt.timedelta(microseconds=each) for each in ticks],
        [start + dt.timedelta(microseconds=each) for each in ticks],
        [start.date() + dt.timedelta(days=each) for each in ticks],
    ):
        assert est.spacing_entropy(times) == pytest.approx(expected)
    with pytest.raises(ValueError, match="NaT"):
        est.spacing_entropy([start, pd.NaT])


@pytest.mark.parametrize("width", [pd.Timedelta("48h"), np.timedelta64(2, "D"), 2 * 86400])
def test_density_of_times(width):
    days = pd.date_range("2020", periods=100, unit="s")
    found = est.parzen_density(days, at=days[50], width=width)
    assert found == pytest.approx([1 / (100 * 86400)])


def test_edges_in_other_forms():
    x, y = [0.1, 0.2, 0.8, 0.9], [0.7, 0.6, 0.1, 0.2]
    assert est.histogram_mutual_information(x, y, bins=[0.0, 1.0]) == 0
    assert est.histogram_entropy(np.column_stack([x, y]), bins=[0.0, 2.0], base=2) == 2
    with pytest.raises(ValueError, match="bins must cover x"):
        est.histogram_entropy(x, bins=pd.Series([0, 0.5]))
