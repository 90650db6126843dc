"""Rows in a zarr array: lost chunks are refused, and numbers packed by xarray's CF conventions are unpacked.

zarr reads a chunk that it cannot find as fill values, so its absence has to be looked for.
"""

import base64
import math
import os
import re
import warnings
from collections.abc import Hashable, Iterator
from copy import deepcopy
from dataclasses import dataclass
from itertools import accumulate, islice, pairwise, product, starmap
from pathlib import Path
from typing import Any

import numpy as np

from bigkrr.arrays import Block, Matrix, release_freed_memory
from bigkrr.errors import BigKRRError, InputError, StorageError, redact
from bigkrr.rows.sources import BLOCK_BYTES, DerivedRows, Rows

MARKS = ("_FillValue", "missing_value")
ATTRIBUTES = {*MARKS, "scale_factor", "add_offset", "_Unsigned", "valid_range", "valid_min", "valid_max"}

ABSENCE_IS_FILL = "absent_chunks_hold_fill_value"
EDGE_ROWS = 16  # On each side of a gap among the chunks.
LEAST_SHARE_OF_FILL = 0.9
MOST_GAPS = 100  # Looking at one takes two chunks to be read.


@dataclass(frozen=True)
class Packing:
    """value = stored · scale + offset, unless the stored number is a mark or lies outside the valid range."""

    dtype: np.dtype  # What the stored bits are, which `_Unsigned` may change.
    scale: float
    offset: float
    marks: tuple[Any, ...]
    valid: tuple[float, float]
    is_valid_range_unpacked: bool

    @property
    def is_scaled(self) -> bool:
        return (self.scale, self.offset) != (1, 0)

    def missing(self, stored: Matrix, values: Matrix) -> list[tuple[Matrix, str]]:
        """Where values are missing, for each of the reasons."""
        compared = values if self.is_valid_range_unpacked else stored
        return [
            (np.isin(stored, self.marks), "is its _FillValue or missing_value"),
            ((compared < self.valid[0]) | (compared > self.valid[1]), "lies outside its valid range"),
        ]

    def unpack(self, stored: Matrix, name: str, first_row: int, first_column: int) -> Matrix:
        stored = stored.astype(self.dtype, copy=False)
        values = stored.astype(np.float64) * self.scale + self.offset if self.is_scaled else stored
        for is_missing, reason in self.missing(stored, values):
            if is_missing.any():
                row, column = np.argwhere(is_missing)[0]
                raise InputError(
                    f"{name} has a missing value at row {first_row + row}, column {first_column + column} "
                    f"(counting from 0): the stored {stored[row, column]} {reason}. "
                    "Remove or fill in such values."
                )
        return values


def is_mark(array: Any, number: Any) -> bool:
    """Whether this number, in the zarr array, stands for a missing value."""
    try:
        packing = packing_of(array, "")
    except InputError:
        return False
    return packing is not None and number in packing.marks


def packing_of(array: Any, name: str) -> Packing | None:
    """How a zarr array's values are packed; `None` if its numbers are its values."""
    attributes = dict(array.attrs)
    units = str(attributes.get("units"))
    if re.match(r"\s*\w+ since \s*-?\d", units) or str(attributes.get("dtype")).startswith("timedelta"):
        raise InputError(
            f'{name} holds times, stored as "{units}", and another array may count them otherwise. '
            "Save them as plain numbers, or in a column of a Parquet file."
        )
    if "_ARRAY_DIMENSIONS" in attributes and array.metadata.zarr_format == 2 and array.fill_value is not None:
        attributes.setdefault("_FillValue", array.fill_value)  # Where xarray keeps it in this version.
    return _stated_packing(attributes, array.dtype, name)


