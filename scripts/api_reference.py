"""Write docs/api.md from the docstrings."""

import importlib
import inspect
import re
import textwrap
from pathlib import Path
from typing import Any

PAGE = Path(__file__).parents[1] / "docs" / "api.md"
MODULES = [
    "",
    ".functional",
    ".bandwidth",
    ".lightning",
    ".metrics",
    ".distributed",
    ".plot",
    ".estimators",
]
SECTION = re.compile(
    r"^(Args|Returns|Shape|Raises|Attributes|Examples?):\n((?:(?:    .*)?\n)+)", re.MULTILINE
)


def markdown(documented: Any) -> str:
    """A docstring with its sections as Markdown. Indented formulas are code blocks already."""

    def section(match: re.Match[str]) -> str:
        title, body = match[1], textwrap.dedent(match[2]).strip()
        if title.startswith("Example"):
            return f"```pycon\n{body}\n```\n\n"
        if title in ("Args", "Attributes"):
            return re.sub(r"^(\w[\w, ]*):", r"- `\1`:", body, flags=re.MULTILINE) + "\n\n"
        return f"**{title}:** {body}\n\n"

    return SECTION.sub(section, inspect.cleandoc(documented.__doc__) + "\n").strip()


def call(name: str, member: Any) -> str:
    signature = inspect.signature(member)
    bare = [each.replace(annotation=each.empty) for each in signature.parameters.values()]
    return name + str(signature.replace(parameters=bare, return_annotation=signature.empty))


def page() -> str:
    modules = [importlib.import_module("torchitl" + name) for name in MODULES]
    parts = [
        "# API reference",
        "`python scripts/api_reference.py` writes this page from the docstrings. The examples take "
        "`import torch` as given. [Conventions](conventions.md) hold for the measures.",
        " · ".join(f"[{each.__name__}](#{each.__name__.replace('.', '')})" for each in modules),
    ]
    for module in modules:
        parts += [f"## {module.__name__}", markdown(module)]
        for name in module.__all__:
            member = getattr(module, name)
            if not inspect.ismodule(member):
                parts += [f"### {name}", f"`{call(name, member)}`", markdown(member)]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
