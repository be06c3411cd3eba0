"""The monitors' values, against dense definitions on a network that stands still."""

import math

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import torchitl
from tests import dense
from tests.lightning import runs
from torchitl.lightning import ForceMonitor, InformationPlane


def forces_logged(errors, criterion, **arguments):
    model = nn.Linear(1, errors.shape[1])
    nn.init.zeros_(model.bias)
    trainer = runs.trainer(ForceMonitor(**arguments), max_epochs=1)
    module = runs.own_module(model, criterion, lr=0)
    module.on_after_backward = module.zero_grad  # as a gradient scaler skips a step that overflowed
    trainer.fit(module, runs.loader(torch.zeros(len(errors), 1), errors))
    return {key.split("/")[1]: value.item() for key, value in trainer.callback_metrics.items()}


@pytest.mark.parametrize("jointly", [True, False])
def test_forces_are_those_of_the_latest_errors(jointly):
    errors, sigma = torch.randn(256, 2), torch.tensor([0.4, 0.9])
    loss = (torchitl.ErrorEntropyLoss if jointly else torchitl.MEELoss)(sigma)
    logged = forces_logged(errors, loss, max_samples=100)
    sets = errors[-100:].double()
    sets, sigma = (sets, sigma) if jointly else (sets.T[..., None], sigma[:, None, None])
    forces = dense.information_forces(sets, sigma).norm(dim=-1)
    expected = {
        "entropy": dense.quadratic_entropy(sets, sigma).mean(),
        "potential": dense.information_potential(sets, sigma).mean(),
        "bandwidth": 0.65,
        "force_mean": forces.mean(),
        "force_max": forces.max(),
        "out_of_reach": 0,
        "not_finite": 0,
    }
    assert logged == pytest.approx({key: float(value) for key, value in expected.items()}, 1e-4)


def test_the_bandwidth_is_the_one_that_the_loss_uses():
    errors = 3 * torch.randn(64, 1)
    ordered = errors[-32:, 0].sort().values
    spread = (ordered[21:] - ordered[:11]).min() / 2 * (1 + 5 / 32)
    assert forces_logged(errors, torchitl.MEELoss())["bandwidth"] == pytest.approx(
        0.3 * spread.item(), 1e-5
    )
    rule = torchitl.bandwidth.silverman(errors[-32:]).item()
    for loss, name in ((torchitl.ErrorEntropyLoss("silverman"), None), (nn.L1Loss(), "criterion")):
        assert forces_logged(errors, loss, loss=name)["bandwidth"] == pytest.approx(rule)


@pytest.mark.parametrize("dimensions", [1, 2])
def test_a_far_cluster_and_a_lone_error_are_out_of_reach(dimensions):
    errors = 0.3 * torch.randn(200, dimensions)
    errors[:10] += 10
    errors[10] -= 7
    logged = forces_logged(errors, torchitl.ErrorEntropyLoss(0.5))
    assert logged["out_of_reach"] == pytest.approx(11 / 200)


def test_forces_that_underflow_among_many_outputs_do_not_stop_the_run():
    logged = forces_logged(torch.randn(32, 128), torchitl.ErrorEntropyLoss(4.0))
    assert logged["force_max"] == logged["potential"] == 0 < logged["entropy"]


def test_correntropy_reaches_out_from_zero():
    errors = torch.tensor([[0.0], [2.0], [4.0], [5.0]])
    assert forces_logged(errors, torchitl.CorrentropyLoss(1.0))["out_of_reach"] == 0.5


def test_a_diverged_run_logs_nan():
    assert math.isnan(forces_logged(torch.full((8, 1), torch.nan), torchitl.MEELoss())["entropy"])


def test_errors_that_are_not_finite_are_counted_over_the_whole_epoch():
    errors = 0.1 * torch.randn(256, 1)
    errors[[0, 1, 250]] = torch.tensor([[torch.nan], [torch.inf], [torch.nan]])
    logged = forces_logged(errors, torchitl.ErrorEntropyLoss(1.0), max_samples=64)
    assert logged["not_finite"] == pytest.approx(3 / 256)
    assert logged["out_of_reach"] == pytest.approx(1 / 64)


def von_neumann(*grams):
    values = np.linalg.eigvalsh(np.prod(grams, 0) / len(grams[0]))
    return -sum(value * math.log(value) for value in values if value > 1e-12)


def gram(points, sigma):
    points = points.detach().double().flatten(1)
    return (-(torch.cdist(points, points) ** 2) / (2 * sigma**2)).exp().numpy()


