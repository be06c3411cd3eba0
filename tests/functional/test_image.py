"""Image information against its dense definition and closed forms, and at work in registration."""

import functools
import math
import pickle

import numpy as np
import pytest
import torch
from scipy.interpolate import BSpline
from sklearn.datasets import load_sample_image
from sklearn.metrics import mutual_info_score
from torch.nn import functional as F

from tests.distributed.processes import run_on_ranks
from torchitl import ImageMutualInformationLoss
from torchitl.functional import image_mutual_information as information

assert_close = functools.partial(torch.testing.assert_close, check_dtype=False)


def pair(*shape, dtype=torch.float64):
    x = torch.randn(shape, dtype=dtype)
    return x, (2 * x).sin() + 0.3 * torch.randn_like(x)


def dense(x, y, weights, bins=32, alpha=1, normalized=False, intensity_range=None):
    """One image pair, with every pixel's weight at every node from SciPy's B-spline."""
    spline = BSpline.basis_element(np.arange(-2, 3), extrapolate=False)
    weights = weights.flatten().numpy() / weights.sum().item()

    def window(image):
        values = image.flatten().numpy()
        if intensity_range:
            values = np.interp(values, intensity_range, [-1, 1])
        else:
            for knee in (8, 2):
                values = values - weights @ values
                values = np.sin(np.arctan(values / (knee * weights @ np.abs(values))))
        return np.nan_to_num(spline((values[:, None] + 1) / 2 * bins - np.arange(-1, bins + 2)))

    joint = window(x).T * weights @ window(y)
    apart = np.outer(joint.sum(1), joint.sum(0))[joint > 0]
    joint = joint[joint > 0]
    if normalized:
        return (joint @ np.log(apart)) / (joint @ np.log(joint))
    if alpha == 1:
        return joint @ np.log(joint / apart)
    return np.log(joint @ (joint / apart) ** (alpha - 1)) / (alpha - 1)


@pytest.mark.parametrize("shape", [(2, 1, 50), (2, 3, 37, 41), (1, 2, 5, 6, 7)])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"bins": 7},
        {"alpha": 2},
        {"alpha": 0.5},
        {"normalized": True},
        {"intensity_range": (-1, 2)},
    ],
    ids=str,
)
def test_values_match_the_dense_definition(shape, options):
    x, y = pair(*shape)
    for mask in (None, torch.rand_like(x).sub(0.3).relu()):
        weights = torch.ones_like(x) if mask is None else mask
        images = zip(x.flatten(0, 1), y.flatten(0, 1), weights.flatten(0, 1), strict=True)
        expected = torch.tensor([dense(*each, **options) for each in images]).view(shape[:2])
        assert_close(information(x, y, mask, **options), expected, rtol=1e-10, atol=0)
        single = information(x.float(), y.float(), mask, **options)
        assert single.dtype == torch.float32
        assert_close(single, expected, rtol=1e-5, atol=0)


def test_distant_grey_levels_have_their_discrete_information():
    x = torch.randint(4, (1, 1, 30, 30))
    y = (x + torch.randint(2, x.shape)) % 3
    found = information(x, y, intensity_range=(0, 3), intensity_range_y=(0, 2))
    assert found.item() == pytest.approx(mutual_info_score(x.flatten(), y.flatten()))


def test_float32_stays_accurate_on_a_volume_of_mostly_background():
    x, y = (each * (torch.arange(64) < 6) for each in pair(1, 1, 32, 64, 64, dtype=torch.float32))
    results = []
    for image in (x.double().requires_grad_(), x.requires_grad_()):
        value = information(image, y)
        results.append((value, *torch.autograd.grad(value, image)))
    for exact, single in zip(*results, strict=True):
        assert (single - exact).norm() < 1e-5 * exact.norm()


