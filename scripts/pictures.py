"""Redraw the manual's pictures in docs/images: those of the tutorial and of the examples.

`python scripts/pictures.py tutorial co2` redraws only these.
"""

import contextlib
import re
import runpy
import sys
import tempfile
from pathlib import Path

import matplotlib.pyplot as plt
from PIL import Image

ROOT = Path(__file__).resolve().parents[1]


def draw_tutorial() -> None:
    page = (ROOT / "docs" / "tutorial.md").read_text("utf-8")
    exec("\n".join(re.findall(r"^```python\n(.*?)^```", page, re.MULTILINE | re.DOTALL)), {})
    for number in plt.get_fignums():
        plt.figure(number).savefig(f"outputs/tutorial_{number}.png")


def redraw(name: str) -> None:
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        Path("outputs").mkdir()
        if name == "tutorial":
            draw_tutorial()
        else:
            runpy.run_path(str(ROOT / "examples" / f"{name}.py"), run_name="__main__")
        for picture in Path("outputs").glob(f"{name}*.png"):
            # A palette makes the file a third of the size.
            small = Image.open(picture).convert("RGB").quantize(dither=Image.Dither.NONE)
            small.save(ROOT / "docs" / "images" / picture.name, optimize=True)
    plt.close("all")


if __name__ == "__main__":
    names = sys.argv[1:] or ["tutorial", *(path.stem for path in ROOT.glob("examples/*.py"))]
    del sys.argv[1:]  # the examples would take them for their own
    plt.switch_backend("Agg")
    for name in names:
        redraw(name)
