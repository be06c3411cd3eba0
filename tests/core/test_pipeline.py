"""Compiled code frees what it allocates, and does not depend on the order of calls."""

import importlib
import inspect

import pytest
from numba.extending import is_jitted

from tests.processes import PACKAGE, output_of, start
from torchitl._core.code_cache import _names_in

_CODE = """
    import numpy as np
    from numba.core.runtime import rtsys
    from torchitl._core.jit import jit, jit_helper

    @jit_helper
    def borrowed(values):
        pair = values[0], values[1:]
        return pair[0][1] + pair[1][0, 1]

    @jit_helper
    def view(values):
        return values[1]

    @jit_helper
    def picked(values, rows):
        return values[rows][0, 1]

    @jit_helper
    def shifted(row):
        row[1:] = row[:-1]

    @jit_helper
    def listed(count):
        return len([k for k in range(count)])

    def total(given, rows):
        values = given.copy()
        row = view(values)
        found = borrowed(values) + picked(values, rows) + listed(4)
        shifted(row)
        return found + row[2]

    found = jit(total)(np.arange(6.0).reshape(2, 3), np.array([1]))
    counts = rtsys.get_allocation_stats()
    print(found, counts.alloc > 0, counts.alloc - counts.free)
"""


@pytest.mark.slow
def test_every_array_is_freed_once(tmp_path):
    process = start(_CODE, NUMBA_NRT_STATS="1", NUMBA_CACHE_DIR=str(tmp_path))
    assert output_of(process) == "17.0 True 0"


def _helpers_of(compiled):
    names, scope = _names_in(compiled.py_func.__code__), compiled.py_func.__globals__
    scopes = [scope, *(vars(scope[name]) for name in names if inspect.ismodule(scope.get(name)))]
    for used in (each[name] for each in scopes for name in names if name in each):
        if is_jitted(used) and "fastmath" not in used.targetoptions:
            yield from (used, *_helpers_of(used))


def test_the_callers_of_a_helper_agree_on_reordering():
    helpers = {False: set(), True: set()}
    for path in PACKAGE.rglob("*.py"):
        if "_core.jit import" in path.read_text("utf-8"):
            name = ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts)
            for each in filter(is_jitted, vars(importlib.import_module(name)).values()):
                if "fastmath" in each.targetoptions:
                    helpers[bool(each.targetoptions["fastmath"])].update(_helpers_of(each))
    assert all(helpers.values())
    assert not helpers[False] & helpers[True]
