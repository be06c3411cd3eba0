"""Compiled code on disk is the right code, or is compiled again."""

import errno
import importlib
import shutil
import sys
from unittest import mock

import numba
import numpy as np
import pytest

from tests.processes import PACKAGE, linux_only, output_of, start


@pytest.mark.slow
def test_two_processes_compile_at_once_and_a_third_uses_their_cache(tmp_path):
    code = """
        from torchitl.kernels.numba.direct.sweeps import add_moments
        value = torchitl.functional.quadratic_entropy(torch.tensor([0, 0.5, 3]), 1.0)
        print(f"{value:.5f}", sum(add_moments.stats.cache_hits.values()))
    """
    racing = [start(code, NUMBA_CACHE_DIR=str(tmp_path)) for _ in range(2)]
    assert [output_of(process).split()[0] for process in racing] == ["1.75638"] * 2
    assert output_of(start(code, NUMBA_CACHE_DIR=str(tmp_path))) == "1.75638 1"


@pytest.fixture
def sources(tmp_path, monkeypatch):
    """A package whose function takes a constant and a helper from sibling folders."""
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.syspath_prepend(tmp_path)
    files = {
        "a/main.py": "from cached.b import helpers\n"
        "@jit\ndef scaled(values): return helpers.times(values[0])\n",
        "b/helpers.py": "from cached.c.numbers import FACTOR\n"
        "@jit_helper\ndef times(value): return value * FACTOR\n",
        "c/numbers.py": "FACTOR = 2\nUNUSED = 5\n",
    }
    for name, text in files.items():
        path = tmp_path / "cached" / name
        path.parent.mkdir(parents=True)
        path.write_text("from torchitl._core.jit import jit, jit_helper\n" + text)
    return tmp_path / "cached"


def _run(dtype=np.float64):
    """The result and the count of cache hits, as a new process would get them."""
    for name in [name for name in sys.modules if name.split(".")[0] == "cached"]:
        del sys.modules[name]
    scaled = importlib.import_module("cached.a.main").scaled
    return scaled(np.full(4, 1.5, dtype)), sum(scaled.stats.cache_hits.values())


def test_each_signature_keeps_its_own_code(sources):
    assert [_run(dtype) for dtype in (np.float32, np.float64) * 2] == [(3, 0)] * 2 + [(3, 1)] * 2


@pytest.mark.parametrize(
    ("file", "old", "new", "expected"),
    [
        ("c/numbers.py", "FACTOR = 2", "FACTOR = 4", (6, 0)),
        ("b/helpers.py", "value * FACTOR", "value + FACTOR", (3.5, 0)),
        ("c/numbers.py", "UNUSED = 5", "UNUSED = 6", (3, 1)),
        ("a/main.py", "@jit\n", "# a comment\n@jit\n", (3, 1)),
    ],
)
def test_just_the_edits_that_matter_compile_again(sources, file, old, new, expected):
    _run()
    (sources / file).write_text((sources / file).read_text().replace(old, new))
    assert _run() == expected


@pytest.mark.parametrize(
    "damage",
    [lambda data: b"", lambda data: data[:-99], lambda data: data[:999] + bytes(999) + data[1998:]],
    ids=["empty", "truncated", "zeros inside"],
)
def test_a_damaged_file_is_compiled_again_and_mended(sources, damage):
    _run()
    (file,) = (path for path in (sources.parent / "cache").rglob("*") if path.is_file())
    file.write_bytes(damage(file.read_bytes()))
    assert [_run(), _run()] == [(3, 0), (3, 1)]


def test_a_full_disk_costs_only_the_cache(sources):
    with mock.patch("os.replace", side_effect=OSError(errno.ENOSPC, "No space left on device")):
        assert _run() == (3, 0)
    assert not [path for path in (sources.parent / "cache").rglob("*") if path.is_file()]


def test_a_change_in_numbas_cache_costs_only_the_cache(sources, monkeypatch):
    monkeypatch.delattr("numba.core.caching.FunctionCache")
    with pytest.warns(RuntimeWarning, match="compiles anew"):
        assert [_run(), _run()] == [(3, 0), (3, 0)]


@pytest.mark.slow
@linux_only
def test_works_with_nowhere_to_cache(tmp_path):
    shutil.copytree(PACKAGE, tmp_path / "torchitl", ignore=shutil.ignore_patterns("__pycache__"))
    for folder in [path.parent for path in tmp_path.rglob("__init__.py")]:
        (folder / "__pycache__").touch()  # a file in the way stops even root
    code = "print(torchitl.__file__, f'{torchitl.MEELoss()(torch.zeros(3), torch.ones(3)):.3f}')"
    process = start(
        code, tmp_path, HOME="/dev/null", XDG_CACHE_HOME="/dev/null", NUMBA_CACHE_DIR=""
    )
    assert output_of(process) == f"{tmp_path}/torchitl/__init__.py 1.000"
