"""Keeping a bounded number of samples, and pooling those of a Trainer's processes."""

import functools
from collections import deque
from collections.abc import Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils.data import (
    BatchSampler,
    DistributedSampler,
    RandomSampler,
    SequentialSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from torchitl.distributed.exchange import gather_objects
from torchitl.lightning._packages import Trainer

T = TypeVar("T")

_GOLDEN_RATIO = (5**0.5 - 1) / 2  # its multiples, modulo 1, spread evenly and have no period
_RANDOM_SAMPLERS = (RandomSampler, SubsetRandomSampler, WeightedRandomSampler)
_FIXED_SAMPLERS = (SequentialSampler, DistributedSampler, range, list)


class Recent:
    """The latest batches that together hold `limit` samples.

    Most are soon dropped again, so work on them is best left until they are read.
    """

    def __init__(self, limit: int) -> None:
        self.limit, self.count = limit, 0
        self.batches: deque[tuple[Any, ...]] = deque()
        self._counts: deque[int] = deque()

    def add(self, *batch: Any, count: int) -> None:
        self.batches.append(batch)
        self._counts.append(count)
        self.count += count
        while self.count - self._counts[0] >= self.limit:
            self.count -= self._counts.popleft()
            self.batches.popleft()

    def clear(self) -> None:
        self.batches.clear()
        self._counts.clear()
        self.count = 0


class Spread(dict[int, T]):
    """Something of a few batches, by their index, spread evenly over an epoch of any length."""

    _bar = 1.0

    def wants(self, index: int) -> bool:
        return self._lot(index) < self._bar

    def add(self, index: int, item: T, limit: int) -> None:
        self[index] = item
        if len(self) > limit:
            dropped = max(self, key=self._lot)
            self._bar = self._lot(dropped)
            del self[dropped]

    def clear(self) -> None:
        super().clear()
        self._bar = 1.0

    @staticmethod
    def _lot(index: int) -> float:
        return (index + 1) * _GOLDEN_RATIO % 1


def shuffles(trainer: Trainer) -> bool:
    """Whether the loader is known to shuffle its samples, so that the latest stand for all."""
    return _shuffles(trainer.train_dataloader)


def _shuffles(loader: Any) -> bool:
    if isinstance(loader, (Mapping, list, tuple)):  # of several loaders
        return all(map(_shuffles, loader.values() if isinstance(loader, Mapping) else loader))
    sampler = _sampler(loader)
    return isinstance(sampler, _RANDOM_SAMPLERS) or (
        isinstance(sampler, DistributedSampler) and sampler.shuffle
    )


def has_fixed_order(trainer: Trainer) -> bool:
    """Whether the loader's sampler is known to keep no state, and so may be read at any time."""
    loader: Any = trainer.train_dataloader
    is_unbatched = getattr(loader, "batch_sampler", True) is None
    sampler = _sampler(loader)
    return type(loader.sampler if sampler is None and is_unbatched else sampler) in _FIXED_SAMPLERS


def _sampler(loader: Any) -> Any:
    """That of single samples, or None if the loader makes its batches in a way of its own."""
    sampler: Any = getattr(loader, "sampler", None)
    if getattr(loader, "batch_size", None) is not None:
        return sampler
    batches: Any = getattr(loader, "batch_sampler", None)
    batches = sampler if batches is None else batches
    # Any other may put like with like.
    return batches.sampler if type(batches) is BatchSampler else None


def thinned(rows: Tensor, limit: int) -> Tensor:
    """At most `limit` rows. They follow no period of the data, and draw no random number."""
    if len(rows) <= limit:
        return rows
    return rows.index_select(0, _thinned_places(len(rows), limit).to(rows.device))


@functools.lru_cache(maxsize=64)
def _thinned_places(count: int, limit: int) -> Tensor:
    steps = torch.arange(limit, dtype=torch.float64)
    return ((steps + steps * _GOLDEN_RATIO % 1) * (count / limit)).long()


def scattered(rows: Tensor) -> Tensor:
    """The rows in an order in which every stretch stands for them all. It is not random."""
    return rows[_scattered_order(len(rows))]


@functools.lru_cache(maxsize=4)
def _scattered_order(count: int) -> Tensor:
    return (torch.arange(count, dtype=torch.float64) * _GOLDEN_RATIO % 1).argsort()


def from_all_ranks(trainer: Trainer, value: T | None) -> list[T]:
    """The values that are not None. A one-device Trainer stays alone, even in a process group."""
    values = gather_objects(value) if trainer.world_size > 1 else [value]
    return [each for each in values if each is not None]


def newest_of_ranks(ranks: list[Tensor], limit: int) -> Tensor:
    """The last rows of the ranks' tensors, interleaved so that the newest still come last."""
    if len(ranks) == 1:
        return ranks[0][-limit:]
    ages = torch.cat([torch.arange(1 - len(rows), 1) / max(len(rows), 1) for rows in ranks])
    return torch.cat(ranks)[ages.argsort(stable=True)[-limit:]]
