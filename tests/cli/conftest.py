import logging
import os
import sys
import warnings
from unittest import mock

import pytest

from torchitl.cli import main


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Runs `torchitl` in this process, which saves its imports, and undoes its side effects."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.setattr(warnings, "formatwarning", warnings.formatwarning)
    loggers = list(map(logging.getLogger, ["pytorch_lightning", "lightning_fabric", "lightning"]))
    levels = [logger.level for logger in loggers]

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["torchitl", *map(str, arguments)])
        capsys.readouterr()
        main()
        return capsys.readouterr().out

    with mock.patch.dict(os.environ):
        yield run
    for logger, level in zip(loggers, levels, strict=True):
        logger.setLevel(level)


@pytest.fixture
def refusal(command, capsys):
    """The message with which the command stops. It is one short line."""

    def run(*arguments):
        with pytest.raises(SystemExit, match="2"):
            command(*arguments)
        (message,) = capsys.readouterr().err.split("torchitl: error: ")[1].splitlines()
        assert len(message) < 300
        return message

    return run


def pytest_itemcollected(item):
    item.add_marker(pytest.mark.filterwarnings(r"ignore:::(pytorch_lightning|lightning)\..*"))
