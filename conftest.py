"""Set-up shared by the tests and the docstring examples."""

import importlib.util
from typing import Any

import pytest
import torch

collect_ignore = [] if importlib.util.find_spec("triton") else ["torchitl/kernels/triton"]


def pytest_configure(config: pytest.Config) -> None:
    # Otherwise the torch back end would pass the tests of one that is broken.
    config.addinivalue_line("filterwarnings", "error::torchitl.kernels.backends.BackendWarning")


@pytest.fixture(autouse=True)
def _seeded(doctest_namespace: dict[str, Any]) -> None:
    doctest_namespace["torch"] = torch
    torch.manual_seed(0)
    torch.set_num_threads(1)  # the tests run in one process per core
