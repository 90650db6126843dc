"""CSV and its relatives, a block of lines at a time. Every cell comes out as text."""

import csv
import io
import re
import warnings
import zlib
from collections import deque
from collections.abc import Collection, Generator, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, islice
from typing import IO, Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from bigkrr.arrays import Indices
from bigkrr.data.data_file import DataFile
from bigkrr.data.tables.header import Columns
from bigkrr.data.tables.layout import (
    MAX_LINE_CHARACTERS,
    MAX_TITLE_ROWS,
    Layout,
    find_layout,
    is_bare_row,
    is_preamble,
    squeeze,
)
from bigkrr.data.tables.table import Batch, ReadOptions, Table, as_array, read_ahead
from bigkrr.errors import BudgetError, InputError
from bigkrr.progress import format_bytes
from bigkrr.runtime.budget import Budget

# Fixed, not taken from the free memory: sums depend on the blocks in their last bits, and a fit resumes
# only on the very same numbers.
BLOCK_CHARACTERS = 4_000_000
WIDE_BLOCK_CHARACTERS = 12_000_000
WIDE_COLUMNS = 500
COLUMN_BYTES = 18_000  # What Arrow and the readers hold for a column, however few its rows.
HEAD_LINES = 3 * MAX_TITLE_ROWS
HEAD_CHARACTERS = 1_000_000
COMMENT = re.compile(r"^ *#\s", re.MULTILINE)


