"""Without a card, the Triton tests run in Triton's interpreter, and so in a process of their own:
the choice is made once, when Triton is imported."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.gpu.paths import HAS_TRITON, RUNS_TRITON, TRITON_PATHS

_HERE = Path(__file__).parent


def _python(*arguments, interpret):
    return subprocess.run(
        [sys.executable, *arguments],
        cwd=_HERE.parent.parent,
        env=os.environ | {"TRITON_INTERPRET": str(int(interpret))},
        capture_output=True,
        text=True,
    )


@pytest.mark.slow
@pytest.mark.skipif(RUNS_TRITON or not HAS_TRITON, reason="they run in this process, or nowhere")
@pytest.mark.parametrize(
    ("module", "selection"),
    [
        *(("test_contract", path.name) for path in TRITON_PATHS),
        ("test_kernels", ""),
        ("test_self_check", ""),
        ("test_settings", "triton"),
    ],
)
def test_in_the_interpreter(module, selection):
    options = "-q", "-W", "ignore::RuntimeWarning"  # NumPy warns of the infinities in padding
    run = _python("-m", "pytest", *options, _HERE / f"{module}.py", "-k", selection, interpret=True)
    assert run.returncode == 0, run.stdout + run.stderr
    assert " passed" in run.stdout


_BOTH_ENTRIES = """
import torch, torchitl
x = torch.randn(5)
for run in lambda: torchitl.MEELoss()(x, x), lambda: torchitl.functional.quadratic_entropy(x, 1.0):
    try:
        with torchitl.use_backend("triton"):
            run()
    except RuntimeError as error:
        print(error)
"""


@pytest.mark.skipif(not HAS_TRITON, reason="needs Triton")
def test_cpu_tensors_are_refused_outside_the_interpreter():
    run = _python("-c", _BOTH_ENTRIES, interpret=False)
    assert run.stdout.count("or CPU tensors if TRITON_INTERPRET=1") == 2, run.stderr


def test_the_lack_of_triton_is_named():
    run = _python("-c", f"import sys; sys.modules['triton'] = None{_BOTH_ENTRIES}", interpret=True)
    assert run.stdout.count("needs the triton package") == 2, run.stderr
