"""The tasks that compute, store and multiply a worker's tiles."""

import socket
import time
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import numpy as np

from bigkrr.arrays import Block, Matrix, Vector, aligned, ratio
from bigkrr.errors import StorageError
from bigkrr.kernels.engine import Engine
from bigkrr.kernels.formula import Operands
from bigkrr.operators.tiles.tiling import Stretch, Tiling
from bigkrr.runtime.worker_cache import ChunkDirectory, WorkerCache, is_disk_full
from bigkrr.storage.chunks import ChunkStore

FORMAT = {"format": "Gram store", "version": 1}


@dataclass(frozen=True)
class Tiles:
    """How to get any tile, on any worker."""

    rows: str  # The source of row blocks.
    tiling: Tiling
    engine: Engine
    directory: ChunkDirectory
    n_stored: int = 0
    n_held: int = 0  # Of those, so many stay in memory.
    verify: bool = False  # Check every stored tile's checksum, not only those that are new to the worker.
    is_suspect: bool = False  # Write each stored tile anew, once.
    is_tallied: bool = False  # The driver has heard of each, so only news is sent.


@dataclass(frozen=True)
class Tally:
    """The numbers of the stored tiles that tasks wrote in this run, and that they found."""

    written: frozenset[int] = frozenset()
    found: frozenset[int] = frozenset()
    full_hosts: frozenset[str] = frozenset()  # Those whose disk had no room for a tile.

    def __add__(self, other: "Tally") -> "Tally":
        return Tally(
            self.written | other.written, self.found | other.found, self.full_hosts | other.full_hosts
        )


@dataclass(frozen=True)
class PartialProduct:
    """Some tiles' part of K @ V, which can be added to others."""

    sums: dict[int, Matrix]  # By segment.
    tally: Tally
    seconds: dict[str, float] = field(default_factory=dict)  # By worker.

    def __add__(self, other: "PartialProduct") -> "PartialProduct":
        shared = {
            segment: self.sums[segment] + other.sums[segment] for segment in self.sums.keys() & other.sums
        }
        slowest = {name: max(seconds, self.seconds.get(name, 0)) for name, seconds in other.seconds.items()}
        return PartialProduct(
            self.sums | other.sums | shared, self.tally + other.tally, self.seconds | slowest
        )

    def __sizeof__(self) -> int:
        return sum(part.nbytes for part in self.sums.values())


def task_bytes(size: int, n_columns: int, touched_rows: int) -> int:
    """One task's memory: a tile, and for each column the operand, its sums and their copy on the way back."""
    return Engine.tile_bytes(size) + 24 * n_columns * touched_rows


def diagonal(cache: WorkerCache, tiles: Tiles, blocks: range) -> Vector:
    """k(x, x) for each row."""
    return np.concatenate([tiles.engine.kernel.diagonal(cache.fetch(tiles.rows, block)) for block in blocks])


def multiply(
    cache: WorkerCache,
    tiles: Tiles,
    stretch: Stretch,
    worker: str,
    segment_blocks: int,
    segments: dict[int, Matrix],
    scale: Vector,
) -> PartialProduct:
    """This stretch's part of K @ (V / scale). V comes in segments of `segment_blocks` row blocks."""
    began = time.perf_counter()
    segments = {segment: ratio(part, scale) for segment, part in segments.items()}
    sums = {segment: np.zeros(part.shape) for segment, part in segments.items()}
    reader = _Reader(cache, tiles)

    def parts(block: int) -> tuple[Matrix, Matrix]:
        segment = block // segment_blocks
        span = tiles.tiling.partition.span_from(segment * segment_blocks, block)
        return segments[segment][span], sums[segment][span]

    for row, column in tiles.tiling.tiles(stretch):
        cache.check()
        (left, row_sums), (right, column_sums) = parts(row), parts(column)
        operands = (
            Operands(right, row_sums) if row == column else Operands(right, row_sums, left, column_sums)
        )
        stored = reader.stored(row, column)
        if stored is None:
            tiles.engine.multiply(*reader.row_blocks(row, column), operands)
        else:
            tiles.engine.multiply_stored(stored, operands)
        del stored  # Unmaps it: mapped pages count towards the worker's memory.
    return PartialProduct(sums, reader.tally(), {worker: time.perf_counter() - began})


def exact_rows(cache: WorkerCache, tiles: Tiles, Z: Block, blocks: range, V: Matrix) -> Matrix:
    """These row blocks' part of k(Z, X) @ V, for which V has only their rows."""
    sums = np.zeros((Z.shape[0], V.shape[1]))
    for block in blocks:
        cache.check()
        span = tiles.tiling.partition.span_from(blocks.start, block)
        tiles.engine.multiply(Z, cache.fetch(tiles.rows, block), Operands(V[span], sums))
    return sums


