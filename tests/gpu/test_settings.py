"""Torch's global settings, half precision and CUDA graphs, on every path that a device takes."""

import pytest
import torch

from tests.contract.checks import (
    assert_matches_reference,
    assert_near,
    converted,
    value_and_gradients,
)
from tests.contract.measures import MEASURES
from tests.gpu.paths import DEVICE, RUNS_TRITON, TORCH_PATHS, TRITON_PATHS
from torchitl import functional, use_backend

needs_cuda = pytest.mark.skipif(DEVICE != "cuda", reason="needs CUDA")
BACKENDS = ["torch"] + ["triton"] * RUNS_TRITON


@pytest.fixture(params=["quadratic_entropy", "cs_divergence", "mee_loss"])
def core(request):
    return next(measure for measure in MEASURES if measure.name == request.param)


@pytest.fixture(params=TORCH_PATHS + TRITON_PATHS * RUNS_TRITON, ids=lambda path: path.name)
def path(request):
    with request.param.forced():
        yield request.param


def _arguments(core, path):
    return core.arguments(path.dimensions[-1] if core.per_set else 1, weighted=True)


def _flat(value, gradients):
    return torch.cat([value.flatten(), *(each.flatten() for each in gradients.values())])


def test_tf32_and_autocast_change_nothing(core, path):
    previous = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.autocast(DEVICE, torch.float16):
            assert_matches_reference(core, _arguments(core, path), torch.float32, DEVICE)
    finally:
        torch.set_float32_matmul_precision(previous)


@pytest.mark.parametrize("half", [torch.float16, torch.bfloat16])
def test_half_precision_is_worked_in_float32(core, path, half):
    arguments = converted(_arguments(core, path), half, DEVICE)
    value, gradients = value_and_gradients(core, arguments)
    expected = core.reference(**converted(arguments, torch.float64))
    torch.testing.assert_close(value.cpu(), expected.float(), rtol=1e-5, atol=1e-5)
    assert all(each.dtype == half and each.isfinite().all() for each in gradients.values())


@pytest.mark.usefixtures("deterministic")
def test_results_repeat_exactly(core, path):
    arguments = converted(_arguments(core, path), torch.float32, DEVICE)
    first, second = (_flat(*value_and_gradients(core, arguments)) for _ in range(2))
    assert torch.equal(first, second)


def _step(x, y):
    """Value and gradient of the core measures, with a rule, a number and the loss's own width."""
    x = x.detach().requires_grad_()
    value = (
        functional.quadratic_entropy(x, "median").sum()
        + functional.cs_divergence(x, y, 0.5 * x.shape[-1] ** 0.5).sum()
        + functional.mee_loss(x[..., :2], y[..., :2])
    )
    return _flat(value.detach(), {"x": torch.autograd.grad(value, x)[0]})


USUAL_SHAPES = [(4096, 1), (4096, 3), (32, 256, 2), (1024, 64), (256, 512)]
ON_CUDA = [(backend, shape) for backend in BACKENDS for shape in USUAL_SHAPES]
ON_CUDA += [("triton", (100_000, 1)), ("triton", (4096, 512))] * RUNS_TRITON


@needs_cuda
@pytest.mark.parametrize("shape", [shape for name, shape in ON_CUDA if name == "triton"], ids=str)
def test_triton_never_waits(shape):
    x, y = torch.randn(2, *shape, device="cuda")
    with use_backend("triton"):
        _step(x, y)
        torch.cuda.set_sync_debug_mode("error")
        try:
            result = _step(x, y)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert result.isfinite().all()


@needs_cuda
@pytest.mark.parametrize(("backend", "shape"), ON_CUDA, ids=str)
def test_a_cuda_graph_follows_new_data(backend, shape):
    x, y = torch.randn(2, *shape, device="cuda")
    graph, side = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    with use_backend(backend):
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            _step(x, y)
        torch.cuda.current_stream().wait_stream(side)
        with torch.cuda.graph(graph):
            replayed = _step(x, y)
        y.normal_().add_(30)  # the cross term is now faint, which the capture never saw
        graph.replay()
        torch.testing.assert_close(replayed, _step(x, y))


@needs_cuda
@pytest.mark.usefixtures("deterministic")
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    "shape", [(1_000_003, 1), (20_011, 3), (5003, 16), (4099, 64), (2053, 512), (1024, 256, 2)]
)
def test_large_jobs_repeat_and_agree_with_the_cpu(backend, shape):
    """The CPU's back end is the oracle here, as these sizes are beyond a dense one."""

    def measures(x):
        entropy = functional.quadratic_entropy(x, 0.3 * shape[-1] ** 0.5).mean()
        return entropy + functional.mee_loss(x[..., 0], x[..., -1].detach() ** 3, output_dim=None)

    x = torch.randn(shape)
    expected, gradients = value_and_gradients(measures, {"x": x.double()})
    with use_backend(backend):
        runs = [value_and_gradients(measures, {"x": x.cuda()}) for _ in range(2)]
    assert torch.equal(_flat(*runs[0]), _flat(*runs[1]))
    assert_near(runs[0][0], expected, 1e-5)
    assert_near(runs[0][1]["x"], gradients["x"], 1e-5)
