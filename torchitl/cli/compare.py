"""`compare`: the held-out errors of four losses on one table, by cross-validation."""

import copy
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from matplotlib.figure import Figure
from scipy import stats
from torch import Tensor, nn
from tqdm import tqdm

from torchitl import plot
from torchitl.cli.options import TableParser, check_output, fail, table_arguments
from torchitl.cli.training import EPOCHS
from torchitl.lightning.table import TableDataModule, TableRegressor
from torchitl.lightning.table.data import Rows
from torchitl.lightning.table.reading import TableError
from torchitl.nn import MEELoss

LOSSES: dict[str, Callable[[], nn.Module]] = {
    "MSE": nn.MSELoss,
    "Huber": nn.HuberLoss,
    "L1": nn.L1Loss,
    "MEE": MEELoss,
}
SCORES = ("MAE", "RMSE")
_FEWEST_PER_FOLD = 4


class Result(NamedTuple):
    scores: np.ndarray  # (folds, losses, scores, targets), in the targets' units
    errors: Tensor  # (losses, rows, targets), NaN where a target has no weight


def run(arguments: list[str]) -> None:
    parser = TableParser(
        "compare TABLE",
        "Train with MSE, Huber, L1 and MEE, and print their held-out errors.",
        trains=True,
    )
    parser.add_argument("--folds", type=int, default=5, help="of the cross-validation (5)")
    parser.add_argument("--epochs", type=int, default=EPOCHS, help=f"of each run ({EPOCHS})")
    parser.add_output("the picture (TABLE-errors.png, here)")
    table, options, unknown = parser.parse(arguments)
    if unknown:
        parser.error(f"unrecognized arguments: {' '.join(unknown)}")
    if table is None:
        parser.error("name the table, a CSV file that exists")
    if "targets" not in options:
        parser.error("name the column to predict with --target")
    if options.folds < 2 or options.epochs < 1:
        parser.error("--folds must be at least 2, and --epochs at least 1")
    output = getattr(options, "output", f"{Path(table).stem}-errors.png")
    check_output(output, table, overwrite=options.overwrite)
    figure = Figure(layout="constrained")
    if Path(output).suffix[1:].lower() not in figure.canvas.get_supported_filetypes():
        fail(f"--output must name a picture, such as errors.png, got {output}")

    data = TableDataModule(table, **table_arguments(options))
    print(data.summary(), flush=True)
    result = cross_validate(data, options.folds, options.epochs)
    names = [column["name"] for column in data.layout["targets"]]
    for target, name in enumerate(names):
        print(f"\nHeld-out errors of {name!r}, with 95% intervals from {options.folds} folds\n")
        print(report(result.scores[..., target]))
    draw(figure, result, names)
    figure.savefig(output)
    print(f"\nWrote {output}")


def cross_validate(data: TableDataModule, folds: int, epochs: int) -> Result:
    """Every row is held out once. In a fold, all losses get the same first weights and batches."""
    scores, errors, seed = [], [], data.split["seed"]
    with tqdm(total=folds * epochs, unit="epoch", leave=False, mininterval=1) as progress:
        for fold, parts in enumerate(_folds(data, folds)):
            layout = data.describe(parts[0])
            training, validation, test = map(data.encode(layout, data.path).subset, parts)
            models = [TableRegressor(loss=make()) for make in LOSSES.values()]
            for model in models:
                torch.manual_seed(seed + fold)
                model.build(layout)
            best = _train(models, data.shuffled(training), validation, epochs, progress.update)
            scale = torch.tensor(
                [column["scale"] for column in layout["targets"]], dtype=torch.float64
            )
            held = [[_errors(network, test) * scale for network in own] for own in best]
            scores.append([[_scores(e, test)[at] for at, e in enumerate(own)] for own in held])
            errors.append(
                torch.stack([own[0] for own in held]).where(test.tensors[2] > 0, torch.nan)
            )
    return Result(np.array(scores), torch.cat(errors, 1))


