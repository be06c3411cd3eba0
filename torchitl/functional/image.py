"""The mutual information of two images' intensities, as used to register them."""

import math
import numbers
from typing import NamedTuple

import torch
from torch import Tensor

from torchitl._core.devices import can_read, widest_float
from torchitl._core.inputs import (
    as_alpha,
    as_number,
    broadcasts_to,
    check_device,
    check_flag,
    check_tensor,
    result_dtype,
)
from torchitl.functional._intensities import clipped, compressed, joint_distribution
from torchitl.kernels.means import log_power_mean

Range = tuple[float, float]

_MAX_BINS = 512  # a pair's working memory has 16 numbers for each of bins² cells
_MAX_COLOURS = 4  # RGBA


def image_mutual_information(
    x: Tensor,
    y: Tensor,
    mask: Tensor | None = None,
    *,
    bins: int = 32,
    normalized: bool = False,
    alpha: float = 1.0,
    intensity_range: Range | None = None,
    intensity_range_y: Range | None = None,
) -> Tensor:
    """The mutual information of the intensities at equal positions of two images, in nats.

        I = H(x) + H(y) - H(x, y)

    The entropies are those of a joint histogram under a cubic B-spline window, one for each image
    pair and channel. The information is largest where the images are aligned.

    Args:
        x: Images, (B, C, *spatial), of any real dtype and intensity range.
        y: Images of the same spatial shape. B and C broadcast.
        mask: Booleans or weights, with as many axes as x, each of its size or 1. Pixels at 0 take
            no part, and may be NaN. Under an empty mask the images share no information.
        bins: Along each image's intensities.
        normalized: Return Studholme's `(H(x) + H(y)) / H(x, y)`, from 1 to 2, which changes less
            with the size of the overlap.
        alpha: The order of Rényi's divergence of the joint from the product of its margins. 1 is
            Shannon's information.
        intensity_range: `(low, high)`, to be cut into equal bins; values outside count as its
            ends. By default each image is standardised by itself, and its tails are compressed.
        intensity_range_y: y's own, if it differs.

    Returns:
        (B, C), one value per image pair and channel.

    Example:
        >>> x = torch.arange(64.0).reshape(1, 1, 8, 8)
        >>> image_mutual_information(x, 1000 - 5 * x)
        tensor([[1.9535]])
        >>> image_mutual_information(x // 8, x % 8) < 1e-6  # a row says nothing of the column
        tensor([[True]])
    """
    settings = ImageSettings.checked(bins, normalized, alpha, intensity_range, intensity_range_y)
    _check_shapes(x, y, mask, settings.bins)
    dtype = result_dtype(x, y)
    weights, outside = (None, None) if mask is None else _as_weights(mask, x.shape[2:], dtype)
    range_x = settings.intensity_range
    joint = joint_distribution(
        _on_unit_range(x, range_x, weights, outside).to(dtype),
        _on_unit_range(y, settings.intensity_range_y or range_x, weights, outside).to(dtype),
        weights,
        settings.bins,
    )
    log_joint, log_x, log_y = (
        each.masked_fill(each == 0, 1).log()
        for each in (joint, joint.sum(-1, keepdim=True), joint.sum(-2, keepdim=True))
    )
    log_ratio = (log_joint - log_x - log_y).flatten(-2)
    information = log_power_mean(log_ratio, power=settings.alpha - 1, weights=joint.flatten(-2))
    if normalized:  # the window gives even constant images an entropy above 0
        information = 1 - information / (joint * log_joint).sum((-2, -1))
    return information.to(dtype)


class ImageSettings(NamedTuple):
    """The options of `image_mutual_information`, which its module checks when it is built."""

    bins: int
    normalized: bool
    alpha: float
    intensity_range: Range | None
    intensity_range_y: Range | None

    @classmethod
    def checked(
        cls,
        bins: int,
        normalized: bool,
        alpha: float,
        intensity_range: Range | None,
        intensity_range_y: Range | None,
    ) -> "ImageSettings":
        if not isinstance(bins, (int, numbers.Integral)) or not 2 <= bins <= _MAX_BINS:
            raise ValueError(f"bins must be an integer from 2 to {_MAX_BINS}, got {bins!r}")
        check_flag("normalized", normalized)
        alpha = as_alpha(alpha)
        if normalized and alpha != 1:
            raise ValueError(f"normalized is a ratio of Shannon entropies, but got alpha={alpha}")
        return cls(
            int(bins),
            normalized,
            alpha,
            _as_range("intensity_range", intensity_range),
            _as_range("intensity_range_y", intensity_range_y),
        )


