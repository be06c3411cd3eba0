"""The default rule, and the gradient that every named rule passes on through its width."""

import functools

import pytest
import torch
from sklearn.datasets import load_digits
from torch import nn

import torchitl
from tests import dense
from tests.contract.checks import TOLERANCE, assert_near, converted, value_and_gradients
from torchitl import bandwidth
from torchitl import functional as F

each_rule = pytest.mark.parametrize("rule", bandwidth.RULES)
each_backend = pytest.mark.parametrize("backend", ["numba", "torch"])


@each_backend
@pytest.mark.parametrize("shape", [(2, 1), (77, 1), (9001, 1), (700, 3), (3, 41, 5), (19, 70)])
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-6), (torch.float64, 1e-10)])
def test_value_and_gradients_are_the_formula(backend, shape, weighted, dtype, tolerance):
    arguments = {"x": torch.empty(shape).cauchy_() + 1000}
    if weighted:
        arguments["weights"] = torch.rand(shape[:-1]) * (torch.arange(shape[-2]) % 5 != 2)
    exact = {name: value.double() for name, value in arguments.items()}
    given = {name: value.to(dtype) for name, value in arguments.items()}
    for wanted in (["x"], list(arguments)):
        expected, slopes = value_and_gradients(dense.robust_rms, exact, wanted)
        with torchitl.use_backend(backend):
            value, gradients = value_and_gradients(bandwidth.robust_rms, given, wanted)
        assert_near(value, expected, tolerance)
        for name in wanted:
            assert_near(gradients[name], slopes[name], tolerance, floor=1)


