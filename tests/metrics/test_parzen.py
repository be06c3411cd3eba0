import pickle

import pytest
import torch
from torchmetrics import MetricCollection

from tests import dense
from torchitl.metrics import CSDivergence, ErrorEntropy, MutualInformation, RenyiEntropy


def data():
    x = torch.randn(101, 2, dtype=torch.float64)
    return x, x + 0.5 * torch.randn_like(x)


def shannon(x, sigma):
    return -dense.log_field(x, sigma).mean()


def information(x, y, sigma):
    both = torch.cat([x, y], 1)
    cross = (dense.potential_field(x, sigma) * dense.potential_field(y, sigma)).mean()
    entropies = [dense.quadratic_entropy(each, sigma) for each in (both, x, y)]
    return -sum(entropies) - 2 * cross.log()


def collection_and_oracle():
    metrics = {
        "narrow": ErrorEntropy(0.3),
        "shannon": ErrorEntropy(0.7, alpha=1),
        "divergence": CSDivergence(0.5),
        "information": MutualInformation(0.5),
    }
    return MetricCollection(metrics), lambda x, y: {
        "narrow": dense.quadratic_entropy(y - x, 0.3),
        "shannon": shannon(y - x, 0.7),
        "divergence": dense.cs_divergence(x, y, 0.5),
        "information": information(x, y, 0.5),
    }


@pytest.mark.parametrize("method", ["update", "forward"])
def test_a_collection_gives_the_whole_epochs_values(method):
    collection, oracle = collection_and_oracle()
    for _ in range(2):
        x, y = data()
        for batch in zip(x.split(4), y.split(4), strict=True):
            own = getattr(collection, method)(*batch)
            if method == "forward":
                torch.testing.assert_close(own, oracle(*batch))
        torch.testing.assert_close(collection.compute(), oracle(x, y))
        collection.reset()


def test_leading_axes_are_samples_and_a_reused_tensor_is_safe():
    x, metric = torch.randn(2, 5, 7, 3, dtype=torch.float64), RenyiEntropy(0.5, alpha=1)
    buffer = torch.empty_like(x[0])
    for batch in x:
        metric.update(buffer.copy_(batch))
    metric.update(x[0, :0])
    metric = pickle.loads(pickle.dumps(metric))
    torch.testing.assert_close(metric.compute(), shannon(x.reshape(-1, 3), 0.5))


def test_half_precision_is_subtracted_in_full():
    preds, target = torch.randn(2, 50, 1).mul(100).bfloat16()
    expected = dense.quadratic_entropy(target.double() - preds.double(), 5.0).float()
    torch.testing.assert_close(ErrorEntropy(5.0)(preds, target), expected)


def test_labels_may_first_appear_in_a_later_batch():
    metric = MutualInformation(1.0, discrete_y=True)
    metric.update(torch.tensor([0.0, 0.5]), torch.tensor([7, 7]))
    metric.update(torch.tensor(3.0), torch.tensor(2))
    assert metric.compute() == pytest.approx(0.355892850)


def test_bad_input_is_named_and_leaves_the_state_alone():
    metric = MutualInformation(1.0)
    metric.update(torch.zeros(4, 2), torch.zeros(4))
    with pytest.raises(ValueError, match=r"same number of samples.*\(4, 2\) and \(3,\)"):
        metric.update(torch.zeros(4, 2), torch.zeros(3))
    with pytest.raises(ValueError, match="y has 3 dimensions, and had 1"):
        metric.update(torch.zeros(4, 2), torch.zeros(4, 3))
    assert len(metric.x) == len(metric.y) == 1
    with pytest.raises(ValueError, match=r"preds and target.*\(4, 1\) and \(4,\)"):
        ErrorEntropy().update(torch.zeros(4, 1), torch.zeros(4))
    with pytest.raises(ValueError, match="sigma must be positive"):
        CSDivergence(0)
    with pytest.warns(UserWarning, match="before the ``update``"):
        assert RenyiEntropy().compute().isnan()


@pytest.mark.parametrize("method", ["update", "forward"])
@pytest.mark.parametrize("bad", [torch.zeros(4, 3), [1.0], torch.zeros(4, 2, dtype=torch.cfloat)])
def test_a_refused_batch_loses_no_samples(method, bad):
    (x, _), metric = data(), RenyiEntropy(0.5)
    metric(x[:50])
    with pytest.raises((TypeError, ValueError), match=r"^x (has 3 dimensions|must be)"):
        getattr(metric, method)(bad)
    assert metric._to_sync  # or the ranks would no longer pool their samples
    metric(x[50:])
    torch.testing.assert_close(metric.compute(), dense.quadratic_entropy(x, 0.5))


def test_calls_and_updates_may_be_mixed_in_a_collection():
    (collection, oracle), (x, y) = collection_and_oracle(), data()
    for index, batch in enumerate(zip(x.split(20), y.split(20), strict=True)):
        (collection if index % 2 else collection.update)(*batch)
    torch.testing.assert_close(collection.compute(), oracle(x, y))


def test_calling_it_on_each_batch_does_not_copy_the_epoch():
    x, metric = torch.randn(200, 2, dtype=torch.float64), RenyiEntropy(0.5)
    moves, place = 0, None
    for batch in x.split(1):
        metric(batch)
        moves, place = moves + (metric.x[0] is not place), metric.x[0]
    assert moves == 2
    assert len(metric.x) < 64
    torch.testing.assert_close(metric.compute(), dense.quadratic_entropy(x, 0.5))


@pytest.mark.parametrize("method", ["update", "forward"])
def test_weights_count_as_repeats_even_beside_batches_without_any(method):
    (x, y), weights, metric = data(), torch.randint(3, (101, 1)), ErrorEntropy(0.5)
    weights[:20], weights[20:30] = 1, 0
    y = y.where(weights > 0, torch.nan)
    getattr(metric, method)(x[:20], y[:20])
    for batch in zip(*(each[20:].split(10) for each in (x, y, weights)), strict=True):
        getattr(metric, method)(*batch)
    repeated = (y - x).repeat_interleave(weights[:, 0], 0)
    torch.testing.assert_close(metric.compute(), dense.quadratic_entropy(repeated, 0.5))
