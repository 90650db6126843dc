"""Checks of new rows: against the training rows' ranges and levels, and against the limits of degrees."""

import sys
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from bigkrr.arrays import Block, Matrix, Vector
from bigkrr.data.tables.spelling import Kind, quoted

NAMES = ("latitude", "longitude")
LIMITS = np.array([90.0, 720.0])  # Grids may run on past 360, but -999 is a mark for "no value".
FAR_WIDTHS = 3  # Of the training range, beyond its ends.
FAR_DEVIATIONS = 30  # From the mean, for a model that stores no ranges.
NEAR_WIDTHS = 1e-3  # So close to the range is inside it.
LEAST_ROWS_ALL_OUTSIDE = 10
LEAST_ROWS_ALL_EMPTY = 5  # For a model that stores no shares of empty cells.
MOST_WARNINGS = 20
LARGEST = float(np.finfo(np.float64).max)

Warned = set[tuple[int, str]]  # Columns and their faults, for the blocks of one lazy result to share.


def are_off_the_earth(places: Matrix) -> Matrix:
    """Whether each cell of the first two columns is past the limits of its degrees. An empty one is not."""
    return np.abs(places[:, :2]) > LIMITS


def describe_limit(column: int) -> str:
    return f"but a {NAMES[column]} lies between {-LIMITS[column]:g} and {LIMITS[column]:g} degrees"


def require_degrees(readers: Sequence[Any], batch: Any, places: Matrix, advice: str = "") -> None:
    """Refuse impossible degrees. `readers` are the `ColumnReader`s that read `places` from `batch`."""
    for row, column in np.argwhere(are_off_the_earth(places))[:1].tolist():
        way_out = f"Correct the cell{advice}. In --lat-lon, the latitude comes first."
        raise readers[column].bad_cell(batch, row, f", {describe_limit(column)}", way_out)


class Expected:
    """What the training rows lead one to expect of each column. NaN is a mean or deviation that is unknown."""

    def __init__(
        self,
        ranges: Matrix | None,
        mean: Vector,
        deviation: Vector,
        names: Sequence[str] = (),
        kinds: Sequence[Kind] = (),
        empty_shares: Sequence[float] = (),
        lat_lon: bool = False,
    ) -> None:
        n_columns = len(mean)
        self.names, self.mean = names, mean
        self.kinds = kinds or ["number"] * n_columns
        self.empty_shares = np.array(empty_shares) if empty_shares else np.full(n_columns, np.nan)
        self.ranges = None if ranges is None else np.broadcast_to(ranges, (n_columns, 2)).T
        self.lat_lon = lat_lon
        # Longitudes are compared within the turn that begins here, opposite to their range.
        self.first_longitude = ranges[1].mean() - 180 if lat_lon and ranges is not None else None
        self.is_text = np.array(kinds) == "text" if kinds else np.zeros(n_columns, bool)
        sides = np.array([[-1.0], [1.0]])
        with np.errstate(over="ignore", invalid="ignore"):
            if self.ranges is None:
                near = far = mean + sides * FAR_DEVIATIONS * deviation
            else:
                width = np.fmax(self.ranges[1] - self.ranges[0], deviation)  # A constant has a scale too.
                width[width == 0] = 1
                near, far = (self.ranges + sides * widths * width for widths in (NEAR_WIDTHS, FAR_WIDTHS))
        # Pairs of lower and upper bounds. The code of a level that was not seen is below 0.
        self.near, self.far = (
            tuple(
                np.where(self.is_text, [[0.0], [LARGEST]], np.where(np.isfinite(ends), ends, sides * LARGEST))
            )
            for ends in (near, far)
        )

    def name(self, index: int) -> str:
        return self.names[index] if self.names else f"column{index}"


