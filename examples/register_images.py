"""Register two images of different contrast.

The red channel of a photograph and the negative of its blue one show a scene in different contrast,
as two medical scanners do. One is turned, enlarged and shifted. Maximising the mutual information
of the intensities aligns them again, and minimising their squared error does not.

The photograph comes with scikit-learn: by danielbuechele on Flickr, CC BY 2.0.
"""

from pathlib import Path

import matplotlib.pyplot as plt
import torch
from sklearn.datasets import load_sample_image
from torch.nn import functional as F

import torchitl

photo = torch.tensor(load_sample_image("china.jpg")).permute(2, 0, 1)[None, :, :, :427]
red, _, blue = F.avg_pool2d(photo.float(), 3).split(1, dim=1)
identity = torch.eye(2, 3)


def positions(affine: torch.Tensor) -> torch.Tensor:
    return F.affine_grid(affine[None], list(red.shape), align_corners=False)


def warp(image: torch.Tensor, affine: torch.Tensor) -> torch.Tensor:
    return F.grid_sample(image, positions(affine), padding_mode="border", align_corners=False)


truth = torch.tensor([[0.82, 0.14, 0.1], [-0.14, 0.82, -0.08]])
fixed, moving = warp(red, truth), 255 - blue
information = torchitl.ImageMutualInformationLoss()
losses = {"squared error": F.mse_loss, "mutual information": lambda x, y: -information(x, y)}

found = {"start": identity}
for name, loss in losses.items():
    affine = identity.clone().requires_grad_()
    for block, rate in [(6, 0.02), (2, 0.005), (1, 0.001)]:  # coarse to fine, past local optima
        optimiser = torch.optim.Adam([affine], lr=rate)
        for _ in range(50):
            optimiser.zero_grad()
            loss(F.avg_pool2d(warp(moving, affine), block), F.avg_pool2d(fixed, block)).backward()
            optimiser.step()
    found[name] = affine.detach()

stripes = torch.arange(red.shape[-1]) // 24 % 2
squares = stripes[:, None] == stripes
figure, axes = plt.subplots(1, 3, figsize=(10, 3.9), layout="constrained")
for ax, (name, affine) in zip(axes, found.items(), strict=True):
    error = (positions(affine) - positions(truth)).norm(dim=-1).mean() * red.shape[-1] / 2
    title = f"{name}: {error:.1f} pixels off"
    print(title)
    ax.imshow(torch.where(squares, fixed, warp(moving, affine))[0, 0].numpy(), cmap="gray")
    ax.set(title=title, xticks=[], yticks=[])
figure.supxlabel("the two images in alternate squares")
Path("outputs").mkdir(exist_ok=True)
figure.savefig("outputs/register_images.png")
