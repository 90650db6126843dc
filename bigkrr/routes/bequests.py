"""What a fit leaves in this process for a warm start on its rows and some more. It only ever saves time."""

from dataclasses import dataclass, replace
from functools import cached_property
from operator import methodcaller
from typing import Any, Protocol

import numpy as np

from bigkrr.arrays import Matrix, Vector, column_norms, spans
from bigkrr.kernels.kernel import Kernel
from bigkrr.model.function import DualRecord, Model
from bigkrr.operators.tiles.lasting import TilesBequest
from bigkrr.planning.problem import Built
from bigkrr.rows.guarding import checksum
from bigkrr.rows.sources import Rows
from bigkrr.runtime.shelf import SHELVES, Parts

SAME = 1e-13  # Coefficients that differ by rounding alone.


class FactorBequest(Protocol):
    """A preconditioner for the first rows."""

    @property
    def nbytes(self) -> int: ...

    def suits(self, n_rows: int, alphas: Vector) -> bool: ...


@dataclass(frozen=True)
class Bequest:
    """That of a dual fit."""

    kernel: Kernel
    block_rows: int
    checksum: int  # Of the rows, in such blocks.
    coefficients: Matrix
    products: Matrix  # K times those.
    factor: FactorBequest | None
    built: Built | None  # The factor, as the planner sees it.
    n_iter: int  # Of the fit that built it.
    tiles: TilesBequest | None = None

    @classmethod
    def of(
        cls,
        model: Model,
        X: Rows,
        products: Matrix,
        factor: FactorBequest | None,
        built: Built | None,
        n_iter: int,
    ) -> "Bequest":
        assert model.record.dual_coef is not None
        total = _checksum(X, len(X), X.block_rows())
        return cls(
            model.kernel, X.block_rows(), total, model.record.dual_coef, products, factor, built, n_iter
        )

    @property
    def n_rows(self) -> int:
        return len(self.products)

    @property
    def nbytes(self) -> int:
        """Without the tiles."""
        return self.products.nbytes + (0 if self.factor is None else self.factor.nbytes)

    @cached_property
    def parts(self) -> Parts:
        return {id(self.products): self.nbytes} | self.tile_parts

    @property
    def tile_parts(self) -> Parts:
        return {} if self.tiles is None else {id(tile): tile.nbytes for tile in self.tiles.tiles.values()}

    def lighter(self) -> "Bequest":
        return self.with_tiles(None)

    def with_tiles(self, tiles: TilesBequest | None) -> "Bequest":
        return replace(self, tiles=tiles if tiles is not None and tiles.tiles else None)

    def without_factor(self) -> "Bequest":
        return replace(self, factor=None, built=None)

    def is_from(self, model: Model) -> bool:
        """Or from a copy of it."""
        return (
            isinstance(model.record, DualRecord)
            and np.array_equal(self.coefficients, model.record.dual_coef)
            and self.kernel == model.kernel
        )

    def comes_first_in(self, X: Rows) -> bool:
        return self.checksum == _checksum(X, self.n_rows, self.block_rows)

    def is_product_of(self, C: Matrix) -> bool:
        """Whether these are its coefficients, and then zeros."""
        if C.shape[1] != self.coefficients.shape[1]:
            return False
        gap = column_norms(np.vstack([C[: self.n_rows] - self.coefficients, C[self.n_rows :]]))
        return bool((gap <= SAME * column_norms(C)).all())


def left_by(model: Model) -> Any:
    """The bequest of its kind of fit, or `None`."""
    return next(filter(None, (shelf.find(methodcaller("is_from", model)) for shelf in SHELVES)), None)


def _checksum(X: Rows, n_rows: int, block_rows: int) -> int:
    return checksum(map(X.read, spans(n_rows, block_rows)))
