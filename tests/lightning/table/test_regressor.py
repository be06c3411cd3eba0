import numpy as np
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
    data = TableDataModule("gone.csv", ["price", "rent"], weight="trust", test_path=other)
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
        data.test_dataloader()


def test_an_untrained_one_predicts_nothing():
    with pytest.raises(RuntimeError, match="not trained"):
        predictions(TableRegressor(), TableDataModule(written(houses()), "price"))
