"""The MEE loss with its gradient in closed form, in half the launches that autograd would take.

`functional.error` has the formula. The kernel sum may be any back end's.
"""

from collections.abc import Callable

import torch

from torchitl._core.devices import widest_float
from torchitl.kernels.interface import Result, Wanted
from torchitl.kernels.operations import mee
from torchitl.kernels.operations.error_statistics import (
    Bulk,
    as_shares,
    kept_errors,
    mean,
    output_rows,
    per_set,
    pull_limit,
)
from torchitl.kernels.pairs import TOTAL_NEED, Moments, Need, Pairs


def loss(moments: Callable[[Pairs, Need], Moments], arguments: mee.MEE, wanted: Wanted) -> Result:
    """See `FastForm`."""
    input, target, weights, fixed_sigma, width, tail, axis, each_output = arguments
    errors, shares, parts = output_rows(kept_errors(input, target, weights), axis), None, None
    if weights is not None:
        shares, parts = per_set(output_rows(as_shares(weights), axis))
    anchor, shift, spread = Bulk.of(errors, shares)
    centred, location = (errors - anchor).sub_(shift), anchor + shift
    distances, sigma = centred.abs(), fixed_sigma or width * spread
    within = mean(distances.clamp(max=sigma).div_(sigma).square_(), shares)
    size = spread.maximum(within.sqrt().mul_(sigma)).hypot_(location)

    # Under a wide kernel v is so near 1 that float32 would keep none of its digits.
    may_be_wide = fixed_sigma is not None or width > 1
    dtype = widest_float(errors.device) if may_be_wide else errors.dtype
    own = shares if shares is None or shares.dtype == dtype else per_set(shares.to(dtype))[0]
    widths = fixed_sigma or sigma.to(dtype)[..., None]
    reach = sigma * mee.largest_error(errors.dtype)
    points = errors.to(dtype) if may_be_wide else errors.clamp(-reach, reach)
    zeroth, first, _, _ = moments(
        Pairs(points[..., None], None, widths, own), TOTAL_NEED[bool(wanted)]
    )
    count = errors.shape[-1] if shares is None else 1
    potential = mean(zeroth, own).div_(count)
    excess = potential.pow(-2).sub_(1).to(errors.dtype)
    excess = within.where(within < mee.FLAT_KERNEL, excess)

    # Each term is divided by the size before it is squared, which keeps it in range.
    relative_sigma, clipped = sigma / size, distances.minimum(mee.VALUE_LIMIT * size)
    half_huber = mean(distances.sub(clipped, alpha=0.5).mul_(clipped.div_(size)), shares)
    losses = torch.rsub(size, -mee.least_spread(errors.dtype) / 2, alpha=-0.5)
    losses.addcmul_(excess.mul_(sigma), relative_sigma, value=(1 - tail) / 2)
    losses.add_(half_huber, alpha=tail).addcmul_(location, location / size, value=0.5)
    if each_output:
        return losses[:, 0], None
    if parts is not None:
        value = (losses * parts).sum()
    else:
        value = losses.mean() if len(losses) > 1 else losses.reshape(()).detach()
    if first is None:
        return value, None

    delta = pull_limit(distances.div_(spread), shares).mul_(size)
    pulls = centred.clamp_(-delta, delta)
    pulls = location.add(pulls.sub_(mean(pulls, shares)), alpha=tail)
    pulls.addcmul_(first[..., 0], potential.pow_(-3).mul_(sigma), value=2 * (1 - tail) / count)
    pulls.div_(size).mul_(
        -1 / errors.numel() if parts is None or shares is None else shares * -parts
    )
    if axis is not None:
        pulls = pulls.view(input.movedim(axis, 0).shape).movedim(0, axis)
    return value, mee.pullback_of(pulls.reshape(input.shape), wanted)
