import numpy as np
import pytest
import torch
from pytorch_lightning.callbacks import EMAWeightAveraging
from torch import nn

import torchitl
from tests.lightning import runs
from torchitl.lightning import KernelAnnealing


def widths_seen(callback, data=None, loss=None, **settings):
    module, seen = runs.own_module(loss=loss), []
    module.criterion.register_forward_pre_hook(lambda loss, _: seen.append(float(loss.sigma)))
    runs.trainer(callback, **settings).fit(module, runs.loader() if data is None else data)
    return seen


@pytest.mark.parametrize(
    ("settings", "steps", "repeats"),
    [
        ({"max_epochs": 2}, 16, 1),
        ({"max_epochs": -1, "max_steps": 11}, 11, 1),
        ({"max_epochs": 9, "max_steps": 11}, 11, 1),
        ({"max_epochs": 2, "max_steps": 99}, 16, 1),
        ({"max_epochs": 2, "accumulate_grad_batches": 4}, 4, 4),
        ({"max_epochs": 2, "limit_train_batches": 3}, 6, 1),
    ],
    ids=str,
)
def test_the_width_falls_geometrically_over_the_run(settings, steps, repeats):
    expected = np.geomspace(4, 0.5, steps).repeat(repeats)
    assert widths_seen(KernelAnnealing(4, 0.5), **settings) == pytest.approx(expected)


def test_it_stays_at_the_end_after_the_given_steps():
    assert widths_seen(KernelAnnealing(4, 1, steps=3)) == pytest.approx([4, 2] + [1] * 14)


def test_a_stream_of_unknown_length_anneals_by_epoch():
    seen = widths_seen(KernelAnnealing(4, 1), runs.stream(), max_epochs=3)
    assert seen == pytest.approx(np.repeat([4, 2, 1], 8))


@pytest.mark.parametrize(
    "sigma", [None, "silverman", torch.tensor([3.0]), torch.tensor(3)], ids=str
)
def test_it_replaces_any_fixed_form_of_sigma(sigma):
    seen = widths_seen(KernelAnnealing(2, 0.5), loss=torchitl.MEELoss(sigma), max_steps=3)
    assert seen == pytest.approx([2, 1, 0.5])


def test_a_checkpoint_is_scored_at_its_own_width():
    trainer = runs.trainer(KernelAnnealing(4, 0.5))
    trainer.fit(runs.own_module(), runs.loader())
    trainer.save_checkpoint("last.ckpt")
    fresh = runs.own_module()
    runs.trainer(KernelAnnealing(4, 0.5)).validate(fresh, runs.loader(), "last.ckpt", verbose=False)
    assert fresh.criterion.sigma == 0.5


@pytest.mark.parametrize("from_checkpoint", [True, False])
def test_a_run_that_goes_on_with_a_higher_limit_does_not_widen_again(from_checkpoint):
    module, seen, trainer = runs.own_module(), [], runs.trainer(KernelAnnealing(4, 0.5))
    trainer.fit(module, runs.loader())
    trainer.save_checkpoint("last.ckpt")
    module.criterion.register_forward_pre_hook(lambda loss, _: seen.append(loss.sigma))
    trainer = runs.trainer(KernelAnnealing(4, 0.5)) if from_checkpoint else trainer
    trainer.fit_loop.max_epochs = 4
    trainer.fit(module, runs.loader(), ckpt_path="last.ckpt" if from_checkpoint else None)
    assert seen == [0.5] * 16


def test_a_test_between_two_fits_does_not_widen_it_again():
    module, seen, trainer = runs.own_module(), [], runs.trainer(KernelAnnealing(4, 0.5))
    module.test_step = lambda batch: None
    trainer.fit(module, runs.loader())
    trainer.test(module, runs.loader(), verbose=False)
    module.criterion.register_forward_pre_hook(lambda loss, _: seen.append(loss.sigma))
    trainer.fit_loop.max_epochs = 4
    trainer.fit(module, runs.loader())
    assert seen == [0.5] * 16


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("is_compiled", [False, True])
def test_weight_averaging_leaves_the_width_and_the_buffers_alone(order, is_compiled):
    def fit(*callbacks):
        torch.manual_seed(0)
        model = nn.Sequential(nn.BatchNorm1d(3), nn.Linear(3, 1))
        loss = torchitl.ErrorEntropyLoss(2.0 if is_compiled else torch.tensor(2.0))
        module, seen = runs.own_module(model, loss, lr=0), []
        if is_compiled:
            model[1].compile(backend="eager")
        module.validation_step = lambda batch: seen.append(float(loss.sigma))
        trainer = runs.trainer(*callbacks, num_sanity_val_steps=0, limit_val_batches=1)
        trainer.fit(module, runs.loader(), runs.loader())
        trainer.save_checkpoint("last.ckpt")
        return module, seen

    plain, _ = fit(EMAWeightAveraging())
    module, seen = fit(*[EMAWeightAveraging(), KernelAnnealing(2, 0.5)][::order])
    assert seen == pytest.approx([2 * 0.25 ** (7 / 15), 0.5])
    assert module.criterion.sigma == pytest.approx(0.5)
    stored = torch.load("last.ckpt")["state_dict"]
    assert is_compiled or stored["criterion.sigma"] == pytest.approx(0.5)
    runs.same_weights(module.model, plain.model)
