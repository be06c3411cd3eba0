"""The fields of two sets of conditions and outcomes, at each other's samples."""

from typing import NamedTuple

import torch
from torch import Tensor

from torchitl._core.devices import can_read, widest_float
from torchitl.functional._joint import joint
from torchitl.functional._parzen import Parzen
from torchitl.kernels import log_joint_fields

_DISTANT = -10  # the log field at a condition that lies far from all of the other set's


class ConditionalFields(NamedTuple):
    """Logarithms at one set's samples: of conditions, and of conditions with their outcomes."""

    own: Tensor
    other: Tensor
    own_joint: Tensor
    other_joint: Tensor


def conditional_fields(
    x: Parzen, y: Parzen, u: Parzen, v: Parzen
) -> tuple[ConditionalFields, ConditionalFields]:
    """At the samples of (x, y), and at those of (u, v)."""
    shared = _shared(x, y, u, v) if can_read(x.points) else None
    return shared or (_separate(x, y, u, v), _separate(u, v, x, y))


def _shared(
    x: Parzen, y: Parzen, u: Parzen, v: Parzen
) -> tuple[ConditionalFields, ConditionalFields] | None:
    """The two sets as two channels of their union."""
    count, others = x.points.shape[-2], u.points.shape[-2]
    members = x.points.new_zeros(*x.points.shape[:-2], 2, count + others)
    members[..., 0, :count], members[..., 1, count:] = 1 / count, 1 / others
    conditions, outcomes = (torch.cat([p.points, q.points], -2) for p, q in [(x, u), (y, v)])
    fields = log_joint_fields(conditions, outcomes, x.sigma, y.sigma, members)
    if fields is None:
        return None
    at_x, at_u = fields.flatten(-3, -2).split([count, others], -1)
    of_x, of_u, _, _, of_xy, of_uv = at_x.unbind(-2)
    first = ConditionalFields(of_x, of_u, of_xy, of_uv)
    of_x, of_u, _, _, of_xy, of_uv = at_u.unbind(-2)
    return first, ConditionalFields(of_u, of_x, of_uv, of_xy)


def _separate(x: Parzen, y: Parzen, u: Parzen, v: Parzen) -> ConditionalFields:
    own, own_joint = x.log_field(), joint([x, y]).log_field()
    other = u.log_field(x.points) if can_read(x.points) else None
    # A distant condition pulls hard on both of the other set's fields. Only the difference counts,
    # so they must be worked in float64.
    if other is None or (x.points.dtype == torch.float32 and (other < _DISTANT).any()):
        x, y, u, v = (each.worked_in(widest_float(x.points.device)) for each in (x, y, u, v))
        other = u.log_field(x.points)
    return ConditionalFields(own, other, own_joint, joint([u, v]).log_field(joint([x, y]).points))
