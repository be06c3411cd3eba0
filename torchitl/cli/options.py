"""What the commands share: the options that describe a table, and how they stop."""

import argparse
import os
import sys
from typing import Any, NoReturn


def fail(message: str) -> NoReturn:
    print(f"torchitl: error: {message}", file=sys.stderr)
    sys.exit(2)


def check_output(path: str, *inputs: str | None) -> None:
    """Before the work, and not after it."""
    if os.path.isdir(path) or not os.path.isdir(os.path.dirname(path) or "."):
        fail(f"cannot write {path}: it must be a file in a folder that exists")
    if os.path.exists(path) and any(
        each and os.path.exists(each) and os.path.samefile(path, each) for each in inputs
    ):
        fail(f"{path} is an input, and would be overwritten; choose another --output")


def _flag(text: str) -> bool:
    if text.lower() not in ("true", "false"):
        raise argparse.ArgumentTypeError(f"must be true or false, got {text!r}")
    return text.lower() == "true"


_NAMES: dict[str, Any] = {"nargs": "+", "action": "extend", "metavar": "NAME"}
# By the names of `TableDataModule`'s arguments.
_COLUMN_OPTIONS: dict[str, dict[str, Any]] = {
    "targets": _NAMES | {"help": "the columns to predict"},
    "weight": {"metavar": "NAME", "help": "a column with each row's weight"},
    "categories": _NAMES | {"help": "columns to read as labels, whatever they hold"},
    "ignore": _NAMES | {"help": "columns to leave out"},
    "ignore_case": {"type": _flag, "metavar": "true|false", "help": "whether Paris is PARIS"},
    "ordered": {"action": "store_true", "help": "hold out runs of rows, as a time series needs"},
    "seed": {"type": int, "help": "of the split and of training (0)"},
}
_FILE_OPTIONS: dict[str, dict[str, Any]] = {
    "separator": {"metavar": "CHAR", "help": r"between columns (,); \t is a tab"},
    "decimal": {"metavar": "CHAR", "help": "the decimal mark (.)"},
    "thousands": {"metavar": "CHAR", "help": "the mark between groups of three digits"},
    "skip_rows": {"type": int, "metavar": "N", "help": "lines above the header (0)"},
    "encoding": {"help": "of the file's text (utf-8)"},
    "missing": _NAMES | {"metavar": "MARK", "help": "further marks for a missing number"},
}


class TableParser(argparse.ArgumentParser):
    """An option that is not given leaves no attribute, so that a config or a checkpoint sets it."""

    def __init__(self, command: str, description: str, *, trains: bool) -> None:
        super().__init__(
            f"torchitl {command}",
            description=description,
            argument_default=argparse.SUPPRESS,
            allow_abbrev=False,
        )
        for name, settings in ((_COLUMN_OPTIONS if trains else {}) | _FILE_OPTIONS).items():
            flags = ["--target"] * (name == "targets") + [
                f"--{name}",
                f"--{name.replace('_', '-')}",
            ]
            self.add_argument(*dict.fromkeys(flags), dest=name, **settings)

    def error(self, message: str) -> NoReturn:
        fail(f"{message}; see {self.prog} --help")


def table_arguments(options: argparse.Namespace) -> dict[str, Any]:
    """Those that were given, for a `TableDataModule`."""
    given = vars(options)
    return {name: given[name] for name in _COLUMN_OPTIONS | _FILE_OPTIONS if name in given}
