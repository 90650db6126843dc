"""The lines of an open text file, parsed into columns a block at a time."""

import csv
import io
import re
from collections import deque
from dataclasses import dataclass
from itertools import chain, islice
from typing import IO, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from bigkrr.arrays import Indices
from bigkrr.data.tables.layout import Layout, is_bare_row, squeeze
from bigkrr.data.tables.limits import MAX_LINE_CHARACTERS, MAX_TITLE_ROWS
from bigkrr.data.tables.table import as_array
from bigkrr.errors import InputError

HEAD_LINES = 3 * MAX_TITLE_ROWS
HEAD_CHARACTERS = 1_000_000
COMMENT = re.compile(r"^ *#\s", re.MULTILINE)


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
        """Returns the last few of the lines."""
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
