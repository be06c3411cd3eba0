"""What importing the package loads, and which of its parts may use which."""

import ast
import re

from tests.processes import PACKAGE, output_of, start


def test_import_loads_nothing_heavy():
    heavy = "numba triton scipy lightning pytorch_lightning torchmetrics matplotlib torch._dynamo"
    assert (
        output_of(start(f"import sys; print([m for m in {heavy.split()} if m in sys.modules])"))
        == "[]"
    )


def test_imports_go_one_way():
    layers = [
        ["_core"],
        ["kernels"],
        ["bandwidth"],
        ["functional"],
        ["distributed"],
        ["nn"],
        ["metrics", "plot"],
        ["lightning"],
        ["cli"],
        ["estimators"],
    ]
    level = {name: index for index, names in enumerate(layers) for name in names}
    for path in PACKAGE.rglob("*.py"):
        own = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if (
                own in level
                and isinstance(node, ast.ImportFrom)
                and node.module.startswith("torchitl")
            ):
                used = node.module.split(".")[1:2] or [alias.name for alias in node.names]
                limit = level["functional" if own == "estimators" else own]
                assert all(name == own or level.get(name, 0) <= limit for name in used), path


def test_private_names_of_torch_and_numba_stand_in_one_module():
    private = re.compile(r"\btorch(\.\w+)*\._[a-zA-Z]|\bnumba\.(core|np|cpython)\b")
    users = [path.name for path in PACKAGE.rglob("*.py") if private.search(path.read_text("utf-8"))]
    assert users == ["private.py"]
