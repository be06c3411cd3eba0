import numpy as np
import pandas as pd
import pytest
import torch

from tests.lightning import runs
from tests.lightning.table.samples import houses, written
from torchitl.lightning.table import TableDataModule, TableError, TableRegressor


def predictions(module, data, **settings):
    return torch.cat(runs.trainer().predict(module, data, **settings)).numpy()


def test_it_learns_each_target_from_its_own_rows_and_scores_in_its_units(package):
    truth = houses().assign(rent=lambda table: table.area / 1000)
    table = truth.assign(trust=np.arange(120) % 3)
    table.loc[::2, "rent"] = np.nan
    table.loc[table.trust == 0, "price"] = 0
    module, trainer = TableRegressor([32], lr=0.03), runs.trainer(package=package, max_epochs=5)
    trainer.fit(module, TableDataModule(written(table), ["price", "rent"], weight="trust"))
    errors = truth[["price", "rent"]] - predictions(module, trainer.datamodule)
    assert (errors.abs().mean() < 0.05 * truth[["price", "rent"]].std()).all()

    other = written(table[:60], "other.csv")
    data = TableDataModule(
        "gone.csv", ["price", "rent"], weight="trust", test_path=other, all_rows=True
    )
    with pytest.warns(UserWarning, match="scored too"):
        (scores,) = trainer.test(module, data, verbose=False)
    for name, own in errors[:60].items():
        weights = (table.trust * table[name].notna())[:60]
        assert scores[f"test_mae/{name}"] == pytest.approx(np.average(abs(own), 0, weights), 1e-3)
        assert scores[f"test_rmse/{name}"] ** 2 == pytest.approx(
            np.average(own**2, 0, weights), 1e-3
        )


@pytest.fixture
def trained():
    module, trainer = TableRegressor([8]), runs.trainer(max_epochs=1)
    trainer.fit(module, TableDataModule(written(houses()), "price", seed=3))
    trainer.save_checkpoint("last.ckpt")
    return module, trainer


def test_a_checkpoint_reads_new_tables_as_in_training(trained):
    module, trainer = trained
    expected = predictions(module, trainer.datamodule)[:5]
    new = houses()[:5].assign(city=lambda table: table.city.str.upper(), other="x")
    data = TableDataModule(written(new[["other", "city", "area"]], "new.csv"), "price")
    loaded = TableRegressor.load_from_checkpoint("last.ckpt", weights_only=True)
    assert predictions(loaded, data) == pytest.approx(expected, abs=1e-3)
    with pytest.warns(UserWarning, match="'Rome' in data row 1, which training never saw. 5 row"):
        predictions(loaded, TableDataModule(written(new.assign(city="Rome"), "new.csv"), "price"))


def test_the_held_out_rows_are_those_of_the_checkpoint(trained):
    def scores(**arguments):
        data = TableDataModule("houses.csv", "price", **arguments)
        return runs.trainer().test(TableRegressor([8]), data, "last.ckpt", verbose=False)

    module, trainer = trained
    expected = trainer.test(module, trainer.datamodule, verbose=False)
    assert scores(seed=9, test=0.5) == scores(test_path=written(houses(), "moved.csv")) == expected
    written(houses().sort_values("area"))
    data = TableDataModule("houses.csv", "price")
    data.load_state_dict(torch.load("last.ckpt")["TableDataModule"])
    with pytest.raises(TableError, match="not those that the model was trained on"):
        data.val_dataloader()


def scored_rows(table, training, **arguments):
    """The numbers of the rows that `test` scores, which the weights carry."""

    def numbered(rows, path):
        return written(rows.assign(number=rows.index + 1), path)

    data = TableDataModule(numbered(training, "old.csv"), "price", weight="number")
    new = TableDataModule(numbered(table, "new.csv"), "price", weight="number", **arguments)
    new.load_state_dict(data.state_dict())
    weights = new.test_dataloader().dataset.tensors[2]
    return set((weights[:, 0] * (table.index.max() + 1) - 1).round().int().tolist())


@pytest.mark.parametrize(
    "change",
    [
        lambda table: table.sort_values("area"),
        lambda table: table.sort_values(["price", "area"]),  # which keeps the targets' order
        lambda table: table.assign(price=table.price.mask(table.index == 3, 7)),
        lambda table: table.assign(price=table.price * 2, city=table.city.str.upper()),
        lambda table: table.drop(5),
        lambda table: pd.concat([table, table]),
    ],
    ids=["sorted", "sorted in ties", "one target", "all targets", "deleted", "repeated"],
)
def test_no_training_row_is_scored_in_a_changed_table(change):
    table = houses().assign(area=np.random.default_rng(0).normal(size=120))
    table = table.assign(price=np.arange(120) // 10)
    held_out, changed = scored_rows(table, table), change(table)
    assert len(held_out) == 18
    with pytest.warns(UserWarning, match="inputs of a training row, and are left out"):
        assert scored_rows(changed, table) == held_out & set(changed.index)
    with pytest.warns(UserWarning, match="scored too"):
        assert scored_rows(changed, table, all_rows=True) == set(changed.index)


def test_edited_inputs_in_the_same_order_keep_the_split():
    table = houses()
    assert scored_rows(table.assign(area=table.area + 1e-3), table) == scored_rows(table, table)


def test_new_rows_are_all_scored_unless_one_is_a_total_or_all_are_old():
    new = houses(10).assign(area=np.arange(10) + 0.01)
    assert scored_rows(new[:3].assign(price=[5, 7, 12]), houses()) == {0, 1, 2}
    with pytest.raises(TableError, match="total of the others"):
        scored_rows(new.assign(price=[*range(9), 36]), houses())
    with pytest.raises(TableError, match=r"3 of 3 rows have the inputs.*all_rows"):
        scored_rows(houses()[:3], houses())


def test_an_untrained_one_predicts_nothing():
    with pytest.raises(RuntimeError, match="not trained"):
        predictions(TableRegressor(), TableDataModule(written(houses()), "price"))
