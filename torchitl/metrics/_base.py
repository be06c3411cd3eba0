"""The base of metrics that keep their samples."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric

from torchitl._core.inputs import check_tensor
from torchitl.distributed.exchange import gather_objects

_MERGED_AT_ONCE = 64
_FLAGS = (type(None), bool, int)


class SampleMetric(Metric):
    """Keeps one list of (n, d) batches for each name in `_variables`."""

    is_differentiable = False
    full_state_update = False
    _variables: tuple[str, ...]
    _measure: Callable[..., Tensor]  # of all samples of each variable

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**{"dist_sync_fn": _gather_samples, **kwargs})
        for name in self._variables:
            self.add_state(name, default=[], dist_reduce_fx="cat")

    def __setattr__(self, name: str, value: Any) -> None:
        # torchmetrics sets up to twenty flags a call, and `nn.Module` takes long to look at each.
        if type(value) in _FLAGS and name in self.__dict__:
            self.__dict__[name] = value
        else:
            super().__setattr__(name, value)

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        """Add a batch, and return its own value. A batch that is refused changes nothing."""
        # torchmetrics would copy all samples at each call, and lose them if it fails.
        before = vars(self).copy()
        vars(self).update({name: [] for name in self.metric_state})
        try:
            value = super().forward(*args, **kwargs)
            for name, new in self.metric_state.items():
                _check_dimensions(name, before[name], new)
                setattr(self, name, _merged([*before[name], *new]))
        except BaseException:
            vars(self).update(before)
            raise
        return value

    @torch.no_grad()
    def compute(self) -> Tensor:
        """The value of all samples so far, or NaN if there are none."""
        states = [getattr(self, name) for name in self._variables]
        if not all(map(len, states)):
            return torch.tensor(torch.nan, device=self.device)
        return self._measure(*map(_joined, states))

    def _keep(self, **batches: Tensor) -> None:
        """Check all of them, and then add all of them."""
        rows = [(name, as_rows(name, batch)) for name, batch in batches.items()]
        for name, new in rows:
            _check_dimensions(name, getattr(self, name), [new])
        for name, new in rows:
            if new.shape[0]:
                getattr(self, name).append(new.detach().clone())  # the caller may reuse its tensor


def _check_dimensions(name: str, kept: Any, new: Any) -> None:
    if kept and new and kept[0].shape[1] != new[0].shape[1]:
        raise ValueError(
            f"{name} has {new[0].shape[1]} dimensions, and had {kept[0].shape[1]} before"
        )


def _joined(state: list[Tensor] | Tensor) -> Tensor:
    """Syncing the ranks makes one tensor of it."""
    if type(state) is not list:
        return state  # type: ignore[return-value]
    return state[0] if len(state) == 1 else torch.cat(state)


def _merged(pieces: list[Tensor]) -> list[Tensor]:
    """Joins runs of pieces of like size, so that the list stays short and few rows are copied."""
    while len(pieces) >= _MERGED_AT_ONCE and len(pieces[-_MERGED_AT_ONCE]) <= 8 * len(pieces[-1]):
        pieces[-_MERGED_AT_ONCE:] = [torch.cat(pieces[-_MERGED_AT_ONCE:])]
    return pieces


def as_rows(name: str, samples: Tensor) -> Tensor:
    check_tensor(name, samples)
    if samples.ndim == 2:
        return samples
    return samples.reshape(-1, 1) if samples.ndim < 2 else samples.flatten(0, -2)


def _gather_samples(samples: Tensor, group: Any = None) -> list[Tensor]:
    """Unlike torchmetrics' own, it allows for a rank that saw no batch, and so knows no shape."""
    ranks = gather_objects(samples.cpu(), group)
    return [each.to(samples.device) for each in ranks if len(each)] or [samples]
