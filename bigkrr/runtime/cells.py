"""Vectors whose blocks are compact cells of space, and the shuffle that takes rows to their cells.

Rows come and go in *chunks*: runs of consecutive rows, one for each block. So the driver needs no order of the rows.
"""

from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from bigkrr.arrays import Block, Indices, Matrix, Vector, dense
from bigkrr.errors import StorageError
from bigkrr.kernels.geometry import Radial
from bigkrr.rows.blocks import Partition, RowBlocks
from bigkrr.rows.guarding import checksum
from bigkrr.rows.sources import Rows
from bigkrr.runtime.block_vectors import BlockSpace, BlockVectors, Fetched, ForEachBlock, Here
from bigkrr.runtime.rounds import Runtime, unique_name
from bigkrr.storage.chunks import ChunkStore
from bigkrr.storage.folder import Folder
from bigkrr.storage.marks import METADATA

FORMAT = {"format": "vectors", "version": 1}
LEAST_ROWS, MOST_ROWS = 4000, 1 << 18  # In a block.
SAMPLED_ROWS = 4000  # For each cell. Their sizes then differ by about 2%.


def count_blocks(n_rows: int, threads: int) -> int:
    """The blocks for so many rows: equally many for each thread, unless they would be tiny."""
    return min(threads * -(-n_rows // (MOST_ROWS * threads)), 1 + n_rows // LEAST_ROWS)


def sample_for(n_rows: int, n_cells: int) -> Indices:
    """The rows from which so many cells are found, in rising order."""
    return np.sort(
        np.random.default_rng(0).choice(n_rows, min(SAMPLED_ROWS * n_cells, n_rows), replace=False)
    )


@dataclass(frozen=True)
class Cells:
    """A k-d tree that cuts space into cells with about equally many rows. Rows that lie on a cut go by their number."""

    axis: int = 0
    cut: tuple[float, int] = 0.0, 0  # The coordinate and the number of the first row on the upper side.
    sides: tuple["Cells", ...] = ()  # The lower has half of the cells, rounded down.

    @classmethod
    def of(cls, points: Matrix, numbers: Indices, count: int, stretch: Vector) -> "Cells":
        """So many cells, each with some of these points. Their numbers rise, and their axes count by `stretch`."""
        if count == 1:
            return cls()
        low, high = np.quantile(points[:: 1 + len(points) // 500], [0.05, 0.95], axis=0, method="lower")
        axis, n_lower = int(((high / 2 - low / 2) * stretch).argmax()), len(points) * (count // 2) // count
        along = points[:, axis]
        place = float(np.partition(along, n_lower)[n_lower])
        cut = cls(axis, (place, int(numbers[along == place][n_lower - (along < place).sum()])))
        halves = zip(cut._halves(points, numbers), (count // 2, count - count // 2), strict=True)
        return cls(axis, cut.cut, tuple(cls.of(points[i], numbers[i], k, stretch) for i, k in halves))

    def divide(self, points: Matrix, numbers: Indices) -> list[Indices]:
        """The numbers of the points in each cell."""
        if not self.sides:
            return [numbers]
        halves = zip(self.sides, self._halves(points, numbers), strict=True)
        return [cell for side, i in halves for cell in side.divide(points.take(i, axis=0), numbers[i])]

    def _halves(self, points: Matrix, numbers: Indices) -> tuple[Indices, Indices]:
        along, (place, number) = points[:, self.axis], self.cut
        is_lower = (along < place) | ((along == place) & (numbers < number))
        return np.flatnonzero(is_lower), np.flatnonzero(~is_lower)


class _Shuffle(NamedTuple):
    """What the blocks hold of the way from chunks to cells."""

    places: BlockVectors  # For each cell, the places of its rows in the block's chunk.
    counts: BlockVectors  # For each chunk, how many of the block's rows come from there.
    rows: BlockVectors


class CellSpace(BlockSpace):
    """Vectors with an entry for each of these rows, in blocks of rows that the kernel finds near each other."""

    def __init__(
        self, runtime: Runtime, rows: Rows, radial: Radial, n_blocks: int, source: Rows | None = None
    ) -> None:
        """The rows may be a copy of a `source`. Workers that can read that are then not sent them."""
        super().__init__(runtime, len(rows), n_blocks)
        numbers = sample_for(len(rows), n_blocks)
        sample = rows.take(numbers)
        self._rows, self._source, self.radial = rows, source or rows, radial.about(sample)
        self.sample = self.radial.points(sample)
        self._cells = Cells.of(self.sample, numbers, n_blocks, radial.stretch)
        height = -(-len(rows) // n_blocks)
        self._chunks = Partition(
            len(rows), tuple(min(block * height, len(rows)) for block in range(n_blocks))
        )

    @property
    def rows(self) -> BlockVectors:
        """The rows themselves, dense and in float64. Within a block they keep their order."""
        return self._shuffle.rows

    @property
    def points(self) -> BlockVectors:
        return self.kept(
            "points", lambda: self.compute(self.radial.dimensions, self.radial.points, self.rows)
        )

    @property
    def bounds(self) -> Matrix:
        """The least and the greatest coordinates of each block's points, as (blocks, 2, dimensions)."""
        return self.kept("bounds", lambda: np.array([*self.collect(bounds_of, self.points)]))

    def numbers(self, V: BlockVectors) -> BlockVectors:
        return self.kept(
            "numbers", lambda: self._to_cells(self.compute(1, _numbers, ForEachBlock(self._chunks)))
        )

    def scatter(self, V: Matrix | Rows) -> BlockVectors:
        if isinstance(V, Rows):
            return self._to_cells(self._read(V))
        if not V.strides[0]:
            return self.compute(V.shape[1], _repeated, V[0], self.rows)
        if not V.any():
            return self.compute(V.shape[1], _zeros, V.shape[1], self.rows)
        chunks = ForEachBlock(V[span] for span in self._chunks)
        return self._to_cells(self.compute(V.shape[1], _in_float64, chunks))

    def gather(self, V: BlockVectors) -> Matrix:
        with self.checkpointing():
            return np.concatenate([*self.collect(np.asarray, self._to_chunks(V))])

    def write(self, V: BlockVectors, folder: Folder) -> None:
        """Write the vectors as a zarr array in a new folder. The driver does so for a worker that cannot."""
        store = ChunkStore(folder, V.shape, (self._chunks.size, V.shape[1]), np.float64, FORMAT)
        with self.checkpointing():
            store.create()
            for block, chunk in enumerate(self.collect(_write, Here, store, self._to_chunks(V))):
                if chunk is not None:
                    store.write(block, 0, chunk)

    @property
    def _shuffle(self) -> _Shuffle:
        return self.kept("shuffle", self._shuffle_rows)

    def _shuffle_rows(self) -> _Shuffle:
        chunk = self._read_source() or self._read(self._rows)
        places = self.compute(0, _places, self._cells, self.radial, chunk, ForEachBlock(self._chunks))
        parts, width = self.exchange(_cut, chunk, places), chunk.shape[1]
        del chunk
        return _Shuffle(places, self.compute(0, _counts, parts), self.compute(width, np.concatenate, parts))

    def _read_source(self) -> BlockVectors | None:
        """The source's chunks, if the workers can read them and find the very numbers that the copy has."""
        runtime, source, copies = self.runtime, self._source, RowBlocks(self._rows, self._chunks)
        if source is self._rows or not (runtime.is_cluster and runtime.reaches(replace(copies, rows=source))):
            return None
        chunk = self._read(source)
        expected = [_checksum(copies[block]) for block in range(self.n_blocks)]
        return chunk if list(self.collect(_checksum, chunk)) == expected else None

    def _read(self, rows: Rows) -> BlockVectors:
        """Each block's chunk of the rows. A worker that can read them does so itself."""
        self.runtime.provide(name := unique_name("chunks"), RowBlocks(rows, self._chunks, is_reused=False))
        try:
            chunk = self.compute(rows.shape[1], _in_float64, Fetched(name))
            self.run()
            return chunk
        finally:
            self.runtime.forget(name)

    def _to_cells(self, chunk: BlockVectors) -> BlockVectors:
        return self.compute(chunk.shape[1], np.concatenate, self.exchange(_cut, chunk, self._shuffle.places))

    def _to_chunks(self, V: BlockVectors) -> BlockVectors:
        places, counts, _ = self._shuffle
        return self.compute(V.shape[1], _put_back, self.exchange(_by_chunk, V, counts), places)


def bounds_of(points: Matrix) -> Matrix:
    """The least and the greatest coordinates. NumPy is ten times slower if it takes a few columns together."""
    return np.array([(along.min(), along.max()) for along in points.T]).T


def _in_float64(rows: Block) -> Matrix:
    return np.asarray(dense(rows), np.float64)


def _checksum(rows: Block) -> int:
    return checksum([_in_float64(rows)])


def _numbers(span: slice) -> Matrix:
    return np.arange(span.start, span.stop)[:, None]


def _places(cells: Cells, radial: Radial, chunk: Matrix, span: slice) -> list[Indices]:
    divided = cells.divide(radial.points(chunk), np.arange(span.start, span.stop))
    return [(numbers - span.start).astype(np.int32) for numbers in divided]


def _cut(chunk: Matrix, places: list[Indices]) -> list[Matrix]:
    return [chunk.take(own, axis=0) for own in places]


def _counts(parts: list[Matrix]) -> list[int]:
    return list(map(len, parts))


def _by_chunk(V: Matrix, counts: list[int]) -> list[Matrix]:
    return np.split(V, np.cumsum(counts)[:-1])


def _put_back(parts: list[Matrix], places: list[Indices]) -> Matrix:
    chunk = np.empty((sum(map(len, parts)), parts[0].shape[1]))
    for part, own in zip(parts, places, strict=True):
        chunk[own] = part
    return chunk


def _write(here: Here, store: ChunkStore, chunk: Matrix) -> Matrix | None:
    """Write a chunk, or else return it. Only the driver's own folder has the new array's metadata."""
    if here.cache.sees(store.folder.parent, lambda _: store.folder.read(METADATA)):
        with suppress(StorageError):
            store.write(here.block, 0, chunk)
            return None
    return chunk


def _repeated(row: Vector, like: Matrix) -> Matrix:
    return np.broadcast_to(row, (len(like), len(row)))


def _zeros(n_columns: int, like: Matrix) -> Matrix:
    return np.zeros((len(like), n_columns))
