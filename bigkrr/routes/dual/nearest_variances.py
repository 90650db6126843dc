"""Variances given only nearby rows. Fewer rows never tell more, so each is an upper bound.

The training rows are cut into cells. A new row belongs to the cell of its nearest one, whatever rows come with it.
A cell's factor has its own rows, those around them, and the nearest of ever sparser samples, which reach across gaps.
Where the kernel is too smooth for that, `Fitc` gives lower variances.

These stand for the posterior's own values. `model/neighbours.py` is far cheaper, but bounds nothing.
"""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
from scipy.linalg import lapack
from scipy.spatial import KDTree

from bigkrr.arrays import Block, Indices, Matrix, Vector, column_dots, ratio, spans
from bigkrr.kernels.engine import Engine, finite
from bigkrr.kernels.geometry import Geometry, bisect
from bigkrr.progress import Progress
from bigkrr.routes.posterior import BLOCK_ROWS, RESOLUTION, DenseProcess
from bigkrr.rows.sources import Rows
from bigkrr.runtime.blas import allowed_threads, single_threaded_blas
from bigkrr.solvers.nogil_lapack import cholesky_in_place, solve_lower_in_place

FEW_AXES = 3
CELL_ROWS = 128, 256  # At most: with few axes, and with more.
NEAREST = 12  # For each row of a cell with few axes.
PROBES = 128  # Points around such a cell, whose nearest rows it is given too.
# With more axes: the rows around a cell's centre, and those of them that are nearest to its own.
CANDIDATES, CHOSEN = 2000, 680
THINNING, SAMPLES, SAMPLED = 4, 6, 48  # The last is what a cell takes from each sample.
TRIED_ROWS, FURTHER_ROWS = 8, 2000
NEAREST_ROW_BYTES = 70  # For each training row, besides its coordinates.

RANDOM_CANDIDATES, OUTER_CANDIDATES = 2000, 700  # The rows among which FITC's landmarks are chosen.
MOST_ROWS, OUTER_ROWS = 50_000, 5000  # That FITC is given. Leaving out others can only raise a variance.
LEAST_PIVOT = 1e-11  # Of the largest.
UNEXPLAINED = 0.1  # Of the noise, at a typical row.
FITC_BYTES = 4 * 8 * (RANDOM_CANDIDATES + OUTER_CANDIDATES) ** 2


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

    def fitc(self, alpha: float) -> "Fitc | None":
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


@dataclass(frozen=True)
class Fitc:
    """Variances for a kernel so smooth that a few landmarks explain it to well below the noise.

    They are those of the FITC approximation (Snelson and Ghahramani), which counts what is unexplained as more noise.
    """

    engine: Engine
    landmarks: Block
    whitener: Matrix  # The Cholesky factor of the landmarks' Gram matrix.
    fit_intercept: bool
    root: Matrix  # That of the precision of the features' coefficients, the intercept's first.

    @classmethod
    def of(
        cls, engine: Engine, X: Rows, noise: Vector, order: Indices, outer: Indices, fit_intercept: bool
    ) -> "Fitc | None":
        """Choose landmarks and factorise. Returns `None` if the kernel is too rough.

        `order` lists the rows at random, and `outer` from the outside in.
        """
        rows = X.take(np.union1d(order[-RANDOM_CANDIDATES:], outer[:OUTER_CANDIDATES])).astype(np.float64)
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
        """The features of Z, as a column for each row, and the variance that they leave unexplained."""
        features = solve_lower_in_place(self.whitener, self.engine.tile(Z, self.landmarks).T)
        rest = np.maximum(self.engine.kernel.diagonal(Z) - column_dots(features, features), 0)
        return np.vstack([np.full(len(rest), float(self.fit_intercept)), features]), rest
