"""Back ends, imports, threads, processes and memory."""

import ast
import errno
import os
import shutil
import signal
import subprocess
import sys
import textwrap
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import numba
import numpy as np
import pytest
import torch
from numba.core.caching import IndexDataCacheFile
from torch.utils.data import DataLoader

import torchitl
from torchitl import functional as F
from torchitl._core import jit as _jit
from torchitl.kernels.numba import schedule

PACKAGE = Path(torchitl.__file__).parent
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc, or forks")


def start(code, cwd=None, **environment):
    command = [sys.executable, "-c", "import torch, torchitl\n" + textwrap.dedent(code)]
    return subprocess.Popen(
        command, cwd=cwd, env=os.environ | environment, stdout=subprocess.PIPE, text=True
    )


def output_of(process):
    output, _ = process.communicate(timeout=600)
    assert process.returncode == 0
    return output.strip()


def test_the_back_end_holds_for_the_backward_pass_and_then_ends():
    x = torch.randn(50, requires_grad=True)
    compiled = torch.compile(F.renyi_entropy, fullgraph=True, backend="aot_eager")
    for entropy in (F.renyi_entropy, compiled):
        with mock.patch.object(schedule, "sweep", wraps=schedule.sweep) as numba:
            with torchitl.use_backend("torch"):
                value = entropy(x, 1.0, alpha=1)
            value.backward()
            assert not numba.called
            entropy(x, 1.0, alpha=1).backward()
            assert numba.call_count == 2


def test_a_back_end_that_cannot_serve_raises():
    with pytest.raises(ValueError, match="'keops'"), torchitl.use_backend("keops"):
        pass
    with torchitl.use_backend("numba"), pytest.raises(RuntimeError, match="takes CPU tensors"):
        F.quadratic_entropy(torch.zeros(3, device="meta"), 1.0)


needs_inductor = pytest.mark.skipif(
    not shutil.which("g++") or " " in torch.__file__,
    reason="inductor needs a C++ compiler, and a path to torch without spaces",
)


@needs_inductor
def test_the_default_rule_compiles_with_inductor_on_wide_embeddings():
    torch.compiler.reset()
    x, loss = torch.randn(99, 300), torchitl.EntropyLoss()
    torch.testing.assert_close(torch.compile(loss, fullgraph=True, dynamic=False)(x), loss(x))


@needs_inductor
def test_the_normaliser_is_right_when_inductor_takes_any_dimension():
    torch.compiler.reset()
    compiled = torch.compile(F.quadratic_entropy, fullgraph=True, dynamic=True)
    for x in (torch.randn(40, 3), torch.randn(33, 4)):
        torch.testing.assert_close(compiled(x, 1.5), F.quadratic_entropy(x, 1.5))


@needs_inductor
def test_a_model_and_loss_compile_with_inductor_at_any_batch_size():
    torch.compiler.reset()
    model, loss = torch.nn.Linear(3, 2), torchitl.MEELoss()

    def step(x, y):
        return loss(model(x), y) + F.cs_divergence(model(x), y, 0.5)

    compiled = torch.compile(step, fullgraph=True, dynamic=True)
    for count in (40, 33):
        x, y = torch.randn(count, 3), torch.randn(count, 2)
        torch.testing.assert_close(
            *(torch.autograd.grad(each(x, y), model.weight) for each in (compiled, step))
        )


@pytest.mark.parametrize(
    "measure",
    [
        lambda x, sigma: F.quadratic_entropy(x, "silverman") + F.quadratic_entropy(x, "median"),
        lambda x, sigma: F.renyi_entropy(x, sigma, alpha=1, leave_one_out=True),
        lambda x, sigma: F.quadratic_entropy(x, sigma, leave_one_out=True),
        lambda x, sigma: F.cs_divergence(x, x + 1, sigma),
        lambda x, sigma: (
            F.mee_loss(x, x.detach() ** 2, sigma) + F.mee_loss(x, x.detach() ** 2, width=sigma)
        ),
        lambda x, sigma: F.mee_loss(x, x.detach() ** 2, torch.tensor(0.5)),
    ],
    ids=range(6),
)
def test_changing_sizes_and_widths_need_few_graphs(measure):
    """Past eight graphs, `fullgraph` raises."""
    torch.compiler.reset()
    compiled = torch.compile(measure, fullgraph=True, backend="aot_eager")
    for count in range(20, 100, 7):
        x = torch.randn(count, 2, requires_grad=True)
        torch.testing.assert_close(
            *(torch.autograd.grad(each(x, count / 50), x) for each in (compiled, measure))
        )


def test_import_loads_nothing_heavy():
    heavy = "numba triton scipy lightning pytorch_lightning torchmetrics matplotlib torch._dynamo"
    assert (
        output_of(start(f"import sys; print([m for m in {heavy.split()} if m in sys.modules])"))
        == "[]"
    )