class TextTable(Table):
    """One text file."""

    is_text = True

    def __init__(self, file: DataFile, wanted: Collection[str], options: ReadOptions, budget: Budget) -> None:
        self.options = options
        self._file, self._wanted = file, wanted
        # Those of the fit's flags that this file needs count as if they were given.
        self._own_options = self._with_flags_of_fit() if options.at_fit else options
        self._layout = layout = self._find_layout(self._own_options)
        super().__init__(file.name, layout.names)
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

    @property
    def reading(self) -> dict[str, Any]:
        reading, layout = super().reading, self._layout
        # A few new rows, or one column of them, may not show what this file has shown.
        if not layout.has_header:
            reading["no_header"] = True
        elif len(layout.names) > 1:
            reading["delimiter"] = layout.delimiter
        if self.options.skip_rows:
            reading["skipped"] = _checksum(self._head(self.options)[0])
        return reading

    @property
    def section_bytes(self) -> list[int]:
        return [self._file.size()]

    def batches(self, names: Sequence[str], sections: range | None = None) -> Generator[Batch, None, None]:
        return read_ahead(self._batches(names), sections)

    def _batches(self, names: Sequence[str]) -> Generator[Batch, None, None]:
        file, layout, size = self._file, self._layout, self._file.size()
        block_size = WIDE_BLOCK_CHARACTERS if len(layout.names) > WIDE_COLUMNS else BLOCK_CHARACTERS
        positions = {name: self.columns.positions[self.columns.find(name)] for name in names}
        with self._open(self._own_options.encoding) as (text, stored):
            text.skip((self._own_options.skip_rows or 0) + layout.first_data_line)
            waiting = 0  # Rows of bare separators count only once a row follows them.
            while block := text.read_block(layout, block_size):
                cells, lines, bare = block
                gaps = np.bincount(np.searchsorted(lines, bare), minlength=len(lines) + 1)
                gaps[0] += waiting
                gaps, waiting = gaps[:-1], int(gaps[-1])
                if len(lines):
                    yield Batch(
                        {name: cells[position] for name, position in positions.items()},
                        len(lines),
                        partial(_place, file.name, lines),
                        stored.tell() / size,
                        is_typed=False,
                        gaps=gaps if gaps.any() else None,
                    )

    def _find_layout(self, options: ReadOptions) -> Layout:
        file, layout = self._file, find_layout(self._head(options)[1], self._wanted, options)
        if layout is None:
            raise InputError(
                f"{file.name} is empty, or its first row has a cell of more than "
                f"{csv.field_size_limit():,} characters."
                if file.size() > csv.field_size_limit()
                else f"{file.name} is empty: it has no rows."
            )
        if layout.doubts_row_names:
            warnings.warn(
                f"{file.name}: the header is one cell short, so each row's first cell is taken as the row's "
                f"name. If a cell holds the delimiter {layout.delimiter!r} instead, put it in quotes.",
                stacklevel=2,
            )
        return layout

    def _with_flags_of_fit(self) -> ReadOptions:
        """The flags given now, and those of the fit's that this file shows itself to need."""
        given, at_fit = self.options, self.options.at_fit
        if "encoding" in at_fit and given.encoding is None and not self._is_utf8():
            given = replace(given, encoding=at_fit["encoding"])
        delimiters = dict.fromkeys([given.delimiter or at_fit.get("delimiter"), given.delimiter])
        plain = [replace(given, delimiter=delimiter) for delimiter in delimiters]
        head = self._head(given)[1]
        with_header = next(
            (options for options in plain if (found := self._suited(head, options)) and found.has_header),
            None,
        )
        as_at_fit = [
            replace(options, no_header=given.no_header or "no_header" in at_fit) for options in plain
        ]
        if "skip_rows" in at_fit and given.skip_rows is None:
            skipping = [replace(options, skip_rows=at_fit["skip_rows"]) for options in as_at_fit]
            skipped, below = self._head(skipping[0])
            is_same = _checksum(skipped) == at_fit.get("skipped")
            for options in skipping:
                layout = self._suited(below, options)
                if layout and (is_same or (not with_header and is_preamble(skipped, below, layout))):
                    return options
        return with_header or next((options for options in as_at_fit if self._suited(head, options)), given)

    def _suited(self, head: list[str], options: ReadOptions) -> Layout | None:
        """The layout under these options, if it has all the model's columns."""
        layout = find_layout(head, self._wanted, options)
        columns = Columns(layout.names if layout else [], "")
        return layout if all(name in columns for name in options.features) else None

    def _is_utf8(self) -> bool:
        with suppress(InputError), self._open(None) as (text, _):
            # UTF-16 that holds only ASCII is valid UTF-8, with NULs.
            return not any("\0" in block for block in iter(partial(text.stream.read, BLOCK_CHARACTERS), ""))
        return False

    def _head(self, options: ReadOptions) -> tuple[list[str], list[str]]:
        """The lines that are skipped, or the last of very many, and the first lines below them."""
        with self._open(options.encoding) as (text, _):
            return text.skip(options.skip_rows or 0), text.read_head()

    @contextmanager
    def _open(self, encoding: str | None) -> Iterator[tuple["Lines", IO[bytes]]]:
        file, encoding = self._file, encoding or "utf-8"
        try:
            with file.open_with_stored() as (content, stored), io.TextIOWrapper(content, encoding) as stream:
                yield Lines(stream, file.name), stored
        except UnicodeError:
            raise InputError(
                f"{file.name} is not {encoding} text. "
                "Name its encoding, as in --encoding cp1252 or --encoding utf-16."
            ) from None


def _checksum(lines: list[str]) -> int:
    return zlib.crc32("".join(lines).encode(errors="replace"))


def _place(name: str, lines: Indices, row: int) -> str:
    return f"{name}, line {lines[row]}"


class Parsed(NamedTuple):
    cells: list[pa.Array]  # By column.
    lines: Indices  # On which each row starts.
    bare_lines: Indices  # Those that hold separators and no value.


