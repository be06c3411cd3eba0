"""The p-values of informations: their level under the null, and their power."""

import numpy as np
import pandas as pd
import pytest
from scipy import special
from scipy.signal import lfilter
from sklearn.feature_selection import SelectFdr

from tests.estimators.data import normal
from torchitl import estimators as est
from torchitl.estimators._input.symbols import Symbols
from torchitl.estimators.continuous._ksg import Variable
from torchitl.estimators.hypothesis._conditional import local_cells, with_propensities


def confounded(trend, form=np.asarray):
    def draw(seed):
        values = normal(5, 200, seed=seed)
        s = trend(values[2:].sum(axis=0))
        return form(s + values[0]), form(s + values[1]), values[2:].T

    return est.conditional_mutual_information_test, draw


def remembering(seed):
    return lfilter([1], [1, -0.95], normal(2, 200, seed=seed))


def echo_of_a_noisy_map(seed):
    target, noise = normal(2, 200, seed=seed)
    for step in range(1, 200):
        target[step] = 2 * np.sin(2 * target[step - 1]) + 0.3 * target[step]
    return np.cos(2 * target) + 0.2 * noise, target


NULLS = {
    "numbers": (est.mutual_information_test, lambda seed: normal(2, 60, seed=seed)),
    "labels": (est.mutual_information_test, lambda seed: normal(2, 60, seed=seed) > 0),
    "linear": confounded(np.asarray),
    "curved": confounded(np.square),
    "binary": confounded(np.asarray, lambda values: values > 0),
    "memory": (est.transfer_entropy_test, remembering),
    "echo": (est.transfer_entropy_test, echo_of_a_noisy_map),
}


@pytest.mark.parametrize(("test", "draw"), NULLS.values(), ids=NULLS)
def test_level(test, draw):
    pvalues = np.array([test(*draw(seed), permutations=9, seed=seed).pvalue for seed in range(40)])
    assert np.mean(pvalues <= 0.1) <= 0.25  # three standard errors above the level
    assert pvalues.mean() == pytest.approx(0.55, abs=0.15)


def test_labels_trade_places_where_their_chances_are_alike():
    z = normal(3, 600)
    chances = special.ndtr(2 * z.sum(axis=0))
    labels = Symbols((np.random.default_rng(1).random(600) < chances) * 1, 2)
    given = Variable(z, Symbols.constant(600))

    def mismatch(cells):
        return pd.Series(chances).groupby(cells.codes).var().mean()

    matched = with_propensities(given, labels, np.random.default_rng(0))
    assert mismatch(local_cells(matched)) < mismatch(local_cells(given)) / 2


def test_level_of_columns():
    pvalues = est.feature_information_test(normal(100, 200), normal(100, seed=1), permutations=9)[1]
    assert np.mean(pvalues <= 0.1) == pytest.approx(0.1, abs=0.06)


@pytest.mark.parametrize("form", [np.asarray, lambda values: values > 0])
def test_dependence_is_found_and_its_estimate_reported(form):
    z, a, b = normal(3, 400)
    x, y, z = form(z + a), form(z + a + b / 2), form(z)
    for test, estimate, data, options in [
        (est.mutual_information_test, est.mutual_information, (x, y), {}),
        (
            est.conditional_mutual_information_test,
            est.conditional_mutual_information,
            (x, y, z),
            {"k": 5},
        ),
        (est.transfer_entropy_test, est.transfer_entropy, (x, np.roll(y, 2)), {"lag": 2, "k": 5}),
    ]:
        expected = estimate(*data, base=2, seed=1, **options)
        assert test(*data, permutations=49, base=2, seed=1, **options) == (expected, 0.02)


def test_columns_are_selected_by_their_p_values():
    table = pd.DataFrame(normal(300, 3), columns=list("abc"))
    y = table["b"] ** 2
    statistic, pvalue = est.feature_information_test(table, y, k=3, permutations=19)
    assert statistic.equals(est.feature_information(table, y))
    assert pvalue["b"] == 0.05
    chosen = SelectFdr(est.feature_information_test).fit(table, y).get_feature_names_out()
    assert chosen.tolist() == ["b"]


def test_a_variable_that_the_condition_fixes_tells_nothing():
    z = normal(100)
    assert est.conditional_mutual_information_test(2 * z, z, z, permutations=9) == (0, 1)
