"""What the losses on errors cost, for value and gradient, in units of `nn.MSELoss`."""

from functools import partial

import torch
from timing import machine, print_header, print_row, step, time_side_by_side
from torch import Tensor, nn

import torchitl

# The input's shape, and the axis of its outputs.
JOBS = [
    ((32, 1), -1),
    ((256, 1), -1),
    ((1024, 1), -1),
    ((4096, 1), -1),
    ((256, 12), -1),
    ((32, 96, 7), -1),
    ((32, 96, 321), -1),
    ((16, 3, 128, 128), 1),
    ((1_000_000, 1), -1),
]


def masked_afterwards(loss: nn.Module, input: Tensor, target: Tensor, mask: Tensor) -> Tensor:
    return (loss(input, target) * mask).mean()


def main() -> None:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    print(machine())
    titles = "`MEELoss`", "with weights", "masked afterwards", "`CorrentropyLoss`"
    print_header("input", "`nn.MSELoss`, ms", *titles)
    for shape, axis in JOBS:
        input, target = torch.zeros(shape, requires_grad=True), torch.empty(shape).cauchy_()
        weights = torch.rand(shape) * (torch.rand(shape) > 0.3)
        mee = partial(torchitl.MEELoss, output_dim=axis)
        steps = [
            partial(step, nn.MSELoss(), input, target),
            partial(step, mee(), input, target),
            partial(step, mee(), input, target, weights),
            partial(
                step, partial(masked_afterwards, mee(reduction="none")), input, target, weights
            ),
            partial(step, torchitl.CorrentropyLoss(), input, target),
        ]
        mse, *others = time_side_by_side(
            dict(zip(["", *titles], steps, strict=True)), 0.3, 9
        ).values()
        ratios = (f"{seconds / mse:.1f}" for seconds in others)
        print_row([" x ".join(f"{size:,}" for size in shape), f"{1e3 * mse:.3g}", *ratios])


if __name__ == "__main__":
    main()
