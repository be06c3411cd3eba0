"""The hand-written vector code, on other processors and under bounds checks."""

import platform

import pytest

from tests.processes import PACKAGE, output_of, start


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64", reason="names features of x86")
@pytest.mark.parametrize(("features", "row_bytes"), [("+avx,+avx2,+fma", "64"), ("", "32")])
def test_narrower_registers_give_the_same_results(features, row_bytes):
    """The width follows the features that numba compiles for, and so its cache's keys."""
    code = """
        from tests.contract.checks import assert_matches_reference
        from tests.contract.measures import Measure
        from torchitl.kernels.numba.simd import lanes
        for count, dimensions, apart in [(77, 19, 0), (193, 259, 0), (77, 19, 25), (600, 1, 25)]:
            measure = Measure("cs_divergence", dict(x=count, y=count), terms=1)
            sigma = torch.tensor(1.0 + dimensions // 32).double()
            arguments = measure.arguments(dimensions, sigma=sigma)
            arguments["y"] = (arguments["y"] + apart / dimensions**0.5).float().double()
            assert_matches_reference(measure, arguments, torch.float32)
        forces = Measure("information_forces", dict(x=77), logarithmic=False)
        assert_matches_reference(forces, forces.arguments(9, sigma=2.0), torch.float64)
        print(lanes.ROW_BYTES)
    """
    process = start(code, PACKAGE.parent, NUMBA_CPU_NAME="generic", NUMBA_CPU_FEATURES=features)
    assert output_of(process) == row_bytes


@pytest.mark.slow
def test_compiled_code_stays_within_its_arrays():
    code = """
        from torchitl import functional as F
        for rows, columns, dimensions in [(1, 1, 1), (7, 300, 3), (300, 7, 13), (1300, 700, 1)]:
            x, y = (torch.randn(2, n, dimensions, requires_grad=True) for n in (rows, columns))
            weights = torch.rand(columns, requires_grad=True)
            sigma = torch.tensor(dimensions**0.5, requires_grad=True)
            value = F.cs_divergence(x, y, sigma, weights_y=weights)
            value += F.parzen_log_density(y, sigma, at=x.detach(), weights=weights).mean()
            value += F.cs_mutual_information(x, x[..., :1], sigma)
            value = value + F.mee_loss(x, 0 * x, sigma) + F.correntropy_loss(x, 0 * x, sigma)
            value.sum().backward()
        x = torch.randn(201, 451, requires_grad=True)
        entropy = F.quadratic_entropy(x, 11.0)
        torch.autograd.grad(entropy, x, create_graph=True)[0].square().sum().backward()
        print(value.isfinite().all().item())
    """
    assert output_of(start(code, NUMBA_BOUNDSCHECK="1")) == "True"
