"""A cube, which is an xarray `Dataset`, as a table: a row for each cell of a grid, and a column for each variable."""

import math
import shlex
import warnings
from collections.abc import Collection, Generator, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import xarray as xr

from bigkrr.arrays import Indices, Matrix
from bigkrr.data.tables import cf
from bigkrr.data.tables.grid import Box, Slabs, shape_of
from bigkrr.data.tables.header import named_among
from bigkrr.data.tables.nested import batch_rows
from bigkrr.data.tables.table import Batch, ReadOptions, Table, read_ahead
from bigkrr.errors import InputError

# Of one read. They are fixed, not taken from the budget: a fit resumes only on the very same blocks.
LEAST_CELLS, MOST_VALUES = 250_000, 4_000_000
POSITIONS = "positions among "  # The units of a dimension that has no coordinate, before its length.


@dataclass(frozen=True, kw_only=True)
class CubeBatch(Batch):
    positions: Indices  # Of its rows among all the grid's cells.


class CubeTable(Table):
    """The rows are in C order, however the cube is chunked. A variable on fewer dimensions is repeated.

    A dimension that has no coordinate is a column of the positions along it.
    """

    def __init__(
        self, dataset: xr.Dataset, wanted: Collection[str], options: ReadOptions, name: str = "the dataset"
    ) -> None:
        stacked = [dim for dim in dataset.dims if isinstance(dataset.indexes.get(dim), pd.MultiIndex)]
        self.dataset = xr.decode_cf(dataset.reset_index(stacked), **cf.DECODING)
        keys = sorted(
            {*self.dataset.dims, *self.dataset.variables}, key=str
        )  # A store lists them in any order.
        super().__init__(name, list(map(str, keys)))
        self.options, self._keys = options, dict(zip(self.columns.names, keys, strict=True))
        targets, places, features, wanted = map(
            self._among, (options.targets, options.places, options.features, wanted)
        )
        self.places = places
        self._required = places if options.keeps_gaps else targets
        self.dims = self._dims_of(targets, features or ([] if targets else wanted))
        self.shape = tuple(self.dataset.sizes[dim] for dim in self.dims)
        self.coordinates: list[str] = self._coordinates(places)
        used = [
            name for name in dict.fromkeys([*targets, *self.coordinates, *wanted]) if self._is_on_grid(name)
        ]
        self._slabs, self._n_used = self._cut(used), len(used)
        self._units = {name: units for name in used if (units := self._units_of(name))}
        self._compared: set[str] = set()
        self._compare_units(features)
        self.notes += self._describe(places)

    @property
    def reading(self) -> dict[str, Any]:
        return super().reading | {"dimensions": list(map(str, self.dims)), "units": self._units}

    @property
    def section_bytes(self) -> list[int]:
        return [8 * self._n_used * math.prod(shape_of(box)) for box in self._slabs] or [0]

    def variable(self, name: str) -> xr.Variable:
        """The variable of a column, not yet read."""
        return self.dataset[self._keys[name]].variable

    @contextmanager
    def opened(self) -> Iterator[None]:
        """The time in which variables may be read."""
        yield

    def batches(self, names: Sequence[str], sections: range | None = None) -> Generator[Batch, None, None]:
        self.require_on_grid(names)
        self._compare_units(names)
        return read_ahead(self._batches(names, sections), sections)

    def require_on_grid(self, names: Iterable[str]) -> None:
        for name in names:
            if not self._is_on_grid(name):
                raise InputError(
                    f'{self.name}: "{name}" has the dimensions {self.variable(name).dims}, but the grid has '
                    f"{self.dims}. Select or average along the others first, with xarray."
                )

    def _batches(self, names: Sequence[str], sections: range | None) -> Generator[Batch, None, None]:
        slabs, n_cells = self._slabs, math.prod(self.shape)
        for slab in map(slabs.box, sections) if sections and len(slabs) else slabs:
            values = self._read(list(dict.fromkeys([*names, *self._required])), slab)
            parts = Slabs.of(shape_of(slab), batch_rows(len(names)))
            for box in parts:
                first, is_row = slabs.first_cell(slab) + parts.first_cell(box), np.ones(shape_of(box), bool)
                for name in self._required:
                    is_row &= pd.notna(_within(values[name], box))
                if len(positions := first + np.flatnonzero(is_row)):
                    cells = {name: self._cells(name, _within(values[name], box), is_row) for name in names}
                    place = partial(_place, self.name, self.dims, self.shape, positions)
                    yield CubeBatch(
                        cells, len(positions), place, (first + is_row.size) / n_cells, positions=positions
                    )

    def _read(self, names: list[str], slab: Box) -> dict[str, Matrix]:
        """The columns' values in a slab, with an axis of length 1 for each dimension that they lack."""
        spans = dict(zip(self.dims, slab, strict=True))
        lazy = {
            name: self.variable(name).isel(spans, missing_dims="ignore").to_base_variable() for name in names
        }
        with self.opened():
            # In one go, so that Dask computes once what they share.
            loaded = xr.Dataset(dict(enumerate(lazy.values()))).compute()
        values = {}
        for name, variable in zip(names, loaded.variables.values(), strict=True):
            order = [variable.dims.index(dim) for dim in self.dims if dim in variable.dims]
            shape = [variable.sizes.get(dim, 1) for dim in self.dims]
            values[name] = cf.values_of(variable, f'"{name}" in {self.name}').transpose(order).reshape(shape)
        return values

    def _cells(self, name: str, values: Matrix, is_row: Matrix) -> pa.Array:
        try:
            cells = pa.array(values.ravel(), from_pandas=True)
        except pa.ArrowException:
            raise InputError(
                f'{self.name}: "{name}" holds neither numbers, dates nor text. '
                f"Leave it out with --drop {shlex.quote(name)}."
            ) from None
        if pa.types.is_binary(cells.type):
            cells = cells.cast(pa.string())
        return cells.take(np.broadcast_to(np.arange(values.size).reshape(values.shape), is_row.shape)[is_row])

    def _among(self, wanted: Iterable[str]) -> list[str]:
        """The columns that these flags name. Whoever needs a name that is not here will say so."""
        return [name for entry in wanted for name in named_among(self.columns.names, [entry])]

    def _is_on_grid(self, name: str) -> bool:
        return set(self.variable(name).dims) <= set(self.dims)

    def _dims_of(self, targets: list[str], others: list[str]) -> tuple[Any, ...]:
        """The grid: that of the targets, widened by that of the others; or else that of the largest variable."""
        if len({frozenset(self.variable(name).dims) for name in targets}) > 1:
            raise InputError(f"{self.name}: the targets differ in their dimensions. Fit them one by one.")
        dims = [dim for name in targets for dim in self.variable(name).dims]
        further = [dim for name in others for dim in self.variable(name).dims]
        # They go in the order of a variable that has them all, or else in that of the fit.
        holders = (one.dims for one in self.dataset.variables.values() if set(further) <= set(one.dims))
        order = next(holders, self.options.at_fit.get("dimensions", ()))
        dims += [*(dim for dim in order if dim in further), *further]
        if not (targets or others):
            dims = max((list(one.dims) for one in self.dataset.variables.values()), key=len, default=dims)
        if not self._keys:
            raise InputError(
                f"{self.name} has no variables at its top. If they are in a group, open that with xarray, and save it."
            )
        if not dims:
            raise InputError(
                f"{self.name}: {', '.join(targets + others or self._keys)} has no dimensions, so there is no grid."
            )
        if self.options.is_by_time:
            times = (
                one for one in self.dataset.coords.variables.values() if one.ndim == 1 and self._is_time(one)
            )
            dims = [*(one.dims[0] for one in times if one.dims[0] in dims), *dims]
        return tuple(dict.fromkeys(dims))

    def _is_time(self, variable: xr.Variable) -> bool:
        with self.opened():
            return cf.holds_dates(variable) or bool(cf.SINCE.match(str(variable.attrs.get("units"))))

    def _coordinates(self, places: list[str]) -> list[str]:
        """The columns that say where a cell is. An axis says no more than the places that span it and another."""
        stored = [name for name, key in self._keys.items() if key in self.dataset.coords]
        stored = list(filter(self._is_on_grid, dict.fromkeys([*stored, *places])))
        spanned = {dim for name in stored for dim in self.variable(name).dims}
        curved = {dim for name in places if self.variable(name).ndim > 1 for dim in self.variable(name).dims}
        names = [
            name
            for name, key in self._keys.items()
            if (name in stored or (key in self.dims and key not in spanned))
            and (key not in curved or self._is_time(self.variable(name)))
        ]
        return sorted(
            names, key=lambda name: [*map(self.dims.index, self.variable(name).dims)] or [len(self.dims)]
        )

    def _cut(self, used: list[str]) -> Slabs:
        """Slabs that hold whole chunks if they can, since a chunk is decoded for each slab that it reaches into."""
        whole = [one for one in map(self.variable, used) if one.ndim == len(self.dims)]
        chunks: dict[int, int] = {}
        for variable in whole:
            own = {dim: max(sizes) for dim, sizes in variable.chunksizes.items()}
            for dim, size in (own or variable.encoding.get("preferred_chunks", {})).items():
                if dim in self.dims:
                    chunks[self.dims.index(dim)] = max(size, chunks.get(self.dims.index(dim), 1))
        bands = [size * math.prod(self.shape[axis + 1 :]) for axis, size in chunks.items() if size > 1]
        return Slabs.of(
            self.shape, min(max([LEAST_CELLS, *bands]), MOST_VALUES // max(len(whole), 1)), chunks
        )

    def _units_of(self, name: str) -> str | None:
        if (key := self._keys[name]) not in self.dataset.variables:
            return f"{POSITIONS}{self.dataset.sizes[key]}"
        with self.opened():
            return cf.units_of(self.variable(name))

    def _compare_units(self, names: Iterable[str]) -> None:
        """Refuse positions and times that are counted otherwise than at fit, and warn of any other change of units."""
        for name in sorted(set(names) - self._compared):
            self._compared.add(name)
            before, now = self.options.at_fit.get("units", {}).get(name), self._units_of(name)
            self._units |= {name: now} if now else {}
            if not before or before == now:
                continue
            change = f'{self.name}: "{name}" is in {now or "no stated units"}, but the training rows are in {before}.'
            if any(units.startswith(POSITIONS) for units in (before, now or "")):
                raise InputError(
                    f"{change} Give it a coordinate in both, or fit with --drop {shlex.quote(name)}."
                )
            if now and cf.SINCE.match(before):
                raise InputError(f"{change} Convert it.")
            if now:
                warnings.warn(f"{change} It is not converted.", stacklevel=2)

    def _describe(self, places: list[str]) -> Iterator[str]:
        sizes = " × ".join(f"{dim} ({length:,})" for dim, length in zip(self.dims, self.shape, strict=True))
        yield f"A cube of {sizes}. Each cell that has a target is a row."
        own = {name: self._units[name] for name in self.coordinates if name in self._units}
        for name, units in own.items():
            if units.startswith(POSITIONS):
                yield f"{name} has no coordinate, so its column is the position along it."
            elif cf.SINCE.match(units):
                yield f"{name} is in {units}, which gives no dates, so its column holds those numbers."
        named = {units: name for name, units in own.items()}
        if not places and {"degrees_north", "degrees_east"} <= named.keys():
            both = shlex.quote(f"{named['degrees_north']},{named['degrees_east']}")
            yield f"Degrees are taken as plain numbers. To fit on the sphere, give --lat-lon {both}."


def _within(values: Matrix, box: Box) -> Matrix:
    """The values in a box of their slab. An axis of length 1 stays so."""
    return values[tuple(span if n > 1 else slice(None) for span, n in zip(box, values.shape, strict=True))]


def _place(name: str, dims: Sequence[Any], shape: tuple[int, ...], positions: Indices, row: int) -> str:
    indices = np.unravel_index(positions[row], shape)
    return f"{name}, at " + ", ".join(f"{dim}[{index}]" for dim, index in zip(dims, indices, strict=True))
