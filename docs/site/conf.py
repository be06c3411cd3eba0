"""Sphinx's settings. `scripts/manual.sh` builds the site.

The source folder is the repository's root, so that links to examples and to the changelog are the
same on the site as in the repository.
"""

import sys
from pathlib import Path

from torchitl import __version__

sys.path.insert(0, str(Path(__file__).parent))

project, release = "torchitl", __version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon", "pages", "docstrings"]

root_doc = "docs/index"
source_suffix = {".md": "markdown", ".py": "markdown", ".rst": "restructuredtext"}
include_patterns = ["CHANGELOG.md", "docs", "docs/*.md", "docs/api**", "examples", "examples/*.py"]

myst_enable_extensions = ["dollarmath"]
myst_heading_anchors = 4

smartquotes = False  # it would turn the "..." of a shape into one sign
default_role = "literal"
add_module_names = False
toc_object_entries_show_parents = "hide"
autodoc_default_options = {"members": True}
autodoc_inherit_docstrings = False
autodoc_typehints = "none"
napoleon_custom_sections = [("Shape", "returns_style")]
napoleon_use_ivar = True
napoleon_use_rtype = False

html_theme = "furo"
html_title = f"{project} {release}"
html_show_copyright = False
html_copy_source = False
html_static_path = ["manual.css"]
html_css_files = ["manual.css"]
html_extra_path = ["index.html"]
