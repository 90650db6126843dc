"""The Gaussian process's variance at a row given only its nearest few rows, which costs about one prediction.

It is an upper bound, and can be a loose one. So it only scales intervals whose level held-out errors have set.
"""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np

from bigkrr.arrays import Block, Indices, Matrix, Vector, dense, spans
from bigkrr.kernels.engine import engine_for
from bigkrr.kernels.geometry import Geometry
from bigkrr.kernels.kernel import Kernel
from bigkrr.model.bases import BLOCK_BYTES, Basis, RowBasis
from bigkrr.model.regions import Members, RegionBasis
from bigkrr.rows.sources import MemoryRows, Rows

NEIGHBOURS = 15
ROWS_IN_TILE = 6  # Their small matrices are the diagonal blocks of one tile, which saves calls.
TREE_AXES, TREE_ROWS = (
    6,
    5000,
)  # With no more axes, and more rows, a k-d tree is quicker than all the distances.
HELD_BYTES = 64_000_000
TIE_BREAK = 1e-6  # Moves each row at random, so that rounding does not choose among equally near ones.
JITTER = 1e-10


class NeighbourVariances:
    """Variances given the nearest of some rows, or of those among them that are `kept`."""

    def __init__(
        self, kernel: Kernel, rows: Rows, kept: Indices | None = None, geometry: Geometry | None = None
    ) -> None:
        self._kernel, self._rows = kernel, rows.load() if rows.nbytes <= HELD_BYTES else rows
        self._kept = np.arange(len(rows)) if kept is None else kept
        self._geometry = geometry or Geometry.of(
            kernel, self._rows.take(self._kept[:: 1 + len(self._kept) // 1000])
        )
        points = np.vstack([self._geometry.place(self._rows.read(span), float) for span in rows.spans()])[
            self._kept
        ]
        self._points = points + TIE_BREAK * np.random.default_rng(0).random(points.shape)
        self._half_squares = np.einsum("ij,ij->i", self._points, self._points) / 2

    def __call__(self, Z: Block, noise: Vector) -> Matrix:
        """The variances of the function, as (rows, len(noise))."""
        height = max(BLOCK_BYTES // (8 * (NEIGHBOURS + 1) * (Z.shape[1] + NEIGHBOURS)), 1)
        engine, parts = engine_for(self._kernel, Z.shape[0] * ROWS_IN_TILE * NEIGHBOURS**2), []
        for span in spans(Z.shape[0], height):
            block = dense(Z[span]).astype(np.float64)
            nearest = self._kept[self._nearest(self._geometry.place(block, float))]
            given = dense(self._rows.take(nearest.ravel())).reshape(*nearest.shape, -1)
            joint = np.concatenate([given, block[:, None]], axis=1)
            size = joint.shape[1]
            K = np.empty((len(joint), size, size))
            for few in spans(len(joint), ROWS_IN_TILE):
                X, count = joint[few].reshape(-1, joint.shape[2]), few.stop - few.start
                K[few] = np.einsum("ijik->ijk", engine.tile(X, X).reshape(count, size, count, size))
            parts.append(np.column_stack([_conditional(K, one) for one in noise]))
        return np.vstack(parts)

    def _nearest(self, points: Matrix) -> Indices:
        count = min(NEIGHBOURS, len(self._points))
        if self._tree is not None:
            return self._tree.query(points, count)[1]
        blocks = (
            points[span] for span in spans(len(points), max(BLOCK_BYTES // (16 * len(self._points)), 1))
        )
        distances = (self._half_squares - block @ self._points.T for block in blocks)
        return np.vstack([np.argpartition(own, count - 1)[:, :count] for own in distances])

    @cached_property
    def _tree(self) -> Any:
        if len(self._points) <= TREE_ROWS or self._points.shape[1] > TREE_AXES:
            return None
        from scipy.spatial import KDTree

        return KDTree(self._points, balanced_tree=False, compact_nodes=False)


def _conditional(K: Matrix, noise: float) -> Vector:
    """For each matrix of a stack, the variance of its last value given noisy observations of the others."""
    given, cross, prior = K[:, :-1, :-1], K[:, :-1, -1:], K[:, -1, -1]
    ridge = noise + JITTER * np.einsum("ijj->i", given)
    weights = np.linalg.solve(given + ridge[:, None, None] * np.eye(given.shape[1]), cross)
    return np.maximum(prior - (weights * cross).sum(axis=(1, 2)), 0)


class RegionVariances:
    """Variances given the nearest rows of each row's own region."""

    def __init__(self, basis: RegionBasis) -> None:
        self._basis = basis

    def __call__(self, Z: Block, noise: Vector) -> Matrix:
        regions, variances = self._basis.regions, np.empty((Z.shape[0], len(noise)))
        for region, places in regions.group(Z).items():
            rows = MemoryRows(Members.of(regions.tables.segment(region)[:-1], Z.shape[1]).X)
            local = NeighbourVariances(self._basis.centres.kernel, rows, None, regions.geometry)
            variances[places] = local(Z[places], noise)
        return variances


def variances_for(basis: Basis, kept: Indices | None = None) -> Callable[[Block, Vector], Matrix]:
    """What gives the variances of a fit on rows, centres or regions."""
    if isinstance(basis, RegionBasis):
        return RegionVariances(basis)
    assert isinstance(basis, RowBasis)
    return NeighbourVariances(basis.kernel, basis.rows, kept)
