"""DDP on three real processes against one process with the whole batch."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import torchitl
from tests import dense
from tests.distributed.processes import run_on_ranks
from torchitl import distributed, functional
from torchitl.distributed import sharded

SHARES = {"even": [6, 6, 6], "uneven": [12, 5, 1], "idle": [11, 0, 7], "alone": [0, 18, 0]}


def learned(*values):
    return nn.Parameter(torch.tensor(values).squeeze())


class Gathered(nn.Module):
    """A user's own function of the global batch."""

    def __init__(self, global_batch):
        super().__init__()
        self.sigma = learned(0.7)

    def forward(self, z, y):
        x, y = distributed.gather(z), distributed.gather(y.T, dim=-1).T
        return functional.euclidean_divergence(x, y, self.sigma)


def pair(z, y):
    return z, y


def weights(y):
    return y[:, 0].abs()


# A loss, its arguments, and what it is called with, from a network's outputs z and the targets y.
CASES = {
    "gather": (Gathered, {}, pair),
    "mee": (torchitl.MEELoss, {}, pair),
    "mee, learned": (torchitl.MEELoss, {"sigma": learned(0.5, 0.8)}, pair),
    "mee, outputs first": (torchitl.MEELoss, {"output_dim": 0}, lambda z, y: (z.T, y.T)),
    "mee, flat": (torchitl.MEELoss, {}, lambda z, y: (z[:, 0], y[:, 0])),
    "error entropy": (torchitl.ErrorEntropyLoss, {"sigma": learned(0.5, 0.8)}, pair),
    "correntropy": (torchitl.CorrentropyLoss, {}, pair),
    "mee, gaps": (torchitl.MEELoss, {}, lambda z, y: (z, y.where(y > 0, torch.nan), y.relu())),
    "error entropy, mask": (
        torchitl.ErrorEntropyLoss,
        {"sigma": 0.7},
        lambda z, y: (z, y, y[:, :1] > 0),
    ),
    "correntropy, weights": (torchitl.CorrentropyLoss, {}, lambda z, y: (z, y, y.relu())),
    "entropy, rule": (torchitl.EntropyLoss, {}, lambda z, y: [z]),
    "entropy, sets": (torchitl.EntropyLoss, {"sigma": learned(0.6)}, lambda z, y: [z.T[..., None]]),
    "entropy, weights": (torchitl.EntropyLoss, {"alpha": 1}, lambda z, y: (z, weights(z))),
    "entropy, others": (torchitl.EntropyLoss, {"leave_one_out": True}, lambda z, y: [z]),
    "divergence": (torchitl.CSDivergenceLoss, {"sigma": learned(0.6)}, pair),
    "divergence, both learn": (
        torchitl.CSDivergenceLoss,
        {"sigma": learned(0.6, 0.9)},
        lambda z, y: (z, (z * y)[y[:, 0] > 0]),
    ),
    "divergence, rule": (torchitl.CSDivergenceLoss, {}, lambda z, y: (z, (z * y)[y[:, 0] > 0])),
    "divergence, silverman": (torchitl.CSDivergenceLoss, {"sigma": "silverman"}, pair),
    "divergence, far apart": (torchitl.CSDivergenceLoss, {"sigma": 1.0}, lambda z, y: (z, y + 99)),
    "divergence, weights": (torchitl.CSDivergenceLoss, {}, lambda z, y: (z, y, None, weights(y))),
    "information": (torchitl.MutualInformationLoss, {"sigma_y": learned(0.6)}, pair),
    "information, labels": (
        torchitl.MutualInformationLoss,
        {"discrete_y": True},
        lambda z, y: (z, y[:, :1] > 0),
    ),
    "mmd": (torchitl.MMDLoss, {}, lambda z, y: (z, y, weights(y))),
    "hsic": (torchitl.HSICLoss, {"discrete_y": True}, lambda z, y: (z, y[:, 0] > 0)),
    "matrix entropy": (torchitl.MatrixEntropyLoss, {"alpha": 1}, lambda z, y: [z]),
}


class Model(nn.Module):
    def __init__(self, case, global_batch):
        super().__init__()
        torch.manual_seed(0)
        kind, arguments, self.call = CASES[case]
        self.net = nn.Linear(3, 2)
        self.loss = kind(**copy.deepcopy(arguments), global_batch=global_batch)
        self.double()

    def forward(self, x, y):
        return self.loss(*self.call(self.net(x).tanh(), y)).sum()


