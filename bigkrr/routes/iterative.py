"""CG or MINRES over the distributed Gram matrix, with its preconditioner, checkpoints and fallbacks."""

import math
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import replace

import numpy as np

from bigkrr.arrays import Indices, Matrix, Vector, spans
from bigkrr.errors import BigKRRError
from bigkrr.operators.low_rank.factor import Factor
from bigkrr.operators.low_rank.panels import Panels
from bigkrr.operators.low_rank.pivoting import PivotedCholesky
from bigkrr.operators.tiles.tiled import Gram
from bigkrr.planning.costs import panel_width
from bigkrr.progress import logger
from bigkrr.routes.checkpoints import Checkpoints
from bigkrr.routes.dual import DualSolver
from bigkrr.runtime.blas import single_threaded_blas
from bigkrr.runtime.calls import unique_name
from bigkrr.runtime.places import Place
from bigkrr.solvers.cg import ConjugateGradient
from bigkrr.solvers.krylov import NegativeCurvature
from bigkrr.solvers.minres import Minres
from bigkrr.solvers.refinement import MAX_ITER, Iterate, refine
from bigkrr.solvers.ritz import Ritz
from bigkrr.solvers.system import DualSolution, RidgeSystem
from bigkrr.solvers.woodbury import Woodbury
from bigkrr.storage.fingerprints import fingerprint
from bigkrr.storage.lease import lease

Preconditioner = Callable[[Matrix, Indices], Matrix]


class _Operator:
    """P S K S P + αI. It remembers each column's last exact K c, from which the solution is judged."""

    def __init__(self, gram: Gram, system: RidgeSystem, is_rough: bool) -> None:
        self._gram, self._system = gram, system
        self.is_rough = is_rough
        self.products = np.zeros(system.Y.shape)
        self.precondition: Preconditioner = lambda R, _: R

    def apply(self, V: Matrix, columns: Indices) -> Matrix:
        return self._finish(
            self._gram.multiply(self._system.lift(V, columns), rough=self.is_rough), V, columns
        )

    def apply_exactly(self, V: Matrix, columns: Indices) -> Matrix:
        self.products[:, columns] = product = self._gram.multiply(self._system.lift(V, columns), verify=True)
        return self._finish(product, V, columns)

    def _finish(self, product: Matrix, V: Matrix, columns: Indices) -> Matrix:
        return self._system.lower(product, columns) + self._system.alphas[columns] * V


