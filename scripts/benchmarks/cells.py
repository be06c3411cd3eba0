"""One cell of a benchmark: a measure on some data, ours beside its peers, checked and timed."""

import copy
import functools
import importlib.util
import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import peers
import torch
from measures import OURS, Measure
from timing import time_side_by_side
from torch import Tensor

import torchitl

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
    interface: str = (
        "function"  # or "compiled", "module", "metric", or "Lightning" for a whole step
    )

    def __post_init__(self) -> None:
        shape = (*[self.sets] * (self.sets > 0), self.count, self.dimensions)
        self.x = DRAWS[self.data](shape).to(self.dtype).requires_grad_(self.gradient)
        self.y = (0.6 * self.x.detach() + 0.8 * DRAWS[self.data](shape) + 0.2).to(self.dtype)
        self.weights = torch.rand(shape[:-1]) if self.option == "weights" else None
        self.sigma = self.width * self.dimensions**0.5
        self.our_sigma = self.option if self.option in torchitl.bandwidth.RULES else self.sigma
        if self.option == "learnable":
            self.sigma = self.our_sigma = torch.nn.Parameter(
                torch.tensor(self.sigma), self.gradient
            )
        self.settings = {} if self.alpha is None else {"alpha": self.alpha}

    def ours(self) -> Callable[[], Tensor]:
        entry, weights = OURS[self.measure], self._weights()
        if self.interface == "metric":
            metric, inputs = entry.metric(self.our_sigma), entry.inputs(self.x, self.y)
            return lambda: (metric.reset(), metric.update(*inputs), metric.compute())[-1]
        if self.interface == "module":
            module = entry.module(self.our_sigma)
            return self._step(lambda x, y, _: module(*entry.inputs(x, y), **weights), None)
        measure = functools.partial(entry.function, **weights, **self.settings)
        return self._step(
            _compiled(measure) if self.interface == "compiled" else measure, self.our_sigma
        )

    def _weights(self) -> dict[str, Tensor]:
        return (
            {} if self.weights is None else dict.fromkeys(OURS[self.measure].weights, self.weights)
        )

    def pairs(self) -> int:
        """How many kernel values a peer computes at a time."""
        if self.measure == "correntropy_loss":
            return self.x.numel()
        return max(self.sets, self.dimensions * (self.measure == "mee_loss"), 1) * self.count**2

    def peers(
        self, compiled: bool = True, libraries: bool = True
    ) -> dict[str, Callable[[], Tensor]]:
        """Those that fit in memory."""
        elements, axes = self.pairs(), 1 if self.measure.endswith("_loss") else self.dimensions
        found: dict[str, Measure] = {}
        for form, kernel, size in [
            (
                "differences",
                peers.by_differences,
                elements * axes * (axes <= 4 or math.inf),
            ),
            (
                "product",
                peers.by_product,
                elements * (not self.measure.endswith("_loss") or math.inf),
            ),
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

    def race(self, peer_count: int | None = None, **which_peers: bool) -> dict[str, float]:
        """Seconds a call, by contender. A peer is timed even if only its result is wrong.

        With `peer_count`, the peers get that many samples, and their times are scaled by the pairs.
        """
        torch.compiler.reset()
        theirs = self if peer_count is None else replace(self, count=peer_count)
        contenders = {"ours": self.ours(), **theirs.peers(**which_peers)}
        self._check()
        if self.interface == "Lightning":
            from lightning_step import time_steps

            return time_steps(contenders, self.x)
        seconds = time_side_by_side(contenders)
        scale = self.pairs() / theirs.pairs()
        return {name: time * (1 if name == "ours" else scale) for name, time in seconds.items()}

    def _check(self) -> None:
        """Value and gradient against dense float64, or our own float64 where that cannot serve."""
        x = self.x.detach().double().requires_grad_(self.gradient)
        own = isinstance(self.our_sigma, str) or self.measure == "mee_loss"
        if self.pairs() <= 2**24 and not own:
            measure = getattr(peers.Dense(peers.by_product, self.weights), self.measure)
        else:
            measure = functools.partial(OURS[self.measure].function, **self._weights())
        with torchitl.use_backend("torch" if self.pairs() < 2**24 else "auto"):
            expected = measure(x, self.y.double(), self.our_sigma, **self.settings)
        checked = copy.copy(self)
        checked.interface = self.interface.replace("Lightning", "function")
        value = checked.ours()()
        # Dense sums underflow where ours do not.
        finite = expected.isfinite()
        errors = [(value.detach() - expected)[finite].norm() / (1 + expected[finite].norm())]
        # In float64 the forces' gradient takes every pair.
        affordable = self.measure != "information_forces" or self.pairs() < 2**24
        if self.gradient and finite.all() and affordable:
            (slopes,) = torch.autograd.grad(expected, x, _direction(expected.shape, x.dtype))
            rounding = 4 * torch.finfo(self.dtype).eps * slopes.norm()
            errors.append(
                ((self.x.grad - slopes).norm() - rounding).nan_to_num(0) / (1 + slopes.norm())
            )
        if not max(errors) <= (1e-3 if "gram" in self.measure else 2e-5):  # those come rounded
            raise AssertionError(f"{self} is off by {errors}")

    def _step(self, measure: Measure, sigma: object) -> Callable[[], Tensor]:
        x, y = self.x, self.y
        if self.interface == "Lightning":
            return lambda: measure(x, y, sigma).sum()
        if not self.gradient:
            return lambda: measure(x, y, sigma)

        def step() -> Tensor:
            x.grad = None
            value = measure(x, y, sigma)
            value.backward(_direction(value.shape, value.dtype, x.device) if value.ndim else None)
            return value

        return step


@functools.lru_cache(maxsize=4)
def _direction(shape: torch.Size, dtype: torch.dtype, device: object = "cpu") -> Tensor:
    """In which a result with many entries is differentiated. The sum of all forces would be 0."""
    return (1.0 + torch.arange(shape.numel(), device=device) % 3).reshape(shape).to(dtype)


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
