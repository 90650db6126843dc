"""Open files with the reader of their format."""

from collections.abc import Collection, Sequence

from bigkrr.data.files.array_files import ArraySource, open_arrays
from bigkrr.data.files.finding import DataFile
from bigkrr.data.tables.parquet import ParquetTable
from bigkrr.data.tables.table import ReadOptions, Table
from bigkrr.data.tables.text import TextTable
from bigkrr.runtime.budget import Budget


def open_files(
    files: Sequence[DataFile], wanted: Collection[str], options: ReadOptions, budget: Budget
) -> Table | ArraySource:
    """`wanted` are the columns that the user or a model names."""
    if files[0].kind == "text":
        return TextTable(files, wanted, options, budget)
    if files[0].kind == "parquet":
        return ParquetTable(files, options, budget)
    return open_arrays(files, budget)
