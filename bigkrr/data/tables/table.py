"""What every table offers: named columns, and batches of rows that know where they came from."""

import codecs
import re
import unicodedata
from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import TypeVar

import numpy as np
import pyarrow as pa

from bigkrr.data.tables.limits import MAX_COLUMNS
from bigkrr.data.tables.numbers import present, proven_decimal
from bigkrr.errors import InputError, suggest

T = TypeVar("T")

SAMPLE_CELLS = 500
DELIMITER_NAMES = {"tab": "\t", "\\t": "\t", "space": " ", "comma": ",", "semicolon": ";", "pipe": "|"}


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

    def __post_init__(self) -> None:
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

    @cached_property
    def decimal(self) -> str | None:
        """The decimal mark of the first columns, if those that prove one agree."""
        texts = [cells for cells in islice(self.cells.values(), 100) if pa.types.is_string(cells.type)]
        marks = {proven_decimal(present(sample_of(text))) for text in texts} - {None}
        return marks.pop() if len(marks) == 1 else None


class Columns:
    """A header, in which a name is found whatever its letter case and spacing."""

    def __init__(self, names: Sequence[str], holder: str) -> None:
        if len(names) > MAX_COLUMNS:
            raise InputError(
                f"{holder} has {len(names):,} columns, and a table may have {MAX_COLUMNS:,}. "
                "Save data as wide as this as .npy or zarr."
            )
        self.names = [name.strip() or f"column{index}" for index, name in enumerate(names)]
        self.holder = holder
        self.positions = {name: index for index, name in enumerate(self.names)}
        self._counts = Counter(self.names)
        self._alike: dict[str, list[str]] = defaultdict(list)
        for name in self.positions:
            self._alike[name_key(name)].append(name)

    def __contains__(self, wanted: str) -> bool:
        return bool(self._matches(wanted))

    def find(self, wanted: str) -> str:
        """The column's name as the header spells it."""
        matches = self._matches(wanted)
        if not matches:
            raise InputError(f'{self.holder} has no column "{wanted}". {self._advice(wanted)}')
        if len(matches) > 1 or self._counts[matches[0]] > 1:
            raise InputError(f'{self.holder} has several columns named "{wanted}". Rename all but one.')
        return matches[0]

    def find_all(self, wanted: Iterable[str]) -> list[str]:
        """The columns that flags name. An entry that is no column's name may be a list with commas."""
        parts = [part for entry in wanted for part in ([entry] if entry in self else entry.split(","))]
        return list(dict.fromkeys(map(self.find, parts)))

    def _matches(self, wanted: str) -> list[str]:
        if wanted.strip() in self.positions:
            return [wanted.strip()]
        key = name_key(wanted)
        # pandas numbers the columns of a file without a header 0, 1, …
        return self._alike.get(key) or self._alike.get(re.sub(r"^column(?=\d+$)", "", key), [])

    def _advice(self, wanted: str) -> str:
        if self.names and all(name == f"column{index}" for index, name in enumerate(self.names)):
            return (
                f"No header was found, so its columns are column0 to {self.names[-1]}. "
                "If it has one, give --skip-rows or --delimiter."
            )
        advice = suggest(wanted, self.names)
        if len(self.names) == 1:
            advice += " If it has more than this one column, give --delimiter."
        return advice


class Table(ABC):
    """Rows that can be read in order, more than once."""

    options = ReadOptions()
    favours_point = True  # Whether 1.234 is a fraction when nothing else tells.

    def __init__(self, name: str, names: Sequence[str]) -> None:
        self.name = name
        self.columns = Columns(names, name)
        self.notes: list[str] = []

    @abstractmethod
    def batches(self, names: Sequence[str]) -> Generator[Batch, None, None]:
        """All rows of the columns with these exact names. No batch is empty."""


def name_key(name: str) -> str:
    """Leaves out the "# " that numpy.savetxt puts before a header."""
    return re.sub(r"^# |[\s_]+", "", unicodedata.normalize("NFKC", name).casefold())


def read_ahead(items: Generator[T, None, None]) -> Generator[T, None, None]:
    """Make each item in another thread while the caller works on the one before."""
    with closing(items), ThreadPoolExecutor(1, "bigkrr-read") as pool:
        coming = pool.submit(next, items, None)
        while (item := coming.result()) is not None:
            coming = pool.submit(next, items, None)
            yield item
    pa.default_memory_pool().release_unused()  # What Arrow's allocator keeps would count against the fit.


def as_array(cells: pa.Array | pa.ChunkedArray) -> pa.Array:
    """One plain array, with one type for text."""
    if isinstance(cells, pa.ChunkedArray):
        cells = cells.chunk(0) if cells.num_chunks == 1 else cells.combine_chunks()
    if pa.types.is_dictionary(cells.type):
        cells = cells.dictionary_decode()
    if pa.types.is_large_string(cells.type) or pa.types.is_string_view(cells.type):
        cells = cells.cast(pa.string())
    return cells


def sample_of(cells: pa.Array) -> pa.Array:
    if len(cells) <= SAMPLE_CELLS:
        return cells
    return cells.take(np.random.default_rng(0).choice(len(cells), SAMPLE_CELLS, replace=False))
