"""What holds for all callbacks."""

import copy
import csv
import gc
from pathlib import Path

import pytest
import pytorch_lightning as pl
import torch
from pytorch_lightning.callbacks import LambdaCallback, ModelCheckpoint
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn

import torchitl
from tests.lightning import runs
from torchitl.lightning import (
    BiasCorrection,
    ForceMonitor,
    InformationPlane,
    KernelAnnealing,
    MEERegressor,
)

LOGGED = {"kernel_sigma", "forces/out_of_reach", "plane/model.1/target_information"}


def regressor():
    return MEERegressor(runs.network(), torchitl.ErrorEntropyLoss(1.0))


def check_run(trainer, module, tolerance=0.1):
    assert runs.mean_error(module) < tolerance
    assert all(trainer.callback_metrics[name].isfinite() for name in LOGGED)
    assert trainer.callback_metrics["kernel_sigma"] == 0.5
    assert runs.hooks(module) == 0
    assert "save_checkpoint" not in vars(trainer)


@pytest.mark.parametrize("own", [True, False])
def test_they_work_in_any_module_under_either_trainer(package, own):
    module = runs.own_module(package=package) if own else regressor()
    trainer = runs.trainer(*runs.all_callbacks(), package=package)
    trainer.fit(module, runs.loader(), runs.loader())
    check_run(trainer, module)


@pytest.mark.parametrize(
    "settings",
    [{"precision": "bf16-mixed"}, {"accumulate_grad_batches": 3}, {"max_steps": 12}],
    ids=str,
)
def test_they_work_with_a_last_batch_of_one_and_no_validation(settings):
    module, trainer = regressor(), runs.trainer(*runs.all_callbacks(), **settings)
    trainer.fit(module, runs.loader(*runs.samples(257)))
    check_run(trainer, module)


@pytest.mark.slow
@pytest.mark.parametrize("part", ["module", "network"])
def test_compiled_training_ends_as_eager_training_does(part):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    results = []
    for compiled in (False, True):
        module = MEERegressor(runs.network())
        model = module.model
        if compiled and part == "network":
            module.model = torch.compile(model, backend=backend)
            module.model(runs.samples(32)[0])  # a graph from before the hooks
        run = (
            torch.compile(module, backend=backend, fullgraph=True)
            if compiled and part == "module"
            else module
        )
        trainer = runs.trainer(*runs.all_callbacks())
        trainer.fit(run, runs.loader(), runs.loader())
        results.append((model.state_dict(), trainer.callback_metrics))
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-4)
    assert 0 < len(graphs) <= 6  # not one for each of the 16 widths


def test_they_work_with_manual_optimization_and_layers_built_in_setup():
    module = runs.own_module(nn.Identity())
    module.automatic_optimization = False
    module.setup = lambda stage: setattr(module, "model", runs.network())

    def training_step(batch, batch_idx):
        module.optimizers().zero_grad()
        module.manual_backward(module.criterion(target=batch[1], input=module(batch[0])))
        module.optimizers().step()

    module.training_step = training_step
    trainer = runs.trainer(*runs.all_callbacks())
    trainer.fit(module, runs.loader())
    check_run(trainer, module)


def test_they_allow_for_steps_that_are_skipped():
    module, trainer = runs.own_module(), runs.trainer(*runs.all_callbacks())
    step = module.training_step
    module.training_step = lambda batch, batch_idx: step(batch, 0) if batch_idx % 3 else None
    trainer.fit(module, runs.loader())
    check_run(trainer, module)


def test_the_csv_logger_gets_every_epoch(package):
    logger = package.loggers.CSVLogger(".")
    trainer = runs.trainer(*runs.all_callbacks(), package=package, logger=logger)
    trainer.fit(regressor(), runs.loader(), runs.loader())
    with Path(logger.log_dir, "metrics.csv").open() as file:
        rows = list(csv.DictReader(file))
    for name in LOGGED | {"train_loss", "val_loss", "val_mae", "val_rmse"}:
        assert [row["epoch"] for row in rows if row[name]] == ["0", "1"]


def test_tensorboard_gets_values_and_figures(package):
    odd = r"_$\frac$ <b>,%s"
    module = regressor()
    module.model.add_module(odd, nn.Identity())
    logger = package.loggers.TensorBoardLogger(".")
    monitors = ForceMonitor(figure_every_n_epochs=1), InformationPlane([f"model.{odd}"])
    runs.trainer(*monitors, package=package, logger=logger).fit(module, runs.loader())
    events = EventAccumulator(logger.log_dir).Reload()
    assert len(events.Scalars(f"plane/model.{odd}/entropy")) == 2
    assert [image.step for image in events.Images("forces/field")] == [8, 16]
    assert [image.step for image in events.Images("plane/paths")] == [16]


