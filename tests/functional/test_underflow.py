"""Measures with the units of a density never underflow in silence."""

import functools

import pytest
import torch

from torchitl import functional as F

ALTERNATIVES = {
    F.euclidean_divergence: "mmd",
    F.euclidean_mutual_information: "hsic",
    F.cross_information_potential: "cs_divergence",
    F.correntropy: "correntropy_loss",
    F.information_potential: "quadratic_entropy",
    F.potential_field: "parzen_log_density",
    F.information_forces: "parzen_log_density",
    F.pairwise_forces: "quadratic_entropy",
}


@pytest.mark.parametrize("sigma", ["median", "robust_rms", 5.0])
@pytest.mark.parametrize("function", ALTERNATIVES)
def test_underflow_is_an_error_that_names_the_measure_to_use(function, sigma):
    x = torch.randn(32, 48, requires_grad=True)
    others = [torch.randn(32, 48) + 1] if "y" in function.__annotations__ else []
    measure = functools.partial(function, sigma=sigma)
    with pytest.raises(
        ValueError, match=f"underflows in torch.float32; .*{ALTERNATIVES[function]}"
    ):
        measure(x, *others)
    assert measure(x.double(), *others).count_nonzero()
    if isinstance(sigma, str):  # as on a GPU, the width cannot be read
        assert torch.func.vmap(lambda each: measure(each, *others))(x[None]).isnan().all()


@pytest.mark.filterwarnings("error")
def test_a_logarithm_past_float32_is_infinite_without_a_warning():
    density = F.parzen_log_density(torch.zeros(5), "robust_rms", at=torch.tensor([100.0]))
    assert density == -torch.inf
