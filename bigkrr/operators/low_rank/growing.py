"""One kernel's low-rank factor, which grows as the systems that it has to serve ask."""

from collections.abc import Callable

from bigkrr.arrays import Vector
from bigkrr.operators.low_rank.factor import Factor
from bigkrr.operators.low_rank.panels import Panels
from bigkrr.operators.low_rank.pivoting import PivotedCholesky, Traces
from bigkrr.operators.tiles.tiled import TiledMatrix
from bigkrr.progress import logger
from bigkrr.runtime.calls import Runtime, unique_name
from bigkrr.runtime.places import Place
from bigkrr.storage.chunks import fingerprint


class LowRank:
    def __init__(
        self,
        runtime: Runtime,
        matrix: TiledMatrix,
        parent: Place | None,
        seed: int,
        ranks: tuple[int, int],
        next_width: Callable[[Traces, float], int],
    ) -> None:
        """`ranks` are the expected and the largest. `next_width` takes alpha, and gives 0 if growth does not pay."""
        self._runtime, self._matrix, self._parent, self._seed = runtime, matrix, parent, seed
        (self._expected, self._most), self._next_width = ranks, next_width
        self._cholesky: PivotedCholesky | None = None
        self._alpha = float("inf")  # The least that it has grown for.

    def factor(self, weights: Vector, alpha: float, is_precise: bool) -> Factor:
        """The first call's weights choose the pivots. A smaller alpha grows the factor further."""
        if self._cholesky is not None:
            if not self._cholesky.serves(0 if is_precise else alpha):
                self.close()
            elif alpha >= self._alpha:
                return self._cholesky.factor
        self._cholesky = cholesky = self._cholesky or self._begin(weights)
        factor, rough_below, self._alpha = cholesky.factor, 0 if is_precise else alpha, alpha
        while factor.rank < self._most:
            self._runtime.progress.report(
                "preconditioning", min(factor.rank / max(self._expected, 1), 0.99) ** 2
            )
            if not cholesky.resume(self._most, rough_below):
                width = min(self._next_width(cholesky.traces, alpha), self._most - factor.rank)
                if not (width and cholesky.grow(width, rough_below)):
                    break
        logger.debug("traces by rank: %s", cholesky.traces)
        return factor

    def close(self) -> None:
        if self._cholesky is not None:
            self._cholesky.factor.close()
            self._cholesky = None

    def _begin(self, weights: Vector) -> PivotedCholesky:
        logger.debug("beginning a factor")
        matrix, tiles = self._matrix, self._matrix.tiles
        partition, place = tiles.tiling.partition, Place(unique_name("panels"))
        if self._parent is not None:
            place = self._parent / f"factor-{fingerprint(partition.size, self._seed, weights)}"
        panels = Panels(unique_name("factor"), tiles.rows, partition, matrix.engine, place)
        factor = Factor(self._runtime, panels)
        return PivotedCholesky(factor, matrix, weights, self._seed, place.folder)
