"""The base class of the forms of K."""

from abc import ABC, abstractmethod
from functools import cached_property

import numpy as np

from bigkrr.arrays import Block, Matrix, Vector, spans
from bigkrr.kernels.engine import Engine, finite
from bigkrr.rows.sources import Rows
from bigkrr.solvers.system import Accuracy

TILE_ROWS = 2048


class KernelMatrix(ABC):
    """The Gram matrix of `rows`: a `KernelOperator` that also has a diagonal and columns. Its engine is float64."""

    error_share = 0.0

    def __init__(self, rows: Rows, engine: Engine) -> None:
        self.rows, self.engine = rows, engine

    @abstractmethod
    def matmul(self, V: Matrix, accuracy: Accuracy = "verified") -> Matrix: ...

    @cached_property
    @abstractmethod
    def diagonal(self) -> Vector: ...

    @abstractmethod
    def typical(self) -> tuple[float, float]:
        """The root mean square of all the entries, and the mean of the diagonal."""

    def invalidate(self) -> bool:
        return False

    def error_estimate(self, C: Matrix, products: Matrix) -> Matrix | None:
        return None

    def tighten(self, factor: float, may_give_up: bool = False) -> bool:
        return False

    @cached_property
    def sizes(self) -> Vector:
        entry, mean = self.typical()
        if self.engine.kernel.positive_definite and mean > 0:
            return np.sqrt(np.abs(self.diagonal) * (entry / mean))
        return np.full(len(self.rows), np.sqrt(entry))

    def columns(self, Z: Block) -> Matrix:
        """k(X, Z), for the training rows X."""
        cross = np.empty((len(self.rows), Z.shape[0]))
        for span in spans(len(cross), min(TILE_ROWS, self.rows.block_rows())):
            cross[span] = self.engine.tile(self.rows.read(span), Z)
        return finite(cross)
