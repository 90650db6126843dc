"""A cube, which is an xarray `Dataset`, as a table: a row for each cell of a grid, and a column for each variable.

xarray decodes the CF conventions, but for valid ranges and for dates in other calendars.
"""

import math
import re
import shlex
import warnings
from collections.abc import Collection, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import xarray as xr

from bigkrr.arrays import Indices, Matrix
from bigkrr.data.tables.header import named_among
from bigkrr.data.tables.table import Batch, ReadOptions, Table, batch_rows, read_ahead
from bigkrr.errors import InputError
from bigkrr.rows.zarr_rows import valid_values

SINCE = re.compile(r"\s*\w+ since\s+(?P<year>-?\d+)", re.IGNORECASE)
DEGREES = re.compile(r"degrees?_?(?P<way>n|e)(orth|ast)?", re.IGNORECASE)
# Times wait until they are read: one that xarray cannot decode would keep the whole file from opening.
DECODING: dict[str, Any] = {
    "decode_times": False,
    "decode_timedelta": xr.coders.CFTimedeltaCoder(decode_via_units=False),
}
# Of one read. They are fixed, not taken from the budget: a fit resumes only on the very same blocks.
LEAST_CELLS, MOST_VALUES = 250_000, 4_000_000
POSITIONS = "positions among "  # The units of a dimension that has no coordinate, before its length.


Box = tuple[slice, ...]


