"""One column's cells as floats: what kind they are, how they are spelled, and which one is wrong."""

import re
import shlex
from collections.abc import Callable, Iterable
from contextlib import closing
from copy import copy
from dataclasses import replace
from functools import partial
from typing import Any, Generic, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bigkrr.arrays import Vector
from bigkrr.data.tables import parsing
from bigkrr.data.tables.spelling import (
    MAX_KNOWN_LEVELS,
    MAX_LEVELS,
    MAX_NAMED_LEVELS,
    NO_VALUE,
    Kind,
    Levels,
    NewLevels,
    Spelling,
    codes_in,
    emptied,
    level_key,
    quoted,
)
from bigkrr.data.tables.table import SAMPLE_CELLS, Batch, Table, sample_of
from bigkrr.errors import InputError

T = TypeVar("T")
L = TypeVar("L", bound=Levels)

FEW_WORDS = 2
PLAIN_FRACTION = r"^[+-]?(0?\.\d|\d+\.(\d\d?|\d{4,})$)"  # Cannot be thousands.


class ColumnReader(Generic[L]):
    """Reads one column batch after batch. What the cells settle once holds for all later ones.

    `learned` is the spelling at fit, which decides where this table does not.
    """

    def __init__(
        self,
        table: Table,
        name: str,
        kind: Kind | None,
        levels: L,
        learned: Spelling | None = None,
        may_drop: bool = False,
    ) -> None:
        self.name, self.kind = name, kind
        self.levels = levels
        self._table, self._may_drop = table, may_drop
        self._learned = learned or Spelling()
        self.spelling = Spelling(table.options.decimal, self._learned.unit, table.options.date_order)
        self._thousands = table.options.thousands or table.options.at_fit.get("thousands")
        self.is_single = False  # Whether any cells came as float32.
        self._is_tidy = True
        self._is_guessed = kind is None
        self._excess_of_numbers = 0.0
        self._first_text: tuple[str, str] | None = None

    def read(self, batch: Batch) -> Vector:
        """Numbers, seconds or level codes, with NaN for empty cells."""
        cells = self._cells(batch)
        if self.kind is None:
            self.kind = self._guess(cells, batch.is_typed)
        if self.kind in (None, "nested") or cells.null_count == len(cells):
            return np.full(len(cells), np.nan)
        if self.kind == "text":
            text = as_text(cells)
            if self._is_guessed:
                self._watch_for_numbers(text, batch)
            return self.levels.read(text, batch.is_typed)
        if self.kind == "date" and pa.types.is_integer(cells.type):
            cells = as_text(cells)  # 20240131
        if not pa.types.is_string(cells.type):
            values = self._read_typed(cells, batch)
        elif self.kind == "date":
            values = self._read_dates(parsing.present(cells), batch)
        else:
            values = self._read_numbers(cells, batch)
        values = emptied(values, codes_in(self._table.options.na_values, self.kind))
        if np.isinf(values).any():
            raise self.bad_cell(batch, int(np.isinf(values).argmax()), ", which is infinite")
        return values

    def finish(self) -> None:
        """Refuse a column that began as text but turned out to be mostly numbers, or many numbers and a word."""
        if self._first_text is None:
            return
        spellings = sample_of(pa.array(self.levels.spellings, pa.string()))
        n_numbers = max(parsing.count_numbers(spellings).values())
        if self._excess_of_numbers > 0 or (
            n_numbers > MAX_LEVELS and len(spellings) - n_numbers <= FEW_WORDS
        ):
            raise self._error(*self._first_text, " among numbers")

    def fork(self: "ColumnReader[NewLevels]") -> "ColumnReader[NewLevels]":
        """A reader for one piece of the table. It keeps what has been settled, and counts afresh."""
        twin = copy(self)
        twin.levels, twin._excess_of_numbers = self.levels.fork(), 0.0
        return twin

    def agrees(self: "ColumnReader[NewLevels]", piece: "ColumnReader[NewLevels]") -> bool:
        """Whether the next piece has read its cells as this reader would have."""
        if None in (self.kind, piece.kind):
            return self.kind is None or not self.levels.doubtful
        is_alike = self.kind == piece.kind and self.spelling.joined(piece.spelling) is not None
        return is_alike and self.levels.agrees(piece.levels)

    def merge(self: "ColumnReader[NewLevels]", piece: "ColumnReader[NewLevels]") -> Vector:
        """Take on what the next piece has found, and return the code here of each of its spellings."""
        if self.kind is None:
            self.kind, self.spelling = piece.kind, piece.spelling
        self.spelling = self.spelling.joined(piece.spelling) or self.spelling
        self.is_single |= piece.is_single
        self._excess_of_numbers += piece._excess_of_numbers
        self._first_text = self._first_text or piece._first_text
        return self.levels.merge(piece.levels)

    def detach(self) -> None:
        """Let go of the table, so that the reader's findings can travel without it."""
        del self._table

    def settle_kind(self, batch: Batch) -> None:
        """Take the kind from cells further on, for a column that has been empty so far."""
        self.kind = self.kind or self._guess(self._cells(batch), batch.is_typed)

    def require_filled(self, values: Vector, batch: Batch, advice: str) -> None:
        if (is_empty := np.isnan(values)).any():
            place = batch.place(int(is_empty.argmax()))
            raise InputError(f'{place}: column "{self.name}" is empty or NaN.\n{advice}')

    def bad_cell(self, batch: Batch, row: int, fault: str, advice: str | None = None) -> InputError:
        return self._error(batch.place(row), str(batch.cells[self.name][row].as_py()), fault, advice)

    def _cells(self, batch: Batch) -> pa.Array:
        """The column's cells, with nulls for the words of --na-values."""
        cells, words = batch.cells[self.name], self._table.options.na_values
        if not words or not pa.types.is_string(cells.type):
            return cells
        is_absent = pc.is_in(pc.utf8_lower(pc.utf8_trim_whitespace(cells)), pa.array(map(str.lower, words)))
        return pc.if_else(is_absent, None, cells)

    def _error(self, place: str, cell: str, fault: str, advice: str | None = None) -> InputError:
        if advice is None:
            advice = "Correct the cell."
            if self._may_drop:
                advice = f"Correct the cell, or leave the column out with --drop {shlex.quote(self.name)}."
                if (self.kind == "date" or self.spelling.unit) and self._has_few_levels():
                    advice += f" If its values are categories, give --categorical {shlex.quote(self.name)}."
            if fault.startswith(" among numbers") and not re.search(r"\d|,", cell) and cell.isprintable():
                advice += (
                    f" If it stands for an empty cell, give --na-values {shlex.quote(cell.strip()[:60])}"
                )
        return InputError(f'{place}: column "{self.name}" holds {quoted(cell)}{fault}.\n{advice}')

    def _has_few_levels(self) -> bool:
        """Whether --categorical would give each level a feature."""
        levels = NewLevels(MAX_NAMED_LEVELS)

        def fills_levels(cells: pa.Array) -> bool:
            levels.read(as_text(cells))
            return levels.overflowed

        return not self._ahead(fills_levels)

    def _guess(self, cells: pa.Array, is_typed: bool, look_ahead: bool = True) -> Kind | None:
        """The kind of most cells, or `None` while there are none."""
        if pa.types.is_integer(cells.type) and parsing.look_like_dates(as_text(sample_of(cells.drop_null()))):
            return "date"
        if not pa.types.is_string(cells.type):
            return None if cells.null_count == len(cells) else _typed_kind(cells.type)
        sample = sample_of(parsing.present(cells).drop_null())
        if not len(sample):
            words = set(map(level_key, cells.drop_null().unique().to_pylist())) - (
                {""} if is_typed else NO_VALUE
            )
            if look_ahead and words:
                # "none" is a level among words, and an empty cell among numbers.
                return self._ahead(lambda later: self._guess(later, is_typed, look_ahead=False)) or "text"
            return None
        if parsing.look_like_dates(sample):
            return "date"
        if parsing.read_plain(sample) is not None or self._are_mostly_numbers(sample):
            return "number"
        as_dates = [partial(parsing.read_dates, order=order) for order in parsing.ORDERED_DAYS]
        if any(2 * np.isnan(read(sample)).sum() < len(sample) for read in as_dates):
            return "text" if _are_categories(cells, as_dates) else "date"
        if (unit := parsing.common_unit(sample)) and self._are_mostly_numbers(sample, unit):
            if _are_categories(cells, [partial(parsing.read_numbers, decimal=m, unit=unit) for m in ".,"]):
                return "text"
            self.spelling = replace(self.spelling, unit=unit)
            return "number"
        return "text"

    def _are_mostly_numbers(self, text: pa.Array, unit: str | None = None) -> bool:
        return 2 * max(parsing.count_numbers(text, unit, self._thousands).values()) > len(text)

    def _read_typed(self, cells: pa.Array, batch: Batch) -> Vector:
        kind = _typed_kind(cells.type)
        if kind == self.kind == "date":
            return parsing.typed_seconds(cells)
        if self.kind == "number" and (kind == "number" or pa.types.is_boolean(cells.type)):
            self.is_single |= cells.type == pa.float32()
            if cells.type not in (pa.float32(), pa.float64()):
                cells = cells.cast(pa.float64(), safe=False)
            return cells.to_numpy(zero_copy_only=False)
        row = pc.index(cells.is_valid(), True).as_py()
        raise self.bad_cell(batch, row, f", of type {cells.type}, where a {self.kind} value is expected")

    def _read_numbers(self, cells: pa.Array, batch: Batch) -> Vector:
        if self.spelling.decimal is None and (parsing.holds(cells, ".") or parsing.holds(cells, ",")):
            self.spelling = replace(
                self.spelling, decimal=self._settle_decimal(parsing.present(cells), batch)
            )
        decimal, unit = self.spelling.decimal or ".", self.spelling.unit
        if self._learned.unit not in (None, "%") and not parsing.holds(cells, str(unit)):
            unit = None  # New rows need not repeat the unit.
        if self._is_tidy and unit is None and (values := parsing.read_plain(cells, decimal)) is not None:
            return values
        self._is_tidy = False
        text = parsing.present(cells)
        if unit is None and (values := parsing.read_plain(text, decimal)) is not None:
            return values
        values = parsing.read_numbers(text, decimal, self._thousands, unit)
        self._require_read(text, values, batch, f' among numbers in "{unit}"' if unit else " among numbers")
        return values

    def _settle_decimal(self, text: pa.Array, batch: Batch) -> str | None:
        """The decimal mark, from this column, the others, the fit, or later rows, in that order."""
        if not parsing.holds(text, ",") and pc.any(pc.match_substring_regex(text, PLAIN_FRACTION)).as_py():
            return "."
        unit = self.spelling.unit
        if proven := parsing.proven_decimal(text, unit, self._thousands):
            return proven
        as_point, as_comma = (parsing.read_numbers(text, mark, self._thousands, unit) for mark in ".,")
        if not (differs := np.abs(as_point - as_comma) > 0).any():
            return None
        if proven := batch.decimal or self._learned.decimal:
            return proven
        # 1.250 beside 980 reads like thousands; beside 1.375 it does not.
        has_hundreds = (np.abs(as_point[~differs]) >= 100).any()
        if self._table.favours_point and not parsing.holds(text, ",") and not has_hundreds:
            return "."
        if proven := self._ahead(lambda later: parsing.proven_decimal(_present_text(later), unit)):
            return proven
        row = int(differs.argmax())
        fault = f", which could be {as_point[row]:g} or {as_comma[row]:g}"
        raise self.bad_cell(
            batch, row, fault, 'Give --decimal "." for the first, or --decimal "," for the second.'
        )

    def _read_dates(self, text: pa.Array, batch: Batch) -> Vector:
        if (values := parsing.read_iso(text)) is not None:
            return values
        is_named = self._table.options.date_order in ("mdy", "ymd")
        if (is_named or self._learned.orders_points) and parsing.has_points(text):
            self.spelling = replace(self.spelling, orders_points=True)
            text = parsing.without_points(text)
        if self.spelling.date_order is None:
            self.spelling = replace(self.spelling, date_order=self._settle_order(text, batch))
        values = parsing.read_dates(text, self.spelling.date_order or "dmy")
        self._require_read(text, values, batch, ", which cannot be read as a date")
        return values

    def _settle_order(self, text: pa.Array, batch: Batch) -> str | None:
        learned = self._learned.date_order
        if learned == "ymd" and np.isnan(parsing.read_dates(text, learned)).sum() == text.null_count:
            return learned
        if proven := parsing.proven_order(text):
            if proven != learned and parsing.year_may_lead(text, proven):
                row = pc.index(text.is_valid(), True).as_py()
                fault = ", and no date shows whether the year comes first or last"
                raise self.bad_cell(batch, row, fault, f"Give --date-order ymd or --date-order {proven}.")
            return proven
        if not (
            differs := np.abs(parsing.read_dates(text, "dmy") - parsing.read_dates(text, "mdy")) > 0
        ).any():
            return None
        if proven := self._ahead(lambda later: parsing.proven_order(_present_text(later))) or learned:
            return proven
        fault = ", and no date shows whether the day or the month comes first"
        raise self.bad_cell(batch, int(differs.argmax()), fault, "Give --date-order dmy or --date-order mdy.")

    def _require_read(self, text: pa.Array, values: Vector, batch: Batch, fault: str) -> None:
        unread = np.isnan(values) & text.is_valid().to_numpy(zero_copy_only=False)
        if unread.any():
            raise self.bad_cell(batch, int(unread.argmax()), fault)

    def _watch_for_numbers(self, text: pa.Array, batch: Batch) -> None:
        sample = parsing.present(sample_of(text)).drop_null()
        if len(sample):
            excess = 2 * max(parsing.count_numbers(sample).values()) - len(sample)
            self._excess_of_numbers += excess * max(len(text) / SAMPLE_CELLS, 1)
        if self._first_text is None:
            cells = parsing.present(text)
            is_text = np.isnan(parsing.read_numbers(cells, ".")) & cells.is_valid().to_numpy(
                zero_copy_only=False
            )
            if is_text.any():
                self._first_text = batch.place(int(is_text.argmax())), cells[int(is_text.argmax())].as_py()

    def _ahead(self, prove: Callable[[pa.Array], T | None]) -> T | None:
        """What the first batch that proves anything proves. It costs a pass, so it is the last resort."""
        with closing(self._table.batches([self.name])) as batches:
            return next(filter(None, (prove(self._cells(batch)) for batch in batches)), None)


