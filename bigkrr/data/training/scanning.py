"""The one pass over a training table: each column's role, its cells as values, and what is amiss."""

import sys
from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from copy import copy
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from bigkrr.arrays import Matrix, Vector
from bigkrr.data.encoding.drift import are_off_the_earth, require_degrees
from bigkrr.data.encoding.encoding import Column, places_of
from bigkrr.data.staging import Part, chosen_rows
from bigkrr.data.tables.column_reader import ColumnReader, new_reader
from bigkrr.data.tables.header import Columns
from bigkrr.data.tables.spelling import MAX_NAMED_LEVELS, MAX_UNIQUE_LEVELS, NewLevels, is_symbol, level_key
from bigkrr.data.tables.table import Batch, Table
from bigkrr.data.training.identifiers import are_codes, have_letters, may_be_id
from bigkrr.data.training.training_set import EMPTY
from bigkrr.errors import InputError

LEAST_ROWS_FOR_PATTERNS = 10  # Fewer rows may add up to the last one by chance.
COUNTS = ("n_rows", "n_without_target", "n_incomplete", "n_impossible", "n_weightless", "n_empty", "_sums")

Recodes = dict[str, dict[int, Vector]]  # By member and column: the table's code for each of a piece's.


@dataclass(frozen=True)
class Roles:
    """The columns that the user names. With no `features`, all that have no other role are features."""

    target: Sequence[str] = ()
    features: Sequence[str] = ()
    drop: Sequence[str] = ()
    categorical: Sequence[str] = ()
    one_hot: Sequence[str] = ()  # Text that keeps a feature for each level, as in an earlier model.
    weight: str | None = None
    missing: str = "mean"
    labels: bool | None = None  # Whether the target holds classes; `None` says so of text.
    groups: str | None = None
    lat_lon: Sequence[str] = ()  # If given, the first features. The others have to be named.
    is_in_km: bool = False  # Whether one kernel on the sphere sees those others too.
    spellings: str = "auto"  # Or "merge" or "keep", for those that differ only as Oslo and oslo do.
    drops_weightless: bool = False  # Whether rows of weight zero are left out.
    is_rich: bool = False
    takes_logs: bool = False  # Of columns with a long tail.
    kept: Sequence[str] = ()  # Named by a kernel, so never left out. Those that the table lacks are ignored.
    unscaled: Sequence[str] = ()  # Numbers and dates that stay in their own units.

    @property
    def named(self) -> list[str]:
        single = filter(None, [self.weight, self.groups])
        return [*self.target, *self.features, *self.drop, *self.categorical, *self.lat_lon, *single]

    def found_in(self, columns: Columns) -> "Roles":
        """The roles, with each name as this header spells it. Roles that exclude each other are refused."""
        target, categorical = columns.find_all(self.target), columns.find_all(self.categorical)
        weight = columns.find(self.weight) if self.weight else None
        drop, features = columns.find_all(self.drop), columns.find_all(self.features)
        if doubled := sorted(set(target) & {*features, *drop, weight}):
            raise InputError(
                f'"{doubled[0]}" is the target, so it cannot be in --features, --drop or --weight.'
            )
        groups = columns.find(self.groups) if self.groups else None
        if groups in (*target, *features):
            raise InputError(f'"{groups}" holds the --groups, so it cannot be in --target or --features.')
        places = [columns.find(name) for name in self.lat_lon]
        if len(set(places)) < len(places):
            raise InputError(f'--lat-lon names the column "{places[0]}" twice.')
        if taken := sorted(set(places) & {*target, *drop, *categorical, groups}):
            raise InputError(
                f'"{taken[0]}" is in --lat-lon, so it cannot be in --target, --drop, --groups or --categorical.'
            )
        return replace(
            self,
            target=target,
            features=features,
            drop=drop,
            categorical=categorical,
            weight=weight,
            groups=groups,
            lat_lon=places,
            kept=[columns.find(name) for name in self.kept if name in columns],
            unscaled=[columns.find(name) for name in self.unscaled if name in columns],
        )


