"""Every code block, link and example of the manual works."""

import re
import runpy
import sys
from pathlib import Path

import matplotlib
import matplotlib.pyplot as plt
import pytest

import torchitl

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
matplotlib.use("Agg")


def _blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.MULTILINE | re.DOTALL)


@pytest.fixture
def _elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["example"])
    yield
    plt.close("all")


@pytest.mark.usefixtures("_elsewhere")
@pytest.mark.parametrize("page", list(filter(_blocks, PAGES)), ids=lambda page: page.name)
def test_code_blocks_run(page, tmp_path):
    script = tmp_path / "page.py"
    script.write_text("\n".join(_blocks(page)), "utf-8")
    assert {"torch", "torchitl", "np"} & runpy.run_path(str(script), run_name="__main__").keys()


@pytest.mark.usefixtures("_elsewhere")
@pytest.mark.parametrize("example", sorted(ROOT.glob("examples/*.py")), ids=lambda path: path.stem)
def test_examples_draw_their_picture(example, tmp_path):
    runpy.run_path(str(example), run_name="__main__")
    assert plt.imread(tmp_path / "outputs" / f"{example.stem}.png").std() > 0.01


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target in re.findall(r"\]\((?!http)([^)#\s]+)", page.read_text("utf-8")):
        assert (page.parent / target).exists(), target


def test_the_readme_lists_every_measure_and_page():
    readme = PAGES[0].read_text("utf-8")
    losses = [name for name in torchitl.__all__ if name.endswith("Loss")]
    for name in [*torchitl.functional.__all__, *losses, *(page.name for page in PAGES[1:])]:
        assert name in readme
