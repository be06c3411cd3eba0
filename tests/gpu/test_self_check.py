"""Under "auto" a Triton path must prove itself. Faults are planted in its launches."""

import contextlib
import math
import warnings

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from tests.gpu.paths import DEVICE, RUNS_TRITON, TRITON_PATHS, WIDE_TILES

if not RUNS_TRITON:
    pytest.skip("needs CUDA or TRITON_INTERPRET=1", allow_module_level=True)

import triton

import torchitl
from tests.contract.checks import assert_near, value_and_gradients
from torchitl import functional
from torchitl.kernels import backends
from torchitl.kernels.triton import launch, self_check

PATHS = {path.name: path for path in TRITON_PATHS}


def _divergence(x):
    return functional.cs_divergence(x[:20], x[20:] + 30, 0.6 * x.shape[1] ** 0.5)


def _entropy(x):
    return functional.quadratic_entropy(x, 0.6 * x.shape[1] ** 0.5)


def _mee(x):
    return functional.mee_loss(x, torch.zeros_like(x))


# A kernel, an argument that it writes, and a job that reaches it.
FAULTS = [
    ("_sum_in_registers", "first", "triton-registers", _entropy),
    ("_gather", "zeroth", "triton-series", _entropy),
    ("_merge_parts", "shift", "triton-registers", _divergence),
    ("_exponents_by_differences", "panel", "triton-whole-differences", _divergence),
    ("_moments_by_differences", "first", "triton-differences", _entropy),
    ("_moments_by_products", "first", "triton-products", _entropy),
    ("_scale_gradients", "first", "triton-registers", _entropy),
    ("_width_gradient_stages", "gradient", "triton-registers", torchitl.EntropyLoss()),
    ("_pair_slopes", "terms", "triton-whole-differences", lambda x: functional.mmd(x, x**2, 1.0)),
    ("_sum_joint_rows", "sums", "triton-whole-differences", lambda x: functional.hsic(x, x, 1.0)),
    ("_error_gradients", "slopes", "triton-registers", _mee),
]


@pytest.fixture(autouse=True)
def _new_process(monkeypatch):
    monkeypatch.setattr(self_check, "_proven", set())
    monkeypatch.setattr(backends, "_serving", {})
    for target, value in WIDE_TILES.items():
        monkeypatch.setattr(target, value)
    monkeypatch.setattr(backends, "preferred", lambda device: "triton")


def _after_each_launch(monkeypatch, action):
    original = triton.runtime.KernelInterface.__getitem__

    def launcher(kernel, grid):
        def run(*arguments, **options):
            original(kernel, grid)(*arguments, **options)
            action(kernel.fn.__name__, dict(zip(kernel.arg_names, arguments, strict=False)))

        return run

    monkeypatch.setattr(triton.runtime.KernelInterface, "__getitem__", launcher)


def _run(step, x, backend):
    with torchitl.use_backend(backend):
        value, gradients = value_and_gradients(lambda x: step(x), {"x": x})
    return torch.cat([value.flatten(), gradients["x"].flatten()]).cpu()


@pytest.mark.parametrize(("kernel", "result", "path", "step"), FAULTS, ids=[f[0] for f in FAULTS])
def test_a_wrong_kernel_gives_way_with_one_warning(monkeypatch, kernel, result, path, step):
    _after_each_launch(
        monkeypatch,
        lambda name, found: (
            name == kernel and found[result] is not None and found[result].mul_(1.01)
        ),
    )
    x = torch.randn(41, PATHS[path].dimensions[-1], device=DEVICE)
    with PATHS[path].forced():
        with contextlib.suppress(RuntimeError), torch.no_grad():
            step(x)  # as in a validation before training, which must not vouch for gradients
        with pytest.raises(RuntimeError, match="is off by"):
            _run(step, x, "triton")
        with pytest.warns(backends.BackendWarning, match="is off by") as caught:
            results = [_run(step, x, "auto") for _ in range(2)]
        assert sum(each.category is backends.BackendWarning for each in caught) == 1
        for found in results:
            assert_near(found, _run(step, x, "torch").double(), 1e-5)


