"""Variances for a kernel so smooth that a few landmarks explain it to well below the noise.

They are those of the FITC approximation (Snelson and Ghahramani), which counts what is unexplained as further noise.
"""

from dataclasses import dataclass

import numpy as np
from scipy.linalg import lapack

from bigkrr.arrays import Block, Indices, Matrix, Vector, column_dots, spans
from bigkrr.kernels.engine import Engine, finite
from bigkrr.routes.posteriors.conditioned import BLOCK_ROWS
from bigkrr.rows.sources import Rows
from bigkrr.solvers.nogil_lapack import cholesky_in_place, solve_lower_in_place

CANDIDATES, OUTER_CANDIDATES = 2000, 700
MOST_ROWS, OUTER_ROWS = 50_000, 5000  # Leaving out others can only raise a variance.
LEAST_PIVOT = 1e-11  # Of the largest.
UNEXPLAINED = 0.1  # Of the noise, at a typical row.
PEAK_BYTES = 4 * 8 * (CANDIDATES + OUTER_CANDIDATES) ** 2


@dataclass(frozen=True)
class LowRank:
    engine: Engine
    landmarks: Block
    whitener: Matrix  # The Cholesky factor of the landmarks' Gram matrix.
    fit_intercept: bool
    root: Matrix  # That of the precision of the features' coefficients, the intercept's first.

    @classmethod
    def of(
        cls, engine: Engine, X: Rows, noise: Vector, order: Indices, outer: Indices, fit_intercept: bool
    ) -> "LowRank | None":
        """`order` lists the rows at random, and `outer` from the outside in. `None` if the kernel is too rough."""
        rows = X.take(np.union1d(order[-CANDIDATES:], outer[:OUTER_CANDIDATES])).astype(np.float64)
        gram = finite(engine.tile(rows, rows))
        used = np.append(order[:MOST_ROWS], np.intersect1d(order[MOST_ROWS:], outer[:OUTER_ROWS]))
        least = max(LEAST_PIVOT * gram.max(), 1 / (1 / noise[used]).sum())
        factor, pivots, rank, _ = lapack.dpstrf(gram.T, tol=least, lower=True, overwrite_a=True)
        if not rank:
            return None
        precision = np.asfortranarray(np.eye(1 + rank))
        precision[0, 0] = not fit_intercept
        made = cls(
            engine,
            rows[pivots[:rank] - 1],
            np.array(factor[:rank, :rank], order="F"),
            fit_intercept,
            precision,
        )
        del gram, factor
        for span in spans(len(used), BLOCK_ROWS):
            features, rest = made._features(X.take(used[span]).astype(np.float64))
            if not span.start and np.median(rest / noise[used[span]]) > UNEXPLAINED:
                return None
            features /= np.sqrt(noise[used[span]] + rest)
            precision += features @ features.T
        return made if cholesky_in_place(precision) else None

    def variances(self, Z: Block) -> Vector:
        variances = np.empty(Z.shape[0])
        for span in spans(len(variances), BLOCK_ROWS):
            features, rest = self._features(Z[span])
            whitened = solve_lower_in_place(self.root, np.asfortranarray(features))
            variances[span] = rest + column_dots(whitened, whitened)
        return variances

    def _features(self, Z: Block) -> tuple[Matrix, Vector]:
        """A column for each row, and the variance that it leaves unexplained."""
        features = solve_lower_in_place(self.whitener, self.engine.tile(Z, self.landmarks).T)
        rest = np.maximum(self.engine.kernel.diagonal(Z) - column_dots(features, features), 0)
        return np.vstack([np.full(len(rest), float(self.fit_intercept)), features]), rest