def collect(cache: WorkerCache, tiles: Tiles, wanted: list[tuple[int, int]]) -> tuple[list[Matrix], Tally]:
    """The wanted tiles, for the driver."""
    reader, found = _Reader(cache, tiles), []
    for row, column in wanted:
        cache.check()
        stored = reader.stored(row, column)
        if stored is None:
            found.append(tiles.engine.tile(*reader.row_blocks(row, column)))
        else:
            count = tiles.tiling.partition.count
            found.append(stored[: count(row), : count(column)].copy())
    return found, reader.tally()


class _Reader:
    """Fetches one task's tiles. The store is a cache: whatever is wrong with a tile, it is computed again."""

    def __init__(self, cache: WorkerCache, tiles: Tiles) -> None:
        self._cache, self._tiles = cache, tiles
        # The store, the held tiles, and whether this run wrote each.
        self._notes = cache.notes(tiles.directory.name)
        self._met: set[int] = set()
        self._full_hosts: set[str] = set()
        self._recent: dict[int, Block] = {}

    def row_blocks(self, row: int, column: int) -> tuple[Block, Block]:
        self._recent = {block: rows for block, rows in self._recent.items() if block in (row, column)}
        for block in {row, column} - self._recent.keys():
            self._recent[block] = self._cache.fetch(self._tiles.rows, block)
        return self._recent[row], self._recent[column]

    def stored(self, row: int, column: int) -> Matrix | None:
        """The padded tile, written first if need be; `None` if it is not one that is stored."""
        tiles = self._tiles
        if not tiles.tiling.is_among(tiles.n_stored, row, column):
            return None
        number = tiles.tiling.number(row, column)
        # The picked tiles are counted off, and picked from in the same way.
        if number * tiles.n_stored // tiles.tiling.n_tiles * tiles.n_held % tiles.n_stored < tiles.n_held:
            return self._held(number, row, column)
        if ("no room", number) in self._notes:
            return None
        try:
            return self._on_disk(number, row, column)
        except (StorageError, OSError) as error:
            if not is_disk_full(error):
                raise
            self._notes["no room", number] = True
            self._full_hosts.add(socket.gethostname())
            return None

    def tally(self) -> Tally:
        written = frozenset(number for number in self._met if self._notes[number])
        return Tally(written, frozenset(self._met) - written, frozenset(self._full_hosts))

    def _on_disk(self, number: int, row: int, column: int) -> Matrix | None:
        tiles, store = self._tiles, self._store()
        is_new = number not in self._notes
        if is_new and not self._cache.reserve_disk(tiles.directory.name, store.chunk_bytes):
            return None
        compute = lru_cache(1)(lambda: tiles.engine.tile(*self.row_blocks(row, column)))
        tile = None
        if not tiles.is_suspect or self._notes.get(("fresh", number)):
            tile = store.read(row, column, is_new or tiles.verify or not store.folder.is_local, compute)
        if tile is None:
            tile = store.write(row, column, compute())
            self._notes[number], self._notes["fresh", number], is_new = True, tiles.is_suspect, True
        self._notes.setdefault(number, False)
        if is_new or not tiles.is_tallied:
            self._met.add(number)
        return tile

    def _held(self, number: int, row: int, column: int) -> Matrix | None:
        tiles, held = self._tiles, self._notes.setdefault("held", {})
        is_new, size = number not in self._notes, tiles.tiling.partition.size
        tile_bytes = size**2 * np.dtype(tiles.engine.dtype).itemsize
        if is_new and not self._cache.keep(tiles.directory.name, number, True, tile_bytes):
            return None
        if number not in held:
            tile = tiles.engine.tile(*self.row_blocks(row, column))
            if tile.shape != (size, size):
                tile, values = aligned((size, size), tile.dtype), tile
                tile[: len(values), : values.shape[1]] = values
            held[number] = tile
        if is_new or not tiles.is_tallied:
            self._met.add(number)
        return held[number]

    def _store(self) -> Any:
        if "store" not in self._notes:
            tiles = self._tiles
            n, size = tiles.tiling.partition.n_rows, tiles.tiling.partition.size
            store = ChunkStore(
                tiles.directory.at(self._cache),
                (n, n),
                (size, size),
                tiles.engine.dtype,
                FORMAT,
                tiles.directory.name,
            )
            store.create()
            self._notes["store"] = store
        return self._notes["store"]
