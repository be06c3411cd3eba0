"""Opening pickles from 0.1.0, which name the callbacks and their parts by modules that are gone.

A callback's settings and results come back. What served only the fit that was under way is
dropped, as the next fit makes it anew.
"""

import sys
from types import ModuleType
from typing import Any

from torchitl.lightning.callbacks._figures import FigureSchedule
from torchitl.lightning.callbacks._samples import Recent, Spread
from torchitl.lightning.callbacks.bias_correction import BiasCorrection, _CentredSave
from torchitl.lightning.callbacks.force_monitor import ForceMonitor
from torchitl.lightning.callbacks.information_plane import InformationPlane
from torchitl.lightning.callbacks.kernel_annealing import KernelAnnealing


class _Dropped:
    """Stands in for any class, and as a hook or a clean-up does nothing."""

    def __new__(cls, *args: Any) -> "_Dropped":
        return super().__new__(cls)

    def __call__(self, *args: Any) -> None:
        pass

    close = stop = __call__


def _dropped(*names: str) -> dict[str, type]:
    return dict.fromkeys(names, _Dropped)


_OLD_MODULES: dict[str, dict[str, Any]] = {
    "bias_correction": {"BiasCorrection": BiasCorrection, "_CorrectingSave": _CentredSave},
    "force_monitor": {"ForceMonitor": ForceMonitor},
    "information_plane": {"InformationPlane": InformationPlane, **_dropped("_output")},
    "kernel_annealing": {"KernelAnnealing": KernelAnnealing},
    "_figures": {"FigureSchedule": FigureSchedule},
    "_listening": _dropped("Call", "Tap", "detached_call"),
    "_output_bias": _dropped("OutputBias", "OutputSearch", "_Eager", "_UncopiedHook"),
    "_replay": _dropped("Replay", "Step"),
    "_samples": {"Recent": Recent, "Spread": Spread},
}


def register_old_modules() -> None:
    for name, members in _OLD_MODULES.items():
        module = ModuleType(f"torchitl.lightning.{name}")
        vars(module).update(members)
        sys.modules[module.__name__] = module
