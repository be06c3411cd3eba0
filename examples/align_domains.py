"""A new sensor sees the same world turned, stretched and shifted, and its data has no labels.
Minimising the Cauchy-Schwarz divergence maps it back, so the old classifier works again."""

from pathlib import Path

import matplotlib.pyplot as plt
import torch
from sklearn.datasets import make_moons
from sklearn.neighbors import KNeighborsClassifier

import torchitl

old, old_labels = make_moons(800, noise=0.08, random_state=0)
new, new_labels = make_moons(600, noise=0.08, random_state=1)
old = torch.tensor(old).float()
new = torch.tensor(new).float() @ torch.tensor([[1.1, 0.7], [-0.5, 0.9]]) + torch.tensor([4.0, 2.5])

matrix, offset = torch.eye(2, requires_grad=True), torch.zeros(2, requires_grad=True)
optimiser = torch.optim.Adam([matrix, offset], lr=0.02)
centre = new.mean(0)
# The sets start without overlap. A wide kernel draws them together, and a narrow one fits detail.
for sigma in (1.0, 0.4, 0.15):
    divergence = torchitl.CSDivergenceLoss(sigma)
    for _ in range(400):
        optimiser.zero_grad()
        mapped = (new - centre) @ matrix + centre + offset
        divergence(mapped, old).backward()
        optimiser.step()

classifier = KNeighborsClassifier().fit(old, old_labels)
figure, axes = plt.subplots(1, 2, figsize=(10, 4), layout="constrained")
for ax, name, points in zip(axes, ["before", "after"], [new, mapped.detach()], strict=True):
    title = f"{name}: {classifier.score(points, new_labels):.0%} of new points right"
    print(title)
    ax.scatter(*old.T, color="0.75", s=8, label="old sensor")
    ax.scatter(*points.T, c=new_labels, cmap="coolwarm", s=8, label="new sensor")
    ax.set(title=title, aspect="equal")
axes[0].legend()
Path("outputs").mkdir(exist_ok=True)
figure.savefig("outputs/align_domains.png")
