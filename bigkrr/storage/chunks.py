"""Checksummed files in a work directory: chunks of a zarr array, small records, and names that follow from content."""

import hashlib
import io
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import google_crc32c
import numpy as np

from bigkrr.arrays import Matrix, is_sparse
from bigkrr.progress import logger
from bigkrr.storage.folder import Folder
from bigkrr.storage.marks import METADATA
from bigkrr.storage.zarr_arrays import array_layout

CHECKSUM_BYTES = 4


def fingerprint(*parts: Any) -> str:
    """A name for these arrays, texts and numbers, in this order."""
    digest = hashlib.sha256()
    for part in parts:
        if isinstance(part, np.ndarray):
            digest.update(f"{part.dtype.str}{part.shape}".encode())
            digest.update(np.ascontiguousarray(part).data)
        else:
            digest.update(f"{part!r};".encode())
    return digest.hexdigest()[:32]


def fingerprint_rows(blocks: Iterable[Any], shape: tuple[int, int]) -> str:
    """A name for a matrix, however it is cut into blocks of rows."""
    values, columns, counts = (hashlib.sha256() for _ in range(3))
    for block in blocks:
        if is_sparse(block):
            columns.update(block.indices.astype(np.int64).data)
            counts.update(np.diff(block.indptr).astype(np.int64).data)
            block = block.data
        values.update(np.ascontiguousarray(block, np.float64).data)
    return fingerprint(shape, *(digest.hexdigest() for digest in (values, columns, counts)))


def crc32c_of(payload: Any) -> bytes:
    """The trailer of zarr's crc32c codec."""
    return int(google_crc32c.value(np.frombuffer(payload, np.uint8))).to_bytes(CHECKSUM_BYTES, "little")


@dataclass(frozen=True)
class ChunkStore:
    """A two-dimensional zarr array used as a cache, one whole chunk at a time.

    zarr writes the metadata and can read the array. Chunks bypass it, so that a local one can be mapped. zarr's
    checksum would pass a sound chunk in the wrong place. So each has a *seal* beside it: a hash that binds that
    checksum to the chunk's place and to the store's `key`.
    """

    folder: Folder
    shape: tuple[int, int]
    chunk: tuple[int, int]
    dtype: Any
    mark: dict[str, Any]
    key: str | None = None  # Without one, nothing is sealed.

    @property
    def chunk_bytes(self) -> int:
        return self.chunk[0] * self.chunk[1] * np.dtype(self.dtype).itemsize + CHECKSUM_BYTES

    def create(self) -> None:
        """Write the metadata, unless it is there. Any number of workers may do so at once."""
        import zarr

        files: dict[str, Any] = {}
        zarr.create_array(files, **array_layout(self.shape, self.dtype, self.chunk, self.mark))
        metadata = files[METADATA].to_bytes()
        if self.folder.read(METADATA) != metadata:
            self.folder.write(METADATA, metadata)

    def read(
        self, row: int, column: int, verify: bool, compute: Callable[[], Matrix] | None = None
    ) -> Matrix | None:
        """The chunk with its padding, read-only; `None` if it is missing, torn or, with `verify`, not the right one.

        A chunk without a seal, as the first release wrote them, has to equal what `compute` gives, and then gets one.
        """
        content = self.folder.map(f"c/{row}/{column}")
        if content is None or len(content) != self.chunk_bytes:
            return None
        chunk = np.frombuffer(content, self._stored_dtype, self.chunk[0] * self.chunk[1]).reshape(self.chunk)
        if not verify:
            return chunk
        if (trailer := crc32c_of(chunk)) != content[-CHECKSUM_BYTES:]:
            return None
        name, seal = self._seal(row, column, trailer)
        if (found := self.folder.read(name)) is None and compute is not None:
            values = self._padded(compute())
            if not np.abs(chunk - values).max() <= 64 * np.finfo(self.dtype).eps * np.abs(values).max():
                return None
            self.folder.write(name, seal)
        return chunk if found in (None, seal) else None

    def write(self, row: int, column: int, values: Matrix) -> Matrix:
        """Store the values, and return them padded with zeros to a whole chunk."""
        values = self._padded(values)
        trailer = crc32c_of(values)
        if self.key is not None:
            self.folder.write(*self._seal(row, column, trailer))
        self.folder.write(f"c/{row}/{column}", values.data, trailer)
        return values

    def _seal(self, row: int, column: int, trailer: bytes) -> tuple[str, bytes]:
        return f"seals/{row}-{column}", fingerprint(self.key, int(row), int(column), trailer).encode()

    def _padded(self, values: Matrix) -> Matrix:
        if values.shape != self.chunk:
            values = np.pad(
                values, [(0, full - size) for full, size in zip(self.chunk, values.shape, strict=True)]
            )
        return np.ascontiguousarray(values, self._stored_dtype)

    @property
    def _stored_dtype(self) -> np.dtype[Any]:
        return np.dtype(self.dtype).newbyteorder("<")


def write_record(folder: Folder, name: str, **arrays: Any) -> None:
    """Write named arrays as an .npz file followed by its crc32c, and sync it to the disk."""
    buffer = io.BytesIO()
    np.savez(buffer, allow_pickle=False, **arrays)
    payload = buffer.getvalue()
    folder.write(name, payload, crc32c_of(payload), durable=True)


def read_record(folder: Folder, name: str) -> dict[str, Any] | None:
    """The arrays of a record; `None` if it is missing or damaged."""
    content = folder.read(name)
    if content is None:
        return None
    payload = content[:-CHECKSUM_BYTES]
    if not payload or crc32c_of(payload) != content[-CHECKSUM_BYTES:]:
        logger.warning("%s is damaged, and will be replaced", folder / name)
        return None
    return dict(np.load(io.BytesIO(payload), allow_pickle=False))
