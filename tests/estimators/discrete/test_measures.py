import math
from collections import Counter

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from sklearn.metrics import mutual_info_score

from tests.estimators.data import quick
from torchitl import estimators as est

pairs = st.lists(st.tuples(st.integers(-3, 3), st.integers(0, 4)), min_size=1).map(np.array)
orders = st.sampled_from([0, 0.3, 1, 2, 50, math.inf])


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, 1.2130075660),
        ({"correction": "miller"}, 1.4005075660),
        ({"correction": "harris"}, 1.4278513160),
        ({"alpha": 0}, 1.3862943611),
        ({"alpha": 1 + 1e-13}, 1.2130075660),
        ({"alpha": 2}, 1.0678406300),
        ({"alpha": 1e308}, 0.6931471806),
        ({"alpha": math.inf}, 0.6931471806),
    ],
)
def test_entropy_of_known_counts(options, expected):
    assert est.discrete_entropy("aaaabbcd", **options) == pytest.approx(expected, abs=1e-9)
    for counts in (
        [4, 2, 0, 1, 1],
        [[4, 2], [1, 1]],
        Counter("aaaabbcd"),
        torch.tensor([4, 2, 1, 1]),
    ):
        assert est.entropy_from_counts(counts, **options) == pytest.approx(expected, abs=1e-9)


@pytest.mark.parametrize(
    "alphabet",
    [
        [-(2**63), 2**63 - 1, 0, -1],
        [-1, 2**63, 2**63 + 1, 2**200],
        [1, "1", b"1", (1,)],
        np.array(["", "é", "a long symbol 😀", "a long symbol 😁"]),
        np.array([b"x", b"xy", b"123456789", b"123456780"]),
        np.array([0.1, 0.1 + 1e-16, 1e300, -1e300]),
        np.array([1j, 1, 0, 1 + 1j]),
        np.array([[0, 0], [0, 1], [1, 0], [2**60, -(2**60)]]),
        np.array([[False, False], [False, True], [True, False], [True, True]]),
    ],
)
def test_symbols_of_any_kind(alphabet):
    picks = [0, 1, 0, 2, 0, 1, 3, 0]
    if isinstance(alphabet, list):
        x = pd.Series([alphabet[i] for i in picks], dtype=object)
    else:
        x = alphabet[picks]
    assert est.discrete_entropy(x, base=2) == pytest.approx(1.75)


def test_containers_keep_symbols_apart():
    ids = [2**60, 2**60 + 1]
    frame = pd.DataFrame({"id": ids, "size": [0.5, 0.5]})
    for x in ([1, "1"], [-1, 2**63], [2**63 + 1, 2**63], frame, b"ab", "😀😁", pd.Categorical(ids)):
        assert est.discrete_entropy(x, base=2) == 1
    assert est.discrete_entropy([0.0, -0.0]) == 0


@pytest.mark.parametrize("alphabet", [3, 700, 200_000])
def test_large_sparse_alphabets(alphabet):
    random = np.random.default_rng(0)
    x, y = random.choice(random.integers(2**62, size=alphabet), (2, 40_000))
    expected = stats.entropy(list(Counter(x).values()))
    for symbols in (x, x / 7, 3 * x.astype(np.uint64)):
        assert est.discrete_entropy(symbols) == pytest.approx(expected)
    with pytest.raises(ValueError, match="NaN at index 40000"):
        est.discrete_entropy(np.append(x, np.nan))
    assert est.discrete_mutual_information(x, y) == pytest.approx(mutual_info_score(x, y))


@quick
@given(pairs)
def test_identities(pair):
    x, y = pair.T
    information = est.discrete_mutual_information(x, y)
    assert information == pytest.approx(mutual_info_score(x, y), abs=1e-12)
    chain = est.discrete_entropy(x) + est.conditional_entropy(y, x)
    assert chain == pytest.approx(est.discrete_entropy(pair), abs=1e-12)
    assert 0 <= information <= min(map(est.discrete_entropy, (x, y))) + 1e-12


@quick
@given(pairs, orders)
def test_renyi_information_is_a_symmetric_divergence(pair, alpha):
    x, y = pair.T
    joint = stats.contingency.crosstab(x, y).count
    expected = est.discrete_divergence(joint, np.outer(joint.sum(1), joint.sum(0)), alpha=alpha)
    for found in (est.discrete_mutual_information(*each, alpha=alpha) for each in ((x, y), (y, x))):
        assert found == pytest.approx(expected, abs=1e-12)


@quick
@given(st.lists(st.integers(1, 1000), min_size=1))
def test_entropy_falls_with_alpha(counts):
    values = [est.entropy_from_counts(counts, alpha=a) for a in (0, 0.5, 0.999, 1, 3, math.inf)]
    assert values[0] == pytest.approx(math.log(len(counts)), abs=1e-12)
    assert (np.diff(values) < 1e-12).all()


