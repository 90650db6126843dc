"""Open files with the reader of their format, as one table. Some columns may be in the names of folders: year=2020/."""

import re
import shlex
from bisect import bisect_right
from collections.abc import Callable, Collection, Generator, Hashable, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import cached_property, partial
from importlib.util import find_spec
from itertools import accumulate
from typing import Any

import pyarrow as pa

from bigkrr.data.data_file import DataFile, stamp_of
from bigkrr.data.files.array_files import ArraySource, LibsvmSource, is_cube, open_arrays
from bigkrr.data.files.workbooks import sheets_of
from bigkrr.data.tables.header import NUMBERED, name_key, named_among
from bigkrr.data.tables.nested import UnnestedTable
from bigkrr.data.tables.parquet import ParquetTable
from bigkrr.data.tables.table import Batch, ReadOptions, Table, read_ahead
from bigkrr.data.tables.text import TextTable
from bigkrr.errors import InputError
from bigkrr.runtime.budget import Budget

Opener = Callable[[DataFile], Table]

MOST_HELD_COLUMNS = 20_000  # Of the files whose headers are kept, and not read again.
# The numbers of parts, and the letters that `split` gives them.
SERIAL = re.compile(r"\d+|[a-z]{2}(?=(\.\w+)*$)")


def open_files(
    files: Sequence[DataFile], wanted: Collection[str], options: ReadOptions, budget: Budget
) -> Table | ArraySource:
    """The table or arrays in these files. `wanted` are the columns that the user or a model names."""
    kind = "text" if files[0].kind == "libsvm" and options.delimiter else files[0].kind
    if kind == "xlsx":  # Its sheets are read as CSV files of our own making.
        options = replace(options, delimiter=",", decimal=".", thousands=None, encoding=None)
    reading: dict[str, Any] = {"wanted": wanted, "options": options, "budget": budget}
    if kind == "parquet":
        return UnnestedTable(_open_as_one(partial(ParquetTable, **reading), files, wanted), wanted)
    if kind == "xlsx":
        files = [sheet for file in files for sheet in sheets_of(file, wanted, partial(TextTable, **reading))]
    if kind in ("text", "empty", "xlsx"):
        return _open_as_one(partial(TextTable, **reading), files, wanted)
    # A member's name in --weight or --groups does not make a cube of arrays.
    if kind == "netcdf" or (kind == "zarr" and is_cube(files[0], [*options.targets, *options.features])):
        return _open_cubes(files, **reading)
    return LibsvmSource(files, budget) if kind == "libsvm" else open_arrays(files, budget)


def _open_cubes(
    files: Sequence[DataFile], wanted: Collection[str], options: ReadOptions, budget: Budget
) -> Table:
    require_cube_libraries(f"{files[0].name} is a cube", is_netcdf=not files[0].is_zarr)
    from bigkrr.data.files.cube_files import NetcdfTable, ZarrCubeTable

    kind = ZarrCubeTable if files[0].is_zarr else NetcdfTable
    if len(files) > 1 and not options.at_fit:  # The later files must agree with the units of the first.
        options = replace(options, at_fit=kind(files[0], wanted, options, budget).reading)
    return _open_as_one(partial(kind, wanted=wanted, options=options, budget=budget), files, wanted)


def require_cube_libraries(reason: str, is_netcdf: bool) -> None:
    if missing := [name for name in ("xarray", "cftime", *["netCDF4"] * is_netcdf) if not find_spec(name)]:
        raise InputError(f"{reason}, which needs {', '.join(missing)}: pip install 'bigkrr[cubes]'")


def _open_as_one(open_file: Opener, files: Sequence[DataFile], wanted: Collection[str]) -> Table:
    """One table of all the files, with a column for each key=value among their folders.

    A folder in the path that the user typed adds one only if it is `wanted`, or differs among the files.
    """
    values = [file.all_partitions for file in files]
    keys = list({key: None for each in values for key in each})
    used = {*named_among(keys, wanted), *(key for file in files for key in file.partitions)}
    keys = [key for key in keys if key in used or len({each.get(key) for each in values}) > 1]
    return JoinedTable(open_file, files, keys) if keys or len(files) > 1 else open_file(files[0])


