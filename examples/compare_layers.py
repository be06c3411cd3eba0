"""Compare the layers of two networks.

Two networks learn the digits from different starts. CKA shows which of their layers hold the same
representation, and the effective rank how many directions each layer uses.

The digits are by Alpaydin and Kaynak (UCI Machine Learning Repository), as scikit-learn ships them.
"""

from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import torch
from sklearn.datasets import load_digits
from torch import nn

from torchitl.functional import cka, effective_rank

DEPTH = 6
images, labels = map(torch.tensor, load_digits(return_X_y=True))
images = (images / 16).float()
train, test = slice(1200), slice(1200, None)


def features_of_each_layer(seed: int, steps: int) -> torch.Tensor:
    torch.manual_seed(seed)
    layers = [nn.Sequential(nn.Linear(64, 64), nn.LayerNorm(64), nn.ReLU()) for _ in range(DEPTH)]
    network = nn.Sequential(*layers, nn.Linear(64, 10))
    optimiser = torch.optim.Adam(network.parameters(), lr=0.003)
    for batch in torch.randint(train.stop, (steps, 64)):
        optimiser.zero_grad()
        nn.functional.cross_entropy(network(images[batch]), labels[batch]).backward()
        optimiser.step()
    with torch.no_grad():
        return torch.stack([network[: depth + 1](images[test]) for depth in range(DEPTH)])


first, second = features_of_each_layer(0, steps=300), features_of_each_layer(1, steps=300)
untrained = features_of_each_layer(0, steps=0)

figure, axes = plt.subplots(1, 3, figsize=(11, 3.4), layout="constrained")
for ax, name, other in zip(axes, ["second", "untrained"], [second, untrained], strict=False):
    similarity = cka(first[:, None], other, unbiased=True)  # every pair of layers, by broadcasting
    print(f"CKA with the {name} network's layer of equal depth:", similarity.diagonal())
    extent = (0.5, DEPTH + 0.5) * 2
    image = ax.imshow(similarity.numpy(), vmin=0.3, vmax=1, origin="lower", extent=extent)
    for (row, column), value in np.ndenumerate(similarity.numpy()):
        color = "black" if value > 0.7 else "white"
        ax.text(column + 1, row + 1, f"{value:.2f}", ha="center", va="center", color=color)
    ax.set(xlabel=f"layer of the {name} network", ylabel="layer of the first network")
figure.colorbar(image, label="CKA")
for name, features in {"first": first, "second": second, "untrained": untrained}.items():
    axes[2].plot(range(1, DEPTH + 1), effective_rank(features).numpy(), "o-", label=name)
axes[2].set(xlabel="layer", ylabel="effective rank", ylim=(0, 10))
axes[2].legend()
Path("outputs").mkdir(exist_ok=True)
figure.savefig("outputs/compare_layers.png")
