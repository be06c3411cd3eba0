"""Find the most informative view of the digits.

Which flat view of 8 x 8 digits says most about their labels? Maximising mutual information finds
one that parts the classes better than the direction of most variance does.

The digits are by Alpaydin and Kaynak (UCI Machine Learning Repository), as scikit-learn ships them.
"""

from pathlib import Path

import matplotlib.pyplot as plt
import torch
from sklearn.datasets import load_digits
from sklearn.neighbors import KNeighborsClassifier

from torchitl.functional import renyi_mutual_information

torch.manual_seed(0)
images, labels = map(torch.as_tensor, load_digits(return_X_y=True))
train, test = torch.randperm(len(labels)).split([1300, len(labels) - 1300])
images = (images - images[train].mean(0)).float() / 16

principal = torch.linalg.svd(images[train], full_matrices=False).Vh[:2].T
projection = principal.clone().requires_grad_()
optimiser = torch.optim.Adam([projection], lr=0.02)
for _ in range(300):
    optimiser.zero_grad()
    view = images[train] @ projection
    view = view / view.std(0)  # or merely stretching the view would raise the estimate
    (-renyi_mutual_information(view, labels[train], 0.15, alpha=1, discrete_y=True)).backward()
    optimiser.step()

figure, axes = plt.subplots(1, 2, figsize=(10, 4.6), layout="constrained")
for ax, name, matrix in zip(
    axes,
    ["principal components", "most information"],
    [principal, projection.detach()],
    strict=True,
):
    view = images @ matrix
    neighbours = KNeighborsClassifier(15).fit(view[train], labels[train])
    title = f"{name}: {neighbours.score(view[test], labels[test]):.0%} of held-out digits right"
    print(title)
    dots = ax.scatter(*view[test].T, c=labels[test], cmap="tab10", vmin=-0.5, vmax=9.5, s=12)
    ax.set(title=title, xticks=[], yticks=[])
figure.colorbar(dots, ticks=range(10))
Path("outputs").mkdir(exist_ok=True)
figure.savefig("outputs/project_digits.png")
