"""Every code block, link and example of the manual works."""

import inspect
import re
import runpy
import sys
from decimal import Decimal
from pathlib import Path

import matplotlib
import matplotlib.pyplot as plt
import pytest

import torchitl

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
_NUMBER = r"(?<![\w.])-?\d+(?:\.\d+)?(?:e[-+]?\d+)?"
matplotlib.use("Agg")


def _blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.MULTILINE | re.DOTALL)


@pytest.fixture
def _elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["example"])
    yield
    plt.close("all")


def _assert_prints_as_promised(line, printed):
    """A comment that starts with numbers gives the output: to its last digit, or "near" it."""
    promise = re.search(r"  # (near |about |close to )?(-?\d.*)", line)
    if promise:
        promised, found = (re.findall(_NUMBER, text) for text in (promise[2], printed))
        assert len(found) >= len(promised), line
        for number, actual in zip(promised, found, strict=False):
            last_digit = 10.0 ** Decimal(number).as_tuple().exponent
            tolerance = 0.1 * abs(float(number)) if promise[1] else 0.51 * last_digit
            assert float(actual) == pytest.approx(float(number), abs=tolerance or 0.1), line


def test_a_broken_promise_is_noticed():
    _assert_prints_as_promised("print(a, b)  # close to 2 and 1", "2.1 tensor(0.98)")
    for comment in ("near 1.419 nats", "1.75"):
        with pytest.raises(AssertionError):
            _assert_prints_as_promised(f"print(a)  # {comment}", "1.76")


@pytest.mark.usefixtures("_elsewhere")
@pytest.mark.parametrize("page", list(filter(_blocks, PAGES)), ids=lambda page: page.name)
def test_code_blocks_run_and_print_what_they_promise(page, tmp_path):
    script, code = tmp_path / "page.py", "\n".join(_blocks(page))
    script.write_text(code, "utf-8")

    def check(*values, **_):
        line = code.splitlines()[inspect.currentframe().f_back.f_lineno - 1]
        _assert_prints_as_promised(line, " ".join(map(str, values)))

    runpy.run_path(str(script), {"print": check}, "__main__")


@pytest.mark.slow
@pytest.mark.usefixtures("_elsewhere")
@pytest.mark.parametrize("example", sorted(ROOT.glob("examples/*.py")), ids=lambda path: path.stem)
def test_examples_draw_their_picture(example, tmp_path):
    runpy.run_path(str(example), run_name="__main__")
    assert plt.imread(tmp_path / "outputs" / f"{example.stem}.png").std() > 0.01


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target in re.findall(r"\]\((?!http)([^)#\s]+)", page.read_text("utf-8")):
        assert (page.parent / target).exists(), target


def test_the_readme_lists_every_measure():
    readme = PAGES[0].read_text("utf-8")
    losses = [name for name in torchitl.__all__ if name.endswith("Loss")]
    for name in [*torchitl.functional.__all__, *losses]:
        assert name in readme


def test_every_measure_has_a_reference():
    references = (ROOT / "docs" / "references.md").read_text("utf-8")
    assert set(torchitl.functional.__all__) <= set(re.findall(r"`(\w+)`", references))
