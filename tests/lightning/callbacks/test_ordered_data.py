"""BiasCorrection on loaders whose order means something."""

import copy
import random

import numpy as np
import pytest
import torch
from pytorch_lightning import seed_everything
from pytorch_lightning.callbacks import LambdaCallback, ModelCheckpoint
from scipy.stats import spearmanr
from torch import nn
from torch.utils import data as loading
from torchmetrics import MeanMetric, SpearmanCorrCoef

import torchitl
from tests.lightning import runs
from torchitl.lightning import BiasCorrection, InformationPlane, MEERegressor

EXACT = 1e-4


def time_series(count=1024):
    t = torch.linspace(-1, 1, count)[:, None]
    x = torch.cat([t, (40 * t).sin(), (40 * t).cos()], 1)
    return x, runs.OFFSET + 2 * t + t**2 + 0.3 * x[:, 1:2] + 0.1 * torch.randn_like(t)


@pytest.mark.parametrize("make_data", [time_series, runs.sorted_samples])
@pytest.mark.parametrize("loss", [torchitl.ErrorEntropyLoss(1.0), torchitl.MEELoss()], ids=repr)
@pytest.mark.parametrize("epochs", [1, 4])
def test_the_final_model_is_centred_while_the_weights_chase_each_batch(make_data, loss, epochs):
    module, data = MEERegressor(runs.network(), loss, lr=0.03), make_data()
    runs.trainer(BiasCorrection(), max_epochs=epochs).fit(module, runs.loader(*data))
    assert runs.mean_error(module, data) < EXACT


def test_the_median_is_that_of_all_errors():
    module, (x, y) = runs.own_module(lr=0.03), time_series(1001)
    runs.trainer(BiasCorrection(statistic="median")).fit(module, runs.loader(x, y))
    assert (y - module(x)).median().abs() < EXACT


@pytest.mark.parametrize("weights_only", [False, True])
def test_checkpoints_in_mid_epoch_are_centred(tmp_path, weights_only):
    saver = ModelCheckpoint(
        tmp_path, "{step}", save_top_k=-1, save_weights_only=weights_only, every_n_train_steps=5
    )
    module, data = runs.own_module(lr=0.03), runs.sorted_samples()
    runs.trainer(saver, BiasCorrection()).fit(module, runs.loader(*data))
    for step in (5, 10, 15):
        assert runs.mean_error(module, data, tmp_path / f"step={step}.ckpt") < EXACT


class OpenedInWorkers(loading.TensorDataset):
    def __getitem__(self, index):
        assert loading.get_worker_info() is not None
        return super().__getitem__(index)


LOADERS = {
    "plain": runs.loader,
    "ready batches": lambda *data: loading.DataLoader(list(runs.loader(*data)), None),
    "workers": lambda *data: loading.DataLoader(OpenedInWorkers(*data), 32, num_workers=1),
}


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("make_loader", LOADERS.values(), ids=list(LOADERS))
def test_a_fit_that_stops_within_its_first_epoch_is_centred_on_all_data(make_loader):
    module, data = runs.own_module(lr=0.03), time_series()
    runs.trainer(BiasCorrection(), max_steps=3).fit(module, make_loader(*data))
    assert runs.mean_error(module, data) < EXACT


def test_of_a_long_first_epoch_only_the_batches_to_keep_are_read_ahead():
    def collate(samples):
        reads.append(1)
        return loading.default_collate(samples)

    module, (x, y), reads = runs.own_module(), time_series(8000), []
    loader = loading.DataLoader(loading.TensorDataset(x, y), 2, collate_fn=collate)
    runs.trainer(BiasCorrection(), max_steps=40, limit_train_batches=0.5).fit(module, loader)
    assert len(reads) <= 40 + 256
    x, y = x[:4000], y[:4000]
    assert runs.mean_error(module, (x, y)) < 0.05 * (y - module(x)).std()


