import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch import nn

import torchitl
from tests import dense
from tests.lightning import runs
from torchitl.lightning import KernelAnnealing, MEERegressor
from torchitl.lightning.toy import MLP, NoisyRegression


def test_it_learns_and_scores_the_whole_epoch(package):
    x, y = runs.samples(257)  # the last batch holds one sample
    module = MEERegressor(runs.network(), lr=0.1)
    trainer = runs.trainer(package=package, max_epochs=8)
    trainer.fit(module, runs.loader(x, y), runs.loader(x, y))
    logged = runs.logged(trainer)
    predictions = torch.cat(trainer.predict(module, runs.loader(x)))
    errors = y - predictions
    losses = [
        dense.mee_loss(own.double(), wanted.double()) * len(own)
        for own, wanted in zip(predictions.split(32), y.split(32), strict=True)
    ]
    assert logged["val_mae"] == pytest.approx(errors.abs().mean().item(), 1e-5)
    assert logged["val_rmse"] == pytest.approx(errors.square().mean().sqrt().item(), 1e-5)
    assert logged["val_loss"] == pytest.approx(sum(losses).item() / len(x), 1e-4)
    assert logged["val_rmse"] < 0.5
    assert logged["train_loss"] < 0.5
    (tested,) = trainer.test(module, runs.loader(x, y), verbose=False)
    assert tested["test_rmse"] == pytest.approx(logged["val_rmse"])


def test_it_takes_a_data_module_under_either_trainer(package):
    trainer = runs.trainer(package=package, accumulate_grad_batches=2)
    trainer.fit(MEERegressor(MLP()), NoisyRegression(samples=64, batch_size=16))
    assert trainer.global_step == 4
    assert "val_mae" in trainer.callback_metrics


def test_each_validation_loader_has_its_own_scores():
    x, y = runs.samples()
    module, loaders = MEERegressor(runs.network()), [runs.loader(x, y), runs.loader(x, y + 2)]
    scores = runs.trainer().validate(module, loaders, verbose=False)[0]
    assert scores["val_mae/dataloader_idx_1"] - scores["val_mae/dataloader_idx_0"] == pytest.approx(
        2, 1e-5
    )


@pytest.mark.parametrize("loss", [torchitl.MEELoss(), nn.MSELoss()])
def test_flat_targets_train_as_a_column_does(loss):
    x, y = runs.samples(65)
    modules = [MEERegressor(runs.network(), loss) for _ in range(2)]
    for module, target in zip(modules, (y, y[:, 0]), strict=True):
        runs.trainer().fit(module, runs.loader(x, target))
    runs.same_weights(*modules)


@pytest.mark.parametrize(
    "loss",
    [
        None,
        nn.HuberLoss(delta=0.3),
        torchitl.MEELoss("silverman", tail=0.2, reduction="sum"),
        torchitl.CorrentropyLoss(torch.tensor(2.0)),
        torchitl.ErrorEntropyLoss(nn.Parameter(torch.tensor(2.0))),
    ],
    ids=repr,
)
def test_a_checkpoint_brings_back_weights_and_loss(package, loss):
    module, trainer = MEERegressor(runs.network(), loss, lr=0.02), runs.trainer(package=package)
    trainer.fit(module, runs.loader())
    trainer.save_checkpoint("last.ckpt")
    loaded = MEERegressor.load_from_checkpoint("last.ckpt", model=runs.network(), weights_only=True)
    runs.same_weights(loaded, module)
    assert loaded.lr == 0.02
    assert repr(loaded.loss) == repr(module.loss)
    assert getattr(loaded.loss, "delta", None) == getattr(loss, "delta", None)
    assert len(list(loaded.parameters())) == len(list(module.parameters()))


def test_a_loss_that_cannot_be_rebuilt_is_asked_for():
    loss, trainer = torchitl.ErrorEntropyLoss(lambda errors: 1.0), runs.trainer()
    trainer.fit(MEERegressor(runs.network(), loss), runs.loader())
    trainer.save_checkpoint("last.ckpt")
    with pytest.raises(ValueError, match=r"ErrorEntropyLoss that it cannot rebuild.*loss="):
        MEERegressor.load_from_checkpoint("last.ckpt", model=runs.network())
    assert (
        MEERegressor.load_from_checkpoint("last.ckpt", model=MLP([3, 8, 1]), loss=loss).loss is loss
    )


def test_it_pickles_with_its_callbacks_after_a_fit():
    module, callbacks = MEERegressor(runs.network()), runs.all_callbacks()
    runs.trainer(*callbacks).fit(module, runs.loader())
    copied, copies = pickle.loads(pickle.dumps((module, callbacks)))
    runs.same_weights(copied, module)
    assert copies[-1].history == callbacks[-1].history


