"""The search for the output layer, and the centre of the latest errors."""

import copy
import functools
from datetime import timedelta

import pytest
import torch
from pytorch_lightning.callbacks import LambdaCallback, ModelCheckpoint
from torch import nn

import torchitl
from tests.lightning import runs
from torchitl import lightning

BiasCorrection = functools.partial(lightning.BiasCorrection, shuffled=True)
CENTRED = 0.06  # of an offset of 5, with errors that spread by 0.3


class Around(nn.Module):
    """A function of an output layer that is not the last attribute."""

    def __init__(self, function, outputs=1):
        super().__init__()
        self.head, self.body, self.function = nn.Linear(8, outputs), nn.Linear(3, 8), function

    def forward(self, x):
        return self.function(self.head(self.body(x).tanh()), x)


@pytest.mark.parametrize("weights_only", [False, True])
@pytest.mark.parametrize(
    ("schedule", "saving"),
    [
        ({}, {"monitor": "val_offset"}),
        ({"val_check_interval": 0.4}, {"monitor": "val_offset"}),
        ({"val_check_interval": 5, "check_val_every_n_epoch": None}, {"monitor": "val_offset"}),
        ({"check_val_every_n_epoch": 2}, {"monitor": "val_offset"}),
        ({"check_val_every_n_epoch": 2}, {"save_on_train_epoch_end": True}),
        ({"limit_val_batches": 0}, {}),
        ({}, {"every_n_train_steps": 3}),
        ({"max_steps": 5}, {"train_time_interval": timedelta(microseconds=1)}),
    ],
    ids=str,
)
def test_every_checkpoint_is_centred(tmp_path, schedule, saving, weights_only):
    saver = ModelCheckpoint(tmp_path, save_top_k=-1, save_weights_only=weights_only, **saving)
    module = runs.own_module()
    runs.trainer(saver, BiasCorrection(), **schedule).fit(module, runs.loader(), runs.loader())
    errors = [runs.mean_error(module, checkpoint=path) for path in tmp_path.glob("*.ckpt")]
    assert max(errors) < (2 * CENTRED if "max_steps" in schedule else CENTRED)  # one batch in
    assert all(abs(offset) < CENTRED for offset in saver.best_k_models.values())
    assert runs.mean_error(module) < CENTRED


def test_without_it_the_offset_stays():
    module = runs.own_module()
    runs.trainer().fit(module, runs.loader())
    assert runs.mean_error(module) > 4


@pytest.mark.parametrize(("statistic", "shift"), [("mean", 2.5), ("median", 0.0)])
def test_it_is_the_statistic_of_the_errors(statistic, shift):
    x = torch.zeros(256, 3)
    y = 1 + 10.0 * (torch.arange(256) % 4 == 0)[:, None]
    module = runs.own_module(lr=0)
    runs.trainer(BiasCorrection(statistic=statistic)).fit(module, runs.loader(x, y))
    assert module(x[:1]).item() == pytest.approx(1 + shift, abs=1e-5)


def test_it_follows_an_offset_that_drifts_within_the_epoch():
    def drift(trainer, module, *_):
        module.model.body.bias.data += 0.02

    model = Around(lambda out, x: out)
    nn.init.constant_(model.head.weight, 0.2)
    module, data = runs.own_module(model, lr=0), runs.samples(2048)
    before = runs.mean_error(module, data)
    runs.trainer(max_epochs=1).fit(module, runs.loader(*data))
    trainer = runs.trainer(
        BiasCorrection(), LambdaCallback(on_train_batch_start=drift), max_epochs=1
    )
    uncorrected = copy.deepcopy(model.head.bias)
    trainer.fit(module, runs.loader(*data))
    assert runs.mean_error(module, data) < 0.1
    model.head.bias = uncorrected
    assert abs(runs.mean_error(module, data) - before) > 1  # so the epoch's mean would be far off