@pytest.mark.parametrize("source", ["stream", "own sampler"])
def test_what_cannot_be_read_ahead_is_centred_on_the_part_that_has_passed(source):
    module, (x, y) = runs.own_module(lr=0.03), time_series()
    batches = [list(range(start, start + 32)) for start in range(0, len(x), 32)]
    own = loading.DataLoader(loading.TensorDataset(x, y), batch_sampler=batches)
    loader = runs.stream(x, y) if source == "stream" else own
    runs.trainer(BiasCorrection(), max_steps=3).fit(module, loader)
    assert runs.mean_error(module, (x[:96], y[:96])) < EXACT


@pytest.mark.parametrize("batch_size", [1, 4])
def test_a_long_stream_is_centred_from_a_part_of_its_batches(batch_size):
    module, (x, y), calls = runs.own_module(), time_series(700 * batch_size), []
    module.model.register_forward_hook(lambda *_: calls.append(1))
    stream = zip(x.split(batch_size), y.split(batch_size), strict=True)
    runs.trainer(BiasCorrection(), max_epochs=1).fit(module, stream)
    assert len(calls) == 700 + 256 + 3  # the steps, the kept batches and the checks
    assert runs.mean_error(module, (x, y)) < 0.02 * (y - module(x)).std()


def test_an_order_that_only_the_errors_show_is_centred_too():
    x, model = torch.randn(1024, 3), nn.Linear(3, 1)
    nn.init.constant_(model.weight, 50.0)
    y = model(x).detach() + torch.linspace(0, 1, 1024)[:, None]
    module = runs.own_module(model, lr=1e-4)
    runs.trainer(BiasCorrection()).fit(module, runs.loader(x, y))
    assert runs.mean_error(module, (x, y)) < EXACT


@pytest.mark.parametrize("manual", [False, True])
def test_scoring_again_changes_nothing_but_the_bias(manual):
    def training_step(batch, batch_idx):
        module.log("index", float(batch_idx), on_epoch=True)
        module.steps += 1
        random.random(), np.random.rand()
        x, y = batch.pop("x"), batch["y"].sub_(1)
        loss = module.criterion(module(x + 0.01 * torch.randn_like(x)), y)
        module.mean.update(y)
        if not manual:
            return loss
        module.optimizers().zero_grad()
        module.manual_backward(loss)
        module.optimizers().step()

    def predict(module, batch):
        random.random(), np.random.rand(), torch.rand(1)
        return module(batch.pop("x")), batch["y"].sub_(1)

    results, (x, y) = [], runs.sorted_samples()
    for callbacks in ([], [BiasCorrection(predict=predict)]):
        seed_everything(0, verbose=False)
        model = nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 1))
        module, trainer = runs.own_module(model), runs.trainer(*callbacks, max_epochs=1)
        module.training_step, module.automatic_optimization = training_step, not manual
        module.steps, module.mean = 0, MeanMetric()
        trainer.fit(module, ({"x": x, "y": y} for x, y in runs.loader(x, y)))
        state = copy.deepcopy(model.state_dict())
        del state["3.bias"]
        counts = [module.steps, module.mean.update_count, *(m.training for m in model)]
        draws = torch.rand(1), random.random(), np.random.rand()
        results.append((state, counts, runs.logged(trainer), draws))
    torch.testing.assert_close(*results, rtol=0, atol=0)
    assert runs.mean_error(module.eval(), (x, y - 1)) < EXACT
    assert runs.hooks(module) == 0


def fit_with_step(step, callback, data=None, manual=False, **settings):
    module = runs.own_module(lr=0.03)
    module.side, module.skip = nn.Linear(3, 1), nn.Linear(3, 1, bias=False)
    nn.init.zeros_(module.skip.weight)
    module.training_step = lambda batch: step(module, *batch)
    module.automatic_optimization = not manual
    data = data or runs.sorted_samples()
    runs.trainer(callback, **settings).fit(module, runs.loader(*data))
    return module