def test_imports_go_one_way():
    layers = [
        ["_core"],
        ["kernels"],
        ["bandwidth"],
        ["functional"],
        ["distributed"],
        ["nn"],
        ["metrics", "plot"],
        ["lightning"],
        ["estimators"],
    ]
    level = {name: index for index, names in enumerate(layers) for name in names}
    for path in PACKAGE.rglob("*.py"):
        own = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if (
                own in level
                and isinstance(node, ast.ImportFrom)
                and node.module.startswith("torchitl")
            ):
                used = node.module.split(".")[1:2] or [alias.name for alias in node.names]
                limit = level["functional" if own == "estimators" else own]
                assert all(name == own or level.get(name, 0) <= limit for name in used), path


def _entropy_on_two_threads(x):
    torch.set_num_threads(2)
    return F.quadratic_entropy(x[0], 0.5)


@linux_only
@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_dataloader_workers(method):
    sets = list(torch.randn(2, 3000, 3))
    expected = [_entropy_on_two_threads([x]) for x in sets]  # the parent's pool now exists
    loader = DataLoader(
        sets,
        num_workers=1,
        collate_fn=_entropy_on_two_threads,
        multiprocessing_context=method,
        timeout=120,
    )
    torch.testing.assert_close(list(loader), expected)


def test_several_python_threads_each_with_its_own_back_end():
    def gradient(job):
        index, x = job
        x = x.clone().requires_grad_()
        with torchitl.use_backend("torch" if index % 4 == 0 else "auto"):
            (F.renyi_entropy(x, 0.5, alpha=1) + F.mee_loss(x, x.detach() ** 2)).backward()
        return x.grad

    jobs = list(enumerate(torch.randn(12, 1500, 2)))
    with ThreadPoolExecutor(4) as pool:
        torch.testing.assert_close(list(pool.map(gradient, jobs)), list(map(gradient, jobs)))


def test_two_processes_compile_at_once_and_a_third_uses_their_cache(tmp_path):
    code = """
        from torchitl.kernels.numba.direct.sweeps import add_moments
        value = torchitl.functional.quadratic_entropy(torch.tensor([0, 0.5, 3]), 1.0)
        print(f"{value:.5f}", sum(add_moments.stats.cache_hits.values()))
    """
    racing = [start(code, NUMBA_CACHE_DIR=str(tmp_path)) for _ in range(2)]
    assert [output_of(process).split()[0] for process in racing] == ["1.75638"] * 2
    assert output_of(start(code, NUMBA_CACHE_DIR=str(tmp_path))) == "1.75638 1"


@pytest.fixture
def define_double(tmp_path, monkeypatch):
    """Each call defines the same cached function anew, as another process would."""
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))

    def define():
        def double(values):
            return 2 * values[0]

        return _jit.jit(double)

    return define


def test_racing_processes_never_load_the_code_of_another_signature(define_double):
    first, second = define_double(), define_double()
    narrow, wide = np.full(4, 1.5, np.float32), np.full(4, 1.5)
    save_data = IndexDataCacheFile._save_data

    def overtaken(self, name, data):
        # The second process read the index before the first wrote it, and finishes before it.
        with (
            mock.patch.object(IndexDataCacheFile, "_load_index", return_value={}),
            mock.patch.object(IndexDataCacheFile, "_save_data", save_data),
        ):
            second(wide)
        save_data(self, name, data)

    with mock.patch.object(IndexDataCacheFile, "_save_data", overtaken):
        first(narrow)
    assert define_double()(wide) == 3
    mended = define_double()
    assert mended(wide) == 3
    assert sum(mended.stats.cache_hits.values()) == 1


def test_a_full_disk_costs_only_the_cache(define_double):
    with mock.patch("os.replace", side_effect=OSError(errno.ENOSPC, "No space left on device")):
        assert define_double()(np.ones(1)) == 2


@linux_only
def test_works_with_nowhere_to_cache(tmp_path):
    shutil.copytree(PACKAGE, tmp_path / "torchitl", ignore=shutil.ignore_patterns("__pycache__"))
    for folder in [path.parent for path in tmp_path.rglob("__init__.py")]:
        (folder / "__pycache__").touch()  # a file in the way stops even root
    code = "print(torchitl.__file__, f'{torchitl.MEELoss()(torch.zeros(3), torch.ones(3)):.3f}')"
    process = start(
        code, tmp_path, HOME="/dev/null", XDG_CACHE_HOME="/dev/null", NUMBA_CACHE_DIR=""
    )
    assert output_of(process) == f"{tmp_path}/torchitl/__init__.py 1.000"


@linux_only
def test_ctrl_c_ends_a_sum_that_would_take_an_hour():
    process = start("""
        import signal
        signal.signal(signal.SIGINT, signal.default_int_handler)
        entropy, x = torchitl.functional.quadratic_entropy, torch.randn(2_000_000, 8)
        expected = entropy(x[:3000], 2.0)
        try:
            print("summing", flush=True)
            entropy(x, 2.0)
        except KeyboardInterrupt:
            print(bool(entropy(x[:3000], 2.0) == expected))
    """)
    try:
        assert process.stdout.readline() == "summing\n"
        time.sleep(1)
        process.send_signal(signal.SIGINT)
        assert process.communicate(timeout=120)[0] == "True\n"
    finally:
        process.kill()


