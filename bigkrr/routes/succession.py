"""What a fit takes from an earlier one, what it invests for a later one, and how much it may leave."""

import numpy as np

from bigkrr.arrays import Vector
from bigkrr.kernels.kernel import Kernel
from bigkrr.kernels.registry import is_builtin
from bigkrr.model.function import DualRecord, Model, Owner
from bigkrr.planning.problem import Demand, Found
from bigkrr.routes.bequests import Bequest, left_by
from bigkrr.routes.preparation import Prepared
from bigkrr.routes.session import Session
from bigkrr.runtime.shelf import IN_CASE, ON_REQUEST, Parts, Shelved

MOST_GROWTH = 1.05  # Past this, adding the rows to a factor costs about as much as a new one.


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
        self._is_repeated, self._keeps_alphas = is_repeated, True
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
        self._is_repeated &= is_near
        self._keeps_alphas = np.array_equal(start.alphas, alphas)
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
        if self._shelf is None or not self._is_repeated:
            return demand
        room = self._shelf.room()
        factor_room = room if self._passes_factor and self._keeps_alphas else 0
        return demand._replace(lasting_bytes=factor_room, tile_room=self._tile_room(room))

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
        if self._shelf is None or not self._is_repeated:
            return 0  # They are too large to keep in case.
        taken = sum(size for part, size in self._shelf.parts().items() if part not in self._earlier_tiles)
        return max(room - taken, 0)
