"""The minimum error entropy loss."""

from typing import Any

import torch
from torch import Tensor

from torchitl._core.devices import widest_float
from torchitl._core.inputs import as_number, as_positive, broadcasts_to, paired, result_dtype
from torchitl.functional._reduction import (
    Reduction,
    Unreduced,
    check_reduction,
    element_weights,
    is_ready_width,
    reduced,
    summed,
)
from torchitl.functional._sigma import Sigma, checked_sigma, is_fixed_number, resolve_sigma
from torchitl.kernels import Width, log_mean_kernel
from torchitl.kernels.engine import Operation
from torchitl.kernels.operations.error_statistics import (
    Bulk,
    as_shares,
    kept_errors,
    mean,
    output_rows,
    per_set,
    pull_limit,
)
from torchitl.kernels.operations.mee import (
    FLAT_KERNEL,
    MEE,
    VALUE_LIMIT,
    MEEOfEach,
    MEEWithWidths,
    least_spread,
)


def mee_loss(
    input: Tensor,
    target: Tensor,
    sigma: Sigma | None = None,
    *,
    weights: Tensor | None = None,
    width: float = 0.3,
    tail: float = 0.5,
    output_dim: int | None = -1,
    reduction: Reduction = "mean",
) -> Tensor:
    """Minimum error entropy, made safe to use in place of the mean squared error.

    Error entropy alone cannot see an offset, and gives up on errors beyond the kernel's reach.
    So this loss takes the entropy power of the errors e, and one term for each of those holes:

        L = (1 - tail) σ² (v⁻² - 1) + tail · mean 2 Huber_δ(e - m) + m²
        v = mean_ij exp(-(e_i - e_j)² / 4σ²)
        loss = (L / r + r) / 2

    m is a robust location of the errors, r their robust size, and σ and δ follow their spread.
    On normal errors the value is close to the RMSE, and the gradient has the size of the L1
    loss's. The gradient holds these statistics fixed, so it fails `gradcheck` by design.
    docs/mee.md has the details.

    Args:
        input: Predictions, of any shape.
        target: The same shape.
        sigma: A fixed width, as a number or a tensor with one value or one per output; or a rule,
            which sees each output's errors. By default it is `width` times their spread.
        weights: Not negative, or boolean, and broadcast to the input's shape. An element of
            weight 0 is left out, even if its target is NaN.
        width: The kernel's width as a share of the errors' spread.
        tail: The share of the Huber term, from 0 to 1.
        output_dim: The axis of separate outputs; all others are samples. With None, or 1-D
            input, there is one output.
        reduction: "sum" multiplies the mean by the number of elements, or by their total weight.
            "none" deals it out to the elements, which may be masked and weighted afterwards.

    Returns:
        A scalar: the mean over the outputs, each counted with its total weight. With "none", a
        tensor in the input's shape that has this mean.

    Example:
        >>> mee_loss(torch.zeros(4), torch.full((4,), 2.0))  # equal errors give their size
        tensor(2.)
        >>> target = torch.tensor([2.0, torch.nan, 2.0])
        >>> mee_loss(torch.zeros(3), target, weights=target.isfinite())
        tensor(2.)
    """
    predicted, wanted = paired(input=input, target=target)
    sigma, width, tail = checked_settings(sigma, width, tail, output_dim)
    axis = _output_axis(output_dim, input)
    if isinstance(sigma, Tensor):
        if is_fixed_number(sigma):
            sigma = as_positive("sigma", sigma.item())
        elif not is_ready_width(sigma, predicted, 1 if axis is None else input.shape[axis]):
            sigma = _given_widths(output_rows(predicted.detach(), axis), None, sigma)
    if weights is not None:
        weights = element_weights(weights, predicted)
    arguments = MEE(predicted, wanted, weights, sigma, width, tail, axis)
    if reduction == "mean":
        loss = _loss(arguments)
    elif reduction == "sum":
        loss = summed(_loss(arguments), input, weights)
    else:
        check_reduction(reduction)
        loss = _unreduced(arguments)
    return loss if loss.dtype == input.dtype else loss.to(result_dtype(input, target))


