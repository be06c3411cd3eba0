"""Memory grows with the input, and not with its square or with time."""

import pytest

from tests.processes import linux_only, output_of, start

_MEGABYTES = """
        def megabytes(field):
            lines = open("/proc/self/status").read().splitlines()
            return next(int(line.split()[1]) / 1024 for line in lines if line.startswith(field))
"""


@linux_only
@pytest.mark.parametrize(("name", "count"), [("torch", 12_000), ("numba", 50_000)])
@pytest.mark.slow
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
@pytest.mark.slow
def test_memory_of_higher_derivatives_is_linear():
    code = """
        torch.set_num_threads(1)
        for count in (600, 6000):
            before, x = megabytes("VmHWM"), torch.randn(count, requires_grad=True)
            torch.func.grad(torchitl.MEELoss())(x, x.detach().sin())
            entropy = torchitl.functional.quadratic_entropy(x, 1.0)
            torch.autograd.grad(entropy, x, create_graph=True)[0].square().sum().backward()
        print(megabytes("VmHWM") - before)
    """
    assert float(output_of(start(_MEGABYTES + code))) < 50  # one N x N matrix takes 140


@pytest.mark.slow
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


@pytest.mark.slow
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
