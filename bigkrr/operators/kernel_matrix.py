"""The base class of the forms of K."""

from abc import ABC, abstractmethod
from functools import cached_property

import numpy as np

from bigkrr.arrays import Matrix, Vector, compact
from bigkrr.kernels.engine import Engine
from bigkrr.rows.sources import Rows
from bigkrr.solvers.system import Accuracy


class KernelMatrix(ABC):
    """The Gram matrix of `rows`: a `KernelOperator` that also has a diagonal. Its engine is float64.

    The rows may be mapped already, with the engine's kernel the one inside the maps. So neither serves new rows.
    """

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
            return np.broadcast_to(np.sqrt(np.abs(compact(self.diagonal)) * (entry / mean)), len(self.rows))
        return np.full(len(self.rows), np.sqrt(entry))