def test_the_monitors_change_neither_weights_nor_random_numbers_and_add_no_forward_pass():
    results = []
    for monitors in (
        [],
        [ForceMonitor(max_samples=20), InformationPlane("model.0", max_samples=20)],
    ):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 1))
        shuffled = torch.utils.data.DataLoader(runs.loader().dataset, 32, shuffle=True)
        runs.trainer(*monitors).fit(MEERegressor(model), shuffled, runs.loader())
        results.append((model.state_dict(), torch.rand(1)))  # the state counts the batches
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize("shuffle", [False, True])
def test_bias_correction_adds_no_forward_pass_to_shuffled_data(shuffle):
    module, calls = runs.own_module(), []
    module.model.register_forward_hook(lambda *_: calls.append(1))
    runs.trainer(BiasCorrection(shuffled=not shuffle)).fit(module, runs.loader(shuffle=shuffle))
    assert len(calls) == 16


def test_callbacks_on_two_losses_that_are_given_as_objects_stay_apart():
    def make():
        module = two_losses()
        module.side = nn.Linear(3, 1)
        module.training_step = lambda batch: (
            module.criterion(module(batch[0]), batch[1])
            + module.other(module.side(batch[0]), batch[1])
        )
        callbacks = [
            callback
            for loss, end in ((module.criterion, 0.5), (module.other, 0.25))
            for callback in (
                BiasCorrection(loss=loss),
                KernelAnnealing(2, end, loss=loss),
                ForceMonitor(loss),
            )
        ]
        return module, runs.trainer(*callbacks)

    module, trainer = make()
    trainer.fit(module, runs.loader(shuffle=True))
    logged = runs.logged(trainer)
    for name, end in (("criterion", 0.5), ("other", 0.25)):
        assert logged[f"kernel_sigma/{name}"] == logged[f"forces/{name}/bandwidth"] == end
    trainer.save_checkpoint("last.ckpt")
    module, trainer = make()
    trainer.validate(module, runs.loader(), "last.ckpt", verbose=False)
    assert (module.criterion.sigma, module.other.sigma) == (0.5, 0.25)


def test_a_lone_callback_that_is_given_an_object_keeps_the_plain_key():
    module = runs.own_module()
    trainer = runs.trainer(KernelAnnealing(2, 1, loss=module.criterion))
    trainer.fit(module, runs.loader())
    trainer.save_checkpoint("last.ckpt")
    assert torch.load("last.ckpt")["callbacks"] == {"KernelAnnealing": {"sigma": 1}}


def test_two_monitors_on_one_loss_need_a_prefix_each():
    with pytest.raises(ValueError, match="prefix="):
        runs.trainer(ForceMonitor(), ForceMonitor(sigma=2.0)).fit(regressor(), runs.loader())


@pytest.mark.parametrize("saving", [{}, {"every_n_train_steps": 8}], ids=str)
@pytest.mark.parametrize("validates", [True, False])
def test_a_resumed_run_ends_as_the_unbroken_one(tmp_path, saving, validates):
    def run(folder, checkpoint=None):
        module, callbacks = MEERegressor(runs.network(), lr=0.01), runs.all_callbacks()
        saver = ModelCheckpoint(tmp_path / folder, "{step}", save_top_k=-1, **saving)
        trainer = runs.trainer(*callbacks, saver, max_epochs=4)
        loaders = [runs.loader()] * (1 + validates)
        trainer.fit(module, *loaders, ckpt_path=checkpoint, weights_only=True)
        return module, callbacks[-1].history

    unbroken, history = run("unbroken")
    resumed, resumed_history = run("resumed", tmp_path / "unbroken" / "step=16.ckpt")
    runs.same_weights(resumed, unbroken)
    assert resumed_history == history


@pytest.mark.parametrize("step", [0, 5])
def test_an_exception_leaves_no_hooks(step):
    def fail(trainer, *_):
        if trainer.global_step == step:
            raise OSError("the disk is full")

    module = regressor()
    with pytest.raises(OSError, match="disk"):
        runs.trainer(*runs.all_callbacks(), LambdaCallback(on_after_backward=fail)).fit(
            module, runs.loader()
        )
    assert runs.hooks(module) == 0
    assert torch._dynamo.eval_frame._stance.stance == "default"
    assert step == 0 or runs.mean_error(module) < 0.1


