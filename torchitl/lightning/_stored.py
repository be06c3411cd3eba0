"""The names under which pickles from 0.1.0 look for the callbacks and their parts."""

import sys

_MOVED = ("bias_correction", "force_monitor", "information_plane", "kernel_annealing")


def register_old_modules() -> None:
    for name in (*_MOVED, "_figures", "_listening", "_samples"):
        module = sys.modules[f"torchitl.lightning.callbacks.{name}"]
        sys.modules[f"torchitl.lightning.{name}"] = module
    for name in ("output_bias", "replay"):
        module = sys.modules[f"torchitl.lightning.callbacks._bias.{name}"]
        sys.modules[f"torchitl.lightning._{name}"] = module
