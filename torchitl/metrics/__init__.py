"""torchmetrics classes whose value is that of all samples of the epoch, on all ranks.

These measures are no sums over samples, so a mean of batch values would be another number. The
Parzen metrics therefore keep their samples until `reset`, and `CKA` and `EffectiveRank` a summary
of bounded size. Samples are (n,), (n, d), or (..., d), in which all leading axes are samples.
Keywords that are not listed go to `torchmetrics.Metric`.
"""

from torchitl.metrics._base import _gather_samples  # noqa: F401  (stored pickles name it here)
from torchitl.metrics.parzen import CSDivergence, ErrorEntropy, MutualInformation, RenyiEntropy
from torchitl.metrics.representation import CKA, EffectiveRank

__all__ = [
    "CKA",
    "CSDivergence",
    "EffectiveRank",
    "ErrorEntropy",
    "MutualInformation",
    "RenyiEntropy",
]
