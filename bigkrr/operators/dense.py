"""K in the driver's memory."""

from functools import cached_property

import numpy as np
from scipy.linalg import lapack

from bigkrr.arrays import Matrix, Vector
from bigkrr.operators.kernel_matrix import KernelMatrix
from bigkrr.operators.tiles.tiled import TiledMatrix
from bigkrr.solvers.interfaces import Accuracy


class DenseMatrix(KernelMatrix):
    def __init__(self, tiled: TiledMatrix) -> None:
        super().__init__(tiled.rows, tiled.engine)
        self.values = np.empty((len(self.rows),) * 2)
        for rows, columns, tile in tiled.each_tile():
            if tile.shape == self.values.shape:
                self.values = tile
            else:
                self.values[rows, columns], self.values[columns, rows] = tile, tile.T

    def matmul(self, V: Matrix, accuracy: Accuracy = "verified") -> Matrix:
        return self.values @ V

    @cached_property
    def diagonal(self) -> Vector:
        return self.values.diagonal()

    def typical(self) -> tuple[float, float]:
        return float(np.linalg.norm(self.values)) / len(self.values), float(self.diagonal.mean())


class DenseFactor:
    """The leading pivoted Cholesky columns of a matrix in memory: a `TallMatrix`."""

    is_rough = False

    def __init__(self, K: Matrix, most_rank: int) -> None:
        triangle, pivots, rank, _ = lapack.dpstrf(K, lower=True)
        self.rank = min(rank, most_rank)
        self._F = np.tril(triangle[:, : self.rank])[np.argsort(pivots)]

    def project(self, V: Matrix) -> Matrix:
        return self._F.T @ V

    def expand(self, C: Matrix) -> Matrix:
        return self._F @ C

    def weighted_products(self, weights: Vector) -> Matrix:
        return self._F.T @ (weights[:, None] * self._F)
