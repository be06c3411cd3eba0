"""Time `torchitl.estimators` beside SciPy, scikit-learn and NumPy, and ennemi and infomeasure if
they are installed.

    python scripts/benchmarks/estimators.py [WORD ...]

Words pick the rows whose title holds one of them.
"""

import contextlib
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from scipy import signal, stats
from sklearn.feature_selection import mutual_info_classif, mutual_info_regression
from sklearn.metrics import mutual_info_score
from sklearn.neighbors import KernelDensity
from timing import machine, print_header, print_row, time_side_by_side

from torchitl import estimators as est

infomeasure: Any = None
with contextlib.suppress(ImportError):
    import infomeasure
ennemi: Any = None
with contextlib.suppress(ImportError):
    import ennemi

RANDOM = np.random.default_rng(2016)
SMALL, LARGE, HUGE = 500, 10**5, 10**6
Estimator = Callable[..., Any]


class Case(NamedTuple):
    """One estimate: how to draw N samples, and everyone's way to compute it from them."""

    title: str
    sizes: tuple[int, ...]
    draw: Callable[[int], tuple]
    ours: Estimator
    peers: dict[str, Estimator]


def normal(n: int, d: int = 1) -> np.ndarray:
    """Of exactly unit variance, so that all sides measure the same distances."""
    return stats.zscore(RANDOM.normal(size=(n, d))).squeeze()


def related(n: int, d: int = 1) -> tuple[np.ndarray, np.ndarray]:
    x = normal(n, d)
    return x, stats.zscore(0.6 * x + 0.8 * normal(n, d))


