"""The measures under contract. A new one needs one line here, and its definition in `dense`."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch

from tests import dense
from torchitl import functional


@dataclass
class Measure:
    name: str
    # The tensor arguments. Samples map to their count; weights map to the samples they belong to.
    samples: dict[str, int]
    weights: dict[str, str] = field(default_factory=dict)
    options: dict = field(default_factory=dict)
    # It is a difference of terms, and is held to a share of their size: a number, or a function.
    terms: float | Callable = 0.0
    logarithmic: bool = True  # otherwise it leaves the range of floats with its normaliser
    per_set: bool = True  # otherwise batch axes are more samples
    kernel_sum: bool = True  # otherwise no back end is involved

    extra: dict = field(default_factory=dict)  # other tensors, from the shape (..., N) of x

    def __str__(self):
        extras = [
            *list(self.samples)[1:],
            *(f"{key}={value}" for key, value in self.options.items()),
        ]
        return "-".join([self.name, *extras])

    def __call__(self, **arguments):
        return getattr(functional, self.name)(**arguments, **self.options)

    def reference(self, **arguments):
        return getattr(dense, self.name)(**arguments, **self.options)

    def size_of_terms(self, arguments):
        return self.terms(**arguments).norm().item() if callable(self.terms) else self.terms

    def arguments(
        self, dimensions, batch=(), sigma=None, weighted=False, shrink=1, draw=torch.randn
    ):
        """float32 values held in float64, so that both precisions see the same numbers."""
        found = {
            name: draw(*batch, count // shrink, dimensions) for name, count in self.samples.items()
        }
        for name, owner in self.weights.items() if weighted else ():
            found[name] = torch.rand(found[owner].shape[:-1]) + 0.01
            found[name][..., 1::5] = 0
        found |= {name: make(found["x"].shape[:-1]) for name, make in self.extra.items()}
        found = {
            name: values.float().double() if values.is_floating_point() else values
            for name, values in found.items()
        }
        return found | {"sigma": 0.375 * dimensions**0.5 if sigma is None else sigma}


def _potential(x, sigma, **_):
    return dense.information_potential(x, sigma)


def _unit_terms(**_):
    """In the gradient too, where the kernel is nearly the same for all pairs."""
    return torch.ones(())


def _far_terms(x, u, sigma, **_):
    """The pull of a distant condition enters twice, with opposite signs."""
    return 1 + dense.log_field(u, sigma, x).abs().amax(-1)


# No tile, block or vector divides these counts.
X, XY, X_AT = {"x": 77}, {"x": 77, "y": 45}, {"x": 77, "at": 45}
W, W_XY = {"weights": "x"}, {"weights_x": "x", "weights_y": "y"}
PAIRED, ERRORS = {"x": 77, "y": 77}, {"input": 77, "target": 77}
LABELS = {"y": lambda shape: 1000 * (torch.arange(shape[-1]) % 3 + torch.randint(2, shape)) - 7}
GROUPS = {"assignments": lambda shape: (2 * torch.randn(*shape, 3)).softmax(-1)}
DISCRETE, UNBIASED = {"discrete_y": True}, {"unbiased": True}

MEASURES = [
    Measure("information_potential", X, W, logarithmic=False),
    Measure("cross_information_potential", XY, W_XY, logarithmic=False),
    Measure("potential_field", X, W, logarithmic=False),
    Measure("potential_field", X_AT, W, logarithmic=False),
    Measure("parzen_log_density", X_AT, W),
    Measure("information_forces", X, W, logarithmic=False),
    Measure("information_forces", X_AT, W, logarithmic=False),
    Measure("pairwise_forces", X, logarithmic=False, kernel_sum=False),
    Measure("quadratic_entropy", X, W, terms=1),
    Measure("quadratic_entropy", X, W, {"leave_one_out": True}, terms=1),
    Measure("cs_divergence", XY, W_XY, terms=1),
    Measure("mee_loss", ERRORS, logarithmic=False, per_set=False),
    Measure("renyi_entropy", X, W, {"alpha": 1.01}, terms=1),
    Measure("renyi_entropy", X, W, {"alpha": 0.5, "leave_one_out": True}, terms=1),
    Measure("renyi_divergence", XY, W_XY, {"alpha": 1}, terms=1),
    Measure("renyi_divergence", XY, W_XY, {"alpha": 3}, terms=1),
    Measure("euclidean_divergence", XY, W_XY, terms=_potential, logarithmic=False),
    Measure("conditional_cs_divergence", PAIRED | {"u": 45, "v": 45}, terms=_far_terms),
    Measure("group_cs_divergence", X, terms=1, extra=GROUPS),
    Measure("cs_mutual_information", PAIRED, W, terms=1),
    Measure("cs_mutual_information", X, W, DISCRETE, terms=1, extra=LABELS),
    Measure("euclidean_mutual_information", X, W, DISCRETE, _potential, False, extra=LABELS),
    Measure("renyi_mutual_information", PAIRED, W, {"alpha": 0.99}, terms=1),
    Measure("mmd", XY, W_XY, {"scales": (0.5, 1, 1.3, 2)}, terms=1),
    Measure("mmd", XY, W_XY, UNBIASED, terms=1),
    Measure("hsic", PAIRED, W, UNBIASED, terms=_unit_terms),
    Measure("hsic", X, W, DISCRETE, terms=1, extra=LABELS),
    Measure("cka", PAIRED, W, terms=1),
    Measure("correntropy", PAIRED, W, {"centered": True}, dense.correntropy, False),
    Measure("correntropy_loss", ERRORS, per_set=False, kernel_sum=False),
    Measure("matrix_entropy", X, options={"alpha": 2}, terms=1),
    Measure("matrix_entropy", X, options={"alpha": 1.01}, terms=1, kernel_sum=False),
    Measure("matrix_mutual_information", PAIRED, options={"alpha": 2}, terms=1),
    Measure("matrix_conditional_entropy", PAIRED, options={"alpha": 3}, terms=1, kernel_sum=False),
    Measure("matrix_joint_entropy", PAIRED, options={"alpha": 2.5}, terms=1, kernel_sum=False),
]