def checked_settings(
    sigma: Sigma | None, width: float, tail: float, output_dim: int | None
) -> tuple[Sigma | None, float, float]:
    """Refuse what can be refused without samples."""
    tail = as_number("tail", tail)
    if not 0 <= tail <= 1:
        raise ValueError(f"tail must be between 0 and 1, got {tail}")
    if output_dim is not None and type(output_dim) is not int:
        raise TypeError(f"output_dim must be an int or None, got {type(output_dim).__name__}")
    return (
        None if sigma is None else checked_sigma("sigma", sigma),
        as_positive("width", width),
        tail,
    )


def _output_axis(output_dim: int | None, input: Tensor) -> int | None:
    axes = max(input.ndim, 1)
    if output_dim is not None and not -axes <= output_dim < axes:
        raise ValueError(
            f"output_dim {output_dim} is no axis of input, shaped {tuple(input.shape)}"
        )
    return None if output_dim is None or axes == 1 else output_dim % axes


def per_output(values: Tensor, output_dim: int | None) -> Tensor:
    """One row of samples per output, (K, N)."""
    return output_rows(values, _output_axis(output_dim, values))


def kernel_widths(
    errors: Tensor, weights: Tensor | None, sigma: Sigma | None, width: float
) -> Width:
    """The loss's σ for errors and weights shaped (K, N): a number, or (K, 1)."""
    shares = None
    if weights is not None:
        errors, shares = errors.where(weights != 0, 0), per_set(as_shares(weights.to(errors)))[0]
    if sigma is None:
        return width * Bulk.of(errors, shares).spread
    return _given_widths(errors, shares, sigma)


def _given_widths(errors: Tensor, shares: Tensor | None, sigma: Sigma) -> Width:
    outputs = len(errors)
    if isinstance(sigma, Tensor):
        if not broadcasts_to(sigma.numel(), outputs):
            raise ValueError(
                f"sigma must have one value, or one for each of the {outputs} outputs, "
                f"got shape {tuple(sigma.shape)}"
            )
        sigma = sigma.reshape(-1, 1, 1)
    resolved = resolve_sigma("sigma", sigma, [errors[..., None]], [shares])
    return resolved.expand(outputs, 1, 1)[..., 0] if isinstance(resolved, Tensor) else resolved


def _reference(arguments: MEE) -> Tensor:
    input, target, weights, sigma, _, _, axis, each_output = arguments
    if isinstance(sigma, str):
        return reduced(_prepared, arguments)
    errors = per_output(kept_errors(input, target, weights), axis)
    shares, totals = (
        (None, None) if weights is None else per_set(per_output(as_shares(weights), axis))
    )
    losses = _losses(errors, shares, arguments)
    if each_output:
        return losses[:, 0]
    return losses.mean() if totals is None else (losses * totals).sum()


def _losses(errors: Tensor, shares: Tensor | None, settings: MEE) -> Tensor:
    """The formula: from errors and shares (K, N) to each output's loss, (K, 1)."""
    anchor, shift, spread = Bulk.of(errors, shares)
    # The location is robust, but moves with the mean, so that every error pulls on the offset.
    offsets = errors - anchor
    shift = shift + _gradient_only(mean(offsets, shares))
    centred, location = offsets - shift, anchor + shift

    if settings.sigma is None:
        sigma: Width = settings.width * spread
    elif isinstance(settings.sigma, Tensor):
        sigma = settings.sigma.reshape(-1, 1).expand_as(spread)
    else:
        sigma = settings.sigma
    # A kernel that is wider than the bulk pulls like the MSE up to σ, so r must cover that range.
    within = mean((centred / sigma).clamp(-1, 1).square(), shares)
    size = spread.maximum((sigma * within.detach().sqrt()).detach()).hypot(location.detach())

    # Under a wide kernel v is so near 1 that float32 would keep none of its digits.
    may_be_wide = settings.sigma is not None or settings.width > 1
    dtype = widest_float(errors.device) if may_be_wide else errors.dtype
    excess = _excess_power(errors.to(dtype), sigma, shares).to(errors.dtype)
    entropy = within.where(within < FLAT_KERNEL, excess) * sigma * (sigma / size)

    fixed_shares = None if shares is None else shares.detach()
    limit = pull_limit(centred.detach().abs() / spread, fixed_shares)
    huber = _huber(centred.detach(), VALUE_LIMIT, size, shares)
    huber = huber + _gradient_only(_huber(centred, limit, size, fixed_shares))

    scaled = (1 - settings.tail) * entropy + settings.tail * huber + location * (location / size)
    return (scaled + (size - least_spread(errors.dtype))) / 2


