"""The table of back ends, and the choice among them."""

import contextlib
import importlib
import importlib.util
import threading
import warnings
from collections.abc import Iterator

import torch

from torchitl._core.devices import is_modern_nvidia
from torchitl._core.interrupts import uninterrupted
from torchitl._core.private import constant_to_compiler
from torchitl.kernels.interface import Backend, NotYetChecked

# Each module defines `BACKEND`. They are imported on first use, as numba and Triton load slowly.
MODULES = {
    "torch": "torchitl.kernels.torch.backend",
    "numba": "torchitl.kernels.numba.backend",
    "triton": "torchitl.kernels.triton.backend",
}


def preferred(device: torch.device) -> str:
    """The back end that "auto" tries on this device."""
    if is_modern_nvidia(device) and importlib.util.find_spec("triton"):
        return "triton"
    return "numba" if device.type == "cpu" else "torch"


class BackendWarning(RuntimeWarning):
    """A back end failed under "auto", and the torch back end serves in its place."""


class _Choice(threading.local):
    def __init__(self) -> None:
        self.name = "auto"


choice = _Choice()
_serving: dict[tuple[str, torch.device], Backend] = {}


@contextlib.contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Compute kernel sums with one back end in this thread, and in their backward passes.

    A checkpointed function runs again later, perhaps on another thread, so enter it inside one.

    Args:
        name: ``"torch"``, ``"numba"`` or ``"triton"``, which raises if it cannot serve a tensor; or
            ``"auto"``, which takes the fastest for each device, and turns to torch with one
            warning if that fails.

    Example:
        >>> import torch, torchitl
        >>> with torchitl.use_backend("torch"):
        ...     torchitl.functional.quadratic_entropy(torch.tensor([0.0, 0.5, 3.0]), 1.0)
        tensor(1.7564)
    """
    if name != "auto" and name not in MODULES:
        raise ValueError(f"name must be one of {['auto', *MODULES]}, got {name!r}")
    previous, choice.name = choice.name, name
    try:
        yield
    finally:
        choice.name = previous


def serving(name: str, device: torch.device) -> Backend:
    """The back end that this choice gives on this device, loaded and checked."""
    backend = _serving.get((name, device))
    if backend is None:
        backend = _load(name, device)
        backend.check(device)
        _serving[name, device] = backend
    return backend


def lacks(name: str, device: torch.device, arguments: type) -> bool:
    """Whether the back end in use is already known to have no fast form for these arguments."""
    backend = _serving.get((name, device))
    return backend is not None and arguments not in backend.fast_forms


def can_give_way(name: str, device: torch.device, error: Exception) -> bool:
    """Whether the torch back end should take over after this error."""
    if name != "auto" or isinstance(error, (MemoryError, torch.OutOfMemoryError)):
        return False
    return preferred(device) != "torch" and _serving.get((name, device)) != serving("torch", device)


def give_way(device: torch.device, error: Exception) -> None:
    """From now on, let "auto" mean torch on this device."""
    if isinstance(error, NotYetChecked):
        return
    _serving["auto", device] = serving("torch", device)
    warnings.warn(
        f"torchitl's {preferred(device)} back end failed on {device}, so the slower torch back end "
        f"serves there from now on. The cause was {type(error).__name__}: {error}",
        BackendWarning,
        stacklevel=2,
    )


@constant_to_compiler
def may_offer(name: str, device: torch.device, operation: str) -> bool:
    """Whether a fast form of the operation may serve. It runs no kernel, so a tracer can ask."""
    try:
        return operation in [arguments.__name__ for arguments in _load(name, device).fast_forms]
    except Exception:  # it comes up again when the operation runs, and is dealt with there
        return True


def _load(name: str, device: torch.device) -> Backend:
    with uninterrupted():
        module = importlib.import_module(MODULES[preferred(device) if name == "auto" else name])
    return module.BACKEND
