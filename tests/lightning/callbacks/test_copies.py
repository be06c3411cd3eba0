"""Copies of the Trainer and of the model that are made during a fit."""

import copy
import pickle

import pytest
import pytorch_lightning as pl
import torch

import torchitl
from tests.lightning import runs
from torchitl.lightning import BiasCorrection, MEERegressor


def repickled(value):
    return pickle.loads(pickle.dumps(value))


class Copier(pl.Callback):
    def __init__(self, clone):
        self.clone, self.copy = clone, None


class TrainerCopier(Copier):
    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step == 11:
            self.copy = self.clone(trainer)


class ModelCopier(Copier):
    def on_train_batch_start(self, trainer, module, *_):
        if trainer.global_step == 0:  # while the search for the output layer has hooks too
            self.copy = self.clone(module)


def fit(copier):
    module = MEERegressor(runs.network(), torchitl.ErrorEntropyLoss(1.0))
    runs.trainer(*runs.all_callbacks(), copier).fit(module, runs.loader(*runs.sorted_samples()))
    assert runs.mean_error(module) < 0.1
    return copier.copy


@pytest.mark.parametrize("clone", [copy.deepcopy, repickled])
def test_a_copy_of_the_trainer_saves_its_own_model(clone):
    trainer = fit(TrainerCopier(clone))
    trainer.save_checkpoint("copy.ckpt")
    saved = torch.load("copy.ckpt", weights_only=True)["state_dict"]
    torch.testing.assert_close(saved, trainer.lightning_module.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("clone", [copy.deepcopy, repickled])
def test_a_copy_of_the_model_keeps_nothing_of_its_calls(clone):
    module, (x, y) = fit(ModelCopier(clone)), runs.samples()
    size = len(pickle.dumps(module))
    module.loss(module(x), y)
    assert len(pickle.dumps(module)) == size


@pytest.mark.parametrize("count", [1, 2])
def test_the_users_own_save_checkpoint_outlasts_a_fit(count):
    callbacks = [BiasCorrection(), BiasCorrection("model.2")][:count]
    trainer = runs.trainer(*callbacks)
    trainer.save_checkpoint = save = lambda *args, **kwargs: None
    trainer.fit(runs.own_module(), runs.loader())
    assert trainer.save_checkpoint is save
