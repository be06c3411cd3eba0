"""The conventions that every estimator of samples keeps. A new one needs one line here."""

import math
import random
import subprocess
import sys
from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd
import pytest
import torch

from tests.estimators.data import NORMAL_ENTROPY, normal, normal_information, normal_pair
from torchitl import estimators as est


class Measure(NamedTuple):
    function: partial
    arguments: str  # the names of its samples, one letter each

    def __call__(self, x, y, **options):
        return self.function(*(x, y)[: len(self.arguments)], **options)


def measure(function, arguments, **options):
    name = "-".join([function.__name__, *map(str, options.values())])
    return pytest.param(Measure(partial(function, **options), arguments), id=name)


ENTROPIES = [
    measure(est.spacing_entropy, "x"),
    measure(est.knn_entropy, "x"),
    measure(est.graph_entropy, "x", alpha=0.99),
    measure(est.graph_entropy, "x", alpha=0.99, graph="mst"),
    measure(est.histogram_entropy, "x", bins=100),
    measure(est.maxent_entropy, "x"),
    measure(est.mixture_entropy, "x", components=2),
]
RANK_INFORMATIONS = [
    measure(est.knn_mutual_information, "xy"),
    measure(est.copula_mutual_information, "xy", alpha=0.99),
    measure(est.adaptive_mutual_information, "xy"),
    measure(est.adaptive_mutual_information, "xy", partition="kmeans"),
]
INFORMATIONS = [*RANK_INFORMATIONS, measure(est.histogram_mutual_information, "xy")]
DIVERGENCES = [measure(est.mst_divergence, "xy", alpha=0.8)]
DISCRETE = [
    measure(est.discrete_entropy, "x"),
    measure(est.conditional_entropy, "yx"),
    measure(est.discrete_mutual_information, "xy"),
    measure(est.entropy_rate, "x"),
    measure(est.entropy_rate, "x", method="block", block=2),
    measure(est.mutual_information_rate, "xy"),
]
MIXED = [
    measure(est.mutual_information, "xy"),
    Measure(partial(est.conditional_mutual_information, z=normal(120, seed=1)), "xy"),
]
CONTINUOUS = ENTROPIES + INFORMATIONS + DIVERGENCES
SEEDED = ENTROPIES + RANK_INFORMATIONS + DIVERGENCES
ALL = CONTINUOUS + DISCRETE + MIXED

# Small integers: every dtype holds them exactly, and they have many ties.
X, Y = np.round(4 * np.array(normal_pair(120, 0.9))) + np.array([[0], [3]])
EPOCH = 1_700_000_000_000_000_000

FORMS = {
    "list": lambda v: v.tolist(),
    "tuple": lambda v: tuple(v.astype(int).tolist()),
    "generator": lambda v: (each for each in v),
    "int8": lambda v: v.astype(np.int8),
    "float32": lambda v: v.astype(np.float32),
    "big-endian": lambda v: v.astype(">f8"),
    "object": lambda v: v.astype(object),
    "column": lambda v: v[:, None],
    "strided": lambda v: np.repeat(v, 2)[::2],
    "read-only": lambda v: np.frombuffer(v.tobytes()),
    "series": lambda v: pd.Series(v, index=np.arange(len(v))[::-1]),
    "nullable": lambda v: pd.Series(v).astype("Int64"),
    "frame": lambda v: pd.DataFrame({"a": v}),
    "bfloat16": lambda v: torch.tensor(v).bfloat16(),
    "requires_grad": lambda v: torch.tensor(v, requires_grad=True),
    "list of tensors": lambda v: list(torch.tensor(v, requires_grad=True)),
    "timestamps": lambda v: v.astype(np.int64) + EPOCH,
    "uint64": lambda v: (v + 100).astype(np.uint64) + np.uint64(2**63),
    "huge integers": lambda v: [int(each) + 10**30 for each in v],
    "datetime64": lambda v: (v.astype(np.int64) + EPOCH).astype("datetime64[ns]"),
    "zoned times": lambda v: pd.Series(pd.to_datetime(v.astype(np.int64) + EPOCH, utc=True)),
}


