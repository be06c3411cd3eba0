"""A target of weight 0 counts for nothing, and a weight of 2 as two samples."""

import numpy as np
import pytest
import torch
from torch import nn

import torchitl
from tests import dense
from tests.lightning import runs
from torchitl.lightning import BiasCorrection, ForceMonitor, InformationPlane, MEERegressor


def with_gaps(outputs, filler, count=128):
    """Errors for a network that predicts 0, with weights of 0, 1 and 2."""
    errors = torch.randn(count, outputs)
    weights = torch.randint(3, errors.shape)
    errors += 3 * (weights == 2)
    return torch.zeros(count, 3), errors.where(weights > 0, filler), weights


def fit(callback, data, loss=None, shuffle=False):
    model = nn.Linear(3, data[1].shape[1])
    nn.init.zeros_(model.bias)
    module, trainer = MEERegressor(model, loss), runs.trainer(callback, max_epochs=1)
    module.configure_optimizers = lambda: torch.optim.SGD(module.parameters(), lr=0)
    trainer.fit(module, runs.loader(*data, batch_size=64, shuffle=shuffle))
    return model.bias.detach(), runs.logged(trainer)


@pytest.mark.parametrize("filler", [torch.nan, -50.0])
@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("statistic", ["mean", "median"])
def test_each_output_is_centred_on_its_weighted_errors(statistic, shuffle, filler):
    x, y, weights = with_gaps(3, filler, 64)
    weights[:, 2] = 0
    bias, _ = fit(BiasCorrection(statistic=statistic), (x, y, weights), shuffle=shuffle)
    for output in range(2):
        repeated = y[:, output].repeat_interleave(weights[:, output])
        if statistic == "mean":
            assert bias[output].item() == pytest.approx(repeated.mean().item(), abs=1e-5)
        else:
            low, high = (np.quantile(repeated, 0.5, method=end) for end in ("lower", "higher"))
            assert low <= bias[output] <= high
    assert bias[2] == 0


@pytest.mark.parametrize("filler", [torch.nan, -50.0])
@pytest.mark.parametrize("kind", ["MEELoss", "CorrentropyLoss", "ErrorEntropyLoss"])
def test_forces_are_those_of_repeated_samples(kind, filler):
    x, y, weights = with_gaps(1 if kind == "ErrorEntropyLoss" else 2, filler)
    _, logged = fit(ForceMonitor(), (x, y, weights), getattr(torchitl, kind)(2.0))
    sets = [
        own.repeat_interleave(w)[:, None].double() for own, w in zip(y.T, weights.T, strict=True)
    ]
    forces = [dense.information_forces(each, 2.0).abs() for each in sets]
    expected = {
        "entropy": np.mean([dense.quadratic_entropy(each, 2.0) for each in sets]),
        "force_mean": np.mean([each.mean() for each in forces]),
        "force_max": max(each.max().item() for each in forces),
        "out_of_reach": (torch.cat(sets).abs() > 6).double().mean().item()
        * (kind == "CorrentropyLoss"),
        "not_finite": 0,
    }
    assert {name: logged[f"forces/{name}"] for name in expected} == pytest.approx(expected, 1e-4)


@pytest.mark.parametrize(
    "loss", [torchitl.MEELoss(), torchitl.CorrentropyLoss(), nn.L1Loss()], ids=repr
)
def test_the_bandwidth_is_that_of_the_targets_with_weight(loss):
    x, y, weights = with_gaps(1, -50.0, 64)
    known = weights[:, 0] > 0
    _, masked = fit(ForceMonitor("loss"), (x, y, known), loss)
    _, dropped = fit(ForceMonitor("loss"), (x[known], y[known]), loss)
    assert masked == pytest.approx(dropped, 1e-4)


@pytest.mark.parametrize("filler", [torch.nan, -50.0])
def test_the_plane_leaves_out_samples_without_weight(filler):
    _, y, weights = with_gaps(1, filler, 64)
    x, known, results = torch.randn(64, 3), weights[:, 0] > 0, []
    for data in ((x, y, weights), (x[known], y[known])):
        torch.manual_seed(0)
        results.append(fit(InformationPlane("model"), data)[1]["plane/model/target_information"])
    assert results[0] == pytest.approx(results[1], abs=1e-4)


@pytest.mark.parametrize("callback", [BiasCorrection(), ForceMonitor()], ids=["bias", "forces"])
def test_a_mask_that_they_could_not_see_is_refused(callback):
    with pytest.raises(ValueError, match=r"reduction='none'.*weights"):
        fit(callback, with_gaps(1, 0.0)[:2], torchitl.MEELoss(reduction="none"))
