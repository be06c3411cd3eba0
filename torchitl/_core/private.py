"""The private names of torch and numba that this package uses. `pipeline` subclasses some.

Should torch drop one, a cautious answer stands in for it, which costs speed and memory but changes
no result. Should numba, its code goes uncached or fails to load; torch then serves the measures.
"""

import contextlib
import pkgutil
import warnings
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch.autograd import forward_ad

from torchitl._core.interrupts import uninterrupted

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
_transforms = _find("torch._C:_functorch.get_interpreter_stack", None)
_exclude_dispatch_key = _find(
    "torch._C:_SetExcludeDispatchKeyGuard", lambda *_: contextlib.nullcontext()
)
_find("torch.autograd.forward_ad:_current_level", None)  # it changes, so it is read on each call

TORCH_LIBRARY = _find("torch._C:__file__", None)
from_capsule = _find("torch._C:_from_dlpack", torch.from_dlpack)
is_legacy_batched = _find("torch._C:_functorch.is_legacy_batchedtensor", _yes)
saved_tensor_hooks = _find("torch._C:_autograd._top_saved_tensors_default_hooks", _yes)


def is_transformed() -> bool:
    """Whether `torch.func` or forward-mode autograd is active. They can follow only plain torch."""
    return _functorch_is_active() or getattr(forward_ad, "_current_level", 0) >= 0


def is_functionalised() -> bool:
    """Whether `torch.func.functionalize` is active."""
    return not _transforms or any(
        each.key().name == "Functionalize" for each in _transforms() or ()
    )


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
    with (
        _exclude_dispatch_key(torch.DispatchKey.AutogradFunctionality, False),
        _exclude_dispatch_key(torch.DispatchKey.ADInplaceOrView, False),
        torch.enable_grad(),
    ):
        yield


def constant_to_compiler(function: Function) -> Function:
    """As `torch.compiler.assume_constant_result`, which takes seconds to import the compiler."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


_NUMBA_NAMES = {
    "Compiler": "numba.core.compiler:Compiler",
    "JITCodeLibrary": "numba.core.codegen:JITCodeLibrary",
    "FunctionCache": "numba.core.caching:FunctionCache",
    "cgutils": "numba.core.cgutils:",
    "cpu_target": "numba.core.registry:cpu_target",
    "dumps": "numba.core.serialize:dumps",
    "ir": "numba.core.ir:",
    "passes": "numba.core.compiler_machinery:",
    "populate_array": "numba.np.arrayobj:populate_array",
    "trailing_zeros": "numba.cpython.unsafe.numbers:trailing_zeros",
}


def __getattr__(name: str) -> Any:
    """numba's names are looked up on first use, as it loads slowly."""
    if name not in _NUMBA_NAMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    with uninterrupted():
        return pkgutil.resolve_name(_NUMBA_NAMES[name])


def target_features() -> list[str]:
    """Of the processor that numba compiles for, such as "+avx". They are part of its cache keys."""
    return __getattr__("cpu_target").target_context.codegen().magic_tuple()[2].split(",")


def set_code_cache(dispatcher: Any, files_in: Callable[[str], Any]) -> None:
    """Cache a numba function in files of our own, within the folder that numba chooses."""
    try:
        cache, _ = __getattr__("FunctionCache")(dispatcher.py_func), __getattr__("dumps")
        del cache._cache_file, dispatcher._cache  # this raises if they were renamed
    except (AttributeError, ImportError):
        message = "this release of numba is unknown to torchitl, which compiles anew in each run"
        warnings.warn(message, RuntimeWarning, stacklevel=1)
    else:
        cache._cache_file, dispatcher._cache = files_in(cache.cache_path), cache
