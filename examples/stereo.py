"""Learn a depth map from labels that are really noisy, and score it against a scan.

Block matching between two photographs gives each pixel a disparity, which is badly wrong at about
a third of them. A network learns those labels from a pixel's position and colour. No noise is
added. The pair and its scanned disparities are from the Middlebury 2014 set by D. Scharstein,
H. Hirschmüller, Y. Kitajima, G. Krathwohl, N. Nešić, X. Wang and P. Westling, and come with
scikit-image.
"""

import time
from pathlib import Path

import matplotlib.pyplot as plt
import torch
from skimage.data import stereo_motorcycle
from torch import Tensor, nn

import torchitl

SEED, STEPS, BATCH_SIZE, LEARNING_RATE = 0, 4000, 512, 6e-3
MAX_DISPARITY, BLOCK = 64, 5
LOSSES = {
    "MSE": nn.MSELoss(),
    "L1": nn.L1Loss(),
    "MEELoss()": torchitl.MEELoss(),
    # Wrong labels lie in patches and look like structure. A small tail says that they are not.
    "MEELoss(tail=0.1)": torchitl.MEELoss(tail=0.1),
}
PICTURE = Path("outputs/stereo.png")


def match_blocks(left: Tensor, right: Tensor) -> Tensor:
    """For each pixel of the left image, (H, W, 3), the shift at which its block fits best."""
    costs = [(left - right.roll(shift, 1)).abs().sum(-1) for shift in range(MAX_DISPARITY)]
    return nn.functional.avg_pool2d(torch.stack(costs), BLOCK, 1, BLOCK // 2).argmin(0).float()


def pixel_features(image: Tensor) -> Tensor:
    """Position, 24 Fourier features of it, and colour, as (H · W, 29)."""
    position = torch.cartesian_prod(*(torch.linspace(-1, 1, size) for size in image.shape[:2]))
    phases = position @ (4 * torch.randn(2, 12))
    return torch.cat([position, phases.sin(), phases.cos(), 4 * image.flatten(0, 1) - 2], 1)


def fit(loss: nn.Module, features: Tensor, labels: Tensor) -> Tensor:
    """The network's disparity for every pixel."""
    torch.manual_seed(SEED)  # every loss starts from the same weights and sees the same batches
    network = nn.Sequential(
        nn.Linear(features.shape[1], 96), nn.ReLU(), nn.Linear(96, 96), nn.ReLU(), nn.Linear(96, 1)
    )
    optimiser = torch.optim.Adam(network.parameters(), LEARNING_RATE, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, STEPS)
    targets = ((labels - labels.mean()) / labels.std()).reshape(-1, 1)
    for batch in torch.randint(len(targets), (STEPS, BATCH_SIZE)):
        optimiser.zero_grad()
        loss(network(features[batch]), targets[batch]).backward()
        optimiser.step()
        schedule.step()
    with torch.no_grad():
        return network(features).reshape(labels.shape) * labels.std() + labels.mean()


def main() -> None:
    torch.set_num_threads(1)  # the network is too small to gain from more
    torch.manual_seed(SEED)
    left, right, scan = map(torch.tensor, stereo_motorcycle())
    left, right, scanned = left / 255, right / 255, scan.isfinite()
    labels, features = match_blocks(left, right), pixel_features(left)
    wrong = ((labels - scan)[scanned].abs() > 2).float().mean()
    print(f"Middlebury motorcycle: block matching is over 2 pixels wrong at {wrong:.0%} of pixels.")
    print("No noise is added. MAE in pixels, against the scan:\n")

    def scored(name: str, disparity: Tensor, note: str = "") -> str:
        error = (disparity - scan)[scanned].abs().mean()
        print(f"{name:<20}{error:5.2f}{note}", flush=True)
        return f"{name}: MAE {error:.2f}"

    maps = {"the scan": scan, scored("the labels", labels): labels}
    for name, loss in LOSSES.items():
        start = time.perf_counter()
        disparity = fit(loss, features, labels)
        maps[scored(name, disparity, f"{time.perf_counter() - start:7.1f} s")] = disparity

    figure, axes = plt.subplots(2, 3, figsize=(15, 7), layout="constrained")
    for ax, (title, disparity) in zip(axes.flat, maps.items(), strict=True):
        shown = ax.imshow(disparity.numpy(), vmin=0, vmax=MAX_DISPARITY, cmap="turbo")
        ax.set_title(title)
        ax.set_axis_off()
    figure.colorbar(shown, ax=axes, label="disparity in pixels", shrink=0.8)
    PICTURE.parent.mkdir(exist_ok=True)
    figure.savefig(PICTURE, dpi=80)
    print(f"\nThe picture is in {PICTURE}\n")


if __name__ == "__main__":
    main()