class TableScan:
    """Reads a table once, as parts (feature values, targets, weights), and counts what it meets.

    To read the pieces of a table side by side, `settle` a scan, `fork` it for each, and `merge` them in order.
    """

    def __init__(self, table: Table, roles: Roles, earlier: Sequence[Column] = ()) -> None:
        """`earlier` says how an earlier fit has read some of the features."""
        columns = table.columns
        self.table, self.roles = table, (roles := roles.found_in(columns))
        # `unasked` are the columns that are features only if they are named, and are not.
        names, self.unasked = _feature_names(table, roles)
        named = {*roles.features, *roles.categorical, *roles.lat_lon, *roles.kept}
        unnamed = [name for name in columns.unnamed if name in names and name not in named]
        self.row_names = unnamed if 0 < len(unnamed) < len(names) and table.row_names else []
        self.doubtful_row_names = [] if self.row_names else unnamed
        names = [name for name in names if name not in self.row_names]
        if not names:
            raise InputError(f"{table.name} has no column left to be a feature.")
        known = {columns.find(column.name): column for column in earlier if column.name in columns}
        self.earlier, self.named = known, named | set(known)
        as_text = {*roles.categorical, *(name for name, column in known.items() if column.kind == "text")}
        self.features = [
            new_reader(
                table,
                name,
                "text" if name in as_text else "number" if name in roles.lat_lon else None,
                learned=known[name].spelling if name in known else None,
                may_drop=name not in (*roles.lat_lon, *roles.kept),
            )
            for name in names
        ]
        self.targets = [
            new_reader(
                table, name, "text" if roles.labels or name in roles.categorical else None, MAX_NAMED_LEVELS
            )
            for name in roles.target
        ]
        self._weights = [new_reader(table, roles.weight, "number")] if roles.weight else []
        self._groups = [new_reader(table, roles.groups, "text", sys.maxsize)] if roles.groups else []
        self._has_begun = self._has_looked_ahead = False
        self._count_afresh()

    def _count_afresh(self) -> None:
        self._group_codes: dict[str, int] = {}
        self._group_of_spelling = np.zeros(0)
        self.n_rows = self.n_without_target = self.n_incomplete = self.n_impossible = self.n_weightless = 0
        self.n_empty = np.zeros(len(self.features), np.intp)
        self._sums = np.zeros(len(self.features) + len(self.targets))
        self._last_row = np.full(len(self._sums), -np.inf)
        self._last_place = ""

    @property
    def readers(self) -> list[ColumnReader[NewLevels]]:
        return [*self.features, *self.targets, *self._weights, *self._groups]

    @property
    def has_labels(self) -> bool:
        return any(reader.kind == "text" for reader in self.targets)

    def parts(
        self, tell: Callable[[float | None], None], piece: range | None = None
    ) -> Generator[Part, None, None]:
        """The rows of one piece, or else of the whole table. `tell` gets the fraction that is read."""
        names = list(dict.fromkeys(reader.name for reader in self.readers))
        with closing(self.table.batches(names, piece)) as batches:
            for batch in batches:
                if (weighted := self._weighted(batch)).n_rows:
                    yield self._read(weighted)
                tell(batch.fraction)
        if piece is None:
            self.finish()

    def settle(self) -> int:
        """Read the first rows, for the columns' kinds and spellings. Returns how many levels those have shown."""
        # As one piece, so that nothing is read ahead, and the scan is not finished.
        with closing(self.parts(lambda _: None, range(len(self.table.section_bytes)))) as parts:
            for _ in parts:
                if self.n_rows > 2 * MAX_UNIQUE_LEVELS or not any(
                    r.levels.may_be_unique for r in self.features
                ):
                    break
        return sum(len(reader.levels.spellings) for reader in self.readers if not reader.levels.are_unique)

    def fork(self) -> "TableScan":
        """A scan that keeps what this one has settled, and has counted nothing."""
        twin = copy(self)
        twin.features, twin.targets, twin._weights, twin._groups = (
            [reader.fork() for reader in some]
            for some in (self.features, self.targets, self._weights, self._groups)
        )
        twin._count_afresh()
        return twin

    def detached(self) -> "TableScan":
        """The scan without its table, fit only to be merged."""
        for reader in self.readers:
            reader.detach()
        del self.table
        return self

    def agrees(self, piece: "TableScan") -> bool:
        """Whether the next piece has been read as this scan would have read it."""
        return all(map(ColumnReader.agrees, self.readers, piece.readers))

    def merge(self, piece: "TableScan") -> Recodes:
        """Add what the next piece has met, and return how its codes become this scan's."""
        for name in COUNTS:
            setattr(self, name, getattr(self, name) + getattr(piece, name))
        if piece.n_rows:
            self._last_row, self._last_place = piece._last_row, piece._last_place
        codes, known = list(map(ColumnReader.merge, self.readers, piece.readers)), self._group_codes
        self._require_few_labels()
        members = {
            "X": codes[: len(self.features)],
            "y": codes[len(self.features) :][: len(self.targets)],
            "groups": [np.array([known.setdefault(group, len(known)) for group in piece._group_codes])],
        }
        return {
            name: {index: own for index, own in enumerate(columns) if (own != np.arange(len(own))).any()}
            for name, columns in members.items()
        }

    def finish(self) -> None:
        """Refuse what only the whole table shows to be wrong."""
        for reader in (*self.features, *self.targets):
            reader.finish()
        if self.n_weightless and not self.n_rows:
            raise InputError(f"{self.table.name}: every row has the weight zero, so there is nothing to fit.")
        if self.n_rows and self.n_without_target == self.n_rows:
            raise InputError(f"{self.table.name}: no row has a value for the target.")
        self._refuse_totals()

    def _read(self, batch: Batch) -> Part:
        """A batch's values, without the rows that are dropped."""
        if not self._has_begun:
            self._find_ids_with_letters(batch)
        values = _stack([reader.read(batch) for reader in self.features])
        if self.targets:
            y = _stack([reader.read(batch) for reader in self.targets]).astype(np.float64, copy=False)
        else:
            y = np.zeros((batch.n_rows, 1))
        self._check_targets(batch, y)
        if not self._has_begun:
            values, self._has_begun = self._find_codes_among_numbers(batch, values, y), True
        self._add_to_totals(values, y[:, : len(self.targets)], batch)
        is_kept: Any = ~np.isnan(y).any(axis=1)
        self.n_rows += batch.n_rows
        self.n_without_target += int(np.count_nonzero(~is_kept))
        if self.roles.lat_lon:
            self._check_places(values[:, :2], is_kept, batch)
        if (is_empty := np.isnan(values)).any():
            values[is_empty] = EMPTY
            is_kept = self._apply_missing_rule(is_empty & is_kept[:, None], is_kept, batch)
        part = {"X": values, "y": y[:, 0] if y.shape[1] == 1 else y}
        for reader in self._weights:
            part["weights"] = self._read_weights(reader, is_kept, batch)
        for reader in self._groups:
            part["groups"] = np.where(is_kept, self._read_groups(reader, batch), 0)
            reader.require_filled(part["groups"], batch, "With --groups, every row needs a group.")
        return part if is_kept.all() else chosen_rows(part, is_kept)

    def _check_places(self, places: Matrix, is_kept: Vector, batch: Batch) -> None:
        """No mean stands in for a coordinate. Under --missing drop, an impossible one counts as empty."""
        if self.roles.missing == "drop":
            is_impossible = are_off_the_earth(places)
            self.n_impossible += int(np.count_nonzero(is_impossible.any(axis=1) & is_kept))
            places[is_impossible] = np.nan
            return
        places = np.where(is_kept[:, None], places, 0)
        require_degrees(self.features, batch, places, ", or give --missing drop")
        for reader, column in zip(self.features[:2], places.T, strict=True):
            reader.require_filled(
                column, batch, "Every row needs a place. Fill it in, or give --missing drop."
            )

    def _apply_missing_rule(self, is_empty: Matrix, is_kept: Vector, batch: Batch) -> Vector:
        self.n_empty += is_empty.sum(axis=0)
        if self.roles.missing == "mean":
            return is_kept
        for index in np.flatnonzero(is_empty.any(axis=0)):
            reader = self.features[index]
            if reader.kind is None and not self._has_looked_ahead:
                self._settle_empty_columns()
            if reader.kind in (None, "nested"):  # It is left out, so it costs no row.
                is_empty[:, index] = False
            elif self.roles.missing == "error":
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
                    reader.settle_kind(batch)
                if all(reader.kind for reader in readers):
                    return

    def _read_weights(self, reader: ColumnReader, is_kept: Vector, batch: Batch) -> Vector:
        weights = np.where(is_kept, reader.read(batch), 0)
        reader.require_filled(weights, batch, "Every row needs a weight.")
        if (weights < 0).any():
            raise reader.bad_cell(batch, int((weights < 0).argmax()), ", but a weight cannot be negative")
        return weights

    def _check_targets(self, batch: Batch, y: Matrix) -> None:
        for index, reader in enumerate(self.targets):
            is_usable_text = self.roles.labels is not False and len(self.targets) == 1
            if reader.kind in ("date", "nested") or (reader.kind == "text" and not is_usable_text):
                row = int((~np.isnan(y[:, index])).argmax())
                raise reader.bad_cell(
                    batch,
                    row,
                    f", read as {reader.kind}, but a target must hold numbers",
                    "Choose another --target.",
                )
        self._require_few_labels()

    def _require_few_labels(self) -> None:
        for reader in self.targets:
            if reader.levels.overflowed:
                raise InputError(
                    f'{self.table.name}: column "{reader.name}" has more than the limit of '
                    f"{MAX_NAMED_LEVELS:,} levels. Choose another --target."
                )

    def _read_groups(self, reader: ColumnReader[NewLevels], batch: Batch) -> Vector:
        """Respellings are one group, since a group that is parted leaks. Symbols such as a and A are two."""
        codes, rule, groups = reader.read(batch), self.roles.spellings, self._group_codes
        new = []
        for spelling in reader.levels.spellings[len(self._group_of_spelling) :]:
            key = level_key(spelling)
            is_apart = rule == "keep" or (rule == "auto" and is_symbol(key))
            new.append(groups.setdefault(spelling if is_apart else key, len(groups)))
        self._group_of_spelling = np.append(self._group_of_spelling, new)
        return np.append(self._group_of_spelling, np.nan)[places_of(codes)]

    def _weighted(self, batch: Batch) -> Batch:
        """The batch without its rows of weight zero, whose other cells are never read."""
        if not self._weights or not self.roles.drops_weightless:
            return batch
        rows = np.flatnonzero(self._weights[0].read(batch) != 0)
        self.n_weightless += batch.n_rows - len(rows)
        return batch if len(rows) == batch.n_rows else batch.only(rows)

    def _find_ids_with_letters(self, batch: Batch) -> None:
        """Read as text a column that may be an ID, if its first batch has cells such as C536379 beside 536365."""
        for index, reader in enumerate(self.features):
            if reader.kind is None and may_be_id(reader.name) and have_letters(batch.cells[reader.name]):
                self.features[index] = new_reader(self.table, reader.name, "text")

    def _find_codes_among_numbers(self, batch: Batch, values: Matrix, y: Matrix) -> Matrix:
        """The first batch's values, with those of each column that holds codes read again as text."""
        for index, reader in enumerate(self.features):
            may_be_codes = reader.kind == "number" and index >= len(self.roles.lat_lon)
            if may_be_codes and are_codes(batch.cells[reader.name], index, values, y, self.roles.spellings):
                self.features[index] = new_reader(self.table, reader.name, "text")
                values = values.astype(np.float64, copy=False)
                values[:, index] = self.features[index].read(batch)
        return values

    def _add_to_totals(self, values: Matrix, y: Matrix, batch: Batch) -> None:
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


