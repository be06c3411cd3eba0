"""What is particular to the matrix measures: spectra with ties and zeros, and users' matrices."""

import functools
import math

import pytest
import torch

import torchitl
from tests import dense
from tests.contract.checks import assert_near, value_and_gradients
from torchitl import functional as F
from torchitl._core import thresholds
from torchitl.kernels.numba.matrices.tridiagonal import Tridiagonal

ALPHAS = [0, 0.5, 1, 1.01, 2, 3, math.inf]


@pytest.mark.parametrize("alpha", ALPHAS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("classes", [1, 4, 96])
def test_equal_classes_have_the_log_of_their_number(alpha, dtype, classes):
    """From all ones to the identity: every eigenvalue is repeated, and most are 0."""
    labels = torch.arange(96) % classes
    gram = (labels[:, None] == labels).to(dtype)
    for function, name, tensor, options in [
        (F.gram_entropy, "gram", gram, {}),
        (F.matrix_entropy, "x", 100 * labels.to(dtype), {"sigma": 1.0}),
    ]:
        leaf = tensor.requires_grad_()
        entropy = function(**{name: leaf}, alpha=alpha, **options)
        (plain,) = torch.autograd.grad(entropy, leaf, retain_graph=True)
        (first,) = torch.autograd.grad(entropy, leaf, create_graph=True)
        (second,) = torch.autograd.grad((first * torch.randn_like(first)).sum(), leaf)
        assert entropy.item() == pytest.approx(math.log(classes), abs=1e-5)
        assert all(each.isfinite().all() for each in (plain, first, second))


@pytest.mark.parametrize("alpha", [1, 1.01, 3])
def test_second_derivative_at_repeated_eigenvalues(alpha):
    angles = torch.arange(6, dtype=torch.float64) * math.pi / 3
    hexagon = torch.stack([angles.cos(), angles.sin()], -1).requires_grad_()
    assert torch.autograd.gradgradcheck(lambda x: F.matrix_entropy(x, 0.8, alpha=alpha), hexagon)


def test_a_third_derivative_is_nan_rather_than_wrong():
    x = torch.randn(5, dtype=torch.float64, requires_grad=True)
    value = F.matrix_entropy(x, 1.0, alpha=1)
    for _ in range(3):
        value = torch.autograd.grad(value, x, create_graph=True)[0][0]
    assert value.isnan()


@pytest.mark.parametrize("alpha", [0.5, 1, 1.01, 1.5, 5, math.inf])
@pytest.mark.parametrize("dimensions", [1, 3, 8, 64])
@pytest.mark.parametrize("width", [0.2, 0.5, 1, 4])
def test_float32_is_exact_whichever_solver_runs(alpha, dimensions, width):
    x, options = torch.randn(300, dimensions), {"sigma": width * dimensions**0.5, "alpha": alpha}
    value, gradients = value_and_gradients(F.matrix_entropy, {"x": x} | options)
    # Below order 1 the plain definition takes roots of rounding noise.
    reference = F.matrix_entropy if alpha < 1 else dense.matrix_entropy
    expected, slopes = value_and_gradients(reference, {"x": x.double()} | options)
    assert_near(value, expected, 1e-5)
    assert_near(gradients["x"], slopes["x"], 1e-5, 1e-9)


@pytest.mark.parametrize("alpha", [0.5, 1, 2, 3])
def test_gram_matrices_give_what_their_samples_give(alpha):
    x, y, z = torch.randn(3, 2, 25, 3, dtype=torch.float64, requires_grad=True)
    k, l, m = (7 * dense.gram(each, 0.9) for each in (x, y, z))  # noqa: E741
    margins = sum(dense.matrix_entropy(each, 0.9, alpha) for each in (x, y, z))
    total = margins - dense.gram_entropy(k * l * m, alpha)
    for from_grams, from_samples, expected in [
        (
            F.gram_entropy(k, alpha=alpha),
            F.matrix_entropy(x, 0.9, alpha=alpha),
            dense.matrix_entropy(x, 0.9, alpha),
        ),
        (
            F.gram_joint_entropy([k, l], alpha=alpha),
            F.matrix_joint_entropy(x, y, 0.9, alpha=alpha),
            dense.matrix_joint_entropy(x, y, 0.9, alpha),
        ),
        (
            F.gram_conditional_entropy(k, l, alpha=alpha),
            F.matrix_conditional_entropy(x, y, 0.9, alpha=alpha),
            dense.matrix_conditional_entropy(x, y, 0.9, alpha),
        ),
        (
            F.gram_mutual_information(k, l, alpha=alpha),
            F.matrix_mutual_information(x, y, 0.9, alpha=alpha),
            dense.matrix_mutual_information(x, y, 0.9, alpha),
        ),
        (
            F.gram_total_correlation([k, l, m], alpha=alpha),
            F.matrix_total_correlation([x, y, z], 0.9, alpha=alpha),
            total,
        ),
    ]:
        for found in (from_grams, from_samples):
            assert_near(found, expected, 1e-10)
            slopes = (
                torch.autograd.grad(each.sum(), x, retain_graph=True)[0]
                for each in (found, expected)
            )
            assert_near(*slopes, 1e-9)


@pytest.mark.parametrize("alpha", [1.01, 2])
def test_gram_entropy_under_transforms_and_nan(alpha):
    grams = dense.gram(torch.randn(3, 9, 2, dtype=torch.float64), 1.0)
    expected = dense.gram_entropy(grams, alpha)

    def entropy(gram):
        return F.gram_entropy(gram, alpha=alpha)

    assert_near(torch.func.vmap(entropy)(grams), expected, 1e-10)
    assert_near(torch.compile(entropy, fullgraph=True, backend="aot_eager")(grams), expected, 1e-10)
    grams[1, 2, 3] = grams[1, 3, 2] = math.nan
    assert entropy(grams).isnan().tolist() == [False, True, False]


def test_each_variable_has_its_own_width():
    x, y = torch.randn(2, 40, 2, dtype=torch.float64)
    expected = F.matrix_mutual_information(x, y, 0.5, alpha=1)
    assert F.matrix_mutual_information(x, 100 * y, 0.5, sigma_y=50, alpha=1) == pytest.approx(
        expected
    )
    assert F.matrix_total_correlation([x, 100 * y], [0.5, 50], alpha=1) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("gram", "message"),
    [
        (torch.ones(3, 4), r"gram must be shaped \(..., N, N\)"),
        (1 - torch.eye(3), "gram must have a positive diagonal"),
        (torch.ones(3, 3).triu(), "gram must be symmetric"),
        (3 - 2 * torch.eye(3), "positive semi-definite"),
    ],
)
def test_what_is_no_gram_matrix_is_refused(gram, message):
    with pytest.raises(ValueError, match=message):
        F.gram_entropy(gram, alpha=1)


