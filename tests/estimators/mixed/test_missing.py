"""Tables and series with gaps."""

import math

import numpy as np
import pandas as pd
import pytest

from tests.estimators.data import normal
from torchitl import estimators as est

X, A, B, C = normal(4, 2000, seed=1)
WHOLE = pd.DataFrame(
    {
        "float": X,
        "Float32": pd.array(X, "Float32"),
        "Int64": pd.array((9 * X).astype(int), "Int64"),
        "boolean": pd.array(X > 0, "boolean"),
        "text": np.where(X > 0, "up", "down"),
        "string": pd.array(np.where(X > 0, "up", "down"), "string"),
        "category": pd.qcut(X, 4),
        "zoned": (times := pd.Timestamp("2020", tz="UTC") + pd.to_timedelta(100 * X, "D")),
        "date": times.date,
        "period": times.tz_localize(None).to_period("D"),
        "duration": times - times[0],
    }
)
GAPS = B > 0
HOLED = WHOLE.mask(np.outer(GAPS, np.ones(WHOLE.shape[1], bool)))


@pytest.mark.parametrize("column", WHOLE)
def test_gaps_are_refused_dropped_or_kept(column):
    x, y = HOLED[column], X + A
    with pytest.raises(ValueError, match=f"x has missing values in {GAPS.sum()} of 2000 rows"):
        est.mutual_information(x, y)
    with pytest.raises(ValueError, match=r"missing|NaN"):
        est.discrete_entropy(x)
    known = est.mutual_information(WHOLE[column][~GAPS], y[~GAPS])
    assert est.mutual_information(x, y, missing="drop") == pytest.approx(known, abs=0.02)
    # A gap tells nothing about y, and all about the sign of B.
    assert est.mutual_information(x, y, missing="keep") == pytest.approx(known / 2, abs=0.04)
    assert est.mutual_information(x, GAPS, missing="keep") == pytest.approx(math.log(2), abs=0.01)


def test_each_column_keeps_its_own_rows():
    table = pd.DataFrame({"whole": X, "holed": HOLED["float"], "empty": np.nan})
    y = np.where(C > 1, np.nan, X + A)
    expected = [
        est.knn_mutual_information(X[rows], y[rows]) for rows in (C <= 1, (C <= 1) & ~GAPS)
    ] + [np.nan]
    np.testing.assert_allclose(est.feature_information(table, y, missing="drop"), expected)
    pvalues = est.feature_information_test(table, y, missing="drop", permutations=9).pvalue
    np.testing.assert_allclose(pvalues, [0.1, 0.1, np.nan])
    assert est.feature_information(table, y, missing="keep")["empty"] == 0


def test_a_condition_with_gaps():
    found = est.conditional_mutual_information(X + A, X + C, HOLED["float"], missing="drop")
    assert found == est.conditional_mutual_information(*np.array([X + A, X + C, X])[:, ~GAPS])


def test_a_series_with_gaps_stays_in_step():
    source, target = np.where(B > 1, np.nan, X), np.where(C > 1, np.nan, np.roll(X, 3) + A)
    found = est.transfer_entropy(source, target, lag=3, missing="drop")
    assert found == pytest.approx(math.log(2) / 2, abs=0.05)
    assert (
        est.transfer_entropy_test(source, target, lag=3, missing="drop", permutations=9)[1] == 0.1
    )


def test_errors():
    with pytest.raises(ValueError, match="missing must be one of 'raise', 'keep', 'drop'"):
        est.mutual_information(X, A, missing="omit")
    with pytest.raises(ValueError, match="leaves 0 of 2000 rows"):
        est.mutual_information_test(X, [None] * 2000, missing="drop")
    with pytest.raises(ValueError, match="must be finite, got inf"):
        est.mutual_information(np.where(GAPS, np.inf, X), A, missing="keep")
