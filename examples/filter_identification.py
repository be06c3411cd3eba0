"""Identify an unknown filter while impulses, as from a sparking motor, hit the measurements.

Each adaptive filter sees every block of the signal once. One impulse throws the least squares
filter off, while a kernel gives an error far from all others almost no pull.
"""

from pathlib import Path

import matplotlib.pyplot as plt
import torch
from torch import nn

import torchitl

TAPS, BLOCK, BLOCKS, STEP = 16, 64, 400, 0.03
LOSSES = {
    "MSE": nn.MSELoss(),
    "MEE": torchitl.MEELoss(),
    "MEE, no Huber term": torchitl.MEELoss(tail=0),  # a filter has no rare inputs to give up on
}

torch.manual_seed(0)
delays = torch.arange(TAPS)
unknown = torch.exp(-delays / 5) * torch.cos(0.9 * delays)
windows = torch.randn(BLOCK * BLOCKS + TAPS - 1).unfold(0, TAPS, 1).flip(1)
impulses = (torch.rand(len(windows)) < 0.05) * 20 * torch.randn(len(windows))
measured = windows @ unknown + 0.1 * torch.randn(len(windows)) + impulses

figure, (curves, taps) = plt.subplots(1, 2, figsize=(11, 4.2), layout="constrained")
taps.bar(delays, unknown, color="0.8", label="the unknown filter")
for name, loss in LOSSES.items():
    weights = torch.zeros(TAPS, requires_grad=True)
    optimizer, misalignment = torch.optim.SGD([weights], STEP), []
    for inputs, wanted in zip(windows.split(BLOCK), measured.split(BLOCK), strict=True):
        optimizer.zero_grad()
        loss(inputs @ weights, wanted).backward()
        optimizer.step()
        misalignment.append(20 * ((weights.detach() - unknown).norm() / unknown.norm()).log10())
    print(f"{name:>18}: {torch.stack(misalignment[-100:]).mean():6.1f} dB from the true taps")
    curves.plot(misalignment, label=name)
    taps.plot(weights.detach(), ".", label=name)

curves.set(title="Error of the taps", xlabel=f"blocks of {BLOCK} samples", ylabel="dB")
taps.set(title="Taps after the last block", xlabel="delay")
curves.legend()
taps.legend()
Path("outputs").mkdir(exist_ok=True)
figure.savefig("outputs/filter_identification.png", dpi=100)
