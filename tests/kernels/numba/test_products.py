"""Wide points on the CPU: products where they are exact, and differences elsewhere."""

from unittest import mock

import pytest
import torch

from tests.contract.checks import assert_matches_reference
from tests.contract.measures import Measure, W
from tests.paths import AS_IF_LARGE
from torchitl._core import thresholds
from torchitl.kernels.numba.direct import sums
from torchitl.kernels.numba.simd.lanes import REGISTER_BYTES

DRAWS = {
    "normal": (torch.randn, True),
    "off centre": (lambda *shape: torch.randn(shape) + 1e4, True),
    "spread out": (lambda *shape: 6 * torch.randn(shape), False),
    "tight clusters": (
        lambda *shape: torch.randint(2, (shape[0], 1)) * 4.0 + torch.randn(shape) / 1000,
        False,
    ),
}


@pytest.mark.skipif(REGISTER_BYTES not in thresholds.PRODUCTS_MIN_DIMENSIONS, reason="no products")
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize(("draw", "by_products"), DRAWS.values(), ids=DRAWS)
def test_exact_in_float32(draw, by_products, weighted, monkeypatch):
    for name, value in (AS_IF_LARGE | {"PRODUCTS_MIN_POINTS": 1}).items():
        monkeypatch.setattr(thresholds, name, value)
    measure = Measure("quadratic_entropy", {"x": 41}, W, terms=1)
    arguments = measure.arguments(451, (), torch.tensor(11.0).double(), weighted, draw=draw)
    with mock.patch.object(sums, "add_moments", wraps=sums.add_moments) as differences:
        assert_matches_reference(measure, arguments, torch.float32)
    assert differences.called != by_products
