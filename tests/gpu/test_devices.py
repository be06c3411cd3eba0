"""What a device would object to, found without one.

Meta tensors have no values, so reading one back raises. Like Apple's, the meta device counts as
having no float64.
"""

from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests import dense
from tests.contract.checks import assert_near, converted, value_and_gradients
from tests.contract.measures import MEASURES
from tests.gpu.paths import HAS_TRITON
from torchitl import MEELoss, functional, use_backend
from torchitl._core import devices, thresholds
from torchitl.kernels import backends
from torchitl.kernels.torch import tiled

aten = torch.ops.aten
# On CUDA these raise under deterministic algorithms.
_NOT_DETERMINISTIC = {aten.median.dim, aten.nanmedian.dim, aten.histc.default, aten.put_.default}
_SUMS = [each for each in MEASURES if each.kernel_sum and not each.name.startswith("matrix")]


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.operators, self.dtypes, self.uploads, self.largest = set(), set(), [], 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        inputs, outputs = (
            [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]
            for tree in (args, result)
        )
        self.operators.add(operator)
        self.dtypes |= {each.dtype for each in outputs}
        self.largest = max([self.largest, *(each.untyped_storage().nbytes() for each in outputs)])
        from_host = operator is aten.lift_fresh.default or any(
            each.is_cpu and (each.ndim or operator is aten._to_copy.default) for each in inputs
        )
        if from_host and any(each.is_meta for each in outputs):
            self.uploads.append(operator)
        return result


def _record(function, **arguments):
    """Forward and backward, on the meta device."""
    arguments = converted(arguments, torch.float32, "meta")
    for each in arguments.values():
        if isinstance(each, torch.Tensor) and each.is_floating_point():
            each.requires_grad_()
    with Recorder() as recorder:
        function(**arguments).sum().backward()
    return recorder


def _assert_never_waits(recorder):
    assert not recorder.uploads  # a copy from the host waits too, and breaks a graph's capture
    assert not recorder.operators & _NOT_DETERMINISTIC


@pytest.fixture
def with_float64(monkeypatch):
    monkeypatch.setattr(devices, "_HAVE_FLOAT64", ("cpu", "meta"))


def _of_size(name, shape):
    x, y = torch.empty(2, *shape, device="meta")
    if name == "mee":
        return _record(MEELoss(), input=x[..., :2], target=y[..., :2])
    if name == "entropy":
        return _record(functional.quadratic_entropy, x=x, sigma="median")
    return _record(functional.cs_divergence, x=x, y=y, sigma="silverman")


@pytest.mark.parametrize("measure", _SUMS, ids=str)
def test_every_sum_works_without_float64_and_without_waiting(measure):
    for sigma in (0.7, torch.ones(3)):
        recorder = _record(measure, **measure.arguments(3, sigma=sigma, weighted=True))
        assert torch.float64 not in recorder.dtypes
        _assert_never_waits(recorder)


@pytest.mark.parametrize("name", ["mee", "entropy", "divergence"])
@pytest.mark.parametrize("shape", [(40_000, 1), (2048, 512)])
def test_large_sums_need_no_float64(name, shape):
    assert torch.float64 not in _of_size(name, shape).dtypes


def test_float32_alone_serves_sets_that_do_not_overlap(monkeypatch):
    monkeypatch.setattr(devices, "_HAVE_FLOAT64", ())
    arguments = {"x": torch.randn(50, 5), "y": 3 + torch.randn(40, 5), "sigma": 0.75}
    expected, gradients = value_and_gradients(
        dense.cs_divergence, converted(arguments, torch.float64)
    )
    with use_backend("torch"):
        value, found = value_and_gradients(functional.cs_divergence, arguments)
    assert_near(value, expected, 1e-5)
    assert_near(found["y"], gradients["y"], 1e-5)


@pytest.mark.usefixtures("with_float64")
@pytest.mark.parametrize("name", ["mee", "entropy", "divergence"])
@pytest.mark.parametrize("shape", [(8192, 1), (2048, 64), (512, 1024), (1024, 256, 3)])
def test_torch_never_waits_at_usual_sizes(name, shape):
    if name == "mee" and len(shape) == 3:
        shape = shape[1:]
    _assert_never_waits(_of_size(name, shape))


@pytest.mark.skipif(not HAS_TRITON, reason="needs Triton")
@pytest.mark.usefixtures("with_float64")
@pytest.mark.parametrize("name", ["mee", "entropy", "divergence"])
@pytest.mark.parametrize("shape", [(256, 1), (10**6, 1), (10**5, 3), (64, 64), (10**5, 512)])
def test_triton_never_waits_and_needs_linear_memory(name, shape):
    from torchitl.kernels.triton.backend import BACKEND

    with (
        mock.patch.dict(backends._serving, {("triton", torch.device("meta")): BACKEND}),
        mock.patch("triton.runtime.KernelInterface.__getitem__") as launches,
        mock.patch("triton.runtime.interpreter.InterpretedFunction.__getitem__", launches),
        use_backend("triton"),
    ):
        recorder = _of_size(name, shape)
    assert launches.called
    _assert_never_waits(recorder)
    assert recorder.largest <= 2**26 + 128 * shape[0] * shape[1]


def test_the_torch_series_takes_heavy_tailed_errors_without_a_tile():
    target = torch.randn(200_000).double()
    arguments = {"input": target + torch.empty_like(target).cauchy_(), "target": target}
    arguments["input"][:3] = 1e12
    expected, gradients = value_and_gradients(functional.mee_loss, arguments)
    with use_backend("torch"), mock.patch.object(tiled, "Differences", side_effect=AssertionError):
        value, found = value_and_gradients(functional.mee_loss, arguments)
    assert_near(value, expected, 1e-10)
    assert_near(found["input"], gradients["input"], 1e-10)


@pytest.mark.parametrize("spacing", [9.0, 0.01], ids=["scattered", "one faint row"])
def test_the_torch_series_gives_way_where_it_would_be_inexact(spacing):
    x = spacing * torch.arange(2.0 * thresholds.LINE_MIN_PARTNERS["cpu"]).double()[:, None]
    arguments = {"x": x, "sigma": 1.0, "at": torch.cat([x, x[:1] - 50]) + 0.5}
    expected, gradients = value_and_gradients(dense.parzen_log_density, arguments)
    with use_backend("torch"):
        value, found = value_and_gradients(functional.parzen_log_density, arguments)
    assert_near(value, expected, 1e-10)
    assert_near(found["x"], gradients["x"], 1e-10)
