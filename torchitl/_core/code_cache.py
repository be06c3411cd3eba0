"""Compiled code on disk, in place of numba's own files.

numba's cache misses edits to a helper in another file, trusts damaged files, and numbers its files
without a lock, so that two processes can mix up their code. Here a file is named after everything
that went into it, and starts with its checksum.
"""

import contextlib
import functools
import hashlib
import inspect
import os
import pickle
import sys
import uuid
from collections.abc import Iterator
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

from torchitl._core import private

_CHECKSUM_BYTES = 32


class CodeCache:
    """The files of one function. A key holds the arguments' types and the processor."""

    def __init__(self, folder: str, function: Any, settings: object) -> None:
        self._folder, self._function, self._settings = Path(folder), function, settings

    def load(self, key: object) -> object:
        try:
            stored = self._path(key).read_bytes()
        except OSError:
            return None
        checksum, code = stored[:_CHECKSUM_BYTES], stored[_CHECKSUM_BYTES:]
        return pickle.loads(code) if checksum == hashlib.sha256(code).digest() else None

    def save(self, key: object, compiled: object) -> None:
        code, draft = private.dumps(compiled), self._folder / f"{uuid.uuid4().hex}.tmp"
        with contextlib.suppress(OSError):  # a full disk must not end a run
            try:
                draft.write_bytes(hashlib.sha256(code).digest() + code)
                os.replace(draft, self._path(key))
            finally:
                draft.unlink(missing_ok=True)

    def _path(self, key: object) -> Path:
        identity = repr((self._source, self._settings, sys.implementation.cache_tag, key))
        digest = hashlib.sha256(identity.encode()).hexdigest()[:32]
        return self._folder / f"{self._function.__name__}.{digest}.nbc"

    @functools.cached_property
    def _source(self) -> list[object]:
        """Taken on first use, when the helpers further down its file exist."""
        return list(_ingredients(self._function, self._function.__module__.split(".")[0], set()))


def _ingredients(value: Any, package: str, seen: set[int]) -> Iterator[object]:
    """The bytecode and constants that compiled code can reach from a value, within a package."""
    parts: list[Any] = []
    if isinstance(value, (int, float, str, np.generic)) or value is None:
        yield value
    elif isinstance(value, np.ndarray):
        yield value.dtype.str, value.shape, value.tobytes()
    elif isinstance(value, (tuple, set, frozenset)):
        yield len(value)
        parts = list(value) if isinstance(value, tuple) else sorted(value, key=repr)
    elif isinstance(value, CodeType):
        yield value.co_code, value.co_names, value.co_varnames
        parts = list(value.co_consts)
    else:
        yield getattr(value, "__module__", None), getattr(value, "__name__", None)
        if _is_of(package, getattr(value, "__module__", None)) and id(value) not in seen:
            seen.add(id(value))
            parts = _parts_of(value, package)
    for part in parts:
        yield from _ingredients(part, package, seen)


def _parts_of(value: Any, package: str) -> list[Any]:
    if isinstance(value, type):  # its methods, and its module's functions, which define operators
        members = *vars(value).values(), *vars(sys.modules[value.__module__]).values()
        return [each for each in members if isinstance(each, FunctionType)]
    function = inspect.unwrap(value)
    if not isinstance(function, FunctionType):
        return []
    names, scope = _names_in(function.__code__), function.__globals__
    used = [scope[name] for name in names if name in scope]
    modules = [m for m in used if isinstance(m, ModuleType) and _is_of(package, m.__name__)]
    return [
        function.__code__,
        function.__defaults__,
        *sorted(getattr(value, "targetoptions", {}).items()),
        *(cell.cell_contents for cell in function.__closure__ or ()),
        *used,
        *(vars(module)[name] for module in modules for name in names if name in vars(module)),
    ]


def _names_in(code: CodeType) -> list[str]:
    nested = [each for each in code.co_consts if isinstance(each, CodeType)]
    return [*code.co_names, *(name for each in nested for name in _names_in(each))]


def _is_of(package: str, module: str | None) -> bool:
    return module is not None and module.split(".")[0] == package
