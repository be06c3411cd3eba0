"""Information per symbol of a sequence with memory."""

import math
from typing import Any, Literal

import numpy as np

from torchitl.estimators._input.arguments import as_integer, check_choice, nats_per_unit, require
from torchitl.estimators._input.symbols import Symbols, as_paired_symbols, as_symbols, join
from torchitl.estimators.discrete._counts import count_entropy

Method = Literal["lz", "block", "conditional"]

_ROTATION = 0.382  # of the length: far out of step, and no simple fraction that a cycle might match


def lz_complexity(x: Any) -> int:
    """The number of phrases in Lempel and Ziv's parse of 1976.

    Each phrase is the shortest stretch that cannot be copied from an earlier start; the last
    may be incomplete. `0001101001000101` is `0·001·10·100·1000·101`.

    Args:
        x: Symbols, `(N,)` or `(N, d)`.

    >>> lz_complexity("0001101001000101")
    6
    """
    return _phrases(as_symbols("x", x))


def entropy_rate(
    x: Any, *, method: Method = "lz", block: int | None = None, base: float = math.e
) -> float:
    """New information per symbol of a stationary sequence.

    Args:
        x: Symbols, `(N,)` or `(N, d)`.
        method: `"lz"` is `C log(N) / N`, with C from `lz_complexity`. `"block"` is `H_L / L`,
            with `H_L` the entropy of the overlapping blocks of L symbols. `"conditional"` is
            `H_L - H_(L-1)`, which is right for any chain with a memory shorter than L.
        block: L. N should be well above the number of possible blocks.
        base: Base of the logarithm; 2 gives bits.

    >>> round(entropy_rate("0011" * 1000, method="block", block=8, base=2), 3)
    0.25
    """
    unit = nats_per_unit(base)
    return _rate(as_symbols("x", x), method, block) / unit


def mutual_information_rate(
    x: Any,
    y: Any,
    *,
    method: Method = "lz",
    block: int | None = None,
    debias: bool = True,
    base: float = math.e,
) -> float:
    """Information per step that two sequences share: `I = h(x) + h(y) - h(x, y)`, or 0 if less.

    The three rates have different biases, which alone make I 0.45 bits for two independent
    sequences of a million octal digits. So I is rescaled to `h (I - b) / (h - b)`, where b is I
    with y rotated out of step, and h is the lower of `h(x)` and `h(y)`. Independent sequences then
    give 0, and a sequence with itself still gives its entropy rate.

    Args:
        x: Symbols, `(N,)` or `(N, d)`.
        y: Symbols, `(N,)` or `(N, e)`.
        method: How each rate is estimated, as in `entropy_rate`.
        block: The block length, as in `entropy_rate`.
        debias: Whether to rescale.
        base: Base of the logarithm.

    >>> x = np.random.default_rng(0).integers(2, size=1000)
    >>> mutual_information_rate(x, 1 - x) == entropy_rate(x)
    True
    """
    unit = nats_per_unit(base)
    first, second = as_paired_symbols(x, y)
    of_x, of_y = _rate(first, method, block), _rate(second, method, block)

    def shared(lag: int) -> float:
        rotated = Symbols(np.roll(second.codes, lag), second.size)
        return of_x + of_y - _rate(join(first, rotated), method, block)

    information, most = shared(0), min(of_x, of_y)
    if debias and (bias := shared(int(_ROTATION * len(first.codes)))) < most:
        information = most * min(1.0, (information - bias) / (most - bias))
    return max(0.0, information) / unit


def _rate(symbols: Symbols, method: Method, block: int | None) -> float:
    check_choice("method", method, "lz", "block", "conditional")
    length = len(symbols.codes)
    if method == "lz":
        if block is not None:
            raise ValueError(f"block={block!r} needs method='block' or method='conditional'")
        constant = symbols.codes.min() == symbols.codes.max()
        return 0.0 if constant else _phrases(symbols) * math.log(length) / length
    block = as_integer("block", block)
    if block > length:
        raise ValueError(f"block must not exceed the length of x, got {block} and N={length}")
    entropy = _block_entropy(symbols, block)
    if method == "block" or block == 1:
        return entropy / block
    return max(0.0, entropy - _block_entropy(symbols.take(slice(-1)), block - 1))


def _phrases(symbols: Symbols) -> int:
    parser = require("pydivsufsort", "pydivsufsort")
    # The suffix sort reads bytes, so its time goes with the width of the codes.
    ranks = np.cumsum(symbols.counts() > 0) - 1
    narrow = ranks.clip(0).astype(np.min_scalar_type(ranks[-1]))[symbols.codes]
    return int(parser.lempel_ziv_complexity(narrow))


def _block_entropy(symbols: Symbols, block: int) -> float:
    """Two overlapping blocks make a longer one, so the length doubles at each step."""
    length = 1
    while length < block:
        shift = min(length, block - length)
        symbols = join(symbols.take(slice(-shift)), symbols.take(slice(shift, None)))
        length += shift
    return count_entropy(symbols.counts())
