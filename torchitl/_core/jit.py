"""The one way in which this package compiles a function with numba."""

import contextlib
import gc
from collections.abc import Callable, Iterator
from typing import Any

from torchitl._core import private
from torchitl._core.code_cache import CodeCache
from torchitl._core.interrupts import uninterrupted

with uninterrupted():
    import numba
    from numba.extending import overload

    from torchitl._core.pipeline import HelperPipeline, Pipeline

# Enough to vectorise a sum. `fastmath=True` would also make `isnan` false.
_REORDER = {"nsz", "arcp", "contract", "reassoc"}
_INLINED = {
    "forceinline": True,
    "no_cpython_wrapper": True,
    "pipeline_class": HelperPipeline,
}


def jit(function: Callable[..., Any], *, fastmath: Any = False) -> Callable[..., Any]:
    """Compile on first call, release the GIL, and cache on disk where there is a place to."""
    compiled = _njit(function, nogil=True, fastmath=fastmath, pipeline_class=Pipeline)
    compiled.compile = uninterrupted()(_without_collection()(compiled.compile))
    settings = numba.__version__, numba.config.BOUNDSCHECK
    with contextlib.suppress(RuntimeError):  # raised when no folder is writable
        private.set_code_cache(compiled, lambda folder: CodeCache(folder, compiled, settings))
    return compiled


def jit_reordered(function: Callable[..., Any]) -> Callable[..., Any]:
    """As `jit`, and let the compiler reorder floating-point sums."""
    return jit(function, fastmath=_REORDER)


def not_unrolled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Put below `jit`, it saves a quarter of LLVM's time. It suits a function that has no inner
    loop of a constant length, which must be unrolled for the loop around it to be vectorised."""
    function.unrolled = False  # type: ignore[attr-defined]
    return function


def jit_helper(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile a function that only compiled functions call. It is cached as a part of them.

    Its sums may be reordered if its first caller's may, so all its callers must agree on that.
    """
    return _njit(function, **_INLINED)


def jit_subroutine(function: Callable[..., Any]) -> Callable[..., Any]:
    """As `jit_helper` with sums that may be reordered, for one too long to inline at each call."""
    return _njit(function, fastmath=_REORDER, **_INLINED | {"forceinline": False})


def jit_optional(function: Callable[..., Any]) -> Callable[..., Any]:
    """As `jit_helper`, but with None as its first argument the function returns None.

    That is settled by type. Written as a branch, the result would be an optional, and the code
    that depends on it could not be compiled away.
    """
    helper = jit_helper(function)

    def select(*kinds):  # type: ignore[no-untyped-def]  # noqa: ANN002, ANN202
        absent = isinstance(kinds[0], numba.types.NoneType)
        return (lambda *kinds: None) if absent else (lambda *kinds: helper(*kinds))

    overload(function, jit_options=_INLINED)(select)
    return function


@contextlib.contextmanager
def _without_collection() -> Iterator[None]:
    """The compiler's many small objects would have the collector scan all of torch's, often."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@uninterrupted()
def _njit(function: Callable[..., Any], **options: Any) -> Any:
    compiled = numba.njit(function, error_model="numpy", no_cfunc_wrapper=True, **options)
    # A constant argument would get its own copy, though LLVM sees it anyway after inlining.
    template = compiled.get_call_template
    compiled.get_call_template = lambda kinds, named: template(
        tuple(map(numba.types.unliteral, kinds)), named
    )
    return compiled
