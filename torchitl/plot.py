"""Pictures of errors, potentials and layers. Each function takes and returns a matplotlib `Axes`.

Without `ax`, a function draws on a new pyplot figure.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchitl import functional
from torchitl.functional._sigma import Sigma, resolve_sigma

try:
    from matplotlib.axes import Axes
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "torchitl.plot needs matplotlib: pip install 'torchitl[plot]'", name="matplotlib"
    ) from error

__all__ = ["error_density", "information_plane", "potential_field"]

_CURVE_POINTS = 512
_GRID_POINTS = 80


def error_density(
    errors: Tensor,
    sigma: Sigma = "silverman",
    *,
    ax: Axes | None = None,
    label: str | None = None,
    color: Any = None,
    limits: tuple[float, float] | None = None,
) -> Axes:
    """Draw the Parzen density of the errors. Call it again with the same `ax` to compare.

        p(e) = mean_j G(e - e_j; σ²)

    Args:
        errors: A tensor or array of any shape. Values that are not finite are left out.
        sigma: The window's standard deviation.
        ax: Where to draw.
        label: The curve's entry in the legend.
        color: The curve's colour.
        limits: The range of errors to draw. By default, all but the far tails.

    Example:
        >>> error_density(torch.randn(500), label="normal").get_xlabel()
        'error'
    """
    points = _finite_points("errors", _as_tensor(errors).reshape(-1, 1))
    width = _width(points, sigma)
    low, high = limits or _view(points, width)[0]
    grid = _curve_grid(points, low, high)
    density = functional.parzen_log_density(points, width, at=grid).exp()
    ax = _axes(ax)
    ax.plot(grid, density, label=None if label is None else _as_text(label), color=color)
    ax.set(xlabel="error", ylabel="density")
    if label is not None:
        ax.legend()
    return ax


def potential_field(
    x: Tensor, sigma: Sigma, *, ax: Axes | None = None, max_arrows: int = 60
) -> Axes:
    """Draw the potential that the samples create, and the information force on them as arrows.

        f(a) = mean_j G(a - x_j; 2σ²),   F_i = f'(x_i)

    Args:
        x: Samples, (N,), (N, 1) or (N, 2). Those that are not finite are left out.
        sigma: The window's standard deviation.
        ax: Where to draw.
        max_arrows: The most samples to draw. The field is always that of all.

    Example:
        >>> potential_field(torch.randn(200), 0.3).get_ylabel()
        'potential'
    """
    samples = _as_tensor(x)
    if samples.ndim not in (1, 2) or samples.shape[1:] not in ((), (1,), (2,)):
        raise ValueError(f"x must be shaped (N,), (N, 1) or (N, 2), got {tuple(samples.shape)}")
    points = _finite_points("x", samples if samples.ndim == 2 else samples[:, None])
    width = _width(points, sigma)
    view = _view(points, width)
    low, high = torch.tensor(view, dtype=points.dtype).T
    shown = points[((points >= low) & (points <= high)).all(1)]
    shown = shown[torch.linspace(0, len(shown) - 1, min(max_arrows, len(shown))).round().long()]
    forces = functional.information_forces(points, width, at=shown)

    ax = _axes(ax)
    if points.shape[1] == 1:
        grid = _curve_grid(points, *view[0])
        ax.plot(grid, functional.potential_field(points, width, at=grid))
        ax.set(xlabel="sample", ylabel="potential")
        heights = functional.potential_field(points, width, at=shown)[:, None]
        shown, forces = torch.cat([shown, heights], 1), torch.cat([forces, 0 * forces], 1)
    else:
        across, up = (torch.linspace(*ends, _GRID_POINTS, dtype=points.dtype) for ends in view)
        field = functional.potential_field(points, width, at=torch.cartesian_prod(across, up))
        ax.contourf(across, up, field.view(_GRID_POINTS, -1).T, levels=12, cmap="Blues")
    ax.scatter(shown[:, 0], shown[:, 1], s=8, color="black", zorder=3)
    strongest = forces.norm(dim=1).max() if len(forces) else 0
    if strongest > 0:
        arrows = (forces / strongest).T
        ax.quiver(*shown.T, *arrows, color="C3", angles="xy", scale=14, width=0.003, zorder=2)
    return ax


def information_plane(
    history: Mapping[str, Mapping[str, Sequence[float]]], *, ax: Axes | None = None
) -> Axes:
    """Draw each layer's path through the information plane, from a ring to a full dot.

    Args:
        history: For each layer's name, the lists "input_information" and "target_information",
            as in `InformationPlane.history`.
        ax: Where to draw.

    Example:
        >>> path = {"input_information": [2.0, 1.8], "target_information": [0.5, 1.2]}
        >>> len(information_plane({"hidden": path}).get_legend().get_texts())
        1
    """
    if not any(len(values["input_information"]) for values in history.values()):
        raise ValueError("history holds no values; train for an epoch first")
    ax = _axes(ax)
    for name, values in history.items():
        across, up = values["input_information"], values["target_information"]
        (path,) = ax.plot(across, up, ".-", linewidth=1, markersize=4, label=_as_text(name))
        ends: dict[str, Any] = {"s": 60, "edgecolors": path.get_color(), "zorder": 3}
        ax.scatter(across[:1], up[:1], facecolors="white", **ends)
        ax.scatter(across[-1:], up[-1:], facecolors=path.get_color(), **ends)
    ax.set(xlabel="I(input; layer) in nats", ylabel="I(layer; target) in nats")
    ax.legend(title="layer (○ first epoch, ● last)")
    return ax


def _axes(ax: Axes | None) -> Axes:
    if ax is not None:
        return ax
    from matplotlib import pyplot  # chooses a GUI back end, which a caller with an `ax` is spared

    return pyplot.subplots()[1]


def _as_text(label: str) -> str:
    """matplotlib reads $ as mathematics, and hides a label that starts with an underscore."""
    text = str(label).replace("$", r"\$")
    return "\N{ZERO WIDTH SPACE}" + text if text.startswith("_") else text


def _as_tensor(values: Any) -> Tensor:
    if isinstance(values, Tensor):
        return values.detach().cpu().double()
    return torch.from_numpy(np.array(values, dtype=float))


def _finite_points(name: str, points: Tensor) -> Tensor:
    finite = points[points.isfinite().all(1)]
    if not len(finite):
        raise ValueError(f"{name} must hold finite samples, but none of its {len(points)} is")
    return finite


def _width(points: Tensor, sigma: Sigma) -> Tensor:
    """(1, d)."""
    width = resolve_sigma("sigma", sigma, [points], [None])
    return torch.as_tensor(width, dtype=points.dtype).detach().expand(1, points.shape[1])


def _view(points: Tensor, width: Tensor) -> list[tuple[float, float]]:
    """Each coordinate's range, without the few far samples that would flatten the picture."""
    ordered, tail = points.sort(0).values, math.floor(0.02 * len(points))
    low, high = ordered[tail], ordered[-1 - tail]
    margin = (high - low) / 2
    low, high = ordered[0].maximum(low - margin), ordered[-1].minimum(high + margin)
    return list(zip((low - 3 * width[0]).tolist(), (high + 3 * width[0]).tolist(), strict=True))


def _curve_grid(points: Tensor, low: float, high: float) -> Tensor:
    """Even steps, and some of the samples, so that no narrow peak falls between two steps."""
    some = points[:: math.ceil(len(points) / _CURVE_POINTS), 0]
    even = torch.linspace(low, high, _CURVE_POINTS, dtype=points.dtype)
    return torch.cat([even, some[(some > low) & (some < high)]]).sort().values
