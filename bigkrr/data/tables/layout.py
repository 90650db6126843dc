"""Find a text table's delimiter and header from its first lines.

Two things are known that a general sniffer cannot know: the header names the columns that the user asks
for, and most features are numbers.
"""

import csv
import re
from collections import Counter
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice

from bigkrr.data.tables.header import name_key
from bigkrr.data.tables.limits import MAX_TITLE_ROWS
from bigkrr.data.tables.spelling import NO_NUMBER
from bigkrr.data.tables.table import ReadOptions

DELIMITERS = "\t;|, "  # Among equals the first wins: commas and spaces also occur inside cells.
NUMBER_LIKE = re.compile(r"[-+−($€£]*[.,]?\d[\d.,'\s]*([eE][-+]?\d+)?[%)]?")


@dataclass(frozen=True)
class Layout:
    delimiter: str
    names: list[str]  # Empty where a column has no name.
    has_header: bool
    title_lines: int  # Above the header, or above the data if there is no header.
    first_data_line: int  # Counting from 0.


@dataclass(frozen=True)
class _Record:
    cells: list[str]
    first_line: int
    next_line: int

    @property
    def filled(self) -> int:
        return sum(map(bool, self.cells))


def find_layout(lines: Sequence[str], wanted: Collection[str], options: ReadOptions) -> Layout | None:
    """The best reading of a file's first lines, or `None` if they hold no cell."""
    keys = {name_key(part) for name in wanted for part in (name, *name.split(","))} - {""}
    readings = [_read(lines, delimiter, keys, options) for delimiter in options.delimiter or DELIMITERS]
    found = [reading for reading in readings if reading is not None]
    return max(found, key=lambda reading: reading[0])[1] if found else None


def squeeze(line: str) -> str:
    """A line of columns that are aligned with blanks, with one space between them."""
    return " ".join(line.split()) + "\n"


def _read(
    lines: Sequence[str], delimiter: str, keys: set[str], options: ReadOptions
) -> tuple[tuple[float, ...], Layout] | None:
    """The layout under one delimiter, after a score for how well that delimiter fits."""
    records = _records(lines, delimiter)
    if not records:
        return None
    width = Counter(len(record.cells) for record in reversed(records)).most_common(1)[0][0]
    body = [record for record in records if len(record.cells) == width]
    numeric = _numeric_columns(body[-20:], width)
    data = [record for record in body if _is_data(record, numeric)]
    start, named = 0, 0
    if options.skip_rows is None:
        is_title = (_is_title(record, body[-1]) and not _is_gappy_row(record, data) for record in records)
        start = next((i for i, title in enumerate(is_title) if not title), 0)
    if not options.no_header:
        # A row below the first row of data is no header, whatever it holds.
        end = next((i for i, r in enumerate(records) if len(r.cells) == width and _is_data(r, numeric)), None)
        above = records[: MAX_TITLE_ROWS if end is None else end + 1]
        naming = [(len(keys & set(map(name_key, r.cells))), r.filled, -i) for i, r in enumerate(above)]
        if end is not None and any(score[0] and 2 * score[1] > width for score in naming[:end]):
            del naming[end:]  # A grade "A" in the first row must not outbid a header with an unnamed column.
        if max(naming)[0]:
            named, _, negated = max(naming, key=lambda score: (score[0] > 0, *score[1:]))
            start = -negated
    first = records[start]
    if first.cells[0] == "#" and len(first.cells) == width + 1:  # As numpy.savetxt writes a header.
        first = replace(first, cells=first.cells[1:])
    is_data = _is_data(first, numeric) or (_is_title(first, body[-1]) and _is_gappy_row(first, data))
    has_header = not options.no_header and (named > 0 or not is_data or _counts_up(first))
    layout = Layout(
        delimiter,
        first.cells if has_header else [""] * len(first.cells),
        has_header,
        first.first_line,
        first.next_line if has_header else first.first_line,
    )
    rows = [first, *records[start + 1 :]]
    regular = sum(_fits(record, first) for record in rows) / len(rows)
    splits = len(first.cells) > 1 and regular > 0.5
    return (named > 0, splits, splits and delimiter != " ", regular, -start), layout


def _records(lines: Sequence[str], delimiter: str) -> list[_Record]:
    reader = csv.reader(
        map(squeeze, lines) if delimiter == " " else lines, delimiter=delimiter, skipinitialspace=True
    )
    records, line = [], 0
    with suppress(csv.Error):  # Under a wrong delimiter, a whole line is one overlong cell.
        for cells in islice(reader, len(lines)):
            records.append(_Record([cell.strip() for cell in cells], line, reader.line_num))
            line = reader.line_num
    return [record for record in records if record.filled]


def _numeric_columns(body: list[_Record], width: int) -> list[int]:
    def is_numeric(column: int) -> bool:
        cells = [record.cells[column] for record in body if record.cells[column].lower() not in NO_NUMBER]
        return bool(cells) and 2 * sum(bool(NUMBER_LIKE.fullmatch(cell)) for cell in cells) >= len(cells)

    return [column for column in range(min(width, 200)) if is_numeric(column)]


def _is_data(record: _Record, numeric: list[int]) -> bool:
    cells = [record.cells[column] for column in numeric if column < len(record.cells)]
    numbers = sum(bool(NUMBER_LIKE.fullmatch(cell)) for cell in cells)
    words = sum(cell.lower() not in NO_NUMBER for cell in cells) - numbers
    return numbers > 0 and numbers >= words


def _is_title(record: _Record, typical: _Record) -> bool:
    """A title or an export's details: a few cells, of which the first is not a number."""
    is_padded = 2 * record.filled <= typical.filled and (record.filled == 1 or not any(record.cells[2:]))
    is_short = len(record.cells) < len(typical.cells) or is_padded
    first_cell = next(filter(None, record.cells))
    is_remark = first_cell.startswith("#") and len(record.cells) != len(typical.cells)
    return is_remark or (is_short and record.filled <= 2 and not NUMBER_LIKE.fullmatch(first_cell))


def _is_gappy_row(record: _Record, data: list[_Record]) -> bool:
    """Whether a row that is as empty as a title begins with a value that its column holds further down."""
    column = next(index for index, cell in enumerate(record.cells) if cell)
    return any(
        row is not record
        and len(row.cells) == len(record.cells)
        and row.cells[column] == record.cells[column]
        for row in data
    )


def _counts_up(record: _Record) -> bool:
    """Whether this is the header 0, 1, 2, … that pandas writes above an array."""
    cells = list(filter(None, record.cells))
    return len(cells) > 3 and cells == list(map(str, range(len(cells))))


def _fits(record: _Record, header: _Record) -> bool:
    """Whether the two differ in width by empty cells at most."""
    width = min(len(record.cells), len(header.cells))
    return not any(record.cells[width:]) and not any(header.cells[width:])