def report(scores: np.ndarray) -> str:
    """Of one target's scores, shaped (folds, losses, scores)."""
    rows = [["loss", *(cell for score in SCORES for cell in (score, "against MEE"))]]
    for at, loss in enumerate(LOSSES):
        rows.append([loss])
        for own, mee in zip(scores[:, at].T, scores[:, -1].T, strict=True):
            change, doubt = _interval(100 * (own - mee) / np.nanmean(mee))
            against = "" if loss == "MEE" else f"{change:+.1f}% ± {doubt:.1f}"
            rows[-1] += [_with_doubt(*_interval(own)), against]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["   ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    return "\n".join([*lines, "", *map(_verdict, SCORES, scores.transpose(2, 1, 0))])


def draw(figure: Figure, result: Result, names: list[str]) -> None:
    figure.set_size_inches(10, 3.6 * len(names))
    for target, (left, right) in enumerate(figure.subplots(len(names), 2, squeeze=False)):
        errors, name = result.errors[..., target], plot._as_text(names[target])
        known = errors[errors.isfinite()].numpy()
        low, high = np.quantile(known, [0.02, 0.98])
        sigma = np.quantile(np.abs(known), 0.5) / 4 or 1.0  # one width, so that heights compare
        limits = min(low, 0) - 3 * sigma, max(high, 0) + 3 * sigma
        for at, loss in enumerate(LOSSES):
            plot.error_density(errors[at], float(sigma), ax=left, label=loss, limits=limits)
            mean, doubt = _interval(result.scores[:, at, 0, target])
            right.bar(loss, mean, yerr=doubt, capsize=4)
        left.set(xlabel=f"held-out error of {name}")
        right.set(ylabel=f"MAE of {name}, with its 95% interval")


def _folds(data: TableDataModule, folds: int) -> Iterator[list[np.ndarray]]:
    """The indices of each fold's training, validation and test rows."""
    rows = data.rows_in_split_order(data.path)
    if len(rows) < _FEWEST_PER_FOLD * folds:
        raise TableError(f"{len(rows)} rows are too few for {folds} folds")
    for test in np.array_split(rows, folds):
        rest = rows[~np.isin(rows, test)]
        yield [*np.split(rest, [int(len(rest) * (1 - data.split["validation"]))]), test]


def _train(
    models: list[TableRegressor],
    batches: torch.utils.data.DataLoader,
    validation: Rows,
    epochs: int,
    on_epoch: Callable[[], object],
) -> list[list[nn.Module]]:
    """For each model and score, the network of the best epoch. A Trainer would double the time."""
    optimizers = [model.optimizer_and_schedule(epochs * len(batches)) for model in models]
    best = [[(np.inf, model.model)] * len(SCORES) for model in models]
    for _ in range(epochs):
        for index, batch in enumerate(batches):
            for model, (optimizer, schedule) in zip(models, optimizers, strict=True):
                optimizer.zero_grad()
                model.training_step(batch, index).backward()
                optimizer.step()
                schedule.step()
        for model, own in zip(models, best, strict=True):
            scores = np.nanmean(_scores(_errors(model, validation), validation), 1)
            for at, score in enumerate(scores):
                if score < own[at][0]:
                    own[at] = score, copy.deepcopy(model.model)
        on_epoch()
    return [[network for _, network in own] for own in best]


@torch.no_grad()
def _errors(network: nn.Module, rows: Rows) -> Tensor:
    x, y, _ = rows.tensors
    return (y - torch.cat([network(part) for part in x.split(4096)])).double()


def _scores(errors: Tensor, rows: Rows) -> np.ndarray:
    """(scores, targets)."""
    shares = rows.tensors[2] / rows.tensors[2].sum(0)
    return torch.stack([(shares * errors.abs()).sum(0), (shares * errors**2).sum(0).sqrt()]).numpy()


def _interval(values: np.ndarray) -> tuple[float, float]:
    """The mean over folds, and half the width of its 95% interval."""
    values = values[~np.isnan(values)]  # a fold may hold no value of a sparse target
    return values.mean(), stats.t.ppf(0.975, len(values) - 1) * stats.sem(values)


def _with_doubt(mean: float, doubt: float) -> str:
    """To two digits of the doubt."""
    digits = max(1 - int(np.floor(np.log10(doubt))), 0) if doubt > 0 else 3
    return f"{mean:.{digits}f} ± {doubt:.{digits}f}"


def _verdict(score: str, scores: np.ndarray) -> str:
    """Of scores shaped (losses, folds). The folds are paired, as some are harder for all."""
    groups: list[list[str]] = [[], [], []]
    better, worse, unclear = groups
    for loss, own in zip(list(LOSSES)[:-1], scores, strict=False):
        gain, doubt = _interval(own - scores[-1])
        (better if gain > doubt else worse if gain < -doubt else unclear).append(loss)
    relations = zip(("better than", "worse than", "within the noise of"), groups, strict=True)
    found = [f"{relation} {', '.join(names)}" for relation, names in relations if names]
    return f"By {score}, MEE is {'; '.join(found)}."
