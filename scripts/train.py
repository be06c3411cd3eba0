"""Train, validate, test or predict from YAML files, with any LightningModule and DataModule.

    python scripts/train.py fit --config configs/mee.yaml --trainer.max_epochs 5

Class paths are looked up in the working directory too.
"""

import codecs
import locale
import os
import pkgutil
import subprocess
import sys
from collections.abc import Iterator
from importlib import import_module
from itertools import pairwise
from pathlib import Path

import yaml


def class_paths(node: object) -> Iterator[str]:
    """The classes that a config names."""
    if isinstance(node, dict):
        for key, value in node.items():
            if key in ("class_path", "model", "data") and isinstance(value, str):
                yield value
            else:
                yield from class_paths(value)
    elif isinstance(node, list):
        for item in node:
            yield from class_paths(item)


def named_classes(arguments: list[str]) -> Iterator[type]:
    """Those on the command line or in its configs. What is wrong there is for the CLI to report."""
    words = [word for argument in arguments for word in argument.split("=", 1)]
    for option, value in pairwise(words):
        if option not in ("-c", "--config", "--model", "--data"):
            continue
        try:
            config = yaml.safe_load(Path(value).read_bytes() if Path(value).is_file() else value)
            for path in class_paths({"model": config}):
                if "." in path and isinstance(found := pkgutil.resolve_name(path), type):
                    yield found
        except (OSError, ImportError, AttributeError, ValueError, yaml.YAMLError):
            continue


def lightning_package(arguments: list[str]) -> str:
    """The package that the user's classes are built on, as a Trainer refuses those of the other."""
    for found in named_classes(arguments):
        origins = {base.__module__.partition(".")[0] for base in found.__mro__}
        if "lightning" in origins and "pytorch_lightning" not in origins:
            return "lightning.pytorch"
    return "pytorch_lightning"


def main() -> None:
    if codecs.lookup(locale.getpreferredencoding(False)).name != "utf-8":
        # YAML is UTF-8, but jsonargparse reads it in the locale's encoding.
        command = [sys.executable, "-X", "utf8", *sys.argv]
        sys.exit(subprocess.call(command, env=os.environ | {"PYTHONUTF8": "1"}))
    sys.path.append(str(Path.cwd()))
    import_module("torchitl.lightning")  # so that its classes can be given by their short names
    import_module(f"{lightning_package(sys.argv[1:])}.cli").LightningCLI()


if __name__ == "__main__":
    main()
