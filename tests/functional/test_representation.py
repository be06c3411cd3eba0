"""Linear CKA and the effective rank, which take no width. The contract suite has kernel CKA."""

import functools
import math
from unittest import mock

import numpy as np
import pytest
import torch

from tests.contract.checks import assert_matches_reference
from tests.contract.measures import PAIRED, Measure
from torchitl.functional import cka, effective_rank
from torchitl.kernels.numba.fast_forms import cka as whole
from torchitl.kernels.numba.matrices import tiled_alignment

assert_close = functools.partial(torch.testing.assert_close, check_dtype=False)
tall_and_wide = pytest.mark.parametrize("d", [3, 40])
MEASURES = {
    "cka": cka,
    "unbiased": functools.partial(cka, unbiased=True),
    "rank": lambda x, _, **options: effective_rank(x, **options),
    "ratio": lambda x, _, **options: effective_rank(x, alpha=2, **options),
}
every_measure = pytest.mark.parametrize("measure", MEASURES.values(), ids=MEASURES)


def related(*shape):
    x = torch.randn(shape).double()
    return x, (x[..., 1:] + torch.randn(shape)[..., 1:] + 2).float().double()


def hsic_by_tuples(x, y, weights, unbiased):
    """The mean of `K_ij (L_ij + L_qr - 2 L_iq)`, over all indices or over distinct ones."""
    tuples = [t for t in np.ndindex((len(x),) * 4) if not unbiased or len(set(t)) == 4]
    i, j, q, r = indices = torch.tensor(tuples).T
    of_x, of_y, weight = x @ x.T, y @ y.T, weights[indices].prod(0)
    return weight @ (of_x[i, j] * (of_y[i, j] + of_y[q, r] - 2 * of_y[i, q])) / weight.sum()


@tall_and_wide
@pytest.mark.parametrize("unbiased", [False, True])
@pytest.mark.parametrize("weighted", [False, True])
def test_linear_cka_matches_its_definition(d, unbiased, weighted):
    x, y = related(9, d)
    weights = torch.rand(9).double() if weighted else torch.ones(9).double()
    hsic = functools.partial(hsic_by_tuples, weights=weights, unbiased=unbiased)
    expected = hsic(x, y) / (hsic(x, x) * hsic(y, y)).sqrt()
    options = {"unbiased": unbiased, "weights": weights if weighted else None}
    assert_close(cka(x, y, **options), expected, rtol=1e-10, atol=0)
    assert_close(cka(x.float(), y.float(), **options), expected, rtol=1e-5, atol=0)


def test_rounding_never_lifts_cka_past_1():
    x = torch.randn(100, 9, 3)
    assert cka(x, 3 * x + 1).arccos().max() < 0.01


def test_cka_of_scalars_is_their_squared_correlation():
    x, y = related(50, 2)
    assert_close(cka(x[:, 1], y), torch.corrcoef(torch.stack([x[:, 1], y[:, 0]]))[0, 1] ** 2)


@pytest.mark.parametrize("sigma", [None, "robust_rms"])
def test_only_unbiased_cka_tells_independent_wide_features(sigma):
    x, y = torch.randn(2, 32, 384)
    assert cka(x, y, sigma) > 0.85
    assert cka(x, y, sigma, unbiased=True).abs() < 0.15
    turned = x @ torch.linalg.qr(torch.randn(384, 384)).Q
    assert_close(cka(x, 5 * turned + 3, sigma, unbiased=True), torch.tensor(1.0))


@pytest.mark.parametrize("sigma", [None, 1.0, "robust_rms"])
@pytest.mark.parametrize("unbiased", [False, True])
def test_a_dead_layer_aligns_with_nothing(sigma, unbiased):
    dead, live = torch.full((30, 4), 0.1, requires_grad=True), torch.randn(30, 4)
    for other in (dead, live):
        value = cka(dead, other, sigma, unbiased=unbiased)
        assert value == 0
        assert not torch.autograd.grad(value, dead)[0].any()


@tall_and_wide
@pytest.mark.parametrize("alpha", [0, 0.5, 1, 2, math.inf])
def test_effective_rank_matches_the_singular_values(d, alpha):
    x = torch.randn(2, 9, d) + 1
    spectrum = torch.linalg.svdvals(x.double()) ** 2
    spectrum /= spectrum.sum(-1, keepdim=True)
    if alpha == 1:
        expected = (spectrum**-spectrum).prod(-1)
    elif alpha == math.inf:
        expected = 1 / spectrum[:, 0]
    else:
        expected = (spectrum**alpha).sum(-1) ** (1 / (1 - alpha))
    assert_close(effective_rank(x.double(), alpha=alpha), expected, rtol=1e-10, atol=0)
    assert_close(effective_rank(x, alpha=alpha), expected, rtol=1e-5, atol=0)


@pytest.mark.parametrize("alpha", [0, 0.1, 1, 2])
def test_collapse_scores_far_below_healthy_features(alpha):
    rank = functools.partial(effective_rank, alpha=alpha)
    healthy = torch.randn(256, 128)
    point = healthy[:1].expand(256, -1)
    assert rank(healthy) > 80
    assert 1.9 < rank(healthy[:, :2] @ torch.randn(2, 128)) < 2.001
    assert rank(point) == pytest.approx(1)
    assert alpha < 1 or rank(point + 1e-6 * healthy) == pytest.approx(1)
    zeros = torch.zeros(256, 128, requires_grad=True)
    assert rank(zeros) == 0
    assert not torch.autograd.grad(rank(zeros), zeros)[0].any()


