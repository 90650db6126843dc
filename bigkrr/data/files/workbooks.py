"""Excel workbooks. A sheet is read as the CSV file that it would be saved as."""

import csv
import io
import warnings
from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

from bigkrr.data.data_file import DataFile
from bigkrr.data.tables.header import name_key
from bigkrr.data.tables.limits import MAX_TITLE_ROWS
from bigkrr.data.tables.table import ReadOptions, Table
from bigkrr.data.tables.text import TextTable
from bigkrr.errors import InputError
from bigkrr.runtime.budget import Budget


def open_workbooks(
    files: Sequence[DataFile], wanted: Collection[str], options: ReadOptions, budget: Budget
) -> Table:
    sheets = [
        replace(file, filesystem=_Bytes(_as_csv(file, wanted)), path="sheet.csv", member=None)
        for file in files
    ]
    return TextTable(
        sheets, wanted, replace(options, delimiter=",", decimal=".", thousands=None, encoding=None), budget
    )


class _Bytes:
    """As much of a filesystem as one `DataFile` uses."""

    def __init__(self, content: bytes) -> None:
        self._content = content

    def open(self, *_: Any, **__: Any) -> io.BytesIO:
        return io.BytesIO(self._content)

    def size(self, _: str) -> int:
        return len(self._content)


def _as_csv(file: DataFile, wanted: Collection[str]) -> bytes:
    try:
        from openpyxl import load_workbook
    except ImportError:
        raise InputError(
            f'{file.name} is an Excel workbook. Install its reader with pip install ".[excel]", or save it as CSV.'
        ) from None
    try:
        with file.open() as (content, _):
            book = load_workbook(content, read_only=True, data_only=True)
            for sheet in book.worksheets:
                sheet.reset_dimensions()  # Some writers state them wrongly.
            filled = [
                s for s in book.worksheets if s.sheet_state == "visible" and any(map(_has_cell, s.values))
            ]
            filled.sort(key=lambda sheet: -_count_named(sheet, wanted))
            rows = list(filled[0].values) if filled else []
    except InputError:
        raise
    except (KeyError, ValueError, TypeError, SyntaxError) as error:
        raise InputError(f"{file.name} is damaged, or is not an .xlsx workbook: {error}") from None
    if others := ", ".join(f'"{sheet.title}"' for sheet in filled[1:]):
        warnings.warn(
            f'{file.name}: only the sheet "{filled[0].title}" is read, not {others}. '
            "To read another, save it on its own.",
            stacklevel=2,
        )
    width, text = max(map(len, rows), default=0), io.StringIO()
    csv.writer(text, lineterminator="\n").writerows([*row, *[None] * (width - len(row))] for row in rows)
    return text.getvalue().encode()


def _count_named(sheet: Any, wanted: Collection[str]) -> int:
    cells = {name_key(str(cell)) for row in islice(sheet.values, MAX_TITLE_ROWS + 1) for cell in row}
    return sum(name_key(name) in cells for name in wanted)


def _has_cell(row: Sequence[Any]) -> bool:
    return any(cell is not None for cell in row)
