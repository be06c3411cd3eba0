"""Separate two mixed signals.

Two microphones each hear a mixture of two signals. Rotating the whitened recordings until they
share no information separates the signals again.
"""

from pathlib import Path

import matplotlib.pyplot as plt
import torch

import torchitl

torch.manual_seed(0)
time = torch.linspace(0, 60, 20_000)
sources = torch.stack([(3.1 * time).sin(), 2 * (1.3 * time % 1) - 1], -1)
sources += 0.03 * torch.randn_like(sources)
recordings = sources @ torch.tensor([[1.0, 0.6], [0.7, 1.0]])

variances, axes = torch.linalg.eigh(recordings.T.cov())
whitened = (recordings - recordings.mean(0)) @ axes / variances.sqrt()

rotation = torch.nn.utils.parametrizations.orthogonal(torch.nn.Linear(2, 2, bias=False))
information = torchitl.MutualInformationLoss()
optimiser = torch.optim.Adam(rotation.parameters(), lr=0.03)
for step in range(151):
    optimiser.zero_grad()
    loss = information(*rotation(whitened).T)
    loss.backward()
    optimiser.step()
    if step % 50 == 0:
        print(f"step {step:3}: mutual information {loss.item():.4f}")

found = rotation(whitened).detach()
matches = torch.cat([sources, found], 1).T.corrcoef()[:2, 2:].abs().amax(1)
print(f"correlation with the sources: {matches[0]:.4f} and {matches[1]:.4f}")

figure, rows = plt.subplots(3, figsize=(8, 5.5), sharex=True, layout="constrained")
for ax, title, signals in zip(
    rows, ["sources", "recordings", "separated"], [sources, recordings, found], strict=True
):
    ax.plot(time[:2500], signals[:2500], linewidth=1)
    ax.set_title(title)
rows[-1].set_xlabel("time")
Path("outputs").mkdir(exist_ok=True)
figure.savefig("outputs/unmix_signals.png")