def batch():
    generator = torch.Generator().manual_seed(2)
    return torch.randn(18, 5, generator=generator, dtype=torch.float64).split([3, 2], 1)


def value_and_gradient(model, x, y):
    value = model(x, y)
    value.backward()
    return torch.cat([value.detach()[None], *(each.grad.flatten() for each in model.parameters())])


def work(rank, folder):
    with torchitl.use_backend("torch"):  # or three processes would each compile every kernel
        return _work(rank)


def _work(rank):
    results = {}
    for split, shares in SHARES.items():
        own = [each.split(shares)[rank] for each in batch()]
        for case in CASES:
            model = DistributedDataParallel(Model(case, True))
            with torchitl.use_backend("auto" if case == "divergence" else "torch"):
                results[case, split] = value_and_gradient(model, *own)

    own = [each.split(SHARES["uneven"])[rank] for each in batch()]
    for case in ("mee", "error entropy"):
        model = DistributedDataParallel(torch.compile(Model(case, True), backend="eager"))
        results[case, "compiled"] = value_and_gradient(model, *own)

    if rank == 0:
        results["evaluation"] = {case: Model(case, True).eval()(*own) for case in list(CASES)[1:]}
    with torch.inference_mode():
        mine = torch.full((rank + 1,), rank)
        kinds = torch.bfloat16, torch.bool, torch.int64
        results["dtypes"] = [distributed.gather(mine.to(dtype)) for dtype in kinds]
    poisoned = own[1] * (torch.nan if rank == 1 else 1)
    results["nan"] = distributed.quadratic_entropy(poisoned, 1.0)
    with pytest.raises(ValueError, match="x may differ between ranks only") as refusal:
        distributed.gather(torch.zeros(2, 3 + (rank == 2)))
    results["refusal"] = str(refusal.value)
    for case in ("mee", "error entropy", "divergence"):
        model = Model(case, True)
        with pytest.raises(RuntimeError, match="first derivatives only"):
            torch.autograd.grad(model(*own), model.net.weight, create_graph=True)
    results["pairs"] = _pairs_summed(torch.randn(30, 2))
    return results


def _pairs_summed(x):
    counts, real = [], sharded.log_mean_kernel

    def counting(rows, columns, sigma):
        counts.append(len(rows) * len(rows if columns is None else columns))
        return real(rows, columns, sigma)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sharded, "log_mean_kernel", counting)
        torchitl.EntropyLoss(1.0, global_batch=True)(x)
    return sum(counts)


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    return run_on_ranks(work, 3, tmp_path_factory.mktemp("ranks"))


# One test, so that pytest-xdist starts the processes once.
@pytest.mark.slow
def test_three_processes_act_as_one(ranks, subtests):
    for case, split in (key for key in ranks[0] if isinstance(key, tuple)):
        with subtests.test(case=case, split=split):
            expected = value_and_gradient(Model(case, False), *batch())
            for results in ranks:
                torch.testing.assert_close(results[case, split], expected, rtol=1e-9, atol=1e-11)

    with subtests.test("the value is the dense definition's"):
        model, (x, y) = Model("error entropy", False), batch()
        expected = dense.quadratic_entropy(y - model.net(x).tanh(), model.loss.sigma)
        assert ranks[2]["error entropy", "uneven"][0].item() == pytest.approx(
            expected.item(), 1e-10
        )

    with subtests.test("evaluation on rank 0 alone is local"):
        own = [each[: SHARES["uneven"][0]] for each in batch()]
        for case, value in ranks[0]["evaluation"].items():
            torch.testing.assert_close(value, Model(case, False)(*own))

    for results in ranks:
        for gathered in results["dtypes"]:
            assert gathered.equal(torch.tensor([0, 1, 1, 2, 2, 2]).to(gathered.dtype))
        assert results["nan"].isnan()  # on every rank, so that all skip the step
        assert "torch.float32 of shape" in results["refusal"]
        assert results["pairs"] == 90**2 / 3


@pytest.mark.parametrize("case", CASES)
def test_without_a_process_group_nothing_changes(case):
    together, alone = (value_and_gradient(Model(case, flag), *batch()) for flag in (True, False))
    assert together.equal(alone)


def test_bad_arguments_are_named():
    with pytest.raises(TypeError, match="global_batch must be True or False, got 'yes'"):
        torchitl.MEELoss(global_batch="yes")
    with pytest.raises(TypeError, match="x must be a tensor, got list"):
        distributed.gather([1.0])
