"""Predictions through the tree, in time near n + m."""

import threading
from contextlib import closing

import numpy as np

from bigkrr.arrays import Block, Matrix, column_norms, ratio
from bigkrr.kernels.engine import engine_for
from bigkrr.kernels.geometry import Radial
from bigkrr.model.bases import TreeBasis
from bigkrr.operators.spot_checks import extreme_rows
from bigkrr.operators.tree.multipole import ThreadPool, TreeProduct, sources_of
from bigkrr.operators.tree.tree_matrix import FINEST, exact_sums, rounded_down
from bigkrr.progress import logger
from bigkrr.runtime.rounds import Runtime

CALIBRATION_ROWS = 64
CHECKED_ENTRIES = 300  # For each new row: then the check costs a fraction of the product.
CHECKED_ROWS = 16, 200
ERROR_SHARE = 0.2  # Of what is allowed: what the expansions aim at.
# In three dimensions, one level's expansion near the highest order takes as long as so many entries.
FINE_LEVEL_ENTRIES = 2e9
FINE = 1000  # Times the finest error.


class TreePredictor:
    """One model's training rows in their trees. It is made once, and serves any runtime and any thread."""

    _making = threading.Lock()

    @classmethod
    def of(cls, basis: TreeBasis, coefficients: Matrix, runtime: Runtime) -> "TreePredictor":
        with cls._making:
            if cls not in basis.kept:
                basis.kept[cls] = cls(basis, coefficients, runtime)
        return basis.kept[cls]

    def __init__(self, basis: TreeBasis, coefficients: Matrix, runtime: Runtime) -> None:
        logger.debug("sorting the training rows into a tree")
        self._X, self._C, self._engine = basis.rows, coefficients, engine_for(basis.kernel, np.inf)
        X, n = self._X.read(), len(self._X)
        self._radial = Radial.of(basis.kernel, basis.n_features).about(X)
        self._sources = sources_of(self._radial, self._radial.points(X))
        self._finest = FINEST * sum(term.factor for term in self._radial.terms)
        sample = self._X.take(np.random.default_rng(0).choice(n, min(CALIBRATION_ROWS, n), replace=False))
        with closing(ThreadPool.of(runtime)) as pool:
            fitted = exact_sums(self._engine, sample, self._X, coefficients, pool, runtime.progress)
        # Against the spread of the ordinary fitted values, as far as float64 resolves that.
        spread = np.quantile(np.abs(fitted - np.median(fitted, axis=0)), 0.75, axis=0)
        self._allowed = np.maximum(basis.tolerance * spread, 100 * self._finest * column_norms(coefficients))
        wanted = ratio(self._allowed, column_norms(coefficients) / np.sqrt(n))
        self._error = rounded_down(ERROR_SHARE * wanted[wanted > 0].min(initial=1e-4))

    def evaluate(self, Z: Block, runtime: Runtime) -> Matrix | None:
        """k(Z, X) @ C; `None` if even the highest order disagrees with exact rows, or direct sums are quicker."""
        points, m = self._radial.points(Z), Z.shape[0]
        is_fine = self._radial.dimensions == 3 and self._error < FINE * self._finest
        n_levels = sum(int(np.ptp(one.tree.boxes.levels)) for one in self._sources)
        if is_fine and m * len(self._X) < FINE_LEVEL_ENTRIES * n_levels:
            return None
        count = min(int(np.clip(CHECKED_ENTRIES * m // len(self._X), *CHECKED_ROWS)), m)
        rows = np.union1d(np.random.default_rng(0).choice(m, count, replace=False), extreme_rows(points))
        with closing(ThreadPool.of(runtime)) as pool:
            exact = exact_sums(self._engine, Z[rows], self._X, self._C, pool, runtime.progress)
            while True:
                sums, error = np.zeros((m, self._C.shape[1])), self._error
                for sources in self._sources:
                    with closing(TreeProduct(runtime, pool, sources, sources.tree_of(points))) as product:
                        product.add_to(sums, self._C, error)
                excess = ratio(column_norms(sums[rows] - exact) / np.sqrt(len(rows)), self._allowed).max()
                if excess <= 1:
                    return sums
                if not (error > self._finest and np.isfinite(excess)):
                    return None
                self._error = rounded_down(error / (4 * excess))