def _on_unit_range(
    image: Tensor, limits: Range | None, weights: Tensor | None, outside: Tensor | None
) -> Tensor:
    dtype = result_dtype(image) if image.is_floating_point() else widest_float(image.device)
    pixels = image.flatten(2).to(dtype)
    if outside is not None:
        pixels = torch.where(outside, 0, pixels)
    return compressed(pixels, weights) if limits is None else clipped(pixels, *limits)


def _as_range(name: str, limits: Range | None) -> Range | None:
    if limits is None:
        return None
    if not isinstance(limits, (tuple, list)) or len(limits) != 2:
        raise TypeError(f"{name} must be a pair (low, high), got {limits!r}")
    low, high = (as_number(f"each end of {name}", end) for end in limits)
    if not -math.inf < low < high < math.inf:
        raise ValueError(f"{name} must be finite, with low below high, got {limits!r}")
    return low, high


def _check_layout(name: str, image: Tensor, bins: int) -> None:
    """Other layouts would silently give each row of an image a histogram of its own."""
    check_tensor(name, image)
    if image.ndim < 3 or 0 in image.shape[1:]:
        advice = f"for a single grey image pass {name}[None, None]"
    elif image.shape[1] > _MAX_COLOURS and image.shape[-1] <= _MAX_COLOURS:
        advice = (
            f"if the colours are last, pass {name}.movedim(-1, -3), with a batch axis in front; "
            "if that short axis is spatial, swap it with a longer spatial one"
        )
    elif image.shape[1] > _MAX_COLOURS and image.ndim == 3:
        advice = (
            f"pass {name}[None] for one (C, H, W) image, {name}[:, None] for (B, H, W) grey "
            f"images, or {name}[:, :, None] for (B, C, length) signals"
        )
    elif math.prod(image.shape[2:]) < bins:
        advice = f"each needs at least as many pixels as bins={bins}"
    else:
        return
    raise ValueError(
        f"{name} must hold images, shaped (B, C, *spatial), got {tuple(image.shape)}; {advice}"
    )


def _check_shapes(x: Tensor, y: Tensor, mask: Tensor | None, bins: int) -> None:
    _check_layout("x", x, bins)
    _check_layout("y", y, bins)
    check_device("y", y, "x", x)
    if x.shape[2:] != y.shape[2:] or not _broadcasts(x.shape, y.shape):
        raise ValueError(
            "x and y must have the same spatial shape, and B and C that are equal or 1, "
            f"got {tuple(x.shape)} and {tuple(y.shape)}"
        )
    if mask is not None:
        check_tensor("mask", mask)
        check_device("mask", mask, "x", x)
        shape = torch.broadcast_shapes(x.shape, y.shape)
        if mask.ndim != x.ndim or any(
            not broadcasts_to(m, n) for m, n in zip(mask.shape, shape, strict=True)
        ):
            raise ValueError(
                f"mask must be shaped {tuple(shape)}, with 1 for any axis that it shares, "
                f"got {tuple(mask.shape)}"
            )


def _broadcasts(first: torch.Size, second: torch.Size) -> bool:
    return all(m == n or 1 in (m, n) for m, n in zip(first, second, strict=True))


def _as_weights(mask: Tensor, spatial: torch.Size, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Weights that sum to 1 over each image, and which pixels take no part."""
    weights = mask.expand(-1, -1, *spatial).flatten(2).to(dtype)
    valid = ((weights >= 0) & (weights < math.inf)).all(-1, keepdim=True)
    if can_read(valid) and not valid.all():
        raise ValueError(
            "mask must be finite and not negative, "
            f"got values from {weights.min():g} to {weights.max():g}"
        )
    outside = weights == 0
    # An empty mask blanks both images and then counts all their pixels, which gives exactly 0.
    weights = torch.where(outside, outside.all(-1, keepdim=True), weights)
    return weights / weights.sum(-1, keepdim=True).where(valid, math.nan), outside
