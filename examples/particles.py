"""Let samples follow their information forces.

Samples are particles that attract each other. Following their information forces, they climb the
potential field and gather in clusters, and the entropy falls.
"""

from pathlib import Path

import matplotlib.pyplot as plt
import torch

from torchitl import functional, plot

SIGMA = 0.35

torch.manual_seed(0)
centres = torch.tensor([[-1.6, -1.0], [1.6, -0.8], [0.0, 1.7]])
particles = centres.repeat(60, 1) + 0.65 * torch.randn(180, 2)

figure, axes = plt.subplots(1, 3, figsize=(12, 4.2), sharex=True, sharey=True, layout="constrained")
panels = dict(zip([0, 5, 15], axes, strict=True))
for step in range(max(panels) + 1):
    if step in panels:
        title = f"step {step}: entropy {functional.quadratic_entropy(particles, SIGMA):.2f}"
        print(title)
        plot.potential_field(particles, SIGMA, ax=panels[step]).set_title(title)
    # Dividing by the field lets a lone particle move as fast as one in a crowd.
    field = functional.potential_field(particles, SIGMA)
    particles = particles + 0.08 * functional.information_forces(particles, SIGMA) / field[:, None]

axes[0].set(xlim=(-3.5, 3.5), ylim=(-3, 3.5))
Path("outputs").mkdir(exist_ok=True)
figure.savefig("outputs/particles.png")
