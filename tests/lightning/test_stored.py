"""What 0.1.0 wrote. The files in stored/ are never made anew."""

import pickle
from pathlib import Path

import pytest
import torch

import torchitl
from tests.lightning import runs
from torchitl.lightning import MEERegressor
from torchitl.metrics import ErrorEntropy

STORED = Path(__file__).with_name("stored")


@pytest.fixture
def pickled():
    return pickle.loads((STORED / "pickles-0.1.0.pkl").read_bytes())


def fit(callbacks, module=None, shuffle=False, checkpoint=None):
    module = module or MEERegressor(runs.network(), torchitl.ErrorEntropyLoss(1.0))
    trainer = runs.trainer(*callbacks, max_epochs=4)
    trainer.fit(module, runs.loader(shuffle=shuffle), ckpt_path=checkpoint, weights_only=True)
    assert runs.mean_error(module) < 0.1
    assert runs.logged(trainer)["kernel_sigma"] == runs.logged(trainer)["forces/bandwidth"] == 0.5
    assert callbacks[-1].history["model.1"]["epoch"] == [0, 1, 2, 3]


@pytest.mark.parametrize("shuffle", [False, True])
def test_a_checkpoint_resumes(shuffle):
    """It is from epoch 2 of the 4."""
    callbacks, path = runs.all_callbacks(), STORED / "checkpoint-0.1.0.ckpt"
    fit(callbacks, shuffle=shuffle, checkpoint=path)
    assert torch.load(path)["callbacks"].keys() == {
        each.state_key for each in callbacks if each.state_dict()
    }


def test_a_checkpoint_brings_back_its_model():
    path = STORED / "checkpoint-0.1.0.ckpt"
    loaded = MEERegressor.load_from_checkpoint(path, model=runs.network(), weights_only=True)
    assert isinstance(loaded.loss, torchitl.ErrorEntropyLoss)
    assert loaded.loss.sigma == pytest.approx(2 * 0.25 ** (15 / 31))
    assert runs.mean_error(loaded) < 0.1


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize(("callbacks", "model"), [("unused", "regressor"), ("used", "during fit")])
def test_pickled_callbacks_and_models_train_on(pickled, callbacks, model, shuffle):
    assert pickled["used"][-1].history["model.1"]["epoch"] == [0, 1]
    fit(pickled[callbacks], pickled[model], shuffle)


def test_pickled_metrics_keep_their_samples(pickled):
    entropy, error_entropy = pickled["metrics"]
    entropy.update(torch.tensor([3.0]))
    error_entropy(torch.zeros(1), torch.tensor([3.0]))
    x = torch.tensor([0.0, 0.5, 3.0])
    assert entropy.compute() == pytest.approx(torchitl.functional.quadratic_entropy(x, 0.5))
    assert error_entropy.compute() == pytest.approx(1.7564, abs=1e-4)


def test_a_persistent_metric_keeps_its_samples():
    metric = ErrorEntropy(1.0)
    metric.load_state_dict({"errors": [torch.tensor([[0.0], [0.5], [3.0]])]})
    assert metric.compute() == pytest.approx(1.7564, abs=1e-4)
