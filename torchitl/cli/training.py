"""`fit`, `validate`, `test` and `predict`: a LightningCLI, with a short form for tables."""

import argparse
import json
import logging
import os
import pickle
import re
import shlex
import sys
import tempfile
import traceback
import warnings
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

import torch

from torchitl.cli.config import StrictYaml, shortened
from torchitl.cli.options import TableParser, check_output, fail, table_arguments
from torchitl.cli.packages import lightning_package
from torchitl.lightning.table import TableDataModule

if TYPE_CHECKING:
    from pytorch_lightning.cli import LightningCLI
else:
    LightningCLI = object  # `run` mixes in that of the package that the user's classes are built on

EPOCHS = 40
_TABLE = "torchitl.lightning.table"
_LIBRARIES = re.compile(
    r"(torch|torchitl|pytorch_lightning|lightning|lightning_fabric|jsonargparse)(\.|$)"
)


def run(arguments: list[str]) -> None:
    """Turns the short form into LightningCLI's options, and runs that."""
    command, *rest = arguments
    parser = TableParser(
        f"{command} [TABLE]",
        "Any other option goes to LightningCLI, such as --config run.yaml, --trainer.max_epochs "
        "100 or --model.loss torch.nn.L1Loss. --print_config shows them all.",
        trains=command == "fit",
    )
    parser.add_argument(
        "--ckpt_path", "--ckpt-path", metavar="CKPT", help="a checkpoint of fit, or its folder"
    )
    if command == "fit":
        parser.add_argument("--epochs", type=int, help=f"({EPOCHS} for a table)")
    if command == "predict":
        parser.add_output("(TABLE-predictions.csv, here)")
    table, options, rest = parser.parse(rest)
    if table is not None and command.startswith("-"):  # the value of an option before the command
        rest, table = [table, *rest], None
    given, stored = table_arguments(options), None
    names_data = any(re.match(r"-c|--(config|data|model)(=|$|\.class_path)", word) for word in rest)
    if "ckpt_path" in options:
        checkpoint = _checkpoint_in(options.ckpt_path)
        stored = _stored_arguments(checkpoint)
        if not stored and (table or not (names_data or command.startswith("-"))):
            fail(
                f"{checkpoint} is no checkpoint file of a model that was trained on a table. "
                "Give the path that fit printed; any other model needs its --config, and no table"
            )
        rest.append(f"--ckpt_path={checkpoint}")
    if "epochs" in options:
        rest.append(f"--trainer.max_epochs={options.epochs}")
    if table is not None:
        given[{"test": "test_path", "predict": "predict_path"}.get(command, "path")] = table
    if command == "fit" and given and not stored and not names_data:
        if table is None:
            parser.error("name the table, a CSV file that exists")
        if "targets" not in given and not any(word.startswith("--data.") for word in rest):
            parser.error("name the column to predict with --target")
    if stored or (command == "fit" and table):
        _quieten()
        rest = [*_table_defaults(command, (stored or {}) | given), *rest]
    elif command in ("validate", "test", "predict") and not rest:
        _refuse_untrained(command)
    if given:
        rest.append(f"--data={json.dumps({'init_args': given})}")

    package = import_module(f"{lightning_package(rest)}.cli")
    command_class = type("Command", (_Command, package.LightningCLI), {})
    command_class(package, [command, *rest], options)


def _checkpoint_in(path: str) -> str:
    """A folder stands for the one checkpoint under it. A sharded checkpoint is itself a folder."""
    found = sorted(filter(Path.is_file, Path(path).rglob("*.ckpt")), key=os.path.getmtime)
    if len(found) > 1:
        fail(f"{path} holds {len(found)} checkpoints; name one, such as the newest, {found[-1]}")
    return str(found[0]) if found else path


def _stored_arguments(path: str) -> dict[str, Any] | None:
    """Those of the `TableDataModule` that a checkpoint was trained on, if any."""
    if not Path(path).is_file():
        if "://" in path or path in ("best", "last", "hpc", "null") or Path(path).is_dir():
            return None  # for Lightning to find
        fail(f"there is no checkpoint {path}")
    try:
        checkpoint = torch.load(path, map_location="meta", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError, LookupError, OSError):
        fail(f"{path} is no checkpoint that opens with weights_only=True")
    return checkpoint.get("TableDataModule", {}).get("arguments")


def _table_defaults(command: str, data: dict[str, Any]) -> list[str]:
    trainer: dict[str, Any] = {"logger": False, "enable_progress_bar": False}
    if command == "fit":
        best = {"monitor": "val_error", "filename": "best"}
        trainer = {
            "max_epochs": EPOCHS,
            "default_root_dir": str(Path("outputs", Path(data["path"]).stem)),
            "callbacks": [{"class_path": "ModelCheckpoint", "init_args": best}],
            "log_every_n_steps": 25,
            "enable_model_summary": False,
        }
    return [
        f"--seed_everything={data.get('seed', 0)}",
        f"--model={_TABLE}.TableRegressor",
        f"--data={json.dumps({'class_path': f'{_TABLE}.TableDataModule', 'init_args': data})}",
        f"--trainer={json.dumps(trainer | {'devices': 1})}",
    ]


def _refuse_untrained(command: str) -> NoReturn:
    fail(f"{command} needs a trained model; give --ckpt_path, a checkpoint that fit wrote")


