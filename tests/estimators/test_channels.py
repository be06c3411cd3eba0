import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import special, stats

from tests.estimators.data import quick, seeds
from torchitl import estimators as est


@pytest.mark.parametrize(
    ("channel", "bits", "inputs"),
    [
        ([[0.9, 0.1], [0.1, 0.9]], 0.5310044064, [0.5, 0.5]),
        ([[1, 0], [0.5, 0.5]], 0.3219280949, [0.6, 0.4]),
        ([[0.7, 0.3, 0, 0], [0, 0.3, 0.7, 0]], 0.7, [0.5, 0.5]),
        ([[1, 0], [0.5, 0.5], [0, 1]], 1, [0.5, 0, 0.5]),
        (np.eye(8), 3, [1 / 8] * 8),
        ([[0.2, 0.8]], 0, [1]),
    ],
)
def test_known_capacities(channel, bits, inputs):
    capacity, distribution = est.channel_capacity(channel, base=2)
    assert type(capacity) is float
    assert capacity == pytest.approx(bits, abs=1e-9)
    assert distribution == pytest.approx(inputs, abs=1e-6)


def assert_optimal(channel):
    """The information attained meets the upper bound of every input's divergence."""
    capacity, inputs = est.channel_capacity(channel)
    divergences = special.rel_entr(channel, inputs @ channel).sum(axis=1)
    assert inputs.sum() == pytest.approx(1)
    assert inputs @ divergences == pytest.approx(capacity, abs=1e-12)
    assert divergences.max() - capacity < 1e-10


@quick
@given(seeds, st.integers(1, 40), st.integers(1, 40), st.sampled_from([0.02, 1, 1e4]))
def test_random_channels_reach_their_bound(seed, inputs, outputs, concentration):
    assert_optimal(np.random.default_rng(seed).dirichlet([concentration] * outputs, inputs))


@pytest.mark.parametrize("inputs", [40, 150])
def test_nearly_alike_inputs_reach_their_bound(inputs):
    channel = stats.norm.pdf(np.linspace(-3, 3, inputs)[:, None] - np.linspace(-8, 8, 80))
    assert_optimal(channel / channel.sum(axis=1, keepdims=True))


def test_markov_rates():
    assert est.markov_entropy_rate([[0.9, 0.1], [0.8, 0.2]], base=2) == pytest.approx(0.4970992048)
    assert est.markov_entropy_rate(np.eye(3)) == est.markov_entropy_rate([[0, 1], [1, 0]]) == 0
    transient = [[0.2, 0.8, 0], [0, 0.5, 0.5], [0, 0.5, 0.5]]
    assert est.markov_entropy_rate(transient) == pytest.approx(math.log(2))
    sticky = [[1, 1e-20, 0], [1e-20, 0.5, 0.5], [0, 0.5, 0.5]]
    assert est.markov_entropy_rate(sticky) == pytest.approx(2 / 3 * math.log(2))


@quick
@given(seeds, st.integers(1, 8))
def test_markov_rate_against_matrix_powers(seed, states):
    chain = np.random.default_rng(seed).dirichlet(np.ones(states), states)
    expected = np.linalg.matrix_power(chain, 4096)[0] @ stats.entropy(chain, axis=1)
    assert est.markov_entropy_rate(chain) == pytest.approx(expected)


@pytest.mark.parametrize("function", [est.channel_capacity, est.markov_entropy_rate])
@pytest.mark.parametrize(
    ("transition", "message"),
    [
        ([[0.9, 0.8], [0.1, 0.2]], "row of transition must sum to 1"),
        ([[1.5, -0.5], [0, 1]], "negative, got -0.5"),
        ([[np.nan, 1], [0, 1]], "NaN"),
        ([0.5, 0.5], r"matrix, got shape \(2,\)"),
    ],
)
def test_bad_matrices(function, transition, message):
    with pytest.raises(ValueError, match=message):
        function(transition)


def test_chains_without_one_rate():
    with pytest.raises(ValueError, match="square"):
        est.markov_entropy_rate([[0.5, 0.5]])
    with pytest.raises(ValueError, match="depends on the start"):
        est.markov_entropy_rate([[1, 0, 0], [0, 0.5, 0.5], [0, 0.5, 0.5]])
