"""The Gram matrix, as the driver sees it."""

import math
import operator
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache, partial

import numpy as np

from bigkrr.arrays import Matrix, ratio
from bigkrr.errors import InputError
from bigkrr.operators.tiles import sweeping as tasks
from bigkrr.operators.tiles.shares import Shares
from bigkrr.operators.tiles.sweeping import PartialProduct, Tally, Tiles
from bigkrr.operators.tiles.tiling import Stretch, Tiling
from bigkrr.runtime.calls import Call, Runtime, Slot

WAVE_BYTES = 48_000_000
NOT_FINITE = (
    "The kernel gave NaN or infinity. Scale the columns down or lower gamma; "
    "a fractional degree needs gamma·x·z + coef0 to be non-negative."
)


class Gram:
    """`tiles` gives the working precision; exact products are always float64."""

    def __init__(self, runtime: Runtime, tiles: Tiles) -> None:
        self._runtime, self._tiles = runtime, tiles
        self.is_rough = np.dtype(tiles.engine.dtype) == np.float32
        exact = replace(tiles, engine=replace(tiles.engine, dtype=np.float64))
        self._exact_tiles = replace(exact, n_stored=0) if self.is_rough else exact
        self._shares = Shares()
        self._tally = Tally()

    @property
    def tiles_computed(self) -> int:
        return len(self._tally.written)

    @property
    def tiles_reused(self) -> int:
        return len(self._tally.found - self._tally.written)

    def multiply(self, V: Matrix, rough: bool = False, verify: bool = False) -> Matrix:
        """K @ V in one sweep. A result that decides anything must `verify` the stored tiles."""
        tiles = replace(self._tiles if rough else self._exact_tiles, verify=verify)
        scale = np.abs(V).max(axis=0)  # Keeps tiny and huge columns inside float32's range.
        product = self._sweep(tiles, ratio(V, scale))
        if np.isfinite(product).all():
            product *= scale
            return product
        if rough or (tiles.n_stored and not verify):
            return self.multiply(V, verify=True)
        raise InputError(NOT_FINITE)

    def dense(self) -> Matrix:
        n = self._tiles.tiling.n_rows
        K = np.empty((n, n))
        for rows, columns, tile in self.each_tile():
            if tile.shape == K.shape:
                return tile
            K[rows, columns], K[columns, rows] = tile, tile.T
        return K

    def each_tile(self) -> Iterator[tuple[slice, slice, Matrix]]:
        """The upper triangle's tiles in float64, with their rows and columns, a few in memory at a time."""
        tiling = self._tiles.tiling
        waiting = list(tiling.tiles())
        while waiting:
            self._runtime.progress.report("building the Gram matrix", 1 - len(waiting) / tiling.n_tiles)
            dealt: list[tuple[int, int]] = []
            results = self._runtime.run("tiles", partial(self._collect_calls, waiting, dealt))
            self._tally = sum((tally for _, tally in results), self._tally)
            for (row, column), tile in zip(
                dealt, (tile for found, _ in results for tile in found), strict=True
            ):
                if not np.isfinite(tile).all():
                    raise InputError(NOT_FINITE)
                yield tiling.span(row), tiling.span(column), tile
            del waiting[: len(dealt)], results

    def _collect_calls(
        self, waiting: list[tuple[int, int]], dealt: list[tuple[int, int]], slots: list[Slot]
    ) -> list[Call]:
        tiles = replace(self._exact_tiles, verify=True)
        dealt[:] = waiting[: max(WAVE_BYTES // (8 * tiles.tiling.size**2), min(len(slots), 2))]
        each = -(-len(dealt) // len(slots))
        hands = (dealt[start : start + each] for start in range(0, len(dealt), each))
        return [
            Call(slot, tasks.collect, (tiles, hand), [(tiles.rows, block) for block in set().union(*hand)])
            for slot, hand in zip(slots, hands, strict=False)
        ]

    def _sweep(self, tiles: Tiles, V: Matrix) -> Matrix:
        tiling, segment_blocks = tiles.tiling, 0

        def make_calls(slots: list[Slot]) -> list[Call]:
            nonlocal segment_blocks
            # Segments line up with the curve's squares, and are about as wide as one worker's stretch.
            n_segments = 2 * math.isqrt(len({slot.worker for slot in slots}))
            segment_blocks = 1 << (-(-tiling.n_blocks // n_segments) - 1).bit_length()
            segments = [
                V[tiling.span(first, segment_blocks)] for first in range(0, tiling.n_blocks, segment_blocks)
            ]
            calls = []
            for slot, stretch in zip(slots, self._shares.stretches(slots), strict=True):
                if blocks := _blocks(tiling, stretch):
                    used = {
                        segment: segments[segment]
                        for segment in {block // segment_blocks for block in blocks}
                    }
                    arguments = tiles, stretch, slot.worker, segment_blocks, used
                    calls.append(
                        Call(slot, tasks.multiply, arguments, [(tiles.rows, block) for block in blocks])
                    )
            return calls

        result: PartialProduct = self._runtime.run("sweep", make_calls, operator.add)
        if result.tally.written <= self._tally.written:  # Writing tiles says nothing about a worker's speed.
            self._shares.observe(result.seconds)
        self._tally += result.tally
        return np.concatenate([result.sums[segment] for segment in sorted(result.sums)])


@lru_cache(maxsize=4096)
def _blocks(tiling: Tiling, stretch: Stretch) -> list[int]:
    return tiling.blocks(stretch)
