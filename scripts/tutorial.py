"""Repeat the experiments of Silva et al., "An Introduction to Information Theoretic Learning,
Part I: Foundations" (2016), and print our numbers beside the paper's.

    python scripts/tutorial.py

The pictures go to outputs/tutorial_figure_2.png and so on.
"""

import math
from collections.abc import Iterator
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes

from torchitl import estimators as est

Row = tuple[str, str, str]  # what was measured, the paper's result and ours

RANDOM = np.random.default_rng(2016)
# The worked example's counts by quartiles of x and y. It does not cut the two blocks of 93.
WORKED_COUNTS = np.array([[24, 23, 32, 46], [23, 23, 47, 32], [46, 33, 23, 23], [32, 46, 23, 24]])


def summary(values: list[float]) -> str:
    return f"{np.mean(values):.4f} ± {np.std(values):.4f}"


def printed_spacing_entropy(x: np.ndarray, grid: int = 100) -> float:
    """Equations (38) and (39) as printed, on an even grid. The paper does not give its grid."""
    u = np.arange(1, grid + 1) / (grid + 1)
    quantiles = np.sort(x)[np.ceil(len(x) * u / u[-1] - 1e-9).astype(int) - 1]
    return float(np.log(np.diff(quantiles) / np.diff(u)).mean())


def figure_2(left: Axes, right: Axes) -> Iterator[Row]:
    """Order statistics on uniform data, whose entropy is 0."""
    estimators = {
        "(38) as printed": printed_spacing_entropy,
        "spacing_entropy": est.spacing_entropy,
    }
    for axes, size, paper in ((left, 500, "a large bias"), (right, 5000, "less bias")):
        for name, estimator in estimators.items():
            found = [estimator(RANDOM.random(size)) for _ in range(5000)]
            axes.hist(found, np.linspace(-0.18, 0.06, 160), alpha=0.7, label=name)
            yield (
                f"Figure 2, N = {size}, {name}",
                paper if "38" in name else "true: 0",
                summary(found),
            )
        axes.set(title=f"Entropy of {size} uniform samples", xlabel="nats")
        axes.legend()


def figure_3(left: Axes, right: Axes) -> Iterator[Row]:
    """The histogram's bias for independent pairs."""
    draws = RANDOM.random((500, 2, 300))
    edges = np.linspace(0, 1, 11)
    centers = (edges[1:] + edges[:-1]) / 2
    left.plot(*draws[0], ".", markersize=4)
    left.plot(*np.meshgrid(centers, centers), "+", color="gray")
    left.set(title="300 independent pairs, and the bins' centres", aspect="equal")
    for correction in (None, "miller", "bub"):
        found = [
            est.histogram_mutual_information(x, y, bins=edges, correction=correction)
            for x, y in draws
        ]
        name = correction or "no correction"
        right.hist(found, np.linspace(-0.1, 0.25, 60), alpha=0.6, label=name)
        yield f"Figure 3, {name}", "true: 0" if correction else "0.15 ± 0.02", summary(found)
    right.set(title="Mutual information in 500 runs", xlabel="nats")
    right.legend()


def worked_sample() -> np.ndarray:
    """500 pairs with the worked example's counts, laid evenly within each cell."""
    cells = np.repeat(np.arange(16), WORKED_COUNTS.ravel())
    within = np.outer([0.754877666, 0.569840291], np.arange(len(cells))) % 1
    return (np.divmod(cells, 4) + within) / 4


def figure_4(left: Axes, right: Axes) -> Iterator[Row]:
    """Darbellay and Vajda's partition for normal pairs with correlation 0.3."""
    worked = worked_sample()
    for level in (0.25, 0.05):
        found = est.adaptive_mutual_information(*worked, significance=level)
        paper = "0.0432" if level == 0.25 else "0.0432, from cuts that this level rejects"
        yield f"Worked partition, χ² test at {level:.0%}", paper, f"{found:.6f}"
    draws = RANDOM.multivariate_normal([0, 0], [[1, 0.3], [0.3, 1]], (1000, 500))
    estimates = [est.adaptive_mutual_information(*pairs.T) for pairs in draws]
    yield "Figure 4, 1000 runs", "true: 0.0472", summary(estimates)

    left.plot(*draws[0].T, ".", markersize=3)
    x, y = np.quantile(draws[0], np.linspace(0, 1, 5), axis=0).T
    left.vlines(x[1:4], y[[0, 0, 2]], y[[2, 4, 4]], "black", linewidth=[0.7, 1.5, 0.7])
    left.hlines(y[1:4], x[[0, 0, 2]], x[[2, 4, 4]], "black", linewidth=[0.7, 1.5, 0.7])
    left.set(title="500 pairs, cut as in the worked example", aspect="equal")
    right.hist(estimates, 40)
    right.axvline(-math.log(1 - 0.3**2) / 2, color="black", linestyle="--", label="true value")
    right.set(title="Mutual information in 1000 runs", xlabel="nats")
    right.legend()


def markov_chain(transition: np.ndarray, length: int) -> np.ndarray:
    states = [0]
    for chance in RANDOM.random(length - 1):
        states.append(int(chance < transition[states[-1], 1]))
    return np.array(states)


def figure_5(left: Axes, right: Axes) -> Iterator[Row]:
    """Lempel-Ziv rates: of the paper's chain, and of one whose memory matters more."""
    yield "Complexity of 0001101001000101", "6", str(est.lz_complexity("0001101001000101"))
    lengths = np.arange(50, 4001, 50)
    for axes, p01, p10, paper in ((left, 0.8, 0.1, "0.497"), (right, 0.05, 0.05, "")):
        transition = np.array([[1 - p10, p10], [p01, 1 - p01]])
        rate = est.markov_entropy_rate(transition, base=2)
        chain = f"p01 = {p01}, p10 = {p10}"
        yield f"Rate in bits by (52), {chain}", paper, f"{rate:.4f}"
        runs = [markov_chain(transition, lengths[-1]) for _ in range(3)]
        for name, color, options in (
            ("Lempel-Ziv", "C0", {}),
            ("blocks of 10", "C1", {"method": "block", "block": 10}),
        ):
            curves = np.array(
                [[est.entropy_rate(x[:n], base=2, **options) for x in runs] for n in lengths]
            )
            axes.plot(lengths, curves, color=color, linewidth=1)[0].set_label(name)
            yield f"Figure 5, {name}, {chain}", f"true: {rate:.3f}", summary(curves[-1].tolist())
        axes.axhline(rate, color="black", linestyle="--", label="true rate")
        axes.set(title=chain, xlabel="symbols", ylabel="bits a symbol")
        axes.legend()


def main() -> None:
    Path("outputs").mkdir(exist_ok=True)
    print("| experiment | the paper | ours |\n| --- | --- | --- |")
    for experiment in (figure_2, figure_3, figure_4, figure_5):
        figure, axes = plt.subplots(1, 2, figsize=(10, 4), layout="constrained")
        for row in experiment(*axes):
            print("| " + " | ".join(row) + " |")
        figure.savefig(f"outputs/tutorial_{experiment.__name__}.png", dpi=100)


if __name__ == "__main__":
    main()
