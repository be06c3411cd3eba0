import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from sklearn.metrics import mutual_info_score

from tests.estimators.data import normal, normal_pair, quick, seeds
from torchitl import estimators as est

EDGES = np.array([-9, -1, 0, 0.3, 9])


@quick
@given(seeds, st.sampled_from([2, 10, 13, (3, 7), EDGES, (EDGES, 5)]))
def test_information_equals_numpy(seed, bins):
    x, y = normal_pair(200, seed=seed)
    expected = mutual_info_score(None, None, contingency=np.histogram2d(x, y, bins)[0])
    assert est.histogram_mutual_information(x, y, bins=bins) == pytest.approx(expected)


@pytest.mark.parametrize("unit", [1, 0.1, 0.3, 1e-7])
def test_values_on_an_edge_go_up_in_any_units(unit):
    x = np.arange(410) % 41
    bins = np.minimum(x // 2, 19)
    found = est.histogram_mutual_information(x * unit, x % 3, bins=20)
    assert found == pytest.approx(mutual_info_score(bins, x % 3))


@pytest.mark.parametrize("bins", [1, 17, EDGES, [-9, 9]])
def test_entropy_equals_scipy(bins):
    x = normal(500)
    expected = stats.rv_histogram(np.histogram(x, bins), density=False).entropy()
    assert est.histogram_entropy(x, bins=bins) == pytest.approx(expected)


def test_bias_for_independent_pairs():
    draws = np.random.default_rng(0).random((200, 2, 300))
    plain, miller, bub = (
        [est.histogram_mutual_information(x, y, correction=each) for x, y in draws]
        for each in (None, "miller", "bub")
    )
    assert np.mean(plain) == pytest.approx(0.15, abs=0.01)
    assert np.std(plain) == pytest.approx(0.02, abs=0.005)
    assert abs(np.mean(miller)) < 0.04
    assert abs(np.mean(bub)) < 0.04


def test_more_cells_than_the_samples_can_fill_are_refused():
    with pytest.raises(ValueError, match=r"too many for 2000 samples.*fewer bins"):
        est.histogram_mutual_information(*normal_pair((2000, 4)), bins=10)


def test_many_cells_against_two_are_refused():
    with pytest.raises(ValueError, match="too many for 2000 samples"):
        est.histogram_mutual_information(normal(2000, 8), normal(2000, seed=1) > 0, bins=10)


@pytest.mark.parametrize(("size", "d", "e"), [(30, 1, 1), (100, 1, 1), (2000, 4, 4), (2000, 8, 1)])
def test_the_default_grid_is_one_that_the_samples_can_fill(size, d, e):
    x, y = normal(size, d), normal(size, e, seed=1)
    assert est.histogram_mutual_information(x, y) < 0.17
    rare = x[:, 0] > 1
    assert est.histogram_mutual_information(rare, np.column_stack([y[:, 1:], ~rare])) > 0.3


def test_the_default_bins_bear_outliers_tails_and_masses():
    x, y = normal_pair(2000)
    information, rare = est.histogram_mutual_information, y > 2
    expected = mutual_info_score(*((stats.rankdata(each) - 1) // 200 for each in (x, y)))
    assert information(np.exp(3 * x), np.where(y == y.max(), 9999, y)) == pytest.approx(expected)
    assert information(rare, ~rare) == pytest.approx(est.discrete_entropy(rare))


def test_an_entropy_refuses_outliers_that_crowd_the_rest_into_one_bin():
    with pytest.raises(ValueError, match=r"bins 200 wide, while 90% of x lies within 3.* edges"):
        est.histogram_entropy(np.append(normal(2000), 9999), bins=50)


@pytest.mark.parametrize("bins", [3, 10, 50])
def test_an_entropy_takes_a_long_tail_as_it_is(bins):
    x = np.exp(normal(200_000))
    expected = stats.rv_histogram(np.histogram(x, bins), density=False).entropy()
    assert est.histogram_entropy(x, bins=bins) == pytest.approx(expected)


def test_edges_of_timestamps_are_exact():
    epoch = 1_700_000_000_000_000_000
    found = est.histogram_entropy(epoch + np.arange(8), bins=epoch + np.array([0, 4, 8]), base=2)
    assert found == pytest.approx(3)


def test_only_occupied_cells_are_stored():
    x = np.random.default_rng(0).random((100, 30))
    expected = np.log(100) + np.log(np.ptp(x, axis=0) / 1000).sum()
    assert est.histogram_entropy(x, bins=1000) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("bins", "message"),
    [
        (0, "bins .* got 0"),
        (2.5, "bins .* got 2.5"),
        ("auto", "bins .* got 'auto'"),
        (10**12, "at most"),
        ([3, 2, 1], "rising"),
        ([0, 1, 2], "bins must cover x"),
        ([EDGES] * 3, "got 3 for 1"),
    ],
)
def test_bad_bins(bins, message):
    with pytest.raises(ValueError, match=message):
        est.histogram_entropy(normal(50), bins=bins)
