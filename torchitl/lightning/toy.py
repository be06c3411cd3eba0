"""A small network and a small data set, for the example configs and for trying things out."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Literal

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from torchitl.lightning._packages import LightningDataModule


class MLP(nn.Sequential):
    """Linear layers with ReLUs between them.

    Args:
        sizes: The number of inputs, of units in each hidden layer, and of outputs.

    Shape:
        (..., sizes[0]) to (..., sizes[-1]).

    Example:
        >>> MLP([4, 64, 64, 1])(torch.zeros(5, 4)).shape
        torch.Size([5, 1])
    """

    def __init__(self, sizes: Sequence[int] = (4, 64, 64, 1)) -> None:
        if len(sizes) < 2 or min(sizes) < 1:
            raise ValueError(f"sizes must be two or more positive numbers, got {sizes}")
        layers = [layer for pair in pairwise(sizes) for layer in (nn.Linear(*pair), nn.ReLU())]
        super().__init__(*layers[:-1])

    def __getitem__(self, index: int | slice) -> nn.Module:
        # `nn.Sequential` would pass a slice's layers to this class as its sizes.
        return nn.Sequential(*self)[index]


class NoisyRegression(LightningDataModule):
    """Points (a, b, c, d) in [-1, 1]⁴, with noise on the training labels only.

        y = sin πa + 1.5 bc + 1.5 d²

    Args:
        noise: "gaussian" has a standard deviation of 0.5; "two_peaks" lies near -1 and 1;
            "outliers" moves 15% of the labels up by 5.
        samples: The size of the training set. A quarter as many validate, and as many test.
        batch_size: Per process.
        seed: Of the data. No global random number is drawn for it.

    Example:
        >>> x, y = next(iter(NoisyRegression().train_dataloader()))
        >>> x.shape, y.shape
        (torch.Size([128, 4]), torch.Size([128, 1]))
    """

    def __init__(
        self,
        noise: Literal["gaussian", "two_peaks", "outliers"] = "two_peaks",
        samples: int = 2048,
        batch_size: int = 128,
        seed: int = 0,
    ) -> None:
        super().__init__()
        if samples < 4:
            raise ValueError(f"samples must be at least 4, got {samples}")
        generator = torch.Generator().manual_seed(seed)
        x, y = _clean(samples, generator)
        normal = torch.randn(y.shape, generator=generator)
        chance = torch.rand(y.shape, generator=generator)
        noises = {
            "gaussian": 0.5 * normal,
            "two_peaks": 0.1 * normal + (chance - 0.5).sign(),
            "outliers": 0.1 * normal + 5 * (chance < 0.15),
        }
        if noise not in noises:
            raise ValueError(f"noise must be one of {list(noises)}, got {noise!r}")
        self.train_set = TensorDataset(x, y + noises[noise])
        self.val_set = TensorDataset(*_clean(samples // 4, generator))
        self.test_set = TensorDataset(*_clean(samples // 4, generator))
        self.batch_size = batch_size

    def train_dataloader(self) -> DataLoader:
        return DataLoader(self.train_set, batch_size=self.batch_size, shuffle=True)

    def val_dataloader(self) -> DataLoader:
        return DataLoader(self.val_set, batch_size=self.batch_size)

    def test_dataloader(self) -> DataLoader:
        return DataLoader(self.test_set, batch_size=self.batch_size)

    def predict_dataloader(self) -> DataLoader:
        return self.test_dataloader()


def _clean(count: int, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    x = 2 * torch.rand(count, 4, generator=generator) - 1
    a, b, c, d = x.split(1, dim=1)
    return x, torch.sin(torch.pi * a) + 1.5 * b * c + 1.5 * d**2
