"""The dual route: one coefficient for each row, from the operator and the preconditioner that the plan names."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from bigkrr.arrays import (
    Indices,
    Matrix,
    Vector,
    compact,
    dense,
    is_sparse,
    spans,
)
from bigkrr.errors import InputError
from bigkrr.kernels.builtin import Linear
from bigkrr.kernels.features import FeatureMap
from bigkrr.kernels.kernel import Kernel, Precomputed
from bigkrr.model.bases import Basis, FeatureBasis, RowBasis
from bigkrr.model.function import Fit, Record
from bigkrr.operators.kernel_matrix import KernelMatrix
from bigkrr.operators.spot_checks import with_rounding_error
from bigkrr.routes.dual.iterates import IterateRecord
from bigkrr.routes.dual.operators import OPERATORS, DenseOperator, Workspace
from bigkrr.routes.dual.plan import DualPlan
from bigkrr.routes.dual.preconditioners import PRECONDITIONERS, Need, TreeVecchiaSource
from bigkrr.routes.preparation import Prepared
from bigkrr.routes.route import Route, checkpoints
from bigkrr.routes.session import Session
from bigkrr.rows.sources import MemoryRows, Rows
from bigkrr.rows.views import column_batches
from bigkrr.runtime.blas import single_threaded_blas
from bigkrr.solvers import iterative
from bigkrr.solvers.direct import EIGEN_ALPHAS
from bigkrr.solvers.iterative import CLEAR, FLOAT32_GAIN, Goal, Hint, Iterate
from bigkrr.solvers.solution import DualSolution, Fallback, require_convergence
from bigkrr.solvers.system import Preconditioner, RidgeSystem, System
from bigkrr.solvers.vectors import LOCAL, VectorSpace
from bigkrr.storage.chunks import fingerprint
from bigkrr.storage.folder import Folder

THREADED_ROWS = 3000  # From here, a dense factorisation gains from BLAS's threads.
MOST_SLOPED_TARGETS = 10_000  # With more, the slopes of a linear model would double its size.


class DualRoute(Route):
    """Solves (K + α/W) c = y directly or iteratively, as the symmetric system in `solvers.system`.

    What one solve had to fall back on, the next begins with.
    """

    plan: DualPlan

    def __init__(self, session: Session, data: Prepared, kernel: Kernel, plan: DualPlan) -> None:
        super().__init__(session, data, kernel, plan)
        self.goal = Goal(self.tol, session.settings.max_iter)
        self.is_iterative = self.has_timed_plan = plan.solver != "direct"
        self._workspace = workspace = self.enter_context(Workspace(session, data, kernel, plan))
        self.rows = workspace.rows
        self.runtime.allow(plan.memory_allowance, plan.disk_allowance)
        self.operator = OPERATORS[plan.operator](workspace)
        self.preconditioners = PRECONDITIONERS[plan.preconditioner_source](workspace, self.operator)
        self._pivot_weights: Vector | None = None
        self._rank, self._fallbacks = 0, _planned_fallbacks(plan, kernel)

    @property
    def matrix(self) -> KernelMatrix:
        """K. It is built on first use."""
        return self.operator.matrix

    def system(self, Y: Rows, alphas: Vector, stays_stored: bool = False) -> RidgeSystem:
        """If Y `stays_stored`, the driver does not read it, and the system can only be solved on the workers."""
        targets = Y if stays_stored else np.asarray(dense(Y.read()), np.float64)
        return RidgeSystem.of(targets, alphas, self.data.weights, self.data.fit_intercept, has_targets=True)

    def fit_targets(self, Y: Rows, alphas: Vector, width: int, start: Fit | None = None) -> Fit:
        """Solve for `width` targets at a time, from `start` if that is given, and check the convergence."""
        C, new_share = None, 0.0
        if isinstance(self.operator, DenseOperator):
            n_factors = sum(len(np.unique(alphas[span])) for span in spans(len(alphas), width))
            has_many = len(np.unique(alphas)) > 1 and n_factors > EIGEN_ALPHAS
            self.operator.factorisations.prefers_eigenvalues = has_many
        elif start is not None:
            C = _starting_coefficients(start, self.data.X, len(alphas))
            new_share = abs(1 - start.report.n_samples / len(Y))
        parts, is_started = [], C is not None
        goal = replace(self.goal, needs_products=False)
        for span, own in column_batches(Y, width):
            system = self.system(own, alphas[span], not is_started and self._workers_may_read(own))
            first = C[:, span] if C is not None and is_started else None
            found = self.solve(system, first, goal, new_share=new_share)
            if self.plan.operator != "tree":  # That checks its own products.
                found = self.with_rounding_error(found, found.floor, system.effect_of)
            if C is None:
                C = found.coefficients if own is Y else np.empty(Y.shape)
            C[:, span] = found.coefficients
            parts.append(replace(found, coefficients=C[:0, span], products=C[:0, span]))
            del found, system
        solution = replace(DualSolution.concatenate(*parts), coefficients=C)  # type: ignore[arg-type]
        require_convergence(solution, self.tol, remedy=self.remedy, is_vector=Y.is_vector)
        return self.to_fit(solution)

    def solve(
        self,
        system: RidgeSystem,
        start: Matrix | None = None,
        goal: Goal | None = None,
        is_kept: bool = True,
        new_share: float = 0.0,
    ) -> DualSolution:
        """Solve from the coefficients `start`, which may be of a fit that lacked `new_share` of the rows.

        If the solve `is_kept`, it has checkpoints in the work directory, from which a later run resumes.
        """
        goal = goal or self.goal
        if isinstance(self.operator, DenseOperator):
            return self.operator.solve(system, goal.tol)
        self.pivot_by(np.broadcast_to(compact(system.weights).max(axis=1), len(system.weights)))
        least_alpha = float(system.alphas.min())
        solutions = []
        for batch in spans(len(system.alphas), self.plan.right_sides_at_once):
            part = system.select(batch)
            folder = self._folder_for(part) if is_kept else None
            unknowns = None if start is None else part.unknowns(start[:, batch])
            solutions.append(self.iterate(part, goal, least_alpha, unknowns, folder, new_share))
        return DualSolution.concatenate(*solutions)

    def iterate(
        self,
        system: System,
        goal: Goal,
        least_alpha: float,
        unknowns: Matrix | None = None,
        folder: Folder | None = None,
        new_share: float = 0.0,
    ) -> DualSolution:
        """One iterative solve from `unknowns`, with checkpoints in `folder`. `pivot_by` must have been called."""
        iterate = Iterate(np.zeros(system.shape) if unknowns is None else unknowns)
        worst, record = 2 * goal.tol, IterateRecord(iterate, folder, self.runtime.is_cluster)

        def preconditioner(taken: Fallback) -> Preconditioner:
            assert self._pivot_weights is not None
            made = self.preconditioners.for_system(system, Need(taken, self._pivot_weights, least_alpha))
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
            checkpoints(folder, self.progress, record.state, record.restore) as save,
        ):
            if unknowns is not None and not iterate.n_iter:
                iterate.hint = self._hint(system, unknowns, new_share)
            how = self._fallbacks, partial(observe, save), self._space_for(system)
            solution = iterative.solve(system, self.matrix, preconditioner, goal, iterate, *how)
        self._fallbacks = solution.fallbacks
        return solution

    def with_rounding_error(
        self, solution: DualSolution, floor: Vector, effect_of: Callable[[Matrix], Vector]
    ) -> DualSolution:
        return with_rounding_error(
            solution, floor, effect_of, self._workspace.kernel, self.rows, self.tol, self._workspace.seed
        )

    def pivot_by(self, weights: Vector) -> None:
        """Draw the low-rank factor's pivots by these weights, unless earlier ones were given."""
        if self._pivot_weights is None:
            self._pivot_weights = weights

    def blas_for_many_solves(self, n_targets: int = 1) -> AbstractContextManager[None]:
        """Limit BLAS to one thread, unless the factorisations are large. NumPy's and SciPy's idle threads spin."""
        is_large = not self.is_iterative and len(self.rows) + 4 * n_targets > THREADED_ROWS
        return nullcontext() if is_large else single_threaded_blas()

    def folder(self, label: str, *content: Any) -> Folder | None:
        """The folder for this content in the work directory; `None` if nothing is kept there."""
        place = self._workspace.place
        return None if place is None else (place / f"{label}-{fingerprint(*content)}").folder

    def to_fit(self, solution: DualSolution) -> Fit:
        X, weights = self.data.rows_for_fit, self.data.weights
        C, intercept = solution.coefficients, solution.intercept
        solver = "minres" if Fallback.MINRES in solution.fallbacks and self.is_iterative else self.plan.solver
        precision = "float64" if Fallback.FLOAT64 in self._fallbacks else "mixed"
        report = self._report(
            solution, solver, rank=self._rank, precision=precision, **self.operator.report()
        )
        basis: Basis = RowBasis.of(
            self.kernel, None if isinstance(self.kernel, Precomputed) else X, X.shape[1], report
        )
        record = Record(C, X, {} if weights is None else {"weights": weights.copy()})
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
        norms = np.where(solution.norms >= 0, solution.norms, 0 if self.kernel.positive_definite else np.nan)
        return self._fit_of(
            replace(solution, coefficients=C, intercept=intercept), basis, norms, report, record
        )

    def _folder_for(self, system: RidgeSystem) -> Folder | None:
        """A solve's folder. Its name leaves out `tol` and the workers, since a solve may resume with others."""
        if self._workspace.place is None:
            return None
        Y, weights = system.Y if isinstance(system.Y, Rows) else MemoryRows(system.Y), system.weights
        targets: Matrix | str
        if self.data.is_named_by_blocks(Y):
            targets, weights = self.data.digest(Y), compact(weights)
        else:
            targets = np.asarray(system.Y)
        return self.folder("solve", targets, system.alphas, weights, system.groups, system.fit_intercept)

    def _workers_may_read(self, Y: Rows) -> bool:
        """Whether the driver can do without these targets: one solve takes them all, on the workers' vectors."""
        is_remote = self.runtime.is_cluster and isinstance(self.preconditioners, TreeVecchiaSource)
        is_plain = not (Y.in_memory or Y.is_sparse) and Y.dtype == np.float64
        return is_remote and is_plain and Y.shape[1] <= self.plan.right_sides_at_once

    def _space_for(self, system: System) -> VectorSpace:
        """The solver's vectors stay on the workers if the operator, the preconditioner and the system all allow it."""
        if isinstance(self.preconditioners, TreeVecchiaSource) and isinstance(system, RidgeSystem):
            return self.preconditioners.operator.space
        return LOCAL

    def _hint(self, system: System, U: Matrix, new_share: float) -> Hint | None:
        """The start's residual from a float32 product, if the new rows alone leave more than one cycle's work."""
        if Fallback.FLOAT64 in self._fallbacks or self.plan.is_sampled or not new_share:
            return None
        # αU are the earlier rows' misfits, and the new rows' are no smaller.
        if (math.sqrt(new_share) * system.alphas * system.errors(U) < CLEAR * FLOAT32_GAIN).any():
            return None
        return Hint(system.residuals(U, self.matrix.matmul(system.lift(U), "low")), FLOAT32_GAIN)


