"""A Sphinx extension that sets the docstrings' formulas, and links names and references."""

import html
import re
from pathlib import Path
from typing import Any

from docutils import nodes
from sphinx import addnodes
from sphinx.application import Sphinx
from sphinx.transforms.post_transforms import SphinxPostTransform

_REFERENCES = Path(__file__).parents[1] / "references.md"
# An indented block that follows a paragraph of prose, not a section such as "Args:".
_FORMULA = re.compile(r"^(\S.*\n\n)((?:    (?!>>>).*\n)+)", re.MULTILINE)
# Code, examples and bold text are matched first, so that only the signs outside them are escaped.
_MARKUP = re.compile(r"(`[^`]*`|^ *>>>.*(?:\n.+)*|\*\*)|([*|])", re.MULTILINE)
# x_ij, p^α, Σ_{i≠j} or p^(1 - α), but not the underscores of a name such as out_of_reach.
_SCRIPT = re.compile(r"([_^])(?:([a-zα-ωA-Z0-9]{1,2})(?![a-z_])|[({]((?:[^(){}]|\(.*?\))*)[)}])")
_PAGE = re.compile(r"`?docs/([\w-]+)\.md`?")
# Where modules share a name, the first of these has it.
_MODULES = ["", "functional.", "bandwidth.", "estimators.", "metrics.", "lightning.", "plot."]


def setup(app: Sphinx) -> None:
    app.connect("autodoc-process-docstring", _as_rst, priority=400)  # before napoleon
    app.connect("autodoc-process-docstring", _cite, priority=600)
    app.connect("autodoc-skip-member", _show_calls)
    app.add_post_transform(_LinkNames)


def _as_rst(app: Sphinx, kind: str, name: str, member: Any, options: Any, lines: list[str]) -> None:
    """Docstrings are written for `help()`, where | and * are mathematics and not markup."""
    parts = _FORMULA.split("\n".join(lines) + "\n")
    for index, part in enumerate(parts):
        if index % 3 == 2:
            parts[index] = f".. raw:: html\n\n    <div class='formula'>{_typeset(part)}</div>\n"
        else:
            parts[index] = _MARKUP.sub(lambda match: match[1] or "\\" + match[2], part)
    lines[:] = _PAGE.sub(r":doc:`/docs/\1`", "".join(parts)).split("\n")


def _typeset(formula: str) -> str:
    """With real subscripts and superscripts."""

    def script(match: re.Match[str]) -> str:
        tag = "sub" if match[1] == "_" else "sup"
        return f"<{tag}>{match[2] or match[3]}</{tag}>"

    return "<br>".join(_SCRIPT.sub(script, html.escape(line[4:])) for line in formula.splitlines())


def _show_calls(
    app: Sphinx, kind: str, name: str, member: Any, skip: bool, options: Any
) -> bool | None:
    """These methods have no docstring of their own, but their arguments matter."""
    return False if name in ("forward", "update") else None


def _cite(app: Sphinx, kind: str, name: str, member: Any, options: Any, lines: list[str]) -> None:
    """Add the entries of the references page that name this function or class."""
    links = []
    for section in _REFERENCES.read_text("utf-8").split("\n## ")[1:]:
        anchor = nodes.make_id(section.partition("\n")[0])
        for entry in section.split("\n- ")[1:]:
            if f"`{name.rpartition('.')[2]}`" in entry and kind in ("function", "class"):
                links.append(f"`{entry.partition(')')[0]}) <../references.html#{anchor}>`__")
    if links:
        lines += ["", f":References: {'; '.join(links)}", ""]


class _LinkNames(SphinxPostTransform):
    """Inline code that starts with a public name leads to that name's entry."""

    default_priority = 5  # before references are resolved

    def run(self, **_: Any) -> None:
        known = self.env.domains.python_domain.objects
        for code in list(self.document.findall(nodes.literal)):
            name = re.fullmatch(r"(?:torchitl\.)?([\w.]+)(\(.*\))?", code.astext(), re.DOTALL)
            if not name or isinstance(code.parent, nodes.reference | addnodes.pending_xref):
                continue
            targets = (f"torchitl.{module}{name[1]}" for module in _MODULES)
            if target := next(filter(known.__contains__, targets), None):
                link = addnodes.pending_xref(refdomain="py", reftype="obj", reftarget=target)
                code.parent.replace(code, link)
                link += code