def valid_values(attributes: dict[Any, Any], dtype: np.dtype, name: str) -> tuple[float, float]:
    """The valid range of values that xarray has unpacked, from its attributes and encoding. xarray ignores it."""
    is_stated = any(str(key).startswith("valid_") for key in attributes)
    if not (
        packing := _stated_packing(attributes, attributes.get("dtype", dtype), name) if is_stated else None
    ):
        return -np.inf, np.inf
    if packing.is_valid_range_unpacked or not packing.is_scaled:
        return packing.valid
    slack = 0.5 * (packing.dtype.kind != "f")  # Unpacking has rounded the values.
    ends = np.add(packing.valid, [-slack, slack]) * packing.scale + packing.offset
    return ends.min(), ends.max()


def _stated_packing(attributes: dict[Any, Any], dtype: Any, name: str) -> Packing | None:
    attributes = {key: value for key, value in attributes.items() if key in ATTRIBUTES and value is not None}
    try:
        return _packing(attributes, np.dtype(dtype)) if attributes else None
    except (ValueError, TypeError, OverflowError):
        raise InputError(
            f"{name} has attributes that cannot be applied to its numbers: {attributes}."
        ) from None


def _packing(attributes: dict[str, Any], stored: np.dtype) -> Packing:
    sign = {"true": "u", "false": "i"}.get(str(attributes.get("_Unsigned")).lower())
    dtype = np.dtype(f"{sign}{stored.itemsize}") if sign and stored.kind in "iu" else stored

    def as_stored(number: Any) -> Any:
        """JSON widens a float32, and a mark may be written with either sign."""
        if dtype.kind == "f":
            with np.errstate(over="ignore"):
                return dtype.type(number)
        return np.array(number).astype(dtype)[()] if dtype != stored and isinstance(number, int) else number

    marks = [as_stored(mark) for key in MARKS for mark in _numbers(attributes.get(key, ()))]
    low, high = _numbers(attributes.get("valid_range", (-np.inf, np.inf)))
    (low,), (high,) = _numbers(attributes.get("valid_min", low)), _numbers(attributes.get("valid_max", high))
    (scale,) = _numbers(attributes.get("scale_factor", 1))
    (offset,) = _numbers(attributes.get("add_offset", 0))
    # A range has the type of the numbers that it bounds.
    is_unpacked = dtype.kind != "f" and any(
        isinstance(end, float) and np.isfinite(end) for end in (low, high)
    )
    slack = abs(scale) / 2 if is_unpacked and scale != 1 else 0  # Packing has rounded the values.
    valid = (low - slack, high + slack) if is_unpacked else (as_stored(low), as_stored(high))
    return Packing(dtype, scale, offset, tuple(m for m in marks if not np.isnan(m)), valid, is_unpacked)


def _numbers(attribute: Any) -> list[Any]:
    if isinstance(attribute, str) and re.fullmatch(r"[\w+/]{11}=", attribute):  # xarray's float in version 3.
        return np.frombuffer(base64.b64decode(attribute), "<f8").tolist()
    return [float(item) if isinstance(item, str) else item + 0 for item in np.ravel(attribute).tolist()]


