"""Image information, value and gradient, beside MONAI (`pip install monai`) on one thread."""

from collections.abc import Callable

import torch
from monai.losses import GlobalMutualInformationLoss
from sklearn.datasets import load_sample_image
from timing import machine, print_header, print_row, time_side_by_side

from torchitl import ImageMutualInformationLoss

TARGET = 2  # times MONAI's speed
SHAPES = [(1, 1, 32, 32), (16, 1, 64, 64), (1, 1, 256, 256), (1, 1, 64, 64, 64)]


def step(loss: torch.nn.Module, x: torch.Tensor, y: torch.Tensor) -> Callable[[], object]:
    return lambda: torch.autograd.grad(loss(x, y), x)


class BothSplines(GlobalMutualInformationLoss):
    """MONAI's cubic window on both images. Its own B-spline form has a box on the target."""

    def parzen_windowing(self, x: torch.Tensor, y: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return *self.parzen_windowing_b_spline(x, 3), *self.parzen_windowing_b_spline(y, 3)


def compare_values() -> None:
    photo = torch.tensor(load_sample_image("china.jpg")).permute(2, 0, 1)[None] / 255
    x, y = photo[:, :1], photo[:, 2:]  # both span 0 to 1
    same = BothSplines("b-spline", 32 + 4, smooth_nr=1e-20, smooth_dr=1e-20)  # 4 bins are padding
    top = 31 / 32  # MONAI moves the values of its last bin to that bin's lower edge
    ours = ImageMutualInformationLoss(intensity_range=(0, 1))(x.clamp(max=top), y.clamp(max=top))
    print_header("settings", "torchitl, nats", "MONAI, nats")
    print_row(["the same window and bins", f"{ours:.6f}", f"{-same(x, y):.6f}"])
    ours, theirs = ImageMutualInformationLoss()(x, y), -GlobalMutualInformationLoss()(x, y)
    print_row(["each at its defaults", f"{ours:.6f}", f"{theirs:.6f}"])


def main() -> None:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    print(machine())
    compare_values()
    losses = {
        "torchitl": ImageMutualInformationLoss(),
        "MONAI": GlobalMutualInformationLoss(),
        "MONAI, B-spline": GlobalMutualInformationLoss("b-spline"),
    }
    print_header("shape", *(f"{name}, ms" for name in losses), "speed-up", f"{TARGET}x met")
    for shape in SHAPES:
        x = torch.rand(shape, requires_grad=True)
        y = (x.detach() ** 2 + torch.rand(shape) / 4) / 1.25
        ours, *theirs = time_side_by_side(
            {name: step(loss, x, y) for name, loss in losses.items()}, seconds=0.5
        ).values()
        ratio = min(theirs) / ours
        times = (f"{seconds * 1e3:.3g}" for seconds in (ours, *theirs))
        print_row([shape, *times, f"{ratio:.1f}x", ratio >= TARGET])


if __name__ == "__main__":
    main()
