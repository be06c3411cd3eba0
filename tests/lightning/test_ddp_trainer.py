"""The regressor, the callbacks and the metrics under a Trainer with two real processes."""

import os
import sys
from unittest import mock

import pytest
import pytorch_lightning as pl
import torch
from lightning_fabric.plugins.environments import LightningEnvironment
from torchmetrics import MetricCollection

import torchitl
from tests import dense
from tests.distributed.processes import run_on_ranks
from tests.lightning import runs
from torchitl import metrics
from torchitl.lightning import BiasCorrection, MEERegressor


class Scored(MEERegressor):
    def __init__(self, model, loss):
        super().__init__(model, loss, lr=1e-2)
        self.entropy = metrics.ErrorEntropy(0.5)

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        super().validation_step(batch, batch_idx)
        self.entropy.update(self(batch[0]), batch[1])
        self.log("val_entropy", self.entropy)


def global_loss():
    return torchitl.MEELoss(global_batch=True)


def two_ranks(*callbacks, **settings):
    strategy = pl.strategies.DDPStrategy(cluster_environment=LightningEnvironment())
    return runs.trainer(*callbacks, devices=2, strategy=strategy, **settings)


def work(rank, folder):
    os.environ["LOCAL_RANK"] = str(rank)  # tells Lightning that the processes exist already
    results, (x, y) = {}, runs.samples()

    module, trainer = (
        Scored(runs.network(), global_loss()),
        two_ranks(use_distributed_sampler=False),
    )
    own = x[rank::2], y[rank::2]
    validation = x.split([200, 56])[rank], y.split([200, 56])[rank]
    trainer.fit(module, runs.loader(*own, batch_size=16), runs.loader(*validation))
    results["global batch"] = module.model.state_dict(), runs.logged(trainer)

    # The ranks' labels are 2 apart, so a rank that centred its own errors would be off by 1.
    saver = pl.callbacks.ModelCheckpoint(
        folder, "step", every_n_train_steps=5, save_weights_only=True
    )
    module = runs.own_module()
    trainer = two_ranks(*runs.all_callbacks(), saver, use_distributed_sampler=False)
    shifted = runs.loader(own[0], own[1] + (1 if rank else -1))
    trainer.fit(module, shifted)
    results["callbacks"] = module.state_dict(), runs.logged(trainer), runs.hooks(module)

    # Rank 0 has the lower half of the sorted targets.
    module, trainer = (
        runs.own_module(lr=1e-2),
        two_ranks(BiasCorrection(), use_distributed_sampler=False),
    )
    trainer.fit(module, runs.loader(*(each.chunk(2)[rank] for each in runs.sorted_samples())))
    results["sorted"] = runs.mean_error(module)

    collection = MetricCollection(
        [metrics.CSDivergence(0.5), metrics.MutualInformation(0.5), metrics.ErrorEntropy(0.5)]
    )
    if rank == 1:  # rank 0 sees no batch at all
        collection.update(x[:50, :2], x[50:100, :2])
    results["metrics"] = collection.compute()

    if rank == 0:
        module = MEERegressor(runs.network(), global_loss())
        alone = runs.trainer(BiasCorrection(), devices=1)
        (results["alone"],) = alone.validate(module, runs.loader(), verbose=False)
    return results


@pytest.mark.slow
def test_two_ranks_agree_with_one(tmp_path):
    ranks = run_on_ranks(work, 2, tmp_path)
    x, y = runs.samples()

    single = MEERegressor(runs.network(), lr=1e-2)
    runs.trainer().fit(single, runs.loader())
    errors = (y - single(x)).detach().double()
    for weights, logged in (results["global batch"] for results in ranks):
        torch.testing.assert_close(weights, single.model.state_dict(), rtol=0, atol=1e-5)
        assert logged["val_mae"] == pytest.approx(errors.abs().mean().item(), 1e-4)
        assert logged["val_rmse"] == pytest.approx(errors.square().mean().sqrt().item(), 1e-4)
        assert logged["val_entropy"] == pytest.approx(
            dense.quadratic_entropy(errors, 0.5).item(), 1e-4
        )

    torch.testing.assert_close(ranks[0]["callbacks"], ranks[1]["callbacks"], rtol=0, atol=0)
    weights, logged, hooks = ranks[0]["callbacks"]
    module = runs.own_module()
    module.load_state_dict(weights)
    assert runs.mean_error(module) < 0.1
    assert runs.mean_error(module, checkpoint=tmp_path / "step.ckpt") < 0.1
    assert logged["forces/entropy"] > 1.2  # of two peaks; either rank's alone is about 0.7
    assert hooks == 0
    assert all(results["sorted"] < 1e-4 for results in ranks)

    first, second = x[:50, :2].double(), x[50:100, :2].double()
    for results in ranks:
        divergence, entropy = (results["metrics"][key] for key in ("CSDivergence", "ErrorEntropy"))
        assert divergence == pytest.approx(dense.cs_divergence(first, second, 0.5).item(), 1e-4)
        assert entropy == pytest.approx(dense.quadratic_entropy(second - first, 0.5).item(), 1e-4)

    untrained = (y - runs.network()(x)).abs().mean().item()
    assert ranks[0]["alone"]["val_mae"] == pytest.approx(untrained, 1e-5)


@mock.patch.dict(os.environ, GLOO_SOCKET_IFNAME="lo")
@pytest.mark.skipif(sys.platform != "linux", reason="forking is safe only there")
def test_the_history_and_the_width_come_back_from_forked_processes():
    module, callbacks = MEERegressor(runs.network()), runs.all_callbacks()
    trainer = runs.trainer(*callbacks, devices=2, strategy="ddp_fork")
    trainer.fit(module, runs.loader())
    history = callbacks[-1].history["model.1"]
    assert history["epoch"] == [0, 1]
    assert history["entropy"][-1] == pytest.approx(runs.logged(trainer)["plane/model.1/entropy"])
    runs.trainer(callbacks[1]).validate(module, runs.loader(), verbose=False)
    assert module.loss.sigma == 0.5