@dataclass(frozen=True)
class Slabs:
    """A grid's cells in C order, cut into boxes of consecutive cells.

    A box has one index of each axis before `axis`, `step` indices of that one, and all of the later ones.
    """

    shape: tuple[int, ...]
    axis: int
    step: int

    @classmethod
    def of(cls, shape: tuple[int, ...], most_cells: int, chunks: Mapping[int, int] | None = None) -> "Slabs":
        """Slabs of at most so many cells. Where they can, they end with the `chunks`, which go by axis."""
        axis = next(axis for axis in range(len(shape)) if math.prod(shape[axis + 1 :]) <= most_cells)
        step = most_cells // max(math.prod(shape[axis + 1 :]), 1)
        chunk = (chunks or {}).get(axis, 1)
        return cls(shape, axis, step - step % chunk or step)

    @property
    def lengths(self) -> tuple[tuple[int, ...], ...]:
        """Along each axis, as Dask states the chunks of an array."""
        whole, rest = divmod(self.shape[self.axis], self.step)
        before, after = self.shape[: self.axis], self.shape[self.axis + 1 :]
        cut = (self.step,) * whole + (rest,) * bool(rest)
        return *((1,) * length for length in before), cut, *((length,) for length in after)

    def __len__(self) -> int:
        return math.prod(self.shape[: self.axis]) * self._n_steps * all(self.shape)

    def __iter__(self) -> Iterator[Box]:
        return map(self.box, range(len(self)))

    def box(self, number: int) -> Box:
        *before, step = map(int, np.unravel_index(number, (*self.shape[: self.axis], self._n_steps)))
        cut = slice(step * self.step, min((step + 1) * self.step, self.shape[self.axis]))
        return *(slice(i, i + 1) for i in before), cut, *(slice(0, n) for n in self.shape[self.axis + 1 :])

    def first_cell(self, box: Box) -> int:
        return int(np.ravel_multi_index([span.start for span in box], self.shape))

    @property
    def _n_steps(self) -> int:
        return -(-self.shape[self.axis] // self.step)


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
        self.dataset = xr.decode_cf(dataset.reset_index(stacked), **DECODING)
        # A store lists them in any order.
        keys = sorted({*self.dataset.dims, *self.dataset.variables}, key=str)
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
            values[name] = _values_of(variable, f'"{name}" in {self.name}').transpose(order).reshape(shape)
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
            return _holds_dates(variable) or bool(SINCE.match(str(variable.attrs.get("units"))))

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
            return _stated_units(self.variable(name))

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
            if now and SINCE.match(before):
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
            elif SINCE.match(units):
                yield f"{name} is in {units}, which gives no dates, so its column holds those numbers."
        named = {units: name for name, units in own.items()}
        if not places and {"degrees_north", "degrees_east"} <= named.keys():
            both = shlex.quote(f"{named['degrees_north']},{named['degrees_east']}")
            yield f"Degrees are taken as plain numbers. To fit on the sphere, give --lat-lon {both}."


def shape_of(box: Box) -> tuple[int, ...]:
    return tuple(span.stop - span.start for span in box)


def _within(values: Matrix, box: Box) -> Matrix:
    """The values in a box of their slab. An axis of length 1 stays so."""
    return values[tuple(span if n > 1 else slice(None) for span, n in zip(box, values.shape, strict=True))]


def _place(name: str, dims: Sequence[Any], shape: tuple[int, ...], positions: Indices, row: int) -> str:
    indices = np.unravel_index(positions[row], shape)
    return f"{name}, at " + ", ".join(f"{dim}[{index}]" for dim, index in zip(dims, indices, strict=True))


def _values_of(variable: xr.Variable, name: str) -> Matrix:
    """A loaded variable as numbers, `datetime64` or text, with NaN or NaT for what is missing."""
    values = variable.to_numpy()
    if values.dtype.kind in "fiu":
        values = values.astype(values.dtype.newbyteorder("="), copy=False)
        low, high = valid_values({**variable.encoding, **variable.attrs}, values.dtype, name)
        if (is_invalid := (values < low) | (values > high)).any():
            values = np.where(is_invalid, np.nan, values)
        return _as_dates(values, variable.attrs) if _holds_dates(variable) else values
    if values.dtype.kind == "m":
        return values / np.timedelta64(1, "s")
    if values.dtype.kind == "S":
        return np.char.decode(values, errors="replace")
    return _gregorian(values) if _holds_dates(variable) else values


def _holds_dates(variable: xr.Variable) -> bool:
    """Whether `_values_of` gives dates. It leaves a time in a unit of no fixed length, such as months, as numbers."""
    if variable.dtype.kind == "O":
        return bool(variable.size) and hasattr(variable[(0,) * variable.ndim].values.item(), "calendar")
    if variable.dtype.kind in "fiu" and SINCE.match(str(variable.attrs.get("units"))):
        try:
            _as_dates(np.zeros(1), variable.attrs)
        except ValueError:
            return False
        return True
    return variable.dtype.kind == "M"


def _stated_units(variable: xr.Variable) -> str | None:
    """The units that its values are in. Dates have none, and the spellings of degrees are one."""
    units = str(variable.attrs.get("units", "")).strip()
    if degrees := DEGREES.fullmatch(units):
        return {"n": "degrees_north", "e": "degrees_east"}[degrees["way"].lower()]
    return units if units and not _holds_dates(variable) else None


def _as_dates(numbers: Matrix, attributes: dict[Any, Any]) -> Matrix:
    units, calendar = str(attributes["units"]), str(attributes.get("calendar", "standard")).lower()
    # Climatologies count from the year 0, which the standard calendar lacks.
    if (since := SINCE.match(units)) and not int(since["year"]) and calendar in ("standard", "gregorian"):
        calendar = "proleptic_gregorian"
    dates, is_known = np.full(numbers.shape, np.datetime64("NaT", "us")), np.isfinite(numbers)
    if is_known.any():
        distinct, which = np.unique(numbers[is_known], return_inverse=True)
        stored = xr.Variable("time", distinct, {"units": units, "calendar": calendar})
        dates[is_known] = _gregorian(xr.coders.CFDatetimeCoder(use_cftime=True).decode(stored).to_numpy())[
            which
        ]
    return dates


def _gregorian(dates: Matrix) -> Matrix:
    """`datetime64` for dates of any calendar: the day at the same share of its year, and the same time of day."""
    if dates.dtype.kind == "M":
        return dates.astype("datetime64[us]")
    decembers = (date.replace(month=12, day=1) for date in {d.year: d for d in dates.flat}.values())
    lengths = {first.year: first.dayofyr + first.daysinmonth - 1 for first in decembers}
    fields = [
        (
            d.year,
            d.dayofyr,
            lengths[d.year],
            (3600 * d.hour + 60 * d.minute + d.second) * 10**6 + d.microsecond,
        )
        for d in dates.flat
    ]
    year, day, length, ticks = np.array(fields, np.int64).T
    first, end = ((year - 1970 + later).astype("datetime64[Y]").astype("datetime64[D]") for later in (0, 1))
    days = first + (day - 1) * (end - first).astype(np.int64) // length
    return (days + ticks.astype("timedelta64[us]")).reshape(dates.shape)
