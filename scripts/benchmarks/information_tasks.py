"""Distributions whose mutual information is known.

`beyond_normal` has the 40 tasks of Czyż et al., "Beyond Normal: On the Evaluation of Mutual
Information Estimators", 2023. `others` has shapes that those lack: clusters, curves, labels, ties.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import special, stats

Random = np.random.Generator
Warp = Callable[[np.ndarray], np.ndarray]


class Task(NamedTuple):
    """A way to draw N pairs, and their information in nats."""

    draw: Callable[[Random, int], tuple[np.ndarray, np.ndarray]]
    truth: float

    def warped(self, of_x: Warp, of_y: Warp | None = None) -> "Task":
        """The same task under invertible functions of x and y."""

        def draw(random: Random, n: int) -> tuple[np.ndarray, np.ndarray]:
            x, y = self.draw(random, n)
            return of_x(x), (of_y or of_x)(y)

        return Task(draw, self.truth)


def normal(covariance: np.ndarray) -> Task:
    d, root = len(covariance) // 2, np.linalg.cholesky(covariance)
    blocks = covariance[:d, :d], covariance[d:, d:], covariance
    of_x, of_y, joint = (np.linalg.slogdet(each)[1] for each in blocks)
    return Task(
        lambda random, n: tuple(np.hsplit(random.normal(size=(n, 2 * d)) @ root.T, 2)),
        (of_x + of_y - joint) / 2,
    )


def pairs(d: int, count: int = 2, r: float = 0.8) -> Task:
    """Normal vectors whose first coordinates are correlated one to one."""
    return normal(np.eye(2 * d) + np.kron([[0, r], [r, 0]], np.diag(np.arange(d) < count)))


def student(d: int, freedom: int) -> Task:
    """Uncorrelated vectors that share only their scale."""

    def draw(random: Random, n: int) -> tuple[np.ndarray, np.ndarray]:
        scale = np.sqrt(random.chisquare(freedom, (n, 1)) / freedom)
        return tuple(random.normal(size=(2, n, d)) / scale)

    half, whole = (stats.multivariate_t(shape=np.eye(each), df=freedom) for each in (d, 2 * d))
    return Task(draw, 2 * half.entropy() - whole.entropy())


def additive(width: float) -> Task:
    def draw(random: Random, n: int) -> tuple[np.ndarray, np.ndarray]:
        x = random.random(n)
        return x, x + random.uniform(-width, width, n)

    return Task(draw, 0.25 / width if width > 0.5 else width - math.log(2 * width))


def spiral(axis: int) -> Warp:
    """Turn two coordinates by an angle that grows with the vector's length."""

    def warp(x: np.ndarray) -> np.ndarray:
        turned = (x[:, axis] + 1j * x[:, axis + 1]) * np.exp(1j * (x**2).mean(axis=1))
        return np.column_stack([x[:, :axis], turned.real, turned.imag, x[:, axis + 2 :]])

    return warp


def bimodal(share: float, first: float, second: float) -> Warp:
    grid = np.linspace(-8, 13, 10_000)
    cdf = share * special.ndtr(grid - first) + (1 - share) * special.ndtr(grid - second)
    return lambda x: np.interp(special.ndtr(x), cdf, grid)


def wiggly(*waves: tuple[float, float, float]) -> Warp:
    return lambda x: x + sum(height * np.sin(rate * x + phase) for height, rate, phase in waves)


def swiss_roll(x: np.ndarray) -> np.ndarray:
    angle = 1.5 * np.pi * (1 + 2 * x)
    return angle * np.hstack([np.cos(angle), np.sin(angle)]) / 21


def half_cube(x: np.ndarray) -> np.ndarray:
    return x * np.sqrt(np.abs(x))


