"""The measures as their definitions state them: dense, in float64, and without torchitl.

Samples are (..., N, d), and `sigma` broadcasts against (..., 1, d).
"""

import itertools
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


def robust_rms(x, weights=None):
    """Of samples without many ties."""
    own = shares(weights, x)[..., None]

    def quantile(values, level):
        up_to = (own * (values <= values.mT)).sum(-2, keepdim=True).mT
        return values.where(up_to >= level - 1e-6, math.inf).min(-2, keepdim=True)

    typical = quantile((x - (own * x).sum(-2, keepdim=True)).norm(dim=-1, keepdim=True), 0.5)
    distances = (x - x.take_along_dim(typical.indices, -2)).norm(dim=-1, keepdim=True)
    own = own * (distances <= 10 * quantile(distances, 0.9).values)
    own = kept = own / own.sum(-2, keepdim=True)
    for _ in range(3):
        squares = ((x - (kept * x).sum(-2, keepdim=True)) ** 2).sum(-1, keepdim=True)
        variance = (kept * squares).sum(-2, keepdim=True)
        kept = own * (-squares / (3 * variance)).exp()
        kept = kept / kept.sum(-2, keepdim=True)
    return (variance / 2).sqrt()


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


def mee_loss(input, target, sigma=None, width=0.3, tail=0.5, weights=None):
    """Each entry of the last axis is one output. Elements of weight 0 are really taken out."""
    sigmas = None if sigma is None else torch.as_tensor(sigma, dtype=torch.float64).flatten()
    weights = torch.ones_like(input) if weights is None else weights.expand_as(input)
    loss = 0
    for k in range(input.shape[-1]):
        own = weights[..., k][weights[..., k] > 0]
        if len(own):
            errors = (target - input)[..., k][weights[..., k] > 0]
            own_sigma = None if sigmas is None else sigmas[k % len(sigmas)]
            loss += own.sum() * _mee_of_one_output(errors, own / own.sum(), own_sigma, width, tail)
    return loss / weights.sum()


def _mee_statistics(errors, p):
    """s, m, and the Huber term's limit in units of r."""
    order = errors.argsort()
    ordered, through = errors[order], p[order].cumsum(0)
    holds = through - (through - p[order])[:, None] >= 0.682689  # from sample i to sample j
    spread = (ordered - ordered[:, None])[holds].min() / 2 * (1 + 5 / max(1 / (p @ p), 10))
    spread = spread.clamp(min=1e-100)
    location = (ordered[holds[0]][0] + ordered[holds[:, -1]][-1]) / 2
    for _ in range(2):
        biweights = p * (1 - ((errors - location) / (9 * spread)) ** 2).clamp(min=0) ** 2
        location = location + biweights @ (errors - location) / biweights.sum()

    def excess(d):
        return p @ ((errors - location).abs() / spread).clamp(max=d) - 0.75 - 0.05 * d

    passed = next((d for d in (1, 2, 4, 8, 16) if excess(d) > 0), None)
    if passed in (None, 1):
        return spread, location, passed or 16
    below, above = excess(passed / 2), excess(passed)
    return spread, location, passed / 2 * (1 + below / (below - above))


def _mee_of_one_output(errors, p, sigma, width, tail):
    spread, location, limit = _mee_statistics(errors.detach(), p)
    sigma = width * spread if sigma is None else sigma
    within = p @ (errors - location).abs().clamp(max=sigma).detach() ** 2
    size = (max(spread**2, within) + location**2).sqrt()
    location = location + p @ (errors - errors.detach())
    centred = errors - location
    deficit = p @ (-((errors[:, None] - errors) ** 2) / (4 * sigma**2)).expm1() @ p  # v - 1
    power = sigma**2 * (-2 * deficit.log1p()).expm1()

    def loss(delta):
        huber = torch.where(centred.abs() <= delta, centred**2, delta * (2 * centred.abs() - delta))
        total = (1 - tail) * power + tail * p @ huber + location**2
        return (total / size + size) / 2

    pulling = loss(limit * size)
    return loss(2 * size).detach() + (pulling - pulling.detach())


