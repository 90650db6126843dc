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

from bigkrr.data.tables.header import NUMBERED, keys_of, name_key
from bigkrr.data.tables.spelling import NO_NUMBER
from bigkrr.data.tables.table import ReadOptions

MAX_LINE_CHARACTERS = 8_000_000
MAX_TITLE_ROWS = 100
DELIMITERS = "\t;|, "  # Among equals the first wins: commas and spaces also occur inside cells.
HIVE_DELIMITER = "\x01"
NUMBER_LIKE = re.compile(r"[-+−($€£]*[.,]?\d[\d.,'\s]*([eE][-+]?\d+)?[%)]?")
COMMENT_MARKS = ("#", "%", "//")


@dataclass(frozen=True)
class Layout:
    delimiter: str
    names: list[str]  # Empty where a column has no name.
    has_header: bool
    title_lines: int  # Above the header, or above the data if there is no header.
    first_data_line: int  # Counting from 0.
    skips_comments: bool  # Whether a line that begins with "# " cannot be a row.
    # Whether the cell that the header lacks may come of a stray delimiter in each row.
    doubts_row_names: bool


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
    keys = keys_of(wanted) - {""}
    delimiters = (
        options.delimiter or HIVE_DELIMITER * any(HIVE_DELIMITER in line for line in lines) + DELIMITERS
    )
    readings = [_read(lines, delimiter, keys, options) for delimiter in delimiters]
    found = [reading for reading in readings if reading is not None]
    return max(found, key=lambda reading: reading[0])[1] if found else None


def squeeze(line: str) -> str:
    """A line of columns that are aligned with blanks, with one space between them."""
    if '"' in line and ("  " in line or "\t" in line):
        return re.sub(r'("[^"]*")|\s+', lambda found: found[1] or " ", line.strip()) + "\n"
    return " ".join(line.split()) + "\n"


def is_bare_row(line: str, delimiter: str) -> bool:
    """Whether a line without a value is a row of empty cells, and not just blank. One such cell is written ""."""
    return '"' in line or (delimiter != " " and delimiter in line)


def is_preamble(lines: Sequence[str], below: Sequence[str], layout: Layout) -> bool:
    """Whether `lines` neither begin nor end as the rows `below` them do."""
    body = _records(below[layout.first_data_line :], layout.delimiter)
    numeric = _numeric_columns([r for r in body if len(r.cells) >= len(layout.names)][:20], len(layout.names))

    def is_row(record: _Record) -> bool:
        return len(record.cells) == len(body[0].cells) and not _numbers_and_words(record, numeric)[1]

    records = _records(lines, layout.delimiter)
    return bool(body) and not any(map(is_row, records[:1] + records[-1:]))


def _read(
    lines: Sequence[str], delimiter: str, keys: set[str], options: ReadOptions
) -> tuple[tuple[float, ...], Layout] | None:
    """The layout under one delimiter, after a score for how well that delimiter fits."""
    records = _records(lines, delimiter)
    if not records:
        return None
    marked = [record for record in records if lines[record.first_line].lstrip().startswith(COMMENT_MARKS)]
    marked_lines = {record.first_line for record in marked}
    plain = [record for record in records if record.first_line not in marked_lines] or records
    if records[-1] in marked and len(marked) > len(plain) and len(records[-1].cells) == len(records[0].cells):
        plain = records  # The rows themselves begin so, as colours do.
    width = Counter(len(record.cells) for record in reversed(plain)).most_common(1)[0][0]
    body = [record for record in plain if len(record.cells) == width]
    numeric = _numeric_columns(body[-20:], width)
    data = [record for record in body if _is_data(record, numeric)]

    def may_be_row(record: _Record) -> bool:
        is_filled_so = record.cells[0].lower() in NO_NUMBER or 0 not in numeric
        return len(record.cells) == width and is_filled_so and (_is_data(record, numeric) or not numeric)

    comments = {record.first_line for record in marked if not may_be_row(record)}
    records = [
        _unmarked(record, width, keys) if record.first_line in comments else record for record in records
    ]
    is_by_number = bool(keys) and all(map(NUMBERED.fullmatch, keys))
    start = next((i for i, r in enumerate(records) if r.first_line not in comments), 0)
    if options.skip_rows is None:
        is_title = (
            r.first_line in comments or (_is_title(r, body[-1]) and not _is_gappy_row(r, data))
            for r in records
        )
        start = next((i for i, title in enumerate(is_title) if not title), 0)
    named = None if options.no_header else _naming_row(records, keys, comments, width, numeric)
    if named is not None:
        start = named
    elif start and not (options.no_header or is_by_number) and _is_data(records[start], numeric):
        above = records[start - 1]  # A header, if the user has misspelled its names.
        start -= above.first_line in comments and len(above.cells) == width and not _is_data(above, numeric)
    first = records[start]
    below = [record for record in records[start + 1 :] if record.first_line not in comments]
    is_data = _is_data(first, numeric) or (_is_title(first, body[-1]) and _is_gappy_row(first, data))
    has_header = not options.no_header and (named is not None or not is_data or _counts_up(first, below))
    is_doubtful = False
    if has_header and not is_by_number and _lacks_row_names(first, below):
        is_counted = delimiter != "," and _are_row_numbers(below)
        is_doubtful = not (is_counted or lines[below[0].first_line].startswith('"'))
        first = replace(first, cells=["", *first.cells])
    top = first.first_line
    if not has_header and not start and all(is_bare_row(line, delimiter) for line in lines[:top]):
        top = 0  # Rows of empty cells keep their places at the very start too.
    layout = Layout(
        delimiter,
        first.cells if has_header else _names_by_position(len(first.cells), options.offered),
        has_header,
        top,
        first.next_line if has_header else top,
        0 in numeric or (bool(comments - {first.first_line}) and len(comments) == len(marked)),
        is_doubtful,
    )
    regular = sum(_fits(record, first) for record in [first, *below]) / (1 + len(below))
    splits = len(first.cells) > 1 and regular > 0.5
    return (named is not None, splits, splits and delimiter != " ", regular, -start), layout


