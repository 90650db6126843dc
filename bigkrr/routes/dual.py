"""What the dual routes share: one coefficient for each row, from an operator and a preconditioner."""

import math
from abc import abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from bigkrr.arrays import Matrix, Vector, column_dots, column_norms, compact, dense, ratio, spans
from bigkrr.kernels.builtin import Linear
from bigkrr.kernels.features import FeatureMap
from bigkrr.kernels.kernel import Kernel
from bigkrr.model.bases import Basis, FeatureBasis, RowBasis
from bigkrr.model.function import DualRecord, Model
from bigkrr.operators.cancellation import with_cancellation
from bigkrr.operators.kernel_matrix import KernelMatrix
from bigkrr.planning.problem import Plan
from bigkrr.routes.checkpoints import State, checkpoints
from bigkrr.routes.preparation import Prepared
from bigkrr.routes.route import Route, history_of
from bigkrr.routes.session import Session
from bigkrr.routes.warm_starts import starting_coefficients
from bigkrr.rows.sources import Rows
from bigkrr.rows.views import column_batches
from bigkrr.runtime.blas import single_threaded_blas
from bigkrr.runtime.places import Place
from bigkrr.solvers import iterative
from bigkrr.solvers.interfaces import Preconditioner
from bigkrr.solvers.iterative import Goal
from bigkrr.solvers.refinement import CLEAR, ROUGH_GAIN, Hint, Iterate
from bigkrr.solvers.solution import DualSolution, Fallback, verdict
from bigkrr.solvers.system import RidgeSystem, System
from bigkrr.storage.chunks import fingerprint
from bigkrr.storage.folder import Folder

MOST_SLOPED_TARGETS = 10_000  # With more, the slopes of a linear model would double its size.


