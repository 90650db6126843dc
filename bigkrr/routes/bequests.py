"""What a fit leaves in this process for a warm start on its rows and some more. It only ever saves time."""

from dataclasses import dataclass, replace
from functools import cached_property
from operator import methodcaller
from typing import Any, Protocol

import numpy as np

from bigkrr.arrays import Matrix, Vector, column_norms, spans
from bigkrr.kernels.kernel import Kernel
from bigkrr.kernels.registry import is_builtin
from bigkrr.model.function import DualRecord, Model, Owner
from bigkrr.operators.tiles.lasting import TilesBequest
from bigkrr.planning.problem import Built, Demand, Found
from bigkrr.routes.preparation import Prepared
from bigkrr.routes.session import Session
from bigkrr.routes.warm_starts import checksum
from bigkrr.rows.sources import Rows
from bigkrr.runtime.shelf import IN_CASE, ON_REQUEST, SHELVES, Parts, Shelved

MOST_GROWTH = 1.05  # Past this, adding the rows to a factor costs about as much as a new one.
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


class Succession:
    """One fit's place between an earlier fit and a later one."""

    def __init__(self, session: Session, kernel: Kernel, is_repeated: bool) -> None:
        """A fit `is_repeated` if later ones are known to start from it."""
        settings = session.settings
        # Workers' memory is theirs again after a fit, a limit covers the next fit too, and a work directory must
        # hold all that a solve needs to resume.
        is_barred = any(
            one is not None for one in (session.client, settings.budget.memory_limit, settings.workdir)
        )
        is_barred |= not is_builtin(kernel)  # Another may change, and still be equal to itself.
        self._session, self._kernel = session, kernel
        self._shelf = None if is_barred else ON_REQUEST if is_repeated else IN_CASE
        self._passes_factor = settings.rank is None
        self._invests = is_repeated and self._passes_factor
        self._leaves_tiles = is_repeated  # They are too large to keep in case.
        self._earlier_tiles: Parts = {}
        self.inherited: Bequest | None = None

    @property
    def is_possible(self) -> bool:
        return self._shelf is not None

    def follow(self, start: Model, data: Prepared, alphas: Vector) -> None:
        """Inherit as much as is still there, and may serve these rows and penalties."""
        n_earlier, n_rows = start.report.n_samples, len(data.X)
        is_near = isinstance(start.record, DualRecord) and n_earlier <= n_rows <= MOST_GROWTH * n_earlier
        is_near = is_near and self.is_possible and is_builtin(start.kernel) and start.kernel == self._kernel
        found: Bequest | None = left_by(start) if is_near else None
        if found is not None:
            data.settle(self._kernel, self._session.resources(), may_write=True)
            is_near = found.comes_first_in(data.rows_for(self._kernel))
        # The next fit is likely to differ as much.
        self._leaves_tiles &= is_near
        self._invests &= is_near and np.array_equal(start.alphas, alphas)
        if found is not None and is_near:
            is_useful = (
                self._passes_factor and found.factor is not None and found.factor.suits(n_rows, alphas)
            )
            self._earlier_tiles = found.tile_parts
            found = found.with_tiles(found.tiles and found.tiles.valid_for(n_rows))
            self.inherited = found if is_useful else found.without_factor()

    def demand(self, alphas: Vector) -> Demand:
        demand, earlier = Demand(alphas), self.inherited
        if earlier is not None:
            tiles = earlier.tiles
            found = None if tiles is None else Found(tiles.tile_size, tiles.dtype, len(tiles.tiles))
            demand = demand._replace(built=earlier.built, found=found)
        if self._shelf is None or not self._leaves_tiles:
            return demand
        room = self._shelf.room()
        return demand._replace(lasting_bytes=room * self._invests, tile_room=self._tile_room(room))

    def keep(self, owner: Owner, value: Shelved) -> None:
        """Whole, or not at all."""
        if self._shelf is not None:
            self._shelf.put(owner, value, self._shelf.room(value))

    def leave(self, model: Model, bequest: Bequest) -> None:
        """As much of it as there is room for."""
        if self._shelf is not None:
            room = self._shelf.room(bequest)
            if not (self._passes_factor and bequest.nbytes <= room):
                bequest = bequest.without_factor()
            tiles = bequest.tiles and bequest.tiles.within(self._tile_room(room) - bequest.nbytes)
            self._shelf.put(model.record, bequest.with_tiles(tiles), room)

    def _tile_room(self, room: int) -> int:
        """Only the earlier fit's tiles give way. Models that take turns would each drop the next one's."""
        if self._shelf is None or not self._leaves_tiles:
            return 0
        taken = sum(size for part, size in self._shelf.parts().items() if part not in self._earlier_tiles)
        return max(room - taken, 0)


def left_by(model: Model) -> Any:
    """The bequest of its kind of fit, or `None`."""
    return next(filter(None, (shelf.find(methodcaller("is_from", model)) for shelf in SHELVES)), None)


def _checksum(X: Rows, n_rows: int, block_rows: int) -> int:
    return checksum(map(X.read, spans(n_rows, block_rows)))
