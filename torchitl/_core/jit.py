"""The one way in which this package compiles a function with numba."""

import contextlib
import functools
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
from numba.core.caching import FunctionCache
from numba.extending import overload

# Enough to vectorise a sum. `fastmath=True` would also make `isnan` false.
_REORDER = {"nsz", "arcp", "contract", "reassoc"}


def jit(function: Callable[..., Any], *, fastmath: Any = False) -> Callable[..., Any]:
    """Compile on first call, release the GIL, and cache on disk where there is a place to."""
    # numba watches only the function's own file. Its cache is named after the function, so a
    # digest in the name also catches edits to helpers and constants, beside it and one folder up.
    function.__qualname__ += f"_{_digest(Path(function.__code__.co_filename).parent):08x}"
    compiled = numba.njit(
        function, nogil=True, error_model="numpy", fastmath=fastmath, no_cfunc_wrapper=True
    )
    with contextlib.suppress(RuntimeError):  # raised when no folder is writable
        compiled._cache = FunctionCache(function)
        compiled._cache._cache_file = _LabelledEntries(compiled._cache._cache_file)
    return compiled


def jit_reordered(function: Callable[..., Any]) -> Callable[..., Any]:
    """As `jit`, and let the compiler reorder floating-point sums."""
    return jit(function, fastmath=_REORDER)


def jit_helper(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile a function that only compiled functions call. It is cached as a part of them."""
    return numba.njit(
        function,
        error_model="numpy",
        forceinline=True,
        no_cpython_wrapper=True,
        no_cfunc_wrapper=True,
    )


def jit_optional(function: Callable[..., Any]) -> Callable[..., Any]:
    """As `jit_helper`, but with None as its first argument the function returns None.

    That is settled by type. Written as a branch, the result would be an optional, and the code
    that depends on it could not be compiled away.
    """
    helper = jit_helper(function)

    def select(*kinds):  # type: ignore[no-untyped-def]  # noqa: ANN002, ANN202
        absent = isinstance(kinds[0], numba.types.NoneType)
        return (lambda *kinds: None) if absent else (lambda *kinds: helper(*kinds))

    overload(function, jit_options={"forceinline": True})(select)
    return function


class _LabelledEntries:
    """numba numbers its cache files without a lock. Two processes that compile at once can take
    one number for two signatures, and later ones would run the wrong code. So each file says what
    it holds."""

    def __init__(self, files: Any) -> None:
        self._files = files

    def save(self, key: object, code: object) -> None:
        with contextlib.suppress(OSError):  # a full disk must not end a run
            self._files.save(key, (key, code))

    def load(self, key: object) -> object:
        label, code = self._files.load(key) or (None, None)
        return code if label == key else None


@functools.cache
def _digest(folder: Path) -> int:
    root = next((each for each in folder.parents if each.name in ("numba", "estimators")), folder)
    paths = sorted({*root.rglob("*.py"), *root.parent.glob("*.py"), Path(__file__)})
    return zlib.crc32(b"".join(path.read_bytes() for path in paths))
