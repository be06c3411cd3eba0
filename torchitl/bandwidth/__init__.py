"""Rules that choose the Parzen window's standard deviation from the samples.

Wherever a `sigma` is taken, a rule can be given by its name. Each takes samples shaped (N,),
(N, d) or (..., N, d), and returns a width without gradient that broadcasts against (..., 1, d).
It scales with the data, and is positive and finite for all finite input. Of `weights`, a rule
sees only which are 0, and ignores those samples as padding.
"""

from torchitl.bandwidth.distance import median
from torchitl.bandwidth.likelihood import cross_validation
from torchitl.bandwidth.plug_in import diffusion
from torchitl.bandwidth.reference import silverman

RULES = {rule.__name__: rule for rule in (silverman, median, cross_validation, diffusion)}

__all__ = ["cross_validation", "diffusion", "median", "silverman"]
