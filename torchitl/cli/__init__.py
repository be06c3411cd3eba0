"""The `torchitl` command. Its parts are imported late, as some need packages of the `cli` extra."""

import codecs
import importlib.util
import locale
import os
import subprocess
import sys

from torchitl import __version__

_USAGE = """\
usage: torchitl COMMAND [TABLE] [options]

  torchitl compare table.csv --target y           does MEE help on this table?
  torchitl fit table.csv --target y               train a model on it
  torchitl test [new.csv] --ckpt_path CKPT        its errors, on held-out rows or a new table
  torchitl predict [new.csv] --ckpt_path CKPT     write a table with its predictions
  torchitl fit --config run.yaml                  any LightningModule; also validate, test, predict

Give a command --help for its options."""
_TRAINER_COMMANDS = ("fit", "validate", "test", "predict")


def main() -> None:
    arguments = sys.argv[1:]
    if arguments in ([], ["-h"], ["--help"], ["--version"]):
        print(__version__ if arguments == ["--version"] else _USAGE)
        return
    for package in ("jsonargparse", "pandas", "matplotlib"):
        if importlib.util.find_spec(package) is None:
            sys.exit(f"torchitl: error: the command needs {package}: pip install 'torchitl[cli]'")
    if codecs.lookup(locale.getpreferredencoding(False)).name != "utf-8":
        # YAML is UTF-8, but jsonargparse reads it in the locale's encoding.
        command = [sys.executable, "-m", "torchitl", *arguments]
        sys.exit(subprocess.call(command, env=os.environ | {"PYTHONUTF8": "1"}))
    sys.path.insert(0, os.getcwd())  # as under `python -m`, for the user's own classes

    from torchitl.cli import compare, training
    from torchitl.cli.options import fail
    from torchitl.lightning.table import TableError

    try:
        if arguments[0] == "compare":
            compare.run(arguments[1:])
        elif arguments[0] in _TRAINER_COMMANDS or arguments[0].startswith("-"):
            training.run(arguments)
        else:
            fail(f"{arguments[0]!r} is no command\n{_USAGE}")
    except TableError as error:
        fail(str(error))
