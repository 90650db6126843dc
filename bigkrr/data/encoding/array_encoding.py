"""The encoding of a numeric matrix: each column is standardised."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from bigkrr.arrays import Block, Matrix, Vector
from bigkrr.data.encoding.drift import DriftCheck, Expected, Warned
from bigkrr.data.encoding.encoding import Encoding, Target, as_lazy_matrix
from bigkrr.data.encoding.table_encoding import by_name
from bigkrr.data.tables.spelling import are_among, codes_in
from bigkrr.errors import InputError
from bigkrr.rows.conversion import as_rows
from bigkrr.rows.sources import BLOCK_BYTES, Rows
from bigkrr.rows.views import CellwiseRows, ScaledRows


@dataclass(frozen=True, eq=False)
class ArrayEncoding(Encoding):
    """(X − offset) / scale. With no scale the rows stay as they are, and with no offset they stay sparse."""

    n_columns: int
    offset: Vector | None
    scale: Vector | None
    target: Target
    notes: tuple[str, ...] = ()
    ranges: Matrix | None = None  # The least and greatest value at fit: of each column, or of all if sparse.
    names: tuple[str, ...] = ()  # Of the columns, if the matrix was a frame.
    # The fit's --na-values, and a libsvm file's first index.
    reading: dict[str, Any] = field(default_factory=dict)
    means: Vector | None = None  # They stand in for the cells that --na-values names.

    @cached_property
    def expected(self) -> Expected:
        unknown = np.full(self.n_columns, np.nan)
        mean, deviation = (unknown if vector is None else vector for vector in (self.offset, self.scale))
        return Expected(self.ranges, mean, deviation, self.names)

    def apply(self, Z: Any, warned: Warned | None = None) -> Any:
        if self.names and type(Z) is not np.ndarray:
            Z = by_name(Z, self.names)
        if self.scale is None and self.ranges is None and self.means is None:
            return Z
        drift = DriftCheck(self.expected)
        if self.means is None and self._is_small_and_plain(Z):
            drift.add(Z)
            if not drift.is_unusual or np.isfinite(Z).all():
                drift.warn(warned)
                if self.scale is None:
                    return Z
                return (Z if self.offset is None else Z - self.offset) / self.scale
        if (lazy := as_lazy_matrix(Z)) is not None:
            require_width(lazy, self.n_columns)
            return lazy.map_blocks(partial(self._apply_block, warned=set()), meta=np.empty((0, 0)))
        rows = as_rows(Z)
        require_width(rows, self.n_columns)
        rows = self.filled(rows)
        for span in rows.spans():
            drift.add(rows.read(span))
        drift.warn(warned)
        return self.scaled(rows)

    def filled(self, rows: Rows) -> Rows:
        codes = codes_in(self.reading.get("na_values", ()))
        return rows if self.means is None else FilledRows(rows, codes, self.means)

    def scaled(self, rows: Rows) -> Rows:
        if self.scale is None:
            return rows
        if rows.is_sparse and self.offset is not None:
            rows = _Densified(rows)
        return ScaledRows(rows, self.offset, self.scale)

    def pull(self, X: Matrix, G: Matrix) -> Matrix:
        return G if self.scale is None else G / self.scale

    def to_json(self) -> dict[str, Any]:
        vectors = {"offset": self.offset, "scale": self.scale, "ranges": self.ranges, "means": self.means}
        stored = asdict(replace(self, offset=None, scale=None, ranges=None, means=None))
        return {"kind": "array", **stored, **{key: v.tolist() for key, v in vectors.items() if v is not None}}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "ArrayEncoding":
        n_columns = stored["n_columns"]
        offset, scale, means = (
            None if stored.get(key) is None else np.array(stored[key], np.float64).reshape(n_columns)
            for key in ("offset", "scale", "means")
        )
        ranges = (
            None if stored.get("ranges") is None else np.array(stored["ranges"], np.float64).reshape(-1, 2)
        )
        target, names = Target.from_json(stored["target"]), tuple(stored.get("names", ()))
        reading = dict(stored.get("reading", ()))
        return cls(n_columns, offset, scale, target, tuple(stored["notes"]), ranges, names, reading, means)

    def _is_small_and_plain(self, Z: Any) -> bool:
        is_numeric = type(Z) is np.ndarray and Z.dtype.kind in "fiub"
        return is_numeric and Z.shape[1:] == (self.n_columns,) and Z.nbytes <= BLOCK_BYTES

    def _apply_block(self, block: Any, warned: Warned) -> Matrix:
        return as_rows(self.apply(block, warned)).read()


class FilledRows(CellwiseRows):
    """Rows with their column's mean in each cell that holds one of the `codes`."""

    def __init__(self, rows: Rows, codes: Sequence[float], means: Vector) -> None:
        super().__init__(rows, shape=rows.shape)
        self._codes, self._means = codes, means

    def _changed(self, block: Block, columns: slice) -> Block:
        means = self._means[columns]
        if not self.is_sparse:
            return np.where(are_among(block, self._codes), means.astype(self.dtype), block)
        block = block.copy()
        np.copyto(block.data, means[block.indices], where=are_among(block.data, self._codes))
        return block


class _Densified(CellwiseRows):
    """Sparse rows for a model that was fitted on dense ones, which centring fills in."""

    def __init__(self, rows: Rows) -> None:
        super().__init__(rows)
        self.is_sparse = self.in_memory = False

    def _changed(self, block: Block, columns: slice) -> Matrix:
        return block.toarray()


def require_width(Z: Any, n_columns: int) -> None:
    """Refuse `Rows` or a Dask array with another number of columns."""
    name, shape = (Z.name, Z.shape[: 2 - Z.is_vector]) if isinstance(Z, Rows) else ("X", Z.shape)
    if shape[1:] != (n_columns,):
        raise InputError(f"{name} has shape {shape}, but the model takes rows of {n_columns} features.")
