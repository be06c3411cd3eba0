"""Regression on a table in a CSV file. It needs `pip install 'torchitl[cli]'`."""

from torchitl.lightning.table.data import TableDataModule
from torchitl.lightning.table.reading import TableError
from torchitl.lightning.table.regressor import TableRegressor

__all__ = ["TableDataModule", "TableError", "TableRegressor"]
