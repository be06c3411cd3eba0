"""Which Lightning package the classes that a command line names are built on."""

import contextlib
import os
import pkgutil
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path

import yaml

# The options and keys whose value may be a class path, or a file that holds some.
NAMING = (
    "c",
    "config",
    "class_path",
    "model",
    "data",
    "trainer",
    "callbacks",
    "logger",
    "strategy",
)


def class_paths(node: object, folder: Path, key: str) -> Iterator[str]:
    """The classes that an option's value names, in the files that it refers to too."""
    if isinstance(node, dict):
        for inner, value in node.items():
            yield from class_paths(value, folder, str(inner))
    elif isinstance(node, list):
        for item in node:
            yield from class_paths(item, folder, key)
    elif isinstance(node, str) and key.strip("-+").rpartition(".")[2] in NAMING:
        if os.path.isfile(file := folder / node):  # Path.is_file raises on long inline YAML
            yield from class_paths(yaml.safe_load(file.read_bytes()), file.parent, key)
        elif isinstance(inline := yaml.safe_load(node), (dict, list)):
            yield from class_paths(inline, folder, key)
        elif "." in node and not node.endswith((".yaml", ".yml")):
            yield node


def named_classes(arguments: list[str]) -> Iterator[type]:
    """Those on the command line or in its configs. What is wrong there is for the CLI to report."""
    words = [word for argument in arguments for word in argument.split("=", 1)]
    for option, value in pairwise(words):
        with contextlib.suppress(OSError, ImportError, AttributeError, ValueError, yaml.YAMLError):
            for path in class_paths(value, Path(), option):
                if isinstance(found := pkgutil.resolve_name(path), type):
                    yield found


def lightning_package(arguments: list[str]) -> str:
    """The package that the user's classes are built on, as a Trainer refuses those of the other."""
    for found in named_classes(arguments):
        origins = {base.__module__.partition(".")[0] for base in found.__mro__}
        if "lightning" in origins and "pytorch_lightning" not in origins:
            return "lightning.pytorch"
    return "pytorch_lightning"
