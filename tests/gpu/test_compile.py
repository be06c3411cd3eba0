"""Every kernel compiles for A100 and H100 cards, and the machine code is what the design needs."""

import functools
import importlib
import pkgutil

import pytest
import torch

from tests.gpu.paths import HAS_TRITON, INTERPRETED

if INTERPRETED or not HAS_TRITON:
    pytest.skip("needs Triton's compiler", allow_module_level=True)

import triton

import torchitl
from tests.gpu.compiler import compiling_for
from torchitl import functional
from torchitl.kernels import triton as gpu

pytestmark = pytest.mark.slow

SHARED_MEMORY = 99 * 1024  # what a program may have on the smallest cards from sm_80 on
SPILLED_BYTES = 320


def _points(*shape):
    return torch.randn(shape, requires_grad=True)


def _entropy(count, dimensions):
    return functional.quadratic_entropy(_points(count, dimensions), 1.0)


JOBS = {
    "1-d": lambda: _entropy(4096, 1),
    "3-d": lambda: _entropy(4096, 3),
    "16-d": lambda: _entropy(4096, 16),
    "512-d": lambda: torchitl.EntropyLoss()(_points(1024, 512)),
    "series": lambda: functional.cross_information_potential(
        _points(40_000, 1), torch.randn(40_000, 1), 1.0
    ),
    "default width": lambda: torchitl.bandwidth.robust_rms(_points(256, 16)),
    "two sets": lambda: functional.cs_divergence(_points(64, 8), _points(64, 8), 1.0),
    "two variables": lambda: functional.hsic(_points(64, 8), _points(64, 8), 1.0),
    "mee": lambda: functional.mee_loss(
        _points(1000, 2), torch.randn(1000, 2), weights=torch.rand(1000, 2)
    ),
}


@functools.cache
def _binaries(job, capability):
    with compiling_for(capability) as binaries, torchitl.use_backend("triton"):
        JOBS[job]().backward()
    return {binary.name: binary for binary in binaries}


def test_every_kernel_compiles_and_fits():
    compiled = set()
    for job, capability in [*((job, 80) for job in JOBS), ("512-d", 90)]:
        for binary in _binaries(job, capability).values():
            assert binary.stack <= SPILLED_BYTES, f"{binary.name} spills in {job}"
            assert binary.shared <= SHARED_MEMORY, f"{binary.name} in {job}"
            compiled.add(binary.name)

    modules = pkgutil.iter_modules(gpu.__path__, f"{gpu.__name__}.")
    functions = {
        value.__name__: value.src.partition("\n")[2]
        for module in modules
        for value in vars(importlib.import_module(module.name)).values()
        if isinstance(value, triton.JITFunction)
    }
    bodies = "".join(functions.values())
    assert compiled == {name for name in functions if f"{name}(" not in bodies}


@pytest.mark.parametrize("dimensions", [1, 3, 16])
def test_a_pair_costs_little_beyond_its_arithmetic(dimensions):
    loop = _binaries(f"{dimensions}-d", 80)["_sum_in_registers"].loop_around("MUFU.EX2")
    assert len(loop) / loop.count("MUFU.EX2") <= 1.25 * (3 * dimensions + 3)
    assert not [opcode for opcode in loop if opcode.startswith(("SHFL", "BAR", "LDS", "STS"))]


@pytest.mark.parametrize(("capability", "opcode"), [(80, "HMMA"), (90, "HGMMA")])
def test_products_run_on_the_matrix_units(capability, opcode):
    for name in ("_exponents_by_products", "_moments_by_products"):
        assert opcode in _binaries("512-d", capability)[name].assembly
