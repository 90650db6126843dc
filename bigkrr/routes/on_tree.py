"""The dual routes whose products go through a tree."""

from contextlib import closing
from functools import cached_property
from typing import TYPE_CHECKING

from bigkrr.arrays import Matrix
from bigkrr.kernels.geometry import Radial
from bigkrr.routes.on_tiles import TiledRoute
from bigkrr.solvers.interfaces import Preconditioner
from bigkrr.solvers.solution import Fallback
from bigkrr.solvers.system import System

if TYPE_CHECKING:  # They load the compiler, which small fits never do.
    from bigkrr.operators.tree.tree_matrix import TreeMatrix
    from bigkrr.operators.vecchia.conditioning import Vecchia


class TreeRoute(TiledRoute):
    """With the low-rank factor, which suits a kernel that is smooth across the whole map."""

    @cached_property
    def operator(self) -> "TreeMatrix":  # type: ignore[override]
        from bigkrr.operators.tree.tree_matrix import TreeMatrix

        matrix = TreeMatrix(
            self.runtime, self._tiled, self._radial, self._points(), self.tol, self.plan.gain, self._seed
        )
        return self.enter_context(matrix)

    @cached_property
    def _radial(self) -> Radial:
        return Radial.of(self.kernel, self.rows.shape[1]).about(self.rows.read())

    def _points(self) -> Matrix:
        return self._radial.points(self.rows.read())

    def _details(self) -> dict[str, object]:
        verified = "all rows" if self.operator.checks_every_row else "sampled rows"
        return {"gram": "recompute" if self.operator.is_given_up else "tree", "verified": verified}


class VecchiaRoute(TreeRoute):
    @cached_property
    def _vecchia(self) -> "Vecchia":
        from bigkrr.operators.vecchia.conditioning import Vecchia

        vecchia = Vecchia(self.runtime, self._points(), self._radial.terms, self.operator.order, self._seed)
        return self.enter_context(closing(vecchia))

    def _preconditioner(self, system: System, taken: Fallback) -> Preconditioner:
        return self._vecchia.for_system(system)
