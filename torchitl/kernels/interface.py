"""What a back end is: the kernel sum, and whichever fast forms it cares to offer."""

from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchitl.kernels.pairs import Moments, Need, Pairs

# The names of the arguments that take a gradient.
Wanted = Collection[str]

# From the gradient by a value to the gradients by the wanted arguments, each in its shape. It is
# called at most once, so it may work in place. It must not hold the value's own tensor, as that
# would close a reference cycle.
Pullback = Callable[[Tensor], Mapping[str, Tensor | None]]

# A value, and its pullback. That may be None where no gradient is wanted.
Result = tuple[Tensor, Pullback | None]

# A whole `Operation` in one call, from its named tuple of arguments. It runs on real tensors with
# autograd off, even under `torch.compile`. It returns None to decline a case that it does not suit.
FastForm = Callable[[Any, Wanted], Result | None]


def map_tensors(change: Callable[[Tensor], Tensor], arguments: Any) -> Any:
    """An operation's arguments with each tensor changed."""
    changed = [change(each) if isinstance(each, Tensor) else each for each in arguments]
    return type(arguments)(*changed)


def per_set_factor(grad: Tensor, slopes: Tensor) -> Tensor:
    """The gradient by each set's value, shaped to multiply that set's slopes."""
    return grad[(..., *[None] * (slopes.ndim - grad.ndim))] if grad.ndim else grad


class NotYetChecked(RuntimeError):
    """A back end cannot check itself now. Under "auto", torch serves this one call in silence."""


class Backend(NamedTuple):
    """A back end knows no autograd. Under "auto", one that raises is replaced by torch."""

    name: str
    moments: Callable[[Pairs, Need], Moments]
    fast_forms: Mapping[type, FastForm] = {}  # by the class of an operation's arguments
    # Called before a device is first served. It raises if the back end cannot be trusted there.
    check: Callable[[torch.device], None] = lambda device: None
