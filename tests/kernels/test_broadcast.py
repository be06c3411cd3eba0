"""One set against a batch of sets."""

import math
from unittest import mock

import pytest
import torch

from torchitl import functional as F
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
