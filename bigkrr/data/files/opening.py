"""Open files with the reader of their format."""

from collections.abc import Collection, Sequence
from functools import partial

from bigkrr.data.data_file import DataFile
from bigkrr.data.files.array_files import ArraySource, open_arrays
from bigkrr.data.files.libsvm import LibsvmSource
from bigkrr.data.files.workbooks import open_workbooks
from bigkrr.data.tables.parquet import ParquetTable
from bigkrr.data.tables.partitioned import with_partitions
from bigkrr.data.tables.table import ReadOptions, Table
from bigkrr.data.tables.text import TextTable
from bigkrr.runtime.budget import Budget

TABLE_READERS = {"text": TextTable, "empty": TextTable, "parquet": ParquetTable, "xlsx": open_workbooks}


def open_files(
    files: Sequence[DataFile], wanted: Collection[str], options: ReadOptions, budget: Budget
) -> Table | ArraySource:
    """`wanted` are the columns that the user or a model names."""
    kind = "text" if files[0].kind == "libsvm" and options.delimiter else files[0].kind
    if kind in TABLE_READERS:
        return with_partitions(
            partial(TABLE_READERS[kind], wanted=wanted, options=options, budget=budget), files, wanted
        )
    return LibsvmSource(files, budget) if kind == "libsvm" else open_arrays(files, budget)
