"""The loop that permutation tests share."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from tqdm.auto import tqdm

from torchitl._core.inputs import check_flag
from torchitl.estimators._input.arguments import as_integer, as_seed, generator
from torchitl.estimators.hypothesis._kernel import runs
from torchitl.estimators.hypothesis.result import PermutationResult, permutation_pvalue

# Called with the work just done, counted in whole arrangements.
Advance = Callable[[float], object]
# One statistic for each row of a (B, N) array of arrangements.
Statistics = Callable[[np.ndarray, Advance], np.ndarray]

_BYTES_PER_BATCH = 2**26
_MAX_BATCH = 2048
_QUIET_SECONDS = 3


class Permutations(NamedTuple):
    number: int
    seed: int
    progress: bool

    @classmethod
    def checked(cls, permutations: Any, seed: Any, progress: Any) -> "Permutations":
        check_flag("progress", progress)
        return cls(as_integer("permutations", permutations), as_seed(seed), progress)

    def bar(self) -> tqdm:
        """Counts the given arrangement and its shuffles. It appears only in a long run."""
        return tqdm(
            total=(1 + self.number) * (1 + 1e-9),  # tqdm warns if rounded steps pass their total
            desc="permutations",
            bar_format="{l_bar}{bar}| {elapsed}<{remaining}",
            delay=_QUIET_SECONDS,
            leave=False,
            disable=not self.progress,
        )

    def test(self, statistics: Statistics, given: np.ndarray, scale: float) -> PermutationResult:
        """Rank the statistic of the given `(N,)` arrangement among those of its shuffles."""
        random, values = generator(self.seed), np.empty(1 + self.number)
        with self.bar() as bar:
            for batch in runs(len(values), min(_MAX_BATCH, _BYTES_PER_BATCH // given.nbytes)):
                arrangements = np.tile(given, (batch.stop - batch.start, 1))
                shuffled = arrangements[1:] if batch.start == 0 else arrangements
                random.permuted(shuffled, axis=1, out=shuffled)
                values[batch] = statistics(arrangements, bar.update)
        pvalue = permutation_pvalue(values[0], values[1:], scale=scale)
        return PermutationResult(max(float(values[0]), 0.0), pvalue)
