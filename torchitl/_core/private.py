"""Every private name of torch that this package relies on.

Should a release of torch drop one, a cautious answer stands in for it, which costs speed and
memory but changes no result.
"""

import contextlib
import pkgutil
import warnings
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch.autograd import forward_ad

Function = TypeVar("Function", bound=Callable[..., Any])


def _find(name: str, cautious: Any) -> Any:
    try:
        return pkgutil.resolve_name(name)
    except (AttributeError, ImportError):
        warnings.warn(
            f"torch {torch.__version__} has no {name}, so torchitl takes slower routes",
            RuntimeWarning,
            stacklevel=2,
        )
        return cautious


def _yes(*_: object) -> bool:
    return True


_functorch_is_active = _find("torch._C:_are_functorch_transforms_active", _yes)
_in_dispatch_mode = _find("torch.utils._python_dispatch:is_in_torch_dispatch_mode", _yes)
_dispatch_mode = _find("torch._C:_get_dispatch_mode", _yes)
_pre_dispatch_mode = _find("torch._ops:_get_dispatch_mode_pre_dispatch", _yes)
_FAKE = _find("torch._C:_TorchDispatchModeKey.FAKE", None)
_PROXY = _find("torch._C:_TorchDispatchModeKey.PROXY", None)
_exclude_dispatch_key = _find("torch._C:_SetExcludeDispatchKeyGuard", None)
_find("torch.autograd.forward_ad:_current_level", None)  # it changes, so it is read on each call

is_legacy_batched = _find("torch._C:_functorch.is_legacy_batchedtensor", _yes)
saved_tensor_hooks = _find("torch._C:_autograd._top_saved_tensors_default_hooks", _yes)


def is_transformed() -> bool:
    """Whether `torch.func` or forward-mode autograd is active. They can follow only plain torch."""
    return _functorch_is_active() or getattr(forward_ad, "_current_level", 0) >= 0


def is_tracing() -> bool:
    """Whether operations are being recorded, as by `torch.compile`, `torch.export` and `make_fx`,
    or run on fake tensors. A value that Python reads then would become a constant."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing():
        return True
    return _in_dispatch_mode() and (
        None in (_FAKE, _PROXY)
        or bool(_dispatch_mode(_FAKE) or _dispatch_mode(_PROXY) or _pre_dispatch_mode(_PROXY))
    )


@contextlib.contextmanager
def autograd_enabled() -> Iterator[None]:
    """As `torch.enable_grad`, and also inside an operator, where torch switches autograd off."""
    with contextlib.ExitStack() as stack:
        if _exclude_dispatch_key is not None:
            for key in ("AutogradFunctionality", "ADInplaceOrView"):
                stack.enter_context(_exclude_dispatch_key(getattr(torch.DispatchKey, key), False))
        stack.enter_context(torch.enable_grad())
        yield


def constant_to_compiler(function: Function) -> Function:
    """As `torch.compiler.assume_constant_result`, which takes seconds to import the compiler."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function
