"""One cell of a benchmark: a measure on some data, ours beside its peers, checked and timed."""

import functools
import importlib.util
import math
from collections.abc import Callable
from dataclasses import dataclass

import peers
import torch
from timing import time_side_by_side
from torch import Tensor

import torchitl
from torchitl import functional as F

Measure = Callable[..., Tensor]  # of (x, y, sigma)

OURS: dict[str, Measure] = {
    "quadratic_entropy": lambda x, y, s, **weights: F.quadratic_entropy(x, s, **weights),
    "information_potential": lambda x, y, s: F.information_potential(x, s),
    "cross_information_potential": F.cross_information_potential,
    "potential_field": lambda x, y, s: F.potential_field(x, s),
    "information_forces": lambda x, y, s: F.information_forces(x, s),
    "parzen_log_density": lambda x, y, s: F.parzen_log_density(x, s, at=y),
    "renyi_entropy": lambda x, y, s: F.renyi_entropy(x, s, alpha=1),
    "cs_divergence": F.cs_divergence,
    "euclidean_divergence": F.euclidean_divergence,
    "renyi_divergence": functools.partial(F.renyi_divergence, alpha=1),
    "conditional_cs_divergence": lambda x, y, s: F.conditional_cs_divergence(x, y, y, x, s),
    "group_cs_divergence": lambda x, y, s: F.group_cs_divergence(x, peers.groups(y), s),
    "cs_mutual_information": F.cs_mutual_information,
    "euclidean_mutual_information": F.euclidean_mutual_information,
    "renyi_mutual_information": functools.partial(F.renyi_mutual_information, alpha=1),
    "correntropy": functools.partial(F.correntropy, centered=True),
    "matrix_entropy": lambda x, y, s, alpha=2: F.matrix_entropy(x, s, alpha=alpha),
}
DRAWS: dict[str, Callable[[tuple[int, ...]], Tensor]] = {
    "normal": torch.randn,
    "clustered": lambda shape: (
        0.3 * torch.randn(shape) + torch.randn(8, shape[-1])[torch.randint(8, shape[:-1])]
    ),
    "heavy-tailed": lambda shape: torch.distributions.StudentT(2.0).sample(shape),
}
MAX_DENSE_ELEMENTS = 2**27
MAX_KEOPS_ELEMENTS = 2**31