class IterativeSolver(DualSolver):
    _factor: Factor | None = None
    _is_indefinite = False  # Found so, though the kernel says otherwise.
    _needs_precise_factor = False

    def solve(
        self,
        system: RidgeSystem,
        start: Matrix | None = None,
        tol: float | None = None,
        checkpoint: bool = True,
    ) -> DualSolution:
        tol = tol or self.task.session.settings.tol
        # BLAS's idle threads would spin on the cores that the tasks need.
        with single_threaded_blas():
            batches = spans(system.Y.shape[1], self.task.plan.columns_at_once)
            return DualSolution.join(
                [
                    self._solve(system, batch, None if start is None else start[:, batch], tol, checkpoint)
                    for batch in batches
                ]
            )

    def multiply(self, V: Matrix) -> Matrix:
        return self.gram.multiply(V, verify=True)

    def close(self) -> None:
        if self._factor is not None:
            self._factor.close()
            self._factor = None

    def factor(self, weights: Vector, alpha: float) -> Factor:
        """The first call grows it, for these weights and this least penalty."""
        if self._factor is None:
            self._factor = self._grow_factor(weights, alpha)
            self.rank = self._factor.rank
        return self._factor

    def preconditioner(self, system: RidgeSystem, whole: RidgeSystem | None = None) -> Preconditioner:
        """For `system`. The first call grows the factor, for the weights and penalties of `whole`."""
        task = self.task
        if self._is_indefinite or not task.kernel.positive_definite:
            task.session.progress.report("preconditioning")
            ritz = Ritz(self.gram.multiply, system, task.plan.rank_if_indefinite, task.session.seed)
            self.rank = ritz.rank
            return ritz
        whole = whole or system
        return Woodbury(self.factor(whole.weights.max(axis=1), float(whole.alphas.min())), system)

    def _solve(
        self, whole: RidgeSystem, batch: slice, start: Matrix | None, tol: float, checkpoint: bool
    ) -> DualSolution:
        task, system = self.task, whole.select(batch)
        iterate = Iterate(np.zeros(system.Y.shape) if start is None else system.unknowns(start))
        with ExitStack() as stack:
            checkpoints = None
            if checkpoint and task.key is not None and task.session.workdir is not None:
                checkpoints = Checkpoints(task.session.workdir / task.key, system)
                stack.enter_context(lease(checkpoints.folder, task.session.progress))
                iterate = checkpoints.load() or iterate
                self.resumed_from = max(self.resumed_from, iterate.n_iter)
            try:
                solution = self._iterate(whole, system, iterate, tol, checkpoints)
            except BaseException:
                if checkpoints is not None:
                    with suppress(BigKRRError):  # The first failure is the one to report.
                        checkpoints.save(iterate)
                raise
            if checkpoints is not None:
                checkpoints.save(iterate)
            return solution

    def _iterate(
        self,
        whole: RidgeSystem,
        system: RidgeSystem,
        iterate: Iterate,
        tol: float,
        checkpoints: Checkpoints | None,
    ) -> DualSolution:
        session = self.task.session
        last_iteration = iterate.n_iter + (session.settings.max_iter or MAX_ITER)
        first: list[float] = []

        def observe(iterate: Iterate) -> None:
            self.history.append((iterate.n_iter, iterate.residual))
            if checkpoints is not None:
                checkpoints.save_if_due(iterate)
            # The residual falls by about the same factor each step, once it has begun to fall.
            first[:] = [max([iterate.residual, 2 * tol, *first])]
            fraction = math.log(first[0] / max(iterate.residual, tol)) / math.log(first[0] / tol)
            session.progress.report("solving", fraction, iterate.n_iter, iterate.residual)

        while True:
            operator = _Operator(self.gram, system, self.precision == "mixed")

            def precondition_first(R: Matrix, columns: Indices, operator: _Operator = operator) -> Matrix:
                operator.precondition = self.preconditioner(
                    system, whole
                )  # Late: a resumed solve may be done.
                session.progress.report("solving", 0, iterate.n_iter, iterate.residual)
                return operator.precondition(R, columns)

            operator.precondition = precondition_first
            method = (Minres if self.name == "minres" else ConjugateGradient)(operator, system.Y.shape)
            try:
                stop = refine(operator, method, system.right_side, iterate, tol, last_iteration, observe)
            except NegativeCurvature:
                logger.warning("the kernel is not positive definite, so MINRES takes over")
                self.name, self._is_indefinite, self.precision = "minres", True, "float64"
                self.close()
                continue
            if self.precision == "mixed" and not operator.is_rough:
                logger.info("float32 sweeps stalled, so float64 took over")
                self.precision = "float64"
            solution = system.solution(
                iterate.X, operator.products, self._norm(system), iterate.n_iter, stop, tol
            )
            has_rough_factor = self._factor is not None and any(
                kind.dtype == "float32" for kind in self._factor.kinds
            )
            if solution.stop != "stagnation" or not has_rough_factor:
                self.history[-1:] = [(iterate.n_iter, float(solution.residual.max()))]
                return solution
            self._needs_precise_factor = True
            self.close()

    def _grow_factor(self, weights: Vector, alpha: float) -> Factor:
        task, session, tiles = self.task, self.task.session, self.tiles
        plan, name = task.plan, unique_name("factor")
        place, journal = Place(unique_name("panels")), None
        if (workdir := tiles.place.workdir) is not None:
            place = Place(f"{task.key}/factor-{fingerprint(plan.tile_size, session.seed, weights)}", workdir)
            journal = workdir / place.name
        engine = replace(tiles.engine, dtype=np.float64)
        self._factor = factor = Factor(session.runtime, Panels(name, tiles.rows, tiles.tiling, engine, place))
        is_precise = (
            self._needs_precise_factor
            or session.settings.precision == "float64"
            or not plan.costs.problem.is_builtin
        )
        cholesky = PivotedCholesky(
            factor, task.kernel_rows, engine, weights, 0 if is_precise else alpha, session.seed, journal
        )
        while factor.rank < plan.max_rank:
            session.progress.report("preconditioning", min(factor.rank / max(plan.rank, 1), 0.99) ** 2)
            if cholesky.resume(plan.max_rank):
                continue
            if session.settings.rank is None and not plan.costs.should_grow(cholesky.traces, plan.max_rank):
                break
            if not cholesky.grow(min(panel_width(factor.rank), plan.max_rank - factor.rank)):
                break
        logger.debug("traces by rank: %s", cholesky.traces)
        return factor

    def _norm(self, system: RidgeSystem) -> float:
        """S K S's Frobenius norm, as the sample has it."""
        spectrum, weights = self.task.spectrum, system.weights.max(axis=1)
        assert spectrum is not None
        return math.hypot(
            spectrum.variances[0] * np.linalg.norm(weights), spectrum.off_diagonal * weights.sum()
        )
