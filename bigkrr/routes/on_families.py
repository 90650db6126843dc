"""The dual route over tiles whose preconditioner conditions families of rows on their neighbours."""

from contextlib import closing
from functools import cached_property, partial

from bigkrr.operators.families.inverting import FamilyInverter
from bigkrr.preconditioners.vecchia import from_inverses
from bigkrr.preconditioners.woodbury import with_capped_weights
from bigkrr.routes.on_tiles import TiledRoute
from bigkrr.solvers.interfaces import Preconditioner
from bigkrr.solvers.solution import Fallback
from bigkrr.solvers.system import System


class FamiliesRoute(TiledRoute):
    """A solve that stalls with it goes on with the low-rank factor."""

    @cached_property
    def _inverter(self) -> FamilyInverter:
        inverter = FamilyInverter(self.runtime, self.rows, self._tiled.engine, self.plan.families, self._seed)
        return self.enter_context(closing(inverter))

    def _preconditioner(self, system: System, taken: Fallback) -> Preconditioner:
        if taken & (Fallback.INDEFINITE | Fallback.PRECISE_FACTOR):
            self._inverter.close()
            return super()._preconditioner(system, taken)
        return with_capped_weights(
            partial(from_inverses, self._inverter), system, self.plan.typical_entries[1]
        )
