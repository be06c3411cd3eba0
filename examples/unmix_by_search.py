"""Unmix two signals by a criterion that has no gradient.

After whitening, every rotation of two mixtures has the same joint entropy. The rotation with the
lowest sum of marginal entropies therefore has the least mutual information, and gives back the
sources. The spacing estimator sorts its samples, which makes the sum rough, and far from its
minimum the sum is flat. Differential evolution minds neither.
"""

from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
from scipy.optimize import differential_evolution
from scipy.signal import sawtooth

from torchitl.estimators import knn_mutual_information, spacing_entropy

random = np.random.default_rng(0)
time = np.linspace(0, 40, 2000)
sources = np.array([sawtooth(2.3 * time), np.sign(np.sin(1.3 * time))])
sources += 0.05 * random.normal(size=sources.shape)
mixtures = np.array([[1, 0.7], [-0.6, 1]]) @ sources
white = np.linalg.solve(np.linalg.cholesky(np.cov(mixtures)), mixtures)


def rotate(angle: float) -> np.ndarray:
    cos, sin = np.cos(angle), np.sin(angle)
    return np.array([[cos, -sin], [sin, cos]]) @ white


def marginal_entropies(angle: np.ndarray) -> float:
    return sum(map(spacing_entropy, rotate(angle[0])))


best = differential_evolution(marginal_entropies, [(0, np.pi / 2)], tol=1e-3, polish=False, rng=0)
outputs = rotate(best.x[0])

before, after = knn_mutual_information(*mixtures), knn_mutual_information(*outputs)
matches = np.abs(np.corrcoef(sources, outputs)[:2, 2:]).max(axis=1)
print(f"{best.nfev} evaluations took the mutual information from {before:.2f} to {after:.2f} nats")
print(f"each source's correlation with its output: {matches.round(4)}")

figure, axes = plt.subplot_mosaic("AC;BC", figsize=(11, 4.5), layout="constrained")
for key, title, signals in (("A", "Mixtures", mixtures), ("B", "Unmixed", outputs)):
    axes[key].plot(time[:1000], signals.T[:1000] + np.array([0, 4]), linewidth=1)
    axes[key].set(title=title, yticks=[])
angles = np.linspace(0, np.pi / 2, 300)
axes["C"].plot(np.degrees(angles), [marginal_entropies(each) for each in angles[:, None]], "gray")
axes["C"].plot(np.degrees(best.x), best.fun, "o", color="C3", label="found by the search")
axes["C"].set(title="The criterion", xlabel="rotation, degrees", ylabel="sum of entropies, nats")
axes["C"].legend()
Path("outputs").mkdir(exist_ok=True)
figure.savefig("outputs/unmix_by_search.png", dpi=100)
