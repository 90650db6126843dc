"""What every table offers: named columns, and batches of rows that know where they came from."""

import codecs
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Hashable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa

from bigkrr.arrays import Indices
from bigkrr.data.tables.header import Columns
from bigkrr.data.tables.parsing import present, proven_decimal
from bigkrr.errors import InputError

SAMPLE_CELLS = 500
BATCH_CELLS = 1_500_000
MOST_BATCH_ROWS = 131_072
# Fixed, not taken from the cluster: a fit resumes only on the very same numbers.
PIECE_BYTES = 4_000_000
REMEMBERED_FLAGS = (
    "delimiter",
    "thousands",
    "skip_rows",
    "encoding",
    "no_header",
    "na_values",
    "real_values",
)
DELIMITER_NAMES = {"tab": "\t", "\\t": "\t", "space": " ", "comma": ",", "semicolon": ";", "pipe": "|"}
DELIMITER_NAMES |= dict.fromkeys(("\\x01", "\\001", "\\u0001"), "\x01")


@dataclass(frozen=True)
class ReadOptions:
    """What the user says about a file; `None` leaves it to be seen from the file."""

    delimiter: str | None = None
    decimal: str | None = None
    thousands: str | None = None
    date_order: str | None = None
    skip_rows: int | None = None
    encoding: str | None = None
    no_header: bool = False
    na_values: Sequence[str] = ()
    real_values: Sequence[str] = ()
    # For a model's rows. `at_fit` is the `Table.reading` of its fit, which is used where it suits.
    at_fit: Mapping[str, Any] = field(default_factory=dict)
    features: Sequence[str] = ()  # The columns that this model needs.
    numbers: Sequence[str] = ()  # Those of them that it takes as numbers.
    offered: Sequence[str] = ()  # All of them, and the ones that its fit left out.
    # For a cube:
    targets: Sequence[str] = ()  # Their dimensions are its grid.
    places: Sequence[str] = ()  # The latitude and the longitude.
    keeps_gaps: bool = False  # Whether a cell is a row if it has a place. Otherwise it needs the targets.
    is_by_time: bool = False  # Whether the rows run through time last, whatever the order of the dimensions.

    @property
    def remembered(self) -> dict[str, Any]:
        """What a model keeps of these flags. The columns' spellings keep the others."""
        return {name: value for name in REMEMBERED_FLAGS if (value := getattr(self, name))}

    def __post_init__(self) -> None:
        if both := sorted(set(self.na_values) & set(self.real_values)):
            raise InputError(f"{both[0]} is in both --na-values and --real-values. Take it out of one.")
        for name, other in (("na_values", self.real_values), ("real_values", self.na_values)):
            remembered = (entry for entry in self.at_fit.get(name, ()) if entry not in other)
            object.__setattr__(self, name, list(dict.fromkeys([*remembered, *getattr(self, name)])))
        if self.delimiter is not None:
            delimiter = DELIMITER_NAMES.get(self.delimiter.lower(), self.delimiter)
            if len(delimiter.encode()) != 1 or delimiter in '"\r\n\0':
                raise InputError(f'--delimiter must be one ASCII character or "tab", not {delimiter!r}.')
            object.__setattr__(self, "delimiter", delimiter)
        if self.thousands is not None:
            if len(self.thousands) != 1 or self.thousands.isalnum() or self.thousands == self.decimal:
                raise InputError(
                    f"--thousands must be one mark other than --decimal, not {self.thousands!r}."
                )
            object.__setattr__(self, "decimal", self.decimal or {",": ".", ".": ","}.get(self.thousands))
        try:
            "".encode(codecs.lookup(self.encoding or "utf-8").name)
        except LookupError:
            raise InputError(
                f"--encoding {self.encoding} is unknown. Usual ones are utf-8, cp1252 and utf-16."
            ) from None


@dataclass(frozen=True)
class Batch:
    """Consecutive rows of some columns."""

    cells: dict[str, pa.Array]
    n_rows: int
    place: Callable[[int], str]  # Names a row's file and line, for messages.
    fraction: float | None = None  # Of the table, read so far.
    is_typed: bool = True  # Whether its source has nulls of its own, as a text file has not.
    gaps: Indices | None = None  # How many rows of bare separators stand just before each row, if any do.

    def only(self, rows: Indices) -> "Batch":
        """These rows, which keep their places in messages."""
        cells = {name: column.take(rows) for name, column in self.cells.items()}
        return Batch(cells, len(rows), lambda row: self.place(int(rows[row])), self.fraction, self.is_typed)

    @cached_property
    def decimal(self) -> str | None:
        """The decimal mark of the first columns, if those that prove one agree."""
        texts = [cells for cells in islice(self.cells.values(), 100) if pa.types.is_string(cells.type)]
        marks = {proven_decimal(present(sample_of(text))) for text in texts} - {None}
        return marks.pop() if len(marks) == 1 else None


