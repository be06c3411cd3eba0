"""Measures of the global batch: the samples of all processes of `torch.distributed` together.

DDP averages the ranks' gradients. Everything here is scaled so that this average is the gradient
that one process would get from the whole batch, however the samples are shared out. Only forward
passes communicate. Without a process group, each function gives what it would on one process.
"""

from torchitl.distributed.exchange import gather
from torchitl.distributed.sharded import cs_divergence, quadratic_entropy

__all__ = ["cs_divergence", "gather", "quadratic_entropy"]