def test_a_learning_rate_search_leaves_no_hooks_and_no_history():
    module, callbacks = regressor(), runs.all_callbacks()
    trainer = runs.trainer(*callbacks)
    pl.tuner.Tuner(trainer).lr_find(
        module, runs.loader(), num_training=20, max_lr=1e-3, update_attr=False
    )
    assert runs.hooks(module) == 0
    trainer.fit(module, runs.loader())
    check_run(trainer, module)
    assert callbacks[-1].history["model.1"]["epoch"] == [0, 1]


def test_a_copy_of_the_model_holds_no_trainer():
    def look(trainer, module):
        copied = {}
        copy.deepcopy(module.model, copied)
        copy.deepcopy(module.loss, copied)
        kinds.update(type(each) for each in copied.values())

    kinds = set()
    runs.trainer(*runs.all_callbacks(), LambdaCallback(on_train_epoch_end=look)).fit(
        regressor(), runs.loader()
    )
    assert nn.Linear in kinds
    assert not any(issubclass(kind, (pl.Trainer, pl.Callback)) for kind in kinds)


@pytest.mark.slow
def test_memory_does_not_grow_with_the_epoch():
    def count(trainer, *_):
        if trainer.global_step in (260, 320):
            gc.collect()
            sizes.append(
                sum(each.numel() for each in gc.get_objects() if type(each) is torch.Tensor)
            )

    sizes, batch = [], runs.samples(256)
    endless = (batch for _ in range(321))
    trainer = runs.trainer(
        *runs.all_callbacks(), LambdaCallback(on_train_batch_end=count), max_steps=321
    )
    trainer.fit(regressor(), endless)
    assert sizes[1] <= sizes[0] + 1024  # the batch of the step at hand may be held


def two_losses():
    module = runs.own_module()
    module.other = torchitl.MEELoss()
    return module


def idle_parts():
    module = runs.own_module(loss=nn.MSELoss())
    module.other = torchitl.MEELoss()
    return module


def mse():
    return runs.own_module(loss=nn.MSELoss())


def learned_width():
    return runs.own_module(loss=torchitl.MEELoss(nn.Parameter(torch.ones(()))))


@pytest.mark.parametrize(
    ("callback", "make_module", "message"),
    [
        (BiasCorrection(), mse, "found no torchitl loss.*loss=<name>"),
        (ForceMonitor(), two_losses, r"several losses.*\['criterion', 'other'\].*loss=<name>"),
        (ForceMonitor(), idle_parts, "MEELoss that training_step did not call"),
        (ForceMonitor("criterio"), mse, "'criterio'.*choose from.*'criterion'"),
        (BiasCorrection(nn.Linear(1, 1)), runs.own_module, "a Linear, which is no submodule"),
        (KernelAnnealing(2, 1), learned_width, "overwrite the sigma"),
        (KernelAnnealing(2, 1, loss="criterion"), mse, "MSELoss has none"),
        (InformationPlane(["1"]), mse, r"'1'.*choose from.*'model\.1'"),
        (InformationPlane(["other"]), idle_parts, "no tensor from layer 'other'"),
        (InformationPlane(["criterion"]), mse, r"batch of 32 on the first axis.*shape \(\)"),
    ],
)
def test_a_misconfigured_one_fails_before_the_first_step(callback, make_module, message):
    module, trainer = make_module(), runs.trainer(callback)
    with pytest.raises(ValueError, match=message):
        trainer.fit(module, runs.loader())
    runs.same_weights(module.model, runs.network())
    assert runs.hooks(module) == 0


def test_a_named_loss_that_is_never_called_is_reported():
    with pytest.warns(UserWarning, match="did not call"):
        runs.trainer(ForceMonitor("other")).fit(idle_parts(), runs.loader())


def test_annealing_needs_a_run_that_ends():
    with pytest.raises(ValueError, match="give it steps="):
        runs.trainer(KernelAnnealing(2, 1), max_epochs=-1).fit(regressor(), runs.loader())
    with pytest.raises(ValueError, match=r"give it steps=.*no length"):
        runs.trainer(KernelAnnealing(2, 1), max_epochs=1).fit(regressor(), runs.stream())


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: BiasCorrection(statistic="mode"), "statistic must be.*'mode'"),
        (lambda: BiasCorrection(-1), "layer must be a submodule or its name, got -1"),
        (lambda: KernelAnnealing(1, 0), "end must be positive"),
        (lambda: KernelAnnealing(2, 1, steps=1.5), "steps must be a whole number"),
        (lambda: ForceMonitor(max_samples=0), "max_samples must be at least 1"),
        (lambda: InformationPlane(3), "layers must be one or more names.*got 3"),
        (lambda: InformationPlane([]), "layers must be one or more names"),
        (lambda: InformationPlane(["a"], sigma="scott"), "sigma must be one of the rules"),
    ],
)
def test_bad_arguments_are_named(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()
