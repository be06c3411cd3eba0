import re
import shlex
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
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
        ("predict houses.csv", "needs a trained model"),
        ("test --ckpt_path absent.ckpt", "no checkpoint absent.ckpt"),
        ("test --ckpt_path houses.csv", "is no checkpoint"),
    ],
)
def test_a_mistake_gets_one_line(refusal, arguments, message):
    written(houses())
    assert message in refusal(*arguments.split())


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
