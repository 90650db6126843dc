"""A dual route that takes over an earlier fit's bequest, and leaves one of its own."""

from abc import abstractmethod
from dataclasses import replace

import numpy as np

from bigkrr.arrays import Indices, Matrix, spans
from bigkrr.model.function import Model
from bigkrr.planning.problem import Built
from bigkrr.progress import logger
from bigkrr.routes.bequests import Bequest, FactorBequest
from bigkrr.routes.dual import DualRoute
from bigkrr.routes.succession import Succession
from bigkrr.solvers.iterative import Goal
from bigkrr.solvers.refinement import MAX_ITER, Hint
from bigkrr.solvers.solution import DualSolution
from bigkrr.solvers.system import System
from bigkrr.storage.folder import Folder

SPARE_ITERATIONS = 10  # An inherited factor gets so many, and twice those of the fit that built it.


class InheritingRoute(DualRoute):
    _has_heir = False
    _inherited: Bequest | None = None
    _products: Matrix | None = None

    def inherit(self, succession: Succession) -> None:
        self._has_heir, self._inherited = True, succession.inherited

    def bequeath(self, succession: Succession, model: Model) -> None:
        if self._products is not None:
            succession.leave(model, self._bequest(model, self._products))

    def _bequest(self, model: Model, products: Matrix) -> Bequest:
        (factor, built), earlier, n_iter = self._factor_bequest(), self._inherited, model.report.n_iter
        if earlier is not None and earlier.factor is not None:
            n_iter = earlier.n_iter
            if factor is None:  # The start needed no step.
                factor, built = earlier.factor, earlier.built
        return Bequest.of(model, self.rows, products, factor, built, n_iter)

    def iterate(
        self, system: System, goal: Goal, unknowns: Matrix | None = None, folder: Folder | None = None
    ) -> DualSolution:
        """An inherited factor is on trial: whatever has made it slow, a new one takes over."""
        earlier, fallbacks, most = self._inherited, self._fallbacks, goal.max_iter or MAX_ITER
        if earlier is None or earlier.factor is None:
            return super().iterate(system, goal, unknowns, folder)
        unknowns = (
            np.zeros(system.right_side.shape) if unknowns is None else unknowns
        )  # A solve works in place.
        trial = replace(goal, max_iter=min(2 * earlier.n_iter + SPARE_ITERATIONS, most))
        first = super().iterate(system, trial, unknowns, folder)
        if first.stop not in ("max_iter", "stagnation") or first.n_iter >= most:
            return first
        logger.info("the earlier preconditioner is slow here, so a new one is built")
        self._inherited, self._fallbacks = None, fallbacks
        self._drop_factor()
        rest = super().iterate(system, replace(goal, max_iter=most - first.n_iter), unknowns, folder)
        history = (*first.history, *((first.n_iter + step, residual) for step, residual in rest.history))
        return replace(rest, n_iter=first.n_iter + rest.n_iter, history=history)

    def _remember(self, solution: DualSolution) -> None:
        self._products = solution.products if self._has_heir else None

    def _hint(self, system: System, U: Matrix) -> Hint | None:
        """The earlier rows' products are known, which leaves the new rows'."""
        if (earlier := self._inherited) is None or not earlier.is_product_of(C := system.lift(U)):
            return super()._hint(system, U)
        new = np.arange(earlier.n_rows, len(C))
        products = (self._exact_rows(C, new[span]) for span in spans(len(new), self.plan.tile_size))
        return Hint(system.residuals(U, np.concatenate([earlier.products, *products])))

    @abstractmethod
    def _factor_bequest(self) -> tuple[FactorBequest | None, Built | None]:
        """The preconditioner, if one was made and is all in memory."""

    @abstractmethod
    def _drop_factor(self) -> None:
        """So that the next solve makes another."""

    @abstractmethod
    def _exact_rows(self, C: Matrix, rows: Indices) -> Matrix:
        """These rows of K @ C."""
