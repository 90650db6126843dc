"""Tiles whose float32 rounding is far below `tol`, so that a float64 sweep would only confirm it."""

from functools import partial
from typing import Any

import numpy as np

from bigkrr.arrays import Matrix
from bigkrr.operators.spot_checks import SAMPLED_ROWS, estimated_errors
from bigkrr.operators.tiles.tiled import TiledMatrix
from bigkrr.solvers.interfaces import Accuracy


class SampledTiles(TiledMatrix):
    """The last product is checked on rows that are computed in float64. If they disagree, float64 takes over."""

    doubt_share = 0.5

    def __init__(self, seed: int, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._seed, self.checks_every_row = seed, False

    def doubt(self, C: Matrix, products: Matrix) -> Matrix | None:
        if self.checks_every_row:
            return None
        self._runtime.progress.report("checking exact rows")
        n = len(self.rows)
        sampled = np.random.default_rng([self._seed, 9]).choice(n, min(SAMPLED_ROWS, n), replace=False)
        return estimated_errors(C, products, sampled, np.zeros(0, np.intp), partial(self.exact_rows, C))

    def sharpen(self, factor: float, may_give_up: bool = False) -> bool:
        was_sampled, self.checks_every_row = not self.checks_every_row, True
        return was_sampled

    def _is_rough(self, accuracy: Accuracy) -> bool:
        return accuracy == "rough" or not self.checks_every_row
