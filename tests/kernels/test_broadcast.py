"""One set against a batch of sets."""

import math
import tracemalloc
from unittest import mock

import pytest
import torch

from tests.contract.checks import assert_near
from torchitl import functional as F
from torchitl.functional import _shared_set
from torchitl.kernels.numba import schedule

MEASURES = {
    "cs": lambda batch, one: F.cs_divergence(batch, one, 1.0),
    "cs-swapped": lambda batch, one: F.cs_divergence(one, batch, torch.ones(3)),
    "mmd": lambda batch, one: F.mmd(batch, one, 1.0, unbiased=True),
    "euclidean": lambda batch, one: F.euclidean_divergence(one, batch, 1.0),
    "renyi": lambda batch, one: F.renyi_divergence(batch, one, 1.0, alpha=2),
    "density": lambda batch, one: F.parzen_log_density(one, "silverman", at=batch),
    "forces": lambda batch, one: F.information_forces(one, 1.0, at=batch),
}
each_measure = pytest.mark.parametrize("measure", MEASURES.values(), ids=MEASURES)


@each_measure
def test_the_shared_set_is_never_repeated(measure):
    with mock.patch.object(schedule, "sweep", wraps=schedule.sweep) as sweep:
        measure(torch.randn(5, 7, 3), torch.randn(100, 3))
    extents = [call.args[1] for call in sweep.call_args_list]
    assert {each.sets for each in extents if 100 in (each.rows, each.columns)} == {1}


@each_measure
def test_a_sample_that_is_not_finite_spoils_only_its_set(measure):
    batch, one = torch.randn(3, 7, 3), torch.randn(20, 3)
    clean = measure(batch, one)
    batch[1, 2, 0] = math.inf
    spoilt = measure(batch, one)
    assert spoilt[1].isnan().all()
    torch.testing.assert_close(spoilt[::2], clean[::2])


@pytest.mark.parametrize("mode", ["compile", "vmap"])
def test_compiled_and_mapped(mode):
    batch, one, measure = torch.randn(2, 3, 7, 3), torch.randn(20, 3), MEASURES["cs"]
    if mode == "vmap":
        found = torch.vmap(measure, (0, None))(batch, one)
    else:
        found = torch.compile(measure, fullgraph=True, backend="aot_eager")(batch, one)
    torch.testing.assert_close(found, measure(batch, one))


UNSHARED = {
    "cs": lambda batch, one, **w: F.cs_divergence(batch, one, "robust_rms", weights_x=w.get("of")),
    "mmd": lambda batch, one, **w: F.mmd(
        one, batch, "median", scales=(1, 2), weights_y=w.get("of")
    ),
    "density": lambda batch, one, **w: F.parzen_log_density(
        batch, 4.0, at=one, weights=w.get("of")
    ),
}
each_unshared = pytest.mark.parametrize("measure", UNSHARED.values(), ids=UNSHARED)


@each_unshared
@pytest.mark.parametrize("weights", [None, (7,), (2, 5, 7), (5, 7)], ids=str)
@pytest.mark.parametrize("order", [1, 2])
def test_sums_that_cannot_share_it_equal_one_call_for_each_set(
    measure, weights, order, monkeypatch
):
    monkeypatch.setattr(_shared_set, "_REPEATED_ELEMENTS", 3 * 60)
    batch, one = (torch.randn(s).double().requires_grad_() for s in [(2, 5, 7, 3), (20, 3)])
    weights = weights and torch.rand(weights).double()
    own = [None] * 10 if weights is None else weights.expand(2, 5, 7).flatten(0, 1)
    each = [measure(x, one, of=w) for x, w in zip(batch.flatten(0, 1), own, strict=True)]
    results = []
    for value in measure(batch, one, of=weights), torch.stack(each).unflatten(0, (2, 5)):
        gradients = torch.autograd.grad(value.sin().sum(), (batch, one), create_graph=order > 1)
        if order > 1:
            gradients = torch.autograd.grad(gradients[0].square().sum(), (batch, one))
        results.append((value, *gradients))
    for found, expected in zip(*results, strict=True):
        assert_near(found, expected, 1e-10)


@each_unshared
def test_their_memory_does_not_grow_with_the_batch_times_the_shared_set(measure):
    batch, one = (
        torch.randn(256, 2, 1024, requires_grad=True),
        torch.randn(64, 1024).requires_grad_(),
    )
    measure(batch[:8], one).sum().backward()
    tracemalloc.start()
    measure(batch, one).sum().backward()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert 0 < peak < len(batch) * one.nbytes / 4
