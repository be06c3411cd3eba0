"""Small data, models and Trainers for the tests of training."""

import copy

import pytorch_lightning as pl
import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

import torchitl
from torchitl.lightning import BiasCorrection, ForceMonitor, InformationPlane, KernelAnnealing
from torchitl.lightning.toy import MLP

OFFSET = 5.0
QUIET = {
    "accelerator": "cpu",
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
}


def trainer(*callbacks, package=pl, **settings):
    saves = any(isinstance(each, package.callbacks.Checkpoint) for each in callbacks)
    defaults = QUIET | {"max_epochs": 2, "enable_checkpointing": saves}
    return package.Trainer(callbacks=list(callbacks), **defaults | settings)


def samples(count=256, outputs=1):
    """A linear function with an offset that an entropy cannot see."""
    generator = torch.Generator().manual_seed(1)
    x = torch.randn(count, 3, generator=generator)
    noise = 0.1 * torch.randn(count, outputs, generator=generator)
    return x, 0.3 * x[:, :1] + OFFSET * torch.arange(1, outputs + 1) + noise


def sorted_samples(count=256):
    x, y = samples(count)
    order = y[:, 0].argsort()
    return x[order], y[order]


def loader(*tensors, batch_size=32, shuffle=False):
    return DataLoader(TensorDataset(*tensors or samples()), batch_size=batch_size, shuffle=shuffle)


class _Stream(IterableDataset):
    def __init__(self, batches):
        self.batches = batches

    def __iter__(self):
        return iter(self.batches)


def stream(*tensors):
    return DataLoader(_Stream(loader(*tensors)), None)


def network(outputs=1):
    torch.manual_seed(0)
    return MLP([3, 8, outputs])


def all_callbacks():
    return [
        BiasCorrection(),
        KernelAnnealing(2.0, 0.5),
        ForceMonitor(),
        InformationPlane(["model.1"]),
    ]


def own_module(model=None, loss=None, package=pl, lr=1e-3):
    """A LightningModule as a user would write it."""

    class Own(package.LightningModule):
        def __init__(self):
            super().__init__()
            self.criterion = torchitl.ErrorEntropyLoss(1.0) if loss is None else loss
            self.model = network() if model is None else model

        def forward(self, x):
            return self.model(x)

        def training_step(self, batch, batch_idx):
            return self.criterion(self(batch[0]), batch[1])

        def validation_step(self, batch, batch_idx):
            self.log("val_offset", (batch[1] - self(batch[0])).mean())

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), lr=lr)

    return Own()


def mean_error(module, data=None, checkpoint=None):
    """The largest of the outputs' mean errors."""
    x, y = data or samples()
    model = module.model
    if checkpoint is not None:
        state = torch.load(checkpoint, weights_only=True)["state_dict"]
        model = copy.deepcopy(model)
        model.load_state_dict({key.removeprefix("model."): value for key, value in state.items()})
    with torch.no_grad():
        return (y - model(x)).mean(0).abs().max().item()


def logged(trainer):
    return {name: value.item() for name, value in trainer.callback_metrics.items()}


def hooks(module: nn.Module):
    return sum(len(each._forward_hooks) + len(each._forward_pre_hooks) for each in module.modules())


def same_weights(first, second):
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0)
