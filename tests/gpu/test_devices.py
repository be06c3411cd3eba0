"""What a device would object to, and how many launches it would see, found without one."""

import functools

import pytest
import torch

import torchitl
from scripts.benchmarks import snippets
from scripts.benchmarks.counts import count, meta
from tests.contract.checks import converted
from tests.contract.measures import MEASURES
from tests.gpu.paths import HAS_TRITON
from torchitl import functional

needs_triton = pytest.mark.skipif(not HAS_TRITON, reason="needs Triton")
# On CUDA these raise under deterministic algorithms.
_NOT_DETERMINISTIC = {"median", "nanmedian", "histc", "put_"}
_SUMS = [each for each in MEASURES if each.kernel_sum and not each.name.startswith("matrix")]

STEPS = {
    "mee": lambda x, y: torchitl.MEELoss()(x[..., :2], y[..., :2]),
    "entropy": lambda x, y: torchitl.EntropyLoss()(x),
    "divergence": lambda x, y: functional.cs_divergence(x, y, "silverman"),
    "information": lambda x, y: torchitl.MutualInformationLoss()(x, y),
}


def _counts(name, shape, *options, **keywords):
    return count(lambda: STEPS[name](meta(*shape), meta(*shape)), *options, **keywords)


def _assert_never_waits(counts):
    assert not counts.waits
    assert not counts.uploads  # a copy from the host waits too, and breaks a graph's capture
    assert not {name for name, *_ in counts.launches} & _NOT_DETERMINISTIC


@pytest.mark.parametrize("measure", _SUMS, ids=str)
def test_every_small_sum_works_without_float64_and_without_waiting(measure):
    for sigma in (0.7, torch.ones(3)):
        arguments = converted(
            measure.arguments(3, sigma=sigma, weighted=True), torch.float32, "meta"
        )
        for each in arguments.values():
            if isinstance(each, torch.Tensor) and each.is_floating_point():
                each.requires_grad_()
        counts = count(functools.partial(measure, **arguments), float64=False, captured=True)
        assert torch.float64 not in counts.dtypes
        _assert_never_waits(counts)


@pytest.mark.parametrize("name", STEPS)
@pytest.mark.parametrize("shape", [(10_000, 1), (2048, 512)])
def test_large_sums_need_no_float64_and_bounded_memory(name, shape):
    counts = _counts(name, shape, float64=False)
    assert torch.float64 not in counts.dtypes
    assert counts.largest <= 2**27


@pytest.mark.parametrize(
    ("backend", "shape"),
    [("torch", (200, 30)), pytest.param("triton", (2000, 512), marks=needs_triton)],
)
def test_matrix_entropies_of_whole_order_never_wait(backend, shape):
    _assert_never_waits(
        count(lambda: functional.matrix_entropy(meta(*shape), 1.0, alpha=3), backend)
    )


@needs_triton
@pytest.mark.parametrize("name", STEPS)
@pytest.mark.parametrize("shape", [(256, 1), (10**6, 1), (10**5, 3), (64, 64), (20_000, 512)])
def test_triton_never_waits_and_needs_linear_memory(name, shape):
    counts = _counts(name, shape, "triton")
    _assert_never_waits(counts)
    assert counts.largest <= 2**27 + 256 * shape[0] * shape[1]


@needs_triton
@pytest.mark.parametrize("shape", [(256,), (1024, 3), (8, 96, 7)])
@pytest.mark.parametrize("weighted", [False, True])
def test_launches_of_mee_in_triton(shape, weighted):
    target = meta(*shape).detach()
    weights = target if weighted else None
    counts = count(lambda: torchitl.MEELoss()(meta(*shape), target, weights=weights), "triton")
    assert len(counts.launches) <= 8


@needs_triton
@pytest.mark.parametrize("shape", [(32, 1), (256, 16), (200, 384)])
@pytest.mark.parametrize("name", snippets.MODULES)
def test_launches_of_a_module_at_its_default_width_in_triton(name, shape):
    module, _, sets = snippets.MODULES[name]
    # Against a fixed target, a divergence takes the target's width too.
    inputs = [meta(*shape), meta(*shape).requires_grad_("Divergence" in name)][:sets]
    assert len(count(lambda: module()(*inputs), "triton").launches) <= 20


@pytest.mark.parametrize("shape", [(32, 1), (200, 384), (2048, 64), (4096, 1), (4096, 2048)])
@pytest.mark.parametrize("name", snippets.MODULES)
def test_torch_costs_little_more_than_the_snippet(name, shape):
    module, snippet, sets = snippets.MODULES[name]
    ours, dense = (
        count(lambda step=step: step(*(meta(*shape) for _ in range(sets))))
        for step in (module(1.0), functools.partial(snippet, sigma=1.0))
    )
    assert ours.microseconds <= 1.5 * dense.microseconds


@pytest.mark.parametrize(("captured", "launches", "waits"), [(False, 5, 1), (True, 95, 0)])
def test_the_default_width_in_torch(captured, launches, waits):
    counts = count(lambda: torchitl.bandwidth.robust_rms(meta(200, 384)), captured=captured)
    assert len(counts.launches) <= launches
    assert counts.waits == waits


def test_linear_cka_takes_no_product_in_tf32():
    torch.set_float32_matmul_precision("high")
    try:
        counts = count(lambda: functional.cka(meta(200, 64), meta(200, 64)))
    finally:
        torch.set_float32_matmul_precision("highest")
    assert {size for name, size, _ in counts.launches if name == "mm"} == {8 * 64 * (400 + 64)}


@pytest.mark.parametrize("float64", [True, False])
@pytest.mark.parametrize(("size", "most"), [(256, 4), (1024, 4), (12_000, 0.3)])
def test_cost_of_mee_in_torch(size, most, float64):
    ours, dense = (
        count(lambda loss=loss: loss(meta(size), meta(size).detach()), float64=float64)
        for loss in (torchitl.MEELoss(), snippets.error_entropy)
    )
    assert ours.microseconds <= most * dense.microseconds
