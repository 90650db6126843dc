"""Open files with the reader of their format."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from bigkrr.data.data_file import DataFile
from bigkrr.data.files.array_files import ArraySource, open_arrays
from bigkrr.data.files.libsvm import LibsvmSource
from bigkrr.data.files.workbooks import sheets_of
from bigkrr.data.tables.joined import joined
from bigkrr.data.tables.nested import UnnestedTable
from bigkrr.data.tables.parquet import ParquetTable
from bigkrr.data.tables.table import ReadOptions, Table
from bigkrr.data.tables.text import TextTable
from bigkrr.runtime.budget import Budget


def open_files(
    files: Sequence[DataFile], wanted: Collection[str], options: ReadOptions, budget: Budget
) -> Table | ArraySource:
    """The table or arrays in these files. `wanted` are the columns that the user or a model names."""

    def open_text(file: DataFile) -> Table:
        return TextTable(file, wanted, options, budget)

    kind = "text" if files[0].kind == "libsvm" and options.delimiter else files[0].kind
    if kind == "parquet":
        return UnnestedTable(
            joined(lambda file: ParquetTable(file, wanted, options, budget), files, wanted), wanted
        )
    if kind == "xlsx":
        options = replace(options, delimiter=",", decimal=".", thousands=None, encoding=None)
        files = [sheet for file in files for sheet in sheets_of(file, wanted, open_text)]
    if kind in ("text", "empty", "xlsx"):
        return joined(open_text, files, wanted)
    return LibsvmSource(files, budget) if kind == "libsvm" else open_arrays(files, budget)
