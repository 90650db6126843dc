"""Variances given only nearby rows. Fewer rows never tell more, so each is an upper bound.

The training rows are cut into cells. A new row belongs to the cell of its nearest one, whatever rows come with it.
A cell's factor has its own rows, those around them, and the nearest of ever sparser samples, which reach across gaps.
"""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
from scipy.spatial import KDTree

from bigkrr.arrays import Block, Indices, Matrix, Vector, ratio, spans
from bigkrr.kernels.engine import Engine
from bigkrr.kernels.geometry import Geometry, bisect
from bigkrr.progress import Progress
from bigkrr.routes.dual.dense_variances import BLOCK_ROWS, DenseProcess, Fitc
from bigkrr.routes.posterior import RESOLUTION
from bigkrr.rows.sources import Rows
from bigkrr.runtime.blas import allowed_threads, single_threaded_blas

FEW_AXES = 3
CELL_ROWS = 128, 256  # At most: with few axes, and with more.
NEAREST = 12  # For each row of a cell with few axes.
PROBES = 128  # Points around such a cell, whose nearest rows it is given too.
CANDIDATES, CHOSEN = (
    2000,
    680,
)  # With more axes: the rows around a cell's centre, and those nearest to its own.
THINNING, SAMPLES, SAMPLED = 4, 6, 48  # The last is what a cell takes from each sample.
TRIED_ROWS, FURTHER_ROWS = 8, 2000
NEAREST_ROW_BYTES = 70  # For each training row, besides its coordinates.


class NearestRows:
    """The training rows in cells, with the search trees that find each cell's neighbours."""

    def __init__(self, engine: Engine, X: Rows, weights: Vector, fit_intercept: bool) -> None:
        self._engine, self._X, self._weights, self._fit_intercept = engine, X, weights, fit_intercept
        order = np.random.default_rng(0).permutation(np.flatnonzero(weights))
        with single_threaded_blas():  # So that any process cuts the same cells.
            self._geometry = Geometry.of(engine.kernel, X.take(order[:1000]))
            points = np.concatenate([self._geometry.place(X.read(span), float) for span in X.spans()])[order]
            self._has_few_axes = points.shape[1] <= FEW_AXES
            self._cells = bisect(points, -(-len(points) // CELL_ROWS[not self._has_few_axes]))
        self._order, self._points, self._owners = order, points, np.empty(len(order), np.int32)
        for number, cell in enumerate(self._cells):
            self._owners[cell] = number
        sizes = (len(order) // THINNING**level for level in range(SAMPLES))
        self._trees = [
            KDTree(points[:size], balanced_tree=False, compact_nodes=False)
            for size in sizes
            if size == len(order) or size > 2 * SAMPLED
        ]
        directions = np.random.default_rng(0).standard_normal((PROBES * self._has_few_axes, points.shape[1]))
        lengths = np.geomspace(1, 16, len(directions))
        self._probes = directions * (lengths / np.linalg.norm(directions, axis=1))[:, None]

    def variances(self, Z: Block, alphas: Vector, progress: Progress) -> Matrix:
        variances = np.empty((Z.shape[0], len(alphas)))

        def fill(own: Indices) -> None:
            given = self._order[self._around(self._cells[owners[own[0]]])]
            for index, alpha in enumerate(alphas):
                process = self._given(given, alpha)
                for span in spans(len(own), BLOCK_ROWS):
                    variances[own[span], index] = process.variances(Z[own[span]])

        with single_threaded_blas(), ThreadPoolExecutor(allowed_threads()) as pool:
            points = self._geometry.place(Z, float)
            owners = self._owners[self._trees[0].query(points, workers=allowed_threads())[1]]
            order = np.argsort(owners, kind="stable")
            for _ in pool.map(fill, np.split(order, np.flatnonzero(np.diff(owners[order])) + 1)):
                progress.pulse()
        return variances

    def fitc(self, alpha: float) -> Fitc | None:
        outer = self._order[np.argsort(-np.linalg.norm(self._points, axis=1))]
        noise = ratio(np.array(alpha), self._weights)
        return Fitc.of(self._engine, self._X, noise, self._order, outer, self._fit_intercept)

    def excess(self, alpha: float, noise: float) -> float:
        """The share by which √(variance + noise) typically exceeds that given several times as many rows.

        A few training rows stand for new ones, each left out in turn.
        """

        def ratio_at(place: int) -> float:
            whole, given = self._trees[0], self._around(self._cells[self._owners[place]])
            nearest = whole.query(self._points[place], min(FURTHER_ROWS, whole.n))[1]
            further = np.concatenate([given, nearest, np.arange(min(FURTHER_ROWS // 4, whole.n))], axis=None)
            z = self._X.take(self._order[[place]]).astype(np.float64)
            least = RESOLUTION * self._engine.kernel.diagonal(z)[0] + np.finfo(float).tiny
            bound, better = (
                max(self._given(self._order[np.setdiff1d(rows, place)], alpha).variances(z)[0], least)
                for rows in (given, further)
            )
            return float(np.sqrt((bound + noise) / (better + noise)))

        if len(self._cells) == 1:
            return 0.0
        with single_threaded_blas(), ThreadPoolExecutor(min(allowed_threads(), 2)) as pool:
            return float(np.mean(list(pool.map(ratio_at, range(TRIED_ROWS))))) - 1

    def _around(self, cell: Indices) -> Indices:
        """The places in `_order` of the rows that this cell is given."""
        points, (whole, *sparser) = self._points[cell], self._trees
        centre = points.mean(axis=0)
        if self._has_few_axes:
            radius = np.linalg.norm(points - centre, axis=1).max()
            near = [
                whole.query(points, min(NEAREST, whole.n))[1],
                whole.query(centre + radius * self._probes)[1],
            ]
        else:  # Each search is slow there.
            candidates = np.atleast_1d(whole.query(centre, min(CANDIDATES, whole.n))[1])
            own, others = points - centre, self._points[candidates] - centre
            squares = (np.square(own).sum(axis=1) - 2 * others @ own.T).min(axis=1) + np.square(others).sum(
                axis=1
            )
            near = [candidates[np.argsort(squares)[:CHOSEN]]]
        sampled = [tree.query(centre, SAMPLED)[1] for tree in sparser]
        return np.unique(np.concatenate([cell, *near, *sampled], axis=None))

    def _given(self, rows: Indices, alpha: float) -> DenseProcess:
        X, noise = self._X.take(rows).astype(np.float64), alpha / self._weights[rows]
        return DenseProcess.with_jitter(self._engine, X, noise, self._fit_intercept)