@pytest.mark.parametrize("f", ALL)
def test_every_form_of_input_gives_the_same_float(f):
    expected = f(X, Y)
    assert type(expected) is float
    assert math.isfinite(expected)
    for name, form in FORMS.items():
        assert f(form(X), form(Y)) == pytest.approx(expected, abs=1e-9), name


@pytest.mark.parametrize("f", ALL)
def test_base(f):
    assert f(X, Y, base=2) == pytest.approx(f(X, Y) / math.log(2))
    for base in (1, 0, -2, math.nan):
        with pytest.raises(ValueError, match=f"base .* got {base}"):
            f(X, Y, base=base)


@pytest.mark.parametrize("f", ALL)
def test_inputs_and_global_generators_are_left_alone(f):
    def state():
        return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()

    x, y, before = X.copy(), Y.copy(), state()
    assert f(x, y) == f(x, y)
    assert state() == before
    assert (x == X).all()
    assert (y == Y).all()


@pytest.mark.parametrize("f", SEEDED)
def test_seed_decides_the_ties(f):
    assert len({f(X, Y, seed=seed) for seed in range(4)}) > 1
    with pytest.raises(ValueError, match=r"seed .* got -1"):
        f(*normal_pair(50), seed=-1)


@pytest.mark.parametrize("f", ALL)
@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (np.append(X[1:], np.nan), "NaN"),
        (np.append(X[1:], -np.inf), "-inf"),
        ([*X[1:], None], "None"),
        (pd.array([*X[1:].astype(int), None], dtype="Int64"), "NaN|<NA>"),
        (np.ma.masked_equal(X, 0), "masked"),
        ([], "empty"),
        (np.zeros((120, 2, 2)), r"\(120, 2, 2\)"),
        ([[1, 2], [3]], "different lengths"),
        (3.0, "shape"),
    ],
)
def test_bad_samples_are_named(f, bad, message):
    for name, samples in zip(f.arguments, [(bad, Y), (X, bad)], strict=False):
        with pytest.raises(ValueError, match=rf"^{name} .*({message})"):
            f(*samples)


@pytest.mark.parametrize("f", CONTINUOUS)
@pytest.mark.parametrize("bad", [["a"] * 120, X + 1j])
def test_continuous_samples_must_be_real(f, bad):
    with pytest.raises(ValueError, match="x must hold real numbers"):
        f(bad, Y)


@pytest.mark.parametrize("f", [*INFORMATIONS, *DISCRETE[1:3], DISCRETE[-1]])
def test_lengths_must_agree(f):
    with pytest.raises(
        ValueError, match=r"x and y .* same number of samples, got (120 and 7|7 and 120)"
    ):
        f(X, Y[:7])


@pytest.mark.parametrize("f", [*INFORMATIONS, *DISCRETE[1:3], DISCRETE[-1]])
def test_pandas_indexes_must_agree(f):
    x, y = pd.Series(X), pd.Series(Y).sort_values()
    with pytest.raises(ValueError, match=r"x and y must have the same index.*align"):
        f(x, y)
    assert f(*x.align(y)) == f(X, Y)


@pytest.mark.parametrize("f", [*ENTROPIES[1:3], *INFORMATIONS[:2]])
def test_k_must_be_below_n(f):
    with pytest.raises(ValueError, match="k=120 and N=120"):
        f(X, Y, k=120)
    for k in (0, 2.5):
        with pytest.raises(ValueError, match=f"k .* got {k}"):
            f(X, Y, k=k)


@pytest.mark.parametrize("f", SEEDED)
def test_a_handful_of_samples_is_enough(f):
    for x in ([0.3, 1.0, 2.5, 2.9], [0, 0, 0, 1], [0, 0, 1, 1]):
        assert math.isfinite(f(x, [1, 0, 4, 2]))


