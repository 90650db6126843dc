"""A kernel on winsorised rows."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from bigkrr.arrays import Block, Matrix, dense
from bigkrr.kernels.mapped import Mapped


@dataclass(frozen=True)
class Clipped(Mapped):
    """`kernel` on rows in which some columns are winsorised. `limits` holds (column, low, high) for each."""

    limits: Any

    def __post_init__(self) -> None:
        object.__setattr__(self, "limits", tuple(map(tuple, self.limits)))

    def map(self, X: Block) -> Block:
        columns, low, high = map(list, zip(*self.limits, strict=True))
        clipped = np.array(dense(X), np.float64)
        clipped[:, columns] = np.clip(clipped[:, columns], low, high)
        return clipped

    def pull(self, X: Matrix, G: Matrix) -> Matrix:
        return G * (self.map(X) == X)
