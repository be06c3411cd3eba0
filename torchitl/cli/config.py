"""Reading configs strictly, and saying briefly what is wrong with one."""

import functools
import re
import textwrap
from collections.abc import Iterator
from typing import Any

import jsonargparse
import yaml

from torchitl.cli.options import fail

_load_yaml = jsonargparse.get_loader("yaml")
_LONGEST_MESSAGE = 400
_PADDING = (
    "Parser key|Does not validate|Subtypes:|Errors:|Given value|Problem with given class_path"
    "|Expected a <class 'NoneType'>|Subclass types expect|a class path|a dict with"
)


class StrictYaml:
    """jsonargparse's YAML loader, but a repeated key is refused where YAML would keep the last."""

    MODE = "torchitl_yaml"

    def __init__(self) -> None:
        self.empty_keys: dict[str, None] = {}
        jsonargparse.set_loader(self.MODE, self._load, (yaml.YAMLError,))
        jsonargparse.set_dumper(
            self.MODE, functools.partial(yaml.safe_dump, sort_keys=False, allow_unicode=True)
        )

    def _load(self, text: str) -> Any:
        for mapping in _mappings(yaml.compose(text, yaml.SafeLoader), set()):
            lines: dict[str, int] = {}
            for key, value in mapping.value:
                name, line = str(key.value), key.start_mark.line + 1
                if name in lines and name != "<<":
                    fail(
                        f"the config has the key {name!r} twice, on lines {lines[name]} and {line}"
                    )
                lines[name] = line
                if value.tag.endswith(":null") and not value.value:
                    self.empty_keys[f"{name!r} on line {line} has no value"] = None
        return _load_yaml(text)


def _mappings(node: yaml.Node | None, seen: set[int]) -> Iterator[yaml.MappingNode]:
    if isinstance(node, yaml.CollectionNode) and id(node) not in seen:  # an alias repeats a node
        seen.add(id(node))
        if isinstance(node, yaml.MappingNode):
            yield node
        for child in node.value:
            yield from _mappings(child[1] if isinstance(child, tuple) else child, seen)


def shortened(message: str) -> str:
    """jsonargparse reports every type that a value is not, at every level, with the whole value."""
    if message.strip() == "Unexpected config:":
        return "the config is empty"
    lines = [line.strip(" -") for line in message.splitlines()]
    keys = re.findall(r'Parser key "([^"]+)"', message)
    causes = [line for line in lines if line and not re.match(_PADDING, line)]
    cause = "; ".join(dict.fromkeys(causes)) or lines[-1]
    cause = textwrap.shorten(re.sub(r"<class '([\w.]+)'>", r"\1", cause), _LONGEST_MESSAGE)
    return f"{keys[-1]}: {cause}" if keys else cause
