"""CSV and its relatives, a block of lines at a time. Every cell comes out as text."""

import csv
import io
from collections.abc import Collection, Generator, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import IO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from bigkrr.arrays import Indices
from bigkrr.data.files.finding import DataFile
from bigkrr.data.tables.layout import Layout, find_layout, squeeze
from bigkrr.data.tables.limits import MAX_LINE_CHARACTERS, MAX_TITLE_ROWS
from bigkrr.data.tables.table import Batch, Columns, ReadOptions, Table, as_array, read_ahead
from bigkrr.errors import BudgetError, InputError
from bigkrr.progress import format_bytes
from bigkrr.runtime.budget import Budget

HEAD_LINES = 3 * MAX_TITLE_ROWS
HEAD_CHARACTERS = 1_000_000
# Fixed, not taken from the free memory: sums depend on the blocks in their last bits, and a fit resumes
# only on the very same numbers.
BLOCK_CHARACTERS = 4_000_000
WIDE_BLOCK_CHARACTERS = 12_000_000
WIDE_COLUMNS = 500
COLUMN_BYTES = 18_000  # What Arrow and the readers hold for a column, however few its rows.


class TextTable(Table):
    """One or more text files. Each has its own header, and columns are matched by name."""

    def __init__(
        self, files: Sequence[DataFile], wanted: Collection[str], options: ReadOptions, budget: Budget
    ) -> None:
        self.options = options
        self._files, self._wanted = files, wanted
        self._first_layout = layout = self._find_layout(files[0])
        super().__init__(files[0].name, layout.names)
        if (needed := COLUMN_BYTES * len(layout.names)) > (free := budget.free_memory()):
            raise BudgetError(
                f"{self.name} has {len(layout.names):,} columns, and reading them takes "
                f"{format_bytes(needed)} where {format_bytes(free)} is free. "
                "Raise memory_limit, or save it as .npy or zarr."
            )
        self.favours_point = layout.delimiter != ";"
        if layout.title_lines:
            self.notes.append(f"Skipped {layout.title_lines} line(s) above the table.")
        if not layout.has_header:
            self.notes.append(f"No header: the columns are column0 to {self.columns.names[-1]}.")

    def batches(self, names: Sequence[str]) -> Generator[Batch, None, None]:
        return read_ahead(self._batches(names))

    def _batches(self, names: Sequence[str]) -> Generator[Batch, None, None]:
        for number, file in enumerate(self._files):
            layout = self._find_layout(file) if number else self._first_layout
            columns = Columns(layout.names, file.name)
            positions = {name: columns.positions[columns.find(name)] for name in names}
            size = file.size()
            with self._open(file) as (text, stored):
                text.skip(layout.first_data_line)
                while block := text.read_block(layout):
                    cells, lines = _without_empty_rows(*block)
                    if len(lines):
                        yield Batch(
                            {name: cells[position] for name, position in positions.items()},
                            len(lines),
                            partial(_place, file.name, lines),
                            (number + stored.tell() / size) / len(self._files),
                        )

    def _find_layout(self, file: DataFile) -> Layout:
        with self._open(file) as (text, _):
            layout = find_layout(text.read_head(), self._wanted, self.options)
        if layout is None:
            raise InputError(
                f"{file.name} is empty, or its first row has a cell of more than "
                f"{csv.field_size_limit():,} characters."
                if file.size() > csv.field_size_limit()
                else f"{file.name} is empty: it has no rows."
            )
        return layout

    @contextmanager
    def _open(self, file: DataFile) -> Iterator[tuple["_Text", IO[bytes]]]:
        encoding = self.options.encoding or "utf-8"
        try:
            with file.open() as (content, stored), io.TextIOWrapper(content, encoding) as stream:
                text = _Text(stream, file.name)
                text.skip(self.options.skip_rows or 0)
                yield text, stored
        except UnicodeError:
            raise InputError(
                f"{file.name} is not {encoding} text. "
                "Name its encoding, as in --encoding cp1252 or --encoding utf-16."
            ) from None


