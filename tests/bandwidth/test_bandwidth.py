import math
from unittest import mock

import numpy as np
import pytest
import torch
from scipy import stats

import torchitl
from tests import dense
from torchitl import bandwidth
from torchitl import functional as F

each_rule = pytest.mark.parametrize("rule", bandwidth.RULES.values())


@each_rule
@pytest.mark.parametrize("scale", [1e-6, -3.0, 1e6])
@pytest.mark.parametrize("shape", [(40,), (700,), (300, 3)])
def test_scales_with_its_data(rule, scale, shape):
    x = torch.randn(shape, dtype=torch.float64).exp()
    torch.testing.assert_close(rule(scale * (x + 17)) / abs(scale), rule(x), rtol=1e-3, atol=0)


@each_rule
@pytest.mark.parametrize("scale", [1e-30, 1e30])
def test_squares_never_leave_the_range_of_float32(rule, scale):
    scale = max(scale, 1e-16) if rule is bandwidth.robust_rms else scale  # it has a least width
    x = torch.randn(200, 2)
    torch.testing.assert_close(rule(x * scale) / scale, rule(x), rtol=1e-2, atol=0)


@each_rule
def test_takes_batches_and_leaves_the_generator_and_graph_alone(rule):
    x = (torch.randn(2, 3, 90, 2) * torch.rand(2, 3, 1, 1)).requires_grad_()
    state = torch.get_rng_state()
    widths = rule(x)
    assert torch.equal(state, torch.get_rng_state())
    assert widths.requires_grad == (rule is bandwidth.robust_rms)
    assert widths.shape in [(2, 3, 1, 1), (2, 3, 1, 2)]
    torch.testing.assert_close(widths[1, 2], rule(x[1, 2]))


@each_rule
@pytest.mark.parametrize(
    "x",
    [
        torch.tensor([5.0]),
        torch.tensor([[1.0, 2.0]]),
        torch.zeros(100, 2),
        torch.stack([torch.arange(50.0), torch.ones(50)], -1),
        torch.cat([torch.zeros(50_000), torch.ones(1)]),
        torch.arange(1000) % 2 == 0,
        torch.tensor([0, 1e-44, 3e-44]),
        torch.tensor([-3e38, 0, 3e38]),
        torch.tensor([1, 2, 4]).bfloat16(),
    ],
    ids=range(9),
)
def test_is_positive_and_finite(rule, x):
    width = rule(x)
    assert width.dtype == torch.float32
    assert ((width > 0) & width.isfinite()).all()


@each_rule
def test_ignores_outliers_and_rounding(rule):
    x = torch.randn(3000)
    spoilt = torch.cat([x, torch.tensor([1e12, -1e9])])
    assert rule(spoilt) == pytest.approx(rule(x).item(), rel=0.1)
    assert 0.6 < rule(x.round(decimals=1)) / rule(x) < 1.7


@pytest.mark.parametrize("count", [8, 40, 300])
def test_the_diffusion_width_of_a_column_is_that_of_the_column_alone(count):
    peaks = 1e-3 * torch.randn(count) + torch.arange(count) % 3
    x = torch.stack([torch.randn(count), peaks, peaks.round(), torch.empty(count).cauchy_()], 1)
    alone = torch.stack([bandwidth.diffusion(column) for column in x.T])
    torch.testing.assert_close(bandwidth.diffusion(x.repeat(1, 30))[0], alone.repeat(30))


@each_rule
def test_works_by_name_in_a_compiled_graph(rule):
    x = torch.randn(80, 2)
    compiled = torch.compile(F.quadratic_entropy, fullgraph=True, backend="aot_eager")
    torch.compiler.reset()
    torch.testing.assert_close(compiled(x, rule.__name__), F.quadratic_entropy(x, rule(x)))