@dataclass
class Cell:
    count: int
    dimensions: int
    measure: str = "quadratic_entropy"
    sets: int = 0  # 0 is no batch axis
    dtype: torch.dtype = torch.float32
    data: str = "normal"
    width: float = 0.5  # σ over √d, about what the median rule gives normal data
    option: str = ""  # "weights", "learnable", or a rule
    alpha: float | None = None  # of the matrix entropy
    gradient: bool = True
    interface: str = "function"  # or "module", or "compiled"

    def __post_init__(self) -> None:
        shape = (*[self.sets] * (self.sets > 0), self.count, self.dimensions)
        self.x = DRAWS[self.data](shape).to(self.dtype).requires_grad_(self.gradient)
        self.y = (0.6 * self.x.detach() + 0.8 * DRAWS[self.data](shape) + 0.2).to(self.dtype)
        self.weights = torch.rand(shape[:-1]) if self.option == "weights" else None
        self.sigma = self.width * self.dimensions**0.5
        self.our_sigma = self.option if self.option in torchitl.bandwidth.RULES else self.sigma
        if self.option == "learnable":
            self.sigma = self.our_sigma = torch.nn.Parameter(torch.tensor(self.sigma))
        self.settings = {} if self.alpha is None else {"alpha": self.alpha}

    def ours(self) -> Callable[[], Tensor]:
        weights = {} if self.weights is None else {"weights": self.weights}
        measure = OURS[self.measure]
        if self.interface == "module":
            module = torchitl.EntropyLoss(self.our_sigma)
            return self._step(lambda x, y, _: module(x, self.weights), self.our_sigma)
        if weights or self.settings:
            measure = functools.partial(measure, **weights, **self.settings)
        return self._step(
            _compiled(measure) if self.interface == "compiled" else measure, self.our_sigma
        )

    def peers(
        self, compiled: bool = True, libraries: bool = True
    ) -> dict[str, Callable[[], Tensor]]:
        """Those that fit in memory."""
        elements = max(self.sets, 1) * self.count**2
        found: dict[str, Measure] = {}
        for form, kernel, size in [
            (
                "differences",
                peers.by_differences,
                elements * self.dimensions * (self.dimensions <= 4 or math.inf),
            ),
            ("product", peers.by_product, elements),
        ]:
            if size <= MAX_DENSE_ELEMENTS:
                dense = functools.partial(
                    getattr(peers.Dense(kernel, self.weights), self.measure), **self.settings
                )
                if self.option in peers.RULES:
                    dense = functools.partial(_with_rule, peers.RULES[self.option], dense)
                if self.dtype == torch.bfloat16:  # in its own precision the result would be noise
                    dense = functools.partial(_in_float32, dense)
                found[f"dense ({form})"] = dense
                if compiled:
                    found[f"compiled ({form})"] = _compiled(dense)
        plain = not self.sets and not self.option and self.dtype != torch.bfloat16
        if libraries and plain and importlib.util.find_spec("pykeops"):
            if (
                self.measure == "quadratic_entropy"
                and elements * self.dimensions <= MAX_KEOPS_ELEMENTS
            ):
                found["KeOps"] = lambda x, y, s: peers.keops_entropy(x, s)
            if self.measure == "euclidean_divergence":
                backend = "tensorized" if elements <= MAX_DENSE_ELEMENTS else "online"
                found["GeomLoss"] = functools.partial(peers.geomloss_divergence, backend=backend)
        return {name: self._step(peer, self.sigma) for name, peer in found.items()}

    def race(self, **which_peers: bool) -> dict[str, float]:
        """Seconds a call, by contender. A peer is timed even if only its result is wrong."""
        torch.compiler.reset()
        contenders = {"ours": self.ours(), **self.peers(**which_peers)}
        self._check(contenders["ours"]())
        return time_side_by_side(contenders)

    def _check(self, value: Tensor) -> None:
        """Against dense float64, or the torch back end where that would not fit."""
        x, y = self.x.detach().double(), self.y.double()
        sigma = self.our_sigma
        sigma = torchitl.bandwidth.RULES[sigma](x) if isinstance(sigma, str) else sigma
        if max(self.sets, 1) * self.count**2 <= 2**24 and not isinstance(self.our_sigma, str):
            dense = peers.Dense(peers.by_product, self.weights)
            expected = getattr(dense, self.measure)(x, y, sigma, **self.settings)
        else:
            weights = {} if self.weights is None else {"weights": self.weights}
            with torchitl.use_backend("torch" if self.count < 10_000 else "auto"), torch.no_grad():
                expected = OURS[self.measure](x, y, sigma, **weights, **self.settings)
        finite = expected.isfinite()  # dense sums underflow where ours do not
        error = (value.detach() - expected)[finite].norm()
        if not error <= 2e-5 * (1 + expected[finite].norm()):
            raise AssertionError(f"{self} is off by {error:.1e}")

    def _step(self, measure: Measure, sigma: object) -> Callable[[], Tensor]:
        x, y = self.x, self.y

        def step() -> Tensor:
            value = measure(x, y, sigma)
            if self.gradient:
                x.grad = None
                (value.sum() if value.ndim else value).backward()
            return value

        return step


def _compiled(measure: Measure) -> Measure:
    return torch.compile(lambda x, y, sigma: measure(x, y, sigma), fullgraph=True, dynamic=False)


def _with_rule(rule: Measure, measure: Measure, x: Tensor, y: Tensor, _: object) -> Tensor:
    return measure(x, y, rule(x.detach()))


def _in_float32(measure: Measure, x: Tensor, y: Tensor, sigma: peers.Width) -> Tensor:
    return measure(x.float(), y.float(), sigma)


def best_peer(seconds: dict[str, float]) -> tuple[str, float]:
    """Its name, and how many times faster ours is."""
    name = min((name for name in seconds if name != "ours"), key=seconds.__getitem__)
    return name, seconds[name] / seconds["ours"]


def milliseconds(seconds: float) -> str:
    return f"{1e3 * seconds:.3g}" if seconds < 1 else f"{1e3 * seconds:.0f}"
