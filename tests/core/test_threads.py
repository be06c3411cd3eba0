"""Threads, worker processes and Ctrl-C."""

import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils.data import DataLoader

import torchitl
from tests.processes import linux_only, output_of, start
from torchitl import functional as F


def _entropy_on_two_threads(x):
    torch.set_num_threads(2)
    return F.quadratic_entropy(x[0], 0.5)


@linux_only
@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("method", ["fork", pytest.param("spawn", marks=pytest.mark.slow)])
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


@linux_only
@pytest.mark.slow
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


@linux_only
@pytest.mark.parametrize("module", ["numba.core.types.common", "numba.np.linalg"])
@pytest.mark.slow
def test_ctrl_c_during_the_first_call_spoils_no_later_one(module):
    """numba imports the first module when it loads, and the second when it first compiles."""
    code = f"""
        import signal, sys, warnings
        warnings.filterwarnings("error", "torchitl")
        signal.signal(signal.SIGINT, signal.default_int_handler)

        class Interrupter:
            def find_spec(self, name, *_):
                if name == {module!r}:
                    sys.meta_path.remove(self)
                    signal.raise_signal(signal.SIGINT)

        sys.meta_path.insert(0, Interrupter())
        for _ in range(2):
            try:
                entropy = torchitl.functional.quadratic_entropy(torch.tensor([0, 0.5, 3]), 1.0)
                print(f"{{entropy:.4f}}")
            except KeyboardInterrupt:
                print("interrupted")
    """
    assert output_of(start(code)).split() == ["interrupted", "1.7564"]
