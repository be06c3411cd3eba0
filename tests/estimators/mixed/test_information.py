"""Information of numbers and labels against closed forms, formulas written out, and peers."""

import math

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import sparse, special, stats
from scipy.spatial.distance import cdist
from sklearn.datasets import load_breast_cancer, load_digits
from sklearn.feature_selection import SelectKBest, mutual_info_classif, mutual_info_regression

from tests.estimators.data import normal, normal_information, normal_pair
from torchitl import estimators as est

X, A, B = normal(3, 3000, seed=1)
CLASSES = np.arange(3000) % 4
WORDS = np.array(["north", "east", "south", "west"])[CLASSES]
NAMES = [f"row {each}" for each in range(3000)]
HALF_BIT = math.log(2) / 2


def shared_scale(d, freedom):
    x, y = normal(2, 5000, d) / np.sqrt(np.random.default_rng(1).chisquare(freedom, (5000, 1)))
    half, whole = (stats.multivariate_t(shape=np.eye(each), df=freedom) for each in (d, 2 * d))
    return x, y, 2 * half.entropy() - whole.entropy()


def two_pairs(d):
    x, y = normal_pair((3000, d), 0.8)
    y[:, 2:] = y[::-1, 2:]
    return np.exp(x), y, 2 * normal_information(0.8)


def clusters(d, count):
    centers = 10 * normal(2, count, d, seed=2)[:, np.arange(3000) % count]
    return *(centers + normal(2, 3000, d)), math.log(count)


@pytest.mark.parametrize(
    "task",
    [
        lambda: (X, X + A, HALF_BIT),
        lambda: (X, (X + A).round(1), HALF_BIT),
        lambda: (*normal_pair((3000, 20), 0.3), 20 * normal_information(0.3)),
        lambda: two_pairs(25),
        lambda: shared_scale(3, 2),
        lambda: clusters(20, 2),
        lambda: clusters(10, 8),
        lambda: (normal(3000, 40) + 8 * np.eye(40)[CLASSES], WORDS, math.log(4)),
        lambda: (flags := normal(3000, 30) > 0, flags[:, :3].sum(axis=1) > 1, math.log(2)),
        lambda: (scores := normal(3000, 10).round(), scores[:, :2].sum(axis=1) > 0.5, 0.654),
        lambda: (np.column_stack([X, X, 0 * X, B]), X + A, HALF_BIT),
        lambda: (pd.DataFrame({"word": WORDS, "x": X}), 20 * CLASSES + X + A, 5 * HALF_BIT),
    ],
)
def test_mutual_information_of_known_distributions(task):
    x, y, expected = task()
    assert est.mutual_information(x, y) == pytest.approx(expected, rel=0.12)


@pytest.mark.parametrize(("size", "d"), [(50, 200), (300, 25), (3000, 1), (3000, 30)])
def test_independent_data_has_about_none(size, d):
    x, y = normal(2, size, d)
    assert est.mutual_information(x, y**3) < 2 / math.sqrt(size)
    assert est.mutual_information(x, WORDS[:size]) < 2 / math.sqrt(size)


def test_constants_and_too_few_samples():
    assert est.mutual_information(np.ones((200, 9)), normal(200, 3)) == 0
    assert est.mutual_information(normal(200, 3), ["same"] * 200) == 0
    with pytest.raises(ValueError, match="more than 5 samples of numbers, got 3"):
        est.mutual_information(X[:3], A[:3])


@pytest.mark.parametrize("size", [32, 300])
def test_a_table_tells_as_much_as_its_best_column(size):
    table = pd.DataFrame(normal(size, 10)).assign(name=NAMES[:size])
    y = np.sin(2 * table[3]) + 0.01 * A[:size]
    assert est.mutual_information(table, y) >= 0.9 * est.mutual_information(table[3], y) > 0.5


def test_periods_and_times_of_day_are_numbers():
    stamps = pd.Series(pd.date_range("2020", periods=1000, freq="min"))
    for x in stamps.dt.to_period("min"), stamps.dt.time:
        assert est.mutual_information(x, stamps.dt.hour > 8) == pytest.approx(0.69, abs=0.01)


def test_a_condition_of_rare_labels_is_refused():
    with pytest.raises(ValueError, match="1500 different labels in 3000 rows"):
        est.conditional_mutual_information(X, X + A, NAMES[:1500] * 2)


def test_labels_are_counted_less_chance():
    assert est.mutual_information("ab" * 10, [True, False] * 10, base=2) == pytest.approx(1)
    assert est.mutual_information(WORDS, CLASSES) == pytest.approx(math.log(4))
    first, second = np.random.default_rng(0).integers(100, size=(2, 3000)).astype(str)
    assert est.discrete_mutual_information(first, second) > 1
    assert est.mutual_information(first, second) < 0.03
    assert est.mutual_information(NAMES, WORDS) == est.mutual_information(NAMES, X) == 0


@pytest.mark.parametrize(("size", "repeats"), [(3000, 1), (3000, 5), (3000, 100), (60_000, 2)])
def test_names_that_hardly_repeat_tell_nothing(size, repeats):
    names = pd.Series(np.arange(size) % (size - repeats), dtype="category")
    for seed in range(4):
        assert est.mutual_information(names, normal(size, seed=seed) > 0) < 0.02