def renyi_mean(logs, weights, alpha):
    """log mean exp(logs)^(α - 1) / (α - 1)."""
    if alpha == 1:
        return (weights * logs).sum(-1)
    if alpha == math.inf:
        return logs.where(weights > 0, -math.inf).amax(-1)
    return log_weighted_sum(logs * (alpha - 1), weights.expand_as(logs), -1) / (alpha - 1)


def renyi_entropy(x, sigma, alpha, weights=None, leave_one_out=False):
    weights = shares(weights, x)
    if not leave_one_out:
        return -renyi_mean(log_field(x, sigma, None, weights), weights, alpha)
    others = weights[..., None, :] * (1 - torch.eye(x.shape[-2]))
    fields = log_weighted_sum(log_pair_kernel(x, x, sigma), others, -1) - others.sum(-1).log()
    return -renyi_mean(fields, shares(weights * others.sum(-1), x), alpha)


def euclidean_divergence(x, y, sigma, weights_x=None, weights_y=None):
    return (
        information_potential(x, sigma, weights_x)
        + information_potential(y, sigma, weights_y)
        - 2 * cross_information_potential(x, y, sigma, weights_x, weights_y)
    )


def renyi_divergence(x, y, sigma, alpha, weights_x=None, weights_y=None):
    ratios = log_field(x, sigma, x, weights_x) - log_field(y, sigma, x, weights_y)
    return renyi_mean(ratios, shares(weights_x, x), alpha)


def conditional_cs_divergence(x, y, u, v, sigma):
    def term(a, b, c, d):
        both = (log_pair_kernel(a, c, sigma) + log_pair_kernel(b, d, sigma)).logsumexp(-1)
        own, cross = (log_pair_kernel(a, other, sigma).logsumexp(-1) for other in (a, c))
        return (both - own - cross).logsumexp(-1)

    return term(x, y, x, y) + term(u, v, u, v) - term(x, y, u, v) - term(u, v, x, y)


def group_cs_divergence(x, assignments, sigma):
    pairs = list(itertools.combinations(assignments.unbind(-1), 2))
    cosines = torch.stack([-cs_divergence(x, x, sigma, *pair) / 2 for pair in pairs])
    return -2 * (cosines.logsumexp(0) - math.log(len(pairs)))


def _log_fields(x, y, sigma, sigma_y, discrete_y, weights):
    """Of the pairs, of x and of y."""
    of_x = log_pair_kernel(x, x, sigma)
    if discrete_y:
        of_y = (y[..., :, None] != y[..., None, :]).double() * -1e4
    else:
        of_y = log_pair_kernel(y, y, sigma if sigma_y is None else sigma_y)
    weights = shares(weights, x)[..., None, :]
    return [log_weighted_sum(logs, weights, -1) for logs in (of_x + of_y, of_x, of_y)]


def _log_information_potentials(x, y, sigma, sigma_y=None, discrete_y=False, weights=None):
    both, of_x, of_y = _log_fields(x, y, sigma, sigma_y, discrete_y, weights)
    means = [renyi_mean(logs, shares(weights, x), 2) for logs in (both, of_x, of_y, of_x + of_y)]
    return means[0], means[1] + means[2], means[3]


def cs_mutual_information(*arguments, **named):
    together, apart, cross = _log_information_potentials(*arguments, **named)
    return together + apart - 2 * cross


def euclidean_mutual_information(*arguments, **named):
    together, apart, cross = _log_information_potentials(*arguments, **named)
    return together.exp() + apart.exp() - 2 * cross.exp()


def renyi_mutual_information(x, y, sigma, alpha, sigma_y=None, discrete_y=False, weights=None):
    both, of_x, of_y = _log_fields(x, y, sigma, sigma_y, discrete_y, weights)
    return renyi_mean(both - of_x - of_y, shares(weights, x), alpha)


def _mean_over_pairs(kernel, a, b, distinct):
    pairs = a[..., :, None] * b[..., None, :]
    pairs = pairs * (1 - torch.eye(a.shape[-1])) if distinct else pairs
    return (pairs * kernel).sum((-2, -1)) / pairs.sum((-2, -1))


def _unit_kernel(x, y, sigma):
    """exp(-d² / 4σ²)."""
    width = 2 * torch.as_tensor(sigma, dtype=torch.float64) * x.new_ones(1, 1)
    scaled = (x[..., :, None, :] - y[..., None, :, :]) / width[..., None, :]
    return (-(scaled**2).sum(-1)).exp()