def test_dense_results_have_limits_that_name_the_way_round():
    x = torch.randn(100_000)
    with pytest.raises(ValueError, match=r"limit of 67108864 .* alpha=2"):
        F.matrix_entropy(x, 1.0, alpha=1.01)
    with pytest.raises(ValueError, match=r"limit is 268435456; information_forces"):
        F.pairwise_forces(x, 1.0)
    assert F.matrix_entropy(x, 1.0, alpha=2) == pytest.approx(math.log(5) / 2, abs=0.01)


def test_second_derivative_with_a_far_outlier():
    x = torch.cat([torch.randn(20, 12), torch.full((2, 12), 1e6) + torch.randn(2, 12)]).double()
    direction = torch.randn_like(x)
    found, expected = (
        torch.autograd.functional.vhp(lambda x, f=f: f(x, 3.0, alpha=3), x, direction)[1]
        for f in (F.matrix_entropy, dense.matrix_entropy)
    )
    assert_near(found, expected, 1e-9)


def test_the_diagonal_leaves_no_noise_in_a_tiny_gradient():
    x = torch.tensor([[0], [6], [12.6]], dtype=torch.float64, requires_grad=True)
    found, expected = (
        torch.autograd.grad(entropy(x, 1.0, alpha=3), x)[0]
        for entropy in (F.matrix_entropy, _entropy_of_order_3)
    )
    assert (found - expected).norm() < 1e-10 * expected.norm()


def _entropy_of_order_3(x, sigma, alpha):
    kernel = (-((x - x.T) ** 2) / (2 * sigma**2)).exp() / len(x)
    return (kernel @ kernel @ kernel).trace().log() / (1 - alpha)


