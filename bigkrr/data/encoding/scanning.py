"""The one pass over a training table: each column's role, its cells as values, and what is amiss."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import numpy as np

from bigkrr.arrays import Matrix, Vector
from bigkrr.data.encoding.coordinates import are_off_the_earth, require_degrees
from bigkrr.data.encoding.encoding import Column
from bigkrr.data.encoding.sampling import EMPTY, Part
from bigkrr.data.tables.cells import ColumnReader
from bigkrr.data.tables.levels import Levels
from bigkrr.data.tables.limits import MAX_LEVELS, MAX_NAMED_LEVELS, MAX_RICH_LEVELS
from bigkrr.data.tables.table import Batch, Table
from bigkrr.errors import InputError
from bigkrr.progress import Progress

LEAST_ROWS_FOR_PATTERNS = 10  # Fewer rows may rise, or add up to the last one, by chance.


@dataclass(frozen=True)
class Roles:
    """The columns that the user names. With no `features`, all that have no other role are features."""

    target: Sequence[str] = ()
    features: Sequence[str] = ()
    drop: Sequence[str] = ()
    categorical: Sequence[str] = ()
    weight: str | None = None
    missing: str = "mean"
    labels: bool | None = None  # Whether the target holds classes; `None` says so of text.
    groups: str | None = None
    lat_lon: Sequence[str] = ()  # If given, the only features.
    is_rich: bool = False  # Whether text of many levels is wanted.
    takes_logs: bool = False  # Of columns with a long tail.
    kept: Sequence[str] = ()  # Named by a kernel, so never left out. Those that the table lacks are ignored.
    unscaled: Sequence[str] = ()  # Numbers that stay in their own units.

    @property
    def named(self) -> list[str]:
        single = filter(None, [self.weight, self.groups])
        return [*self.target, *self.features, *self.drop, *self.categorical, *self.lat_lon, *single]


class Scan:
    """Reads a table once, as parts (feature values, targets, weights), and counts what it meets."""

    def __init__(self, table: Table, roles: Roles, known: Sequence[Column] = ()) -> None:
        """`known` says how an earlier fit has read each of the features."""
        self.table, self._roles = table, roles
        columns = table.columns
        targets, categorical = columns.find_all(roles.target), set(columns.find_all(roles.categorical))
        weights = [columns.find(roles.weight)] if roles.weight else []
        dropped, chosen = set(columns.find_all(roles.drop)), columns.find_all(roles.features)
        if doubled := set(targets) & {*chosen, *dropped, *weights}:
            raise InputError(
                f'"{doubled.pop()}" is the target, so it cannot be in --features, --drop or --weight.'
            )
        groups = [columns.find(roles.groups)] if roles.groups else []
        if doubled := set(groups) & {*targets, *chosen}:
            raise InputError(
                f'"{doubled.pop()}" holds the --groups, so it cannot be in --target or --features.'
            )
        excluded = {*targets, *dropped} if chosen else {*targets, *dropped, *weights, *groups}
        names = [columns.find(name) for name in chosen or columns.names if name not in excluded]
        places = [columns.find(name) for name in roles.lat_lon]
        self.not_places = [name for name in names if places and name not in places]
        if places:
            _require_only_places(places, chosen, categorical - set(targets), {*targets, *dropped, *groups})
            names = places
        named = {*chosen, *categorical, *places, *roles.kept}
        unnamed = [name for name in columns.unnamed if name in names and name not in named]
        self.row_names = unnamed if 0 < len(unnamed) < len(names) and table.row_names else []
        self.doubtful_row_names = [] if self.row_names else unnamed
        names = [name for name in names if name not in self.row_names]
        if not names:
            raise InputError(f"{table.name} has no column left to be a feature.")
        most = MAX_RICH_LEVELS * roles.is_rich
        self.features = [
            ColumnReader(table, name, "text", Levels(limit=most or MAX_NAMED_LEVELS))
            if name in categorical
            else ColumnReader(
                table,
                name,
                "number" if places else None,
                Levels(limit=most or (MAX_NAMED_LEVELS if name in roles.kept else MAX_LEVELS)),
                may_drop=not places and name not in roles.kept,
            )
            for name in names
        ]
        if known:
            self.features = [
                ColumnReader(table, name, column.kind, Levels(column.levels), column.spelling)
                for name, column in zip(names, known, strict=True)
            ]
        self.targets = [
            ColumnReader(
                table,
                name,
                "text" if roles.labels or name in categorical else None,
                Levels(limit=MAX_NAMED_LEVELS),
            )
            for name in targets
        ]
        self._weights = [ColumnReader(table, name, "number") for name in weights]
        self._groups = [ColumnReader(table, name, "text", Levels(limit=sys.maxsize)) for name in groups]
        self.n_rows = self.n_without_target = self.n_incomplete = self.n_impossible = 0
        self.n_empty = np.zeros(len(names), np.intp)
        self._rising = np.arange(len(names))
        self._sums = np.zeros(len(names) + len(targets))
        self._last_row = np.full(len(self._sums), -np.inf)
        self._last_place = ""
        self._has_looked_ahead = False

    @property
    def has_labels(self) -> bool:
        return any(reader.kind == "text" for reader in self.targets)

    def likely_ids(self) -> list[str]:
        """The columns that hold unique, rising integers."""
        readers = [self.features[index] for index in self._rising]
        return [r.name for r in readers if r.kind == "number" and self.n_rows >= LEAST_ROWS_FOR_PATTERNS]

    def parts(self, progress: Progress) -> Iterator[Part]:
        readers = [*self.features, *self.targets, *self._weights, *self._groups]
        progress.report("reading", 0)
        with closing(self.table.batches(list(dict.fromkeys(reader.name for reader in readers)))) as batches:
            for batch in batches:
                yield self._read(batch)
                progress.report("reading", batch.fraction)
        for reader in readers:
            reader.finish()
        if self.n_rows and self.n_without_target == self.n_rows:
            raise InputError(f"{self.table.name}: no row has a value for the target.")
        self._refuse_totals()

    def _read(self, batch: Batch) -> Part:
        values = _stack([reader.read(batch) for reader in self.features])
        if self.targets:
            y = _stack([reader.read(batch) for reader in self.targets]).astype(np.float64, copy=False)
        else:
            y = np.zeros((batch.n_rows, 1))
        self._check_kinds(batch, y)
        self._watch(values, y[:, : len(self.targets)], batch)
        is_kept: Any = ~np.isnan(y).any(axis=1)
        self.n_rows += batch.n_rows
        self.n_without_target += int(np.count_nonzero(~is_kept))
        if self._roles.lat_lon:
            self._check_places(values, is_kept, batch)
        if (is_empty := np.isnan(values)).any():
            values[is_empty] = EMPTY
            is_kept = self._apply_missing_rule(is_empty & is_kept[:, None], is_kept, batch)
        part = {"X": values, "y": y[:, 0] if y.shape[1] == 1 else y}
        for reader in self._weights:
            part["weights"] = self._read_weights(reader, is_kept, batch)
        for reader in self._groups:
            part["groups"] = np.where(is_kept, reader.read(batch), 0)
            reader.require_filled(part["groups"], batch, "With --groups, every row needs a group.")
        return part if is_kept.all() else {name: block[is_kept] for name, block in part.items()}

    def _check_places(self, places: Matrix, is_kept: Vector, batch: Batch) -> None:
        """No mean stands in for a coordinate. Under --missing drop, an impossible one counts as empty."""
        if self._roles.missing == "drop":
            is_impossible = are_off_the_earth(places)
            self.n_impossible += int(np.count_nonzero(is_impossible.any(axis=1) & is_kept))
            places[is_impossible] = np.nan
            return
        places = np.where(is_kept[:, None], places, 0)
        require_degrees(self.features, batch, places, ", or give --missing drop")
        for reader, column in zip(self.features, places.T, strict=True):
            reader.require_filled(
                column, batch, "Every row needs a place. Fill it in, or give --missing drop."
            )

    def _apply_missing_rule(self, is_empty: Matrix, is_kept: Vector, batch: Batch) -> Vector:
        self.n_empty += is_empty.sum(axis=0)
        if self._roles.missing == "mean":
            return is_kept
        for index in np.flatnonzero(is_empty.any(axis=0)):
            reader = self.features[index]
            if reader.kind is None and not self._has_looked_ahead:
                self._settle_empty_columns()
            if reader.kind in (None, "nested"):  # It is left out, so it costs no row.
                is_empty[:, index] = False
            elif self._roles.missing == "error":
                advice = "Fill it in, or give --missing mean or --missing drop."
                reader.require_filled(np.where(is_empty[:, index], np.nan, 0), batch, advice)
        is_incomplete = is_empty.any(axis=1)
        self.n_incomplete += int(np.count_nonzero(is_incomplete))
        return is_kept & ~is_incomplete

    def _settle_empty_columns(self) -> None:
        """One more pass, to tell the columns that are empty throughout from those that begin so."""
        self._has_looked_ahead = True
        readers = [reader for reader in self.features if reader.kind is None]
        with closing(self.table.batches([reader.name for reader in readers])) as batches:
            for batch in batches:
                for reader in readers:
                    reader.settle_kind(batch.cells[reader.name])
                if all(reader.kind for reader in readers):
                    return

    def _read_weights(self, reader: ColumnReader, is_kept: Vector, batch: Batch) -> Vector:
        weights = np.where(is_kept, reader.read(batch), 0)
        reader.require_filled(weights, batch, "Every row needs a weight.")
        if (weights < 0).any():
            raise reader.bad_cell(batch, int((weights < 0).argmax()), ", but a weight cannot be negative")
        return weights

    def _check_kinds(self, batch: Batch, y: Matrix) -> None:
        for index, reader in enumerate(self.targets):
            is_usable_text = self._roles.labels is not False and len(self.targets) == 1
            if reader.kind in ("date", "nested") or (reader.kind == "text" and not is_usable_text):
                row = int((~np.isnan(y[:, index])).argmax())
                raise reader.bad_cell(
                    batch,
                    row,
                    f", read as {reader.kind}, but a target must hold numbers",
                    "Choose another --target.",
                )
        for reader in (*self.features, *self.targets):
            if reader.levels.overflowed and reader.levels.limit == MAX_NAMED_LEVELS:
                advice = (
                    "Choose another --target" if reader in self.targets else "Take it out of --categorical"
                )
                raise InputError(
                    f'{self.table.name}: column "{reader.name}" has more than the limit of '
                    f"{MAX_NAMED_LEVELS:,} levels. {advice}."
                )

    def _watch(self, values: Matrix, y: Matrix, batch: Batch) -> None:
        if len(self._rising):
            early = values[
                :LEAST_ROWS_FOR_PATTERNS, self._rising
            ]  # Spares nearly all columns the full check.
            self._rising = self._rising[(np.diff(early, axis=0) > 0).all(axis=0)]
            column = np.vstack([self._last_row[self._rising], values[:, self._rising]])
            self._rising = self._rising[
                ((np.diff(column, axis=0) > 0) & (column == np.floor(column))[1:]).all(axis=0)
            ]
        self._sums += np.append(_column_sums(values), _column_sums(y))
        self._last_row = np.append(values[-1], y[-1])
        self._last_place = batch.place(batch.n_rows - 1)

    def _refuse_totals(self) -> None:
        is_number = np.array([reader.kind == "number" for reader in (*self.features, *self.targets)])
        is_filled = is_number & ~np.isnan(self._last_row) & (self._last_row != 0)
        if self.n_rows < LEAST_ROWS_FOR_PATTERNS or np.isnan(self._last_row[-1]):
            return
        last, above = self._last_row[is_filled], (self._sums - self._last_row)[is_filled]
        if 2 * np.isclose(last, above, rtol=1e-4, atol=0).sum() > max(len(last), 2):
            raise InputError(
                f"{self._last_place}: the last row holds the totals of the rows above it, and would be "
                "fitted as one more row. Delete it."
            )


def _require_only_places(
    places: list[str], chosen: list[str], categorical: set[str], taken: set[str]
) -> None:
    if places[0] == places[1]:
        raise InputError(f'--lat-lon names the column "{places[0]}" twice.')
    for name in sorted(set(places) & (taken | categorical)):
        raise InputError(
            f'"{name}" is in --lat-lon, so it cannot be in --target, --drop, --groups or --categorical.'
        )
    for name in sorted({*chosen, *categorical} - set(places)):
        raise InputError(
            f'With --lat-lon, its two columns are the only features. Take "{name}" out of --features and --categorical.'
        )


def _stack(columns: list[Vector]) -> Matrix:
    """The columns side by side, as float32 if they all are."""
    return np.array(columns).T


def _column_sums(values: Matrix) -> Vector:
    sums = values.sum(axis=0, dtype=np.float64)
    gappy = np.isnan(sums)
    sums[gappy] = np.nansum(values[:, gappy], axis=0, dtype=np.float64)
    return sums
