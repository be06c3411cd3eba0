"""Adapt to a new domain.

A new scanner gives digits of half the contrast, with a fixed pattern on top, and nobody has
labelled them. Adding the MMD between old and new features to the loss teaches a network to read
both.

The digits are by Alpaydin and Kaynak (UCI Machine Learning Repository), as scikit-learn ships them.
"""

from pathlib import Path

import matplotlib.pyplot as plt
import torch
from sklearn.datasets import load_digits
from torch import nn

import torchitl

torch.manual_seed(0)
images, labels = map(torch.as_tensor, load_digits(return_X_y=True))
first, second = torch.randperm(len(labels)).chunk(2)
old = images[first].float() / 16
new = 0.5 * images[second].float() / 16 + 0.8 * torch.rand(64)
discrepancy = torchitl.MMDLoss()

figure, axes = plt.subplot_mosaic(
    [["old", "new"], ["labels alone", "labels and MMD"]],
    figsize=(10, 5.8),
    height_ratios=[1, 6],
    layout="constrained",
)
for name, digits in {"old": old, "new": new}.items():
    axes[name].imshow(torch.cat(list(digits[:8].reshape(8, 8, 8)), 1), "gray_r", vmin=0, vmax=1.3)
    axes[name].set(title=f"{name} scanner", xticks=[], yticks=[])

for name, weight in {"labels alone": 0, "labels and MMD": 1}.items():
    net, head = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 32)), nn.Linear(32, 10)
    optimiser = torch.optim.Adam([*net.parameters(), *head.parameters()], 3e-3)
    for _ in range(500):
        rows = torch.randint(len(new), (128,))
        features = net(old[rows])
        loss = nn.functional.cross_entropy(head(features), labels[first[rows]])
        optimiser.zero_grad()
        (loss + weight * discrepancy(features, net(new[rows]))).backward()
        optimiser.step()

    with torch.no_grad():
        of_old, of_new = net(old), net(new)
        right = (head(of_new).argmax(1) == labels[second]).float().mean()
    title = f"{name}: {right:.0%} of new digits right"
    print(title)
    view = torch.pca_lowrank(torch.cat([of_old, of_new]))[2][:, :2]
    axes[name].scatter(*(of_old @ view).T, color="0.7", s=8, label="features of old digits")
    axes[name].scatter(*(of_new @ view).T, color="C3", s=8, label="features of new digits")
    axes[name].set(title=title, xticks=[], yticks=[])
axes["labels alone"].legend()
Path("outputs").mkdir(exist_ok=True)
figure.savefig("outputs/align_domains.png")
