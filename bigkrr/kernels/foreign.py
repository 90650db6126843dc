"""Kernels that scikit-learn's users bring: a matrix, a function of two rows, a Gaussian-process kernel."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from bigkrr.arrays import Block, Matrix, Vector
from bigkrr.kernels.kernel import Kernel
from bigkrr.kernels.metrics import dense


@dataclass(frozen=True)
class Precomputed(Kernel):
    """Looks values up. A training row carries its own number in its last column."""

    def __call__(self, X: Block, Z: Block) -> Matrix:
        return np.asarray(dense(X)[:, Z[:, -1].astype(np.intp)], np.float64)

    def diagonal(self, X: Block) -> Vector:
        return X[np.arange(len(X)), X[:, -1].astype(np.intp)]


@dataclass(frozen=True)
class Pairwise(Kernel):
    """Anything that `sklearn.metrics.pairwise_kernels` can call."""

    function: Callable[..., Any]
    parameters: Mapping[str, Any]

    def __call__(self, X: Block, Z: Block) -> Matrix:
        from sklearn.metrics.pairwise import pairwise_kernels

        return pairwise_kernels(X, Z, metric=self.function, **self.parameters)
