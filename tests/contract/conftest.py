import collections

import pytest
import torch

from tests.contract.measures import MEASURES, Measure
from tests.paths import PATHS

_STRIDE = 9


@pytest.fixture(params=MEASURES, ids=str)
def measure(request):
    return request.param


@pytest.fixture(params=PATHS, ids=lambda path: path.name)
def path(request, measure):
    """Each path, forced for the length of the test."""
    with request.param.forced() as witness:
        request.param.calls = witness
        yield request.param


@pytest.fixture(params=[torch.float32, torch.float64], ids=["float32", "float64"])
def dtype(request):
    return request.param


def pytest_collection_modifyitems(config, items):
    """Drop the pairs of path and measure that never meet. Unless asked for all, thin out the rest.

    Each case of a test then keeps every n-th measure, from a different start each time, so every
    case runs, and every measure still meets every path.
    """
    cases, dropped = collections.defaultdict(list), set()
    for item in items:
        options = getattr(getattr(item, "callspec", None), "params", {})
        if isinstance(options.get("measure"), Measure) and "contract" in item.nodeid:
            path = options.get("path")
            if path in PATHS[1:] and not path.serves(options["measure"]):
                dropped.add(item)
            else:
                others = [repr(value) for name, value in options.items() if name != "measure"]
                cases[item.path, item.originalname, *others].append(item)
    if not (config.getoption("--full") or config.getoption("keyword")):
        for start, case in enumerate(cases.values()):
            dropped |= set(case) - set(case[start % min(_STRIDE, len(case)) :: _STRIDE])
    config.hook.pytest_deselected(items=list(dropped))
    items[:] = [item for item in items if item not in dropped]