def mmd(x, y, sigma, scales=(1,), unbiased=False, weights_x=None, weights_y=None):
    def mean(p, q, a, b, distinct):
        kernel = sum(_unit_kernel(p, q, scale * sigma) for scale in scales) / len(scales)
        return _mean_over_pairs(kernel, a, b, distinct)

    a, b = shares(weights_x, x), shares(weights_y, y)
    return mean(x, x, a, a, unbiased) + mean(y, y, b, b, unbiased) - 2 * mean(x, y, a, b, False)


def hsic(x, y, sigma, sigma_y=None, unbiased=False, discrete_y=False, weights=None):
    of_x, w = _unit_kernel(x, x, sigma), shares(weights, x)
    if discrete_y:
        of_y = (y[..., :, None] == y[..., None, :]).double()
    else:
        of_y = _unit_kernel(y, y, sigma if sigma_y is None else sigma_y)
    if not unbiased:
        centring = torch.eye(x.shape[-2]) - w[..., None, :]
        return _mean_over_pairs(centring @ of_x @ centring.mT * of_y, w, w, False)

    # Given i and j, these are the sums over q and r that differ from them and from each other.
    def over_the_rest(kernel):
        kernel = kernel * apart
        from_i = (kernel * w[..., None, :]).sum(-1, keepdim=True) - kernel * w[..., None, :]
        touching = w[..., :, None] * from_i + (w[..., :, None] * from_i).mT + pairs * kernel
        return (pairs * kernel).sum((-2, -1), keepdim=True) - 2 * touching

    apart = 1 - torch.eye(x.shape[-2], dtype=torch.float64)
    pairs, left = w[..., :, None] * w[..., None, :] * apart, 1 - w[..., :, None] - w[..., None, :]
    first, second = (of_y * apart * w[..., None, :] ** power for power in (1, 2))
    of_i_and_q = (first.sum(-1, keepdim=True) - first) * left
    of_i_and_q = of_i_and_q - (second.sum(-1, keepdim=True) - second)
    rest = over_the_rest(torch.ones_like(of_y))
    terms = of_x * (of_y * rest + over_the_rest(of_y) - 2 * of_i_and_q)
    return (pairs * terms).sum((-2, -1)) / (pairs * rest).sum((-2, -1))


def cka(x, y, sigma, **options):
    cross, of_x, of_y = (hsic(*pair, sigma, **options) for pair in [(x, y), (x, x), (y, y)])
    varies = torch.minimum(of_x, of_y) > 1e-13
    return cross * varies / (of_x * of_y).where(varies, 1).sqrt()


def correntropy(x, y, sigma, centered=False, weights=None):
    kernel, weights = log_gaussians(x, y, sigma).exp(), shares(weights, x)
    value = (kernel.diagonal(0, -2, -1) * weights).sum(-1)
    return value - centered * ((kernel * weights[..., None, :]).sum(-1) * weights).sum(-1)


def correntropy_loss(input, target, sigma):
    return 1 - (-((target - input) ** 2) / (2 * sigma**2)).exp().mean()


def gram(x, sigma):
    logs = log_gaussians(x, x, sigma)
    return (logs - logs[..., :1, :1]).exp()


def gram_entropy(matrix, alpha):
    matrix = matrix / matrix.diagonal(0, -2, -1).sum(-1)[..., None, None]
    if alpha in (2, 3):
        return matrix.matrix_power(alpha).diagonal(0, -2, -1).sum(-1).log() / (1 - alpha)
    values = torch.linalg.eigvalsh(matrix).clamp(min=1e-30)
    return -renyi_mean(values.log(), values, alpha)


def matrix_entropy(x, sigma, alpha):
    return gram_entropy(gram(x, sigma), alpha)


def matrix_joint_entropy(x, y, sigma, alpha):
    return gram_entropy(gram(x, sigma) * gram(y, sigma), alpha)


def matrix_conditional_entropy(x, y, sigma, alpha):
    return matrix_joint_entropy(x, y, sigma, alpha) - matrix_entropy(y, sigma, alpha)


def matrix_mutual_information(x, y, sigma, alpha):
    return matrix_entropy(x, sigma, alpha) - matrix_conditional_entropy(x, y, sigma, alpha)
