"""torchmetrics classes whose value is that of all samples of the epoch, on all ranks.

These measures are no sums over samples, so a mean of batch values would be another number. Each
metric therefore keeps its samples until `reset`. They are (n,), (n, d), or (..., d), in which all
leading axes are samples. Keywords that are not listed go to `torchmetrics.Metric`.
"""

from torchitl.metrics._base import _gather_samples  # noqa: F401  (stored pickles name it here)
from torchitl.metrics.parzen import CSDivergence, ErrorEntropy, MutualInformation, RenyiEntropy

__all__ = ["CSDivergence", "ErrorEntropy", "MutualInformation", "RenyiEntropy"]