def _feature_names(table: Table, roles: Roles) -> tuple[list[str], list[str]]:
    """The features; and the columns that are none only because, beside places or in a cube, nobody named them."""
    columns, beside = table.columns, {roles.weight, roles.groups}
    excluded = {*roles.target, *roles.drop, *(() if roles.features else beside)}
    if not roles.lat_lon and table.coordinates is None:
        return [columns.find(name) for name in roles.features or columns.names if name not in excluded], []
    coordinates = [name for name in table.coordinates or () if name not in beside]
    asked = dict.fromkeys([*roles.lat_lon, *coordinates, *roles.features, *roles.kept])
    unasked = [name for name in columns.names if name not in excluded and name not in asked]
    if idle := sorted(set(roles.categorical).intersection(unasked)):
        raise InputError(f'"{idle[0]}" is in --categorical, but is no feature. Name it in --features too.')
    return [name for name in asked if name not in excluded], unasked


def _stack(columns: list[Vector]) -> Matrix:
    """The columns side by side, as float32 if they all are."""
    return np.array(columns).T


def _column_sums(values: Matrix) -> Vector:
    sums = values.sum(axis=0, dtype=np.float64)
    gappy = np.isnan(sums)
    sums[gappy] = np.nansum(values[:, gappy], axis=0, dtype=np.float64)
    return sums
