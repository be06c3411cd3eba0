"""What the commands share: the options that describe a table, and how they stop."""

import argparse
import os
import sys
from typing import Any, NoReturn


def fail(message: str) -> NoReturn:
    print(f"torchitl: error: {message}", file=sys.stderr)
    sys.exit(2)


def check_output(path: str, *inputs: str, overwrite: bool) -> None:
    """Before the work, and not after it."""
    if os.path.isdir(path) or not os.path.isdir(os.path.dirname(path) or "."):
        fail(f"cannot write {path}: it must be a file in a folder that exists")
    exists = os.path.exists(path)
    if exists and any(os.path.exists(each) and os.path.samefile(path, each) for each in inputs):
        fail(f"{path} is an input, and would be overwritten; choose another --output")
    if exists and not overwrite:
        fail(f"{path} exists; give --overwrite to replace it, or choose another --output")
    try:
        open(path, "a" if exists else "x").close()
    except OSError as error:
        fail(f"cannot write {path}: {error.strerror}")
    if not exists:
        os.remove(path)


def _seed(text: str) -> int:
    if not text.isdecimal() or int(text) >= 2**32:
        raise argparse.ArgumentTypeError(f"must be a whole number from 0 to 2^32 - 1, got {text}")
    return int(text)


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
    "seed": {"type": _seed, "help": "of the split and of training (0)"},
}
_FILE_OPTIONS: dict[str, dict[str, Any]] = {
    "separator": {"metavar": "CHAR", "help": r"between columns (,); \t is a tab"},
    "decimal": {"metavar": "CHAR", "help": "the decimal mark (.)"},
    "thousands": {"metavar": "CHAR", "help": "the mark between groups of three digits"},
    "skip_rows": {"type": int, "metavar": "N", "help": "lines above the header (0)"},
    "encoding": {"help": "of the file's text (utf-8)"},
    "missing": _NAMES | {"metavar": "MARK", "help": "further marks for a missing number"},
    "multiline": {"action": "store_true", "help": "accept cells whose lines look like rows"},
    "all_rows": {"action": "store_true", "help": "keep rows that look like totals or seen ones"},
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

    def add_output(self, description: str) -> None:
        self.add_argument("--output", metavar="FILE", help=description)
        self.add_argument(
            "--overwrite", action="store_true", default=False, help="replace it if it exists"
        )

    def parse(self, arguments: list[str]) -> tuple[str | None, argparse.Namespace, list[str]]:
        """The table, the options, and the arguments that are unknown here."""
        options, rest = self.parse_known_args(arguments)
        if rest and not rest[0].startswith("-"):
            return rest[0], options, rest[1:]
        for names in vars(options).values():  # `--target y table.csv` takes both as names
            if isinstance(names, list) and len(names) > 1 and os.path.isfile(names[-1]):
                return names.pop(), options, rest
        return None, options, rest

    def error(self, message: str) -> NoReturn:
        fail(f"{message}; see {' '.join(self.prog.split()[:2])} --help")


def table_arguments(options: argparse.Namespace) -> dict[str, Any]:
    """Those that were given, for a `TableDataModule`."""
    given = vars(options)
    return {name: given[name] for name in _COLUMN_OPTIONS | _FILE_OPTIONS if name in given}
