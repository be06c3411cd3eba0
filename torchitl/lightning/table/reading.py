"""A file's cells as text, and the numbers that they spell."""

import codecs
import dataclasses
import re
import unicodedata
from collections.abc import Sequence

import numpy as np
import pandas as pd

_MISSING = ("", "na", "n/a", "#n/a", "nan", "null")
_NUMBER = r"[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?"
_TYPOGRAPHY = str.maketrans("\N{MINUS SIGN}\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}", "-  ")
_MOST_NAMES_SHOWN = 12
_LAYOUT_HINT = "Set separator if columns are parted otherwise, or skip_rows if there is a title"


class TableError(ValueError):
    """The table is not as the arguments describe it."""


@dataclasses.dataclass
class Dialect:
    """How a file is written. `TableDataModule` describes the fields."""

    separator: str = ","
    decimal: str | None = None
    thousands: str | None = None
    skip_rows: int = 0
    encoding: str = "utf-8"
    missing: Sequence[str] = ()
    multiline: bool = False

    def __post_init__(self) -> None:
        self.separator = "\t" if self.separator == r"\t" else self.separator
        self.thousands = self.thousands and self.thousands.translate(_TYPOGRAPHY)
        for name in ("separator", "decimal", "thousands"):
            if getattr(self, name) is not None and len(getattr(self, name)) != 1:
                raise TableError(f"{name} must be one character, got {getattr(self, name)!r}")
        if self.point == self.thousands:
            raise TableError(f"decimal and thousands must differ, got {self.point!r} for both")

    @property
    def point(self) -> str:
        return self.decimal or ("," if self.thousands == "." else ".")

    @property
    def point_is_in_doubt(self) -> bool:
        """Other separators are used where 1.250 is over a thousand."""
        return self.separator != "," and self.decimal is None and self.thousands is None


