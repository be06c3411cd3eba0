import io

import numpy as np
import pytest
import torch
from matplotlib.figure import Figure
from scipy.stats import norm

from tests import dense
from torchitl import plot
from torchitl.lightning import InformationPlane


@pytest.fixture
def ax():
    return Figure().subplots()


@pytest.mark.parametrize(
    "form", [np.array, list, lambda e: torch.tensor(e).half().requires_grad_()]
)
def test_the_curve_is_the_parzen_density(ax, form):
    errors = [0.0, 0.5, 3.0]
    assert plot.error_density(form([*errors, np.nan]), 0.4, ax=ax) is ax
    grid, density = ax.lines[0].get_data()
    assert density == pytest.approx(norm.pdf(grid[:, None], errors, 0.4).mean(1))


def test_a_far_outlier_does_not_flatten_the_picture(ax):
    plot.error_density(torch.cat([torch.randn(200), torch.tensor([1e9])]), ax=ax)
    assert max(map(abs, ax.get_xlim())) < 10


@pytest.mark.parametrize("dimensions", [1, 2])
def test_the_arrows_are_the_forces(ax, dimensions):
    x = torch.randn(20, dimensions, dtype=torch.float64)
    assert plot.potential_field(x, 0.5, ax=ax) is ax
    arrows, forces = ax.collections[-1], dense.information_forces(x, 0.5)
    drawn = np.stack([arrows.U, arrows.V], 1)[:, :dimensions]
    assert drawn == pytest.approx((forces / forces.norm(dim=1).max()).numpy())
    assert arrows.get_offsets()[:, :dimensions] == pytest.approx(x.numpy())


def test_equal_samples_can_be_drawn(ax):
    plot.potential_field(torch.ones(5), 1.0, ax=ax).figure.savefig(io.BytesIO())
    assert ax.lines[0].get_ydata().max() == pytest.approx(norm.pdf(0, 0, 2**0.5))


def test_layer_names_stay_text(ax):
    path = {"input_information": [2.0, 1.5], "target_information": [0.1, 0.9]}
    assert plot.information_plane({"_hidden": path, r"$\nonsense$": path}, ax=ax) is ax
    ax.figure.savefig(io.BytesIO())  # mathematics that cannot be parsed would raise here
    assert len(ax.get_legend().get_texts()) == 2
    assert ax.lines[0].get_xydata().tolist() == [[2.0, 0.1], [1.5, 0.9]]


def test_bad_input_is_named(ax):
    with pytest.raises(ValueError, match=r"x must be shaped.*\(5, 3\)"):
        plot.potential_field(torch.zeros(5, 3), 1.0, ax=ax)
    with pytest.raises(ValueError, match="errors must hold finite samples"):
        plot.error_density([np.nan], ax=ax)
    with pytest.raises(ValueError, match="history holds no values"):
        plot.information_plane(InformationPlane("hidden").history, ax=ax)