def new_reader(
    table: Table, name: str, kind: Kind | None = None, limit: int = MAX_KNOWN_LEVELS, **keywords: Any
) -> ColumnReader[NewLevels]:
    """The reader of a column at fit, which learns up to `limit` spellings of text."""
    levels = NewLevels(limit, table.options.na_values, table.options.real_values)
    return ColumnReader(table, name, kind, levels, **keywords)


def as_text(cells: pa.Array) -> pa.Array:
    if _typed_kind(cells.type) != "nested" or pa.types.is_null(cells.type):
        return cells.cast(pa.string())
    return pa.array([None if cell is None else str(cell) for cell in cells.to_pylist()], pa.string())


def _typed_kind(dtype: pa.DataType) -> Kind:
    if pa.types.is_integer(dtype) or pa.types.is_floating(dtype) or pa.types.is_decimal(dtype):
        return "number"
    if pa.types.is_temporal(dtype) and not pa.types.is_interval(dtype):
        return "date"
    return "text" if pa.types.is_boolean(dtype) or pa.types.is_string(dtype) else "nested"


def _are_categories(cells: pa.Array, readings: Iterable[Callable[[pa.Array], Vector]]) -> bool:
    """Whether a few values recur, and no reading suits them all: 1st, 2nd and 3rd, or 4G, 5G and LTE."""
    values, counts = parsing.present(cells).drop_null().value_counts().flatten()
    recurring = values.filter(pc.greater(counts, 1))  # A value that stands alone may be a slip.
    is_few = len(values) <= min(MAX_LEVELS, 2 * len(recurring))
    return is_few and all(np.isnan(read(recurring)).any() for read in readings)


def _present_text(cells: pa.Array) -> pa.Array:
    return parsing.present(as_text(cells))
