"""The series behind the near-linear paths, on every device.

A Gaussian is the convolution of two narrower ones, and the trapezoid rule on nodes z converges
on that integral faster than any power of their spacing h:

    exp(-(x - y)²) = 2h/√π · Σ_z exp(-2(x - z)²) · exp(-2(z - y)²)

So each column spreads its weight over the few nodes around it, and each row gathers from the few
around it. With u = x - z, the moments follow from the derivatives of the gathering factor: it is
multiplied by 2u for the first, and by 4u² - 1/2 for the second.
"""

import math
from typing import NamedTuple


class Quadrature(NamedTuple):
    window: int  # nodes that a point touches, per dimension
    spacing: float  # h; it balances aliasing, exp(-π²/4h²), against truncation, exp(-window²h²/2)
    error: float  # of a sum, as a fraction of the largest node value near its row

    @property
    def normaliser(self) -> float:
        return 2 * self.spacing / math.sqrt(math.pi)


COARSE = Quadrature(16, 0.37, 5e-8)
FINE = Quadrature(32, 0.26, 4e-15)

# The errors are absolute. The coarse rule is enough for float32 only if the first moments (in
# norm) and the second (in total) are at least these fractions of the zeroth.
COARSE_MIN_FIRST = 0.015
COARSE_MIN_SECOND = 0.06

# The relative error allowed in a sum whose logarithm is taken, by bytes per number.
TOLERANCE = {4: 2e-6, 8: 1e-11}