class JoinedTable(Table):
    """The columns of all the files, matched by name, and then the partitions' `keys`.

    A column that some file lacks is refused when it is read. A file's own column comes before its folder's.
    """

    def __init__(self, open_file: Opener, files: Sequence[DataFile], keys: list[str]) -> None:
        self._open, self._files = open_file, files
        self._tables: dict[int, Table] = {}
        # Dask and Spark write parts without rows, and some without columns.
        self._start = next(
            (number for number in range(len(files)) if not self._table(number).is_known_empty), 0
        )
        self._first = first = self._table(self._start)
        self.is_text, self.options, self.favours_point = first.is_text, first.options, first.favours_point
        further: dict[str, str] = {}
        nested = dict.fromkeys(first.columns.nested)
        if not (self.options.features or all(file.schema is files[0].schema is not None for file in files)):
            for table in map(self._table, self._may_differ()):
                if table.is_known_empty:
                    continue
                further |= {name_key(name): name for name in self._beyond_first(table)}
                nested |= dict.fromkeys(table.columns.nested)
        further |= {name_key(key): key for key in keys if key not in first.columns}
        super().__init__(first.name, [*first.columns.names, *further.values()])
        self.notes, self.columns.unnamed = first.notes, first.columns.unnamed
        self.columns.nested = [name for name in nested if name in self.columns.positions]
        self._keys = {self.columns.find(key): key for key in keys}
        self.coordinates = None if first.coordinates is None else [*first.coordinates, *self._keys]

    @property
    def reading(self) -> dict[str, Any]:
        return self._first.reading

    @property
    def section_bytes(self) -> list[int]:
        return [size for sizes in self._sections for size in sizes]

    def stamp(self) -> Hashable | None:
        return stamp_of(self._files)

    def batches(self, names: Sequence[str], sections: range | None = None) -> Generator[Batch, None, None]:
        return read_ahead(self._batches(names, sections), sections)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_tables": {}}  # A worker opens only the files that it reads.

    @cached_property
    def _sections(self) -> list[list[int]]:
        """The sizes of each file's sections. A text file need not be opened for that."""
        return [
            [file.size()] if self.is_text else self._table(number).section_bytes
            for number, file in enumerate(self._files)
        ]

    @cached_property
    def _first_sections(self) -> list[int]:
        return list(accumulate(map(len, self._sections), initial=0))

    def _files_of(self, sections: range | None) -> Iterator[tuple[int, range | None]]:
        """The numbers of the files that hold these sections, each with its own numbers for them."""
        if sections is None:
            yield from ((number, None) for number in range(len(self._files)))
            return
        starts = self._first_sections
        for number in range(bisect_right(starts, sections.start) - 1, bisect_right(starts, sections[-1])):
            first, end = starts[number : number + 2]
            yield number, range(max(sections.start - first, 0), min(sections.stop, end) - first)

    def _batches(self, names: Sequence[str], sections: range | None) -> Generator[Batch, None, None]:
        for number, own in self._files_of(sections):
            file = self._files[number]
            if number < self._start or (table := self._table(number)).is_known_empty:
                continue
            stored, values = self._spelled(table, names), file.all_partitions
            with closing(table.batches(list(stored.values()), own)) as batches:
                for batch in batches:
                    cells = {
                        name: batch.cells[stored[name]]
                        if name in stored
                        else pa.repeat(pa.scalar(values.get(self._keys[name]), pa.string()), batch.n_rows)
                        for name in names
                    }
                    yield replace(
                        batch, cells=cells, fraction=(number + (batch.fraction or 0)) / len(self._files)
                    )

    def _table(self, number: int) -> Table:
        table = self._tables.get(number) or self._open(self._files[number])
        if len(self._tables) * len(table.columns.names) < MOST_HELD_COLUMNS:
            self._tables[number] = table
        return table

    def _may_differ(self) -> Iterable[int]:
        """The numbers of the later files, but for those that begin with the very line of the first one's header."""
        later = range(self._start + 1, len(self._files))
        line = b"".join(self._files[0].head().partition(b"\n")[:2]) if self.is_text else b""
        if line.endswith(b"\n") and all(name.encode() in line for name in self._first.columns.names[-2:]):
            return (number for number in later if not self._files[number].head().startswith(line))
        return later

    def _beyond_first(self, table: Table) -> list[str]:
        """The columns of a later file that the first lacks. Under a header, one without a name is an index."""
        first = self._first.columns
        names = (name for name in table.columns.names if name not in first)
        return [name for name in names if first.are_numbered or not NUMBERED.fullmatch(name)]

    def _spelled(self, table: Table, names: Sequence[str]) -> dict[str, str]:
        """The columns among these that the file holds, each as it names it."""
        columns, first = table.columns, self._first.columns
        own = dict(zip(first.names, columns.names, strict=False)) if self._lacks_header(table) else None
        for name in names:
            if name not in (own or columns) and name not in self._keys:
                advice = "" if self.options.features else f", or leave it out with --drop {shlex.quote(name)}"
                raise InputError(
                    f'{table.name} has no column "{name}", which other files have. Give all the same columns{advice}.'
                )
        return {name: own[name] if own else columns.find(name) for name in names if name in (own or columns)}

    def _lacks_header(self, table: Table) -> bool:
        """Whether the file goes on under the first one's header, as Dask and `split` can leave the parts of one."""
        first = self._first.columns
        if first.are_numbered or not table.columns.are_numbered:
            return False
        is_part = SERIAL.sub("", table.name) == SERIAL.sub("", self.name)
        if not is_part or len(table.columns.names) != len(first.names) or self.options.skip_rows:
            raise InputError(
                f"{table.name} has no header, and its columns may not be those of {self.name}. Add one."
            )
        return True
