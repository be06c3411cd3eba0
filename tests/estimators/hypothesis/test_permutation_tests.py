"""The kernel tests against exact enumeration and dense matrices, and their level and power."""

import math
import tracemalloc
from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats
from scipy.spatial.distance import cdist
from sklearn.datasets import load_digits, load_wine

from torchitl import functional
from torchitl.estimators import independence_test, two_sample_test
from torchitl.estimators.hypothesis import _kernel, _permutations, independence, two_sample
from torchitl.estimators.hypothesis.result import permutation_pvalue

both_tests = pytest.mark.parametrize("test", [two_sample_test, independence_test])


@pytest.fixture(params=["factor", "blocks"])
def _path(request, monkeypatch):
    """Each way to sum, in pieces so small that there are several."""
    monkeypatch.setattr(two_sample, "_TILE", 37)
    monkeypatch.setattr(independence, "_ENTRIES_PER_BLOCK", 0)
    monkeypatch.setattr(independence, "_MIN_ROWS_PER_BLOCK", 47)
    monkeypatch.setattr(independence, "_ENTRIES_PER_CALL", 100_000)
    monkeypatch.setattr(_permutations, "_MAX_BATCH", 77)
    if request.param == "blocks":
        monkeypatch.setattr(_kernel, "_MAX_RANK", 0)


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape)


def gram(x, y, sigma):
    """Less 1, which neither statistic sees, so that it is accurate under a wide kernel."""
    return np.expm1(-(cdist(x.reshape(len(x), -1), y.reshape(len(y), -1)) ** 2) / (4 * sigma**2))


def mmd(x, y, sigma):
    return gram(x, x, sigma).mean() + gram(y, y, sigma).mean() - 2 * gram(x, y, sigma).mean()


def hsic(x, y, sigma, sigma_y):
    centring = np.eye(len(x)) - 1 / len(x)
    return np.trace(gram(x, x, sigma) @ centring @ gram(y, y, sigma_y) @ centring) / len(x) ** 2


SAMPLES = {
    "line": normal(2, 150, 1),
    "wide": normal(2, 150, 20) / 3,
    "tied": normal(2, 150, 2).round(),
    "offset": normal(2, 150, 1) + 1e9,
    "outliers": normal(2, 150, 1) + 1e9 * (np.arange(150)[:, None] < 5),
    "far narrower than the kernel": normal(2, 150, 2) * 1e-7,
}


@pytest.mark.usefixtures("_path")
@pytest.mark.parametrize("name", SAMPLES)
def test_statistics_match_their_definitions(name):
    x, y = SAMPLES[name]
    found = two_sample_test(x, y[:97], 0.5, scales=(1, 3), permutations=1).statistic
    assert found == pytest.approx((mmd(x, y[:97], 0.5) + mmd(x, y[:97], 1.5)) / 2, 1e-8, 0)
    found = independence_test(x, y, 0.5, sigma_y=2, permutations=1).statistic
    assert found == pytest.approx(hsic(x, y, 0.5, 2), 1e-8, 0)


@pytest.mark.parametrize("name", ["line", "wide", "tied"])
def test_statistics_are_the_functional_ones(name):
    x, y = torch.tensor(SAMPLES[name])
    found = two_sample_test(x, y, "robust_rms", permutations=1).statistic
    assert found == pytest.approx(functional.mmd(x, y, "robust_rms").item(), 1e-8)
    found = independence_test(x, y, "robust_rms", permutations=1).statistic
    assert found == pytest.approx(functional.hsic(x, y, "robust_rms").item(), 1e-8)


@pytest.mark.usefixtures("_path")
def test_classes_may_be_text():
    x, codes = normal(60), np.arange(60) % 3
    found = independence_test(x, np.array(["a", "b", "c"])[codes], 1, discrete_y=True)
    assert found.statistic == pytest.approx(hsic(x, codes, 1, 1e-3), 1e-9)


@pytest.mark.usefixtures("_path")
@pytest.mark.parametrize("x", [[0.3, 0.1, 0.9, 1.7, 0.5, 2.0], [0.1, 0.1, 0.3, 0.3, 0.1, 0.3]])
def test_pvalues_approach_those_of_scipy_over_all_permutations(x):
    x, y = np.array(x), np.array([0.3, 0.1, 1.1, 1.1, 0.3, 0.3])
    exact = partial(stats.permutation_test, alternative="greater", n_resamples=math.inf)
    expected = exact((x, y[:4]), lambda x, y: 1 + mmd(x, y, 0.5)).pvalue
    found = two_sample_test(x, y[:4], 0.5, permutations=4000).pvalue
    assert found == pytest.approx(expected, abs=0.025)
    expected = exact((y,), lambda y: 1 + hsic(x, y, 0.5, 0.5), permutation_type="pairings").pvalue
    found = independence_test(x, y, 0.5, permutations=4000).pvalue
    assert found == pytest.approx(expected, abs=0.025)


@both_tests
@pytest.mark.parametrize("name", ["line", "tied"])
def test_every_path_gives_the_same_pvalue(test, name, monkeypatch):
    x, y = SAMPLES[name]
    assert _kernel.Kernel(x).thin_factor() is not None
    expected = test(x, y, 1.0)
    monkeypatch.setattr(_kernel, "_MAX_RANK", 0)
    monkeypatch.setattr(two_sample, "_TILE", 37)
    monkeypatch.setattr(independence, "_ENTRIES_PER_BLOCK", 0)
    monkeypatch.setattr(independence, "_MIN_ROWS_PER_BLOCK", 47)
    monkeypatch.setattr(_permutations, "_MAX_BATCH", 77)
    assert test(x, y, 1.0) == pytest.approx(expected, 1e-9)