@pytest.mark.parametrize(
    ("function", "outputs"),
    [
        (lambda out, x: out, 3),
        (lambda out, x: out + x[:, :1], 1),
        (lambda out, x: out * torch.tensor([3.0, -0.5]) + 7, 2),
        (lambda out, x: out.T.contiguous().T, 32),
    ],
    ids=["outputs", "residual", "rescaled", "as many outputs as samples"],
)
def test_it_finds_the_layer_and_its_effect(function, outputs):
    data = runs.samples(1024, outputs)
    module = runs.own_module(Around(function, outputs), lr=0)
    runs.trainer(BiasCorrection()).fit(module, runs.loader(*data))
    assert runs.mean_error(module, data) < 0.2


def test_a_convolution_is_centred_per_channel():
    x = torch.randn(64, 1, 4, 4)
    y = torch.arange(4.0)[:, None, None].expand(64, 4, 4, 4)
    module = runs.own_module(nn.Conv2d(1, 4, 1), torchitl.MEELoss(output_dim=1), lr=0)
    runs.trainer(BiasCorrection()).fit(module, runs.loader(x, y))
    assert (y - module(x)).mean((0, 2, 3)).abs().max() < 0.15


def test_layer_and_loss_may_be_named_or_given():
    for by_name in (True, False):
        module = runs.own_module(loss=nn.MSELoss())
        layer, loss = ("model.2", "criterion") if by_name else (module.model[2], module.criterion)
        runs.trainer(BiasCorrection(layer, loss=loss)).fit(module, runs.loader())
        assert runs.mean_error(module) < CENTRED


def test_a_step_that_overflowed_is_ignored():
    x, y = runs.samples()
    spoilt = y.clone()
    spoilt[-3] = torch.inf
    module = runs.own_module()
    module.on_after_backward = lambda: module.zero_grad()  # as a gradient scaler skips the step
    runs.trainer(BiasCorrection()).fit(module, runs.loader(x, spoilt))
    assert runs.mean_error(module) < CENTRED


def test_a_copy_of_the_model_keeps_its_own_bias():
    copies = []
    copier = LambdaCallback(
        on_train_batch_end=lambda _, module, *rest: copies.append(copy.deepcopy(module))
    )
    runs.trainer(BiasCorrection(), copier, max_steps=3).fit(runs.own_module(), runs.loader())
    assert copies[-1].state_dict()["model.2.bias"].equal(copies[-1].model[2].bias)


@pytest.mark.parametrize(
    ("model", "layer"),
    [
        (nn.Linear(3, 1, bias=False), None),
        (nn.Sequential(nn.Linear(3, 1), nn.Linear(1, 1, bias=False)), None),
        (nn.Sequential(nn.Linear(3, 1), nn.ReLU(inplace=True)), None),
        (Around(lambda out, x: (0.01 * out).tanh()), None),
        (Around(lambda out, x: out), "model.body"),
    ],
    ids=["no bias", "bias further up", "activation", "function", "wrong layer"],
)
def test_without_an_output_bias_it_stops_before_the_first_update(model, layer):
    module, before = runs.own_module(model), copy.deepcopy(model)
    with pytest.raises(ValueError, match=r"no output layer.*nn\.Linear"):
        runs.trainer(BiasCorrection(layer)).fit(module, runs.loader())
    runs.same_weights(model, before)
    assert runs.hooks(module) == 0


def test_averaged_weights_are_refused(package):
    trainer = runs.trainer(
        BiasCorrection(), package.callbacks.EMAWeightAveraging(), package=package
    )
    with pytest.raises(ValueError, match="cannot centre the weights that EMAWeightAveraging"):
        trainer.fit(runs.own_module(package=package), runs.loader())


class Scaled(nn.Module):
    """A layer of the user's own, in which something comes after the bias."""

    def __init__(self, function):
        super().__init__()
        self.bias, self.function = nn.Parameter(torch.ones(1)), function

    def forward(self, x):
        return self.function(0 * x[:, :1] + self.bias)