@dataclass
class _Text:
    """An open file, and the number of lines taken from it."""

    stream: IO[str]
    name: str
    line: int = 0

    def skip(self, count: int) -> None:
        for _ in range(count):
            if not self._read_line():
                break

    def read_head(self) -> list[str]:
        lines: list[str] = []
        size = 0
        while len(lines) < HEAD_LINES and (size < HEAD_CHARACTERS or len(lines) < 4):
            if not (line := self._read_line()):
                break
            lines.append(line)
            size += len(line)
        return lines

    def read_block(self, layout: Layout) -> tuple[list[pa.Array], Indices] | None:
        """The columns of the next rows, and the line on which each row starts."""
        first_line = self.line + 1
        block = self._read_line()
        block += self.stream.read(
            WIDE_BLOCK_CHARACTERS if len(layout.names) > WIDE_COLUMNS else BLOCK_CHARACTERS
        )
        if not block:
            return None
        self.line = first_line - 1 + block.count("\n")
        if not block.endswith("\n"):
            block += self._read_line() or self._end_line()
        if layout.delimiter == " ":
            block = "".join(map(squeeze, block.split("\n")[:-1]))
        cells = _parse_regular(block, layout)
        if cells is not None and len(cells[0]) == self.line + 1 - first_line:
            return cells, np.arange(first_line, self.line + 1)
        return self._parse_irregular(block, first_line, layout)

    def _parse_irregular(self, block: str, first_line: int, layout: Layout) -> tuple[list[pa.Array], Indices]:
        """Row by row: for cells that span lines, and to say what is wrong with a row."""
        width = len(layout.names)
        least = max((i + 1 for i, name in enumerate(layout.names) if name), default=width)
        last_line = self.line
        source = chain(io.StringIO(block), iter(self._read_line, ""))  # The last row may run on.
        reader = csv.reader(source, delimiter=layout.delimiter, skipinitialspace=True, strict=True)
        rows, lines = [], []
        while (line := first_line + reader.line_num) <= last_line:
            try:
                row = next(reader)
            except csv.Error as error:
                raise InputError(
                    f"{self.name}, line {line}: a quote is not closed where its cell ends, or a cell has "
                    f"more than {csv.field_size_limit():,} characters ({error}). "
                    'Write a quote inside a cell as "".'
                ) from None
            if not any(map(str.strip, row)):
                continue
            if len(row) < least or any(map(str.strip, row[width:])):
                raise InputError(
                    f"{self.name}, line {line}: the row has {len(row)} cell(s), but the table has {width} "
                    f"columns separated by {layout.delimiter!r}. Correct or delete the line; or, if the "
                    "table is misread, give --delimiter or --skip-rows."
                )
            rows.append(row[:width] + [""] * (width - len(row)))
            lines.append(line)
        columns = zip(*rows, strict=True) if rows else [()] * width
        return [pa.array(column, pa.string()) for column in columns], np.array(lines, np.intp)

    def _read_line(self) -> str:
        """The next line, which always ends with a line break, or nothing at the end of the file."""
        line = self.stream.readline(MAX_LINE_CHARACTERS + 1)
        if not line:
            return ""
        if len(line) > MAX_LINE_CHARACTERS:
            raise InputError(
                f"{self.name}, line {self.line + 1}: the line is longer than the limit of "
                f"{MAX_LINE_CHARACTERS:,} characters. Save data as wide as this as .npy or zarr."
            )
        if self.line == 0:
            line = line.removeprefix("\ufeff")
        return line.removesuffix("\n") + self._end_line()

    def _end_line(self) -> str:
        self.line += 1
        return "\n"


def _parse_regular(block: str, layout: Layout) -> list[pa.Array] | None:
    """Arrow's fast reading of lines that each hold one whole row, or `None` if they may not."""
    if '"' in block:
        last_line = block[block.rfind("\n", 0, -1) + 1 :]
        if last_line.count('"') % 2 or f'{layout.delimiter} "' in block:
            return None
    data = block.encode()
    names = list(map(str, range(len(layout.names))))
    try:
        table = pyarrow.csv.read_csv(
            pa.py_buffer(data),
            pyarrow.csv.ReadOptions(column_names=names, block_size=len(data) + 1, use_threads=False),
            pyarrow.csv.ParseOptions(delimiter=layout.delimiter, ignore_empty_lines=False),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()), check_utf8=False),
        )
    except pa.ArrowInvalid:
        return None
    return list(map(as_array, table.columns))


def _without_empty_rows(cells: list[pa.Array], lines: Indices) -> tuple[list[pa.Array], Indices]:
    is_empty = np.ones(len(lines), bool)
    for column in cells:
        is_empty &= pc.equal(pc.utf8_trim_whitespace(column), "").to_numpy(zero_copy_only=False)
        if not is_empty.any():
            return cells, lines
    kept = pa.array(~is_empty)
    return [column.filter(kept) for column in cells], lines[~is_empty]


def _place(name: str, lines: Indices, row: int) -> str:
    return f"{name}, line {lines[row]}"