@pytest.mark.parametrize(
    "fault",
    [triton.OutOfResources(98304, 65536, "shared memory"), OSError("no C compiler"), None],
    ids=["resources", "compiler", "NaN"],
)
def test_a_kernel_that_cannot_run_gives_way(monkeypatch, fault):
    def fail(name, found):
        if fault:
            raise fault
        found["zeroth"].fill_(math.nan)

    _after_each_launch(monkeypatch, lambda name, found: "zeroth" in found and fail(name, found))
    x = torch.randn(41, 3, device=DEVICE)
    with pytest.warns(backends.BackendWarning, match="shared memory|C compiler|off by nan"):
        assert_near(_run(_entropy, x, "auto"), _run(_entropy, x, "torch").double(), 1e-5)


def test_a_wrong_transposed_pass_is_noticed(monkeypatch):
    _after_each_launch(
        monkeypatch,
        lambda name, found: (
            name == "_moments_by_differences"
            and not found["terms"].is_contiguous()
            and found["first"].mul_(1.01)
        ),
    )
    x = torch.randn(41, 3, device=DEVICE)
    with (
        PATHS["triton-whole-differences"].forced(),
        pytest.raises(RuntimeError, match="transposed"),
    ):
        _run(lambda x: functional.cross_information_potential(x, x**2, 1.0), x, "triton")


def test_the_case_stays_small_in_many_dimensions():
    x = torch.empty(1, 3 * 512 * 512 + 7)
    points, width = self_check.points_and_width(x, x)
    assert points.shape[-1] == width.shape[-1] == 519


def test_the_check_runs_once_and_draws_no_random_number(monkeypatch):
    launches = []
    _after_each_launch(monkeypatch, lambda name, _: launches.append(name))
    x = torch.randn(41, 3, device=DEVICE)
    generators = [torch.default_generator, *torch.cuda.default_generators]
    before = [each.get_state() for each in generators]
    counts = []
    for _ in range(3):
        launches.clear()
        _run(torchitl.EntropyLoss(), x, "auto")
        counts.append(len(launches))
    assert counts[0] > counts[1] == counts[2] > 0
    assert all(map(torch.equal, before, (each.get_state() for each in generators)))


@pytest.mark.parametrize(
    "wrap",
    [
        lambda step: lambda x: checkpoint(step, x, use_reentrant=False),
        lambda step: torch.autocast(DEVICE, torch.bfloat16)(step),
    ],
    ids=["checkpoint", "autocast"],
)
def test_the_first_call_may_come_in_any_mode(wrap):
    x, step = torch.randn(41, 3, device=DEVICE), lambda x: torchitl.EntropyLoss()(x) + _mee(x)
    assert_near(_run(wrap(step), x, "auto"), _run(step, x, "torch").double(), 1e-5)


def test_no_check_runs_inside_a_capture(monkeypatch):
    launches = []
    _after_each_launch(monkeypatch, lambda name, _: launches.append(name))
    x = torch.randn(41, 3, device=DEVICE)
    with monkeypatch.context() as capture, warnings.catch_warnings(action="error"):
        capture.setattr(self_check, "can_synchronise", lambda tensor: False)
        assert_near(_run(_entropy, x, "auto"), _run(_entropy, x, "torch").double(), 1e-5)
        with pytest.raises(RuntimeError, match="once before the capture"):
            _run(_entropy, x, "triton")
    assert not launches
    _run(_entropy, x, "auto")
    assert launches


@pytest.mark.parametrize(("capability", "hip"), [((7, 5), None), ((9, 4), "6.4")])
def test_an_old_card_and_rocm_are_refused_by_name(monkeypatch, capability, hip):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    monkeypatch.setattr(torch.version, "hip", hip)
    with pytest.raises(RuntimeError, match="NVIDIA cards from sm_80 on"):
        launch.check_device(torch.device("cuda"))
