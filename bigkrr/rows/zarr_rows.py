"""Rows in a zarr array."""

import math
import os
import re
import warnings
from collections.abc import Hashable, Iterator
from typing import Any

import numpy as np

from bigkrr.arrays import Block, Matrix, release_freed_memory
from bigkrr.errors import BigKRRError, InputError, redact
from bigkrr.rows.anchoring import anchored, has_metadata
from bigkrr.rows.packing import packing_of
from bigkrr.rows.sources import BLOCK_BYTES, Rows


class ZarrRows(Rows):
    """The values of a zarr array, which may be stored packed."""

    def __init__(self, array: Any, name: str = "X") -> None:
        super().__init__(array.shape, array.dtype, name)
        self._array = anchored(array)
        self._chunks = _largest_chunk(array)
        self.chunk_rows = self._chunks[0]
        self.dimensions = dimensions_of(array)
        self._packing = packing_of(array, name)
        if self._packing and self._packing.is_scaled:
            self.dtype = np.dtype(np.float64)
        # A missing chunk reads as the fill value, which is refused if it is NaN or a mark.
        fill = array.fill_value or 0
        if np.isfinite(fill) and not (self._packing and fill in self._packing.marks):
            _warn_of_missing_chunks(array, name, fill)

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


def _warn_of_missing_chunks(array: Any, name: str, fill: Any) -> None:
    """zarr leaves out a chunk that holds only the fill value, so a lost one cannot be told from such a one."""
    from zarr.core.sync import collect_aiterator

    if hasattr(array, "write_chunk_sizes"):
        expected = math.prod(map(len, array.write_chunk_sizes))
    else:
        expected = math.prod(
            -(-n // max(size, 1)) for n, size in zip(array.shape, array.shards or array.chunks, strict=True)
        )
    if not array.size or not array.store.supports_listing:
        return
    try:  # Not `nchunks_initialized`, whose time grows with the square of the chunks.
        keys = collect_aiterator(array.store.list_prefix(f"{array.path}/".lstrip("/")))
    except OSError:
        return
    stored = sum(bool(re.search(r"(^|[/.])\d+$", key)) for key in keys)
    if keys and stored < expected:  # A web server may list nothing at all.
        warnings.warn(
            f"{name} lacks {expected - stored:,} of its {expected:,} chunks, which are read as {fill}. That is "
            f"right if they held only {fill}; if its writing or copying was cut short, write it again.",
            stacklevel=2,
        )


def _on_grid(start: int, stop: int, step: int) -> Iterator[slice]:
    """range(start, stop), cut at the multiples of `step`."""
    for edge in range(start - start % step, stop, step):
        yield slice(max(edge, start), min(edge + step, stop))
