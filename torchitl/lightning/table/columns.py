"""What each column is, and how its cells become a network's inputs or targets.

A column is described by a dict of plain data, so that a checkpoint can hold it.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from torchitl.lightning.table.reading import Table, TableError, first_cell, listed

Column = dict[str, Any]

_IQR_TO_STD = 1 / 1.349
_SOFT_LIMIT = 4.0  # standard deviations, beyond which an input grows only as its logarithm
_FEW_LABELS, _MOST_LABELS = 50, 10_000
# As "2 kg", "$5", "1,5" and "USD350" do, but not "SI2" or "A-1".
_HOLDS_NUMBER = r"(?:^|[^\w-]|^-|\d)\d"


def describe_number(name: str, values: np.ndarray) -> Column:
    """Its centre and scale are the median and the quartiles' distance, which bear outliers."""
    known = values[~np.isnan(values)]
    low, centre, high = np.quantile(known, [0.25, 0.5, 0.75]) if len(known) else (0.0, 0.0, 0.0)
    scale = (high - low) * _IQR_TO_STD or (known.std() if len(known) and np.ptp(known) else 1.0)
    has_gaps = len(known) < len(values)
    return {"name": name, "centre": float(centre), "scale": float(scale), "has_gaps": has_gaps}


def read_inputs(
    table: Table, names: Sequence[str], categories: Sequence[str], ignore_case: bool | None
) -> dict[str, np.ndarray | pd.Series]:
    """Each column's numbers, or its labels. Columns that could be either are refused together."""
    columns: dict[str, np.ndarray | pd.Series] = {}
    problems: dict[str, list[str]] = defaultdict(list)  # by their remedy
    for name in names:
        is_chosen = name in categories
        if not is_chosen:
            numbers, others = table.parse(name)
            if not len(others):
                columns[name] = numbers
                continue
        labels = columns[name] = table.text(name)
        distinct = pd.Series(labels.unique())
        spellings = distinct[distinct.str.casefold().duplicated(keep=False)]
        if not is_chosen and _may_be_numbers(labels):
            problems[
                "Set decimal, thousands or missing, or correct the cells, to read numbers; "
                "or else list each such column under categories or ignore"
            ].append(f"{first_cell(name, others)}, which is no number")
        elif len(distinct) > _MOST_LABELS:
            problems["List it under ignore"].append(
                f"column {name!r} has {len(distinct)} labels, and the limit is {_MOST_LABELS}"
            )
        elif not is_chosen and len(distinct) > max(_FEW_LABELS, len(labels) / 2):
            problems["List it under ignore or categories"].append(
                f"column {name!r} has {len(distinct)} labels in {len(labels)} rows, as names or "
                "free text have"
            )
        elif ignore_case is None and len(spellings):
            alike = spellings[spellings.str.casefold() == spellings.iloc[0].casefold()]
            problems["Set ignore_case to true if they are the same, or else to false"].append(
                f"column {name!r} has the labels {listed(list(alike))}"
            )
    if problems:
        parts = (";\n  ".join(found) + f". {remedy}" for remedy, found in problems.items())
        raise TableError(f"{table.path}: " + "\n  ".join(parts))
    return columns


def _may_be_numbers(labels: pd.Series) -> bool:
    """Whether half of its filled cells, or half of its labels, hold a number."""
    counts = labels[labels != ""].value_counts()
    holds = counts.index.str.contains(_HOLDS_NUMBER)
    return bool(holds.mean() >= 0.5 or counts[holds].sum() >= counts.sum() / 2)


def describe_input(name: str, values: np.ndarray | pd.Series, ignore_case: bool) -> Column:
    if isinstance(values, np.ndarray):
        return describe_number(name, values)
    labels = values.str.casefold() if ignore_case else values
    return {"name": name, "labels": sorted(labels.unique()), "ignore_case": ignore_case}


def standardised(column: Column, values: np.ndarray) -> np.ndarray:
    return (values - column["centre"]) / column["scale"]


def packed(columns: Sequence[Column], values: Sequence[np.ndarray | pd.Series]) -> Tensor:
    """(rows, columns): a standardised number or a label's index; NaN for a gap or a new label."""
    parts = []
    for column, own in zip(columns, values, strict=True):
        if "labels" in column:
            labels = pd.Series(own).str.casefold() if column["ignore_case"] else own
            codes = pd.Index(column["labels"]).get_indexer(labels)
            parts.append(np.where(codes < 0, np.nan, codes))
        else:
            scores = standardised(column, np.asarray(own))
            parts.append(_SOFT_LIMIT * np.arcsinh(scores / _SOFT_LIMIT))
    return torch.from_numpy(np.stack(parts, 1)).float()


class Unpack(torch.nn.Module):
    """From packed rows to a network's inputs: numbers, marks for their gaps, and one-hot labels.

    That is done per batch, so that the table's memory does not grow with the number of labels.
    """

    numbers: Tensor
    gaps: Tensor
    categories: Tensor
    starts: Tensor

    def __init__(self, columns: Sequence[Column]) -> None:
        super().__init__()
        counts = [len(column["labels"]) for column in columns if "labels" in column]
        places = {
            "numbers": [at for at, column in enumerate(columns) if "labels" not in column],
            "gaps": [at for at, column in enumerate(columns) if column.get("has_gaps")],
            "categories": [at for at, column in enumerate(columns) if "labels" in column],
            "starts": np.cumsum([0, *counts])[:-1].tolist(),
        }
        for name, indices in places.items():
            self.register_buffer(name, torch.tensor(indices, dtype=torch.long), persistent=False)
        self.labels = sum(counts)
        self.width = len(self.numbers) + len(self.gaps) + self.labels

    def forward(self, rows: Tensor) -> Tensor:
        is_known, rows = ~rows.isnan(), rows.nan_to_num()
        places = rows[:, self.categories].long() + self.starts
        one_hot = rows.new_zeros(len(rows), self.labels)
        one_hot.scatter_(1, places, is_known[:, self.categories].to(rows.dtype))
        return torch.cat([rows[:, self.numbers], ~is_known[:, self.gaps], one_hot], 1)