@pytest.mark.parametrize("shape", [(40,), (33, 20), (2, 3, 50, 4)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("name", ["quadratic_entropy", "matrix_entropy"])
def test_the_entropies_that_find_their_own_width_are_the_formula(name, dtype, shape):
    x, options = torch.randn(shape).exp(), {"alpha": 2} if name == "matrix_entropy" else {}

    def formula(x):
        points = x.reshape(*x.shape[:-2], -1, x.shape[-1] if x.ndim > 1 else 1)
        return getattr(dense, name)(points, dense.robust_rms(points), **options)

    ours = functools.partial(getattr(F, name), sigma="robust_rms", **options)
    value, gradients = value_and_gradients(ours, {"x": x.to(dtype)})
    expected, slopes = value_and_gradients(formula, {"x": x.double()})
    assert_near(value, expected, TOLERANCE[dtype])
    assert_near(gradients["x"], slopes["x"], TOLERANCE[dtype])
    assert torch.autograd.gradgradcheck(ours, x[:6].double().requires_grad_(), fast_mode=True)


@pytest.mark.parametrize(("batch", "dtype"), [((), torch.float32), ((2, 3), torch.float64)])
@pytest.mark.parametrize("wanted", [["x"], ["y"], ["x", "y"], "labels"])
@pytest.mark.parametrize("name", ["hsic", "cs_mutual_information"])
def test_the_dependences_that_find_their_own_widths_are_the_formula(name, wanted, dtype, batch):
    x, labels = torch.randn(*batch, 37, 13).exp(), wanted == "labels"
    y = 7 * (x[..., 0] > 1) - 2 if labels else x[..., :2] + torch.randn(*batch, 37, 2)
    options = {"discrete_y": labels} | ({"unbiased": True} if name == "hsic" else {})
    arguments, wanted = {"x": x, "y": y}, ["x"] if labels else wanted

    def formula(x, y):
        sigma_y = None if labels else dense.robust_rms(y)
        return getattr(dense, name)(x, y, dense.robust_rms(x), sigma_y=sigma_y, **options)

    ours = functools.partial(getattr(F, name), sigma="robust_rms", **options)
    value, gradients = value_and_gradients(ours, converted(arguments, dtype), wanted)
    expected, slopes = value_and_gradients(formula, converted(arguments, torch.float64), wanted)
    assert_near(value, expected, TOLERANCE[dtype], floor=0.1)
    for each in wanted:
        assert_near(gradients[each], slopes[each], TOLERANCE[dtype])
    leaf = x.double().requires_grad_()
    assert torch.autograd.gradgradcheck(lambda x: ours(x, y), leaf, fast_mode=True)


def test_a_weight_counts_as_copies():
    x, counts = torch.randn(30, 3).exp(), torch.randint(4, (30,))
    copies = x.repeat_interleave(counts, 0)
    torch.testing.assert_close(
        bandwidth.robust_rms(x, weights=counts), bandwidth.robust_rms(copies)
    )


@pytest.mark.parametrize("dimensions", [1, 16, 512])
def test_stays_near_the_median_rule_despite_outliers(dimensions):
    x = torch.randn(256, dimensions)
    mixed, clustered = x.clone(), x.clone()
    mixed[:4] += torch.tensor([[999], [-999], [9999], [2019]])
    clustered[:25] += 1e4
    for samples in (x, mixed, clustered, torch.empty_like(x).cauchy_(), x[:16], mixed[3:19]):
        assert 0.6 < bandwidth.robust_rms(samples) / (torch.pdist(samples).median() / 2) < 1.6


@each_backend
@pytest.mark.parametrize("dimensions", [1, 16])
@pytest.mark.parametrize(
    "sizes", [[1e3, 1e4, 1e5], [1e3, -1e6, 1e9], [(-10.0) ** power for power in range(3, 28)]]
)
def test_outliers_of_many_sizes_count_for_nothing(backend, dimensions, sizes):
    x = torch.randn(256, dimensions)
    spoilt = torch.cat([x[: len(sizes)] + torch.tensor(sizes)[:, None], x])
    with torchitl.use_backend(backend):
        torch.testing.assert_close(bandwidth.robust_rms(spoilt), bandwidth.robust_rms(x))


@each_backend
@pytest.mark.parametrize("zeros", [0.8, 0.95, 0.99])
@pytest.mark.parametrize("dimensions", [1, 3])
@pytest.mark.parametrize("weighted", [False, True])
def test_the_few_other_values_of_sparse_data_are_no_outliers(backend, zeros, dimensions, weighted):
    values = torch.empty(2, 600, dimensions, dtype=torch.float64).exponential_()
    arguments = {"x": values * (torch.rand(2, 600, 1) > zeros) - 0.3}
    arguments["weights"] = torch.rand(2, 600).double() if weighted else None

    def plain_rms(x, weights):
        shares = dense.shares(weights, x)[..., None]
        offsets = x - (shares * x).sum(-2, keepdim=True)
        return ((shares * offsets**2).sum((-2, -1), keepdim=True) / 2).sqrt()

    with torchitl.use_backend(backend):
        found = value_and_gradients(bandwidth.robust_rms, arguments, ["x"])
    torch.testing.assert_close(found, value_and_gradients(plain_rms, arguments, ["x"]))


def test_the_order_of_rows_does_not_matter():
    x = torch.randn(256, 512) * torch.rand(256, 1)
    loss = torchitl.EntropyLoss()
    assert loss(x[torch.randperm(256)]) == pytest.approx(loss(x).item(), rel=1e-6)


def test_a_small_distant_set_is_no_outlier():
    x, y = torch.randn(256, 8), torch.randn(8, 8) + 100
    loss = torchitl.CSDivergenceLoss()
    assert loss(x, y) == pytest.approx(loss(x, y.repeat(32, 1)).item(), rel=1e-5)


SCALE_FREE = {
    "divergence": F.cs_divergence,
    "weighted": functools.partial(F.cs_divergence, weights_x=torch.arange(64.0) % 3),
    "conditional": lambda x, y, sigma: F.conditional_cs_divergence(x, y, y, x.flip(0), sigma),
    "information": F.cs_mutual_information,
    "labels": lambda x, y, sigma: F.cs_mutual_information(
        x, torch.arange(64) % 2, sigma, discrete_y=True
    ),
    "matrix": lambda x, y, sigma: F.matrix_entropy(x, sigma, alpha=1),
}


@each_rule
@pytest.mark.parametrize("name", SCALE_FREE)
def test_a_scale_free_measure_has_no_slope_along_the_scale(rule, name):
    x, y = torch.randn(2, 64, 3, dtype=torch.float64) + (torch.arange(64) % 2)[:, None]

    def measure(scale):
        return SCALE_FREE[name](scale * x, scale * (x + y), rule)

    scale = torch.tensor(0.5, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.grad(measure(scale), scale)[0].abs() < 1e-9
    assert torch.func.jvp(measure, (scale,), (torch.ones_like(scale),))[1].abs() < 1e-9


@each_rule
@pytest.mark.parametrize("compiled", [False, True])
def test_entropy_rises_by_d_along_the_log_of_the_scale(rule, compiled):
    loss, scale = torchitl.EntropyLoss(rule), torch.ones((), requires_grad=True)
    torch.compiler.reset()
    loss = torch.compile(loss, fullgraph=True, backend="aot_eager") if compiled else loss
    loss(scale * torch.randn(2, 50, 3)).mean().backward()
    assert scale.grad == pytest.approx(3, rel=1e-5)


def test_a_width_per_dimension_follows_the_scale_of_each_column():
    x, y = torch.randn(2, 64, 3, dtype=torch.float64)
    scales = torch.tensor([0.1, 1.0, 30.0], dtype=torch.float64, requires_grad=True)
    F.cs_divergence(scales * x, scales * y.exp(), "silverman").backward()
    assert scales.grad.abs().max() < 1e-9


@pytest.mark.parametrize("loss", [torchitl.CSDivergenceLoss(), torchitl.MutualInformationLoss()])
def test_the_default_is_truly_differentiated(loss):
    arguments = torch.randn(7, 2).exp(), torch.randn(7, 2), torch.rand(7) + 0.1
    arguments = [each.double().requires_grad_() for each in arguments]
    assert torch.autograd.gradcheck(loss, arguments)
    assert torch.autograd.gradcheck(loss, arguments[:2])
    assert torch.autograd.gradgradcheck(loss, arguments[:2], fast_mode=True)


@pytest.mark.parametrize("sigma", ["robust_rms", "median", "silverman"])
@pytest.mark.parametrize("module", [torchitl.CSDivergenceLoss, torchitl.MMDLoss])
def test_a_generator_arrives_at_a_distant_target(module, sigma):
    """Through a differentiated width, it would rather spread out."""
    shift, scale, loss = torch.zeros(2, requires_grad=True), torch.ones(2), module(sigma)
    optimiser = torch.optim.Adam([shift, scale.requires_grad_()], 0.2, betas=(0.5, 0.9))
    for step in range(250):
        optimiser.param_groups[0]["lr"] = 0.2 if step < 200 else 0.03
        optimiser.zero_grad()
        loss(shift + scale * torch.randn(64, 2), torch.randn(64, 2) + 20).backward()
        optimiser.step()
    assert shift.tolist() == pytest.approx([20, 20], abs=0.3)
    assert scale.abs().tolist() == pytest.approx([1, 1], abs=0.3)


def test_a_captured_graph_holds_the_width_far_from_a_fixed_target():
    x, y = torch.randn(2, 20, 2, dtype=torch.float64)
    x, loss = x.requires_grad_(), torchitl.MMDLoss()
    torch.compiler.reset()
    graphs = (
        torch.export.export(loss, (x.detach(), y)).module(),
        torch.compile(loss, backend="aot_eager"),
    )
    held = torchitl.MMDLoss(bandwidth.robust_rms(torch.cat([x, y + 5])).item())
    for each in (loss, *graphs):
        torch.testing.assert_close(*(torch.autograd.grad(f(x, y + 5), x) for f in (each, held)))
    penalties = (torch.autograd.grad(f(x, y + 5), x, create_graph=True) for f in (graphs[0], held))
    torch.testing.assert_close(*penalties)


def test_a_generator_near_its_target_gets_the_true_gradient():
    """With the width held fixed, small batches would leave it half as wide as the target."""
    x, y = torch.randn(2, 16, 16, dtype=torch.float64)
    assert torch.autograd.gradcheck(torchitl.CSDivergenceLoss(), (x.requires_grad_(), y))


@pytest.mark.parametrize("module", [torchitl.CorrentropyLoss, torchitl.ErrorEntropyLoss])
def test_a_loss_on_errors_holds_the_width_fixed(module):
    arguments = {"input": torch.randn(50), "target": torch.randn(50)}
    fixed = bandwidth.median(arguments["target"] - arguments["input"]).item()
    found, expected = (value_and_gradients(module(sigma), arguments) for sigma in ("median", fixed))
    torch.testing.assert_close(found, expected)


@each_rule
def test_total_collapse_has_the_lowest_entropy(rule):
    healthy = nn.functional.normalize(torch.randn(256, 32), dim=1)
    point = healthy[:1].repeat(256, 1)
    loss = torchitl.EntropyLoss(rule)
    assert loss(point) == loss(0 * point) < loss(point + 1e-6 * healthy) < loss(healthy)


@each_backend
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("others", [0, 1, 20])
def test_ties_leave_values_and_gradients_finite(backend, dtype, others):
    x = torch.full((256, 16), 1234.5678, dtype=dtype)
    x[:others] += torch.randn(others, 16)
    losses = torchitl.EntropyLoss(), torchitl.MatrixEntropyLoss()
    pairs = torchitl.CSDivergenceLoss(), torchitl.MutualInformationLoss()
    padded = functools.partial(losses[0], weights=torch.arange(256) < 250)
    for loss in (*losses, padded, *(functools.partial(pair, y=x.flip(0)) for pair in pairs)):
        with torchitl.use_backend(backend):
            value, gradients = value_and_gradients(loss, {"x": x})
        assert value.isfinite()
        assert gradients["x"].abs().max() < 100


@pytest.mark.slow
@pytest.mark.parametrize("batch", [16, 256])
@pytest.mark.parametrize("module", [torchitl.CSDivergenceLoss, torchitl.MMDLoss])
def test_adapting_the_digits_does_not_collapse_the_features(module, batch):
    """The new domain has half the contrast, and a fixed pattern on top."""
    images, labels = (torch.tensor(each) for each in load_digits(return_X_y=True))
    order = torch.randperm(len(images))
    images, labels = images[order].float() / 16, labels[order]
    old, new = images[:897], 0.5 * images[900:] + 0.8 * torch.rand(64)
    net, head = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 32)), nn.Linear(32, 10)
    optimiser = torch.optim.Adam([*net.parameters(), *head.parameters()], 3e-3)
    divergence = module()
    for _ in range(400):
        i, j = torch.randint(897, (2, batch))
        features = net(old[i])
        loss = nn.functional.cross_entropy(head(features), labels[i])
        optimiser.zero_grad()
        (loss + divergence(features, net(new[j]))).backward()
        optimiser.step()
    assert features.std(0).mean() > 0.1
    assert (head(net(new)).argmax(1) == labels[900:]).float().mean() > 0.7
