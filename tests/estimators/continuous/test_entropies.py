"""Differential entropies against closed forms and against their formulas written out."""

import math
from functools import partial

import numpy as np
import pytest
from hypothesis import given
from scipy import integrate, special, stats
from scipy.spatial import KDTree

from tests.estimators.data import NORMAL_ENTROPY, normal, normal_renyi_entropy, quick, seeds
from torchitl import estimators as est

LIGHT = [stats.norm(), stats.uniform(), stats.beta(2, 2), stats.expon(), stats.laplace()]
HEAVY = [stats.t(3), stats.cauchy(), stats.lognorm(2), stats.gamma(0.3)]
GRAPHS = ["knn", "mst"]


def law_name(law):
    return law.dist.name


@pytest.mark.parametrize("law", LIGHT + HEAVY, ids=law_name)
@pytest.mark.parametrize("estimator", [est.spacing_entropy, est.knn_entropy, est.maxent_entropy])
def test_closed_forms(estimator, law):
    x = law.rvs(20_000, random_state=np.random.default_rng(0))
    # Against the sample's own log-likelihood, most of the sampling noise cancels.
    assert estimator(x) == pytest.approx(-law.logpdf(x).mean(), abs=0.015)
    assert estimator(x) == pytest.approx(law.entropy(), abs=0.06)


@pytest.mark.parametrize("law", [*LIGHT, stats.t(3)], ids=law_name)
@pytest.mark.parametrize(
    "estimator", [est.mixture_entropy, partial(est.histogram_entropy, bins=80)]
)
def test_closed_forms_without_heavy_tails(estimator, law):
    x = law.rvs(2000, random_state=np.random.default_rng(0))
    assert estimator(x) == pytest.approx(-law.logpdf(x).mean(), abs=0.05)


@pytest.mark.parametrize("graph", GRAPHS)
@pytest.mark.parametrize("law", [*LIGHT, stats.t(3)], ids=law_name)
def test_renyi_closed_forms(graph, law):
    integral = integrate.quad(lambda x: law.pdf(x) ** 0.8, *law.support())[0]
    x = law.rvs(20_000, random_state=np.random.default_rng(0))
    found = est.graph_entropy(x, alpha=0.8, graph=graph)
    assert found == pytest.approx(math.log(integral) / 0.2, abs=0.035)


@pytest.mark.parametrize(
    ("graph", "d", "alpha"), [("knn", 3, 0.9), ("mst", 2, 0.8), ("mst", 3, 0.9)]
)
def test_renyi_entropy_of_normal_vectors(graph, d, alpha):
    found = est.graph_entropy(normal(4000, d), alpha=alpha, graph=graph)
    assert found == pytest.approx(normal_renyi_entropy(alpha, d), abs=0.1)


def test_neighbor_graph_tends_to_shannon():
    x = normal(500, 2)
    assert est.graph_entropy(x, alpha=1 - 1e-12) == pytest.approx(est.knn_entropy(x))


def test_spacing_formula():
    x = np.array([0, 1, 3, 6, 10, 15, 21])
    expected = np.log([6, 15]).mean() - special.digamma(3) + special.digamma(8)
    assert est.spacing_entropy(x, m=3) == pytest.approx(expected)
    with pytest.raises(ValueError, match="m=7 and N=7"):
        est.spacing_entropy(x, m=7)


@pytest.mark.parametrize("m", [None, 1, 7, 19])
def test_spacing_is_unbiased_for_few_uniform_samples(m):
    found = [est.spacing_entropy(x, m=m) for x in np.random.default_rng(0).random((2000, 20))]
    assert np.mean(found) == pytest.approx(0, abs=4 * stats.sem(found))


def test_knn_formula():
    assert est.knn_entropy([0, 1, 3, 6, 10], k=1) == pytest.approx(3.4120912800)
    x = stats.zscore(normal(300, 3))
    volumes = 4 / 3 * np.pi * KDTree(x).query(x, 6)[0][:, -1] ** 3
    expected = special.digamma(300) - special.digamma(5) + np.log(volumes).mean()
    assert est.knn_entropy(x, k=5) == pytest.approx(expected)


