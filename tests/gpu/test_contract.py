"""Every contract test that takes a `path`, on the paths that devices take."""

import importlib
import inspect
import pkgutil

import pytest
import torch

from tests import contract
from tests.contract.conftest import dtype, measure  # noqa: F401
from tests.gpu.paths import INTERPRETED, RUNS_TRITON, TORCH_PATHS, TRITON_PATHS


def _contract_tests():
    """By name, with the fixtures that stand beside them."""
    for module in pkgutil.iter_modules(contract.__path__, "tests.contract."):
        members = vars(importlib.import_module(module.name))
        for name, test in members.items():
            parameters = inspect.signature(test).parameters if name.startswith("test_") else ()
            if "path" in parameters:
                yield from (
                    (each, members[each]) for each in [name, *parameters] if each in members
                )


globals().update(_contract_tests())


@pytest.fixture(params=TORCH_PATHS + TRITON_PATHS * RUNS_TRITON, ids=lambda path: path.name)
def path(request, measure, monkeypatch):  # noqa: F811
    if not measure.kernel_sum and not request.param.name.endswith("whole-differences"):
        pytest.skip("the measure is the same on all paths")
    in_float64 = request.node.callspec.params.get("dtype") == torch.float64
    if (measure.kernel_sum and not request.param.serves(measure)) or (
        in_float64 and request.param.witness.endswith("products.factorise")
    ):
        pytest.skip("the measure never takes this path")
    if INTERPRETED:  # where the self-check would take most of the time
        monkeypatch.setattr("torchitl.kernels.triton.self_check.prove", lambda *_: None)
    with request.param.forced() as witness:
        request.param.calls = witness
        yield request.param
