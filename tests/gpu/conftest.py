"""Thins out the contract on the devices' paths, where the interpreter would take half an hour.

Each contract test keeps every n-th measure, from a different start each time, so every test and
every measure still meets every path. CONTRACT_STRIDE sets n; 1 runs all, as is usual on a card.
"""

import collections
import os

import pytest
import torch

from tests.gpu.paths import DEVICE, TORCH_PATHS, TRITON_PATHS


def _stride(config, path):
    if DEVICE == "cuda":
        return 1
    return 5 if path.backend == "torch" and config.getoption("--full") else 17


def pytest_collection_modifyitems(config, items):
    strides = {
        path.name: int(os.environ.get("CONTRACT_STRIDE", _stride(config, path)))
        for path in TORCH_PATHS + TRITON_PATHS
    }
    groups = collections.defaultdict(list)
    for item in items:
        options = getattr(getattr(item, "callspec", None), "params", {})
        path = options.get("path")
        if getattr(path, "name", None) in strides and "measure" in options:
            others = [repr(value) for name, value in options.items() if name != "measure"]
            groups[path.name, item.originalname, *others].append(item)
    dropped = {
        item
        for start, (key, group) in enumerate(sorted(groups.items(), key=lambda entry: entry[0][0]))
        for index, item in enumerate(group)
        if (index + start) % min(strides[key[0]], len(group))
    }
    config.hook.pytest_deselected(items=list(dropped))
    items[:] = [item for item in items if item not in dropped]


@pytest.fixture
def deterministic():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)
