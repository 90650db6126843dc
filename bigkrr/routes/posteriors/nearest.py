"""Variances given only nearby rows. Fewer rows never tell more, so each is an upper bound.

New rows that lie close together share one factor. Besides their nearest rows it has the nearest of ever sparser
samples, and those all around it, which reach across gaps.
"""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from scipy.spatial import KDTree

from bigkrr.arrays import Block, Indices, Matrix, Vector, spans
from bigkrr.errors import InputError
from bigkrr.kernels.engine import Engine
from bigkrr.kernels.geometry import Geometry
from bigkrr.operators.families.grouping import bisect
from bigkrr.progress import Progress
from bigkrr.routes.posteriors.conditioned import Conditioned
from bigkrr.routes.posteriors.posterior import NOT_DEFINITE
from bigkrr.rows.sources import Rows
from bigkrr.runtime.blas import allowed_threads, single_threaded_blas

GROUP_ROWS = 512
NEAREST = 12  # For each new row, in each sample.
THINNING, SAMPLES = 4, 6
PROBES = 128  # Points around a group in up to three dimensions, whose nearest rows it is given too.
LEAST_GIVEN, MOST_GIVEN = 400, 800
ROW_BYTES = 60  # For each training row, besides its coordinates.


class Nearest:
    def __init__(self, engine: Engine, X: Rows, weights: Vector, fit_intercept: bool) -> None:
        self._engine, self._X, self._weights, self._fit_intercept = engine, X, weights, fit_intercept
        order = np.random.default_rng(0).permutation(np.flatnonzero(weights))
        self._geometry = Geometry(engine.kernel, X.take(order[:1000]))
        points = np.concatenate(
            [self._geometry.place(X.read(span)) for span in spans(len(X), X.block_rows())]
        )
        sizes = (len(order) // THINNING**level for level in range(SAMPLES))
        self._samples = [order[:size] for size in sizes if size == len(order) or size > LEAST_GIVEN]
        self._trees = [
            KDTree(points[rows], balanced_tree=False, compact_nodes=False) for rows in self._samples
        ]
        directions = np.random.default_rng(0).standard_normal(
            (PROBES * (points.shape[1] <= 3), points.shape[1])
        )
        self._probes = (
            directions * (np.geomspace(1, 8, len(directions)) / np.linalg.norm(directions, axis=1))[:, None]
        )

    def variances(self, Z: Block, alphas: Vector, progress: Progress) -> Matrix:
        points, variances = self._geometry.place(Z), np.empty((Z.shape[0], len(alphas)))

        def fill(group: Indices) -> None:
            for own, given in self._parted(points, group, self._near(points[group])):
                for index, alpha in enumerate(alphas):
                    variances[own, index] = self._given(given, alpha).variances(Z[own])

        with single_threaded_blas(), ThreadPoolExecutor(allowed_threads()) as pool:
            for _ in pool.map(fill, bisect(points, -(-len(points) // GROUP_ROWS))):
                progress.pulse()
        return variances

    def coefficients(self, Z: Block, alpha: float) -> Matrix:
        """(len(X), len(Z)): the predictions' weights, of which few are not zero."""
        points, C = self._geometry.place(Z), np.zeros((len(self._X), Z.shape[0]))
        for own, given in self._parted(points, np.arange(len(points)), self._near(points)):
            C[np.ix_(given, own)] = self._given(given, alpha).coefficients(Z[own])
        return C

    def _near(self, points: Matrix) -> Indices:
        pairs = zip(self._samples, self._trees, strict=True)
        return np.hstack(
            [rows[tree.query(points, range(1, 1 + min(NEAREST, tree.n)))[1]] for rows, tree in pairs]
        )

    def _parted(self, points: Matrix, group: Indices, near: Indices) -> Iterator[tuple[Indices, Indices]]:
        """Parts of the group, each with the training rows that it is given."""
        if len(given := np.unique(near)) > MOST_GIVEN:
            for half in bisect(points[group], 2):
                yield from self._parted(points, group[half], near[half])
            return
        count = min(max(LEAST_GIVEN - len(given), LEAST_GIVEN // 2), self._trees[0].n)
        tree, centre = self._trees[0], points[group].mean(axis=0)
        distances, central = tree.query(centre, range(1, 1 + count))
        radius = distances[0] + np.linalg.norm(points[group] - centre, axis=1).max()
        around = tree.query(centre + radius * self._probes)[1]
        yield group, np.union1d(given, self._samples[0][np.append(central, around)])

    def _given(self, rows: Indices, alpha: float) -> Conditioned:
        X, noise = self._X.take(rows).astype(np.float64), alpha / self._weights[rows]
        for share in (0, 1e-12, 1e-8):  # More noise keeps it a bound.
            jitter = share and share * self._engine.kernel.diagonal(X)
            if process := Conditioned.of(self._engine, X, noise + jitter, self._fit_intercept):
                return process
        raise InputError(NOT_DEFINITE)
