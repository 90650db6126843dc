"""An approximation of the Gaussian process's variance that costs about as much as a prediction.

It conditions on a row's nearest few rows, for the short scales. For the long ones it conditions on some random
landmarks, whose noise is so low that they stand for all the rows. It only scales intervals that have been calibrated.

Saved calibrations hold scores in units of these deviations, so a change here would alter their intervals. For a bound
on the posterior's variance, which takes hundreds of rows and SciPy, see `routes/dual/nearest_variances.py`.
"""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import numpy as np

from bigkrr.arrays import Block, Indices, Matrix, Vector, dense, spans
from bigkrr.kernels.engine import engine_for
from bigkrr.kernels.geometry import Geometry
from bigkrr.kernels.kernel import Kernel
from bigkrr.model.bases import BLOCK_BYTES, Basis, RowBasis
from bigkrr.model.regions import Members, RegionBasis
from bigkrr.rows.sources import Rows

NEIGHBOURS = 15
LANDMARKS, LANDMARK_SHARE = 96, 0.25
ROWS_IN_TILE = 6  # Their small matrices are the diagonal blocks of one tile, which saves calls.
TREE_AXES, TREE_ROWS = 6, 5000  # With fewer axes and more rows, a k-d tree finds the neighbours.
HELD_BYTES = 64_000_000
TIE_BREAK = 1e-6  # Moves each row at random, so that rounding does not choose among equally near ones.
JITTER = 1e-10


class NearestSearch:
    """Finds the nearest of some points."""

    def __init__(self, points: Matrix) -> None:
        self._points = points + TIE_BREAK * np.random.default_rng(0).random(points.shape)
        self._half_squares = np.einsum("ij,ij->i", self._points, self._points) / 2

    def __call__(self, points: Matrix) -> Indices:
        count, height = min(NEIGHBOURS, len(self._points)), max(BLOCK_BYTES // (16 * len(self._points)), 1)
        if self._tree is not None:
            return self._tree.query(points, count)[1]
        distances = (
            self._half_squares - points[span] @ self._points.T for span in spans(len(points), height)
        )
        return np.concatenate([np.argpartition(own, count - 1)[:, :count] for own in distances])

    @cached_property
    def _tree(self) -> Any:
        if len(self._points) <= TREE_ROWS or self._points.shape[1] > TREE_AXES:
            return None
        from scipy.spatial import KDTree

        return KDTree(self._points, balanced_tree=False, compact_nodes=False)


class LocalProcess:
    """The process given some landmarks among `n_rows` training rows, and then a few rows for each new one."""

    def __init__(self, kernel: Kernel, landmarks: Matrix, n_rows: int) -> None:
        self._kernel, self._landmarks, self._share = kernel, landmarks, len(landmarks) / n_rows
        self._spectrum, self._axes = np.linalg.eigh(engine_for(kernel).tile(landmarks, landmarks))
        self._spectrum = np.maximum(self._spectrum, JITTER * self._spectrum[-1])

    def variances(self, Z: Block, neighbours: Callable[[Matrix], Block], noise: Vector) -> Matrix:
        """The function's variances, as (rows, len(noise)). `neighbours` gives as many rows for each of a block."""
        width = (NEIGHBOURS + 1) * (Z.shape[1] + 3 * LANDMARKS)
        engine, parts = engine_for(self._kernel, Z.shape[0] * width), []
        for span in spans(Z.shape[0], max(BLOCK_BYTES // (8 * width), 1)):
            block = dense(Z[span]).astype(np.float64)
            given = dense(neighbours(block)).reshape(len(block), -1, block.shape[1])
            joint, size = np.concatenate([given, block[:, None]], axis=1), given.shape[1] + 1
            K, X = np.empty((len(block), size, size)), joint.reshape(-1, block.shape[1])
            for few in spans(len(block), ROWS_IN_TILE):
                own, count = X[few.start * size : few.stop * size], few.stop - few.start
                K[few] = np.einsum("ijik->ijk", engine.tile(own, own).reshape(count, size, count, size))
            features = (engine.tile(X, self._landmarks) @ self._axes).reshape(len(block), size, -1)
            parts.append(np.transpose([self._conditional(K, features, one) for one in noise]))
        return np.concatenate(parts)

    def _conditional(self, K: Matrix, features: Matrix, noise: float) -> Vector:
        """For each matrix of a stack, the variance of its last value, given the landmarks and the other values."""
        ridge = (noise + JITTER * np.einsum("ijj->i", K))[:, None, None] * np.eye(K.shape[1] - 1)
        K = K - (features / (self._spectrum + noise * self._share)) @ features.mT
        cross = K[:, :-1, -1:]
        return np.maximum(
            K[:, -1, -1] - (cross.mT @ np.linalg.solve(K[:, :-1, :-1] + ridge, cross))[:, 0, 0], 0
        )


class RowVariances:
    """The variances of a fit on these rows or centres, or on those of them that are `kept`."""

    def __init__(self, kernel: Kernel, rows: Rows, kept: Indices | None = None) -> None:
        self._rows = rows = rows.load() if rows.nbytes <= HELD_BYTES else rows
        self._kept = kept = np.arange(len(rows)) if kept is None else kept
        sample = rows.take(np.random.default_rng(0).choice(kept, min(len(kept), 1000), replace=False))
        self._geometry = geometry = Geometry.of(kernel, sample)
        self._nearest = NearestSearch(
            np.vstack([geometry.place(rows.read(s), float) for s in rows.spans()])[kept]
        )
        landmarks = dense(sample[: min(LANDMARKS, 1 + int(LANDMARK_SHARE * len(kept)))]).astype(np.float64)
        self._process = LocalProcess(kernel, landmarks, len(kept))

    def __call__(self, Z: Block, noise: Vector) -> Matrix:
        return self._process.variances(Z, self._neighbours, noise)

    def _neighbours(self, Z: Matrix) -> Block:
        return self._rows.take(self._kept[self._nearest(self._geometry.place(Z, float))].ravel())


class RegionVariances:
    """The variances of a fit by regions. Neighbours are from a row's own region, and landmarks from the trend."""

    def __init__(self, basis: RegionBasis) -> None:
        self._regions, landmarks = basis.regions, basis.centres.rows.read(slice(0, LANDMARKS))
        self._process = LocalProcess(basis.centres.kernel, landmarks, len(landmarks))

    def __call__(self, Z: Block, noise: Vector) -> Matrix:
        regions, variances = self._regions, np.empty((Z.shape[0], len(noise)))
        for region, places in regions.group(Z).items():
            X = Members.of(regions.tables.segment(region)[:-1], Z.shape[1]).X
            nearest = NearestSearch(regions.geometry.place(X, float))
            variances[places] = self._process.variances(
                Z[places], partial(self._neighbours, X, nearest), noise
            )
        return variances

    def _neighbours(self, X: Matrix, nearest: NearestSearch, Z: Matrix) -> Matrix:
        return X[nearest(self._regions.geometry.place(Z, float))]


def variances_for(basis: Basis, kept: Indices | None = None) -> Callable[[Block, Vector], Matrix]:
    """What gives the variances of a fit on rows, centres or regions."""
    if isinstance(basis, RegionBasis):
        return RegionVariances(basis)
    assert isinstance(basis, RowBasis)
    return RowVariances(basis.kernel, basis.rows, kept)
