import math

import numpy as np
import pytest
from scipy import stats
from scipy.signal import lfilter

from tests.estimators.data import normal
from torchitl import estimators as est

SOURCE, NOISE = normal(2, 5000)
HALF_BIT = math.log(2) / 2


@pytest.mark.parametrize("memory", [0, 0.5, 0.99])
@pytest.mark.parametrize("lag", [1, 4])
def test_a_white_source_drives_a_target_with_memory(memory, lag):
    target = lfilter([1], [1, -memory], np.roll(SOURCE, lag) + NOISE)
    assert est.transfer_entropy(SOURCE, target, lag=lag) == pytest.approx(HALF_BIT, abs=0.03)
    assert est.transfer_entropy(target, SOURCE, lag=lag) < 0.02


def test_the_source_history_adds_its_steps():
    target = np.roll(SOURCE, 2) + np.roll(SOURCE, 3) + NOISE
    found = est.transfer_entropy(SOURCE, target, lag=2, source_history=2)
    # The target's last step has a correlation of 1/3 with its next.
    assert found == pytest.approx(math.log(3 * 8 / 9) / 2, abs=0.04)


def test_the_target_history_explains_an_echo():
    target = lfilter([1], [1, 0, -0.8], NOISE)
    echo = np.roll(target, 1) + 0.3 * SOURCE
    assert est.transfer_entropy(echo, target) > 0.3
    assert est.transfer_entropy(echo, target, target_history=2) < 0.03


def test_symbols():
    source, flips = SOURCE > 0, stats.norm.isf(0.1) < NOISE
    target = np.where(np.roll(source, 1) ^ flips, "up", "down")
    assert est.transfer_entropy(source, target) == pytest.approx(
        math.log(2) - stats.entropy([1, 9]), abs=0.03
    )
    assert est.transfer_entropy(target, source, source_history=4, target_history=4) < 0.01


def test_vector_series():
    sources = np.column_stack([SOURCE, NOISE])
    targets = np.roll(sources, 1, axis=0) + 2 * normal(5000, 2, seed=1)
    assert est.transfer_entropy(sources, targets) == pytest.approx(math.log(1.25), abs=0.04)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lag": 0}, "lag .* got 0"),
        ({"target_history": 1.5}, "target_history .* got 1.5"),
        ({"lag": 7, "source_history": 3}, "9 steps back, too far for N=10"),
        ({"k": 9}, "k=9 and N=9"),
    ],
)
def test_errors(options, message):
    with pytest.raises(ValueError, match=message):
        est.transfer_entropy(SOURCE[:10], NOISE[:10], **options)
