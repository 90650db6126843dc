"""The dual route over tiles whose preconditioner conditions families of rows on their neighbours."""

from contextlib import closing
from functools import cached_property, partial

from bigkrr.operators.families.factors import FamiliesBequest
from bigkrr.operators.families.inverting import FamilyInverter
from bigkrr.planning.problem import Built
from bigkrr.routes.bequests import FactorBequest
from bigkrr.routes.on_tiles import TiledRoute
from bigkrr.solvers.capping import with_capped_weights
from bigkrr.solvers.interfaces import Preconditioner
from bigkrr.solvers.solution import Fallback
from bigkrr.solvers.system import System
from bigkrr.solvers.weighted_inverses import from_inverses


class FamiliesRoute(TiledRoute):
    """A solve that stalls with it goes on with the low-rank factor."""

    @cached_property
    def _inverter(self) -> FamilyInverter:
        shape, left = self.plan.families, self._inherited and self._inherited.factor
        earlier = left if isinstance(left, FamiliesBequest) and left.shape == shape else None
        inverter = FamilyInverter(self.runtime, self.rows, self._tiled.engine, shape, self._seed, earlier)
        return self.enter_context(closing(inverter))

    def _factor_bequest(self) -> tuple[FactorBequest | None, Built | None]:
        if "_inverter" not in vars(self) or (factor := self._inverter.bequest()) is None:
            return super()._factor_bequest()
        return factor, Built(self.plan.tile_size, 0, factor.shape)

    def _drop_factor(self) -> None:
        if (inverter := vars(self).pop("_inverter", None)) is not None:
            inverter.close()
        super()._drop_factor()

    def _preconditioner(self, system: System, taken: Fallback) -> Preconditioner:
        if taken & (Fallback.INDEFINITE | Fallback.PRECISE_FACTOR):
            self._inverter.close()
            return super()._preconditioner(system, taken)
        return with_capped_weights(
            partial(from_inverses, self._inverter), system, self.plan.typical_entries[1]
        )