@pytest.mark.parametrize("options", [{}, {"normalized": True}, {"alpha": 2}], ids=str)
def test_derivatives_are_those_of_the_value(options):
    x, y = pair(2, 1, 3, 4)
    inputs = [each.requires_grad_() for each in (x, y, torch.rand_like(x) + 0.1)]
    function = functools.partial(information, bins=6, **options)
    assert torch.autograd.gradcheck(function, inputs, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(function, inputs, fast_mode=True)


def test_transforms_autocast_and_other_devices():
    x, y = pair(3, 2, 9, 9, dtype=torch.float32)
    mask, loss = x > -1, ImageMutualInformationLoss(intensity_range_y=(-2, 2))
    expected = loss(x, y, mask)
    assert_close(torch.compile(loss, backend="eager", fullgraph=True)(x, y, mask), expected)
    assert_close(torch.vmap(loss)(x[:, None], y[:, None], mask[:, None]).mean(), expected)
    with torch.autocast("cpu"):
        assert_close(loss(x, y, mask), expected)
    assert loss(x.to("meta"), y.to("meta"), mask.to("meta")).is_meta  # so no value was read


@pytest.mark.parametrize(("scale", "offset"), [(1e-25, 0), (1e25, 0), (-3, 1024), (1, 2**20)])
def test_units_do_not_matter(scale, offset):
    x, y = (each.mul(8).round() for each in pair(1, 1, 40, 40, dtype=torch.float32))
    assert_close(information(x * scale + offset, y), information(x, y))


@pytest.mark.parametrize("dtype", [torch.uint8, torch.uint16, torch.int64, torch.bfloat16])
def test_any_dtype_gives_the_float32_result(dtype):
    x, y = (each.mul(20).add(100).round() for each in pair(1, 1, 20, 20, dtype=torch.float32))
    torch.testing.assert_close(information(x.to(dtype), y.to(dtype)), information(x, y))


def test_a_hot_pixel_leaves_the_others_their_bins():
    x, y = pair(1, 1, 100, 100)
    clean = information(x, y)
    x[..., 0, 0] = 1e5
    assert_close(information(x, y), clean, rtol=0.02, atol=0)


def test_a_mask_is_a_crop_and_hides_nan():
    x, y = pair(2, 2, 12, 12)
    expected = information(x[..., :7], y[..., :7])
    x[..., 7:], y[..., 9:] = math.nan, math.inf
    found = information(x.requires_grad_(), y, (torch.arange(12) < 7).view(1, 1, 1, 12))
    assert_close(found, expected)
    (gradient,) = torch.autograd.grad(found.sum(), x)
    assert gradient.isfinite().all()
    assert not gradient[..., 7:].any()


@pytest.mark.parametrize("normalized", [False, True])
def test_constant_images_and_empty_masks_share_nothing(normalized):
    x, y = pair(3, 1, 16, 16, dtype=torch.float32)
    x[0], x[1] = 0, F.interpolate(torch.full((1, 1, 7, 7), 0.7), 16, mode="bilinear")[0]
    mask = torch.tensor([1, 1, 0]).view(3, 1, 1, 1)
    found = information(x.requires_grad_(), y, mask, normalized=normalized)
    assert_close(found, torch.full((3, 1), float(normalized)))
    assert not torch.autograd.grad(found.sum(), x)[0].any()


@pytest.mark.parametrize("value", [math.nan, math.inf])
@pytest.mark.parametrize("limits", [None, (-1, 1)])
def test_a_pixel_that_is_not_finite_spoils_only_its_image(value, limits):
    x, y = pair(2, 1, 8, 8)
    x[0, 0, 3, 3] = value
    assert information(x, y, intensity_range=limits).isfinite().tolist() == [[False], [True]]


def test_batches_and_channels_broadcast():
    x, y = pair(2, 3, 8, 8)
    x, y = x[:1], y[:, :1]
    assert_close(information(x, y), information(*torch.broadcast_tensors(x, y)))


IMAGE = torch.zeros(2, 1, 4, 4)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": IMAGE[0, 0]}, r"x\[None, None\]"),
        ({"x": IMAGE.numpy()}, "x must be a tensor"),
        ({"y": IMAGE[..., :1]}, "same spatial shape"),
        ({"y": torch.zeros(3, 1, 4, 4)}, "equal or 1"),
        ({"y": IMAGE.to("meta")}, "y is on meta"),
        ({"mask": IMAGE[:, 0]}, "mask must be shaped"),
        ({"mask": IMAGE - 1}, "not negative"),
        ({"bins": 1}, "bins must"),
        ({"bins": 16.5}, "bins must"),
        ({"normalized": True, "alpha": 2}, "Shannon"),
        ({"intensity_range": 255}, "a pair"),
        ({"intensity_range_y": (1, 1)}, "intensity_range_y must be finite"),
    ],
)
def test_bad_input_is_named(change, message):
    with pytest.raises((TypeError, ValueError), match=message):
        information(**{"x": IMAGE, "y": IMAGE, "bins": 4} | change)