def test_bad_input_is_named():
    x, y = runs.samples()
    with pytest.raises(TypeError, match=r"loss must be an nn\.Module instance"):
        MEERegressor(runs.network(), torchitl.MEELoss)
    with pytest.raises(ValueError, match="lr must be positive"):
        MEERegressor(runs.network(), lr=0)
    with pytest.raises(TypeError, match=r"\(x, y\) or \(x, y, weights\), got a list of 4"):
        runs.trainer().fit(MEERegressor(runs.network()), runs.loader(x, y, y, y))
    with pytest.raises(ValueError, match=r"\(32, 1\) and \(32, 3\)"):
        runs.trainer().fit(MEERegressor(runs.network(), nn.MSELoss()), runs.loader(x, x))


@pytest.mark.slow
def test_it_works_where_only_pytorch_lightning_is_installed():
    script = """
import sys
sys.modules["lightning"] = None
import pytorch_lightning as pl
sys.modules["matplotlib.figure"] = None
from torchitl.lightning import ForceMonitor, MEERegressor, toy
trainer = pl.Trainer(max_epochs=1, callbacks=ForceMonitor())
trainer.fit(MEERegressor(toy.MLP()), toy.NoisyRegression(samples=64))
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "pip install 'torchitl[plot]'" in done.stderr


def test_a_target_without_the_axis_of_outputs_is_scored_as_one_with_it():
    x, y = torch.randn(32, 5, 3), torch.randn(32, 5)
    module = MEERegressor(runs.network())
    (scores,) = runs.trainer().validate(module, runs.loader(x, y), verbose=False)
    expected = dense.mee_loss(module(x).double().view(-1, 1), y.double().view(-1, 1))
    assert scores["val_loss"] == pytest.approx(expected.item(), 1e-4)


class Subclass(MEERegressor):
    def __init__(self, net, decay=0.0):
        super().__init__(net, lr=0.02)
        self.decay = decay


def test_a_subclass_keeps_its_modules_out_of_the_checkpoint(package):
    module, trainer = Subclass(runs.network(), 0.5), runs.trainer(package=package)
    trainer.fit(module, runs.loader())
    trainer.save_checkpoint("last.ckpt")
    loaded = Subclass.load_from_checkpoint("last.ckpt", net=runs.network(), weights_only=True)
    runs.same_weights(loaded, module)
    assert loaded.decay == 0.5


def test_a_compiled_run_with_annealing_reloads():
    module, trainer = MEERegressor(runs.network()), runs.trainer(KernelAnnealing(2, 0.5))
    module.model.compile(backend="eager")
    trainer.fit(module, runs.loader())
    trainer.save_checkpoint("last.ckpt")
    loaded = MEERegressor.load_from_checkpoint("last.ckpt", model=runs.network(), weights_only=True)
    runs.same_weights(loaded, module)
    assert loaded.loss.sigma == 0.5


def test_the_toy_network_can_be_sliced():
    network, x = runs.network(), torch.randn(5, 3)
    assert network[-1](network[:-1](x)).equal(network(x))


@pytest.mark.parametrize(
    "loss", [torchitl.MEELoss(), torchitl.ErrorEntropyLoss(1.0), nn.HuberLoss()], ids=repr
)
def test_a_target_of_weight_0_is_left_out_of_training_and_scores(loss):
    (x, y), known, results = runs.samples(64), torch.arange(64) % 3 > 0, []
    for data in ((x, y.where(known[:, None], torch.nan), known), (x[known], y[known])):
        module, trainer = MEERegressor(runs.network(), loss), runs.trainer()
        module.configure_optimizers = lambda own=module: torch.optim.SGD(own.parameters(), 0.1)
        trainer.fit(module, *[runs.loader(*data, batch_size=64)] * 2)
        results.append((module.state_dict(), trainer.callback_metrics))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("shape", [(6,), (6, 1), (6, 3)])
def test_weights_belong_to_samples_even_with_as_many_outputs(shape):
    (x, y), weights = runs.samples(6, 3), torch.rand(shape)
    weights[:3] *= 10  # so that the batches' totals differ
    module = MEERegressor(runs.network(3), nn.L1Loss())
    (scores,) = runs.trainer().validate(
        module, runs.loader(x, y, weights, batch_size=3), verbose=False
    )
    errors, weights = (y - module(x)).detach(), weights.view(6, -1).expand(6, 3)
    assert scores["val_mae"] == pytest.approx(np.average(errors.abs(), weights=weights), 1e-5)
    assert scores["val_loss"] == pytest.approx(scores["val_mae"], 1e-5)
    assert scores["val_rmse"] ** 2 == pytest.approx(np.average(errors**2, weights=weights), 1e-5)