class Table:
    """The rows of a file that are not empty, as text, under the names in its header."""

    def __init__(self, path: str, dialect: Dialect) -> None:
        self.path, self.dialect = path, dialect
        try:
            # Opened here, as pandas would also fetch a URL.
            with open(path, encoding=dialect.encoding, newline="") as file:
                if file.buffer.peek().startswith(codecs.BOM_UTF8):  # type: ignore[attr-defined]
                    file.reconfigure(encoding="utf-8-sig")
                self.encoding = file.encoding
                cells = pd.read_csv(
                    file,
                    sep=dialect.separator,
                    header=None,  # or pandas would rename columns that share a name
                    skiprows=dialect.skip_rows,
                    skipinitialspace=True,
                    dtype=str,
                    na_filter=False,
                )
        except UnicodeError as error:
            raise TableError(
                f"{path} is not {dialect.encoding} text. Save it as CSV in UTF-8, "
                "or set encoding, such as cp1252 or utf-16"
            ) from error
        except pd.errors.ParserError as error:
            cause = str(error).strip().rpartition("error: ")[2]
            raise TableError(f"cannot read {path}: {cause}. {_LAYOUT_HINT}") from error
        except (OSError, LookupError, pd.errors.EmptyDataError) as error:
            raise TableError(f"cannot read {path}: {error}") from error
        cells = cells.fillna("")
        cells = cells[cells.apply(lambda column: column.str.strip() != "").any(axis=1)]
        if len(cells) < 2:
            raise TableError(f"{path} needs a header and at least one row")
        self.names = [_tidy(name) for name in cells.iloc[0]]
        self.cells = cells.iloc[1:].reset_index(drop=True)
        if not dialect.multiline:
            self._refuse_rows_in_cells(cells)

    def __len__(self) -> int:
        return len(self.cells)

    def find(self, name: str) -> str:
        """A column's name as the header spells it. Letter case counts only where it must."""
        found = [own for own in self.names if own == _tidy(name)] or [
            own for own in self.names if own.casefold() == _tidy(name).casefold()
        ]
        if len(found) > 1:
            raise TableError(f"{self.path} has {len(found)} columns named {name!r}; rename them")
        if not found:
            raise TableError(
                f"{self.path} has no column {name!r}, only {listed(self.names)}. {_LAYOUT_HINT}"
            )
        return found[0]

    def text(self, name: str) -> pd.Series:
        return self.cells[self.names.index(self.find(name))].map(_tidy)

    def parse(self, name: str) -> tuple[np.ndarray, pd.Series]:
        """A column in float64, NaN where a cell is no number; and those that are not missing."""
        dialect, text = self.dialect, self.text(name)
        codes, distinct = text.factorize()
        spelled = pd.Series(distinct)
        plain = spelled.str.translate(_TYPOGRAPHY)
        if dialect.thousands is not None:
            is_grouped = plain.str.fullmatch(_grouped(dialect.thousands, dialect.point))
            plain = plain.mask(is_grouped, plain.str.replace(dialect.thousands, ""))
        if dialect.point != ".":  # they change places, so that a point is no longer valid
            plain = plain.str.translate({ord(dialect.point): ".", ord("."): dialect.point})
        markers = [*_MISSING, *(marker.strip().casefold() for marker in dialect.missing)]
        is_missing = spelled.str.casefold().isin(markers)
        numbers = plain.where(plain.str.fullmatch(_NUMBER) & ~is_missing).astype(float).to_numpy()
        is_other = ~np.isfinite(numbers) & ~is_missing.to_numpy()
        if dialect.point_is_in_doubt:
            pointed = plain[plain.str.contains(".", regex=False) & np.isfinite(numbers)]
            if len(pointed) and pointed.str.fullmatch(_grouped(".", ",")).all():
                raise TableError(
                    f"{self.path}: {first_cell(name, text[codes == pointed.index[0]])}. "
                    "Set decimal or thousands to '.', to say which the point is"
                )
        return numbers[codes], text[is_other[codes]]

    def numbers(self, name: str) -> np.ndarray:
        """A column in float64, NaN where a value is missing."""
        numbers, others = self.parse(name)
        if len(others):
            remedy = "Set decimal, thousands or missing to say how to read it, or correct the cell"
            if not self.text(name).str.contains(r"\d").any():
                remedy = "The column holds only text, and is needed as numbers"
            raise TableError(
                f"{self.path}: {first_cell(name, others)}, which is no number. {remedy}"
            )
        return numbers

    def _refuse_rows_in_cells(self, cells: pd.DataFrame) -> None:
        """Two stray quote marks make one cell of all that lies between them."""
        for name, column in zip(self.names, cells.to_numpy().T, strict=True):
            for row, cell in enumerate(column):
                spans_lines = "\n" in cell or "\r" in cell
                if spans_lines and cell.count(self.dialect.separator) >= len(self.names) - 1:
                    place = f"data row {row}" if row else "the header"
                    raise TableError(
                        f"{self.path}: a quote mark in {place}, column {name[:40]!r}, makes one "
                        f"cell of {len((cell + ' ').splitlines())} lines that look like rows. "
                        "Delete the mark, or set multiline if they are one cell"
                    )


def _grouped(thousands: str, point: str) -> str:
    """The pattern of a number whose digits are in groups of three."""
    return rf"[+-]?[1-9]\d{{0,2}}(?:{re.escape(thousands)}\d{{3}})+(?:{re.escape(point)}\d*)?"


def _tidy(text: str) -> str:
    """Without spaces around it, and with each accent spelled in one way."""
    return unicodedata.normalize("NFC", text.strip())


def first_cell(name: str, cells: pd.Series) -> str:
    return f"column {name!r} has {cells.iloc[0][:40]!r} in data row {cells.index[0] + 1}"


def listed(names: Sequence[str]) -> str:
    shown = ", ".join(repr(name[:60]) for name in names[:_MOST_NAMES_SHOWN])
    rest = len(names) - _MOST_NAMES_SHOWN
    return f"{shown} and {rest} more" if rest > 0 else shown
