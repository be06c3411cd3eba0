"""Time the loss modules beside the code that people paste, on one thread.

python scripts/benchmarks/losses.py [small] [mmd] [hsic] [corners] [values]
"""

import sys
import time
from collections.abc import Callable, Sequence
from functools import partial

import snippets
import timing
import torch
from cells import milliseconds
from timing import machine, print_header, print_row, step, time_side_by_side
from torch import Tensor

import torchitl

Loss = Callable[..., Tensor]

# N, d, and the speed-ups to reach: over the best peer, and over dense torch.
STATISTICS_TARGETS = [
    (256, 16, 2, 2),
    (256, 256, 2, 2),
    (256, 2048, 2, 2),
    (1024, 2048, 2, 2),
    (1500, 100, 2, 3),
    (4096, 16, 2, 10),
]


def _inputs(count: int, dimensions: int) -> list[Tensor]:
    x = torch.randn(count, dimensions)
    return [x.requires_grad_(), (0.6 * x.detach() + torch.randn_like(x)).requires_grad_()]


def _speed_up(ours: Loss, theirs: Loss, inputs: Sequence[Tensor]) -> str:
    seconds = time_side_by_side(
        {"ours": partial(step, ours, *inputs), "": partial(step, theirs, *inputs)}, 0.1, 25
    )
    return f"{seconds[''] / seconds['ours']:.1f}"


def small() -> None:
    """The target is 1 throughout. A cell has the default width, and then a fixed one."""
    sizes = [(32, 8), (32, 512), (128, 64), (256, 512)]
    print_header("module", *(f"{count} x {dimensions}" for count, dimensions in sizes))
    with_labels = partial(torchitl.MutualInformationLoss, discrete_y=True)
    for name, (module, snippet, sets) in {
        **snippets.MODULES,
        "the same, with labels": (with_labels, snippets.label_information, 1),
        "`MatrixEntropyLoss`": (torchitl.MatrixEntropyLoss, snippets.matrix_entropy, 1),
        "`MMDLoss`": (torchitl.MMDLoss, snippets.mmd, 2),
        "`HSICLoss`": (torchitl.HSICLoss, snippets.hsic, 2),
    }.items():
        cells = []
        for count, dimensions in sizes:
            inputs, sigma = _inputs(count, dimensions)[:sets], dimensions**0.5 / 2
            inputs += [torch.randint(10, (count,))] * (module is with_labels)
            pairs = (module(), snippet), (module(sigma), partial(snippet, sigma=sigma))
            cells.append(", ".join(_speed_up(*pair, inputs) for pair in pairs))
        print_row([name, *cells])

    print_header("loss on errors", *(f"{count} x 1" for count in (32, 128, 256)))
    for ours, snippet in [
        (torchitl.MEELoss(), snippets.error_entropy),
        (torchitl.ErrorEntropyLoss(1.0), snippets.error_entropy),
        (torchitl.CorrentropyLoss(), snippets.correntropy_loss),
    ]:
        pairs = ([x, y.detach()] for x, y in (_inputs(count, 1) for count in (32, 128, 256)))
        print_row([f"`{type(ours).__name__}`", *(_speed_up(ours, snippet, each) for each in pairs)])


def _statistic(module: type, snippet: Loss) -> None:
    titles = "ours, ms", "dense", "`torch.compile`", "speed-up", "over dense", "targets"
    print_header(f"`{module.__name__}`, N", "d", *titles)
    for count, dimensions, *targets in STATISTICS_TARGETS:
        torch.compiler.reset()
        inputs, sigma = _inputs(count, dimensions), dimensions**0.5 / 2
        dense = partial(snippet, sigma=sigma)
        exact = dense(*(each.double() for each in inputs)).float()
        torch.testing.assert_close(module(sigma)(*inputs), exact, atol=1e-6, rtol=1e-5)
        losses = module(sigma), dense, torch.compile(dense, fullgraph=True, dynamic=False)
        steps = {str(index): partial(step, loss, *inputs) for index, loss in enumerate(losses)}
        ours, *peers = time_side_by_side(steps).values()
        ratios = (f"{peer / ours:.1f}" for peer in (min(peers), peers[0]))
        print_row([count, dimensions, *map(milliseconds, (ours, *peers)), *ratios, targets])


def mmd() -> None:
    _statistic(torchitl.MMDLoss, snippets.mmd)


def hsic() -> None:
    _statistic(torchitl.HSICLoss, snippets.hsic)


def corners() -> None:
    print_header("job", "ms", "target, ms")
    x = torch.randn(256, 16, 256, requires_grad=True)
    present = torch.arange(16) < torch.randint(2, 17, (256, 1))
    for rule in ("robust_rms", "median"):
        total = partial(step, lambda *inputs, rule=rule: torchitl.EntropyLoss(rule)(*inputs).sum())
        plain, padded = time_side_by_side(
            {"": partial(total, x), "w": partial(total, x, present)}
        ).values()
        print_row([f"`EntropyLoss({rule!r})` of (256, 16, 256)", milliseconds(plain), ""])
        print_row(["the same with padding", milliseconds(padded), milliseconds(2 * plain)])
    search = partial(torchitl.bandwidth.diffusion, torch.randn(8, 4096))
    print_row(["`diffusion` of (8, 4096)", milliseconds(time_side_by_side({"": search})[""]), 1000])


def values() -> None:
    """Beside other libraries, whose kernels are exp(-d² / 2s²) and exp(-γ d²)."""
    from hyppo.independence import Hsic
    from hyppo.ksample import MMD
    from ignite import metrics

    def by_ignite(metric: metrics.Metric) -> float:
        metric.update((x, y))
        return metric.compute()

    def normalised(a: Tensor, b: Tensor) -> Tensor:
        ab, aa, bb = (F.hsic(*pair, sigma, unbiased=True) for pair in ((a, b), (a, a), (b, b)))
        return ab / (aa * bb).sqrt()

    x, y = (each.detach().double() for each in _inputs(200, 10))
    arrays, sigma, F = (x.numpy(), y.numpy()), 1.5, torchitl.functional
    s, gamma = sigma * 2**0.5, 1 / (4 * sigma**2)
    print_header("statistic", "ours", "peer", "its value")
    for name, ours, peer, theirs in [
        (
            "unbiased MMD²",
            F.mmd(x, y, sigma, unbiased=True),
            "ignite",
            by_ignite(metrics.MaximumMeanDiscrepancy(s**2)) ** 2,
        ),
        (
            "unbiased HSIC",
            F.hsic(x, y, sigma, unbiased=True),
            "ignite",
            by_ignite(metrics.HSIC(s, s)),
        ),
        ("normalised HSIC", normalised(x, y), "hyppo", Hsic(gamma=gamma).statistic(*arrays)),
        (
            "the same, with labels",
            normalised(torch.cat([x, y]), 100.0 * (torch.arange(400) < 200)),
            "hyppo's `MMD`",
            8 * MMD(gamma=gamma).statistic(*arrays),  # it has the factor 2n²m² / (n + m)⁴
        ),
    ]:
        print_row([name, f"{ours:.8g}", peer, f"{theirs:.8g}"])


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.manual_seed(0)
    timing.clock = time.process_time
    print(machine())
    tables = {table.__name__: table for table in (small, mmd, hsic, corners, values)}
    for name in sys.argv[1:] or tables:
        tables[name]()
