"""Every measure on the forms of input that users have, and on bad ones."""

import math

import pytest
import torch

from tests.contract.checks import assert_near, converted, value_and_gradients
from torchitl import bandwidth


def _with_samples(measure, arguments, change):
    return arguments | {name: change(arguments[name]) for name in measure.samples}


@pytest.mark.parametrize("half", [torch.float16, torch.bfloat16])
def test_half_precision_is_worked_in_float32(measure, half):
    arguments = converted(measure.arguments(2, weighted=True), half)
    value, gradients = value_and_gradients(measure, arguments)
    assert value.dtype == torch.float32
    assert_near(value, measure(**converted(arguments, torch.float32)), 1e-6, 1)
    assert all(gradient.dtype == half for gradient in gradients.values())


def test_integers_give_the_answer_of_their_exact_values(measure):
    arguments = _with_samples(measure, measure.arguments(2, sigma=4.0), lambda x: (10 * x).round())
    expected = measure.reference(**arguments)
    for dtype, origin in [(torch.int8, 0), (torch.int64, 1_798_848_000_123_456_789)]:
        value = measure(**_with_samples(measure, arguments, lambda x: x.to(dtype) + origin))  # noqa: B023
        assert value.dtype == torch.float32
        assert_near(value, expected, 1e-6)


def test_scalars_are_points_in_one_dimension(measure):
    arguments = measure.arguments(1, weighted=True)
    value = measure(**_with_samples(measure, arguments, torch.squeeze))
    assert torch.equal(value.flatten(), measure(**arguments).flatten())


def test_batch_axes_broadcast(measure):
    if not measure.per_set:
        pytest.skip("input and target have one shape")
    arguments = measure.arguments(2, (3,), weighted=True, shrink=3)
    for name in [*measure.samples, *measure.weights, *measure.extra]:
        shared = arguments | {name: arguments[name][:1].expand_as(arguments[name])}
        value = measure(**arguments | {name: arguments[name][0]})
        assert_near(value.expand_as(measure(**shared)), measure(**shared), 1e-12)


@pytest.mark.parametrize("sigma", [0.7, (2,), (3, 1, 1), "robust_rms", "median"], ids=str)
@pytest.mark.parametrize("batches", [((2, 3), ()), ((), (3,)), ((2, 1), (3,))], ids=str)
def test_a_shared_set_equals_its_copies(measure, batches, sigma):
    if not measure.per_set or len(set(measure.samples.values())) < 2:
        pytest.skip("needs two sets that are not paired")
    sigma = torch.rand(sigma).double() + 0.5 if isinstance(sigma, tuple) else sigma
    first, second = (measure.arguments(2, each, sigma, True, shrink=4) for each in batches)
    of_second = [name for name in ("y", "weights_y", "at", "u", "v") if name in second]
    arguments = first | {
        name: second[name] for name in of_second if name != "y" or "u" not in first
    }
    batch = torch.broadcast_shapes(*batches)

    def copied(**arguments):
        for name in {*measure.samples, *measure.weights}:
            own = arguments[name].shape[-2 if name in measure.samples else -1 :]
            arguments[name] = arguments[name].expand(*batch, *own).clone()
        return measure(**arguments)

    (value, gradients), (expected, by_copies) = (
        value_and_gradients(each, arguments) for each in (measure, copied)
    )
    assert_near(value, expected, 1e-10)
    for name, gradient in gradients.items():
        assert_near(gradient, by_copies[name], 1e-9, what=name)


def test_an_empty_batch_gives_an_empty_result(measure):
    if not measure.per_set:
        pytest.skip("a batch axis holds samples")
    value, _ = value_and_gradients(measure, measure.arguments(2, (0,), weighted=True))
    assert len(value) == 0


