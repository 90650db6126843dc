"""A matrix that is stored in runs of rows, each of which is read and checked alone."""

from collections.abc import Hashable, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from bigkrr.arrays import Indices, Matrix, Vector
from bigkrr.errors import InputError
from bigkrr.rows.guarding import checksum
from bigkrr.rows.sources import MemoryRows, Rows
from bigkrr.rows.views import StackedRows
from bigkrr.storage.folder import Folder

STORED = np.dtype("<f8")
STAMP_BYTES = 256


class FileRows(Rows):
    """A float64 matrix in raw files of `height` rows, such as zarr's uncompressed chunks. It reads ranges of bytes.

    `pattern` formats a file's number as its name. The `name` of the rows begins their error messages.
    """

    def __init__(self, folder: Folder, pattern: str, shape: Sequence[int], height: int, name: str) -> None:
        super().__init__(shape, STORED, name)
        self.folder, self._pattern, self._height = folder, pattern, max(height, 1)

    def _read(self, rows: slice, columns: slice) -> Matrix:
        parts, start = [], rows.start
        while start < rows.stop:
            number, first = divmod(start, self._height)
            count, file = min(rows.stop - start, self._height - first), self._pattern.format(number)
            content = self.folder.read(file, first * self.row_bytes, (first + count) * self.row_bytes)
            if content is None or len(content) != count * self.row_bytes:
                raise InputError(f"{self.name} {self.folder / file} is missing, or too short.")
            parts.append(content)
            start += count
        return np.frombuffer(b"".join(parts), STORED).reshape(-1, self.shape[1])[:, columns]

    def stamp(self) -> Hashable | None:
        return self.folder.read(self._pattern.format(0), 0, STAMP_BYTES) if len(self) else b""


class Segments(Rows):
    """Rows in numbered runs, with a checksum for each. The `owner` keeps their scratch directory alive."""

    is_checked = True

    def __init__(self, rows: Rows, starts: Indices, checksums: Vector, owner: Any = None) -> None:
        super().__init__(rows.shape, rows.dtype, rows.name)
        self.rows, self.starts, self.checksums, self._owner = rows, starts, checksums, owner
        self.in_memory, self.staged_bytes = rows.in_memory, rows.nbytes * (owner is not None)

    @classmethod
    def of(cls, segments: Sequence[Matrix]) -> "Segments":
        starts, checksums = np.cumsum([0, *map(len, segments)]), np.array(list(map(_checksum, segments)))
        return cls(MemoryRows(np.concatenate(segments)), starts, checksums)

    @classmethod
    def joined(cls, parts: Sequence["Segments"], owner: Any = None) -> "Segments":
        rows = StackedRows([part.rows for part in parts], max(parts, key=len).name)
        rows.in_memory = all(part.in_memory for part in parts)
        starts = np.cumsum(np.concatenate([[0], *(part.sizes for part in parts)]))
        return cls(rows, starts, np.concatenate([part.checksums for part in parts]), owner)

    @property
    def sizes(self) -> Indices:
        return np.diff(self.starts)

    def segment(self, index: int) -> Matrix:
        return self._verified(index, index + 1)

    def written(self, folder: Folder, file: str, durable: bool = False) -> "Segments":
        """Write the rows to one file, and return the segments that read it."""
        folder.write(file, np.ascontiguousarray(self.rows.read(), STORED).data, durable=durable)
        return Segments(working_file(folder, file, self.shape), self.starts, self.checksums)

    def is_read_from(self, model: Folder) -> bool:
        """Whether the rows are an array of the saved model in this folder."""
        return isinstance(self.rows, FileRows) and self.rows.folder.parent.parent.location == model.location

    def load(self) -> "Segments":
        return self if self.in_memory else Segments(super().load(), self.starts, self.checksums)

    def stamp(self) -> Hashable | None:
        return self.rows.stamp()

    def _read(self, rows: slice, columns: slice) -> Matrix:
        first = int(np.searchsorted(self.starts, rows.start, "right")) - 1
        block = self._verified(first, max(int(np.searchsorted(self.starts, rows.stop)), first))
        return block[rows.start - self.starts[first] : rows.stop - self.starts[first], columns]

    def _verified(self, first: int, stop: int) -> Matrix:
        edges = self.starts[first : stop + 1]
        block = self.rows._read(slice(int(edges[0]), int(edges[-1])), slice(None))
        if not self.in_memory:
            for index, (start, end) in enumerate(pairwise(edges - edges[0]), first):
                if _checksum(block[start:end]) != self.checksums[index]:
                    raise InputError(f"{self.name} its part {index:,} does not match its checksum.")
        return block

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_owner": None}  # A worker's copy reads the directory but does not own it.


def working_file(folder: Folder, file: str, shape: Sequence[int]) -> FileRows:
    """The rows that `Segments.written` left in this file."""
    return FileRows(
        folder,
        file,
        shape,
        shape[0],
        "A fit's own files are damaged or out of reach, so it must be run again:",
    )


def _checksum(segment: Matrix) -> int:
    return checksum([segment.astype(STORED, copy=False).ravel()]) >> 1  # A stored −1 is a missing chunk.