@both_tests
@pytest.mark.parametrize(
    ("form", "least"),
    [(np.asarray, 0.06), (np.sign, 0.02), (lambda x: x > 1.3, 0)],
    ids=["continuous", "binary", "rare"],
)
def test_the_level_holds(test, form, least):
    pvalues = [
        test(*form(normal(2, 20, 1, seed=seed)), permutations=39, seed=seed).pvalue
        for seed in range(400)
    ]
    assert least < np.mean(np.array(pvalues) <= 0.1) < 0.14


@both_tests
def test_constant_data_is_no_evidence(test):
    assert test(np.full(30, 0.1), np.full(30, 0.1)) == (0, 1)


def test_real_differences_are_found():
    digits, labels = load_digits(return_X_y=True)
    assert two_sample_test(digits[labels == 3][:20], digits[labels == 8][:20]).pvalue == 1 / 1001
    assert independence_test(digits[:60, :32], digits[:60, 32:]).pvalue == 1 / 1001


def test_the_default_width_serves_data_that_is_mostly_zero():
    random = np.random.default_rng(0)
    x, y = random.gamma(4, size=(2, 2000)) * (random.random((2, 2000)) < 0.05)
    result = two_sample_test(x, 2 * y, permutations=199)
    assert result.pvalue < 0.01
    reordered = two_sample_test(2 * y, random.permutation(x), permutations=1)
    assert reordered.statistic == pytest.approx(result.statistic, 1e-9)


def test_small_columns_count_by_default():
    wine = np.random.default_rng(0).permutation(load_wine().data)
    changed = wine[89:].copy()
    changed[:, 7] += 0.3  # beside a column in the thousands
    assert two_sample_test(wine[:89], changed, "robust_rms").pvalue > 0.1
    assert two_sample_test(wine[:89], changed).pvalue < 0.01
    assert two_sample_test(wine[:89], changed, 2 * wine.std(axis=0)).pvalue < 0.01


@both_tests
def test_units_do_not_matter_by_default(test):
    x, y = normal(2, 40, 3)
    units = np.array([1e-30, 1, 1e30])
    assert test((x + 5) * units, (y + 5) * units) == pytest.approx(test(x, y))


def test_an_outlier_does_not_hide_its_column():
    x, y = normal(2, 200, 3)
    y[:, 0] += x[:, 0] + 1
    x[0, 0] = -9999
    assert two_sample_test(x, y, permutations=199).pvalue < 0.01
    assert independence_test(x, y, permutations=199).pvalue < 0.01


@both_tests
def test_tables_seeds_and_inputs(test):
    x, y = normal(2, 40, 2)
    result = test(x, y)
    assert test(pd.DataFrame(x), y.tolist()) == result
    assert test(x, y, seed=1).pvalue != result.pvalue
    assert (np.array([x, y]) == normal(2, 40, 2)).all()


@pytest.mark.parametrize(("test", "d"), [(two_sample_test, 8), (independence_test, 1)])
def test_no_kernel_matrix_is_held(test, d):
    x, y = normal(2, 3000, d)
    test(x[:50], y[:50])
    tracemalloc.start()
    test(x, y, permutations=9)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 3000**2 * 8 / 4


@both_tests
@pytest.mark.usefixtures("_path")
def test_only_long_runs_show_progress_and_it_ends_at_the_total(test, monkeypatch, capsys):
    x, y = SAMPLES["line"]
    test(x, y, permutations=9)
    monkeypatch.setattr(_permutations, "_QUIET_SECONDS", 0)
    test(x, y, permutations=9, progress=False)
    assert not capsys.readouterr().err
    steps = []
    monkeypatch.setattr(_permutations.tqdm, "update", lambda _, step: steps.append(step))
    test(x, y, permutations=99)
    assert "permutations" in capsys.readouterr().err
    assert sum(steps) == pytest.approx(100)


@pytest.mark.parametrize(
    ("test", "change", "message"),
    [
        (two_sample_test, {"y": normal(9, 2)}, "same number of dimensions"),
        (two_sample_test, {"y": [1, math.nan]}, "y must be finite"),
        (two_sample_test, {"scales": ()}, "scales"),
        (two_sample_test, {"sigma": -1}, "sigma"),
        (two_sample_test, {"sigma": [1, 2]}, "sigma"),
        (two_sample_test, {"permutations": 0}, "permutations"),
        (independence_test, {"y": normal(8)}, "same number of samples"),
        (independence_test, {"sigma_y": "widest"}, "sigma_y"),
        (independence_test, {"sigma_y": 1, "discrete_y": True}, "no width"),
        (independence_test, {"y": list("abcabcabc")}, "discrete_y=True"),
        (independence_test, {"seed": -1}, "seed"),
        (independence_test, {"x": pd.Series([1, 2]), "y": pd.Series([1, 2])[::-1]}, "same index"),
    ],
)
def test_bad_input_is_named(test, change, message):
    with pytest.raises(ValueError, match=message):
        test(**{"x": normal(9), "y": normal(9)} | change)


def test_a_nan_statistic_has_no_pvalue():
    with pytest.raises(ValueError, match="NaN"):
        permutation_pvalue(math.nan, [0.0, 1.0])