@pytest.mark.parametrize("noise", [1e-5, 1e-4])
def test_nearly_collapsed_features_have_an_exact_gradient(noise):
    x = torch.randn(256, 4) @ torch.randn(4, 300) + noise * torch.randn(256, 300)
    exact = x.double().requires_grad_()
    spectrum = torch.linalg.svdvals(exact) ** 2
    torch.special.entr(spectrum / spectrum.sum()).sum().exp().backward()
    effective_rank(x.requires_grad_()).backward()
    assert (x.grad - exact.grad).norm() < 1e-5 * exact.grad.norm()


@pytest.mark.parametrize("unbiased", [False, True])
@pytest.mark.parametrize("unit", [1e-30, 1, 1e30])
def test_linear_cka_has_the_gradient_of_float64(unbiased, unit):
    single = [(unit * (50 + each)).float().requires_grad_() for each in related(2, 20, 40)]
    double = [each.detach().double().requires_grad_() for each in single]
    for pair in (single, double):
        cka(*pair, unbiased=unbiased).sum().backward()
    for found, expected in zip(single, double, strict=True):
        assert (found.grad - expected.grad).norm() < 1e-5 * expected.grad.norm()


def test_a_weight_counts_as_copies():
    x, y = related(9, 12)
    counts = torch.arange(9) % 3
    copies = [each.repeat_interleave(counts, 0) for each in (x, y)]
    x[counts == 0] = 1e30
    assert_close(effective_rank(x, weights=counts), effective_rank(copies[0]))
    assert_close(cka(x, y, weights=counts), cka(*copies))


@every_measure
@pytest.mark.parametrize("d", [3, 9])
def test_derivatives(measure, d):
    def weighted(x, y, weights):
        return measure(x, y, weights=weights)

    inputs = [each.requires_grad_() for each in (*related(2, 6, d), torch.rand(6).double() + 0.5)]
    for function, arguments in [(measure, inputs[:2]), (weighted, inputs)]:
        assert torch.autograd.gradcheck(function, arguments, fast_mode=True)
        assert torch.autograd.gradgradcheck(function, arguments, fast_mode=True)


@every_measure
@tall_and_wide
def test_batches_units_dtypes_and_transforms(measure, d):
    x, y = (each.mul(8).round().float() for each in related(3, 9, d))
    expected = torch.stack([measure(*each) for each in zip(x, y, strict=True)])
    for scale in (1, 1e-25, 1e25):
        assert_close(measure(x * scale, y / scale), expected)
    for dtype in (torch.int16, torch.bfloat16):
        torch.testing.assert_close(measure(x.to(dtype), y.to(dtype)), expected)
    assert_close(torch.vmap(measure)(x, y), expected)
    with torch.autocast("cpu"):
        assert_close(measure(x, y), expected)
    for bad in (math.nan, math.inf):
        x[0, 0, 0] = bad
        assert measure(x, y).isfinite().tolist() == [False, True, True]


@pytest.mark.slow
@every_measure
def test_one_compiled_graph(measure):
    torch.compiler.reset()
    x, y = related(9, 3)
    compiled = torch.compile(lambda x, y: measure(x, y), backend="aot_eager", fullgraph=True)
    assert_close(compiled(x.requires_grad_(), y), measure(x, y))


def test_bad_input_is_named():
    x, y = related(9, 3)
    with pytest.raises(ValueError, match="same number of samples"):
        cka(x, y[1:])
    with pytest.raises(ValueError, match="at least 4 samples"):
        cka(x[:3], y[:3], unbiased=True)
    with pytest.raises(ValueError, match="sigma_y"):
        cka(x, y, sigma_y=1.0)
    with pytest.raises(ValueError, match="alpha"):
        effective_rank(x, alpha=-1)
    with pytest.raises(ValueError, match="weights"):
        effective_rank(x, weights=torch.ones(8))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("unbiased", [False, True])
@pytest.mark.parametrize("shape", [(), (2, 1, 30)], ids=str)
@pytest.mark.parametrize(("outlier", "tiled"), [(0, True), (1e6, False)])
def test_many_wide_samples_go_by_tiles(dtype, unbiased, shape, outlier, tiled, monkeypatch):
    monkeypatch.setattr(whole, "_MAX_PAIRS", 0)
    monkeypatch.setattr(whole, "_MIN_TILED_DIMENSIONS", 0)
    monkeypatch.setattr(tiled_alignment, "_TILE", 32)
    measure = Measure("cka", PAIRED, options={"unbiased": unbiased}, terms=1)
    arguments = measure.arguments(30, (2,), (2 + torch.rand(shape)).double())
    arguments["y"] = (arguments["y"] + arguments["x"] + 1e4).float().double()
    arguments["x"][:, 0] = (arguments["x"][:, 0] + outlier).float()
    with mock.patch.object(tiled_alignment, "_tiles", wraps=tiled_alignment._tiles) as tiles:
        for wanted in (["x"], ["y"], ["sigma"]):
            assert_matches_reference(measure, arguments, dtype, wanted=wanted)
    assert tiles.called == tiled
