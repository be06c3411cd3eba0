"""Find the wrong labels in a regression set, from the potential field of the errors.

MEE fits the labels that agree with each other. Their errors then gather on a peak of the
potential, and a wrong label's error lies far below. No threshold in the target's units is needed.
"""

from pathlib import Path

import matplotlib.pyplot as plt
import torch

import torchitl
from torchitl import functional, plot
from torchitl.lightning.toy import MLP

torch.manual_seed(0)
x = 6 * torch.rand(600, 1) - 3
y = torch.sin(2 * x) + 0.5 * x + 0.05 * torch.randn_like(x)
wrong = torch.rand(len(x)) < 0.1
y[wrong] = y[wrong].roll(1)  # a tenth of the labels end up in another row

model, loss = MLP([1, 64, 64, 1]), torchitl.MEELoss()
optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 800)
for _ in range(800):
    optimizer.zero_grad()
    loss(model(x), y).backward()
    optimizer.step()
    schedule.step()

errors = (y - model(x)).detach().squeeze(1)
potential = functional.potential_field(errors, "silverman")
suspect = potential < 0.05 * potential.max()
print(f"{wrong.sum()} of {len(y)} labels are wrong, and {suspect.sum()} are suspected.")
print(f"{(suspect & wrong).sum()} of the suspects are wrong.")

figure, (data, field) = plt.subplots(1, 2, figsize=(11, 4.2), layout="constrained")
data.scatter(x[~wrong], y[~wrong], s=6, color="0.6", label="right label")
data.scatter(x[wrong], y[wrong], s=12, color="C3", label="wrong label")
data.scatter(x[suspect], y[suspect], s=70, facecolors="none", edgecolors="C0", label="suspected")
data.set(
    title="Labels whose errors have a low potential", xlabel="x", ylabel="label", ylim=(-1.7, 2)
)
data.legend(loc="upper center", ncols=3)
plot.potential_field(errors, "silverman", ax=field, max_arrows=80)
field.axhline(0.05 * potential.max(), color="C0", linestyle=":")
field.set(title="The errors' field, forces and the threshold", xlabel="error", xlim=(-0.8, 0.8))
Path("outputs").mkdir(exist_ok=True)
figure.savefig("outputs/wrong_labels.png", dpi=100)
