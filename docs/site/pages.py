"""A Sphinx extension that lets the pages stay plain Markdown, and the examples plain Python."""

import ast
import re

from sphinx.application import Sphinx

# The pages whose lists of links make up the site's navigation.
_CONTENTS = ("docs/index", "docs/api", "docs/examples")
_LISTED_LINK = re.compile(r"^[-|] \[([^\]]+)\]\(([^)]+)\.\w+\)", re.MULTILINE)


def setup(app: Sphinx) -> None:
    app.connect("source-read", _as_myst)


def _as_myst(app: Sphinx, name: str, source: list[str]) -> None:
    if name in _CONTENTS:
        source[0] += "".join(map(_navigation, re.split(r"^(?=## )", source[0], flags=re.MULTILINE)))
    elif name.startswith("examples/"):
        source[0] = _example_page(name.removeprefix("examples/"), source[0])


def _navigation(section: str) -> str:
    entries = "".join(f"{title} <{page}>\n" for title, page in _LISTED_LINK.findall(section))
    heading = re.match("## (.*)", section)
    caption = f":caption: {heading[1]}\n" if heading else ""
    return f"\n```{{toctree}}\n:hidden:\n{caption}\n{entries}```\n" if entries else ""


def _example_page(stem: str, code: str) -> str:
    """The docstring, the stored picture and the code. The example is not run."""
    module = ast.parse(code)
    title, _, story = ast.get_docstring(module).partition("\n\n")
    body = "\n".join(code.splitlines()[module.body[0].end_lineno :]).strip()
    return (
        f"# {' '.join(title.split()).removesuffix('.')}\n\n{story}\n\n"
        f"![The example's picture](../docs/images/{stem}.png)\n\n"
        f"Run it with `python examples/{stem}.py`.\n\n```python\n{body}\n```\n"
    )