class ZarrRows(Rows):
    """The values of a zarr array, which may be stored packed."""

    def __init__(self, array: Any, name: str = "X") -> None:
        super().__init__(array.shape, array.dtype, name)
        self._array = with_absolute_path(array)
        self._chunks = _largest_chunk(array)
        self.chunk_rows = self._chunks[0]
        self.dimensions = dimensions_of(array)
        self._packing = packing_of(array, name)
        if self._packing and self._packing.is_scaled:
            self.dtype = np.dtype(np.float64)
        require_chunks(array, name)

    def _read(self, rows: slice, columns: slice) -> Block:
        try:
            stored = self._array[rows][:, None] if self.is_vector else self._read_in_parts(rows, columns)
        except BigKRRError:
            raise
        except (ValueError, RuntimeError, OSError) as error:
            raise InputError(
                f"{self.name} is damaged or unreadable in rows {rows.start} to {rows.stop}: {redact(str(error))}"
            ) from None
        if self._packing is None:
            return stored
        return self._packing.unpack(stored, self.name, rows.start, columns.start or 0)

    def _read_in_parts(self, rows: slice, columns: slice) -> Matrix:
        """zarr decodes all the chunks of a read at once, on threads whose freed memory the allocator keeps."""
        height, width = self._chunks
        chunk_bytes = height * width * self._array.dtype.itemsize
        first, last, _ = columns.indices(self.shape[1])
        if chunk_bytes * (2 + (last - first - 1) // width) <= 2 * BLOCK_BYTES:
            return self._array[rows, columns]
        block = np.empty((rows.stop - rows.start, last - first), self._array.dtype)
        for down in _on_grid(rows.start, rows.stop, height):
            for across in _on_grid(first, last, width * max(BLOCK_BYTES // chunk_bytes, 1)):
                target = block[down.start - rows.start : down.stop - rows.start]
                target[:, across.start - first : across.stop - first] = self._array[down, across]
        release_freed_memory()
        return block

    def stamp(self) -> Hashable | None:
        store = self._array.store
        if hasattr(store, "root"):
            directory = store.root / self._array.path
            status = os.stat(directory)
            return str(directory.absolute()), status.st_ino, status.st_mtime_ns
        if hasattr(store, "fs") and {"s3", "gs", "gcs", "abfs"} & set(np.atleast_1d(store.fs.protocol)):
            return self.read(slice(0, 1)).tobytes(), has_metadata(self._array)
        return None


def dimensions_of(array: Any) -> tuple[str | None, ...]:
    """The names of a zarr array's dimensions, if it has any."""
    names = getattr(array.metadata, "dimension_names", None) or array.attrs.get("_ARRAY_DIMENSIONS")
    return tuple(names or ())


def require_one_row_dimension(first: Rows | None, second: Rows | None) -> None:
    """Refuse two zarr arrays of which one, by the names of their dimensions, lies on its side."""
    if not isinstance(first, ZarrRows) or not isinstance(second, ZarrRows):
        return
    for turned, other in ((first, second), (second, first)):
        along = next(iter(other.dimensions), None)
        if along and turned.dimensions[1:] == (along,) != turned.dimensions[:1]:
            raise InputError(
                f"{turned.name} has the dimensions {turned.dimensions}, but the rows of {other.name} run along "
                f'"{along}". Save it with that dimension first, as with xarray\'s transpose("{along}", ...).'
            )


def _largest_chunk(array: Any) -> tuple[int, ...]:
    try:
        return array.chunks
    except NotImplementedError:  # Rectilinear chunks differ in size.
        return tuple(max(sizes, default=1) for sizes in array.read_chunk_sizes)


def require_chunks(array: Any, name: str) -> None:
    """Refuse an array that may have lost a chunk.

    zarr leaves out a chunk that holds only the fill value. That is believed of a gap if the stored rows on one side
    of it hold hardly anything else, or are one column of sorted labels; and of columns that lack all their chunks.
    """
    if array.dtype.kind not in "fiub" or array.attrs.get(ABSENCE_IS_FILL):
        return
    fill = array.fill_value or 0
    # NaN and the marks of missing values are refused where they are read.
    if not np.isfinite(fill) or is_mark(array, fill) or (stored := _stored_chunks(array)) is None:
        return
    down, *across = grid = _chunk_grid(array)
    expected = math.prod(map(len, grid))
    if len(stored) >= expected:
        return
    bands = {index[1:] for index in stored}

    def sides_of_gaps() -> Iterator[list[tuple[slice, ...]]]:
        for band in product(*(range(len(spans)) for spans in across)):
            columns = [spans[at] for spans, at in zip(across, band, strict=True)]
            is_one = bool(bands) and all(span.stop - span.start == 1 for span in columns)
            if band not in bands and len(down) > 1 and (is_one or band < max(bands, default=())):
                continue
            is_stored = [True, *((at, *band) in stored for at in range(len(down))), True]
            for first, end in np.flatnonzero(np.diff(is_stored)).reshape(-1, 2):
                start, stop = down[first].start, down[end - 1].stop
                sides = slice(max(start - EDGE_ROWS, 0), start), slice(stop, stop + EDGE_ROWS)
                yield [(rows, *columns) for rows in sides]

    def may_border_fill(values: Matrix) -> bool:
        is_run = values.size == len(values) and np.count_nonzero(np.diff(values.ravel())) <= 1
        return bool(values.size and (is_run or np.mean(values == fill) >= LEAST_SHARE_OF_FILL))

    if not all(
        any(may_border_fill(array[side]) for side in sides) for sides in islice(sides_of_gaps(), MOST_GAPS)
    ):
        raise InputError(
            f"{name} lacks {expected - len(stored):,} of its {expected:,} chunks. If its writing or copying was cut "
            f"short, write it again. If they held only {fill}, so that zarr left them out, say so with "
            f'zarr.open_array(path).attrs["{ABSENCE_IS_FILL}"] = True.'
        )
    warnings.warn(
        f"{name} lacks {expected - len(stored):,} of its {expected:,} chunks. They are read as {fill}, "
        "which zarr does not store.",
        stacklevel=2,
    )


def _chunk_grid(array: Any) -> list[list[slice]]:
    """Along each dimension, the spans of the chunks, or of the shards that hold them."""
    if hasattr(array, "write_chunk_sizes"):
        return [
            list(starmap(slice, pairwise(accumulate(sizes, initial=0)))) for sizes in array.write_chunk_sizes
        ]
    return [
        list(_on_grid(0, n, size)) for n, size in zip(array.shape, array.shards or array.chunks, strict=True)
    ]


def _stored_chunks(array: Any) -> set[tuple[int, ...]] | None:
    """The indices of the chunks in the store, or `None` if it cannot be listed."""
    from zarr.core.sync import collect_aiterator

    if not (array.ndim and array.size and array.store.supports_listing):
        return None
    prefix = f"{array.path}/".lstrip("/")
    try:  # Not `nchunks_initialized`, whose time grows with the square of the chunks.
        keys = collect_aiterator(array.store.list_prefix(prefix))
    except OSError:
        return None
    found = (re.search(r"(?:^|[/.])" + "[/.]".join([r"(\d+)"] * array.ndim) + "$", key) for key in keys)
    # A web server may list nothing at all.
    return {tuple(map(int, index.groups())) for index in found if index} if keys else None


def _on_grid(start: int, stop: int, step: int) -> Iterator[slice]:
    """range(start, stop), cut at the multiples of `step`."""
    for edge in range(start - start % step, stop, step):
        yield slice(max(edge, start), min(edge + step, stop))


def with_absolute_path(array: Any) -> Any:
    """The zarr array under an absolute path, which means the same in any working directory."""
    root = getattr(array.store, "root", None)
    if isinstance(root, Path) and not root.is_absolute():
        array = deepcopy(array)
        array.store.root = root.absolute()
    return array


class StampedRows(DerivedRows):
    """Stored rows that are read only where, and while, their storage looks as it does here and now."""

    def __init__(self, rows: Rows, name: str, zarr_array: Any = None) -> None:
        super().__init__(rows)
        self.name, self._zarr_array, self.is_checked = name, zarr_array, True
        self._expected = self._storage_state()

    def _read(self, rows: slice, columns: slice) -> Block:
        if self._expected is None or self._storage_state() != self._expected:
            raise StorageError(
                f"{self.name} cannot be seen from the process that has to read it, or has changed since the "
                "prediction was set up. Keep it where every worker sees it at one path, or load it into memory."
            )
        return self._rows.read(rows, columns)

    def _storage_state(self) -> Hashable | None:
        try:
            return self._rows.stamp(), self._zarr_array is None or has_metadata(self._zarr_array)
        except (FileNotFoundError, NotADirectoryError, PermissionError):
            return None


def has_metadata(array: Any) -> bool:
    """Whether a zarr array's metadata file can be seen. Not every store has a stamp, but each has this file."""
    from zarr.core.sync import sync

    return bool(
        sync((array.store_path / ("zarr.json" if array.metadata.zarr_format == 3 else ".zarray")).exists())
    )
