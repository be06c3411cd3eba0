import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats

from tests.estimators.data import normal
from torchitl import estimators as est

WINDOWS = {"gaussian": stats.norm(), "rectangular": stats.uniform(-0.5, 1)}
each_window = pytest.mark.parametrize("window", WINDOWS)


@each_window
@pytest.mark.parametrize("width", [[0.3], [0.3, 2e-6], [1, 2, 3]])
def test_equals_the_sum_of_windows(window, width):
    x, at = normal(2, 150, len(width)) * width
    expected = (WINDOWS[window].pdf((at[:, None] - x) / width) / width).prod(axis=2).mean(axis=1)
    found = est.parzen_density(x, at=at, width=width, window=window)
    np.testing.assert_allclose(found, expected, rtol=1e-9)


@each_window
def test_integrates_to_one_even_on_the_grid_of_rounded_data(window):
    at = np.arange(-70, 71) / 10
    density = est.parzen_density(normal(500).round(1), at=at, width=0.2, window=window)
    assert density.sum() / 10 == pytest.approx(1)


@each_window
def test_forms_of_input(window):
    def density(x, at):
        return est.parzen_density(x, at=at, width=3, window=window)

    x, at = np.array([0, 1, 5, 6]), np.array([1, 4])
    expected, epoch = density(x, at), 1_700_000_000_000_000_000
    assert density(x + epoch, at + epoch) == pytest.approx(expected)
    assert density(torch.tensor(x).bfloat16().requires_grad_(), pd.Series(at)) == pytest.approx(
        expected
    )
    assert density(x.astype("M8[s]"), at.astype("M8[s]")) == pytest.approx(expected)
    assert density(x, 4) == pytest.approx(expected[1:])
    assert density(x.reshape(2, 2), at) == pytest.approx(density(x.reshape(2, 2), [at]))


def test_times_are_compared_in_their_finest_unit():
    seconds, at = np.array([1, 2], "M8[s]"), np.array([1100], "M8[ms]")
    assert est.parzen_density(seconds, at=at, width=500, window="rectangular") == pytest.approx(
        1e-3
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"width": 0}, "width must not be all 0"),
        ({"width": -1}, "width must not be negative"),
        ({"width": [1, 2]}, "width must be"),
        ({"at": [np.nan]}, "at must be finite, got NaN"),
        ({"at": [[1, 2]]}, "same number of dimensions, got 1 and 2"),
        ({"window": "box"}, "window .* got 'box'"),
    ],
)
def test_errors(options, message):
    with pytest.raises(ValueError, match=message):
        est.parzen_density([0, 1], **{"at": [0.5], "width": 1} | options)
