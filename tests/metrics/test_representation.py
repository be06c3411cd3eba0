import functools
import io

import pytest
import torch
from torchmetrics import MetricCollection

from tests.distributed.processes import run_on_ranks
from torchitl import functional
from torchitl.metrics import CKA, EffectiveRank, RenyiEntropy

assert_close = functools.partial(torch.testing.assert_close, check_dtype=False, rtol=1e-6, atol=0)


def data(count=2500, d=6):
    """In order of their first feature, so that no batch is like the whole."""
    x = torch.randn(count, d, generator=torch.Generator().manual_seed(0))
    x = x[x[:, 0].argsort()]
    return x, x[:, :4].relu() + 3


def collection():
    metrics = {"biased": CKA(), "unbiased": CKA(unbiased=True), "rank": EffectiveRank()}
    return MetricCollection(metrics)


def whole(x, y):
    x, y = x.double(), y.double()
    return {
        "biased": functional.cka(x, y),
        "unbiased": functional.cka(x, y, unbiased=True),
        "rank": functional.effective_rank(x),
    }


def feed(method, x, y):
    for a, b in zip(x.split(100), y.split(100), strict=True):
        own = method(x=a, y=b, features=a)
        if own is not None:
            assert_close(own, whole(a, b))


@pytest.mark.parametrize("method", ["update", "forward"])
@pytest.mark.parametrize(("count", "d", "offset"), [(2500, 6, 0), (2500, 6, 1e4), (200, 500, 0)])
def test_batches_give_the_whole_epochs_values(method, count, d, offset):
    metrics, (x, y) = collection(), data(count, d)
    for epoch in range(2):
        feed(getattr(metrics, method), x[epoch:] + offset, y[epoch:])
        assert_close(metrics.compute(), whole(x[epoch:] + offset, y[epoch:]))
        metrics.reset()


@pytest.mark.parametrize("method", ["update", "forward"])
def test_memory_does_not_grow_with_the_epoch(method):
    for metric, batch in [(CKA(), data(300)), (EffectiveRank(), data(300)[:1])]:
        for _ in range(30):
            getattr(metric, method)(*batch)
            assert all(sum(map(len, state)) < 1100 for state in metric.metric_state.values())


def test_collapse_is_seen_after_compaction():
    x, _ = data()
    point, rank, similarity = torch.full_like(x, 0.1), EffectiveRank(), CKA(unbiased=True)
    rank.update(point + 1e-6 * x)
    similarity.update(point, x)
    assert rank.compute() == pytest.approx(1)
    assert similarity.compute() == 0


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_feature_that_is_not_finite_gives_nan_after_compaction(bad):
    metrics, (x, y) = collection(), data()
    x[0, 0] = bad
    feed(metrics.update, x, y)
    assert all(value.isnan() for value in metrics.compute().values())


def test_a_collection_does_not_lend_compacted_rows_to_a_metric_of_samples():
    x, _ = data()
    metrics = MetricCollection([EffectiveRank(), RenyiEntropy(1.0)])
    for batch in x.split(500):
        metrics.update(batch)
    assert_close(metrics.compute()["RenyiEntropy"], functional.quadratic_entropy(x, 1.0))


def test_refused_empty_and_short_batches_and_a_saved_copy():
    (x, y), metric = data(), CKA(unbiased=True)
    assert metric(x[:3], y[:3]).isnan()
    metric.update(x[3:2000], y[3:2000])
    for call in (metric.update, metric):
        with pytest.raises(ValueError, match="y has 6 dimensions, and had 4"):
            call(x, x)
        with pytest.raises(ValueError, match="same number of samples"):
            call(x, y[1:])
        call(x[:0], y[:0])
    torch.save(metric, file := io.BytesIO())
    metric = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    metric.update(x[2000:].view(10, 50, 6).requires_grad_(), y[2000:].view(10, 50, 4))
    assert_close(metric.compute(), whole(x, y)["unbiased"])


def _on_rank(rank, _):
    """One rank compacts its rows, one keeps them, and one has none."""
    x, y = (each.tensor_split([2300, 2500])[rank] for each in data())
    metrics = collection()
    if len(x):
        feed(metrics.update, x, y)
    return metrics.compute()


@pytest.mark.slow
def test_ranks_combine(tmp_path):
    for result in run_on_ranks(_on_rank, 3, tmp_path):
        assert_close(result, whole(*data()))
