"""The measures as their definitions state them: dense, in float64, and without torchitl.

Samples are (..., N, d), and `sigma` broadcasts against (..., 1, d).
"""

import math

import torch


def log_gaussians(x, y, std):
    """log G(x_i - y_j; std²), (..., N, M)."""
    std = (torch.as_tensor(std, dtype=torch.float64) * x.new_ones(1, x.shape[-1]))[..., None, :]
    scaled = (x[..., :, None, :] - y[..., None, :, :]) / std
    return (-scaled * scaled / 2 - (std * math.sqrt(2 * math.pi)).log()).sum(-1)


def log_pair_kernel(x, y, sigma):
    return log_gaussians(x, y, sigma * math.sqrt(2))


def shares(weights, points):
    weights = torch.ones(points.shape[:-1], dtype=torch.float64) if weights is None else weights
    return weights / weights.sum(-1, keepdim=True)


def log_weighted_sum(logs, weights, dim):
    """log Σ weights exp(logs), with the right gradient at a weight of 0."""
    peak = logs.where(weights > 0, -math.inf).amax(dim, keepdim=True).detach()
    terms = weights * (logs - peak).clamp(max=600).exp()
    return (terms.sum(dim, keepdim=True).log() + peak).squeeze(dim)


def log_potential(x, y, sigma, weights_x=None, weights_y=None, leave_one_out=False):
    pairs = shares(weights_x, x)[..., :, None] * shares(weights_y, y)[..., None, :]
    if leave_one_out:
        pairs = pairs * (1 - torch.eye(x.shape[-2]))
        pairs = pairs / pairs.sum((-2, -1), keepdim=True)
    return log_weighted_sum(log_pair_kernel(x, y, sigma), pairs, (-2, -1))


def log_field(x, sigma, at=None, weights=None):
    logs = log_pair_kernel(x if at is None else at, x, sigma)
    return log_weighted_sum(logs, shares(weights, x)[..., None, :], -1)


def quadratic_entropy(x, sigma, weights=None, leave_one_out=False):
    return -log_potential(x, x, sigma, weights, weights, leave_one_out)


def information_potential(x, sigma, weights=None, leave_one_out=False):
    return (-quadratic_entropy(x, sigma, weights, leave_one_out)).exp()


def cross_information_potential(x, y, sigma, weights_x=None, weights_y=None):
    return log_potential(x, y, sigma, weights_x, weights_y).exp()


def potential_field(x, sigma, at=None, weights=None):
    return log_field(x, sigma, at, weights).exp()


def parzen_log_density(x, sigma, at, weights=None):
    return log_field(x, sigma / math.sqrt(2), at, weights)


def pairwise_forces(x, sigma, at=None):
    at = x if at is None else at
    variance = (2 * torch.as_tensor(sigma, dtype=torch.float64) ** 2 * x.new_ones(1, 1))[
        ..., None, :
    ]
    towards = x[..., None, :, :] - at[..., :, None, :]
    return log_pair_kernel(at, x, sigma).exp()[..., None] * towards / variance


def information_forces(x, sigma, at=None, weights=None):
    return (pairwise_forces(x, sigma, at) * shares(weights, x)[..., None, :, None]).sum(-2)


def cs_divergence(x, y, sigma, weights_x=None, weights_y=None):
    return (
        log_potential(x, x, sigma, weights_x, weights_x)
        + log_potential(y, y, sigma, weights_y, weights_y)
        - 2 * log_potential(x, y, sigma, weights_x, weights_y)
    )


def mee_loss(input, target, sigma=None, width=0.3, tail=0.5):
    """Each entry of the last axis is one output."""
    sigmas = None if sigma is None else torch.as_tensor(sigma, dtype=torch.float64).flatten()
    losses = [
        _mee_of_one_output(
            input[..., k].flatten(),
            target[..., k].flatten(),
            None if sigmas is None else sigmas[k % len(sigmas)],
            width,
            tail,
        )
        for k in range(input.shape[-1])
    ]
    return torch.stack(losses).mean()


def _mee_of_one_output(input, target, sigma, width, tail):
    errors = target - input
    with torch.no_grad():
        ordered, count = errors.detach().sort().values, len(errors)
        gaps = min(math.ceil(2 * count / 3), count - 1)
        location = ordered.quantile(0.5)
        spread = min(ordered[i + gaps] - ordered[i] for i in range(count - gaps)) / 1.935
        spread = spread if spread > 0 else (ordered - location).abs().mean()
    if spread == 0:
        return (errors**2).mean()
    for _ in range(3):
        weights = (1 - ((ordered - location) / (9 * spread)) ** 2).clamp(min=0) ** 2
        location = (weights * ordered).sum() / weights.sum()
    deviations = (target.detach() - target.detach().quantile(0.5)).abs()
    deviations = deviations[deviations > 0]
    delta = max(3 * spread, 1.4826 * deviations.quantile(0.5) if len(deviations) else 0)
    sigma = width * spread if sigma is None else sigma
    location = location + (errors - errors.detach()).mean()
    centred = errors - location
    potential = (-((errors[:, None] - errors) ** 2) / (4 * sigma**2)).exp().mean()
    huber = torch.where(centred.abs() <= delta, centred**2, delta * (2 * centred.abs() - delta))
    return (1 - tail) * sigma**2 * (potential**-2 - 1) + tail * huber.mean() + location**2