class DualRoute(Route):
    is_iterative = True  # So that a looser tolerance saves time.
    operator: KernelMatrix
    _weights: Vector | None = None
    _new_share = 0.0  # Of the rows, since the model that the fit starts from.

    def __init__(self, session: Session, data: Prepared, kernel: Kernel, plan: Plan) -> None:
        super().__init__(session, data, kernel, plan)
        self.goal, self._seed = Goal(self.tol, session.settings.max_iter), session.seed
        self.rows, key = data.rows_for(kernel), data.key(kernel)
        self._place = None if key is None else Place(key, session.workdir)
        self.runtime.allow(plan.memory_allowance, plan.disk_allowance)
        self._rank, self._fallbacks = (
            0,
            Fallback.NONE,
        )  # What one solve had to fall back on, the next begins with.
        for fallback, is_planned in (
            (Fallback.FLOAT64, plan.precision != "mixed"),
            (Fallback.MINRES, plan.solver == "minres"),
            (Fallback.INDEFINITE, not kernel.positive_definite),
            (Fallback.PRECISE_FACTOR, plan.precise_factor),
        ):
            self._fallbacks |= fallback if is_planned else Fallback.NONE

    def system(self, Y: Rows, alphas: Vector) -> RidgeSystem:
        targets = np.asarray(dense(Y.read()), np.float64)
        return RidgeSystem.of(targets, alphas, self.data.weights, self.data.fit_intercept, has_targets=True)

    def fit_targets(self, Y: Rows, alphas: Vector, width: int, start: Model | None = None) -> Model:
        C = starting_coefficients(start, self.data.X, len(alphas)) if self.is_iterative else None
        parts, norms, is_started = [], np.empty(len(alphas)), C is not None
        if start is not None and is_started:
            self._new_share = abs(1 - start.report.n_samples / len(Y))
        for span, own in column_batches(Y, width):
            system = self.system(own, alphas[span])
            found = self.solve(system, C[:, span] if C is not None and is_started else None)
            found = self.with_cancellation(found, found.floor, system.effect_of)
            norms[span] = self._norms(found)
            if C is None:
                C = found.coefficients if own is Y else np.empty(Y.shape)
            C[:, span] = found.coefficients
            parts.append(replace(found, coefficients=C[:0, span], products=C[:0, span]))
            del found, system
        solution = replace(DualSolution.beside(*parts), coefficients=C)  # type: ignore[arg-type]
        verdict(solution, self.tol, remedy=self.remedy, is_vector=Y.is_vector)
        return self._model(solution, norms)

    def solve(
        self, system: RidgeSystem, start: Matrix | None = None, goal: Goal | None = None, is_kept: bool = True
    ) -> DualSolution:
        """From the coefficients `start`. If it `is_kept`, a later run can resume it."""
        widest = np.broadcast_to(compact(system.weights).max(axis=1), len(system.weights))
        self.expect(widest, float(system.alphas.min()))
        solutions = []
        for batch in spans(len(system.alphas), self.plan.columns_at_once):
            part, folder = system.select(batch), None
            if is_kept:  # The name leaves out `tol` and the workers: a solve may resume with others.
                folder = self.folder(
                    "solve", part.Y, part.alphas, part.weights, part.groups, part.fit_intercept
                )
            unknowns = None if start is None else part.unknowns(start[:, batch])
            solutions.append(self.iterate(part, goal or self.goal, unknowns, folder))
        return DualSolution.beside(*solutions)

    def iterate(
        self, system: System, goal: Goal, unknowns: Matrix | None = None, folder: Folder | None = None
    ) -> DualSolution:
        iterate = Iterate(np.zeros(system.right_side.shape) if unknowns is None else unknowns)
        worst = 2 * goal.tol

        def restore(saved: State) -> None:
            iterate.X, iterate.n_iter = saved["X"], int(saved["n_iter"])

        def preconditioner(taken: Fallback) -> Preconditioner:
            made = self._preconditioner(system, taken)
            self._rank = made.rank if self.is_iterative else 0
            self.progress.report("solving", 0, iterate.n_iter, iterate.residual)
            return made

        def observe(save: Callable[[], None], iterate: Iterate) -> None:
            nonlocal worst
            save()
            worst = max(worst, iterate.residual)  # From there, it falls by about the same factor each step.
            fraction = math.log(worst / max(iterate.residual, goal.tol)) / math.log(worst / goal.tol)
            self.progress.report("solving", fraction, iterate.n_iter, iterate.residual)

        with (
            single_threaded_blas(),  # Its idle threads would spin on the cores that the tasks need.
            checkpoints(
                folder, self.progress, lambda: {"X": iterate.X, "n_iter": iterate.n_iter}, restore
            ) as save,
        ):
            if unknowns is not None and not iterate.n_iter:
                iterate.hint = self._hint(system, unknowns)
            solution = iterative.solve(
                system, self.operator, preconditioner, goal, iterate, self._fallbacks, partial(observe, save)
            )
        self._fallbacks = solution.fallbacks
        return solution

    def with_cancellation(
        self, solution: DualSolution, floor: Vector, effect_of: Callable[[Matrix], Vector]
    ) -> DualSolution:
        return with_cancellation(solution, floor, effect_of, self.kernel, self.rows, self.tol, self._seed)

    def expect(self, weights: Vector, alpha: float) -> None:
        """Say what the systems to come are like: the first weights that are told count, and the latest alpha."""
        self._weights, self._alpha = weights if self._weights is None else self._weights, alpha

    def blas_for_many_solves(self) -> AbstractContextManager[None]:
        """NumPy and SciPy each have a BLAS whose idle threads spin, so only large factorisations gain from them."""
        return single_threaded_blas()

    def folder(self, label: str, *content: Any) -> Folder | None:
        """In the work directory, if anything is kept there."""
        return None if self._place is None else (self._place / f"{label}-{fingerprint(*content)}").folder

    def model(self, solution: DualSolution) -> Model:
        return self._model(solution, self._norms(solution))

    def _hint(self, system: System, U: Matrix) -> Hint | None:
        """From a rough product, if the new rows alone leave more than one leg's work."""
        if Fallback.FLOAT64 in self._fallbacks or self.plan.is_sampled or not self._new_share:
            return None
        # αU are the earlier rows' misfits, and the new rows' are no smaller.
        if (math.sqrt(self._new_share) * system.alphas * system.errors(U) < CLEAR * ROUGH_GAIN).any():
            return None
        return Hint(system.residuals(U, self.operator.matmul(system.lift(U), "rough")), ROUGH_GAIN)

    def _norms(self, solution: DualSolution) -> Vector:
        lengths = column_norms(solution.coefficients)
        squares = column_dots(ratio(solution.coefficients, lengths), solution.products)
        return np.sqrt(lengths) * np.sqrt(
            np.where(squares >= 0, squares, 0 if self.kernel.positive_definite else np.nan)
        )

    def _model(self, solution: DualSolution, norms: Vector) -> Model:
        X, weights = self.data.lasting_rows, self.data.weights
        C, intercept = solution.coefficients, solution.intercept
        solver = "minres" if Fallback.MINRES in solution.fallbacks and self.is_iterative else self.plan.solver
        precision = "float64" if Fallback.FLOAT64 in self._fallbacks else "mixed"
        report = self._report(solution, solver, rank=self._rank, precision=precision, **self._details())
        basis: Basis = RowBasis.of(self.kernel, X, X.shape[1], report)
        record = DualRecord(X, C, None if weights is None else weights.copy())
        origin = self.data.origin(self.kernel)
        if type(self.kernel) is Linear and C.shape[1] > MOST_SLOPED_TARGETS:
            if origin is not None:
                intercept = (
                    intercept - np.concatenate([self.rows.read(span) @ origin for span in X.spans()]) @ C
                )
        elif type(self.kernel) is Linear:  # β = Xᵀc
            basis = FeatureBasis(FeatureMap(X.shape[1]))
            C = sum((self.rows.read(span).T @ C[span] for span in X.spans()), np.zeros(1))
            intercept = intercept if origin is None else intercept - origin @ C
        return Model(
            basis, C, intercept, self.kernel, norms, solution.alphas, report, history_of(solution), record
        )

    @abstractmethod
    def _preconditioner(self, system: System, taken: Fallback) -> Preconditioner: ...

    @abstractmethod
    def _details(self) -> dict[str, Any]:
        """What the report says of the operator."""
