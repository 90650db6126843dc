"""One kernel's low-rank factor, which grows as the systems that it has to serve ask."""

from collections.abc import Callable
from dataclasses import dataclass

from bigkrr.arrays import Matrix, Vector
from bigkrr.operators.handover import Notes, bytes_of, put_in, take_out
from bigkrr.operators.low_rank.factor import Factor
from bigkrr.operators.low_rank.panels import Panels
from bigkrr.operators.low_rank.pivoting import PivotedCholesky, Steps, Traces
from bigkrr.operators.tiles.tiled import TiledMatrix
from bigkrr.progress import logger
from bigkrr.rows.partition import Partition
from bigkrr.runtime.calls import Runtime, unique_name
from bigkrr.runtime.places import Place
from bigkrr.storage.fingerprints import fingerprint

# Appended rows get pivots of their own, in panels that widen, while the factor leaves so many times more of each.
NEGLECT = 2
NARROWEST, WIDEST = 32, 512


@dataclass(frozen=True)
class PanelsBequest:
    """A factor for the first rows. Its steps give any further row's part too."""

    partition: Partition
    steps: Steps
    panels: Notes
    latest: tuple[Vector, Matrix] | None  # See `Factor`.
    alpha: float  # The least that it has grown for.
    trace: float  # What it leaves, under the weights of its fit.

    @property
    def rank(self) -> int:
        return sum(len(indices) for indices, *_ in self.steps)

    @property
    def nbytes(self) -> int:
        return bytes_of(self.panels) + 16 * self.rank**2

    def suits(self, n_rows: int, alphas: Vector) -> bool:
        return bool(alphas.min() >= self.alpha)


class LowRank:
    def __init__(
        self,
        runtime: Runtime,
        matrix: TiledMatrix,
        parent: Place | None,
        seed: int,
        ranks: tuple[int, int],
        next_width: Callable[[Traces, float], int],
        earlier: PanelsBequest | None = None,
        may_bequeath: bool = False,
    ) -> None:
        """`ranks` are the expected and the largest. `next_width` takes alpha, and gives 0 if growth does not pay."""
        self._runtime, self._matrix, self._parent, self._seed = runtime, matrix, parent, seed
        (self._expected, self._most), self._next_width = ranks, next_width
        self._cholesky: PivotedCholesky | None = None
        self._alpha = float("inf")  # The least that it has grown for.
        self._earlier, self._may_bequeath = earlier, may_bequeath

    def factor(self, weights: Vector, alpha: float, is_precise: bool) -> Factor:
        """The first call's weights choose the pivots. A smaller alpha grows the factor further."""
        if self._earlier is not None:
            self._take_up(self._earlier, weights, 0 if is_precise else alpha)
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

    def bequest(self) -> PanelsBequest | None:
        if self._cholesky is None:
            return None
        factor, steps = self._cholesky.factor, self._cholesky.steps
        if not (panels := take_out(self._runtime, factor.panels.notes)):
            return None
        trace = self._cholesky.traces[-1][1]
        return PanelsBequest(factor.panels.partition, steps, panels, factor.latest, self._alpha, trace)

    def close(self) -> None:
        if self._cholesky is not None:
            self._cholesky.factor.close()
            self._cholesky = None

    def _take_up(self, earlier: PanelsBequest, weights: Vector, rough_below: float) -> None:
        """Blocks that are as they were keep their panels. Other weights, or rounding, may spoil it all."""
        self._earlier, self._alpha = None, earlier.alpha
        self._cholesky = cholesky = self._begin(weights)
        panels = cholesky.factor.panels
        same = {
            key: panel
            for key, panel in earlier.panels.items()
            if earlier.partition.span(key[0]) == panels.partition.span(key[0])
        }
        put_in(self._runtime, panels.notes, same)
        for step in earlier.steps:
            cholesky.append(*step)
        cholesky.factor.latest = earlier.latest
        first, width = earlier.partition.n_rows, NARROWEST
        is_outweighed = cholesky.traces_around(first)[0] > NEGLECT * earlier.trace + earlier.alpha
        while not is_outweighed and (room := self._most - cholesky.factor.rank) > 0:
            old, new = cholesky.traces_around(first)
            is_neglected = new > NEGLECT * old * (len(weights) / first - 1) + earlier.alpha
            if not (is_neglected and cholesky.grow(min(width, room), rough_below, first)):
                break
            width = min(2 * width, WIDEST)
        if is_outweighed or cholesky.overshoot() > earlier.alpha:
            logger.info("the earlier factor no longer suits the rows, so a new one is built")
            self.close()

    def _begin(self, weights: Vector) -> PivotedCholesky:
        logger.debug("beginning a factor")
        matrix, tiles = self._matrix, self._matrix.tiles
        partition, place = tiles.tiling.partition, Place(unique_name("panels"))
        if self._parent is not None:
            place = self._parent / f"factor-{fingerprint(partition.size, self._seed, weights)}"
        panels = Panels(unique_name("factor"), tiles.rows, partition, matrix.engine, place)
        factor = Factor(self._runtime, panels, self._may_bequeath)
        return PivotedCholesky(factor, matrix, weights, self._seed, place.folder)
