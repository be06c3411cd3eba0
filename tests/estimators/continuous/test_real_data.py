"""Data that is clustered, collinear, labelled or timed."""

import datetime as dt
import math
import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pandas as pd
import pytest

from tests.estimators.data import (
    NORMAL_ENTROPY,
    informations,
    normal,
    normal_information,
    normal_pair,
    vector_entropies,
)
from torchitl import estimators as est

X, Y, Z = normal(3, 3000, seed=1)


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


def test_tables_that_share_only_some_labels_are_refused():
    points = pd.DataFrame({"a": X, "b": Y, "c": Z})
    with pytest.raises(ValueError, match=r"y must have the columns \['a', 'b'\], got \['b', 'c'\]"):
        est.mst_divergence(points[["a", "b"]], points[["b", "c"]])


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
