"""The encoding of a table: named columns of numbers, dates and text become a matrix of features."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property, lru_cache, partial
from typing import TYPE_CHECKING, Any

import numpy as np

from bigkrr.arrays import Matrix, Vector
from bigkrr.data.encoding.drift import DriftCheck, Expected, Warned, are_off_the_earth
from bigkrr.data.encoding.encoding import (
    Column,
    Derived,
    Encoding,
    LevelEffects,
    Target,
    as_lazy_matrix,
    derived_from_json,
)
from bigkrr.data.encoding.values import PlainReader, ValueReader
from bigkrr.data.tables.containers import (
    has_names,
    is_dask_frame,
    is_dataset,
    is_frame,
    is_labelled_array,
    is_records,
    is_series,
    pick,
)
from bigkrr.data.tables.header import NUMBERED
from bigkrr.data.tables.spelling import Spelling
from bigkrr.errors import InputError
from bigkrr.kernels.columns import Names
from bigkrr.rows.conversion import as_rows
from bigkrr.rows.sources import BLOCK_BYTES, Rows

if TYPE_CHECKING:
    from bigkrr.data.tables.table import Table


@dataclass(frozen=True)
class TableEncoding(Encoding):
    """Rows pass through two steps: cells to *values*, one for each column, and values to features."""

    columns: tuple[Column, ...]
    target: Target
    offered: tuple[str, ...] = ()  # The columns at fit, with those that were then left out.
    notes: tuple[str, ...] = ()
    ranges: tuple[tuple[float, float], ...] = ()  # Each column's least and greatest value at fit.
    empty_shares: tuple[float, ...] = ()  # Of each column's cells at fit.
    reading: dict[str, Any] = field(default_factory=dict)  # The reading flags that the fit was given.
    lat_lon: bool = False  # Whether the first two columns are a latitude and a longitude.
    derived: tuple[Derived, ...] = ()  # Further features, which come last.
    replaced: tuple[int, ...] = ()  # The columns that have no others.
    is_rich: bool = False
    km_per_unit: float = 1.0  # Multiplies the features after those two, since the sphere measures in km.

    @classmethod
    def plain(cls, names: Sequence[str], target: Target) -> "TableEncoding":
        """The encoding that takes these columns as the numbers that they are."""
        return cls(tuple(map(Column, names)), target)

    @cached_property
    def n_features(self) -> int:
        own = sum(column.width for _, column in self._with_own_features)
        return own + sum(len(one.labels) for one in self.derived)

    @cached_property
    def feature_names(self) -> Names:
        pairs = [
            (f"{column.name}={level}" if column.levels else column.name, column.name)
            for _, column in self._with_own_features
            for level in column.levels or [""]
        ]
        for one in self.derived:
            pairs += [(f"{self.names[one.column]}:{label}", self.names[one.column]) for label in one.labels]
        features, columns = zip(*pairs, strict=True)
        return Names(features, columns)

    @property
    def block_rows(self) -> int:
        return max(2 * BLOCK_BYTES // (8 * self.n_features), 1)

    @cached_property
    def names(self) -> tuple[str, ...]:
        return tuple(column.name for column in self.columns)

    @cached_property
    def expected(self) -> Expected:
        # A column that was not standardised has the scale 1, which says nothing of its spread.
        moments = [(c.mean, c.scale if c.offset or c.scale != 1 else None) for c in self.columns]
        mean, deviation = np.array(moments, np.float64).T
        ranges = np.array(self.ranges) if self.ranges else None
        kinds = [column.kind for column in self.columns]
        return Expected(ranges, mean, deviation, self.names, kinds, self.empty_shares, self.lat_lon)

    def apply(self, Z: Any, warned: Warned | None = None) -> Any:
        """Plain Python and NumPy values are read as they are; all else goes through Arrow, imported late."""
        if type(Z) not in (dict, np.ndarray) and is_labelled_array(Z):
            Z = np.asarray(Z) if self._are_numbered else Z.to_pandas()
        if type(Z) is dict or is_records(Z) or is_series(Z):
            Z = pick(Z, self.names)
        elif isinstance(Z, list | tuple) or type(Z) is np.ndarray:
            Z = self._by_position(Z)
        elif is_dask_frame(Z):
            self.apply(Z._meta)  # Names a missing column now, not when the result is computed.
            return _map_partitions(partial(self.apply, warned=set()), Z, np.empty((0, self.n_features)))
        elif not is_dataset(Z) and (lazy := as_lazy_matrix(Z)) is not None:
            self._names_by_position(lazy.shape, "X")
            chunks, nothing = (lazy.chunks[0], (self.n_features,)), np.empty((0, self.n_features))
            return lazy.map_blocks(partial(self.apply, warned=set()), chunks=chunks, meta=nothing)
        drift = DriftCheck(self.expected)
        values = self._plain.read(Z, drift)
        if self.lat_lon and values is not None and are_off_the_earth(values).any():
            values = None  # The Arrow readers name the cell.
        X = self._through_arrow(Z, drift) if values is None else self.features(values)
        drift.warn(warned)
        return X

    def as_table(self, rows: Rows, na_values: Sequence[str] = ()) -> "Table":
        """A matrix has no names, so its columns are taken in the order of the fit."""
        from bigkrr.data.tables.frames import ArrayTable
        from bigkrr.data.tables.table import ReadOptions

        table = ArrayTable(rows, self._names_by_position(rows.shape, rows.name))
        table.options = ReadOptions(na_values=na_values, at_fit=self.reading)
        return table

    def reader(self, table: "Table", drift: DriftCheck | None = None) -> ValueReader:
        """The reader of this encoding's values in a table. `drift` counts what is amiss in them."""
        return ValueReader(self.columns, table, drift or DriftCheck(self.expected))

    def features(
        self, values: Matrix, given: Mapping[int, Matrix] | None = None, out: Matrix | None = None
    ) -> Matrix:
        """The features of (n, columns) values, which have NaN for empty cells and codes for text.

        `given` stands in for the level effects of some columns. Values in Fortran order are quickest.
        """
        source, levels, offset, scale, filling = self._layout
        X = np.subtract(values if source is None else values[:, source], offset)
        X /= scale
        is_missing = np.isnan(X)
        if len(levels):
            X[:, levels] = X[:, levels] == 0
        if np.count_nonzero(is_missing):
            np.copyto(X, filling, where=is_missing)
        if out is None and not self.derived:
            return self.in_km(np.ascontiguousarray(X))
        further = (
            given[one.column]
            if given and isinstance(one, LevelEffects) and one.column in given
            else one.of(values[:, one.column])
            for one in self.derived
        )
        out = np.empty((len(X), self.n_features)) if out is None else out
        return self.in_km(np.concatenate([X, *further], axis=1, out=out))

    def in_km(self, X: Matrix, power: int = 1) -> Matrix:
        """Multiply the features after a place by this power of `km_per_unit`, in place."""
        if self.km_per_unit != 1:
            X[..., 2:] *= self.km_per_unit**power
        return X

    def pull(self, X: Matrix, G: Matrix) -> Matrix:
        X, G = self.in_km(np.array(X), -1), self.in_km(np.array(G))
        pulled, first = np.zeros((*G.shape[:2], len(self.columns))), 0
        for index, column in self._with_own_features:
            pulled[..., index], first = G[..., first] / column.scale, first + column.width
        for one in self.derived:
            own = slice(first, first := first + len(one.labels))
            pulled[..., one.column] += (G[..., own] * one.slopes(X[:, own])).sum(axis=2)
        pulled[..., [column.kind == "text" for column in self.columns]] = np.nan
        return pulled

    def to_json(self) -> dict[str, Any]:
        stored = {"kind": "table", **asdict(replace(self, derived=()))}
        if self.km_per_unit == 1:
            del stored["km_per_unit"]
        if self.derived or self.is_rich:
            return stored | {"derived": [one.to_json() for one in self.derived]}
        return {
            name: value for name, value in stored.items() if name not in ("derived", "replaced", "is_rich")
        }

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "TableEncoding":
        def column(levels: list[str], shares: list[float], spelling: dict[str, Any], **rest: Any) -> Column:
            return Column(**rest, levels=tuple(levels), shares=tuple(shares), spelling=Spelling(**spelling))

        columns = tuple(column(**one) for one in stored["columns"])
        return cls(
            columns,
            Target.from_json(stored["target"]),
            tuple(stored["offered"]),
            tuple(stored["notes"]),
            tuple((low, high) for low, high in stored.get("ranges", ())),
            tuple(stored.get("empty_shares", ())),
            dict(stored.get("reading", ())),
            stored.get("lat_lon", False),
            tuple(map(derived_from_json, stored.get("derived", ()))),
            tuple(stored.get("replaced", ())),
            stored.get("is_rich", "derived" in stored),
            stored.get("km_per_unit", 1.0),
        )

    @cached_property
    def _plain(self) -> PlainReader:
        return PlainReader(self.columns, self.reading.get("na_values", ()))

    @cached_property
    def _layout(self) -> tuple[Vector | None, Vector, Vector, Vector, Vector]:
        """Each feature's column; the features that are levels; each one's offset or code, scale and filling."""
        features: list[tuple[float, ...]] = []
        for index, c in self._with_own_features:
            if c.kind == "text":
                features += [(index, True, code, 1, share) for code, share in enumerate(c.shares)]
            else:
                features.append((index, False, c.offset, c.scale, ((c.mean or 0) - c.offset) / c.scale))
        source, is_level, offset, scale, filling = np.array(features, np.float64).reshape(-1, 5).T.copy()
        is_in_place = not (is_level.any() or self.replaced)
        return (
            None if is_in_place else source.astype(np.intp),
            np.flatnonzero(is_level),
            offset,
            scale,
            filling,
        )

    @cached_property
    def _with_own_features(self) -> list[tuple[int, Column]]:
        replaced = set(self.replaced)
        return [(index, column) for index, column in enumerate(self.columns) if index not in replaced]

    @cached_property
    def _are_numbers(self) -> bool:
        return all(column.kind == "number" for column in self.columns)

    @cached_property
    def _are_numbered(self) -> bool:
        return all(NUMBERED.fullmatch(name) for name in self.offered or self.names)

    def _through_arrow(self, Z: Any, drift: DriftCheck) -> Matrix:
        from bigkrr.data.tables.frames import FrameTable
        from bigkrr.data.tables.table import ReadOptions

        options = ReadOptions(at_fit=self.reading)
        if is_dataset(Z):
            from bigkrr.data.tables.cube import CubeTable

            options = replace(options, features=self.names, targets=self.target.names, keeps_gaps=True)
            table: Table = CubeTable(Z, self.names, options)
        else:
            table = FrameTable(Z, self.names, options) if is_frame(Z) else self.as_table(as_rows(Z))
        reader = self.reader(table, drift)
        blocks = [self.features(reader.read(batch)) for batch in table.batches(reader.names)]
        return blocks[0] if len(blocks) == 1 else np.concatenate([np.empty((0, self.n_features)), *blocks])

    def _by_position(self, Z: Any) -> Any:
        """The encoding's columns of rows without names: a matrix if all are numbers, and otherwise by name."""
        try:
            array = np.asarray(Z)
        except ValueError:
            raise InputError("The rows of X differ in length.") from None
        if array.shape == (0,):
            return dict.fromkeys(self.names, ())
        names = self._names_by_position(array.shape, "X")
        if array.dtype.kind not in "fiub":
            array = np.asarray(Z, object if isinstance(Z, list | tuple) else None)
        elif not np.isfinite(array).all():
            return as_rows(array)  # Reading it names the place.
        elif self._are_numbers and names == self.names:
            return array
        return pick(dict(zip(names, array.T, strict=True)), self.names)

    def _names_by_position(self, shape: tuple[int, ...], name: str) -> Sequence[str]:
        for names in (self.offered, self.names):
            if tuple(shape[1:]) == (len(names),):
                return names
        if len(shape) == 2 and (self._are_numbered or not self.offered):
            return [f"column{index}" for index in range(shape[1])]  # Laid out as at fit, with the target.
        raise InputError(
            f"{name} has shape {shape}, but the model takes {len(self.columns)} columns: "
            f"{', '.join(self.names[:30])}. Give a table that names them."
        )


def by_name(Z: Any, names: Sequence[str]) -> Any:
    """The numbers in the columns `names`, in that order, if Z names its columns; and otherwise Z itself."""
    return _plain_encoding(tuple(names)).apply(Z) if has_names(Z) else Z


@lru_cache(maxsize=16)
def _plain_encoding(names: tuple[str, ...]) -> TableEncoding:
    return TableEncoding.plain(names, Target(()))


def _map_partitions(encode: Any, frame: Any, nothing: Matrix) -> Any:
    import dask
    import dask.array

    from bigkrr.data.dask_input import checked_partitions

    shape = (np.nan, nothing.shape[1])
    parts = (dask.delayed(encode, name="encode")(part) for part in checked_partitions(frame))
    return dask.array.concatenate([dask.array.from_delayed(part, shape, meta=nothing) for part in parts])
