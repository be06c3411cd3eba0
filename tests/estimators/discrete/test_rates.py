from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from tests.estimators.data import flipping_chain, quick
from torchitl import estimators as est

FLIP_RATE = stats.entropy([0.05, 0.95], base=2)
texts = st.text("abc", min_size=1, max_size=80)


def phrases_by_definition(text):
    count = start = 0
    for end in range(1, len(text) + 1):
        if text[start:end] not in text[: end - 1] or end == len(text):
            count, start = count + 1, end
    return count


@pytest.mark.parametrize(("text", "count"), [("0001101001000101", 6), ("0000", 2), ("0", 1)])
def test_known_complexities(text, count):
    assert est.lz_complexity(text) == count


@quick
@given(texts)
def test_complexity_follows_the_definition(text):
    assert est.lz_complexity(text) == phrases_by_definition(text)


@pytest.mark.parametrize("alphabet", [256, 257, 5000])
def test_complexity_of_wide_alphabets(alphabet):
    x = np.random.default_rng(0).integers(alphabet, size=3000)
    assert est.lz_complexity(x * 10**12) == phrases_by_definition("".join(map(chr, x)))


@quick
@given(texts, st.integers(1, 80))
def test_block_entropy_follows_the_definition(text, block):
    block = min(block, len(text))
    blocks = Counter(text[i : i + block] for i in range(len(text) - block + 1))
    expected = stats.entropy(list(blocks.values())) / block
    assert est.entropy_rate(text, method="block", block=block) == pytest.approx(expected)


def test_rate_of_a_chain_with_long_memory():
    x = flipping_chain(10**6, 0.05)
    assert est.entropy_rate(x, base=2) == pytest.approx(FLIP_RATE, abs=0.01)
    block = est.entropy_rate(x, method="block", block=10, base=2)
    assert block == pytest.approx((1 + 9 * FLIP_RATE) / 10, abs=0.005)
    conditional = est.entropy_rate(x, method="conditional", block=3, base=2)
    assert conditional == pytest.approx(FLIP_RATE, abs=0.005)


@quick
@given(texts)
def test_a_sequence_shares_its_whole_rate_with_itself(text):
    assert est.mutual_information_rate(text, text) == pytest.approx(est.entropy_rate(text))
    assert est.mutual_information_rate(text, "z" * len(text)) == 0


@pytest.mark.parametrize("alphabet", [2, 8])
@pytest.mark.parametrize("copied", [0, 0.6])
def test_information_rate_of_a_noisy_copy(alphabet, copied):
    random = np.random.default_rng(0)
    x, noise = random.integers(alphabet, size=(2, 50_000))
    y = np.where(random.random(len(x)) < copied, x, noise)
    channel = copied * np.eye(alphabet) + (1 - copied) / alphabet
    expected = np.log(alphabet) - stats.entropy(channel[0])
    assert est.mutual_information_rate(x, y) == pytest.approx(expected, abs=0.04)
    plain = est.entropy_rate(x) + est.entropy_rate(y) - est.entropy_rate(np.column_stack([x, y]))
    assert est.mutual_information_rate(x, y, debias=False) == pytest.approx(plain)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "lz78"}, "method .* got 'lz78'"),
        ({"method": "block"}, "block .* got None"),
        ({"method": "block", "block": 5}, "got 5 and N=4"),
        ({"block": 2}, "block=2 needs method"),
    ],
)
def test_errors(options, message):
    with pytest.raises(ValueError, match=message):
        est.entropy_rate("0110", **options)
