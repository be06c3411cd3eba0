import importlib

import pytest


@pytest.fixture(params=["pytorch_lightning", "lightning.pytorch"])
def package(request):
    return importlib.import_module(request.param)


@pytest.fixture(autouse=True)
def _in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def pytest_itemcollected(item):
    # Lightning's advice on workers and logging intervals is not meant for runs of a few steps.
    item.add_marker(pytest.mark.filterwarnings(r"ignore:::(pytorch_lightning|lightning)\..*"))
