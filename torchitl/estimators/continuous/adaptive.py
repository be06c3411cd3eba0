"""Mutual information on a partition that is refined only where the data is dependent."""

import math
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import numpy as np
from scipy import special

from torchitl.estimators._input.arguments import (
    as_fraction,
    as_seed,
    check_choice,
    generator,
    nats_per_unit,
    require,
)
from torchitl.estimators._input.samples import as_paired_samples, varying
from torchitl.estimators.continuous._ties import normal_scores, ranks

_FEWEST_TO_CUT = 8
# What a cut's χ² must exceed the threshold by to justify the cuts above it. The tail of χ² falls
# by more than the factor of four by which the tests multiply, so chance rarely does it.
_LOOKAHEAD_TOLL = 8
_TOLL_PER_LEVEL = 4

# Given each sample's block of one variable and which blocks to halve, is it in the upper half?
Halver = Callable[[np.ndarray, np.ndarray], np.ndarray]


class _Level(NamedTuple):
    """The cells of one size that hold enough samples to be cut in four."""

    parents: np.ndarray  # each cell's place in the level above
    chi_squared: np.ndarray
    gains: np.ndarray  # N times the information that the cut adds


def adaptive_mutual_information(
    x: Any,
    y: Any,
    *,
    partition: Literal["ranks", "kmeans"] | None = None,
    significance: float = 0.05,
    base: float = math.e,
    seed: int = 0,
) -> float:
    """Darbellay and Vajda's `Σ P log(P / P_0)` over the cells of an adaptive partition.

    P is a cell's share of the samples, and `P_0` its share under independence: `4^-L` after L
    cuts by ranks. The whole space is cut in four, and so is each cell whose quarters fail a χ² test
    of independence. A cell that passes is still cut if there is strong dependence deeper inside,
    as when y oscillates with x. No increasing function of a coordinate changes the result.

    Args:
        x: Samples, `(N,)` or `(N, d)`.
        y: Samples, `(N,)` or `(N, e)`.
        partition: `"ranks"` halves each variable at the midpoint of its ranks, and is the default
            for scalars. `"kmeans"` halves it by 2-means, and is the default for vectors.
        significance: The level of the tests. Higher cuts more.
        base: Base of the logarithm; 2 gives bits.
        seed: For ordering tied values, and for k-means.

    >>> x, noise = np.random.default_rng(0).normal(size=(2, 10_000))
    >>> round(adaptive_mutual_information(x, x + noise, base=2), 1)  # 0.5 in theory
    0.5
    """
    unit, seed = nats_per_unit(base), as_seed(seed)
    threshold = special.chdtri(3, as_fraction("significance", significance))
    check_choice("partition", partition, None, "ranks", "kmeans")
    first, second = as_paired_samples(x, y)
    scalars = len(first) == len(second) == 1
    if partition == "ranks" and not scalars:
        raise ValueError(
            f"partition='ranks' needs scalars, got x of shape {first.T.shape} and y of shape "
            f"{second.T.shape}; use partition='kmeans'"
        )
    first, second = first[varying(first)], second[varying(second)]
    if not (len(first) and len(second)):
        return 0.0
    places = ranks(np.concatenate([first, second]), seed)
    halvers = [
        _by_ranks(part[0]) if len(part) == 1 and partition != "kmeans" else _by_kmeans(part, seed)
        for part in np.split(places, [len(first)])
    ]
    size = places.shape[1]
    return max(0.0, _prune(_cut_all(halvers, size), threshold)) / size / unit


def _by_ranks(places: np.ndarray) -> Halver:
    def upper(blocks: np.ndarray, _: np.ndarray) -> np.ndarray:
        sizes = np.bincount(blocks)  # the blocks are runs of ranks, numbered in rising order
        return places >= (sizes.cumsum() - sizes // 2)[blocks]

    return upper


def _by_kmeans(places: np.ndarray, seed: int) -> Halver:
    cluster = require("sklearn.cluster", "scikit-learn")
    # Normal scores have no outliers for k-means to chase, and keep a linear relation linear.
    points = normal_scores(places).T
    state = np.random.RandomState(generator(seed).bit_generator)

    def upper(blocks: np.ndarray, wanted: np.ndarray) -> np.ndarray:
        sides = np.zeros(len(blocks), bool)
        members = np.split(np.argsort(blocks, kind="stable"), np.bincount(blocks).cumsum())
        for block in wanted:
            halves = cluster.KMeans(2, n_init=1, tol=1e-3, random_state=state)
            sides[members[block]] = halves.fit(points[members[block]]).labels_
        return sides

    return upper


def _cut_all(halvers: list[Halver], size: int) -> list[_Level]:
    """Cut every cell, level by level, until none holds enough samples."""
    blocks = [np.zeros(size, np.int64) for _ in halvers]
    inside = np.arange(size)  # the samples of the cells that are left
    cells, parents = np.zeros(size, np.int64), np.zeros(1, np.int64)
    levels = []
    while len(parents):
        member = np.empty(len(parents), np.int64)  # one sample of each cell
        member[cells] = inside
        quarters, shares = cells, []
        for variable, upper in enumerate(halvers):
            homes = blocks[variable][member]
            sides = upper(blocks[variable], np.unique(homes))
            halves = 2 * blocks[variable] + sides
            sizes = np.bincount(halves, minlength=2 * blocks[variable].max() + 2)
            of_homes = sizes.reshape(-1, 2)[homes]
            shares.append(of_homes / of_homes.sum(axis=1, keepdims=True))
            blocks[variable] = (np.cumsum(sizes > 0) - 1)[halves]
            quarters = 2 * quarters + sides[inside]
        seen = np.bincount(quarters, minlength=4 * len(parents)).reshape(-1, 4)
        expected = np.einsum("c,ci,cj->cij", seen.sum(axis=1), *shares).reshape(-1, 4)
        chi_squared = ((seen - expected) ** 2 / expected).sum(axis=1)
        levels.append(_Level(parents, chi_squared, special.rel_entr(seen, expected).sum(axis=1)))
        full = seen.ravel() >= _FEWEST_TO_CUT
        stays = full[quarters]
        inside, cells = inside[stays], (np.cumsum(full) - 1)[quarters[stays]]
        parents = np.flatnonzero(full) // 4
    return levels


def _prune(levels: list[_Level], threshold: float) -> float:
    """The gain of the cuts that the tests support, summed from the smallest cells upwards."""
    parents, evidence, gains = np.zeros(0, np.int64), np.zeros(0), np.zeros(0)
    for level in reversed(levels):
        deeper = np.zeros(len(level.gains))
        np.maximum.at(deeper, parents, evidence - _TOLL_PER_LEVEL)
        if_cut = level.gains + np.bincount(parents, gains, len(deeper))
        cut = (level.chi_squared > threshold) | (deeper > threshold + _LOOKAHEAD_TOLL)
        parents, gains = level.parents, if_cut * cut
        evidence = np.maximum(level.chi_squared, deeper)
    return float(if_cut[0])  # the root is always cut
