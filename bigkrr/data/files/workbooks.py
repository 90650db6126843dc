"""Excel workbooks. A sheet is read as the CSV file that it would be saved as."""

import csv
import io
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any

from bigkrr.data.data_file import DataFile
from bigkrr.data.files.selection import warn_of_left
from bigkrr.data.tables.header import NUMBERED, Columns, named_among
from bigkrr.data.tables.table import Table
from bigkrr.errors import InputError

Sheet = list[Sequence[Any]]


def sheets_of(
    file: DataFile, wanted: Collection[str], open_text: Callable[[DataFile], Table]
) -> list[DataFile]:
    """The sheets that hold the table, as CSV files: the one with the most `wanted` columns, and all like it."""
    rows, hidden = _read(file)
    sheets = {
        title: replace(
            file,
            name=f'{file.name}, sheet "{title}"' if len(rows) > 1 else file.name,
            filesystem=_Bytes(_as_csv(rows[title])),
            path=file.plain_path,
            member=None,
        )
        for title in rows
    }
    headers = {title: open_text(sheet).columns for title, sheet in sheets.items()}
    if not (shown := [title for title in headers if title not in hidden]):
        raise InputError(f"{file.name} has no visible sheet with a table.")
    main = max(shown, key=lambda title: len(named_among(headers[title].names, wanted)))
    parts = [title for title in headers if title == main or _goes_on(headers[main], headers[title])]
    seen: set[Sequence[Any]] = set()
    for title in parts:
        own = set(filter(_has_cell, rows[title]))
        if title in hidden or 2 * (len(own & seen) - 1) > len(own):
            fault = "is hidden" if title in hidden else "repeats its rows"
            raise InputError(
                f"{sheets[title].name} has the table's columns, but {fault}. "
                "Save the workbook with just the sheets that you mean, all visible."
            )
        seen |= own
    left = [f'the sheet "{title}"' for title in rows if title not in (*parts, *hidden)]
    warn_of_left(file.name, left, f'the columns differ from those of "{main}"')
    return [sheets[title] for title in parts]


def _goes_on(first: Columns, other: Columns) -> bool:
    """Whether another sheet has most of the first one's columns, or no header and as many."""
    if other.are_numbered:
        return len(other.names) == len(first.names)
    names = [name for name in first.names if not NUMBERED.fullmatch(name)]
    return 2 * sum(name in other for name in names) > len(names)


class _Bytes:
    """Bytes in memory, with as much of a filesystem's interface as one `DataFile` uses."""

    def __init__(self, content: bytes) -> None:
        self._content = content

    def open(self, *_: Any, **__: Any) -> io.BytesIO:
        return io.BytesIO(self._content)

    def size(self, _: str) -> int:
        return len(self._content)


def _read(file: DataFile) -> tuple[dict[str, Sheet], set[str]]:
    """The rows of each sheet that has any, and the titles of the hidden sheets."""
    try:
        from openpyxl import load_workbook
    except ImportError:
        raise InputError(
            f"{file.name} is an Excel workbook. To read it, pip install openpyxl, or save it as CSV."
        ) from None
    try:
        with file.open() as content:
            sheets = load_workbook(content, read_only=True, data_only=True).worksheets
            for sheet in sheets:
                sheet.reset_dimensions()  # Some writers state them wrongly.
            rows: dict[str, Sheet] = {sheet.title: list(map(tuple, sheet.values)) for sheet in sheets}
    except InputError:
        raise
    except (KeyError, ValueError, TypeError, SyntaxError) as error:
        raise InputError(f"{file.name} is damaged, or is not an .xlsx workbook: {error}") from None
    hidden = {sheet.title for sheet in sheets if sheet.sheet_state != "visible"}
    return {title: each for title, each in rows.items() if any(map(_has_cell, each))}, hidden


def _as_csv(rows: Sheet) -> bytes:
    width, text = max(map(len, rows)), io.StringIO()
    csv.writer(text, lineterminator="\n").writerows([*row, *[None] * (width - len(row))] for row in rows)
    return text.getvalue().encode()


def _has_cell(row: Sequence[Any]) -> bool:
    return any(cell is not None for cell in row)