@pytest.mark.parametrize("labels", [False, True])
def test_the_plane_is_that_of_the_epochs_last_samples(labels):
    x, y = runs.samples(257)
    y = (y > runs.OFFSET).long() + 10**9 if labels else y
    model = nn.Sequential(nn.Linear(3, 6), nn.ReLU(inplace=True), nn.Linear(6, 1))
    plane = InformationPlane(["model.0"], sigma=0.8, max_samples=50)
    trainer = runs.trainer(plane)
    module, seen = runs.own_module(model, lr=0), []
    module.on_train_batch_start = lambda batch, _: seen.append(batch)
    trainer.fit(module, DataLoader(TensorDataset(x, y), 32, shuffle=True))

    x, y = map(torch.cat, zip(*seen, strict=True))
    of_x, of_t = gram(x[-50:], 0.8), gram(model[0](x[-50:]), 0.8)
    of_y = (y[-50:] == y[-50:].T).numpy() if labels else gram(y[-50:], 0.8)
    expected = {
        "entropy": von_neumann(of_t),
        "input_information": von_neumann(of_x) + von_neumann(of_t) - von_neumann(of_x, of_t),
        "target_information": von_neumann(of_y) + von_neumann(of_t) - von_neumann(of_y, of_t),
    }
    assert plane.history["model.0"]["epoch"] == [0, 1]
    for key, value in expected.items():
        assert plane.history["model.0"][key][-1] == pytest.approx(value, abs=2e-4)
        assert trainer.callback_metrics[f"plane/model.0/{key}"] == pytest.approx(value, abs=2e-4)


@pytest.mark.parametrize(("batch_size", "is_stream"), [(1, False), (16, True), (400, False)])
def test_the_plane_sees_every_class_of_sorted_data(batch_size, is_stream):
    labels = torch.arange(1024) // 256
    module = runs.own_module(nn.Sequential(nn.Identity(), nn.Linear(1, 1)), lr=0)
    batches = runs.loader(100.0 * labels[:, None], labels[:, None], batch_size=batch_size)
    plane = InformationPlane("model.0", sigma=1.0)
    runs.trainer(plane, max_epochs=1).fit(module, (b for b in batches) if is_stream else batches)
    assert plane.history["model.0"]["target_information"] == pytest.approx([math.log(4)], abs=0.03)


def test_the_plane_takes_dicts_of_sequences_and_layers_that_return_tuples():
    module = runs.own_module(nn.GRU(2, 3, batch_first=True))
    module.training_step = lambda batch: module(batch["signal"])[0].sum()
    batches = [
        {"signal": torch.randn(8, length, 2), "label": torch.arange(8) % 2} for length in (3, 5)
    ]
    plane = InformationPlane("model", input_key="signal", target_key="label")
    runs.trainer(plane).fit(module, DataLoader(batches, None))
    assert 0 < plane.history["model"]["target_information"][0] < math.log(2)
    with pytest.raises(ValueError, match=r"batch\[0\].*\['signal', 'label'\].*input_key="):
        runs.trainer(InformationPlane("model")).fit(module, DataLoader(batches, None))


def test_forces_take_batches_of_sequences_that_differ_in_length():
    module = runs.own_module(nn.Linear(1, 1), torchitl.MEELoss(0.5), lr=0)
    module.forward = lambda x: 0 * module.model(x[..., None])[..., 0]
    batches = [(torch.randn(16, length),) * 2 for length in (3, 5)]
    trainer = runs.trainer(ForceMonitor())
    trainer.fit(module, DataLoader(batches, None))
    expected = dense.quadratic_entropy(batches[-1][1].T[..., None].double(), 0.5).mean()
    assert runs.logged(trainer)["forces/entropy"] == pytest.approx(expected.item(), 1e-4)


def test_forces_come_from_every_call_of_the_loss_that_trains():
    def training_step(batch):
        x, y = batch
        loss = sum(map(module.criterion, module(x).chunk(2), y.chunk(2)))
        module.criterion(torch.zeros_like(y), 9 * y)  # a baseline, as for the log
        return loss

    module, (x, y) = runs.own_module(lr=0), runs.samples()
    module.training_step = training_step
    trainer = runs.trainer(ForceMonitor())
    trainer.fit(module, runs.loader())
    expected = dense.quadratic_entropy((y - module(x)).double(), 1.0)
    assert runs.logged(trainer)["forces/entropy"] == pytest.approx(expected.item(), 1e-5)
