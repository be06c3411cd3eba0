"""Fit the Mauna Loa CO2 record with four losses, under three kinds of label noise.

The weekly record is by C. D. Keeling and T. P. Whorf of the Scripps Institution of Oceanography.
It is in the public domain, and comes with statsmodels. The noise on the training labels is added
here; the test labels are always as recorded.
"""

import logging
import time
import warnings
from pathlib import Path

import matplotlib.pyplot as plt
import pytorch_lightning as pl
import torch
from statsmodels.datasets import co2
from torch import Tensor, nn
from torch.utils.data import BatchSampler, DataLoader, RandomSampler, TensorDataset

import torchitl
from torchitl import plot
from torchitl.lightning import MEERegressor
from torchitl.lightning.toy import MLP

SEED, EPOCHS, BATCH_SIZE, LEARNING_RATE = 0, 120, 128, 1e-2
LOSSES = {"MSE": nn.MSELoss, "Huber": nn.HuberLoss, "L1": nn.L1Loss, "MEE": torchitl.MEELoss}
COLOURS = {"MSE": "C0", "Huber": "C1", "L1": "C2", "MEE": "C3"}
PICTURE = Path("outputs/co2.png")


class Regressor(MEERegressor):
    """With a learning rate that falls to 0, so that the last step's noise decides nothing."""

    def configure_optimizers(self) -> tuple[list, list]:
        optimizer = super().configure_optimizers()
        return [optimizer], [torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, EPOCHS)]


def load_record() -> tuple[Tensor, Tensor]:
    """The time in years and the concentration in ppm, for each week with a measurement."""
    record = co2.load_pandas().data["co2"].dropna()
    years = record.index.year + (record.index.day_of_year - 1) / 365.25
    return torch.tensor(years.to_numpy()).float(), torch.tensor(record.to_numpy()).float()


def noisy_versions(ppm: Tensor) -> dict[str, Tensor]:
    sensor = torch.randint_like(ppm, 2) * 2 - 1
    spike = (torch.rand_like(ppm) < 0.15) * (3 + 3 * torch.rand_like(ppm)) * ppm.std()
    return {
        "as recorded": ppm,
        "two sensors, ±5 ppm": ppm + 5 * sensor,
        "15% up by 3 to 6 std": ppm + spike,
    }


def fit(loss: nn.Module, features: Tensor, labels: Tensor) -> nn.Module:
    torch.manual_seed(SEED)  # every loss starts from the same weights and sees the same batches
    data = TensorDataset(features, labels)
    batches = BatchSampler(RandomSampler(data), BATCH_SIZE, drop_last=True)
    regressor = Regressor(MLP([3, 64, 64, 1]), loss, LEARNING_RATE)
    trainer = pl.Trainer(
        accelerator="cpu",
        max_epochs=EPOCHS,
        logger=False,
        enable_checkpointing=False,
        enable_model_summary=False,
        enable_progress_bar=False,
    )
    trainer.fit(regressor, DataLoader(data, sampler=batches, batch_size=None))
    return regressor


def print_table(scores: dict[str, dict[str, float]]) -> None:
    print("\nTest MAE in ppm, against the recorded values (* marks the best)\n")
    print(f"{'training labels':<24}" + "".join(f"{name:>8} " for name in LOSSES))
    for noise, row in scores.items():
        cells = (f"{mae:8.2f}{'*' if mae == min(row.values()) else ' '}" for mae in row.values())
        print(f"{noise:<24}" + "".join(cells))


def main() -> None:
    logging.getLogger("pytorch_lightning").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", module="pytorch_lightning")
    torch.set_num_threads(1)  # the network is too small to gain from more
    torch.manual_seed(SEED)

    years, ppm = load_record()
    season = 2 * torch.pi * (years % 1)
    features = torch.stack([(years - years.mean()) / years.std(), season.sin(), season.cos()], 1)
    train, test = torch.randperm(len(ppm)).tensor_split([round(0.7 * len(ppm))])
    centre, scale = ppm[train].mean(), ppm[train].std()
    print(f"Mauna Loa CO2 (Keeling and Whorf): {len(train)} weeks to train, {len(test)} to test.")
    print("The noise on the training labels is added by this script.\n")

    scores: dict[str, dict[str, float]] = {}
    figure, axes = plt.subplots(3, 3, figsize=(15, 9), width_ratios=(3, 3, 2), layout="constrained")
    recent = years >= 1996
    for (noise, labels), row in zip(noisy_versions(ppm[train]).items(), axes, strict=True):
        whole, detail, density = row
        whole.scatter(years[train], labels, s=3, color="0.65")
        detail.scatter(years[train], labels, s=8, color="0.65")
        detail.plot(years[recent], ppm[recent], color="black", linewidth=2.5, alpha=0.5)
        scores[noise] = {}
        for name, make_loss in LOSSES.items():
            start = time.perf_counter()
            model = fit(make_loss(), features[train], (labels - centre) / scale)
            fitted = model(features).detach().squeeze(1) * scale + centre
            errors = (ppm - fitted)[test]
            scores[noise][name] = mae = errors.abs().mean().item()
            done, seconds = sum(map(len, scores.values())), time.perf_counter() - start
            print(
                f"[{done:2}/12] {noise:<22} {name:<6} {mae:5.2f} ppm {seconds:4.1f} s", flush=True
            )

            colour = COLOURS[name]
            whole.plot(years, fitted, color=colour, linewidth=0.6)
            detail.plot(years[recent], fitted[recent], color=colour, linewidth=1.2)
            plot.error_density(errors, ax=density, label=f"{name}: MAE {mae:.2f}", color=colour)
        whole.set(title=f"Training labels: {noise}", ylabel="CO2 in ppm")
        detail.set(title="The last six years (thick line: the record)", xlim=(1996, 2002))
        detail.set_ylim(352, 398 if max(scores[noise].values()) > 5 else 382)
        density.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
        density.set(title="Test errors", xlabel="recorded - fitted, in ppm")

    print_table(scores)
    PICTURE.parent.mkdir(exist_ok=True)
    figure.savefig(PICTURE, dpi=100)
    print(f"\nThe picture is in {PICTURE}")


if __name__ == "__main__":
    main()
