"""Excel workbooks. A sheet is read as the CSV file that it would be saved as."""

import csv
import io
import warnings
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

from bigkrr.data.files.data_file import DataFile
from bigkrr.data.tables.table import ReadOptions, Table
from bigkrr.data.tables.text import TextTable
from bigkrr.errors import InputError
from bigkrr.runtime.budget import Budget


def open_workbooks(
    files: Sequence[DataFile], wanted: Collection[str], options: ReadOptions, budget: Budget
) -> Table:
    sheets = [
        replace(file, filesystem=_Bytes(_as_csv(file)), path="sheet.csv", member=None) for file in files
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


def _as_csv(file: DataFile) -> bytes:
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
            rows = list(filled[0].values) if filled else []
    except InputError:
        raise
    except (KeyError, ValueError, TypeError, SyntaxError) as error:
        raise InputError(f"{file.name} is damaged, or is not an .xlsx workbook: {error}") from None
    if others := ", ".join(f'"{sheet.title}"' for sheet in filled[1:]):
        warnings.warn(
            f'{file.name}: only the sheet "{filled[0].title}" is read, not {others}. Move another first to read it.',
            stacklevel=2,
        )
    width, text = max(map(len, rows), default=0), io.StringIO()
    csv.writer(text, lineterminator="\n").writerows([*row, *[None] * (width - len(row))] for row in rows)
    return text.getvalue().encode()


def _has_cell(row: Sequence[Any]) -> bool:
    return any(cell is not None for cell in row)
