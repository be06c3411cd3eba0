"""Known values: worked by hand on three points, and on inputs that break naive code."""

import functools
import math

import pytest
import torch

import torchitl
from tests import dense
from tests.contract.checks import assert_near
from tests.paths import PATHS
from torchitl import functional as F

X, Y, V = (
    torch.tensor(values, dtype=torch.float64) for values in ([0, 0.5, 3], [0, 1, 2], [0, 2, 0])
)
LABELS = torch.tensor([0, 0, 1])


@pytest.fixture(autouse=True, params=PATHS, ids=lambda path: path.name)
def _each_path(request):
    with request.param.forced():
        yield


@pytest.mark.parametrize(
    ("name", "arguments", "options", "expected"),
    [
        ("information_potential", [X], {}, 0.172668572),
        ("cross_information_potential", [X, Y], {}, 0.183279137),
        ("potential_field", [X], {}, [0.192276965, 0.202076202, 0.123652548]),
        ("information_forces", [X], {}, [0.036949914, 0.002553989, -0.039503903]),
        ("parzen_log_density", [X], {"at": torch.tensor(1.0)}, [-1.532435178]),
        ("quadratic_entropy", [X], {}, 1.756381292),
        ("quadratic_entropy", [X], {"weights": torch.tensor([1, 2, 0])}, 1.292808840),
        ("renyi_entropy", [X], {"alpha": 0.5}, 1.791871390),
        ("renyi_entropy", [X], {"alpha": 1}, 1.779402837),
        ("renyi_entropy", [X], {"alpha": 3}, 1.736372603),
        ("renyi_entropy", [X], {"alpha": math.inf}, -math.log(0.202076202)),
        ("cs_divergence", [X, Y], {}, 0.098760987),
        ("euclidean_divergence", [X, Y], {}, 0.020845931),
        ("renyi_divergence", [X, Y], {"alpha": 2}, -0.040662717),
        ("cs_mutual_information", [X, Y], {}, 0.128686354),
        ("cs_mutual_information", [X, LABELS], {"discrete_y": True}, 0.355892850),
        ("euclidean_mutual_information", [X, Y], {}, 0.005200494),
        ("renyi_mutual_information", [X, Y], {"alpha": 1}, 0.156368549),
        ("renyi_mutual_information", [X, Y], {"alpha": 2}, 0.160311697),
        ("conditional_cs_divergence", [X, Y, X, V], {}, 0.575334933),
        ("correntropy", [X, Y], {}, 0.330992777),
        ("correntropy", [X, Y], {"centered": True}, 0.127776582),
        ("matrix_entropy", [X], {"alpha": 1}, 0.784728118),
        ("matrix_entropy", [X], {"alpha": 2}, 0.679527179),
        ("matrix_mutual_information", [X, Y], {"alpha": 1}, 0.614348762),
        ("matrix_mutual_information", [X, Y], {"alpha": 2}, 0.447447493),
    ],
)
def test_three_points(name, arguments, options, expected):
    assert getattr(F, name)(*arguments, 1, **options).tolist() == pytest.approx(expected, abs=3e-9)


def test_large_float32_values():
    assert F.quadratic_entropy(torch.tensor([512695.0, 512804.0]), 100) == pytest.approx(6.008207)


def test_duplicates_have_a_gradient():
    x = torch.tensor([0.0, 0.0, 1.0], requires_grad=True)
    entropy = F.quadratic_entropy(x, 1.0)
    entropy.backward()
    assert entropy.item() == pytest.approx(1.368997)
    assert x.grad.tolist() == pytest.approx([-0.095968, -0.095968, 0.191936], abs=1e-6)


def test_second_derivative():
    def entropy(t):
        return F.quadratic_entropy(torch.stack([0 * t, t]), 1.0)

    assert torch.autograd.functional.hessian(entropy, torch.tensor(1.0)) == pytest.approx(
        0.157378, abs=1e-6
    )


def test_float16_whose_square_overflows():
    assert F.quadratic_entropy(torch.tensor([0, 300]).half(), 1.0) == pytest.approx(1.958659)


@pytest.mark.parametrize("dimensions", [1, 2, 5, 3000])
def test_points_that_are_all_far_apart(dimensions):
    x = (1000 * torch.arange(40.0)[:, None] + torch.rand(40, dimensions)).requires_grad_()
    entropy = F.quadratic_entropy(x, 1.0)
    entropy.backward()
    assert entropy.item() == pytest.approx(math.log(40) + dimensions / 2 * math.log(4 * math.pi))
    assert x.grad.abs().max() < 1e-7


def test_sets_that_do_not_overlap_attract():
    x = torch.tensor([0.0], requires_grad=True)
    divergence = torchitl.CSDivergenceLoss(1.0)(x, torch.tensor([100.0]))
    divergence.backward()
    assert (divergence.item(), x.grad.item()) == pytest.approx((5000, -100))


def test_forces_are_zero_where_the_normaliser_overflows():
    x = torch.randn(20, 600)
    assert not F.information_forces(x, 0.01).any()
    assert not F.pairwise_forces(x, 0.01).any()


@pytest.mark.parametrize("backend", ["numba", "torch"])
@pytest.mark.parametrize("count", [50, 900])
@pytest.mark.parametrize("sigma", [3.0, 30.0, 1000.0])
def test_measures_that_vanish_under_a_wide_kernel_keep_their_digits(backend, count, sigma):
    x = torch.randn(count)
    zeros, wide = torch.zeros_like(x), x.double()[:, None]
    with torchitl.use_backend(backend):
        loss, entropy = F.mee_loss(zeros, x, sigma, tail=0), F.matrix_entropy(x, sigma, alpha=2)
    assert_near(loss, dense.mee_loss(0 * wide, wide, sigma, tail=0), 1e-5)
    assert_near(entropy, dense.matrix_entropy(wide, sigma, alpha=2), 1e-5)


def test_weights_of_any_size():
    x, weights = torch.tensor([0, 0.5, 3]), torch.tensor([1.0, 2.0, 0.0])
    for scale in (1e-42, 1e-30, 1e38):
        value = F.quadratic_entropy(x, 1.0, weights=weights * scale)
        assert value.item() == pytest.approx(1.292808840, rel=1e-4 if scale < 1e-38 else 1e-6)


@pytest.mark.parametrize("alpha", [1, 2])
def test_leave_one_out_needs_two_samples_with_weight(alpha):
    with pytest.raises(ValueError, match="at least 2 samples"):
        F.renyi_entropy(torch.randn(3), 1.0, alpha=alpha, weights=torch.eye(3), leave_one_out=True)


def test_a_flag_that_is_text_is_refused():
    x = torch.randn(5)
    for name, call in [
        ("leave_one_out", functools.partial(F.quadratic_entropy, x, 1.0)),
        ("leave_one_out", functools.partial(F.renyi_entropy, x, 1.0, alpha=1)),
        ("discrete_y", functools.partial(F.cs_mutual_information, x, x, 1.0)),
        ("centered", functools.partial(F.correntropy, x, x, 1.0)),
    ]:
        with pytest.raises(TypeError, match=f"^{name} must be True or False, got 'no'"):
            call(**{name: "no"})