@pytest.mark.parametrize("f", ENTROPIES)
class TestEntropies:
    def test_constant(self, f):
        assert f(np.full(50, 0.1), None) == -math.inf

    @pytest.mark.parametrize("scale", [1e-200, 1e6, 1e200])
    def test_units_add_their_logarithm(self, f, scale):
        for x in (normal(300), X):
            assert f(x * scale, None) == pytest.approx(f(x, None) + math.log(scale), abs=1e-6)

    @pytest.mark.parametrize(
        "damage",
        [
            lambda x: x.round(1),
            lambda x: x.round(3),
            lambda x: torch.tensor(x).bfloat16(),
            lambda x: (x + 1e4).astype(np.float32),
            lambda x: np.diff(100 + x.round(1).cumsum()),
            lambda x: np.diff((100 + x.round(1).cumsum()).astype(np.float32)),
            lambda x: np.repeat(x, 4),
            lambda x: np.random.default_rng(1).choice(x, len(x)),
        ],
        ids=[
            "0.1",
            "0.001",
            "bfloat16",
            "offset",
            "differences",
            "float32-differences",
            "repeats",
            "bootstrap",
        ],
    )
    def test_tied_normal_data(self, f, damage):
        assert f(damage(normal(4000)), None) == pytest.approx(NORMAL_ENTROPY, abs=0.06)

    def test_rounding_is_not_undone_by_a_shared_seed(self, f):
        x = np.floor(2 * np.random.default_rng(0).random(4000))
        assert f(x, None, seed=0) == pytest.approx(math.log(2), abs=0.12)

    def test_a_mass_of_zeros_lowers_the_entropy(self, f):
        assert -math.inf < f(np.maximum(normal(2000), 0), None) < 0.5

    def test_a_given_resolution_sets_the_width_of_a_value(self, f):
        x = 2.0 * (normal(4000) > 0) + 1e12
        assert f(x, None, resolution=2) == pytest.approx(math.log(4), abs=0.12)
        assert f(np.ones(4000), None, resolution=0.1) == pytest.approx(math.log(0.1), abs=0.12)
        for bad in (-1, 0, math.nan, [1, 1]):
            with pytest.raises(ValueError, match=r"^resolution"):
                f(x, None, resolution=bad)


@pytest.mark.parametrize("f", INFORMATIONS)
class TestInformations:
    def test_constant(self, f):
        assert f(X, np.ones(120)) == f(np.ones(120), Y) == 0

    @pytest.mark.parametrize("scale", [1e-200, 1e6])
    def test_units_do_not_matter(self, f, scale):
        for x, y in (normal_pair(300), (X / 10, Y)):
            assert f(x * scale, y) == pytest.approx(f(x, y), abs=1e-9)

    def test_rounded(self, f):
        found = f(*np.round(normal_pair(4000), 1))
        assert found == pytest.approx(normal_information(0.6), abs=0.04)

    def test_ties_make_up_no_dependence(self, f):
        x, y = np.maximum(normal_pair(3000, 0), 0)
        order = np.argsort(x == 0, kind="stable")  # nor does the order of the rows
        assert f(x[order], y[order]) < 0.03


@pytest.mark.parametrize("f", RANK_INFORMATIONS)
@pytest.mark.parametrize(
    "damage",
    [
        lambda pair: np.exp(4 * pair),
        lambda pair: np.column_stack([pair, [1e15, 0]]),
    ],
    ids=["heavy tails", "outlier"],
)
def test_information_of_damaged_pairs(f, damage):
    found = f(*damage(np.array(normal_pair(4000))))
    assert found == pytest.approx(normal_information(0.6), abs=0.05)


@pytest.mark.parametrize(
    ("module", "call"),
    [
        ("sklearn.mixture", lambda: est.mixture_entropy(X)),
        ("sklearn.cluster", lambda: est.adaptive_mutual_information(X, Y, partition="kmeans")),
        ("pydivsufsort", lambda: est.lz_complexity(X)),
    ],
)
def test_a_missing_extra_names_the_install_command(monkeypatch, module, call):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ImportError, match=r"pip install 'torchitl\[estimators\]'"):
        call()


def test_importing_needs_no_extra():
    blocked = "import sys; sys.modules.update(sklearn=None, pydivsufsort=None, pandas=None)"
    code = f"{blocked}; from torchitl.estimators import *; print(spacing_entropy([1, 1]))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "-inf\n"


@pytest.mark.parametrize("dtype", [torch.float64, torch.int64])
def test_a_tensor_can_still_grow(dtype):
    x = torch.arange(50, dtype=dtype) ** 2
    est.mutual_information(x, x)
    assert len(x.resize_(1000)) == 1000
