"""A LightningDataModule for a table in a CSV file."""

import csv
import dataclasses
import hashlib
import os
import re
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, RandomSampler

from torchitl.lightning._packages import LightningDataModule
from torchitl.lightning.table import columns, suspect_rows
from torchitl.lightning.table.reading import Dialect, Table, TableError, first_cell, listed

Names = str | Sequence[str]

_FEWEST_ROWS = 20
_FEWEST_STEPS, _USUAL_STEPS = 25, 100  # in an epoch
_SMALLEST_BATCH, _LARGEST_BATCH = 128, 4096
_FORMULA = re.compile(r"^(?=\s*[=+@-]|[\t\r])(?!\s*[+-]?[\d.,]*([eE][+-]?\d+)?\s*$)")


class TableDataModule(LightningDataModule):
    """Reads a CSV file with a header, and gives batches of `(x, y, weights)` to a `TableRegressor`.

    Every column that has a name is an input, unless it is a target, the weight, or ignored. A
    column is one of numbers if all its cells are numbers or missing, and otherwise one of labels;
    where that is in doubt, a `TableError` names the argument that settles it. The centres, scales
    and labels come from the training rows, and are stored in the checkpoint with the split.

    Args:
        path: The table to train on.
        targets: The names of the columns to predict. A missing target has weight 0.
        weight: The name of a column with each row's weight.
        categories: Columns to read as labels, whatever they hold.
        ignore: Columns to leave out.
        ignore_case: Whether labels that differ only in letter case are the same. It is asked for
            if there are such labels.
        separator: Between the columns.
        decimal: The decimal mark. By default a point, or a comma if `thousands` is a point. It is
            asked for if the separator is no comma, and a column's points could be either.
        thousands: The mark between groups of three digits, if any.
        skip_rows: The number of lines above the header.
        encoding: Of the file's text.
        missing: Marks for a missing number, besides an empty cell, NA, N/A, #N/A, NaN and null.
        multiline: Accept a quoted cell of several lines even if it looks like rows of the table.
        all_rows: Accept a row that looks like a total. When testing on another table, also score
            the rows that have the inputs of a training row. It is not stored.
        validation: The share of rows that choose the best epoch.
        test: The share of rows that are held out for `test`.
        ordered: Hold out the last rows, as a time series needs, and not random ones.
        seed: Of the split.
        batch_size: By default 128, and more for tables of over 12,800 rows.
        test_path: Another table to test on, in place of the held-out rows.
        predict_path: The table to predict. By default, `path`.
    """

    def __init__(
        self,
        path: str | os.PathLike,
        targets: Names,
        *,
        weight: str | None = None,
        categories: Names = (),
        ignore: Names = (),
        ignore_case: bool | None = None,
        separator: str = ",",
        decimal: str | None = None,
        thousands: str | None = None,
        skip_rows: int = 0,
        encoding: str = "utf-8",
        missing: Names = (),
        multiline: bool = False,
        all_rows: bool = False,
        validation: float = 0.15,
        test: float = 0.15,
        ordered: bool = False,
        seed: int = 0,
        batch_size: int | None = None,
        test_path: str | None = None,
        predict_path: str | None = None,
    ) -> None:
        super().__init__()
        self.path, self.test_path, self.predict_path = os.fspath(path), test_path, predict_path
        self.targets, self.weight = _as_list(targets), weight
        self.categories, self.ignore = _as_list(categories), _as_list(ignore)
        self.ignore_case, self.all_rows, self.batch_size = ignore_case, all_rows, batch_size
        self.dialect = Dialect(
            separator, decimal, thousands, skip_rows, encoding, _as_list(missing), multiline
        )
        self.split: dict[str, Any] = {
            "validation": validation,
            "test": test,
            "ordered": ordered,
            "seed": seed,
        }
        if not self.targets:
            raise TableError("targets must name at least one column")
        if not (validation > 0 and test >= 0 and validation + test < 1):
            raise TableError(
                "validation must be above 0, test at least 0, and their sum below 1, "
                f"got {validation} and {test}"
            )
        if not 0 <= seed < 2**32:
            raise TableError(f"seed must be from 0 to {2**32 - 1}, got {seed}")
        if batch_size is not None and batch_size < 1:
            raise TableError(f"batch_size must be at least 1, got {batch_size}")
        self._tables: dict[str, Table] = {}
        self._layout: dict[str, Any] | None = None
        self._parts: list[Rows] | None = None

    @property
    def layout(self) -> dict[str, Any]:
        """The "inputs" and "targets" as in training, the "split", and how to know the rows again.

        That is by a "digest" of all targets, and a fingerprint of each row that a fit has "seen".
        """
        if self._layout is None:
            training, validation, _ = self._split_rows(self.path)
            layout = self.describe(training)
            seen = self._fingerprints(layout, self.path)[np.r_[training, validation]]
            known = {"digest": self._digest(self.path), "seen": suspect_rows.as_text(seen)}
            self._layout = layout | known
        return self._layout

    def use_layout(self, layout: dict[str, Any]) -> None:
        """Read and split tables as they were for a model that is trained already."""
        stored = [column["name"] for column in layout["targets"]]
        if [name.strip().casefold() for name in self.targets] != [s.casefold() for s in stored]:
            raise TableError(f"the model predicts {listed(stored)}, not {listed(self.targets)}")
        if layout != self._layout:
            self._layout, self.split, self._parts = layout, layout["split"], None

    def state_dict(self) -> dict[str, Any]:
        arguments = {"path": os.path.abspath(self.path), **dataclasses.asdict(self.dialect)}
        for name in ("targets", "weight", "categories", "ignore", "ignore_case", "batch_size"):
            arguments[name] = getattr(self, name)
        return {"arguments": arguments | self.split, "layout": self.layout}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.use_layout(state_dict["layout"])

    def train_dataloader(self) -> DataLoader:
        return self.shuffled(self._own_parts()[0])

    def val_dataloader(self) -> DataLoader:
        return _in_order(self._own_parts()[1])

    def test_dataloader(self) -> DataLoader:
        path = self.test_path or self.path
        is_known = self.is_training_table(path)
        chosen = self._split_rows(path)[2] if is_known else self._unseen_rows(path)
        rows = self.encode(self.layout, path).subset(chosen)
        if not is_known:
            self._warn_of_new_values(path, rows.tensors[0], chosen)
        if not len(rows):
            raise TableError("there is no row to test on; give test_path, or fit with test above 0")
        return _in_order(rows)

    def predict_dataloader(self) -> DataLoader:
        path = self.predict_path or self.path
        x = self._inputs(self.layout, path)
        self._warn_of_new_values(path, x, np.arange(len(x)))
        return _in_order(Rows(x))

    def write_predictions(self, predictions: Tensor, path: str) -> None:
        """Write the predicted table again, with a column `predicted_<name>` for each target."""
        table = self._table(self.predict_path or self.path)
        header = pd.DataFrame([table.names])
        # A spreadsheet would run a cell that starts as a formula does.
        cells = pd.concat([header, table.cells], ignore_index=True)
        cells = cells.apply(lambda column: column.str.replace(_FORMULA, "'", regex=True))
        for column, values in zip(self.layout["targets"], predictions.T.tolist(), strict=True):
            name = f"predicted_{column['name']}"
            if name in table.names:
                raise TableError(f"{table.path} has a column {name!r} already; rename it")
            digits = max(6 - int(np.floor(np.log10(column["scale"]))), 0)
            numbers = (f"{each:.{digits}f}".replace(".", self.dialect.point) for each in values)
            cells[name] = [name, *numbers]
        with open(path, "w", encoding=table.encoding, newline="") as file:
            csv.writer(file, delimiter=self.dialect.separator).writerows(cells.to_numpy())

    def summary(self) -> str:
        """How the table was read, for the user to check."""
        table, inputs = self._table(self.path), self.layout["inputs"]
        unused = len(table) - len(self.labelled_rows(self.path))
        lines = [f"{self.path}: {len(table)} rows"]
        lines[0] += f", of which {unused} have no target or no weight" if unused else ""
        kinds = {
            "targets": self.layout["targets"],
            "numbers": [column for column in inputs if "labels" not in column],
            "categories": [column for column in inputs if "labels" in column],
        }
        for kind, own in kinds.items():
            lines += [f"  {kind}: {listed([column['name'] for column in own])}"] if own else []
        if unnamed := table.names.count(""):
            lines.append(f"  left out: {unnamed} column(s) without a name")
        return "\n".join(lines)

    def is_training_table(self, path: str) -> bool:
        """Whether it has the same targets in the same order, and no seen row has moved."""
        if self._digest(path) != self.layout["digest"]:
            return False
        seen = suspect_rows.from_text(self.layout["seen"])
        own = self._fingerprints(self.layout, path)[self.rows_in_split_order(path)[: len(seen)]]
        return not np.isin(own[own != seen], seen).any()

    def labelled_rows(self, path: str) -> np.ndarray:
        """The indices of the rows that have a target with some weight."""
        return np.flatnonzero(self._targets_and_weights(path)[1].any(1))

    def rows_in_split_order(self, path: str) -> np.ndarray:
        """The labelled rows' indices. A `RandomState` gives the same in every NumPy."""
        rows, split = self.labelled_rows(path), self.split
        return rows if split["ordered"] else np.random.RandomState(split["seed"]).permutation(rows)

    def describe(self, training_rows: np.ndarray) -> dict[str, Any]:
        """The columns and the split of a `layout`, from these rows of the table."""
        self._refuse_totals(self.path)
        table = self._table(self.path)
        targets = [table.find(name) for name in self.targets]
        taken = {"", *targets, *map(table.find, self.ignore + _as_list(self.weight))}
        names = [name for name in table.names if name not in taken]
        if not names:
            raise TableError(f"{self.path} has no column left to predict from")
        categories = [table.find(name) for name in self.categories]
        inputs = columns.read_inputs(table, names, categories, self.ignore_case)
        values, weights = self._targets_and_weights(self.path)
        for name, own in zip(targets, weights[training_rows].T, strict=True):
            if not own.any():
                raise TableError(f"{self.path} has no value of {name!r} in its training rows")
        known = np.where(weights > 0, values, np.nan)[training_rows]
        return {
            "inputs": [
                columns.describe_input(name, own[training_rows], self.ignore_case is not False)
                for name, own in inputs.items()
            ],
            "targets": list(map(columns.describe_number, targets, known.T)),
            "split": self.split,
        }

    def encode(self, layout: dict[str, Any], path: str) -> "Rows":
        """All rows of a table. A target without weight is 0, so that any loss can take it."""
        values, weights = self._targets_and_weights(path)
        scores = np.stack(list(map(columns.standardised, layout["targets"], values.T)), 1)
        y, weights = np.where(weights > 0, scores, 0), weights / (weights.max() or 1)
        tensors = (torch.from_numpy(each).float() for each in (y, weights))
        return Rows(self._inputs(layout, path), *tensors)

    def shuffled(self, rows: "Rows") -> DataLoader:
        """An epoch passes over a small table several times, so that it has enough steps."""
        x, y, weights = rows.tensors
        if (weights == weights[0, 0]).all():  # which is quicker, and suits any loss
            rows = Rows(x, y)
        usual = min(max(len(rows) // _USUAL_STEPS, _SMALLEST_BATCH), _LARGEST_BATCH)
        size = min(self.batch_size or usual, len(rows))
        steps = max(-(-len(rows) // size), _FEWEST_STEPS)
        sampler = RandomSampler(rows, num_samples=steps * size)
        return DataLoader(rows, batch_size=size, sampler=sampler, collate_fn=tuple)

    def _table(self, path: str) -> Table:
        if path not in self._tables:
            self._tables[path] = Table(path, self.dialect)
        return self._tables[path]

    def _targets_and_weights(self, path: str) -> tuple[np.ndarray, np.ndarray]:
        table = self._table(path)
        values = np.stack([table.numbers(name) for name in self.targets], 1)
        weights = np.isfinite(values).astype(float)
        if self.weight is not None:
            own = table.numbers(self.weight)
            if len(bad := table.text(self.weight)[~(own >= 0) & weights.any(1)]):
                raise TableError(
                    f"{path}: {first_cell(self.weight, bad)}, but a weight must be 0 or more"
                )
            weights *= np.nan_to_num(own)[:, None]
        return values, weights

    def _inputs(self, layout: dict[str, Any], path: str) -> Tensor:
        table, inputs = self._table(path), layout["inputs"]
        values = [(table.text if "labels" in c else table.numbers)(c["name"]) for c in inputs]
        return columns.packed(inputs, values)

    def _fingerprints(self, layout: dict[str, Any], path: str) -> np.ndarray:
        return suspect_rows.fingerprints(self._inputs(layout, path))

    def _refuse_totals(self, path: str) -> None:
        rows = suspect_rows.totals(self._targets_and_weights(path)[0])
        if len(rows) and not self.all_rows:
            raise TableError(
                f"data row {rows[0] + 1} of {path} is the total of the others. "
                "Delete it, or set all_rows if that is chance"
            )

    def _unseen_rows(self, path: str) -> np.ndarray:
        """The indices of the rows to score in a table that is not the one of training."""
        self._refuse_totals(path)
        rows, seen = self.labelled_rows(path), suspect_rows.from_text(self.layout["seen"])
        is_seen = np.isin(self._fingerprints(self.layout, path)[rows], seen)
        if not is_seen.any():
            return rows
        found = f"{path}: {is_seen.sum()} of {len(rows)} rows have the inputs of a training row"
        if self.all_rows:
            warnings.warn(f"{found}, and are scored too", stacklevel=1)
            return rows
        found += ", and are left out. Set all_rows if they are new observations"
        if is_seen.all():
            raise TableError(found)
        warnings.warn(found, stacklevel=1)
        return rows[~is_seen]

    def _warn_of_new_values(self, path: str, x: Tensor, rows: np.ndarray) -> None:
        for column, is_new in zip(self.layout["inputs"], x.isnan().T.numpy(), strict=True):
            if is_new.any() and not column.get("has_gaps"):
                cells = self._table(path).text(column["name"]).iloc[rows[is_new]]
                warnings.warn(
                    f"{path}: {first_cell(column['name'], cells)}, which training never saw. "
                    f"{len(cells)} row(s) are predicted without this column",
                    stacklevel=1,
                )

    def _split_rows(self, path: str) -> list[np.ndarray]:
        """The indices of the training, validation and test rows."""
        rows, split = self.rows_in_split_order(path), self.split
        held = [int(np.ceil(len(rows) * split[name])) for name in ("validation", "test")]
        if len(rows) < _FEWEST_ROWS or sum(held) >= len(rows):
            raise TableError(
                f"{path} has {len(rows)} rows with a target; "
                f"it needs at least {_FEWEST_ROWS}, and some that are not held out"
            )
        return np.split(rows, [len(rows) - sum(held), len(rows) - held[1]])

    def _own_parts(self) -> list["Rows"]:
        """The training and validation rows."""
        if self._parts is None:
            if not self.is_training_table(self.path):
                raise TableError(
                    f"the rows of {self.path} are not those that the model was trained on, "
                    "so its split is unknown. Fit a new model"
                )
            rows = self.encode(self.layout, self.path)
            self._parts = [rows.subset(indices) for indices in self._split_rows(self.path)[:2]]
        return self._parts

    def _digest(self, path: str) -> str:
        values, weights = self._targets_and_weights(path)
        return hashlib.sha256(np.where(weights > 0, values, np.inf).tobytes()).hexdigest()


class Rows(Dataset):
    """Tensors from which a DataLoader takes a whole batch at once."""

    def __init__(self, *tensors: Tensor) -> None:
        self.tensors = tensors

    def __len__(self) -> int:
        return len(self.tensors[0])

    def __getitem__(self, index: Any) -> tuple[Tensor, ...]:
        return tuple(tensor[index] for tensor in self.tensors)

    def __getitems__(self, indices: list[int]) -> tuple[Tensor, ...]:
        return self[torch.tensor(indices)]

    def subset(self, indices: np.ndarray) -> "Rows":
        return Rows(*self[torch.from_numpy(indices)])


def _in_order(rows: Rows) -> DataLoader:
    return DataLoader(rows, batch_size=_LARGEST_BATCH, collate_fn=tuple)


def _as_list(names: Names | None) -> list[str]:
    return [names] if isinstance(names, str) else list(names or ())