def beyond_normal() -> dict[str, Task]:
    pair = pairs(1, r=0.75)
    tasks = {
        "normal 1": pair,
        "uniform margins 1": pair.warped(special.ndtr),
        "additive 0.1": additive(0.1),
        "additive 0.75": additive(0.75),
        "bimodal 1": pair.warped(bimodal(0.3, 0, 5), bimodal(0.5, -1, 3)),
        "wiggly 1": pair.warped(
            wiggly((0.4, 1, 0), (0.2, 1.7, 1), (0.03, 3.3, -2.5)),
            wiggly((-0.4, 0.4, 0), (0.17, 1.3, 3.5), (0.02, 4.3, -2.5)),
        ),
        "half-cube 1": pair.warped(half_cube),
        "Swiss roll": pair.warped(special.ndtr).warped(swiss_roll, np.asarray),
    }
    tasks |= {f"dense {d}": normal((np.eye(2 * d) + 1) / 2) for d in (2, 3, 5, 25, 50)}
    tasks |= {f"two pairs {d}": pairs(d) for d in (2, 3, 5, 25)}
    for d, freedom in (1, 1), (2, 1), (2, 2), (3, 2), (3, 3), (5, 2), (5, 3):
        tasks[f"Student {d}, ν = {freedom}"] = student(d, freedom)
    for d, freedom in (1, 1), (2, 1), (3, 2), (5, 2):
        tasks[f"asinh Student {d}, ν = {freedom}"] = student(d, freedom).warped(np.arcsinh)
    for d in (3, 5, 25):
        uniform = pairs(d).warped(special.ndtr)
        tasks[f"uniform margins {d}"] = uniform
        tasks[f"half-cube {d}"] = pairs(d).warped(half_cube)
        tasks[f"spiral {d}"] = pairs(d).warped(spiral(0), spiral(1))
        tasks[f"uniform spiral {d}"] = uniform.warped(spiral(0), spiral(1))
    return tasks


def clusters(d: int, count: int, *, labelled: bool = False) -> Task:
    """x and y share only which of several distant clusters they lie in."""
    centers = 30 / math.sqrt(d) * np.random.default_rng(0).normal(size=(2, count, d))

    def draw(random: Random, n: int) -> tuple[np.ndarray, np.ndarray]:
        labels = random.integers(count, size=n)
        x, y = centers[:, labels] + random.normal(size=(2, n, d))
        return x, labels.astype(str) if labelled else y

    return Task(draw, math.log(count))


def curve(d: int, function: Warp) -> Task:
    """y is a function of x plus normal noise. Its entropy comes from a fine histogram."""

    def draw(random: Random, n: int, d: int = d) -> tuple[np.ndarray, np.ndarray]:
        x = random.normal(size=(n, d))
        return x, function(x) + 0.3 * random.normal(size=n)

    counts = np.histogram(draw(np.random.default_rng(0), 10**6, 3)[1], 1000)
    return Task(
        draw, stats.rv_histogram(counts, density=False).entropy() - stats.norm(0, 0.3).entropy()
    )


def mixing(x: np.ndarray) -> np.ndarray:
    return x @ np.random.default_rng(0).normal(size=(x.shape[1],) * 2)


def others() -> dict[str, Task]:
    shifted = Task(
        lambda random, n: ((x := random.normal(size=(n, 30))), x.sum(axis=1) > 0), math.log(2)
    )
    return {
        "2 clusters 10": clusters(10, 2),
        "10 clusters 3": clusters(3, 10),
        "10 clusters 20": clusters(20, 10),
        "10 classes 50": clusters(50, 10, labelled=True),
        "half space 30": shifted,
        "sine 3": curve(3, lambda x: np.sin(3 * x[:, 0])),
        "sine 20": curve(20, lambda x: np.sin(3 * x[:, 0])),
        "sum of curves 10": curve(10, lambda x: np.abs(x[:, 0]) + np.tanh(2 * x[:, 1]) + x[:, 2]),
        "product 10": curve(10, lambda x: x[:, 0] * x[:, 1]),
        "20 weak pairs": pairs(20, 20, 0.3),
        "10 strong pairs": pairs(10, 10, 0.9),
        "mixed, then log-normal 10": pairs(10, 3).warped(mixing).warped(np.exp),
        "log-normal, then mixed 10": pairs(10, 3).warped(lambda x: np.exp(x / 2)).warped(mixing),
        "rounded 10": pairs(10).warped(lambda x: np.round(4 * x)),
        "folded 10": pairs(10).warped(lambda x: np.where(np.abs(x) < 1, -x, x)),
        "independent 1": pairs(1, 0),
        "independent 25": pairs(25, 0),
        "independent, heavy tails 5": pairs(5, 0).warped(lambda x: x / x[:, :1]),
    }