def test_a_compiled_graph_gives_no_wrong_second_derivative():
    torch.compiler.reset()
    x = torch.randn(9, 2, dtype=torch.float64, requires_grad=True)
    value = torch.compile(F.matrix_entropy, backend="eager", fullgraph=True)(x, 1.0, alpha=1)
    (gradient,) = torch.autograd.grad(value, x, create_graph=True)
    torch.testing.assert_close(
        gradient, torch.autograd.grad(F.matrix_entropy(x, 1.0, alpha=1), x)[0]
    )
    (eager,) = torch.autograd.grad(F.matrix_entropy(x, 1.0, alpha=1), x, create_graph=True)
    torch.testing.assert_close(
        *(torch.autograd.grad(each.square().sum(), x) for each in (gradient, eager))
    )


@pytest.mark.parametrize("dimensions", [13, 16, 64, 384])
@pytest.mark.parametrize("alpha", [0, 0.1, 0.5])
def test_low_orders_do_not_count_the_rounding_of_long_sums(dimensions, alpha):
    modes = torch.linalg.qr(torch.randn(dimensions, 12)).Q.T
    for x in (modes.repeat(5000, 1), modes.repeat_interleave(5000, 0)):
        assert F.gram_entropy(x.T @ x, alpha=alpha).exp() == pytest.approx(12, rel=1e-4)


def test_low_orders_count_small_eigenvalues_that_are_real():
    values = torch.tensor([1, 1e-2, 1e-4, 1e-5, 0, 0])
    basis = torch.linalg.qr(torch.randn(6, 6)).Q
    assert F.gram_entropy(basis * values @ basis.T, alpha=0).exp() == pytest.approx(4)


def test_a_float32_product_may_be_passed_as_float64():
    x = torch.randn(256, 12).relu() @ torch.randn(12, 64)
    exact = F.gram_entropy(x.double() @ x.double().T, alpha=1.01)
    assert F.gram_entropy((x @ x.T).double(), alpha=1.01) == pytest.approx(exact.item(), rel=1e-4)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("dimensions", [4, 16, 64])
def test_float32_is_exact_near_the_identity(dimensions):
    """Entries of very different sizes, on which a solver fails if the diagonal is shifted to 0."""
    for width in torch.linspace(0.05, 0.3, 20).tolist():
        x, options = torch.randn(64, dimensions), {"sigma": width * dimensions**0.5, "alpha": 1.01}
        _, gradients = value_and_gradients(F.matrix_entropy, {"x": x} | options)
        _, slopes = value_and_gradients(dense.matrix_entropy, {"x": x.double()} | options)
        assert_near(gradients["x"], slopes["x"], 1e-5, 1e-12)


@pytest.mark.parametrize("measure", [F.cka, functools.partial(F.matrix_joint_entropy, alpha=1)])
@pytest.mark.parametrize(("dimensions", "outlier"), [(3, 0), (20, 0), (20, 1e7)])
@pytest.mark.parametrize("per_coordinate", [False, True])
def test_whole_matrices_agree_with_plain_torch(measure, dimensions, outlier, per_coordinate):
    x, y = 1e4 + torch.randn(2, 3, 30, dimensions, dtype=torch.float64)
    x[1, :2] += outlier
    sigma = 2 + torch.rand(dimensions if per_coordinate else (), dtype=torch.float64)
    arguments = {"x": x, "y": y, "sigma": sigma}
    value, gradients = value_and_gradients(measure, arguments)
    with torchitl.use_backend("torch"):
        expected, slopes = value_and_gradients(measure, arguments)
    assert_near(value, expected, 1e-10)
    for name in arguments:
        assert_near(gradients[name], slopes[name], 1e-10)


@pytest.mark.parametrize("alpha", [0.5, 1, 3])
@pytest.mark.parametrize("limit", ["TINY_MATRIX_MIN_SETS", "LAPACK_MIN_ROWS"])
def test_matrices_that_are_left_to_torch(alpha, limit, monkeypatch):
    x = torch.randn(3, 6, 4, dtype=torch.float64)
    monkeypatch.setattr(thresholds, limit, 1)
    monkeypatch.setattr(Tridiagonal, "of", None)  # a call would raise a `BackendWarning`
    assert_near(
        F.matrix_entropy(x, 1.0, alpha=alpha), dense.matrix_entropy(x, 1.0, alpha=alpha), 1e-10
    )


def test_a_batch_on_two_threads_prints_nothing(capfd):
    torch.set_num_threads(2)
    F.matrix_entropy(torch.randn(4, 256, 5, requires_grad=True), 1.0, alpha=0.5).sum().backward()
    assert capfd.readouterr() == ("", "")