def test_conditional_information_follows_the_formula():
    z = stats.zscore(normal(300, 2))
    x, y = (
        stats.zscore(each - z @ np.linalg.lstsq(z, each)[0])[:, None]
        for each in normal_pair(300, seed=1)
    )
    of_x, of_y, of_z = (cdist(each, each, "chebyshev") for each in (x, y, z))
    radii = np.sort(np.max([of_x, of_y, of_z], axis=0))[:, [4]]
    in_z, in_xz, in_yz = (
        special.digamma((np.maximum(each, of_z) < radii).sum(axis=1)).mean()
        for each in (of_z, of_x, of_y)
    )
    found = est.conditional_mutual_information(x + 5 * z[:, :1], y, z, k=4)
    assert found == pytest.approx(special.digamma(4) + in_z - in_xz - in_yz)


def test_a_condition_of_three_columns():
    z, (a, b) = normal(10_000, 3), normal(2, 10_000, seed=1)
    s = z.sum(axis=1)
    assert est.conditional_mutual_information(s + a, s + a + b, z) == pytest.approx(
        HALF_BIT, abs=0.025
    )
    assert est.conditional_mutual_information(s + a, s + b, z) < 0.015


@pytest.mark.parametrize(
    ("x", "y", "z", "expected"),
    [
        (X + CLASSES, X + A - CLASSES, WORDS, HALF_BIT),
        (X + CLASSES, A + CLASSES, CLASSES, 0),
        (A > 0, (A > 0) ^ (B > 0), B > 0, math.log(2)),
        (A > 0, (A > 0) ^ (B > 0), B, math.log(2)),
        (X + A > 0, X + B > 0, X, 0),
        (WORDS, 20 * CLASSES + X, X + A, math.log(4)),
        (NAMES, WORDS, X, 0),
        (X, X + A, np.ones(3000), HALF_BIT),
        (X, X, X, 0),
    ],
)
def test_conditional_information_of_mixed_types(x, y, z, expected):
    assert est.conditional_mutual_information(x, y, z) == pytest.approx(expected, abs=0.04)


def test_features_equal_scikit_learn():
    table = np.column_stack([X, X + A, B])[:1000]
    for y, peer in ((X + B, mutual_info_regression), ((X > A) * 1, mutual_info_classif)):
        expected = peer(table, y[:1000], random_state=0)
        np.testing.assert_allclose(est.feature_information(table, y[:1000]), expected, atol=1e-9)


@pytest.mark.parametrize("load", [load_breast_cancer, load_digits])
def test_features_of_real_tables_agree_with_scikit_learn(load):
    table, y = load(return_X_y=True)
    found, expected = (
        est.feature_information(table, y),
        mutual_info_classif(table, y, random_state=0),
    )
    assert np.abs(found - expected).mean() < 0.02
    assert np.corrcoef(found, expected)[0, 1] > 0.99


def test_features_of_every_type(monkeypatch):
    table = pd.DataFrame(
        {
            "number": 20 * CLASSES + X,
            "text": WORDS,
            "category": pd.Categorical(CLASSES),
            "flag": CLASSES > 1,
            "date": pd.Timestamp("2020") + pd.to_timedelta(CLASSES, "D"),
            "name": NAMES,
            "noise": A,
            "constant": 1.5,
        }
    )
    found = est.feature_information(table, WORDS, base=2)
    assert list(found.index) == list(table.columns)
    np.testing.assert_allclose(found, [2, 2, 2, 1, 2, 0, 0, 0], atol=0.02)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    np.testing.assert_allclose(est.feature_information(table.to_numpy(), WORDS, base=2), found)


@pytest.mark.parametrize("form", [np.array, sparse.csr_matrix, pd.DataFrame])
def test_features_serve_select_k_best(form):
    table = form(np.column_stack([A, X, B]).clip(0))
    chosen = SelectKBest(est.feature_information, k=1).fit(table, X**2).get_support()
    assert chosen.tolist() == [False, True, False]


@pytest.mark.parametrize(
    ("column", "message"),
    [
        ([1.0, 2, 3, 4, np.nan], r"X\['age'\] has missing values in 1 of 5 rows.*missing="),
        (["a", "b", "a", "b", None], r"X\['age'\] has missing values"),
        (pd.Categorical(["a", "b", "a", "b", None]), r"X\['age'\] has missing values"),
        ([1.0, 2, 3, 4, "n/a"], r"X\['age'\] mixes numbers with other values"),
    ],
)
def test_a_bad_column_is_named(column, message):
    with pytest.raises(ValueError, match=message):
        est.feature_information(pd.DataFrame({"size": X[:5], "age": column}), A[:5])


def test_rows_must_pair_up():
    with pytest.raises(ValueError, match="X and y must have the same index"):
        est.feature_information(pd.DataFrame({"x": X}), pd.Series(A).sort_values())
    with pytest.raises(ValueError, match="x and y and z must have the same number of samples"):
        est.conditional_mutual_information(X, A, B[1:])
