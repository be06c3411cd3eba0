"""The command on YAML files, and those in configs/."""

import os
import subprocess
import sys
import traceback
from pathlib import Path

import pytest
import torch

from torchitl.lightning import MEERegressor
from torchitl.lightning.toy import NoisyRegression

ROOT = Path(__file__).parents[2]
SCRIPT = ROOT / "scripts" / "train.py"
CONFIGS = [
    pytest.param(path, id=path.stem, marks=[pytest.mark.slow] * (path.stem == "two_processes"))
    for path in sorted((ROOT / "configs").glob("*.yaml"))
    if path.stem != "table"
]
MEE = ROOT / "configs" / "mee.yaml"
SHORT = [
    "--trainer.logger=false",
    "--trainer.enable_progress_bar=false",
    "--trainer.accelerator=cpu",
]
OWN_CLASSES = """
import torch, torchitl, {package} as pl

class Net(pl.LightningModule):
    def __init__(self, lr: float):
        super().__init__()
        self.lr, self.layer, self.loss = lr, torch.nn.Linear(1, 1), torchitl.MEELoss()
    def training_step(self, batch):
        return self.loss(self.layer(batch[0]), batch[1])
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.lr)

class Data(pl.LightningDataModule):
    def train_dataloader(self):
        return torch.utils.data.DataLoader([(torch.zeros(1), torch.full((1,), 9.0))] * 4, 2)
"""
OWN_CONFIG = """
model: {{class_path: {module}.Net, init_args: {{lr: 1e-3}}}}
trainer:
  max_epochs: 1
  callbacks: [BiasCorrection, ModelCheckpoint]
"""


@pytest.fixture
def train(command):
    def run(*arguments):
        command(*arguments, *SHORT)
        next(Path().rglob("config.yaml")).unlink()  # without a logger, runs share one folder

    return run


def newest_checkpoint():
    return max(Path().rglob("*.ckpt"), key=lambda path: path.stat().st_mtime_ns)


@pytest.mark.parametrize("config", CONFIGS)
def test_every_config_learns_and_reloads_from_its_checkpoint_alone(train, config):
    arguments = ["fit", "--config", config, "--trainer.max_epochs=8"]
    if "devices" in config.read_text():
        loopback = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
        command = [sys.executable, SCRIPT, *arguments, *SHORT]
        subprocess.run(command, check=True, timeout=300, env=os.environ | loopback)
    else:
        train(*arguments)
    module = MEERegressor.load_from_checkpoint(newest_checkpoint(), weights_only=True)
    x, y = NoisyRegression().test_set.tensors
    assert (y - module(x)).abs().mean() < 0.6 * (y - y.mean()).abs().mean()
    assert module.lr == 3e-3


