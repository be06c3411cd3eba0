"""`fit`, `validate`, `test` and `predict`: a LightningCLI, with a short form for tables."""

import json
import logging
import pickle
import re
import shlex
import sys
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
    table = rest.pop(0) if rest and not rest[0].startswith("-") and command[0] != "-" else None
    parser = TableParser(
        f"{command} [TABLE]",
        "Any other option goes to LightningCLI, such as --config run.yaml, --trainer.max_epochs "
        "100 or --model.loss torch.nn.L1Loss. --print_config shows them all.",
        trains=command == "fit",
    )
    parser.add_argument("--ckpt_path", "--ckpt-path", metavar="CKPT", help="a checkpoint of fit")
    if command == "predict":
        parser.add_argument("--output", metavar="FILE", help="(TABLE-predictions.csv, here)")
    options, rest = parser.parse_known_args(rest)
    given, stored = table_arguments(options), None
    if "ckpt_path" in options:
        stored = _stored_arguments(options.ckpt_path)
        rest.append(f"--ckpt_path={options.ckpt_path}")
    if table is not None:
        given[{"test": "test_path", "predict": "predict_path"}.get(command, "path")] = table
    if command == "fit" and table and not stored and "targets" not in given and not rest:
        parser.error("name the column to predict with --target")
    if stored or (command == "fit" and table):
        _quieten()
        rest = [*_table_defaults(command, (stored or {}) | given), *rest]
    elif table and "ckpt_path" in options:
        fail(f"{options.ckpt_path} was not trained on a table")
    elif command in ("validate", "test", "predict") and not rest:
        _refuse_untrained(command)
    if given:
        rest.append(f"--data={json.dumps({'init_args': given})}")

    package = import_module(f"{lightning_package(rest)}.cli")
    command_class = type("Command", (_Command, package.LightningCLI), {})
    command_class(package, [command, *rest], getattr(options, "output", None))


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

    def __init__(self, package: Any, arguments: list[str], output: str | None) -> None:
        class Parser(package.LightningArgumentParser):
            def error(self, message: str, ex: Exception | None = None) -> NoReturn:
                fail(shortened(message))

        self.arguments, self.output, self.yaml = arguments, output, StrictYaml()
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
        print(f"Errors on {'the held-out rows of ' * data.is_training_table(path)}{path}:")
        for name in (column["name"] for column in data.layout["targets"]):
            mae, rmse = scores[f"test_mae/{name}"], scores[f"test_rmse/{name}"]
            print(f"  {name!r}: MAE {mae:.5g}, RMSE {rmse:.5g}")

    def predict(self, **kwargs: Any) -> None:
        data, trainer = self.datamodule, self.trainer
        if isinstance(data, TableDataModule):
            source = data.predict_path or data.path
            output = self.output or f"{Path(source).stem}-predictions.csv"
            check_output(output, source, data.path, kwargs["ckpt_path"])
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
            path.parent.mkdir(parents=True, exist_ok=True)
            torch.save(batches, output)
        print(f"Wrote {output}")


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