def test_silverman_is_its_formula():
    x = torch.stack(
        [torch.rand(201), torch.empty(201).cauchy_(), torch.rand(201) > 0.9], -1
    ).double()
    std, iqr = x.std(0).numpy(), stats.iqr(x.numpy(), axis=0)
    spread = np.where(iqr > 0, np.minimum(std, iqr / 1.349), std)
    assert bandwidth.silverman(x)[0].numpy() == pytest.approx((4 / (5 * 201)) ** (1 / 7) * spread)


@pytest.mark.parametrize(
    ("count", "tolerance"), [(2, 1e-12), (64, 1e-12), (65, 0.08), (256, 0.08), (3000, 0.08)]
)
@pytest.mark.parametrize("dimensions", [1, 3, 100])
def test_median_is_half_the_median_distance(count, tolerance, dimensions):
    x = torch.randn(count, dimensions, dtype=torch.float64).sort(0).values
    x[2:count:7] = x[0]
    distances = torch.pdist(x).numpy()
    assert bandwidth.median(x).item() == pytest.approx(
        np.median(distances[distances > 0]) / 2, tolerance
    )


@pytest.mark.parametrize("dimensions", [1, 2, 30])
def test_cross_validation_has_the_best_leave_one_out_likelihood(dimensions):
    x = (torch.randn(150, dimensions) + 6 * (torch.rand(150, 1) > 0.5)).double()

    def score(sigma):
        return dense.log_gaussians(x, x, sigma).fill_diagonal_(-math.inf).logsumexp(-1).mean()

    best = max(np.geomspace(0.05, 5, 300), key=score)
    assert bandwidth.cross_validation(x).item() == pytest.approx(best, rel=0.02)


@pytest.mark.parametrize("count", [10_000, 1_000_000])
def test_diffusion_finds_the_best_width_of_normal_data(count):
    assert bandwidth.diffusion(torch.randn(count)) == pytest.approx(1.06 * count**-0.2, rel=0.1)


@pytest.mark.parametrize("distance", [10, 300, 20_000])
def test_diffusion_sees_separate_peaks(distance):
    x = torch.randn(10_000, dtype=torch.float64) + distance * (torch.arange(10_000) < 5000)
    assert bandwidth.diffusion(x) == pytest.approx(1.06 * 5000**-0.2, rel=0.15)


@pytest.mark.parametrize(
    "repeat", [lambda x: x.repeat(3), lambda x: torch.cat([x, 0 * x])], ids=["copies", "zeros"]
)
def test_cross_validation_does_not_collapse_on_ties(repeat):
    x = torch.randn(1000)
    assert bandwidth.cross_validation(repeat(x)) > 0.3 * bandwidth.cross_validation(x)


@pytest.mark.parametrize("count", [30, 128])
def test_median_of_wide_data_ignores_padding_and_sees_interleaved_classes(count):
    x = torch.randn(count, 100) + 5 * (torch.arange(count) % 2)[:, None]
    padded, weights = torch.cat([torch.ones(50, 100), x]), torch.arange(count + 50) >= 50
    assert bandwidth.median(padded, weights=weights).item() == pytest.approx(
        bandwidth.median(x).item()
    )
    assert bandwidth.median(x) > 1.1 * bandwidth.median(x[::2])


@pytest.mark.parametrize("rule", [bandwidth.median, bandwidth.silverman])
@pytest.mark.parametrize("shape", [(2, 1), (40, 3), (300, 1), (3, 300, 5), (40, 70), (2, 300, 70)])
@pytest.mark.parametrize("decimals", [0, 6])
def test_the_cpu_shortcuts_equal_plain_torch(rule, shape, decimals):
    x = torch.randn(shape).round(decimals=decimals)
    quick = rule(x)
    torch.testing.assert_close(quick, rule(x, weights=torch.ones(shape[-2])))
    as_on_a_gpu = mock.patch("torchitl.bandwidth.distance.can_read", return_value=False)
    with as_on_a_gpu, torchitl.use_backend("torch"):
        torch.testing.assert_close(quick, rule(x))