def _planned_fallbacks(plan: DualPlan, kernel: Kernel) -> Fallback:
    """The fallbacks that the first solve begins with."""
    fallbacks = Fallback.NONE
    for fallback, is_planned in (
        (Fallback.FLOAT64, plan.precision != "mixed"),
        (Fallback.MINRES, plan.solver == "minres"),
        (Fallback.INDEFINITE, not kernel.positive_definite),
        (Fallback.PRECISE_FACTOR, plan.precise_factor),
    ):
        fallbacks |= fallback if is_planned else Fallback.NONE
    return fallbacks


def _starting_coefficients(start: Fit, X: Rows, n_targets: int) -> Matrix | None:
    """Coefficients to start from: each row gets those of an equal earlier row, or else of the one in its place."""
    if start.report.route != "dual" or len(start.alphas) != n_targets:
        return None
    earlier, rows = start.record.dual_coef, start.record.rows
    assert earlier is not None
    coefficients, n_both = np.zeros((len(X), n_targets)), min(len(X), len(earlier))
    ours = theirs = np.zeros(0, np.intp)
    if rows is not None and rows.shape[1] == X.shape[1]:
        with suppress(InputError):  # The earlier rows have been overwritten.
            _, ours, theirs = np.intersect1d(_keys(X), _keys(rows), return_indices=True)
    is_free = np.ones(n_both, bool)
    is_free[ours[ours < n_both]] = is_free[theirs[theirs < n_both]] = False
    coefficients[:n_both][is_free], coefficients[ours] = earlier[:n_both][is_free], earlier[theirs]
    return coefficients


def _keys(X: Rows) -> Indices:
    """A number for each row, equal for equal rows, whose copies are counted off. A false match only costs time."""
    direction = np.random.default_rng(0).standard_normal(X.shape[1])
    blocks = map(X.read, X.spans())
    # BLAS would round a row by its place in the block.
    keys = np.concatenate(
        [b @ direction if is_sparse(b) else np.einsum("ij,j->i", b, direction) for b in blocks]
    )
    order = np.argsort(keys, kind="stable")
    ranked = keys[order]
    repeats = np.empty(len(keys), np.int64)
    repeats[order] = np.arange(len(keys)) - np.searchsorted(ranked, ranked)
    return keys.view(np.int64) + repeats