class _Command(LightningCLI):
    """Reports mistakes briefly, refuses an untrained model, and writes predictions."""

    def __init__(self, package: Any, arguments: list[str], options: argparse.Namespace) -> None:
        class Parser(package.LightningArgumentParser):
            def error(self, message: str, ex: Exception | None = None) -> NoReturn:
                fail(shortened(message))

        self.arguments, self.yaml = arguments, StrictYaml()
        self.output: str | None = getattr(options, "output", None)
        self.overwrite: bool = getattr(options, "overwrite", False)
        settings = {"parser_mode": StrictYaml.MODE}
        super().__init__(
            trainer_class=package.Trainer,
            save_config_callback=package.SaveConfigCallback,
            parser_class=Parser,
            parser_kwargs={
                "prog": "torchitl",
                **settings,
                **dict.fromkeys(self.subcommands(), settings),
            },
        )

    def parse_arguments(self, parser: Any, args: Any) -> None:
        self.config = parser.parse_args(self.arguments)

    def before_instantiate_classes(self) -> None:
        if self.subcommand != "fit" and not self._get(self.config, "ckpt_path"):
            _refuse_untrained(str(self.subcommand))

    def instantiate_classes(self) -> None:
        try:
            super().instantiate_classes()
        except Exception as error:
            if _is_from_users_code(error):
                raise  # which needs its traceback
            fail("; ".join([shortened(str(error)), *self.yaml.empty_keys]))

    def instantiate_trainer(self, **kwargs: Any) -> Any:
        if isinstance(self.datamodule, TableDataModule):
            _quieten()
            if self.subcommand != "fit":  # several processes would each see a part, and pad it
                kwargs |= {"devices": 1, "num_nodes": 1, "strategy": "auto"}
                self.save_config_callback = None
        return super().instantiate_trainer(**kwargs)

    def before_fit(self) -> None:
        if isinstance(self.datamodule, TableDataModule):
            self.trainer.print(self.datamodule.summary())
            if "://" not in (folder := self.trainer.default_root_dir):
                _make_folder(folder)

    def after_fit(self) -> None:
        best = getattr(self.trainer.checkpoint_callback, "best_model_path", None)
        if best and isinstance(self.datamodule, TableDataModule):
            self.trainer.print(f"Next: torchitl test --ckpt_path {shlex.quote(best)}")

    def test(self, **kwargs: Any) -> None:
        if not isinstance(self.datamodule, TableDataModule):
            self.trainer.test(**kwargs)
            return
        kwargs["verbose"] = False
        (scores,) = self.trainer.test(**kwargs)
        data = self.datamodule
        path = data.test_path or data.path
        rows: Any = self.trainer.test_dataloaders
        kind = "held-out rows" if data.is_training_table(path) else "rows"
        print(f"Errors on {len(rows.dataset)} {kind} of {path}:")
        for name in (column["name"] for column in data.layout["targets"]):
            mae, rmse = scores[f"test_mae/{name}"], scores[f"test_rmse/{name}"]
            print(f"  {name!r}: MAE {mae:.5g}, RMSE {rmse:.5g}")

    def predict(self, **kwargs: Any) -> None:
        data, trainer = self.datamodule, self.trainer
        if isinstance(data, TableDataModule):
            source = data.predict_path or data.path
            output = self.output or f"{Path(source).stem}-predictions.csv"
            if Path(output).suffix.lower() not in (".csv", Path(source).suffix.lower()):
                fail(f"the predictions are CSV text, so --output must end in .csv, got {output}")
            check_output(output, source, data.path, kwargs["ckpt_path"], overwrite=self.overwrite)
            kwargs["return_predictions"] = True
            batches: Any = trainer.predict(**kwargs)
            data.write_predictions(torch.cat(batches), output)
        else:
            batches = trainer.predict(**kwargs)
            if batches is None:  # `return_predictions=False`, as beside a `BasePredictionWriter`
                return
            path = Path(self.output or Path(trainer.default_root_dir, "predictions.pt"))
            rank = f"-rank{trainer.global_rank}" if trainer.world_size > 1 else ""
            output = str(path.with_stem(path.stem + rank))
            _make_folder(str(path.parent))
            overwrite = self.overwrite or self.output is None  # the run's own folder
            check_output(output, kwargs["ckpt_path"], overwrite=overwrite)
            torch.save(batches, output)
        print(f"Wrote {output}")


def _make_folder(path: str) -> None:
    try:
        os.makedirs(path, exist_ok=True)
        tempfile.TemporaryFile(dir=path).close()
    except OSError as error:
        fail(f"cannot write in {path}: {error.strerror}")


def _is_from_users_code(error: BaseException | None) -> bool:
    if error is None:
        return False
    modules = (
        frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__)
    )
    own = any(
        not _LIBRARIES.match(name) and name not in sys.stdlib_module_names for name in modules
    )
    return own or _is_from_users_code(error.__cause__)


def _quieten() -> None:
    """Lightning's advice on workers and hardware is not for a table that is in memory."""
    for package in ("pytorch_lightning", "lightning_fabric", "lightning"):
        logging.getLogger(package).setLevel(logging.WARNING)
    warnings.filterwarnings("ignore", module="pytorch_lightning")
    warnings.formatwarning = lambda message, *_, **__: f"torchitl: warning: {message}\n"