@dataclass
class Lines:
    """An open file, and the number of lines taken from it."""

    stream: IO[str]
    name: str
    line: int = 0

    def skip(self, count: int) -> list[str]:
        """Skip so many lines, and return the last few of them."""
        return list(deque(islice(iter(self._read_line, ""), count), HEAD_LINES))

    def read_head(self) -> list[str]:
        lines: list[str] = []
        size = 0
        while len(lines) < HEAD_LINES and (size < HEAD_CHARACTERS or len(lines) < 4):
            if not (line := self._read_line()):
                break
            lines.append(line)
            size += len(line)
        return lines

    def read_block(self, layout: Layout, size: int) -> Parsed | None:
        """The next whole rows, of about `size` characters. Arrow parses them if each is one regular line."""
        first_line = self.line + 1
        block = self._read_line()
        block += self.stream.read(size)
        if not block:
            return None
        self.line = first_line - 1 + block.count("\n")
        if not block.endswith("\n"):
            block += self._read_line() or self._end_line()
        if layout.delimiter == " ":
            block = "".join(map(squeeze, block.split("\n")[:-1]))
        cells = _parse_regular(block, layout)
        if cells is not None and len(cells[0]) == self.line + 1 - first_line:
            return _without_empty_rows(cells, first_line, block, layout)
        return self._parse_irregular(block, first_line, layout)

    def _parse_irregular(self, block: str, first_line: int, layout: Layout) -> Parsed:
        """Row by row: for cells that span lines, and to say what is wrong with a row."""
        width = len(layout.names)
        least = max((i + 1 for i, name in enumerate(layout.names) if name), default=width)
        last_line = self.line
        source = chain(io.StringIO(block), iter(self._read_line, ""))  # The last row may run on.
        rows, lines, bare, next_line = [], [], [], first_line
        while (line := next_line) <= last_line:
            text, next_line = next(source), line + 1
            if layout.skips_comments and COMMENT.match(text):
                continue
            # Blanks belong to their cell, except before its opening quote.
            is_spaced = _has_spaced_quote(text, layout)
            reader = csv.reader(
                chain([text], source), delimiter=layout.delimiter, skipinitialspace=is_spaced, strict=True
            )
            try:
                row, next_line = next(reader), line + reader.line_num
            except csv.Error as error:
                raise InputError(
                    f"{self.name}, line {line}: a quote is not closed where its cell ends, or a cell has "
                    f"more than {csv.field_size_limit():,} characters ({error}). "
                    'Write a quote inside a cell as "".'
                ) from None
            if not any(map(str.strip, row)):
                bare += [line] * is_bare_row(text, layout.delimiter)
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
        cells = [pa.array(column, pa.string()) for column in columns]
        return Parsed(cells, np.array(lines, np.intp), np.array(bare, np.intp))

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


def _without_empty_rows(cells: list[pa.Array], first_line: int, block: str, layout: Layout) -> Parsed:
    lines, is_empty = first_line + np.arange(len(cells[0])), np.ones(len(cells[0]), bool)
    for column in cells:
        is_empty &= pc.equal(pc.utf8_trim_whitespace(column), "").to_numpy(zero_copy_only=False)
        if not is_empty.any():
            return Parsed(cells, lines, lines[:0])
    texts = block.split("\n")
    bare = [row for row in np.flatnonzero(is_empty).tolist() if is_bare_row(texts[row], layout.delimiter)]
    return Parsed([column.filter(~is_empty) for column in cells], lines[~is_empty], lines[bare])


def _has_spaced_quote(text: str, layout: Layout) -> bool:
    may_have = ' "' in text and (f"{layout.delimiter} " in text or "\n " in text or text[0] == " ")
    return may_have and bool(re.search(f'(^|{re.escape(layout.delimiter)}) +"', text, re.MULTILINE))


def _parse_regular(block: str, layout: Layout) -> list[pa.Array] | None:
    """Arrow's fast reading of lines that each hold one whole row, or `None` if they may not."""
    if layout.skips_comments and "#" in block and COMMENT.search(block):
        return None
    if '"' in block:
        last_line = block[block.rfind("\n", 0, -1) + 1 :]
        if last_line.count('"') % 2 or _has_spaced_quote(block, layout):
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
