"""The dual routes that compute every entry of K: a direct solve, and an iterative one over the workers' tiles."""

from contextlib import AbstractContextManager, closing, nullcontext
from functools import cached_property, partial
from typing import Any

import numpy as np

from bigkrr.arrays import Matrix, Vector, spans
from bigkrr.kernels.engine import Engine
from bigkrr.model.function import Model
from bigkrr.operators.dense import DenseFactor, DenseMatrix
from bigkrr.operators.low_rank.growing import LowRank
from bigkrr.operators.tiles.sampled import SampledTiles
from bigkrr.operators.tiles.tiled import TiledMatrix
from bigkrr.preconditioners.ritz import Ritz
from bigkrr.preconditioners.woodbury import Woodbury, with_capped_weights
from bigkrr.routes.dual import DualRoute
from bigkrr.routes.layouts import keep_layout
from bigkrr.rows.blocks import Partition, RowBlocks
from bigkrr.rows.sources import Rows
from bigkrr.runtime.blas import blas_for, single_threaded_blas
from bigkrr.solvers.direct import EIGEN_ALPHAS, Factorisations, solve_directly
from bigkrr.solvers.interfaces import Preconditioner, TallMatrix
from bigkrr.solvers.iterative import Goal
from bigkrr.solvers.solution import DualSolution, Fallback
from bigkrr.solvers.system import RidgeSystem, System

THREADED_ROWS = 3000
DENSE_CORE_SIZE = 1024  # Products with a matrix in memory are too cheap to be worth a larger preconditioner.


class _OnTiles(DualRoute):
    @cached_property
    def _tiled(self) -> TiledMatrix:
        plan, place = self.plan, None
        if self._place is not None:
            keep_layout(self._place, plan)
            place = self._place / f"gram-{plan.tile_size}-{plan.tile_dtype}"
        blocks = RowBlocks(self.rows, Partition.even(plan.n_samples, plan.tile_size), plan.by_columns)
        engine = Engine(self.kernel, np.dtype(plan.tile_dtype), plan.compiled, plan.reach)
        make = partial(SampledTiles, self._seed) if plan.is_sampled else TiledMatrix
        matrix = make(
            self.runtime, blocks, engine, place, plan.stored_tiles, plan.typical_entries, plan.held_tiles
        )
        return self.enter_context(closing(matrix))

    def _details(self) -> dict[str, Any]:
        tiled = self._tiled
        verified = "all rows" if tiled.checks_every_row else "sampled rows"
        return {
            "tiles_computed": tiled.tiles_computed,
            "tiles_reused": tiled.tiles_reused,
            "verified": verified,
        }


class DirectRoute(_OnTiles):
    is_iterative = False
    _factor: DenseFactor | None = None

    @cached_property
    def operator(self) -> DenseMatrix:  # type: ignore[override]
        return DenseMatrix(self._tiled)

    def solve(
        self, system: RidgeSystem, start: Matrix | None = None, goal: Goal | None = None, is_kept: bool = True
    ) -> DualSolution:
        operator = self.operator
        self.progress.report("factorising")
        with blas_for(len(self.rows)):
            solution = solve_directly(system, operator, self._inverses, (goal or self.goal).tol)
        if not (self._inverses.has_failed and self._tiled.tiles_reused and self._tiled.distrust()):
            return solution
        del operator, self.operator, self._inverses
        return self.solve(system, start, goal)

    def fit_targets(self, Y: Rows, alphas: Vector, width: int, start: Model | None = None) -> Model:
        n_factors = sum(len(np.unique(alphas[span])) for span in spans(len(alphas), width))
        self._inverses.prefers_eigenvalues = len(np.unique(alphas)) > 1 and n_factors > EIGEN_ALPHAS
        return super().fit_targets(Y, alphas, width)

    def blas_for_many_solves(self, n_targets: int = 1) -> AbstractContextManager[None]:
        return nullcontext() if len(self.rows) + 4 * n_targets > THREADED_ROWS else single_threaded_blas()

    @cached_property
    def _inverses(self) -> Factorisations:
        return Factorisations(
            self.operator.values,
            self.operator.sizes,
            self.kernel.positive_definite,
            partial(self.progress.wait, "finding the eigenvalues"),
        )

    def _preconditioner(self, system: System, taken: Fallback) -> Preconditioner:
        """For a system that couples several outputs, which is too large to factorise."""
        n = len(self.rows)
        most = min(DENSE_CORE_SIZE, n + 100) // (len(system.right_side) // n)
        self._factor = self._factor or DenseFactor(self.operator.values, most)
        return Woodbury(self._factor, system)


class TiledRoute(_OnTiles):
    @cached_property
    def operator(self) -> TiledMatrix:  # type: ignore[override]
        return self._tiled

    @cached_property
    def _low_rank(self) -> LowRank:
        plan = self.plan
        low_rank = LowRank(
            self.runtime, self._tiled, self._place, self._seed, (plan.rank, plan.max_rank), plan.next_width
        )
        return self.enter_context(closing(low_rank))

    def precise_factor(self, weights: Vector, alpha: float) -> TallMatrix:
        return self._low_rank.factor(weights, alpha, is_precise=True)

    def _preconditioner(self, system: System, taken: Fallback) -> Preconditioner:
        if Fallback.INDEFINITE not in taken:
            assert self._weights is not None
            is_precise = Fallback.PRECISE_FACTOR in taken
            factor = self._low_rank.factor(self._weights, self._alpha, is_precise)
            return with_capped_weights(partial(Woodbury, factor), system, self.plan.typical_entries[1])
        self._low_rank.close()
        self.progress.report("preconditioning")
        return Ritz(self._tiled, system, self.plan.rank_if_indefinite, self._seed)