@pytest.mark.parametrize(
    "sigma",
    [0.7, *bandwidth.RULES, lambda points: points.std()],
    ids=["number", *bandwidth.RULES, "callable"],
)
def test_padding_changes_nothing(measure, sigma):
    if not measure.weights:
        pytest.skip("takes no weights")
    arguments = measure.arguments(2, sigma=sigma, weighted=True)
    padded = dict(arguments)
    for name, values in arguments.items():
        if name not in ("sigma", "at"):
            filler = torch.full_like(values[:9], 0 if name in measure.weights else 1234)
            padded[name] = torch.cat([values, filler])
    expected, gradients = value_and_gradients(measure, arguments, ["x"])
    value = measure(**padded | {"x": padded["x"].requires_grad_()})
    assert_near(value[: len(expected)] if expected.ndim else value, expected, 1e-7)
    if not expected.ndim:
        (gradient,) = torch.autograd.grad(-1.25 * value, padded["x"])
        assert_near(gradient, torch.cat([gradients["x"], torch.zeros(9, 2)]), 1e-7)


def test_one_sample_and_equal_samples(measure, path):
    least = 4 if measure.options.get("unbiased") else 2 if "leave_one_out" in measure.options else 1
    for count in (least, 5):
        arguments = measure.arguments(path.dimensions[0])
        arguments |= {
            name: arguments[name][:1].repeat_interleave(count, 0)
            for name in [*measure.samples, *measure.extra]
        }
        value, gradients = value_and_gradients(
            measure, converted(arguments, torch.float32, path.device)
        )
        assert_near(
            value, measure.reference(**arguments), 1e-5, measure.size_of_terms(arguments) + 1e-9
        )
        assert all(gradient.isfinite().all() for gradient in gradients.values())


@pytest.mark.parametrize(
    ("spoil", "error", "message"),
    [
        (torch.Tensor.tolist, TypeError, "must be a tensor, got list"),
        (torch.Tensor.numpy, TypeError, "must be a tensor, got ndarray"),
        (torch.Tensor.cfloat, TypeError, "must be real, got torch.complex64"),
        (lambda x: x[:0], ValueError, r".*\(0, 2\)"),
    ],
)
def test_bad_samples_are_refused_by_name(measure, spoil, error, message):
    arguments = measure.arguments(2)
    for name in measure.samples:
        with pytest.raises(error, match=rf"\b{name} {message}"):
            measure(**arguments | {name: spoil(arguments[name])})


@pytest.mark.parametrize(
    "sigma",
    [
        0,
        -1.0,
        math.inf,
        math.nan,
        "scott",
        [1.0],
        True,
        torch.tensor(0.0),
        torch.ones(7),
        lambda x: -1,
    ],
    ids=range(10),
)
def test_a_bad_sigma_is_refused_by_name(measure, sigma):
    with pytest.raises((TypeError, ValueError), match=r"^sigma must .*, got"):
        measure(**measure.arguments(2, sigma=sigma))


@pytest.mark.parametrize(
    "spoil", [torch.neg, torch.zeros_like, torch.log, torch.Tensor.tolist, lambda w: w[1:]]
)
def test_bad_weights_are_refused_by_name(measure, spoil):
    if not measure.weights:
        pytest.skip("takes no weights")
    arguments = measure.arguments(2, weighted=True)
    for name in measure.weights:
        with pytest.raises((TypeError, ValueError), match=rf"^{name} must .*, got"):
            measure(**arguments | {name: spoil(arguments[name])})


def test_values_that_cannot_be_read_give_nan(measure):
    """As on a GPU, where a check would have to wait for the device."""
    arguments = measure.arguments(2, sigma=torch.tensor(0.7).double(), weighted=True, shrink=4)
    for name in ["sigma", *measure.weights]:
        values = torch.stack([arguments[name], -arguments[name]])
        good, bad = torch.func.vmap(lambda value: measure(**arguments | {name: value}))(values)  # noqa: B023
        assert good.isfinite().all()
        assert bad.isnan().all()