VECTOR_ESTIMATORS = [
    est.knn_entropy,
    partial(est.graph_entropy, alpha=0.99),
    partial(est.graph_entropy, alpha=0.99, graph="mst"),
    partial(est.histogram_entropy, bins=20),
    partial(est.mixture_entropy, components=1),
]


@pytest.mark.parametrize("estimator", VECTOR_ESTIMATORS)
def test_vectors_with_odd_units_and_ties(estimator):
    x = normal(4000, 2) @ [[1, 0.6], [0, 0.8]]
    expected = 2 * NORMAL_ENTROPY + math.log(0.8)
    assert estimator(x * [1e9, 1e-9]) == pytest.approx(estimator(x))
    for damaged in (x, x.round(1), np.column_stack([x[:, 0].round(1), x[:, 1]])):
        assert estimator(damaged) == pytest.approx(expected, abs=0.06)
    assert estimator(x * [1, 0]) == -math.inf


def test_an_outlier_does_not_flatten_its_coordinate():
    x = np.vstack([normal(4000, 2), [1e9, 0]])
    assert est.knn_entropy(x) == pytest.approx(2 * NORMAL_ENTROPY, abs=0.06)
    with pytest.raises(ValueError, match="remove the outliers"):
        est.knn_entropy(np.vstack([x, [1e200, 0]]))


def test_values_at_the_limit_of_float64_stay_finite():
    x = special.expit(30 * normal(3000))  # saturates at 1, with neighbours one bit below
    for found in (est.spacing_entropy(x), est.knn_entropy(x), est.knn_entropy(x.reshape(-1, 2))):
        assert math.isfinite(found)


@quick
@given(seeds)
@pytest.mark.parametrize(
    "estimator", [est.spacing_entropy, est.knn_entropy, partial(est.graph_entropy, alpha=0.7)]
)
def test_order_sign_and_shift_do_not_matter(estimator, seed):
    random = np.random.default_rng(seed)
    x = random.exponential(size=random.integers(5, 200))
    assert estimator(5 - random.permutation(x)) == pytest.approx(estimator(x), abs=1e-6)


def test_more_moments_lower_the_maximum_entropy():
    x = np.random.default_rng(0).laplace(size=5000)
    found = [est.maxent_entropy(x, moments=count) for count in (0, 2, 4, 12)]
    assert found[0] == pytest.approx(math.log(np.ptp(x)), abs=1e-3)
    assert found[1] == pytest.approx(NORMAL_ENTROPY + math.log(x.std()), abs=1e-3)
    assert found == sorted(found, reverse=True)


@pytest.mark.parametrize("alpha", [0.8, 2, 3, math.inf])
def test_mixture_renyi_entropy_of_two_clusters(alpha):
    x = normal(3000, 2) + 20 * (np.arange(3000) % 2)[:, None]
    each = math.log(2 * math.pi) if math.isinf(alpha) else normal_renyi_entropy(alpha, 2)
    assert est.mixture_entropy(x, alpha=alpha) == pytest.approx(each + math.log(2), abs=0.05)


def test_mixture_closed_form_matches_its_draws():
    x = np.random.default_rng(0).gamma(3, size=(1000, 2))
    exact, drawn = (est.mixture_entropy(x, components=3, alpha=a) for a in (2, 2.00001))
    assert exact == pytest.approx(drawn, abs=0.01)


def test_mixture_of_many_samples_is_fitted_to_them_all():
    x = normal(30_000)
    assert est.mixture_entropy(x) == pytest.approx(NORMAL_ENTROPY + math.log(x.std()), abs=1e-5)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: est.spacing_entropy(x), r"x must have shape \(N,\) .* got \(50, 2\)"),
        (lambda x: est.maxent_entropy(x[:, 0], moments=13), "moments .* got 13"),
        (lambda x: est.graph_entropy(x, alpha=1), "alpha .* got 1"),
        (lambda x: est.graph_entropy(x, alpha=0.5, graph="tsp"), "graph .* got 'tsp'"),
        (
            lambda x: est.mixture_entropy(np.vstack([x, [[1e15] * 2, [1.1e15] * 2, [1e30] * 2]])),
            "use knn_entropy",
        ),
        (lambda x: est.mixture_entropy(x, components=50), "components=50 and N=50"),
    ],
)
def test_errors(call, message):
    with pytest.raises(ValueError, match=message):
        call(normal(50, 2))