class DriftCheck:
    """Counts the odd cells of new rows. It takes numbers, seconds and level codes, with NaN for empty cells."""

    def __init__(self, expected: Expected) -> None:
        self.expected = expected
        self.n_rows = self._n_empty_rows = 0
        self.unseen_examples: dict[int, str] = {}
        self.is_unusual = False  # Until it is, nothing is counted: one row must cost microseconds.

    def add(self, values: Block) -> None:
        self.n_rows += values.shape[0]
        if not isinstance(values, np.ndarray):
            self._add_sparse(values)
            return
        if (first := self.expected.first_longitude) is not None:
            values = np.column_stack([values[:, 0], (values[:, 1] - first) % 360 + first, values[:, 2:]])
        low, high = self.expected.near
        is_inside = (low <= values) & (values <= high)
        if np.count_nonzero(is_inside) < values.size:
            rows, columns = np.nonzero(~is_inside)
            self._count(values[rows, columns], columns)
            if len(rows) >= values.shape[1] > 1:
                self._n_empty_rows += int(np.isnan(values).all(axis=1).sum())

    def merge(self, later: "DriftCheck") -> None:
        """Add the counts of the rows that follow these."""
        self.n_rows += later.n_rows
        self._n_empty_rows += later._n_empty_rows
        for index, example in later.unseen_examples.items():
            self.unseen_examples[index] = self.unseen_examples.get(index) or example
        if later.is_unusual:
            self._begin_counting()
            self._empty += later._empty
            self._outside += later._outside
            self._far += later._far
            np.copyto(self._example, later._example, where=later._far > 0)

    def counts(self) -> dict[str, dict[str, int]]:
        """The cells of each fault, by column."""
        kinds: dict[str, dict[str, int]] = {"empty_cells": {}, "unseen_levels": {}, "out_of_range": {}}
        if self.is_unusual:
            is_text = self.expected.is_text
            tallies = (self._empty, self._far * is_text, self._far * ~is_text)
            for by_column, tally in zip(kinds.values(), tallies, strict=True):
                by_column.update(
                    {self.expected.name(i): int(tally[i]) for i in np.flatnonzero(tally).tolist()}
                )
        return kinds

    def warn(self, warned: Warned | None = None) -> None:
        if not self.is_unusual:
            return
        faults, where, warn = list(self._faults()), "", warnings.warn
        if warned is not None:
            faults = [fault for fault in faults if fault[:2] not in warned]
            warned.update(fault[:2] for fault in faults)
            # On a worker, only Dask's own function reaches the user.
            where, warn = " The count is of one block.", getattr(sys.modules.get("distributed"), "warn", warn)
        for index, _, words in faults[:MOST_WARNINGS]:
            warn(f'Column "{self.expected.name(index)}" {words}{where}', stacklevel=3)
        if self._n_empty_rows:
            rows = f"{self._n_empty_rows:,} row(s) have no value for any feature"
            warn(f"{rows}, and are predicted at the training means.{where}", stacklevel=3)
        if more := dict.fromkeys(self.expected.name(index) for index, *_ in faults[MOST_WARNINGS:]):
            names = ", ".join(list(more)[:MOST_WARNINGS]) + ", …" * (len(more) > MOST_WARNINGS)
            warn(f"{len(more):,} more column(s) look broken: {names}", stacklevel=3)

    def _add_sparse(self, values: Block) -> None:
        low, high = (bound[values.indices] for bound in self.expected.near)
        if (is_outside := (values.data < low) | (values.data > high)).any():
            self._count(values.data[is_outside], values.indices[is_outside])

    def _begin_counting(self) -> None:
        if not self.is_unusual:
            self.is_unusual, n_columns = True, len(self.expected.mean)
            self._empty, self._outside, self._far = np.zeros((3, n_columns), np.intp)
            self._example = np.zeros(n_columns)

    def _count(self, cells: Vector, columns: Vector) -> None:
        """Count cells that are empty or outside their range."""
        low, high = self.expected.far
        self._begin_counting()
        is_empty, is_far = np.isnan(cells), (cells < low[columns]) | (cells > high[columns])
        for tally, chosen in ((self._empty, is_empty), (self._outside, ~is_empty), (self._far, is_far)):
            tally += np.bincount(columns[chosen], minlength=len(low))
        self._example[columns[is_far]] = cells[is_far]

    def _faults(self) -> Iterator[tuple[int, str, str]]:
        expected, n_rows = self.expected, self.n_rows
        for index in np.flatnonzero(self._empty + self._outside).tolist():
            kind, n_empty, n_far = expected.kinds[index], int(self._empty[index]), int(self._far[index])
            if _are_too_many(n_empty, n_rows, float(expected.empty_shares[index])):
                rows = f"all {n_rows:,} row(s)" if n_empty == n_rows else f"{n_empty:,} of {n_rows:,} rows"
                yield index, "empty", f"is empty in {rows}. The training mean stands in for it."
            if n_far and kind == "text":
                cells = f"{n_far:,} cell(s) with a level that was not seen at fit"
                example = quoted(self.unseen_examples.get(index, ""))
                yield index, "unseen", f"has {cells}, such as {example}. They are encoded as zeros."
            elif n_far:
                cells = f"{n_far:,} cell(s) far outside {self._at_fit(index)}"
                yield (
                    index,
                    "far",
                    f"has {cells}, such as {_shown(self._example[index], kind)}. Check its unit. "
                    "If it stands for an empty cell, name it in --na-values.",
                )
            elif kind == "number" and self._outside[index] == n_rows - n_empty >= LEAST_ROWS_ALL_OUTSIDE:
                yield index, "far", f"has no cell inside {self._at_fit(index)}. Check its unit."

    def _at_fit(self, index: int) -> str:
        expected = self.expected
        if expected.ranges is None:
            return f"its values at fit (whose mean was {_shown(expected.mean[index], expected.kinds[index])})"
        low, high = (_shown(end, expected.kinds[index]) for end in expected.ranges[:, index])
        return f"its range at fit ({low} to {high})"


def _are_too_many(n_empty: int, n_rows: int, usual: float) -> bool:
    """Whether most of the cells that the fit would expect to be filled are empty, and not by chance."""
    if np.isnan(usual):
        return n_empty == n_rows >= LEAST_ROWS_ALL_EMPTY
    excess = n_empty / n_rows - usual
    return excess > (1 - usual) / 2 and excess**2 * n_rows > 4 * usual * (1 - usual)


def _shown(value: float, kind: Kind) -> str:
    return str(np.datetime64(int(value), "s")) if kind == "date" and abs(value) < 1e15 else f"{value:.6g}"
