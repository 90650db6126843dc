"""The preconditioners that the dual route can be given. Each keeps its factors from one solve to the next."""

from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from bigkrr.arrays import Vector
from bigkrr.preconditioners.block_vecchia.block_factors import BlockVecchia
from bigkrr.preconditioners.low_rank.pivoted_cholesky import LowRank
from bigkrr.preconditioners.low_rank.woodbury import DenseFactor, Woodbury, with_capped_weights
from bigkrr.preconditioners.ritz import Ritz
from bigkrr.routes.dual.operators import DenseOperator, TreeOperator, Workspace
from bigkrr.solvers.solution import Fallback
from bigkrr.solvers.system import Preconditioner, System

if TYPE_CHECKING:  # It loads the compiler, which small fits never do.
    from bigkrr.preconditioners.tree_vecchia.tree_factors import TreeVecchia

DENSE_CORE_SIZE = 1024  # Products with a matrix in memory are too cheap to be worth a larger preconditioner.


class Need(NamedTuple):
    """What a preconditioner has to serve, besides the system at hand."""

    fallbacks: Fallback  # Those that the solve has taken.
    weights: Vector  # The rows' weights by which pivots are drawn.
    alpha: float  # The least penalty of all the systems that are being solved.


class PreconditionerSource(Protocol):
    def for_system(self, system: System, need: Need) -> Preconditioner: ...


@dataclass
class DenseLowRankSource:
    """A pivoted Cholesky factor of a dense K, for a system that couples outputs and is too large to factorise."""

    workspace: Workspace
    operator: DenseOperator
    _factor: DenseFactor | None = None

    def for_system(self, system: System, need: Need) -> Preconditioner:
        n = len(self.workspace.rows)
        most = min(DENSE_CORE_SIZE, n + 100) // (len(system.right_side) // n)
        self._factor = self._factor or DenseFactor(self.operator.matrix.values, most)
        return Woodbury(self._factor, system)


@dataclass
class LowRankSource:
    """A randomly pivoted Cholesky factor on the workers; or Ritz pairs, once K has proved indefinite."""

    workspace: Workspace
    operator: Any

    @cached_property
    def low_rank(self) -> LowRank:
        space, plan = self.workspace, self.workspace.plan
        assert plan.growth is not None
        ranks = plan.rank, plan.max_rank
        low_rank = LowRank(space.runtime, space.tiles, space.place, space.seed, ranks, plan.growth.next_width)
        return space.enter_context(closing(low_rank))

    def for_system(self, system: System, need: Need) -> Preconditioner:
        space = self.workspace
        if Fallback.INDEFINITE not in need.fallbacks:
            factor = self.low_rank.factor(need.weights, need.alpha, Fallback.PRECISE_FACTOR in need.fallbacks)
            return with_capped_weights(partial(Woodbury, factor), system, space.plan.typical_entries[1])
        self.low_rank.close()
        space.runtime.progress.report("preconditioning")
        return Ritz(space.tiles, system, space.plan.rank_if_indefinite, space.seed)


class BlockVecchiaSource:
    """A block Vecchia factor. A solve that stalls with it goes on with the low-rank factor."""

    def __init__(self, workspace: Workspace, operator: Any) -> None:
        self.workspace, self._reserve = workspace, LowRankSource(workspace, operator)

    @cached_property
    def _factors(self) -> BlockVecchia:
        space = self.workspace
        factors = BlockVecchia(
            space.runtime, space.rows, space.tiles.engine, space.plan.vecchia_shape, space.seed
        )
        return space.enter_context(closing(factors))

    def for_system(self, system: System, need: Need) -> Preconditioner:
        if need.fallbacks & (Fallback.INDEFINITE | Fallback.PRECISE_FACTOR):
            self._factors.close()
            return self._reserve.for_system(system, need)
        typical_diagonal = self.workspace.plan.typical_entries[1]
        return with_capped_weights(self._factors.for_system, system, typical_diagonal)


@dataclass
class TreeVecchiaSource:
    """A Vecchia factor on the points of a tree."""

    workspace: Workspace
    operator: TreeOperator

    @cached_property
    def _factors(self) -> "TreeVecchia":
        from bigkrr.preconditioners.tree_vecchia.tree_factors import TreeVecchia

        return self.workspace.enter_context(closing(TreeVecchia(self.operator.space)))

    def for_system(self, system: System, need: Need) -> Preconditioner:
        return self._factors.for_system(system)


# Each is given the workspace and the route's operator.
PRECONDITIONERS: dict[str, Callable[[Workspace, Any], PreconditionerSource]] = {
    "dense": DenseLowRankSource,
    "low_rank": LowRankSource,
    "block_vecchia": BlockVecchiaSource,
    "tree_vecchia": TreeVecchiaSource,
}