def test_a_metric_that_is_updated_before_the_loss_counts_each_sample_once():
    def step(module, x, y):
        prediction = module(x)
        metric.update(prediction.detach()[:, 0], y[:, 0])
        seen.append(prediction.detach()[:, 0])
        return module.criterion(prediction, y)

    metric, seen, (x, y) = SpearmanCorrCoef(), [], runs.sorted_samples()
    module = fit_with_step(step, BiasCorrection(), max_epochs=1)
    assert metric.compute() == pytest.approx(spearmanr(torch.cat(seen), y[:, 0])[0], abs=1e-5)
    assert metric.update_count == 8
    assert runs.mean_error(module, (x, y)) < EXACT


def test_toggled_optimizers_and_an_earlier_backward_pass_leave_both_networks_learning():
    def step(module, x, y):
        losses = (
            lambda: (module.side(x) - y).square().mean(),
            lambda: module.criterion(module(x), y),
        )
        for optimizer, loss in zip(module.optimizers(), losses, strict=True):
            module.toggle_optimizer(optimizer)
            optimizer.zero_grad()
            module.manual_backward(loss())
            optimizer.step()
            module.untoggle_optimizer(optimizer)

    sides = []
    for callbacks in ([], [BiasCorrection()]):
        module, data = runs.own_module(), runs.sorted_samples()
        module.side, module.automatic_optimization = nn.Linear(3, 1), False
        module.training_step = lambda batch, module=module: step(module, *batch)
        module.configure_optimizers = lambda module=module: [
            torch.optim.Adam(part.parameters(), 0.03) for part in (module.side, module.model)
        ]
        runs.trainer(*callbacks, max_epochs=3).fit(module, runs.loader(*data))
        sides.append(module.side)
    runs.same_weights(*sides)
    assert all(each.requires_grad for each in module.parameters())
    assert runs.mean_error(module, data) < EXACT


OTHER_STEPS = {
    "rescaled": lambda module, x, y: (2 * module(x) + 1, y),
    "rescaled in place": lambda module, x, y: (module(x).mul_(2), y),
    "other input": lambda module, x, y: (module(x + 1), y),
    "input changed in place": lambda module, x, y: (module(x.add_(1)), y),
    "target changed in place": lambda module, x, y: (module(x), y.sub_(1)),
    "a mask that hides nothing yet": lambda module, x, y: (module(x)[y > 0], y[y > 0]),
    "a branch that starts at 0": lambda module, x, y: (module(x) + module.skip(x), y),
    "a term that starts at 0": lambda module, x, y: (
        module(x) + min(module.global_step, 1) * x[:, :1],
        y,
    ),
    "two networks": lambda module, x, y: (module(x) + module.side(x).tanh(), y),
}


@pytest.mark.parametrize("predict", OTHER_STEPS.values(), ids=list(OTHER_STEPS))
def test_any_other_step_is_refused_before_the_first_update_or_given_as_a_function(predict):
    def step(module, x, y):
        modules.append(module)
        return module.criterion(*predict(module, x, y))

    modules = []
    with pytest.raises(ValueError, match=r"Pass predict=.*or shuffled=True"):
        fit_with_step(step, BiasCorrection())
    runs.same_weights(modules[0].model, runs.network())
    assert runs.hooks(modules[0]) == 0

    module = fit_with_step(step, BiasCorrection(predict=lambda own, batch: predict(own, *batch)))
    assert torch.sub(*predict(module, *runs.sorted_samples())).mean().abs() < EXACT


def test_a_step_that_changes_later_is_refused_then():
    def masks(module, x, y):
        kept = slice(module.current_epoch, None)
        return module.criterion(module(x)[kept], y[kept])

    def adds(module, x, y):
        return module.criterion(module(x) + x[:, :1] if module.current_epoch else module(x), y)

    for step in (masks, adds):
        with pytest.raises(ValueError, match="Pass predict="):
            fit_with_step(step, BiasCorrection(), max_epochs=40)


