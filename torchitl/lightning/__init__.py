"""A regressor and callbacks, for the Trainers of `pytorch_lightning` and `lightning.pytorch`."""

from torchitl.lightning.bias_correction import BiasCorrection
from torchitl.lightning.force_monitor import ForceMonitor
from torchitl.lightning.information_plane import InformationPlane
from torchitl.lightning.kernel_annealing import KernelAnnealing
from torchitl.lightning.regressor import MEERegressor

__all__ = ["BiasCorrection", "ForceMonitor", "InformationPlane", "KernelAnnealing", "MEERegressor"]
