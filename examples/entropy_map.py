"""Find a shape that is hidden in noise, with one entropy per pixel from one batched call.

Inside the ring a pixel is dark or light; outside it is normal. Both have mean 0 and variance 1,
so the local mean and spread hardly tell them apart. The entropy of each neighbourhood does.
"""

import time
from pathlib import Path

import matplotlib.pyplot as plt
import torch
from torch import Tensor

from torchitl.functional import quadratic_entropy

SIZE, WINDOW, SIGMA, BLUR = 192, 11, 0.15, 0.25
PICTURE = Path("outputs/entropy_map.png")


def hidden_ring() -> tuple[Tensor, Tensor]:
    """The image, and the pixels that belong to the ring."""
    axis = torch.linspace(-1, 1, SIZE)
    ring = (torch.hypot(axis[:, None], axis) - 0.55).abs() < 0.18
    two_tones = torch.randn(SIZE, SIZE).sign() * (1 - BLUR**2) ** 0.5
    return torch.where(
        ring, two_tones + BLUR * torch.randn(SIZE, SIZE), torch.randn(SIZE, SIZE)
    ), ring


def neighbourhoods(image: Tensor) -> Tensor:
    """One set of scalars per pixel, (height, width, WINDOW², 1)."""
    padded = torch.nn.functional.pad(image[None], [WINDOW // 2] * 4, "reflect")[0]
    return padded.unfold(0, WINDOW, 1).unfold(1, WINDOW, 1).reshape(*image.shape, -1, 1)


def best_agreement(scores: Tensor, ring: Tensor) -> float:
    """The mean of the shares of ring and background pixels that the best threshold gets right."""
    inside = ring.flatten()[scores.flatten().argsort()]
    gap = inside.cumsum(0) / inside.sum() - (~inside).cumsum(0) / (~inside).sum()
    return (1 + gap.abs().max().item()) / 2


def main() -> None:
    torch.manual_seed(0)
    device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    image, ring = hidden_ring()
    sets = neighbourhoods(image.to(device))

    quadratic_entropy(sets, SIGMA).cpu()  # the first call may compile
    start = time.perf_counter()
    entropy = quadratic_entropy(sets, SIGMA).cpu()
    seconds = time.perf_counter() - start
    print(f"{entropy.numel():,} entropies of {WINDOW**2} pixels on {device}: {seconds:.2f} s")

    maps = {
        "local mean": sets.mean((-2, -1)).cpu(),
        "local standard deviation": sets.std((-2, -1)).cpu(),
        "local entropy, nats": entropy,
    }
    figure, axes = plt.subplots(1, 4, figsize=(14, 3.4), layout="constrained")
    for axis, (title, values) in zip(axes, ({"image": image} | maps).items(), strict=True):
        figure.colorbar(axis.imshow(values, cmap="gray" if values is image else "viridis"))
        axis.set(title=title, xticks=[], yticks=[])
    for title, values in maps.items():
        print(f"{title:>25}: balanced accuracy {best_agreement(values, ring):.0%} at best")
    PICTURE.parent.mkdir(exist_ok=True)
    figure.savefig(PICTURE, dpi=110)
    print(f"Saved {PICTURE}")


if __name__ == "__main__":
    main()
