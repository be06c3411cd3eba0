"""What `torch.compile` and TorchScript need beyond the contract."""

import inspect
import io

import pytest
import torch

import torchitl
from tests.contract.checks import needs_inductor
from torchitl import functional as F


@pytest.mark.slow
@needs_inductor
def test_the_default_rule_compiles_with_inductor_on_wide_embeddings():
    torch.compiler.reset()
    x, loss = torch.randn(99, 300), torchitl.EntropyLoss()
    torch.testing.assert_close(torch.compile(loss, fullgraph=True, dynamic=False)(x), loss(x))


@pytest.mark.slow
@needs_inductor
def test_the_normaliser_is_right_when_inductor_takes_any_dimension():
    torch.compiler.reset()
    compiled = torch.compile(F.quadratic_entropy, fullgraph=True, dynamic=True)
    for x in (torch.randn(40, 3), torch.randn(33, 4)):
        torch.testing.assert_close(compiled(x, 1.5), F.quadratic_entropy(x, 1.5))


@pytest.mark.slow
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
@pytest.mark.slow
def test_changing_sizes_and_widths_need_few_graphs(measure):
    """Past eight graphs, `fullgraph` raises."""
    torch.compiler.reset()
    compiled = torch.compile(measure, fullgraph=True, backend="aot_eager")
    for count in range(20, 100, 7):
        x = torch.randn(count, 2, requires_grad=True)
        torch.testing.assert_close(
            *(torch.autograd.grad(each(x, count / 50), x) for each in (compiled, measure))
        )


class Model(torch.nn.Module):
    def __init__(self, loss):
        super().__init__()
        self.layer, self.loss = torch.nn.Linear(2, 2), loss

    def forward(self, x):
        return self.layer(x)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("sigma", [1.0, "median", torch.nn.Parameter(torch.ones(1))], ids=range(3))
@pytest.mark.parametrize("name", torchitl.nn.__all__)
def test_a_model_that_holds_a_loss_can_be_scripted(name, sigma):
    kind = getattr(torchitl.nn, name)
    loss = kind(sigma) if "sigma" in inspect.signature(kind).parameters else kind()
    model, file, x = Model(loss), io.BytesIO(), torch.randn(3, 2)
    torch.jit.save(torch.jit.script(model), file)
    file.seek(0)
    assert torch.equal(torch.jit.load(file)(x), model(x))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("loss", [torchitl.MEELoss(), torchitl.CSDivergenceLoss()], ids=str)
def test_a_traced_loss_serves_other_samples(loss):
    x, y, u, v = (torch.randn(30, 2, requires_grad=True) for _ in range(4))
    traced = torch.jit.trace(loss, (x, y))
    torch.testing.assert_close(*(torch.autograd.grad(each(u, v), u) for each in (traced, loss)))
