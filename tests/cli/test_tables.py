import re
import shlex
import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import pytest
import torch
from matplotlib.image import imread
from scipy import stats

from tests.lightning.table.samples import houses, written
from torchitl.cli import compare
from torchitl.lightning.table import TableDataModule

CONFIG = Path(__file__).parents[2] / "configs" / "table.yaml"
SHORT = "--trainer.max_epochs=4", "--trainer.logger=false", "--trainer.accelerator=cpu"


@pytest.mark.parametrize("config", [[], ["--config", CONFIG]], ids=["alone", "with the config"])
def test_from_a_table_to_its_predictions(command, refusal, config):
    german = {"sep": ";", "decimal": ","}
    written(houses().rename(columns={"price": "no"}), **german)  # which YAML would read as false
    options = "--target", "no", "--separator", ";", "--decimal", ","
    printed = command("fit", "houses.csv", *options, *config, *SHORT)
    assert "numbers: 'area'\n  categories: 'city'" in printed
    _, *test = shlex.split(printed.split("Next: ")[1].splitlines()[0])
    assert float(re.search(r"held-out.*\n  'no': MAE (\S+),", command(*test))[1]) < 20

    new, checkpoint = houses(30, seed=1), test[1:]
    written(new[["city", "area"]], "new.csv", **german)
    command("predict", "new.csv", *checkpoint)
    predicted = pd.read_csv("new-predictions.csv", **german, keep_default_na=False)
    assert predicted.city.equals(new.city)
    assert (predicted.predicted_no - new.price).abs().mean() < 20
    assert "would be overwritten" in refusal("predict", "new.csv", *checkpoint, "--output=new.csv")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("fit houses.csv", "--target"),
        ("compare houses.csv", "--target"),
        ("compare houses.csv --target cost", "no column 'cost', only 'area', 'city', 'price'"),
        ("compare absent.csv --target price", "cannot read absent.csv"),
        ("compare houses.csv --target price --folds 99", "too few for 99 folds"),
        ("compare houses.csv --target price --output a/b.png", "a folder that exists"),
        ("compare houses.csv --target price --output houses.csv --overwrite", "is an input"),
        ("compare houses.csv --target price --seed -1", "--seed: must be a whole number"),
        ("fit houses.csv --target price --seed 4294967296", "--seed: must be a whole number"),
        ("fit --target price absent.csv", "name the table"),
        ("compare --target price", "name the table"),
        ("compare --target cost houses.csv", "no column 'cost'"),
        ("compare houses.csv --target price --fold 3", "unrecognized arguments: --fold 3"),
        ("fit houses.csv --target price --trainer.default_root_dir houses.csv", "cannot write in"),
        ("test --ckpt_path best", "path that fit printed"),
        ("test houses.csv --ckpt_path .", "path that fit printed"),
        ("predict houses.csv", "needs a trained model"),
        ("test --ckpt_path absent.ckpt", "no checkpoint absent.ckpt"),
        ("test --ckpt_path houses.csv", "is no checkpoint"),
    ],
)
def test_a_mistake_gets_one_line(refusal, arguments, message):
    written(houses())
    assert message in refusal(*arguments.split())


def test_the_table_may_come_last_and_a_folder_stands_for_its_checkpoint(command, refusal):
    command("fit", "--epochs=1", "--target", "price", written(houses()), *SHORT[1:])
    assert "18 held-out rows" in command("test", "--ckpt_path", "outputs", "houses.csv")
    (checkpoint,) = Path("outputs").rglob("*.ckpt")
    assert torch.load(checkpoint)["epoch"] == 0
    shutil.copy(checkpoint, "outputs/other.ckpt")
    assert "holds 2 checkpoints" in refusal("test", "--ckpt_path", "outputs")


def test_no_file_is_replaced_unasked_or_misnamed(command, refusal):
    command("fit", written(houses()), "--target", "price", "--epochs=1", *SHORT[1:])
    predict = "predict", "--ckpt_path", "outputs", "--output"
    for name in ("precious.csv", "houses-errors.png"):
        written("mine", name)
    assert "--overwrite" in refusal(*predict, "precious.csv")
    assert "--overwrite" in refusal("compare", "houses.csv", "--target", "price")
    assert Path("precious.csv").read_text() == Path("houses-errors.png").read_text() == "mine"
    assert "must end in .csv" in refusal(*predict, "out.xlsx")
    with mock.patch("torchitl.cli.options.open", side_effect=PermissionError(13, "locked")):
        assert "cannot write out.csv: locked" in refusal(*predict, "out.csv")
    assert not list(Path().glob("out.*"))
    command(*predict, "precious.csv", "--overwrite")
    assert len(pd.read_csv("precious.csv").predicted_price) == 120


def test_compare_sees_that_wrong_labels_mislead_the_mse(command):
    table = houses(300).rename(columns={"price": r"$\price$"})
    table.iloc[::5, 2] += 3000
    printed = command("compare", written(table), "--target", r"$\price$", "--epochs=3", "--folds=3")
    mae = {
        loss: float(re.search(rf"^{loss} +(\S+) ±", printed, re.M)[1]) for loss in compare.LOSSES
    }
    assert mae["L1"] == pytest.approx(600, rel=0.1)  # a fifth are 3000 off
    assert mae["MSE"] > 1.3 * mae["L1"]
    assert "By MAE, MEE is better than MSE" in printed
    assert imread("houses-errors.png").std() > 0.01


@pytest.mark.usefixtures("command")
def test_every_row_is_held_out_once_from_training_and_validation():
    folds = list(compare._folds(TableDataModule(written(houses()), "price"), 5))
    assert sorted(np.concatenate([test for *_, test in folds])) == list(range(120))
    assert all(sorted(np.concatenate(parts)) == list(range(120)) for parts in folds)


def test_the_verdict_is_that_of_a_paired_t_test():
    hardness = np.array([10.0, 20, 30, 40, 50])
    gaps = np.array([[1, 1.1, 0.9, 1, 1], [1, -1, 2, 0, 1], [-1, -1.1, -0.9, -1, -1], [0] * 5])
    scores = (hardness + gaps).T[..., None].repeat(2, -1)
    printed = compare.report(scores)
    assert "By MAE, MEE is better than MSE; worse than L1; within the noise of Huber." in printed
    low, high = stats.ttest_rel(hardness + gaps[1], hardness).confidence_interval()
    assert f"+2.0% ± {100 * (high - low) / 2 / 30:.1f}" in printed