_MEGABYTES = """
        def megabytes(field):
            lines = open("/proc/self/status").read().splitlines()
            return next(int(line.split()[1]) / 1024 for line in lines if line.startswith(field))
"""


@linux_only
@pytest.mark.parametrize(("name", "count"), [("torch", 12_000), ("numba", 50_000)])
def test_memory_is_linear(name, count):
    code = f"""
        with torchitl.use_backend({name!r}):
            for count in (300, {count}):
                before, x = megabytes("VmHWM"), torch.randn(count, 3, requires_grad=True)
                torchitl.functional.quadratic_entropy(x, 1.0).backward()
        print(megabytes("VmHWM") - before)
    """
    assert float(output_of(start(_MEGABYTES + code))) < 50  # one N x N matrix takes 550


@linux_only
@pytest.mark.parametrize(
    "call",
    [
        "F.quadratic_entropy(wide, 'median').sum()",
        "F.mee_loss(long, torch.empty_like(long).cauchy_())",
        "F.cs_mutual_information(long, torch.arange(len(long)) % 50, 0.3, discrete_y=True)",
    ],
    ids=["a rule on a wide batch", "ten million errors", "labels"],
)
def test_ten_times_the_usual_size_under_a_memory_cap(call):
    code = f"""
        import resource
        torch.set_num_threads(1)
        F = torchitl.functional
        for scale in (1000, 1):  # the first round compiles
            wide = torch.randn(200 // scale + 1, 70, 1000, requires_grad=True)
            long = torch.randn({10**7 if "mee" in call else 10**6} // scale, requires_grad=True)
            if scale == 1:
                cap = int(megabytes("VmData") + 1000) * 2**20
                resource.setrlimit(resource.RLIMIT_DATA, (cap, cap))
            value = {call}
            value.backward()
        print(bool(value.isfinite()))
    """
    assert output_of(start(_MEGABYTES + code)) == "True"


@linux_only
def test_memory_stays_flat_over_50_000_steps():
    code = """
        torch.set_num_threads(1)
        line, loss = torch.nn.Linear(1, 1), torchitl.MEELoss()
        optimiser = torch.optim.SGD(line.parameters(), 0.01)
        for step in range(51_000):
            before = megabytes("VmRSS") if step == 1000 else before if step else 0
            x = torch.randn(32 + step % 600, 1)
            optimiser.zero_grad()
            value = loss(line(x), x + torch.empty_like(x).cauchy_())
            if step % 5 == 0:
                value = value + torchitl.functional.cs_divergence(line(x), x, 1.0)
            value.backward()
            optimiser.step()
        print(megabytes("VmRSS") - before)
    """
    assert float(output_of(start(_MEGABYTES + code))) < 10


@pytest.mark.parametrize("features", [{"avx": True}, {}], ids=["256 bits", "128 bits"])
def test_processors_with_narrower_registers(features, tmp_path):
    code = f"""
        from unittest import mock
        import numba
        with mock.patch("llvmlite.binding.get_host_cpu_features", lambda: {features}):
            from torchitl.kernels.numba.simd import lanes
        from tests.contract.checks import assert_matches_reference
        from tests.contract.measures import Measure
        sigma = torch.tensor(1.0).double()
        for count, dimensions in [(77, 19), (600, 1)]:
            measure = Measure("cs_divergence", dict(x=count, y=count), terms=1)
            arguments = measure.arguments(dimensions, sigma=sigma)
            arguments["y"] = (arguments["y"] + 25 / dimensions**0.5).float().double()
            assert_matches_reference(measure, arguments, torch.float32)
        print(lanes.ROW_BYTES)
    """
    process = start(code, PACKAGE.parent, NUMBA_CACHE_DIR=str(tmp_path))
    assert output_of(process) == ("64" if features else "32")


def test_compiled_code_stays_within_its_arrays(tmp_path):
    code = """
        from torchitl import functional as F
        for rows, columns, dimensions in [(1, 1, 1), (7, 300, 3), (300, 7, 13), (1300, 700, 1)]:
            x, y = (torch.randn(2, n, dimensions, requires_grad=True) for n in (rows, columns))
            weights = torch.rand(columns, requires_grad=True)
            sigma = torch.tensor(dimensions**0.5, requires_grad=True)
            value = F.cs_divergence(x, y, sigma, weights_y=weights)
            value += F.parzen_log_density(y, sigma, at=x.detach(), weights=weights).mean()
            value += F.cs_mutual_information(x, x[..., :1], sigma)
            value.sum().backward()
        print(value.isfinite().all().item())
    """
    assert output_of(start(code, NUMBA_BOUNDSCHECK="1", NUMBA_CACHE_DIR=str(tmp_path))) == "True"
