"""The minimum error entropy loss."""

from typing import NamedTuple

import torch
from torch import Tensor

from torchitl._core.inputs import as_number, as_positive, paired, result_dtype
from torchitl._core.order import median_of_positive, median_of_sorted, sort_values
from torchitl.functional._sigma import Sigma, checked_sigma, is_fixed_number, resolve_sigma
from torchitl.kernels import Width, log_mean_kernel_near_one, mee
from torchitl.kernels.operation import Operation


def mee_loss(
    input: Tensor,
    target: Tensor,
    sigma: Sigma | None = None,
    *,
    width: float = 0.3,
    tail: float = 0.5,
    output_dim: int | None = -1,
) -> Tensor:
    """Minimum error entropy, made safe to use in place of the mean squared error.

    Error entropy alone cannot see an offset, and gives up on errors beyond the kernel's reach.
    So this loss is the entropy power of the errors e plus one term for each of those holes:

        loss = (1 - tail) σ² (v⁻² - 1) + tail · mean 2 Huber_δ(e - m) + m²
        v = mean_ij exp(-(e_i - e_j)² / 4σ²)

    m is a robust location of the errors, and σ and δ follow their robust spread. On normal errors
    the value and gradient are close to the MSE's. docs/mee.md has the details.

    Args:
        input: Predictions, of any shape.
        target: The same shape.
        sigma: A fixed width, as a number or a tensor with one value or one per output; or a rule,
            which sees each output's errors. By default it is `width` times their spread.
        width: The kernel's width as a share of the errors' spread.
        tail: The share of the Huber term, from 0 to 1.
        output_dim: The axis of separate outputs; all others are samples. With None, or 1-D
            input, there is one output.

    Returns:
        A scalar, the mean over the outputs.

    Example:
        >>> mee_loss(torch.zeros(4), torch.full((4,), 2.0))  # equal errors: as the MSE
        tensor(4.)
    """
    predicted, wanted = paired(input=input, target=target)
    sigma, width, tail = checked_settings(sigma, width, tail, output_dim)
    if isinstance(sigma, Tensor) and is_fixed_number(sigma):
        sigma = as_positive("sigma", sigma.item())
    arguments = mee.MEE(predicted, wanted, sigma, width, tail, _output_axis(output_dim, input))
    loss = _mee(arguments) if sigma is None or isinstance(sigma, float) else _reference(arguments)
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
    axis = _output_axis(output_dim, values)
    return values.reshape(1, -1) if axis is None else values.movedim(axis, 0).flatten(1)


class ErrorScale(NamedTuple):
    """Robust statistics of each output's errors, (K, 1), without gradient."""

    median: Tensor
    spread: Tensor  # the standard deviation, if the errors are normal

    @classmethod
    def of(cls, errors: Tensor) -> "ErrorScale":
        ordered, count = sort_values(errors), errors.shape[-1]
        median = median_of_sorted(ordered)
        gaps = min((2 * count + 2) // 3, count - 1)
        shortest = (ordered[:, gaps:] - ordered[:, : count - gaps]).amin(-1, keepdim=True)
        deviations = (ordered - median).abs()
        fallback = deviations.mean(-1, keepdim=True).minimum(median_of_positive(deviations))
        spread = torch.where(shortest > 0, shortest / mee.SHORTEST_TWO_THIRDS, fallback)
        return cls(median, spread.clamp(min=mee.least_spread(errors.dtype)))


def kernel_width(errors: Tensor, sigma: Sigma | None, width: float, scale: ErrorScale) -> Width:
    """The loss's σ for (K, N) errors: a number, or (K, 1, 1)."""
    outputs = len(errors)
    if sigma is None:
        return width * scale.spread[..., None]
    if isinstance(sigma, Tensor):
        if sigma.numel() not in (1, outputs):
            raise ValueError(
                f"sigma must have one value, or one for each of the {outputs} outputs, "
                f"got shape {tuple(sigma.shape)}"
            )
        sigma = sigma.reshape(-1, 1, 1)
    resolved = resolve_sigma("sigma", sigma, [errors[..., None]], [None])
    return resolved.expand(outputs, 1, 1) if isinstance(resolved, Tensor) else resolved


def _reference(settings: mee.MEE) -> Tensor:
    input, target = settings.input, settings.target
    errors = per_output(target - input, settings.output_dim)
    scale = ErrorScale.of(errors)
    sigma = kernel_width(errors, settings.sigma, settings.width, scale)
    log_potential = log_mean_kernel_near_one(errors[..., None], sigma)
    variance = sigma.flatten() ** 2 if isinstance(sigma, Tensor) else sigma**2
    entropy_power = variance * torch.expm1(-2 * log_potential)

    # The location is robust, but moves with the mean, so that every error pulls on the offset.
    offsets = errors - scale.median
    location = _biweight_location(offsets.detach(), scale.spread)
    location = location + (errors - errors.detach()).mean(-1, keepdim=True)
    delta = torch.maximum(
        mee.HUBER_MIN_DELTA * scale.spread,
        _robust_std(per_output(target.detach(), settings.output_dim)),
    )
    centred = offsets - location
    clipped = centred.clamp(-delta, delta)
    huber = (clipped * (2 * centred - clipped)).mean(-1)
    bias = (scale.median + location).squeeze(-1)
    return ((1 - settings.tail) * entropy_power + settings.tail * huber + bias * bias).mean()


_mee = Operation(mee.MEE, reference=_reference, result=lambda each: each.input.new_empty(()))


def _biweight_location(offsets: Tensor, spread: Tensor) -> Tensor:
    """Tukey's location of errors whose median is 0."""
    location = torch.zeros_like(spread)
    for _ in range(mee.BIWEIGHT_STEPS):
        residuals = offsets - location
        weights = (1 - (residuals / (mee.BIWEIGHT_WINDOW * spread)) ** 2).clamp(min=0) ** 2
        location = location + (weights * residuals).sum(-1, keepdim=True) / weights.sum(
            -1, keepdim=True
        )
    return location


def _robust_std(targets: Tensor) -> Tensor:
    """Ties at the median are left out, or a target that is mostly 0 would have no scale."""
    deviations = (targets - median_of_sorted(sort_values(targets))).abs()
    return mee.MAD_TO_STD * median_of_positive(deviations)
