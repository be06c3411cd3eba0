"""Set-up shared by the tests and the docstring examples."""

import importlib.util
from typing import Any

import pytest
import torch

collect_ignore = [] if importlib.util.find_spec("triton") else ["torchitl/kernels/triton"]


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--full", action="store_true", help="also run the tests that are marked slow")


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    if not config.getoption("--full"):
        slow = {item for item in items if item.get_closest_marker("slow")}
        config.hook.pytest_deselected(items=list(slow))
        items[:] = [item for item in items if item not in slow]


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "slow: runs only with --full")
    # Otherwise the torch back end would pass the tests of one that is broken.
    config.addinivalue_line("filterwarnings", "error::torchitl.kernels.backends.BackendWarning")


@pytest.fixture(autouse=True)
def _seeded(doctest_namespace: dict[str, Any]) -> None:
    doctest_namespace["torch"] = torch
    torch.manual_seed(0)
    torch.set_num_threads(1)  # the tests run in one process per core
