"""Every contract test that takes a `path`, on the paths that devices take."""

import importlib
import inspect
import pkgutil

import pytest

from tests import contract
from tests.contract.conftest import dtype, measure  # noqa: F401
from tests.gpu.paths import RUNS_TRITON, TORCH_PATHS, TRITON_PATHS

for _module in pkgutil.iter_modules(contract.__path__, "tests.contract."):
    for _name, _test in vars(importlib.import_module(_module.name)).items():
        if _name.startswith("test_") and "path" in inspect.signature(_test).parameters:
            globals()[_name] = _test
del _test

from tests.contract.test_modes import small  # noqa: E402, F401


@pytest.fixture(params=TORCH_PATHS + TRITON_PATHS * RUNS_TRITON, ids=lambda path: path.name)
def path(request, measure):  # noqa: F811
    if not measure.kernel_sum and request.param is not TORCH_PATHS[0]:
        pytest.skip("the measure is the same on all paths")
    with request.param.forced() as witness:
        request.param.calls = witness
        yield request.param