class Table(ABC):
    """Rows that can be read in order, more than once.

    A *section* can be read alone: a row group of Parquet, or a text file. A *piece* is the sections of one task.
    """

    options = ReadOptions()
    favours_point = True  # Whether 1.234 is a fraction when nothing else tells.
    is_text = False
    is_known_empty = False  # Only a Parquet file says beforehand that it has no rows.
    coordinates: Sequence[str] | None = None  # A cube's. They are its features, with any that are named.

    def __init__(self, name: str, names: Sequence[str]) -> None:
        self.name = name
        self.columns = Columns(names, name, self.is_text)
        self.notes: list[str] = []

    @property
    def reading(self) -> dict[str, Any]:
        """What a model remembers of how this table was read."""
        return self.options.remembered

    @property
    def data_names(self) -> list[str]:
        return [name for name in self.columns.names if name not in self.row_names]

    @cached_property
    def row_names(self) -> list[str]:
        """The first columns, if they have no name and tell the first batch's rows apart, as an index does."""
        names = [name for name in self.columns.unnamed if self.columns.names.count(name) == 1]
        if not names:
            return []
        with closing(self.batches(names)) as batches:
            if (batch := next(batches, None)) is None:
                return names
        rows = zip(*(map(str, cells.to_pylist()) for cells in batch.cells.values()), strict=True)
        return names if len(set(rows)) == batch.n_rows else []

    @property
    def section_bytes(self) -> list[int]:
        """The size of each section: that of its text, or of its cells as float64."""
        return [0]

    def stamp(self) -> Hashable | None:
        """A value that is equal in any process that sees the same files; `None` if only this one can read them."""
        return None

    def pieces(self) -> list[range]:
        """The sections in runs that are worth a task. There are none if the table is better read in one go."""
        pieces, first, size = [], 0, 0
        for section, own in enumerate(sizes := self.section_bytes if self.stamp() is not None else []):
            if (size := size + own) >= PIECE_BYTES or section == len(sizes) - 1:
                pieces.append(range(first, section + 1))
                first, size = section + 1, 0
        return pieces if len(pieces) > 1 else []

    @abstractmethod
    def batches(self, names: Sequence[str], sections: range | None = None) -> Generator[Batch, None, None]:
        """The columns with these exact names: all rows, or those of one of the `pieces`. No batch is empty."""


def batch_rows(n_columns: int) -> int:
    return min(max(BATCH_CELLS // max(n_columns, 1), 1), MOST_BATCH_ROWS)


def read_ahead(batches: Generator[Batch, None, None], sections: range | None) -> Generator[Batch, None, None]:
    """The batches, read on a second thread. Not so those of some `sections`: other tasks have the other cores."""
    with closing(batches), ThreadPoolExecutor(1, "bigkrr-read") as pool:
        if sections is None:
            coming = pool.submit(next, batches, None)
            while (batch := coming.result()) is not None:
                coming = pool.submit(next, batches, None)
                yield batch
        else:
            yield from batches
    pa.default_memory_pool().release_unused()  # What Arrow's allocator keeps would count against the fit.


def as_array(cells: pa.Array | pa.ChunkedArray) -> pa.Array:
    """One plain array, with one type for text."""
    if isinstance(cells, pa.ChunkedArray):
        cells = cells.chunk(0) if cells.num_chunks == 1 else cells.combine_chunks()
    if pa.types.is_dictionary(cells.type):
        cells = as_array(cells.dictionary).take(cells.indices)
    if pa.types.is_large_string(cells.type) or pa.types.is_string_view(cells.type):
        cells = cells.cast(pa.string())
    return cells


def row_place(name: str, start: int, row: int) -> str:
    return f"{name}, row {start + row + 1}"


def range_index(schema: pa.Schema, n_rows: int) -> dict[str, range]:
    """A named index of evenly spaced integers, which pandas keeps only in the metadata."""
    found = {
        str(index["name"]): range(index["start"], index["stop"], index["step"])
        for index in (schema.pandas_metadata or {}).get("index_columns", ())
        if isinstance(index, dict) and index.get("kind") == "range" and index["name"] is not None
    }
    # A part of a table carries the range of the whole.
    return {name: rows for name, rows in found.items() if len(rows) == n_rows and name not in schema.names}


def sample_of(cells: pa.Array) -> pa.Array:
    if len(cells) <= SAMPLE_CELLS:
        return cells
    return cells.take(np.random.default_rng(0).choice(len(cells), SAMPLE_CELLS, replace=False))
