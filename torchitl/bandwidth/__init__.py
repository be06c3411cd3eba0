"""Rules that choose the Parzen window's standard deviation from the samples.

Wherever a `sigma` is taken, a rule can be given by its name. Each takes samples shaped (N,),
(N, d) or (..., N, d), and returns a positive width that scales with the data and broadcasts
against (..., 1, d). Only `robust_rms` returns it with a gradient. Of `weights`, the others see
only which are 0, and ignore those samples as padding.
"""

from torchitl.bandwidth.distance import median
from torchitl.bandwidth.likelihood import cross_validation
from torchitl.bandwidth.plug_in import diffusion
from torchitl.bandwidth.reference import silverman
from torchitl.bandwidth.rms import robust_rms

RULES = {
    rule.__name__: rule for rule in (robust_rms, silverman, median, cross_validation, diffusion)
}

__all__ = ["cross_validation", "diffusion", "median", "robust_rms", "silverman"]
