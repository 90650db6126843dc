"""Tables of which some columns are in the names of folders: year=2020/part-0.csv."""

from collections.abc import Callable, Collection, Generator, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import groupby
from typing import Any

import pyarrow as pa

from bigkrr.data.data_file import DataFile
from bigkrr.data.tables.header import Columns
from bigkrr.data.tables.table import Batch, Table

Opener = Callable[[Sequence[DataFile]], Table]


def with_partitions(open_table: Opener, files: Sequence[DataFile], wanted: Collection[str]) -> Table:
    """Folders in the path that the user typed add a column only if it is `wanted`."""
    keys = dict.fromkeys(key for file in files for key in file.partitions)
    typed = dict.fromkeys(key for file in files for key in file.all_partitions if key not in keys)
    keys |= dict.fromkeys(named_among(list(typed), wanted))
    table = PartitionedTable(open_table, files, list(keys)) if keys else open_table(files)
    for key in typed:
        if key not in table.columns and len({file.all_partitions.get(key) for file in files}) > 1:
            table.notes.append(f"Left out, in the paths given: {key}. Name the folder above to use it.")
    return table


def named_among(names: Sequence[str], wanted: Collection[str]) -> list[str]:
    """Those of `names` that flags or a model ask for."""
    if not names:
        return []
    columns = Columns(names, "The table")
    found = {columns.find(part) for entry in wanted for part in (entry, *entry.split(",")) if part in columns}
    return [name for name, spelled in zip(names, columns.names, strict=True) if spelled in found]


class PartitionedTable(Table):
    """The files of each partition as one table, side by side with its values. A file's own column comes first."""

    def __init__(self, open_table: Opener, files: Sequence[DataFile], keys: list[str]) -> None:
        self._open, self._keys, self._n_files = open_table, keys, len(files)
        self._partitions = [
            (values, list(group)) for values, group in groupby(files, lambda file: file.all_partitions)
        ]
        self._first = first = open_table(self._partitions[0][1])
        names = [*first.columns.names, *(key for key in keys if key not in first.columns)]
        self.name, self.notes, self.columns = first.name, first.notes, type(first.columns)(names, first.name)
        self.options, self.favours_point = first.options, first.favours_point
        self.columns.unnamed = first.columns.unnamed

    @property
    def reading(self) -> dict[str, Any]:
        return self._first.reading

    def batches(self, names: Sequence[str]) -> Generator[Batch, None, None]:
        keys, done = {self.columns.find(key): key for key in self._keys}, 0
        for values, files in self._partitions:
            table = self._open(files) if done else self._first
            self.columns.warn_of_others(table.columns.names, table.name)
            stored = {
                name: table.columns.find(name) for name in names if name in table.columns or name not in keys
            }
            with closing(table.batches(list(stored.values()))) as batches:
                for batch in batches:
                    cells = {
                        name: batch.cells[stored[name]]
                        if name in stored
                        else pa.repeat(pa.scalar(values.get(keys[name]), pa.string()), batch.n_rows)
                        for name in names
                    }
                    fraction = (done + (batch.fraction or 0) * len(files)) / self._n_files
                    yield replace(batch, cells=cells, fraction=fraction)
            done += len(files)
