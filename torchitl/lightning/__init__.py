"""A regressor and callbacks, for the Trainers of `pytorch_lightning` and `lightning.pytorch`."""

from torchitl.lightning._stored import register_old_modules
from torchitl.lightning.callbacks.bias_correction import BiasCorrection
from torchitl.lightning.callbacks.force_monitor import ForceMonitor
from torchitl.lightning.callbacks.information_plane import InformationPlane
from torchitl.lightning.callbacks.kernel_annealing import KernelAnnealing
from torchitl.lightning.regressor import MEERegressor

__all__ = ["BiasCorrection", "ForceMonitor", "InformationPlane", "KernelAnnealing", "MEERegressor"]

register_old_modules()
