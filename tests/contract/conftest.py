import pytest
import torch

from tests.contract.measures import MEASURES
from tests.paths import PATHS


@pytest.fixture(params=MEASURES, ids=str)
def measure(request):
    return request.param


@pytest.fixture(params=PATHS, ids=lambda path: path.name)
def path(request, measure):
    """Each path, forced for the length of the test."""
    if not measure.kernel_sum and request.param is not PATHS[0]:
        pytest.skip("the measure is the same on all paths")
    with request.param.forced() as witness:
        request.param.calls = witness
        yield request.param


@pytest.fixture(params=[torch.float32, torch.float64], ids=["float32", "float64"])
def dtype(request):
    return request.param
