"""An iterative solve of one system, and the one loop of its fallbacks."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from bigkrr.arrays import Indices, Matrix
from bigkrr.progress import logger
from bigkrr.solvers.interfaces import KernelOperator, Preconditioner
from bigkrr.solvers.krylov import ConjugateGradient, Minres, NegativeCurvature
from bigkrr.solvers.refinement import MAX_ITER, Iterate, refine
from bigkrr.solvers.solution import DualSolution, Fallback
from bigkrr.solvers.system import System


@dataclass(frozen=True)
class Goal:
    tol: float
    max_iter: int | None = None
    is_definite: bool = False  # Raise `NegativeCurvature`, where MINRES would take over.


def solve(
    system: System,
    operator: KernelOperator,
    preconditioner: Callable[[Fallback], Preconditioner],
    goal: Goal,
    iterate: Iterate,
    taken: Fallback = Fallback.FLOAT64,
    observe: Callable[[Iterate], None] = lambda _: None,
) -> DualSolution:
    """Go on from `iterate`, which is kept up to date. `taken` are the fallbacks to begin with."""
    first, history = iterate.n_iter, []
    last, aim = first + (goal.max_iter or MAX_ITER), goal.tol * (1 - operator.doubt_share)

    def record(iterate: Iterate) -> None:
        history.append((iterate.n_iter, iterate.residual))
        observe(iterate)

    while True:
        matrix = _SystemMatrix(
            operator, system, partial(preconditioner, taken), Fallback.FLOAT64 not in taken
        )
        method = Minres if Fallback.MINRES in taken else ConjugateGradient
        try:
            stop = refine(matrix, method(matrix, iterate.X.shape), system, iterate, aim, last, record)
        except NegativeCurvature:
            if operator.distrust():
                iterate.X[...] = 0
                continue
            if goal.is_definite:
                raise
            logger.warning("the kernel is not positive definite, so MINRES takes over")
            taken |= Fallback.MINRES | Fallback.INDEFINITE | Fallback.FLOAT64
            continue
        if not matrix.is_rough and Fallback.FLOAT64 not in taken:
            logger.info("float32 products stalled, so float64 took over")
            taken |= Fallback.FLOAT64
        solution = system.solution(iterate.X, matrix.products, operator.sizes, stop, goal.tol)
        if solution.stop == "stagnation" and matrix.preconditioner.is_rough:
            taken |= Fallback.PRECISE_FACTOR
        elif solution.stop == "stagnation" and operator.sharpen(1e-3):
            logger.info("the solve stalled, so the operator's order is raised")
        elif checked := _checked(solution, system, operator, goal.tol):
            steps = tuple(history[:-1])
            return replace(checked, n_iter=iterate.n_iter, history=steps, resumed_from=first, fallbacks=taken)


def _checked(
    solution: DualSolution, system: System, operator: KernelOperator, tol: float
) -> DualSolution | None:
    """With the operator's own error in its residual; `None` if that is too large, and has been made smaller."""
    is_answer = system.has_targets and solution.stop in ("tolerance", "precision")
    if not is_answer or (errors := operator.doubt(solution.coefficients, solution.products)) is None:
        return solution
    doubt, allowed = (
        system.errors(system.lower(errors)),
        np.maximum(operator.doubt_share * tol, solution.floor),
    )
    if is_sharpened(operator, float((doubt / allowed).max())):
        return None
    residual = solution.residual + doubt
    return replace(
        solution, residual=residual, stop=solution.stop if (residual <= tol).all() else "precision"
    )


def is_sharpened(operator: KernelOperator, excess: float) -> bool:
    """Act on an error that is so many times what is allowed."""
    if excess > 1:
        logger.info("exact rows show %.1f times the error allowed, so the order is raised", excess)
    return excess > 1 and operator.sharpen(min(0.2 / excess, 0.1), may_give_up=True)


class _SystemMatrix:
    """P SᵀK S P + αI. It remembers each column's last exact K c, from which the solution is judged."""

    def __init__(
        self, operator: KernelOperator, system: System, make: Callable[[], Preconditioner], is_rough: bool
    ) -> None:
        self._operator, self._system, self._make = operator, system, make
        self.is_rough = is_rough

    @cached_property
    def products(self) -> Matrix:
        return np.zeros(self._system.right_side.shape)

    @cached_property
    def preconditioner(self) -> Preconditioner:
        """Made late, since a resumed solve may be done already."""
        return self._make()

    def precondition(self, R: Matrix, columns: Indices) -> Matrix:
        if len(columns) == len(self._system.alphas):  # All are about to change, and a row's bytes count.
            vars(self).pop("products", None)
        return self.preconditioner.apply(R, columns)

    def apply(self, V: Matrix, columns: Indices) -> Matrix:
        product = self._operator.matmul(self._system.lift(V, columns), "rough" if self.is_rough else "full")
        product = self._system.lower(product, columns)
        product += self._system.alphas[columns] * V
        return product

    def apply_exactly(self, V: Matrix, columns: Indices) -> Matrix:
        product = self._operator.matmul(self._system.lift(V, columns))
        self.products[:, columns] = product.reshape(V.shape)
        product = self._system.lower(product, columns)
        product += self._system.alphas[columns] * V
        return product
