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

SHARED_MEMORY = 99 * 1024  # what a program may have on the smallest cards from sm_80 on


def _points(count, dimensions, dtype=torch.float32):
    return torch.randn(count, dimensions, dtype=dtype, requires_grad=True)


def _entropy(count, dimensions):
    return functional.quadratic_entropy(_points(count, dimensions), 1.0)


def _with_every_option(dimensions, dtype):
    """Weights, a learnable width per dimension, no diagonal, shifts, and offsets in backward."""
    sigma = torch.ones(dimensions, dtype=dtype, requires_grad=True)
    x, weights = _points(1000, dimensions, dtype), torch.rand(1000, dtype=dtype)
    return functional.renyi_entropy(x, sigma, alpha=1, weights=weights, leave_one_out=True)


JOBS = {
    "1-d": lambda: _entropy(4096, 1),
    "3-d": lambda: _entropy(4096, 3),
    "16-d": lambda: _entropy(4096, 16),
    "512-d": lambda: _entropy(1024, 512),
    "every option in 16-d": lambda: _with_every_option(16, torch.float64),
    "every option in 50-d": lambda: _with_every_option(50, torch.float32),
    "series between sets": lambda: functional.cross_information_potential(
        _points(40_000, 1), _points(40_000, 1), 1.0
    ),
    "mee": lambda: functional.mee_loss(_points(1000, 2), torch.randn(1000, 2)),
    "large mee": lambda: functional.mee_loss(_points(40_000, 1), torch.randn(40_000, 1)),
}


@functools.cache
def _binaries(job, capability):
    with compiling_for(capability) as binaries, torchitl.use_backend("triton"):
        JOBS[job]().backward()
    return binaries


@pytest.fixture(params=[80, 90], ids=lambda capability: f"sm_{capability}")
def capability(request):
    return request.param


def test_every_kernel_compiles_without_spills(capability):
    compiled = set()
    for job in JOBS:
        for binary in _binaries(job, capability):
            assert binary.stack == 0, f"{binary.name} spills in {job}"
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
def test_a_pair_costs_little_beyond_its_arithmetic(capability, dimensions):
    (binary,) = _binaries(f"{dimensions}-d", capability)
    loop = binary.loop_around("MUFU.EX2")
    assert len(loop) / loop.count("MUFU.EX2") <= 1.25 * (3 * dimensions + 3)
    assert not [opcode for opcode in loop if opcode.startswith(("SHFL", "BAR", "LDS", "STS"))]


def test_products_run_on_the_matrix_units(capability):
    _, products, _, exact_products, _ = _binaries("512-d", capability)
    assert {80: "HMMA", 90: "HGMMA"}[capability] in products.assembly
    assert "DMMA" in exact_products.assembly
