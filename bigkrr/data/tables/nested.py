"""Columns that hold several values. A list of numbers gives the columns e[0], e[1], …, and a struct p.x, p.y, …"""

import shlex
from collections.abc import Callable, Collection, Generator, Hashable, Sequence
from contextlib import closing
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bigkrr.arrays import spans
from bigkrr.data.tables.header import MAX_COLUMNS, name_key, whole_of
from bigkrr.data.tables.table import Batch, Table, as_array, batch_rows
from bigkrr.errors import InputError

MOST_LENGTH = MAX_COLUMNS // 2
SPARK_VECTOR = ["type", "size", "indices", "values"]  # The fields of Spark ML's vectors, dense or sparse.


def is_nested(dtype: pa.DataType) -> bool:
    return pa.types.is_nested(getattr(dtype, "storage_type", dtype))


class UnnestedTable(Table):
    """A table of typed cells, with its lists of numbers and its structs split into columns.

    A list has the length that it had at fit, or else that of its first cell. Any other is refused when it is read.
    """

    def __init__(self, table: Table, wanted: Collection[str]) -> None:
        self._table, self.options, self.notes, self.name = table, table.options, table.notes, table.name
        self._fitted = {name_key(name): n for name, n in self.options.at_fit.get("lengths", {}).items()}
        self._lengths: dict[str, int] = {}
        self._children: dict[str, dict[str, None]] = {}
        self._parents: dict[str, str] = {}
        stored = self.columns = table.columns
        # A column of nothing but empty cells has no type that would tell.
        asked = {name: whole_of(name, stored) for name in wanted if name not in stored}
        roots = [stored.find(whole) for name, whole in asked.items() if whole != name]
        empty = self._find_elements(list(dict.fromkeys([*stored.nested, *roots])))
        for whole in empty:
            starts = (f"{name_key(whole)}[", f"{name_key(whole)}.")
            if elements := [name for name in asked if name_key(name).startswith(starts)]:
                self._children[whole] = dict.fromkeys(elements)
                self._parents |= dict.fromkeys(elements, whole)
                self._lengths |= {whole: length} if (length := self._fitted.get(name_key(whole))) else {}
        if self._children:
            super().__init__(table.name, [leaf for name in stored.names for leaf in self._leaves(name)])
            self.notes, self.columns.unnamed = table.notes, stored.unnamed
            self.columns.elements = {name: self._leaves(name) for name in self._children}

    @property
    def reading(self) -> dict[str, Any]:
        return self._table.reading | ({"lengths": self._lengths} if self._lengths else {})

    @property
    def section_bytes(self) -> list[int]:
        return [
            size * len(self.columns.names) // max(len(self._table.columns.names), 1)
            for size in self._table.section_bytes
        ]

    def stamp(self) -> Hashable | None:
        return self._table.stamp()

    def batches(self, names: Sequence[str], sections: range | None = None) -> Generator[Batch, None, None]:
        for name in names:
            if self._lengths.get(name, 0) > MOST_LENGTH and not self.options.features:
                raise InputError(
                    f'{self.name}: column "{name}" holds {self._lengths[name]:,} numbers in a row, and the limit is '
                    f"{MOST_LENGTH:,}. Save it as a matrix, or leave it out with --drop {shlex.quote(name)}."
                )
        return (self._batches if self._parents.keys() & names else self._table.batches)(names, sections)

    def _batches(self, names: Sequence[str], sections: range | None) -> Generator[Batch, None, None]:
        roots = list(dict.fromkeys(map(self._root, names)))
        size = batch_rows(sum(len(self.columns.elements.get(root, [root])) for root in roots))
        with closing(self._table.batches(roots, sections)) as batches:
            for batch in batches:
                for span in spans(batch.n_rows, size):
                    cells = {root: batch.cells[root][span] for root in roots}
                    place = partial(_shifted, batch.place, span.start)
                    chosen = {name: self._cells(name, cells, place) for name in names}
                    yield Batch(chosen, span.stop - span.start, place, batch.fraction)

    def _cells(self, name: str, known: dict[str, pa.Array], place: Callable[[int], str]) -> pa.Array:
        """The cells of one column. `known` holds the stored ones, and gains those that are split off on the way."""
        if name not in known:
            parent = self._parents[name]
            whole = _stored(self._cells(parent, known, place))
            self._require_alike(parent, whole, place)
            known |= dict.fromkeys(self._children[parent], pa.nulls(len(whole)))
            known |= (
                _split(parent, whole, self._lengths.get(parent, 0)) if whole.null_count < len(whole) else {}
            )
        return known[name]

    def _require_alike(self, name: str, cells: pa.Array, place: Callable[[int], str]) -> None:
        length, is_fitted = self._lengths.get(name), name_key(name) in self._fitted
        is_odd, expected = cells.is_valid(), "the fields of the first rows"
        if length is not None:
            expected = f"a vector of {length:,} numbers, as {'at fit' if is_fitted else 'the first rows do'}"
            is_odd = pc.not_equal(_lengths(cells), length) if _is_vector(cells.type) else is_odd
        elif pa.types.is_struct(cells.type) and (
            self.options.features
            or all(f"{name}.{field.name}" in self._children[name] for field in cells.type)
        ):
            return
        if (row := pc.index(is_odd, True).as_py()) >= 0:
            is_needed = is_fitted or self.options.features
            advice = "" if is_needed else f", or leave the column out with --drop {shlex.quote(name)}"
            raise InputError(
                f'{place(row)}: column "{name}" does not hold {expected}.\nMake them alike{advice}.'
            )

    def _find_elements(self, roots: list[str]) -> list[str]:
        """Read these columns until each has shown its elements, and return those that hold nothing throughout."""
        empty = roots
        if roots:
            with closing(self._table.batches(roots)) as batches:
                for batch in batches:
                    roots = [root for root in roots if root in map(self._root, empty)]
                    if not (empty := [name for r in roots for name in self._learn(r, batch.cells[r])]):
                        break
        return empty

    def _learn(self, name: str, cells: pa.Array) -> list[str]:
        """Note the elements of a column, and return the parts of it whose cells do not show theirs."""
        cells = _stored(cells)
        if _is_vector(cells.type):
            lengths = _lengths(cells)
            if (row := pc.index(pc.greater(lengths, 0), True).as_py()) < 0:
                return [] if name in self._lengths else [name]
            length = self._lengths.setdefault(name, self._fitted.get(name_key(name), lengths[row].as_py()))
            if length > MOST_LENGTH:
                return []
            parts = _split(name, cells.filter(pc.equal(lengths, length))[:1], length)
        elif pa.types.is_struct(cells.type):
            parts = _split(name, cells, 0)
        else:
            is_root = name in self._table.columns.positions
            return (
                [name] if cells.null_count == len(cells) and (is_root or pa.types.is_null(cells.type)) else []
            )
        self._children.setdefault(name, {}).update(dict.fromkeys(parts))
        self._parents |= dict.fromkeys(parts, name)
        return [empty for child, part in parts.items() for empty in self._learn(child, part)]

    def _root(self, name: str) -> str:
        return self._root(self._parents[name]) if name in self._parents else name

    def _leaves(self, name: str) -> list[str]:
        return [leaf for child in self._children.get(name, ()) for leaf in self._leaves(child)] or [name]