def _names_by_position(width: int, offered: Sequence[str]) -> list[str]:
    """None, unless a model was fitted without a header, and this file holds its features and nothing else."""
    is_just_these = len(offered) == width and all(map(NUMBERED.fullmatch, offered))
    names = sorted(offered, key=lambda name: (len(name), name))
    return names if is_just_these and names[-1] != f"column{width - 1}" else [""] * width


def _naming_row(
    records: list[_Record], keys: set[str], comments: set[int], width: int, numeric: list[int]
) -> int | None:
    """The likeliest header among the rows that hold a wanted name. Among comments, that is the last."""

    def rank(index: int) -> tuple[int, ...]:
        record = records[index]
        is_comment = record.first_line in comments
        fits = record.filled <= width <= len(record.cells) + 1
        return fits, not is_comment, record.filled, index if is_comment else -index

    # A row below the first row of data is no header, whatever it holds.
    is_row = (
        len(r.cells) == width and r.first_line not in comments and _is_data(r, numeric) for r in records
    )
    end = next((index for index, found in enumerate(is_row) if found), None)
    above = records[: MAX_TITLE_ROWS if end is None else end + 1]
    naming = [index for index, record in enumerate(above) if keys & set(map(name_key, record.cells))]
    if any(index != end and 2 * records[index].filled > width and rank(index)[0] for index in naming):
        # A grade "A" in the first row must not outbid a header with an unnamed column.
        naming = [index for index in naming if index != end]
    return max(naming, key=rank, default=None)


def _unmarked(comment: _Record, width: int, keys: set[str]) -> _Record:
    """A header without numpy.savetxt's mark. Its names need not be parted as the cells are."""
    text = " ".join(comment.cells).lstrip("#%/ ")
    if len(comment.cells) - (comment.cells[0] in COMMENT_MARKS) != width:
        for words in (text.split(mark) for mark in (None, ",", ";")):
            if len(words) == width and keys & set(map(name_key, words)):
                return replace(comment, cells=[word.strip(" ,;") for word in words])
    is_marked = comment.cells[0] in COMMENT_MARKS and len(comment.cells) == width + 1
    return replace(comment, cells=comment.cells[1:]) if is_marked else comment


def _lacks_row_names(header: _Record, rows: list[_Record]) -> bool:
    """Whether the header is one cell short because the rows begin with their names, as in R's write.table."""
    whole = [row for row in rows if len(row.cells) == len(header.cells) + 1]
    are_named = len({row.cells[0] for row in whole}) == len(whole) >= len(rows) - 1 and 2 * len(whole) > len(
        rows
    )
    are_fractions = any(NUMBER_LIKE.fullmatch(row.cells[0]) and not row.cells[0].isdecimal() for row in whole)
    return are_named and not are_fractions and any(row.cells[-1] for row in whole)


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


def _numbers_and_words(record: _Record, numeric: list[int]) -> tuple[int, int]:
    cells = [record.cells[column] for column in numeric if column < len(record.cells)]
    numbers = sum(bool(NUMBER_LIKE.fullmatch(cell)) for cell in cells)
    return numbers, sum(cell.lower() not in NO_NUMBER for cell in cells) - numbers


def _is_data(record: _Record, numeric: list[int]) -> bool:
    numbers, words = _numbers_and_words(record, numeric)
    return numbers > 0 and numbers >= words


def _is_title(record: _Record, typical: _Record) -> bool:
    """A title or an export's details: a few cells, of which the first is not a number."""
    if _heads_an_index(record) and len(record.cells) == len(typical.cells):
        return False
    is_padded = 2 * record.filled <= typical.filled and (record.filled == 1 or not any(record.cells[2:]))
    is_short = len(record.cells) < len(typical.cells) or is_padded
    first_cell = next(filter(None, record.cells))
    return is_short and record.filled <= 2 and not NUMBER_LIKE.fullmatch(first_cell)


def _heads_an_index(record: _Record) -> bool:
    return not record.cells[0] and all(record.cells[1:])


def _is_gappy_row(record: _Record, data: list[_Record]) -> bool:
    """Whether a row that is as empty as a title begins with a value that its column holds further down."""
    column = next(index for index, cell in enumerate(record.cells) if cell)
    return any(
        row is not record
        and len(row.cells) == len(record.cells)
        and row.cells[column] == record.cells[column]
        for row in data
    )


def _counts_up(record: _Record, below: list[_Record]) -> bool:
    """Whether this is the header 0, 1, 2, … that pandas writes above an array."""
    cells = list(filter(None, record.cells))
    has_index = _heads_an_index(record) and _are_row_numbers(below)
    return (len(cells) > 3 or has_index) and cells == list(map(str, range(len(cells))))


def _are_row_numbers(rows: list[_Record]) -> bool:
    return len({row.cells[0] for row in rows if row.cells[0].isdecimal()}) == len(rows) > 1


def _fits(record: _Record, header: _Record) -> bool:
    """Whether the two differ in width by empty cells at most."""
    width = min(len(record.cells), len(header.cells))
    return not any(record.cells[width:]) and not any(header.cells[width:])
