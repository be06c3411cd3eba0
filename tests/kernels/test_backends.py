"""The choice of back end, and what happens when one fails."""

import subprocess
import sys
import textwrap
from unittest import mock

import pytest
import torch

import torchitl
from tests import dense
from torchitl import functional as F
from torchitl.kernels import backends
from torchitl.kernels.interface import Backend
from torchitl.kernels.numba.two_pass import small_sets
from torchitl.kernels.torch import tiled


def test_the_back_end_holds_for_the_backward_pass_and_then_ends():
    x = torch.randn(50, requires_grad=True)
    compiled = torch.compile(F.renyi_entropy, fullgraph=True, backend="aot_eager")
    for entropy in (F.renyi_entropy, compiled):
        kernel = small_sets._fill_fields
        with mock.patch.object(small_sets, "_fill_fields", wraps=kernel) as numba:
            with torchitl.use_backend("torch"):
                value = entropy(x, 1.0, alpha=1)
            value.backward()
            assert not numba.called
            entropy(x, 1.0, alpha=1).backward()
            assert numba.called


def test_a_back_end_that_cannot_serve_raises():
    with pytest.raises(ValueError, match="'keops'"), torchitl.use_backend("keops"):
        pass
    with torchitl.use_backend("numba"), pytest.raises(RuntimeError, match="takes CPU tensors"):
        F.quadratic_entropy(torch.zeros(3, device="meta"), 1.0)


def _fail(*_):
    raise RuntimeError("planted")


def _fails_on_columns(pairs, need):
    return tiled.moments(pairs, need) if pairs.weights is None else _fail()


BROKEN = {
    "check": Backend("numba", tiled.moments, check=_fail),
    "forward": Backend("numba", _fail),
    "backward": Backend("numba", _fails_on_columns),
}


@pytest.fixture
def install(monkeypatch):
    """Puts a back end in numba's place."""
    monkeypatch.setattr(backends, "_serving", {})
    return lambda backend: monkeypatch.setattr("torchitl.kernels.numba.backend.BACKEND", backend)


def _gradient(function, x):
    return torch.autograd.grad(function(x, 1.0, alpha=1), x)[0]


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("stage", BROKEN)
def test_a_back_end_that_fails_gives_way_with_one_warning(stage, compiled, install):
    torch.compiler.reset()
    x, entropy = torch.randn(30, 2, requires_grad=True), F.renyi_entropy
    expected = _gradient(dense.renyi_entropy, x)
    install(BROKEN[stage])
    with torchitl.use_backend("numba"), pytest.raises(RuntimeError, match="planted"):
        _gradient(entropy, x)
    if compiled:
        entropy = torch.compile(entropy, fullgraph=True, backend="aot_eager")
    with pytest.warns(backends.BackendWarning, match="numba .* on cpu.*planted") as caught:
        found = [_gradient(entropy, x) for _ in range(2)]
    assert [each.category for each in caught].count(backends.BackendWarning) == 1
    torch.testing.assert_close(found, [expected] * 2)


def test_a_lack_of_memory_is_no_reason_to_give_way(install):
    install(Backend("numba", mock.Mock(side_effect=MemoryError)))
    with pytest.raises(MemoryError):
        F.quadratic_entropy(torch.zeros(3), 1.0)


def test_an_error_that_torch_shares_is_no_reason_to_give_way(install):
    install(BROKEN["forward"])
    with mock.patch.object(tiled, "Differences", side_effect=ValueError), pytest.raises(ValueError):  # noqa: PT011
        F.quadratic_entropy(torch.zeros(3), 1.0)
    assert backends.serving("auto", torch.device("cpu")) is BROKEN["forward"]


_ONE_WARNING = """
    import sys, warnings
    with warnings.catch_warnings(record=True) as caught:
        {damage}
        import torchitl
        x = torch.tensor([0, 0.5, 3], requires_grad=True)
        for _ in range(2):
            value = torchitl.functional.quadratic_entropy(x, 1.0)
            (gradient,) = torch.autograd.grad(value, x)
            for loss in torchitl.MEELoss(), torchitl.CSDivergenceLoss():
                loss(x, torch.ones(3).cumsum(0)).backward()
            for rule in torchitl.bandwidth.RULES:
                torchitl.EntropyLoss(rule)(x).backward()
    count = sum("torchitl" in str(each.message) for each in caught)
    print(f"{{value:.4f}} {{gradient[0]:.4f}}", count)
"""


@pytest.mark.parametrize(
    "damage",
    [
        "sys.modules['numba'] = None",
        pytest.param(
            "import numba.np.arrayobj as module; del module.populate_array", marks=pytest.mark.slow
        ),
        pytest.param("del torch._C._functorch.is_legacy_batchedtensor", marks=pytest.mark.slow),
        pytest.param(
            "del torch._C._autograd._top_saved_tensors_default_hooks", marks=pytest.mark.slow
        ),
    ],
)
def test_a_missing_library_or_private_name_costs_one_warning(damage):
    code = "import torch\n" + textwrap.dedent(_ONE_WARNING.format(damage=damage))
    process = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert process.stdout == "1.7564 -0.1427 1\n", process.stderr
