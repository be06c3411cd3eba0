"""Estimate the entropy of measurements that an instrument has rounded.

Rounding ties values, so the distance to a neighbour is 0 and its logarithm -inf. The usual
remedy, a jitter of 1e-10, only measures the jitter. The estimators here spread ties over the data's
own resolution, and stay near the entropy of what was measured.
"""

from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
from scipy import stats

from torchitl.estimators import knn_entropy, spacing_entropy

random = np.random.default_rng(0)
law = stats.gamma(4, scale=0.5)
exact = law.rvs(5000, random_state=random)
steps = np.geomspace(1e-4, 0.5, 24)


def jittered(x: np.ndarray) -> np.ndarray:
    return x + 1e-10 * random.normal(size=len(x))


estimators = {
    "spacing_entropy": spacing_entropy,
    "knn_entropy": knn_entropy,
    "SciPy's spacings, after a jitter": lambda x: stats.differential_entropy(jittered(x)),
}

figure, (wide, close) = plt.subplots(1, 2, figsize=(11, 4), layout="constrained")
print(f"true entropy {law.entropy():.2f}; after rounding to {steps[-1]}:")
for name, estimator in estimators.items():
    estimates = [estimator(np.round(exact / step) * step) for step in steps]
    print(f"{estimates[-1]:7.2f}  {name}")
    for axes in (wide, close):
        axes.semilogx(steps, estimates, ".-", label=name)
for axes in (wide, close):
    axes.axhline(law.entropy(), color="black", linestyle="--", linewidth=1, label="true entropy")
    axes.set(xlabel="rounding step, in standard deviations", ylabel="nats")
wide.set(title="5000 rounded samples of a gamma distribution")
wide.legend()
close.set(title="Close up", ylim=law.entropy() + np.array([-0.15, 0.15]))
Path("outputs").mkdir(exist_ok=True)
figure.savefig("outputs/rounded_data.png", dpi=100)