@pytest.mark.parametrize(
    ("p", "q", "alpha", "expected"),
    [
        ([0.5, 0.5], [0.9, 0.1], 1, 0.5108256238),
        ([0.5, 0.5], [0.9, 0.1], 2, 1.0216512475),
        ([5, 5, 0], [9, 1, 0], math.inf, math.log(5)),
        ([1, 0], [1, 3], 0, math.log(4)),
        ([1, 1], [1, 0], 1, math.inf),
        ([1, 1], [1, 0], 2, math.inf),
        ([1, 1], [1, 0], 0.5, math.log(2)),
        ([0, 1], [1, 0], 0.5, math.inf),
        (Counter("ab"), Counter("b" + 9 * "a"), 1, 0.5108256238),
        (pd.Series({"a": 1, "b": 3}), pd.Series({"b": 3, "a": 1}), 1, 0),
    ],
)
def test_divergence(p, q, alpha, expected):
    assert est.discrete_divergence(p, q, alpha=alpha) == pytest.approx(expected, abs=1e-9)


def test_best_upper_bound():
    found = est.entropy_from_counts([1, 2, 3, 4, 5, 4, 3, 2, 1], correction="bub")
    assert found == pytest.approx(2.24, abs=0.02)
    assert est.entropy_from_counts([1, 0], correction="bub") > 0
    huge = [10**12, 3 * 10**12]
    assert est.entropy_from_counts(huge, correction="bub") == pytest.approx(stats.entropy(huge))


@pytest.mark.parametrize("p", [np.full(200, 1 / 200), stats.zipfian(1, 200).pmf(np.arange(1, 201))])
def test_corrections_lower_the_bias_when_samples_are_few(p):
    draws = np.random.default_rng(0).choice(200, (100, 200), p=p)
    plain, miller, bub = (
        np.mean([est.discrete_entropy(x, correction=each, alphabet_size=200) for x in draws])
        - stats.entropy(p)
        for each in (None, "miller", "bub")
    )
    assert abs(bub) < abs(miller) < abs(plain)


@quick
@given(st.lists(st.integers(1, 4), min_size=1, max_size=30).map(np.array))
def test_chao_wang_jost_follows_the_series(counts):
    n, once, twice = counts.sum(), (counts == 1).sum(), (counts == 2).sum()
    expected = sum(count / n / k for count in counts for k in range(count, n))
    if once:
        decay = (
            2 * twice / ((n - 1) * once + 2 * twice) if twice else 2 / ((n - 1) * (once - 1) + 2)
        )
        steps = np.arange(1, 100_000)
        expected += once / n * ((1 - decay) ** steps / (n - 1 + steps)).sum()
    assert est.entropy_from_counts(counts, correction="cwj") == pytest.approx(expected, abs=1e-9)


def test_chao_wang_jost_needs_no_alphabet():
    x = np.random.default_rng(0).integers(10_000, size=2000)
    assert est.discrete_entropy(x, correction="cwj") == pytest.approx(math.log(10_000), abs=0.15)
    assert est.discrete_entropy(x, correction="miller") < math.log(10_000) - 1


def test_miller_centres_the_information_of_independent_symbols():
    draws = np.random.default_rng(0).integers(4, size=(300, 2, 200))
    found = [est.discrete_mutual_information(x, y, correction="miller") for x, y in draws]
    assert np.mean(found) == pytest.approx(0, abs=0.003)  # 0.023 without it


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: est.entropy_from_counts([1, -2]), "counts must not be negative, got -2"),
        (lambda: est.entropy_from_counts([0, 0]), "counts must not be all 0"),
        (lambda: est.entropy_from_counts([1, np.nan]), "counts must be finite, got NaN"),
        (lambda: est.entropy_from_counts([0.5, 0.5], correction="miller"), "whole counts, got 0.5"),
        (lambda: est.discrete_entropy("ab", correction="nsb"), "correction .* got 'nsb'"),
        (lambda: est.discrete_entropy("ab", alpha=2, correction="miller"), "needs alpha=1"),
        (lambda: est.discrete_entropy("ab", alpha=-1), "alpha .* got -1"),
        (lambda: est.discrete_entropy("abc", alphabet_size=2), "alphabet_size .* 3, got 2"),
        (lambda: est.discrete_entropy(""), "x is empty"),
        (lambda: est.discrete_entropy(["a", math.nan]), "x .* got NaN"),
        (lambda: est.discrete_divergence([1, 1], [1, 1, 1]), r"got \(2,\) and \(3,\)"),
    ],
)
def test_errors(call, message):
    with pytest.raises(ValueError, match=message):
        call()
