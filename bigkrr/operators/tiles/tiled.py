"""K as the driver sees it: in tiles on the workers, or gathered from those into one dense array."""

import math
import operator
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property, lru_cache, partial
from typing import Any

import numpy as np

from bigkrr.arrays import Indices, Matrix, Vector, column_peaks
from bigkrr.kernels.engine import Engine, finite
from bigkrr.operators.kernel_matrix import KernelMatrix
from bigkrr.operators.spot_checks import SAMPLED_ROWS, estimated_errors
from bigkrr.operators.tiles import sweeping as tasks
from bigkrr.operators.tiles.sweeping import PartialProduct, Tally, Tiles
from bigkrr.operators.tiles.tiling import LoadBalancer, Stretch, Tiling
from bigkrr.progress import logger
from bigkrr.rows.blocks import Partition, RowBlocks
from bigkrr.runtime.rounds import Call, Runtime, Slot, unique_name
from bigkrr.runtime.worker_cache import ChunkDirectory
from bigkrr.solvers.system import Accuracy

WAVE_BYTES = 48_000_000


class TiledMatrix(KernelMatrix):
    """K in tiles that the workers compute in each sweep, or keep in memory or on disk."""

    checks_every_row = True

    def __init__(
        self,
        runtime: Runtime,
        blocks: RowBlocks,
        engine: Engine,
        directory: ChunkDirectory | None = None,
        n_stored: int = 0,
        typical: tuple[float, float] = (0.0, 0.0),
        n_held: int = 0,
    ) -> None:
        """`engine` has the precision of stored tiles, and of low-accuracy products. Only those may use its `reach`."""
        super().__init__(blocks.rows, replace(engine, dtype=np.float64, reach=0.0))
        self._runtime, self._typical = runtime, typical
        directory = directory or ChunkDirectory(unique_name("gram"))
        self.tiles = tiles = Tiles(
            unique_name("rows"), Tiling(blocks.partition), engine, directory, n_stored, n_held
        )
        self._exact_tiles = replace(
            tiles, engine=self.engine, n_stored=n_stored * (engine.dtype == np.float64)
        )
        self._balancer, self._tally = LoadBalancer(), Tally()
        self._is_tallied = False
        runtime.provide(tiles.rows, blocks)

    @property
    def partition(self) -> Partition:
        return self.tiles.tiling.partition

    @property
    def row_source(self) -> str:
        """The name under which tasks fetch the row blocks."""
        return self.tiles.rows

    def close(self) -> None:
        self._runtime.forget(self.tiles.rows, self.tiles.directory.name)

    def invalidate(self) -> bool:
        if self.tiles.is_suspect or not self._tally.written | self._tally.found:
            return False
        logger.warning("a definite kernel's matrix proved indefinite, so its stored tiles are discarded")
        self.tiles, self._exact_tiles = (
            replace(one, is_suspect=True) for one in (self.tiles, self._exact_tiles)
        )
        return True

    def typical(self) -> tuple[float, float]:
        return self._typical

    @cached_property
    def diagonal(self) -> Vector:
        tiles = self._exact_tiles

        def make_calls(slots: list[Slot]) -> list[Call]:
            assignments = zip(slots, tiles.tiling.partition.deal(len(slots)), strict=True)
            return [
                Call(s, tasks.diagonal, (tiles, assigned), [(tiles.rows, b) for b in assigned])
                for s, assigned in assignments
                if assigned
            ]

        values = finite(np.concatenate(self._runtime.run("diagonal", make_calls), dtype=np.float64))
        return values if np.ptp(values) else np.broadcast_to(float(values[0]), len(values))

    @property
    def tiles_computed(self) -> int:
        return len(self._tally.written)

    @property
    def tiles_reused(self) -> int:
        return len(self._tally.found - self._tally.written)

    def matmul(self, V: Matrix, accuracy: Accuracy = "verified") -> Matrix:
        """K @ V, in one sweep over the tiles."""
        tiles = replace(
            self.tiles if self._is_low_precision(accuracy) else self._exact_tiles,
            verify=accuracy == "verified",
        )
        scale = column_peaks(V)  # Keeps tiny and huge columns inside float32's range.
        product = self._sweep(tiles, V, scale)
        if not np.isfinite(product).all() and (self.tighten(0) or accuracy != "verified"):
            return self.matmul(V)  # float32's range may be to blame, or a stored tile.
        return np.multiply(finite(product), scale, out=product)

    def exact_rows(self, C: Matrix, rows: Indices) -> Matrix:
        """A few rows of K @ C, in float64."""
        tiles, Z = self._exact_tiles, self.rows.take(rows)
        partition = tiles.tiling.partition

        def make_calls(slots: list[Slot]) -> list[Call]:
            return [
                Call(
                    slot,
                    tasks.exact_rows,
                    (tiles, Z, assigned, C[partition.span(assigned.start, len(assigned))]),
                    [(tiles.rows, block) for block in assigned],
                )
                for slot, assigned in zip(slots, partition.deal(len(slots)), strict=True)
                if assigned
            ]

        return self._runtime.run("exact", make_calls, operator.add)

    def _is_low_precision(self, accuracy: Accuracy) -> bool:
        return accuracy == "low"

    def each_tile(self) -> Iterator[tuple[slice, slice, Matrix]]:
        """The upper triangle's tiles in float64, with their rows and columns, a few in memory at a time."""
        tiling = self.tiles.tiling
        waiting = list(tiling.tiles())
        while waiting:
            self._runtime.progress.report("building the Gram matrix", 1 - len(waiting) / tiling.n_tiles)
            dealt: list[tuple[int, int]] = []
            results = self._runtime.run("tiles", partial(self._collect_calls, waiting, dealt))
            self._tally = sum((tally for _, tally in results), self._tally)
            for (row, column), tile in zip(
                dealt, (tile for found, _ in results for tile in found), strict=True
            ):
                yield tiling.partition.span(row), tiling.partition.span(column), finite(tile)
            del waiting[: len(dealt)], results

    def _collect_calls(
        self, waiting: list[tuple[int, int]], dealt: list[tuple[int, int]], slots: list[Slot]
    ) -> list[Call]:
        tiles = replace(self._exact_tiles, verify=True)
        dealt[:] = waiting[: max(WAVE_BYTES // (8 * tiles.tiling.partition.size**2), min(len(slots), 2))]
        each = -(-len(dealt) // len(slots))
        assignments = (dealt[start : start + each] for start in range(0, len(dealt), each))
        return [
            Call(
                slot,
                tasks.collect,
                (tiles, assigned),
                [(tiles.rows, block) for block in set().union(*assigned)],
            )
            for slot, assigned in zip(slots, assignments, strict=False)
        ]

    def _sweep(self, tiles: Tiles, V: Matrix, scale: Vector) -> Matrix:
        """K @ (V / scale)"""
        tiling, segment_blocks, tiles = tiles.tiling, 0, replace(tiles, is_tallied=self._is_tallied)

        def make_calls(slots: list[Slot]) -> list[Call]:
            nonlocal segment_blocks
            # Segments line up with the curve's squares, and are about as wide as one worker's stretch.
            n_segments = 2 * math.isqrt(len({slot.worker for slot in slots}))
            segment_blocks = 1 << (-(-tiling.n_blocks // n_segments) - 1).bit_length()
            segments = [
                V[tiling.partition.span(first, segment_blocks)]
                for first in range(0, tiling.n_blocks, segment_blocks)
            ]
            calls = []
            for slot, stretch in zip(slots, self._balancer.stretches(slots), strict=True):
                if blocks := _blocks(tiling, stretch):
                    used = {
                        segment: segments[segment]
                        for segment in {block // segment_blocks for block in blocks}
                    }
                    arguments = tiles, stretch, slot.worker, segment_blocks, used, scale
                    calls.append(
                        Call(slot, tasks.multiply, arguments, [(tiles.rows, block) for block in blocks])
                    )
            return calls

        result: PartialProduct = self._runtime.run("sweep", make_calls, operator.add)
        if result.tally.written <= self._tally.written:  # Writing tiles says nothing about a worker's speed.
            self._balancer.observe(result.seconds)
        for host in sorted(result.tally.full_hosts - self._tally.full_hosts):
            logger.warning("the disk of %s is full, so some tiles are computed again in each sweep", host)
        if result.tally != Tally():
            self._tally += result.tally
        self._is_tallied |= bool(tiles.n_stored)
        return np.concatenate([result.sums[segment] for segment in sorted(result.sums)])


@lru_cache(maxsize=4096)
def _blocks(tiling: Tiling, stretch: Stretch) -> list[int]:
    return tiling.blocks(stretch)


class SampledTiles(TiledMatrix):
    """Tiles whose float32 rounding is so far below `tol` that a float64 sweep would only confirm it.

    The last product is checked on rows that are computed in float64. If they disagree, float64 takes over.
    """

    error_share = 0.5

    def __init__(self, seed: int, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._seed, self.checks_every_row = seed, False

    def error_estimate(self, C: Matrix, products: Matrix) -> Matrix | None:
        if self.checks_every_row:
            return None
        self._runtime.progress.report("checking exact rows")
        n = len(self.rows)
        sampled = np.random.default_rng([self._seed, 9]).choice(n, min(SAMPLED_ROWS, n), replace=False)
        return estimated_errors(C, products, sampled, np.zeros(0, np.intp), partial(self.exact_rows, C))

    def tighten(self, factor: float, may_give_up: bool = False) -> bool:
        was_sampled, self.checks_every_row = not self.checks_every_row, True
        return was_sampled

    def _is_low_precision(self, accuracy: Accuracy) -> bool:
        return accuracy == "low" or not self.checks_every_row


class DenseMatrix(KernelMatrix):
    """K in the driver's memory."""

    def __init__(self, tiled: TiledMatrix) -> None:
        super().__init__(tiled.rows, tiled.engine)
        self.values = np.empty((len(self.rows),) * 2)
        for rows, columns, tile in tiled.each_tile():
            if tile.shape == self.values.shape:
                self.values = tile
            else:
                self.values[rows, columns], self.values[columns, rows] = tile, tile.T

    def matmul(self, V: Matrix, accuracy: Accuracy = "verified") -> Matrix:
        return self.values @ V

    @cached_property
    def diagonal(self) -> Vector:
        return self.values.diagonal()

    def typical(self) -> tuple[float, float]:
        return float(np.linalg.norm(self.values)) / len(self.values), float(self.diagonal.mean())