@pytest.mark.parametrize("has_forward", [False, True])
def test_dropout_and_batch_norm_need_no_function_and_train_as_without_it(package, has_forward):
    class Own(package.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = nn.Sequential(
                nn.Linear(3, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 1)
            )
            self.criterion = torchitl.ErrorEntropyLoss(1.0)

        def training_step(self, batch):
            return self.criterion((self.forward if has_forward else self.net)(batch[0]), batch[1])

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    def forward(self, x):
        self.log("size", float(len(x)), on_step=False, on_epoch=True, reduce_fx="sum")
        return self.net(x)

    if has_forward:
        Own.forward = forward
    results, (x, y) = [], runs.sorted_samples()
    for callbacks in ([], [BiasCorrection()]):
        torch.manual_seed(0)
        module, trainer = Own(), runs.trainer(*callbacks, package=package, max_epochs=1)
        trainer.fit(module, runs.loader(x, y))
        results.append((module.net[:3].state_dict(), runs.logged(trainer), torch.rand(1)))
    torch.testing.assert_close(*results, rtol=0, atol=0)
    assert (y - module.net.eval()(x)).mean().abs() < EXACT


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@pytest.mark.parametrize(
    "make_body",
    [
        lambda: nn.Sequential(nn.LazyLinear(8), nn.Dropout(), nn.LazyBatchNorm1d()),
        lambda: torch.jit.script(nn.Linear(3, 8)),
    ],
    ids=["lazy", "scripted"],
)
def test_lazy_and_scripted_layers_need_no_function(make_body):
    module = runs.own_module(nn.Sequential(make_body(), nn.Linear(8, 1)))
    runs.trainer(BiasCorrection()).fit(module, runs.loader())
    assert runs.mean_error(module.eval()) < EXACT


def test_a_mistake_in_predict_shows_before_the_first_update():
    module, callback = runs.own_module(), BiasCorrection(predict=lambda own, batch: batch["x"])
    with pytest.raises(TypeError, match="list indices"):
        runs.trainer(callback).fit(module, runs.loader())
    runs.same_weights(module.model, runs.network())


def test_other_shapes_and_dtypes_and_further_entries_need_no_function():
    def step(module, x, y, identifiers):
        return module.criterion(module.model(x.float()).squeeze(1), y.float())

    x, y = runs.sorted_samples()
    data = x.double(), y[:, 0].double(), torch.arange(256)
    module = fit_with_step(step, BiasCorrection(), data)
    assert runs.mean_error(module, (x, y)) < EXACT


def test_a_network_that_keeps_a_state_keeps_the_one_from_training():
    def forward(x):
        module.previous, module.count = x, module.count + 1
        module.total.add_(1), module.sizes.append(len(x))
        return module.model(x)

    module, (x, y) = runs.own_module(), runs.sorted_samples()
    module.forward, module.sizes = forward, []
    module.register_buffer("count", torch.zeros(()))
    module.register_buffer("total", torch.zeros(()))
    runs.trainer(BiasCorrection(), max_steps=11).fit(module, runs.loader(x, y))
    assert module.previous.equal(x[64:96])
    assert module.count == module.total == len(module.sizes) == 11


@pytest.mark.parametrize("step", [8, 14])
def test_a_run_that_resumes_for_a_few_steps_is_centred_on_all_data(step):
    data, saver = runs.sorted_samples(), ModelCheckpoint(".", "{step}", every_n_train_steps=step)
    runs.trainer(BiasCorrection(), saver, max_steps=step).fit(
        runs.own_module(lr=0.03), runs.loader(*data)
    )
    module, trainer = runs.own_module(lr=0.03), runs.trainer(BiasCorrection(), max_steps=step + 2)
    trainer.fit(module, runs.loader(*data), ckpt_path=f"step={step}.ckpt")
    assert runs.mean_error(module, data) < EXACT


def test_a_stream_cannot_resume_within_its_last_epoch():
    data, saver = runs.sorted_samples(), ModelCheckpoint(".", "last", every_n_train_steps=6)
    runs.trainer(BiasCorrection(), saver, max_steps=6).fit(runs.own_module(), runs.stream(*data))
    module = runs.own_module()
    with pytest.raises(ValueError, match="Resume from the end of an epoch"):
        runs.trainer(BiasCorrection(), max_epochs=1).fit(
            module, runs.stream(*data), ckpt_path="last.ckpt"
        )
    runs.trainer(BiasCorrection()).fit(module, runs.stream(*data), ckpt_path="last.ckpt")
    assert runs.mean_error(module, data) < EXACT


def test_a_checkpoint_within_a_step_does_not_reach_the_monitors():
    histories = []
    saver = LambdaCallback(on_train_batch_end=lambda trainer, *_: trainer.save_checkpoint("a.ckpt"))
    for savers in ([], [saver]):
        plane = InformationPlane(["model.1"])
        trainer = runs.trainer(*savers, BiasCorrection(), plane, max_epochs=1)
        trainer.fit(runs.own_module(lr=0), runs.loader(*runs.sorted_samples()))
        histories.append(plane.history)
    assert histories[0] == histories[1]


@pytest.mark.parametrize("kind", ["subset", "weighted", "batch sampler", "sampler", "two loaders"])
def test_shuffled_sequences_are_not_scored_again(kind):
    x = torch.randn(256, 1, 3).expand(-1, 10, -1)  # neighbours are alike within each sample
    data = loading.TensorDataset(x, x[..., :1])
    batches = loading.BatchSampler(loading.RandomSampler(data), 32, drop_last=False)
    options = {
        "subset": {"batch_size": 32, "sampler": loading.SubsetRandomSampler(range(256))},
        "weighted": {"batch_size": 32, "sampler": loading.WeightedRandomSampler([1] * 256, 256)},
        "batch sampler": {"batch_sampler": batches},
        "sampler": {"batch_size": None, "sampler": batches},
        "two loaders": {"batch_size": 32, "shuffle": True},
    }
    module, calls, loader = runs.own_module(), [], loading.DataLoader(data, **options[kind])
    module.criterion = torchitl.MEELoss()
    module.model.register_forward_hook(lambda *_: calls.append(1))
    if kind == "two loaders":
        loader = {"first": loader, "second": loader}
        module.on_before_batch_transfer = lambda batch, index: batch["first"]
    runs.trainer(BiasCorrection()).fit(module, loader)
    assert len(calls) == 16


def test_a_resumed_run_ends_as_the_unbroken_one(tmp_path):
    modules = [runs.own_module(lr=0.03) for _ in range(2)]
    for module, checkpoint in zip(modules, (None, tmp_path / "step=16.ckpt"), strict=True):
        savers = [] if checkpoint else [ModelCheckpoint(tmp_path, "{step}", save_top_k=-1)]
        trainer = runs.trainer(BiasCorrection(), *savers, max_epochs=4)
        trainer.fit(module, runs.loader(*runs.sorted_samples()), ckpt_path=checkpoint)
    runs.same_weights(*modules)


@pytest.mark.parametrize("setting", ["bf16-mixed", "compiled"])
def test_it_scores_again_in_mixed_precision_and_under_compilation(setting):
    module, data = MEERegressor(runs.network(), lr=0.03), runs.sorted_samples()
    trainer = runs.trainer(BiasCorrection(), precision=32 if setting == "compiled" else setting)
    run = torch.compile(module, backend="aot_eager") if setting == "compiled" else module
    trainer.fit(run, runs.loader(*data), runs.loader(*data))
    assert runs.mean_error(module, data) < 0.03
