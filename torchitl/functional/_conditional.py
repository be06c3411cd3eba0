"""The conditional Cauchy-Schwarz divergence, from each set's fields at the samples of both."""

import math

import torch
from torch import Tensor

from torchitl._core.devices import can_read, widest_float
from torchitl.functional._joint import joint
from torchitl.functional._parzen import Parzen
from torchitl.kernels import log_joint_fields

_DISTANT = -10  # the log field at a condition that lies far from all of the other set's


def conditional_divergence(x: Parzen, y: Parzen, u: Parzen, v: Parzen) -> Tensor:
    """Of the conditions x with their outcomes y, from u with v."""
    shared = _shared(x, y, u, v) if can_read(x.points) else None
    return _half(x, y, u, v) + _half(u, v, x, y) if shared is None else shared


def _shared(x: Parzen, y: Parzen, u: Parzen, v: Parzen) -> Tensor | None:
    """The two sets as two channels of their union."""
    count, others = x.points.shape[-2], u.points.shape[-2]
    members = x.points.new_zeros(*x.points.shape[:-2], 2, count + others)
    members[..., 0, :count], members[..., 1, count:] = 1 / count, 1 / others
    conditions, outcomes = (torch.cat([p.points, q.points], -2) for p, q in [(x, u), (y, v)])
    fields = log_joint_fields(conditions, outcomes, x.sigma, y.sigma, members)
    if fields is None:
        return None
    alone, _, both = fields.unbind(-3)
    # For each channel, the terms of T at its own set's samples, and then at the other set's.
    own, cross = both.sub(alone, alpha=2), both - alone.sum(-2, keepdim=True)
    is_own = members > 0
    terms = torch.stack([own, cross]).where(torch.stack([is_own, ~is_own]), -math.inf)
    own, cross = terms.logsumexp(-1).sum(-1)
    return own - cross


def _half(x: Parzen, y: Parzen, u: Parzen, v: Parzen) -> Tensor:
    """T(x, y; x, y) - T(x, y; u, v)."""
    own, own_joint = x.log_field(), joint([x, y]).log_field()
    other = u.log_field(x.points) if can_read(x.points) else None
    # A distant condition pulls hard on both of the other set's fields. Only the difference counts,
    # so they must be worked in float64.
    if other is None or (x.points.dtype == torch.float32 and (other < _DISTANT).any()):
        x, y, u, v = (each.worked_in(widest_float(x.points.device)) for each in (x, y, u, v))
        other = u.log_field(x.points)
    cross = joint([u, v]).log_field(joint([x, y]).points) - other - own
    return own_joint.sub(own, alpha=2).logsumexp(-1) - cross.logsumexp(-1)
