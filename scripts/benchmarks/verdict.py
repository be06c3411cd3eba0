"""Check the loss modules on this machine's accelerator, and time them beside the dense snippets.

python scripts/benchmarks/verdict.py

It prints Markdown, and takes whichever back end "auto" chooses. Without an accelerator it runs on
the CPU.
"""

from collections.abc import Callable
from functools import partial

import snippets
import torch
from timing import machine, print_header, print_row, time_side_by_side
from torch import Tensor

import torchitl
from torchitl.kernels import backends

MODULES = {**snippets.MODULES, "`MEELoss`": (torchitl.MEELoss, snippets.error_entropy, 2)}
TOLERANCE = 1e-4
# The module, the shape, and how far apart the sets lie. Together they take each of Triton's paths.
CHECKS = [
    *((name, (301, 48), 0) for name in MODULES),
    ("`EntropyLoss`", (1001, 200), 0),
    ("`MEELoss`", (40_001, 1), 0),
    ("`CSDivergenceLoss`", (3001, 3), 5),
]
TIMINGS = [
    *((name, shape) for name in snippets.MODULES for shape in [(32, 48), (256, 384), (2048, 48)]),
    *(("`MEELoss`", (count, 1)) for count in (256, 4096)),
]


def value_and_gradient(loss: Callable[..., Tensor], x: Tensor, *others: Tensor) -> list[Tensor]:
    x = x.detach().requires_grad_()
    value = loss(x, *others)
    return [value, *torch.autograd.grad(value, x)]


def largest_error(device: torch.device) -> float:
    """Of values and gradients, against the CPU in float64."""
    print_header("module", "N", "d", "relative error")
    errors = []
    for name, shape, distance in CHECKS:
        (module, _, sets), x = MODULES[name], torch.randn(shape)
        loss, inputs = module(0.2) if distance else module(), [x, x**2 + distance][:sets]
        found = value_and_gradient(loss, *(each.to(device) for each in inputs))
        expected = value_and_gradient(loss, *(each.double() for each in inputs))
        gaps = [(a.cpu() - b).norm() / b.norm() for a, b in zip(found, expected, strict=True)]
        errors.append(torch.stack(gaps).nan_to_num(1).max().item())
        print_row([name, *shape, f"{errors[-1]:.0e}"])
    return max(errors)


def print_times(device: torch.device) -> None:
    print_header("module", "N", "d", "ours, ms", "snippet, ms", "speed-up")
    for name, shape in TIMINGS:
        (module, snippet, sets), x = MODULES[name], torch.randn(shape, device=device)
        inputs = [x, x + torch.randn_like(x)][:sets]
        losses = {"ours": module(), "snippet": snippet}
        ours, dense = time_side_by_side(
            {key: partial(value_and_gradient, loss, *inputs) for key, loss in losses.items()}
        ).values()
        print_row([name, *shape, f"{1e3 * ours:.3g}", f"{1e3 * dense:.3g}", f"{dense / ours:.1f}"])


def main() -> None:
    kind = torch.accelerator.current_accelerator(check_available=True)
    device = torch.empty(0, device=kind).device
    print(f"{torch.cuda.get_device_name() if device.type == 'cuda' else device}; {machine()}")
    torch.manual_seed(0)
    verdict = "right" if largest_error(device) < TOLERANCE else "WRONG"
    print(f"\nVerdict: {verdict}, from the {backends.serving('auto', device).name} back end.")
    print_times(device)
    raise SystemExit(verdict != "right")


if __name__ == "__main__":
    main()