@pytest.mark.parametrize(
    ("shape", "advice"),
    [
        ((9, 8, 3), "colours are last"),
        ((2, 9, 40, 3), "colours are last"),
        ((2, 9, 40, 1), "colours are last"),
        ((3, 9, 40), r"x\[None\] for one"),
        ((9, 1, 3, 3), "as many pixels as bins=32"),
    ],
)
def test_other_layouts_are_refused(shape, advice):
    with pytest.raises(ValueError, match=advice):
        information(torch.rand(shape), torch.rand(shape))


def test_signals_of_many_channels_take_an_axis_of_size_1():
    x, y = torch.rand(2, 2, 9, 40)
    together = information(x[:, :, None], y[:, :, None])
    assert torch.allclose(together[:, :3], information(x[:, :3], y[:, :3]))


def test_the_module_reduces_the_function():
    x, y = pair(2, 3, 8, 8)
    options = {"bins": 9, "alpha": 2, "intensity_range": (-2, 2), "intensity_range_y": (-1, 1)}
    values = information(x, y, x > 0, **options)
    for reduction, expected in {"none": values, "mean": values.mean(), "sum": values.sum()}.items():
        loss = pickle.loads(
            pickle.dumps(ImageMutualInformationLoss(reduction=reduction, **options))
        )
        assert_close(loss(x, y, x > 0), expected)
    with pytest.raises(ValueError, match="reduction"):
        ImageMutualInformationLoss(reduction="batchmean")


def _value_and_gradient(images):
    torch.manual_seed(0)
    x, y = pair(3, 2, 8, 8)
    value = ImageMutualInformationLoss(global_batch=True)(x.requires_grad_()[images], y[images])
    return value.detach(), *torch.autograd.grad(value, x)


def _on_uneven_ranks(rank, _):
    return [_value_and_gradient([slice(cut), slice(cut, 3)][rank]) for cut in (1, 0)]


@pytest.mark.slow
def test_the_global_batch_is_that_of_one_process(tmp_path):
    value, gradient = _value_and_gradient(slice(3))
    for first, second in zip(*run_on_ranks(_on_uneven_ranks, 2, tmp_path), strict=True):
        assert_close((first[0], second[0]), (value, value))
        assert_close((first[1] + second[1]) / 2, gradient)


@pytest.mark.parametrize(
    "contrast",
    [lambda x: 3000 - 16 * x, lambda x: (x / 40).cos() * 1e-6, lambda x: (x / 40).exp()],
    ids=["inverted", "folded", "heavy-tailed"],
)
def test_the_defaults_register_a_photograph(contrast):
    photo = torch.tensor(load_sample_image("china.jpg")).permute(2, 0, 1)[None].float()
    red, _, blue = F.adaptive_avg_pool2d(photo, 64).split(1, dim=1)
    centre = F.affine_grid(0.75 * torch.eye(2, 3)[None], [1, 1, 48, 48], align_corners=False)

    def shifted(image, pixels):
        return F.grid_sample(image, centre + pixels / 32, align_corners=False)

    truth, shift = torch.tensor([3.3, -2.6]), torch.zeros(2, requires_grad=True)
    fixed, moving, loss = shifted(red, truth), contrast(blue), ImageMutualInformationLoss()
    for block, rate in [(4, 0.3), (1, 0.05)]:
        optimiser = torch.optim.Adam([shift], lr=rate)
        for _ in range(40):
            optimiser.zero_grad()
            (
                -loss(F.avg_pool2d(shifted(moving, shift), block), F.avg_pool2d(fixed, block))
            ).backward()
            optimiser.step()
    assert (shift - truth).norm() < 0.3