class EachStep(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(1, 1)

    def forward(self, x):
        return torch.stack([self.head(step) for step in x.split(1, 1)], 1)


@pytest.mark.parametrize(
    ("make_model", "shape"),
    [
        (EachStep, (3, 1)),
        (lambda: Scaled(lambda out: 4 * out), (1,)),
        (lambda: Around(lambda out, x: out.view(-1, 2, 3), 6), (2, 3)),
    ],
    ids=["called at each step", "scaled inside", "unflattened"],
)
def test_one_correction_is_exact(make_model, shape):
    x, y = torch.zeros(64, 3), (5 + torch.rand(shape[-1])).expand(64, *shape)
    module = runs.own_module(make_model(), lr=0)
    step = module.training_step
    module.training_step = lambda batch: step(batch, 0).mean()
    runs.trainer(BiasCorrection(), max_epochs=1).fit(module, runs.loader(x, y))
    torch.testing.assert_close(module(x), y)


@pytest.mark.parametrize("reshape", [torch.flatten, torch.squeeze])
def test_outputs_may_be_flattened_or_squeezed(reshape):
    x, y = torch.zeros(33, 3), torch.tensor([2.0, 7.0]).expand(33, 2)
    module = runs.own_module(runs.network(2), lr=0)
    module.training_step = lambda batch: module.criterion(
        *map(reshape, (module(batch[0]), batch[1]))
    )
    runs.trainer(BiasCorrection()).fit(module, runs.loader(x, y))
    torch.testing.assert_close(module(x), y)


def test_an_activation_inside_the_layer_is_refused():
    with pytest.raises(ValueError, match="no output layer"):
        runs.trainer(BiasCorrection()).fit(runs.own_module(Scaled(torch.tanh)), runs.loader())


@pytest.mark.parametrize("count", [200, 1000, 10000])
def test_the_order_within_a_batch_is_not_taken_for_drift(count):
    x, y = torch.zeros(count, 3), torch.linspace(0, 2, count)[:, None]
    module = runs.own_module(lr=0)
    runs.trainer(BiasCorrection()).fit(module, runs.loader(x, y, batch_size=count))
    assert module(x[:1]).item() == pytest.approx(1, abs=0.01)


def with_step(step):
    module = runs.own_module(lr=0)
    module.side = nn.Linear(3, 1)
    module.training_step = lambda batch: step(module, *batch)
    return module


def two_heads(module, x, y):
    return module.criterion(module(x), y) + module.criterion(module.side(x), -y)


def test_one_loss_on_two_heads_needs_the_layers_named():
    x, y = torch.zeros(64, 3), torch.full((64, 1), 5.0)
    module = with_step(two_heads)
    with pytest.raises(ValueError, match=r"'model\.2' and 'side'.*layer="):
        runs.trainer(BiasCorrection()).fit(module, runs.loader(x, y))
    runs.trainer(BiasCorrection("model"), BiasCorrection("side")).fit(module, runs.loader(x, y))
    torch.testing.assert_close((module(x), module.side(x)), (y, -y))
    assert torch._dynamo.eval_frame._stance.stance == "default"


def with_a_baseline(module, x, y):
    loss = module.criterion(module(x), y)
    module.log("baseline", module.criterion(torch.zeros_like(y), y))
    return loss


def in_two_parts(module, x, y):
    return sum(map(module.criterion, module(x).chunk(2), y.chunk(2)))


@pytest.mark.parametrize("step", [with_a_baseline, in_two_parts])
def test_all_calls_of_the_loss_that_train_count_and_no_others(step):
    x, y = torch.zeros(32, 3), torch.linspace(4, 6, 32)[:, None]
    module = with_step(step)
    runs.trainer(BiasCorrection(), max_epochs=1).fit(module, runs.loader(x, y))
    assert module(x[:1]).item() == pytest.approx(5)


def test_an_optimizer_may_evaluate_a_step_many_times():
    x, y = torch.zeros(64, 3), torch.full((64, 1), 5.0)
    module = runs.own_module(nn.Linear(3, 1), torchitl.MEELoss())
    module.configure_optimizers = lambda: torch.optim.LBFGS(module.parameters())
    runs.trainer(BiasCorrection(), max_epochs=1).fit(module, runs.loader(x, y, batch_size=64))
    torch.testing.assert_close(module(x), y)
