"""Thins out the contract on the Triton paths, where the interpreter would take half an hour.

Each contract test keeps every n-th measure, from a different start each time, so every test and
every measure still meets every path. CONTRACT_STRIDE sets n; 1 runs all, as is usual on a card.
"""

import collections
import os

import pytest
import torch

from tests.gpu.paths import INTERPRETED

_STRIDE = int(os.environ.get("CONTRACT_STRIDE", 17 if INTERPRETED else 1))


def pytest_collection_modifyitems(config, items):
    groups = collections.defaultdict(list)
    for item in items:
        options = getattr(getattr(item, "callspec", None), "params", {})
        path = options.get("path")
        if getattr(path, "backend", None) == "triton" and "measure" in options:
            others = [repr(value) for name, value in options.items() if name != "measure"]
            groups[path.name, item.originalname, *others].append(item)
    dropped = {
        item
        for start, (_, group) in enumerate(sorted(groups.items(), key=lambda entry: entry[0][0]))
        for index, item in enumerate(group)
        if (index + start) % min(_STRIDE, len(group))
    }
    config.hook.pytest_deselected(items=list(dropped))
    items[:] = [item for item in items if item not in dropped]


@pytest.fixture
def deterministic():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)