def test_a_windows_file_gives_the_same_model(train):
    Path("windows.yaml").write_text(MEE.read_text(), encoding="utf-8-sig", newline="\r\n")
    states = []
    for config in (MEE, "windows.yaml"):
        train("fit", "--config", config, "--trainer.max_epochs=1")
        states.append(torch.load(newest_checkpoint())["state_dict"])
    torch.testing.assert_close(*states, rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.usefixtures("command")
def test_a_config_is_utf8_in_any_locale():
    Path("greek.yaml").write_text("# σ\n" + MEE.read_text(), encoding="utf-8")
    ascii_locale = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    command = [sys.executable, SCRIPT, "fit", "--config=greek.yaml", "--print_config"]
    assert "lr: 0.003" in subprocess.check_output(command, env=os.environ | ascii_locale, text=True)


@pytest.mark.parametrize("package", ["pytorch_lightning", "lightning.pytorch"])
def test_own_classes_of_either_package_are_found(train, package):
    module = "own_" + package.replace(".", "_")
    Path(f"{module}.py").write_text(OWN_CLASSES.format(package=package))
    Path("own.yaml").write_text(OWN_CONFIG.format(module=module))
    train("fit", "--config=own.yaml", "--data", f"{module}.Data")
    assert torch.load(newest_checkpoint())["state_dict"]["layer.bias"] == pytest.approx(9)

    # The regressor follows the package of the user's DataModule.
    Path("own.yaml").write_text(
        "model: {class_path: MEERegressor, init_args: {model: "
        "{class_path: torch.nn.Linear, init_args: {in_features: 1, out_features: 1}}}}"
    )
    train("fit", "--config=own.yaml", "--data", f"{module}.Data", "--trainer.max_epochs=1")
    assert MEERegressor.load_from_checkpoint(newest_checkpoint()).model.in_features == 1
    given = torch.nn.Linear(1, 1)
    assert MEERegressor.load_from_checkpoint(newest_checkpoint(), model=given).model is given


@pytest.mark.parametrize(
    ("right", "wrong", "named"),
    [
        ("max_epochs", "max_epoch", "max_epoch"),
        ("sizes:", "size:", "size"),
        ("lr: 3e-3", "lr: fast", "lr"),
        ("noise: two_peaks", "noise: twopeaks", "twopeaks"),
        ("torchitl.MEELoss", "torchitl.MeeLoss", "MeeLoss"),
        ("torchitl.MEELoss", "torchitl.MEELoss\n      init_args: {tail: [1]}", "tail"),
        ("torchitl.MEELoss", "torchitl.MEELoss\n      init_args:\n        sigma: 0,5", "'0,5'"),
        ("noise: two_peaks", "noise:", "'noise' on line 16 has no value"),
        ("data:", "trainer: {}\ndata:", "'trainer' twice, on lines 13 and 18"),
        ("lr: 3e-3", "lr: 3e-3\n    lr: 1", "'lr' twice"),
    ],
)
def test_a_mistake_is_refused_by_name(refusal, right, wrong, named):
    Path("wrong.yaml").write_text(MEE.read_text().replace(right, wrong))
    assert named in refusal("fit", "--config", "wrong.yaml")


def test_an_empty_config_is_named(refusal):
    Path("empty.yaml").touch()
    assert refusal("fit", "--config", "empty.yaml") == "the config is empty"


def test_a_fault_in_the_users_own_code_keeps_its_traceback(command):
    classes = OWN_CLASSES.format(package="pytorch_lightning")
    Path("faulty.py").write_text(classes.replace("super().__init__()", "1 / 0"))
    with pytest.raises(ValueError, match="division by zero") as raised:
        command("fit", "--model=faulty.Net", "--model.lr=1")
    assert "faulty.py" in "".join(traceback.format_exception(raised.value))


@pytest.mark.parametrize("name", ["validate", "test", "predict"])
def test_an_untrained_model_is_not_scored(refusal, name):
    assert "give --ckpt_path" in refusal(name, "--config", MEE)


@pytest.mark.parametrize(
    "arguments",
    [
        ["--data.class_path=colorsys.Data"],
        ["--config=sub/outer.yaml"],
        ["--data=NoisyRegression", "--trainer.callbacks+=lightning.pytorch.callbacks.ModelSummary"],
    ],
    ids=str,
)
def test_the_package_is_told_however_a_class_is_named(train, monkeypatch, arguments):
    # The working directory comes before an installed module of the same name.
    monkeypatch.setitem(sys.modules, "colorsys", None)
    monkeypatch.delitem(sys.modules, "colorsys")
    classes = OWN_CLASSES.format(package="lightning.pytorch")
    Path("colorsys.py").write_text(classes.replace("torch.zeros(1)", "torch.zeros(4)"))
    Path("sub").mkdir()
    Path("sub/outer.yaml").write_text("data: inner.yaml")
    Path("sub/inner.yaml").write_text("class_path: colorsys.Data")
    network = "--model.model=torchitl.lightning.toy.MLP"
    train("fit", "--model=MEERegressor", network, "--trainer.max_epochs=1", *arguments)
    assert torch.load(newest_checkpoint())["global_step"] > 0


def test_every_command_takes_a_checkpoint(train):
    config = "--config", ROOT / "configs" / "textbook_mee.yaml"
    train("fit", *config, "--trainer.max_epochs=1")
    for name in ("fit", "validate", "test", "predict"):
        train(name, *config, "--trainer.max_epochs=2", "--ckpt_path", newest_checkpoint())
    assert torch.load(newest_checkpoint())["epoch"] == 1
    module = MEERegressor.load_from_checkpoint(newest_checkpoint())
    written = torch.cat(torch.load("outputs/textbook_mee/predictions.pt"))
    torch.testing.assert_close(written, module(NoisyRegression().test_set.tensors[0]))
