"""Compiles the launches of any code for a card that is not there, and reads the machine code."""

import contextlib
import re
import subprocess
import tempfile
from dataclasses import dataclass
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget
from triton.runtime import driver

from torchitl._core import thresholds
from torchitl.kernels import backends
from torchitl.kernels.triton import launch, self_check


@dataclass
class Binary:
    name: str
    registers: int
    stack: int  # bytes a thread; spilled registers go here
    shared: int  # bytes a program
    assembly: str

    @classmethod
    def of(cls, compiled):
        with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
            file.write(compiled.asm["cubin"])
            file.flush()
            usage = _output(triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name)
            assembly = _output(triton.knobs.nvidia.nvdisasm.path, "--print-code", file.name)
        registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
        return cls(compiled.name, registers, stack, compiled.metadata.shared, assembly)

    def loop_around(self, opcode):
        """The opcodes of the loop in which this one is densest."""
        loops = []
        for jump in re.finditer(r"BRA[^;]*`\((\.L_x_\d+)\)", self.assembly):
            body = self.assembly[self.assembly.index(f"{jump[1]}:") : jump.end()]
            loops.append(re.findall(r"\*/\s+(?:@!?U?P\d+\s+)?([A-Z][\w.]*)", body))
        return max(filter(None, loops), key=lambda loop: loop.count(opcode) / len(loop))


def _output(*command):
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


@contextlib.contextmanager
def compiling_for(capability):
    """Yields a list that gains a `Binary` per launch. Nothing runs, so results are garbage."""
    binaries = []

    def compile_only(kernel, grid):
        def warm_up(*arguments, **options):
            binaries.append(Binary.of(kernel.warmup(*arguments, grid=grid, **options)))

        return warm_up

    absent = mock.Mock()
    absent.get_current_target.return_value = GPUTarget("cuda", capability, 32)
    absent.get_current_device.return_value = f"sm_{capability}"  # the key of a kernel's own cache
    with (
        mock.patch.object(driver, "_active", absent),
        mock.patch.object(triton.JITFunction, "__getitem__", compile_only),
        mock.patch.object(launch, "INTERPRETED", True),  # lets CPU tensors through
        mock.patch.dict(backends._serving),
        mock.patch.object(self_check, "prove"),
        mock.patch.dict(
            thresholds.WHOLE_MATRIX_MAX_PAIRS, cpu=thresholds.WHOLE_MATRIX_MAX_PAIRS["gpu"]
        ),
    ):
        yield binaries