def _excess_power(errors: Tensor, sigma: Width, shares: Tensor | None) -> Tensor:
    """v⁻² - 1, in the precision of the errors."""
    sigma = sigma.to(errors.dtype)[..., None] if isinstance(sigma, Tensor) else sigma
    if shares is not None and shares.dtype != errors.dtype:
        shares = per_set(shares.to(errors.dtype))[0]  # their sum must be 1 to as many digits
    return torch.expm1(-2 * log_mean_kernel(errors[..., None], None, sigma, shares))[:, None]


def _huber(centred: Tensor, limit: Tensor | float, size: Tensor, shares: Tensor | None) -> Tensor:
    """`mean 2 Huber_δ / size`, where δ is `limit` times `size`."""
    delta = limit * size
    clipped = centred.clamp(-delta, delta)
    return mean(clipped / size * (2 * centred - clipped), shares)


def _gradient_only(value: Tensor) -> Tensor:
    return value - value.detach()


def _result(arguments: MEE) -> Tensor:
    input, axis = arguments.input, arguments.output_dim
    outputs = 1 if axis is None else input.shape[axis]
    return input.new_empty((outputs,) if arguments.each_output else ())


_operation = Operation(MEE, reference=_reference, result=_result)
_with_widths = Operation(MEEWithWidths, reference=_reference, result=_result)


def _loss(arguments: MEE) -> Tensor:
    if arguments.weights is None and type(arguments.sigma) is str:
        return _with_widths(MEEWithWidths(*arguments))
    return reduced(_prepared, arguments)


def _prepared(arguments: MEE) -> tuple[Operation[Any], MEE]:
    """See `Prepare`."""
    input, target, weights, sigma, width, tail, axis, each_output = arguments
    if isinstance(sigma, str) or callable(sigma):
        errors = output_rows(target.detach() - input.detach(), axis)
        rows = None if weights is None else output_rows(weights, axis)
        sigma = kernel_widths(errors, rows, sigma, width)
    elif type(arguments) is MEE and (sigma is None or isinstance(sigma, float)):
        return _operation, arguments
    loss = _with_widths if isinstance(sigma, Tensor) else _operation
    return loss, loss.arguments(input, target, weights, sigma, width, tail, axis, each_output)


class UnreducedMEE(MEE):
    """The same arguments, for a loss in the input's shape."""


def _reference_of_each(arguments: MEEOfEach) -> Tensor:
    """Each output's loss, dealt out in proportion to the size of its errors. So a masked mean
    still follows the errors that the mask keeps."""
    input, target, weights, _, _, _, axis, _ = arguments
    sizes = kept_errors(input, target, weights).abs()
    shares = None if weights is None else per_set(output_rows(as_shares(weights), axis))[0]
    means = mean(output_rows(sizes, axis), shares).flatten()
    losses = reduced(_prepared, arguments._replace(each_output=True))
    shape = [-1 if index == axis else 1 for index in range(input.ndim)]
    return sizes * (losses / means).masked_fill(means == 0, 0).reshape(shape)


_of_each = Operation(MEEOfEach, reference=_reference_of_each, result=None)
_unreduced = Unreduced(
    UnreducedMEE, _prepared, lambda each: _of_each(MEEOfEach(*_prepared(each)[1]))
)