def _shifted(place: Callable[[int], str], start: int, row: int) -> str:
    return place(start + row)


def _stored(cells: pa.Array) -> pa.Array:
    """Arrow's tensors are lists under a type of their own."""
    return getattr(cells, "storage", cells)


def _is_vector(dtype: pa.DataType) -> bool:
    """Whether the type is Spark's vector, or a list of numbers or of such lists."""
    if pa.types.is_struct(dtype):
        return [field.name for field in dtype] == SPARK_VECTOR
    if pa.types.is_map(dtype) or not pa.types.is_nested(dtype) or not hasattr(dtype, "value_type"):
        return False
    kinds = (
        pa.types.is_integer,
        pa.types.is_floating,
        pa.types.is_decimal,
        pa.types.is_boolean,
        pa.types.is_null,
    )
    return any(is_kind(dtype.value_type) for is_kind in (*kinds, _is_vector))


def _lengths(cells: pa.Array) -> pa.Array:
    if not pa.types.is_struct(cells.type):
        return pc.list_value_length(cells)
    _, sizes, _, values = cells.flatten()
    return pc.coalesce(sizes, pc.list_value_length(values))


def _split(name: str, cells: pa.Array, length: int) -> dict[str, pa.Array]:
    """The fields of structs, or the elements of vectors that all have this length."""
    if not _is_vector(cells.type):
        return {
            f"{name}.{f.name}": as_array(part) for f, part in zip(cells.type, cells.flatten(), strict=True)
        }
    is_null = cells.is_null().to_numpy(zero_copy_only=False)
    if pa.types.is_struct(cells.type):
        kinds, _, indices, values = cells.flatten()
        counts = pc.list_value_length(values).fill_null(0).to_numpy()
        rows = np.repeat(np.arange(len(cells)), counts)
        places = np.arange(len(rows)) - np.repeat(np.cumsum(counts) - counts, counts)
        places[kinds.fill_null(1).to_numpy()[rows] == 0] = indices.flatten().to_numpy(zero_copy_only=False)
        matrix = np.zeros((length, len(cells)))
        matrix[places, rows] = values.flatten().to_numpy(zero_copy_only=False)
        elements = pa.array(matrix.ravel(), mask=np.tile(is_null, length))
    else:
        places = np.arange(length)[:, None] + length * (np.cumsum(~is_null) - 1)
        elements = cells.flatten().take(pa.array(places.ravel(), mask=np.tile(is_null, length)))
    return {f"{name}[{i}]": elements.slice(i * len(cells), len(cells)) for i in range(length)}
