import pytest

from tests import dense
from tests.lightning import runs
from torchitl.metrics import ErrorEntropy


def test_self_log_gives_each_epochs_value_and_checkpoints_hold_no_samples(package):
    module, (x, y) = runs.own_module(package=package), runs.samples(100)
    module.entropy = ErrorEntropy(0.2)

    def validation_step(batch, batch_idx):
        module.entropy(module(batch[0]), batch[1])
        module.log("val_entropy", module.entropy)

    module.validation_step = validation_step
    trainer = runs.trainer(package=package)
    trainer.fit(module, runs.loader(), runs.loader(x, y))
    expected = dense.quadratic_entropy((y - module(x)).double(), 0.2).item()
    assert trainer.callback_metrics["val_entropy"] == pytest.approx(expected, abs=1e-5)
    assert not any("entropy" in key for key in module.state_dict())