def symbols(n: int, alphabet: int = 16) -> tuple[np.ndarray, np.ndarray]:
    x = RANDOM.integers(alphabet, size=n)
    return x, (x + RANDOM.integers(alphabet // 2, size=n)) % alphabet


def labelled(n: int) -> tuple[np.ndarray, np.ndarray]:
    labels = RANDOM.integers(4, size=n)
    return normal(n) + labels, labels


def scipy_discrete_entropy(x: np.ndarray) -> float:
    return stats.entropy(np.unique(x, return_counts=True)[1])


def numpy_histogram_information(x: np.ndarray, y: np.ndarray) -> float:
    p = np.histogram2d(x, y, bins=10)[0] / len(x)
    return np.sum(p[p > 0] * np.log(p[p > 0] / np.outer(p.sum(1), p.sum(0))[p > 0]))


def numpy_histogram_entropy(x: np.ndarray) -> float:
    counts, rows, columns = np.histogram2d(*x.T, bins=20)
    p = counts[counts > 0] / len(x)
    return np.log((rows[1] - rows[0]) * (columns[1] - columns[0])) - p @ np.log(p)


def sklearn_density(kernel: str, bandwidth: float) -> Estimator:
    def density(x: np.ndarray, at: np.ndarray) -> np.ndarray:
        model = KernelDensity(kernel=kernel, bandwidth=bandwidth).fit(x[:, None])
        return np.exp(model.score_samples(at[:, None]))

    return density


def by_infomeasure(measure: str, approach: str, **options: Any) -> dict[str, Estimator]:
    if infomeasure is None:
        return {}
    return {"infomeasure": partial(getattr(infomeasure, measure), approach=approach, **options)}


def discrete_cases() -> Iterator[Case]:
    sizes = (SMALL, HUGE)
    peers = {"SciPy": scipy_discrete_entropy} | by_infomeasure("entropy", "discrete")
    for kind, draw in {
        "16 symbols": lambda n: symbols(n)[:1],
        "sparse ids": lambda n: (RANDOM.choice(RANDOM.integers(2**62, size=n // 100), n),),
        "mostly distinct ids": lambda n: (RANDOM.choice(RANDOM.integers(2**62, size=n), n),),
        "words": lambda n: (np.char.add("word", RANDOM.zipf(2, n).astype("U6")),),
    }.items():
        yield Case(f"discrete_entropy, {kind}", sizes, draw, est.discrete_entropy, peers)
    peers = {"scikit-learn": mutual_info_score} | by_infomeasure("mutual_information", "discrete")
    yield Case(
        "discrete_mutual_information", sizes, symbols, est.discrete_mutual_information, peers
    )
    for count, ours in enumerate((est.entropy_from_counts, est.discrete_divergence), 1):
        yield Case(
            ours.__name__,
            sizes,
            lambda n, count=count: tuple(RANDOM.integers(1, 100, (count, n))),
            ours,
            {"SciPy": stats.entropy},
        )
    yield Case("lz_complexity", (10**7,), lambda n: symbols(n, 2)[:1], est.lz_complexity, {})


def entropy_cases() -> Iterator[Case]:
    def points(d: int) -> Callable[[int], tuple]:
        return lambda n: (normal(n, d),)

    spacing = {"SciPy": stats.differential_entropy}
    yield Case("spacing_entropy", (SMALL, LARGE, HUGE), points(1), est.spacing_entropy, spacing)
    knn = by_infomeasure("entropy", "kl", k=3, minkowski_p=2, noise_level=0)
    for d in (1, 3, 6):
        yield Case(f"knn_entropy, d = {d}", (SMALL, LARGE), points(d), est.knn_entropy, knn)
    yield Case(
        "graph_entropy, knn, d = 2",
        (SMALL, LARGE),
        points(2),
        partial(est.graph_entropy, alpha=0.9),
        by_infomeasure("entropy", "renyi", k=3, alpha=0.9),
    )
    tree = partial(est.graph_entropy, alpha=0.9, graph="mst")
    for d in (2, 3):
        yield Case(f"graph_entropy, mst, d = {d}", (LARGE,), points(d), tree, {})
    yield Case(
        "histogram_entropy, d = 2",
        (SMALL, HUGE),
        points(2),
        partial(est.histogram_entropy, bins=20),
        {"NumPy": numpy_histogram_entropy},
    )
    for window, peers in {
        "gaussian": {
            "scikit-learn": sklearn_density("gaussian", 0.2),
            "SciPy": lambda x, at: stats.gaussian_kde(x, 0.2 / x.std(ddof=1))(at),
        },
        "rectangular": {"scikit-learn": sklearn_density("tophat", 0.1)},
    }.items():
        yield Case(
            f"parzen_density, {window}, 500 points",
            (SMALL, LARGE),
            lambda n: (normal(n), np.linspace(-2, 2, 500)),
            lambda x, at, window=window: est.parzen_density(x, at=at, width=0.2, window=window),
            peers,
        )


def information_cases() -> Iterator[Case]:
    sizes = (SMALL, LARGE)
    ksg = by_infomeasure("mutual_information", "ksg", k=3, noise_level=0)
    sklearn = {"scikit-learn": lambda x, y: mutual_info_regression(x[:, None], y)[0]}
    ours = est.knn_mutual_information
    yield Case("knn_mutual_information", sizes, related, ours, sklearn | ksg)
    yield Case("knn_mutual_information, d = 2 + 2", sizes, lambda n: related(n, 2), ours, ksg)
    yield Case(
        "knn_mutual_information, k = 50",
        sizes,
        related,
        partial(ours, k=50),
        {"scikit-learn": lambda x, y: mutual_info_regression(x[:, None], y, n_neighbors=50)[0]},
    )
    yield Case(
        "knn_mutual_information, rounded to 0.1",
        sizes,
        lambda n: tuple(np.round(related(n), 1)),
        ours,
        sklearn,
    )
    yield Case(
        "knn_mutual_information, labels",
        sizes,
        labelled,
        partial(ours, discrete_y=True),
        {"scikit-learn": lambda x, y: mutual_info_classif(x[:, None], y)[0]},
    )
    yield Case(
        "histogram_mutual_information, equal bins",
        (SMALL, LARGE, HUGE),
        related,
        partial(est.histogram_mutual_information, bins=10),
        {"NumPy": numpy_histogram_information},
    )
    yield Case("adaptive_mutual_information", (HUGE,), related, est.adaptive_mutual_information, {})
    yield Case("mst_divergence, d = 2", (LARGE,), lambda n: related(n, 2), est.mst_divergence, {})


def table_cases() -> Iterator[Case]:
    def table(n: int) -> tuple[np.ndarray, np.ndarray]:
        columns = normal(n, 20)
        return columns, stats.zscore(columns[:, :5] @ np.arange(5) + normal(n))

    def classified(n: int) -> tuple[np.ndarray, np.ndarray]:
        columns, y = table(n)
        return columns, np.digitize(y, [-0.5, 0.5])

    def confounded(n: int) -> tuple[np.ndarray, ...]:
        z, a, b = normal(n, 3), normal(n), normal(n)
        return z.sum(axis=1) + a, z.sum(axis=1) + a + b, z

    def coupled(n: int) -> tuple[np.ndarray, np.ndarray]:
        source = normal(n)
        return source, signal.lfilter([1], [1, -0.5], np.roll(source, 1) + normal(n))

    sizes = (SMALL, 20_000)
    for kind, draw, peer in (
        ("number", table, mutual_info_regression),
        ("class", classified, mutual_info_classif),
    ):
        title = f"feature_information, 20 columns and a {kind}"
        yield Case(title, sizes, draw, est.feature_information, {"scikit-learn": peer})
    conditional, transfer = {}, by_infomeasure("transfer_entropy", "ksg", k=3, noise_level=0)
    if ennemi is not None:
        conditional["ennemi"] = lambda x, y, z: ennemi.estimate_mi(y, x, cond=z).item()
        transfer["ennemi"] = lambda s, t: ennemi.estimate_mi(t, s, 1, cond=t, cond_lag=1).item()
    if infomeasure is not None:
        conditional["infomeasure"] = lambda x, y, z: infomeasure.mutual_information(
            x, y, cond=z, approach="ksg", k=3, noise_level=0
        )
    title = "conditional_mutual_information, 3 conditions"
    yield Case(title, sizes, confounded, est.conditional_mutual_information, conditional)
    yield Case("transfer_entropy", (SMALL, LARGE), coupled, est.transfer_entropy, transfer)
    for d in (1, 25):
        title = f"mutual_information, d = {d} + {d}"
        yield Case(title, sizes, partial(related, d=d), est.mutual_information, {})


def measure(case: Case, size: int) -> list[str]:
    """The cells of one row: our time, and the fastest peer's time and distance from our result."""
    data, results = case.draw(size), {}

    def runner(name: str, function: Estimator) -> Callable[[], None]:
        return lambda: results.update({name: function(*data)})

    contenders = {"ours": case.ours} | case.peers
    seconds = time_side_by_side({name: runner(name, each) for name, each in contenders.items()})
    cells = [case.title, f"{size:,}", milliseconds(seconds["ours"])]
    if not case.peers:
        return cells + [""] * 4
    peer = min(case.peers, key=seconds.__getitem__)
    speedup = seconds[peer] / seconds["ours"]
    difference = np.max(np.abs(results[peer] - results["ours"]))
    return [*cells, peer, milliseconds(seconds[peer]), f"{speedup:.1f}", f"{difference:.0e}"]


def milliseconds(seconds: float) -> str:
    return np.format_float_positional(1e3 * seconds, 3, fractional=False, trim="-")


def main(words: list[str]) -> None:
    print(machine() + ("" if infomeasure else "; infomeasure is not installed"))
    print_header("estimate", "N", "ms", "fastest peer", "its ms", "speed-up", "results differ by")
    for case in (*discrete_cases(), *entropy_cases(), *information_cases(), *table_cases()):
        if not words or any(word in case.title for word in words):
            for size in case.sizes:
                print_row(measure(case, size))


if __name__ == "__main__":
    main(sys.argv[1:])
