"""Code run in a fresh Python process, which has imported torch and torchitl."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

import torchitl

PACKAGE = Path(torchitl.__file__).parent
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc, or forks")


def start(code, cwd=None, **environment):
    command = [sys.executable, "-c", "import torch, torchitl\n" + textwrap.dedent(code)]
    return subprocess.Popen(
        command, cwd=cwd, env=os.environ | environment, stdout=subprocess.PIPE, text=True
    )


def output_of(process):
    output, _ = process.communicate(timeout=600)
    assert process.returncode == 0
    return output.strip()
