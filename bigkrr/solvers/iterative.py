"""The iterative solve of one system: `solve` takes the fallbacks, and `refine` drives the Krylov method.

A recurrence drifts from the truth, and quickly in float32. So the method runs in cycles, and each cycle ends with a
residual that is recomputed in float64. A cycle that gains nothing ends float32, or else the solve.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from bigkrr.arrays import EPSILON, Indices, Matrix, Vector, as_view
from bigkrr.errors import InputError
from bigkrr.progress import logger
from bigkrr.solvers.krylov import ConjugateGradient, KrylovMethod, Minres, NegativeCurvature, SystemOperator
from bigkrr.solvers.solution import DualSolution, Fallback, Stop
from bigkrr.solvers.system import KernelOperator, Preconditioner, System
from bigkrr.solvers.vectors import (
    ATTEMPTS,
    LOCAL,
    Readable,
    Vectors,
    VectorsLost,
    VectorSpace,
    are_nonzero,
    norms,
    rowwise,
    space_of,
    zeros_like,
)

MAX_ITER = 20_000
MARGIN = 0.9  # Aim a little below tol, so that the true residual passes too.
FLOAT32_GAIN = 5e-4  # What one float32 cycle is asked for.
MOST_LEFT = 0.5  # A cycle must leave at most this share of the residual.
FLOAT32_MOST_LEFT = 0.05
# Steps without halving the residual, at the least, before a cycle is given up. CG has long plateaus.
PATIENCE = 2000
FLOAT32_PATIENCE = 150
CLEAR = 10  # Times tol and its own noise, a hint shows that there is work to do.


@dataclass(frozen=True)
class Goal:
    """When an iterative solve ends."""

    tol: float
    max_iter: int | None = None
    is_definite: bool = False  # Raise `NegativeCurvature`, where MINRES would take over.
    needs_products: bool = True  # If not, those of vectors that are elsewhere come back with no rows.


class Hint(NamedTuple):
    """The first residuals, found more cheaply than by a verified product. They steer one cycle, and prove nothing."""

    R: Matrix
    noise: float = 0.0  # About their relative error.


@dataclass
class Iterate:
    """The solve's state, which stays valid if it is interrupted. X is `Readable` before and after the solve."""

    X: Vectors
    n_iter: int = 0
    residual: float = 1.0  # The worst column's, relative.
    hint: Hint | None = None
    store: Callable[[Vectors], Readable] | None = None  # Copies X out of its space, in place of `gather`.
    _checkpoint: tuple[Readable, int] = field(init=False, repr=False)

    def checkpoint(self) -> Readable:
        """X where no loss of workers reaches it. That is also kept for `roll_back`."""
        space = space_of(self.X)
        copy = self.store if self.store and space is not LOCAL else space.gather
        self._checkpoint = copy(self.X), self.n_iter
        return self._checkpoint[0]

    def roll_back(self) -> None:
        self.X, self.n_iter = self._checkpoint


def solve(
    system: System,
    operator: KernelOperator,
    preconditioner: Callable[[Fallback], Preconditioner],
    goal: Goal,
    iterate: Iterate,
    taken: Fallback = Fallback.FLOAT64,
    observe: Callable[[Iterate], None] = lambda _: None,
    space: VectorSpace = LOCAL,
) -> DualSolution:
    """Solve from `iterate`, which is kept up to date. `taken` are the fallbacks to begin with.

    The steps are taken, and the solution judged, on vectors of `space`. If it loses them, the solve goes on from
    its last checkpoint.
    """
    first, history, losses = iterate.n_iter, [], list[int]()
    last, own_tol = first + (goal.max_iter or MAX_ITER), goal.tol * (1 - operator.error_share)

    def record(iterate: Iterate) -> None:
        history.append((iterate.n_iter, iterate.residual))
        observe(iterate)
        if space.is_checkpoint_due():
            iterate.checkpoint()

    while True:
        method = Minres if Fallback.MINRES in taken else ConjugateGradient
        try:
            iterate.X, scattered = space.scatter(iterate.checkpoint()), system.scattered(space)
            matrix = _SystemMatrix(
                operator, scattered, partial(preconditioner, taken), Fallback.FLOAT64 not in taken
            )
            stop = refine(matrix, method(matrix, iterate.X), scattered, iterate, own_tol, last, record)
            U, iterate.X = iterate.X, iterate.checkpoint()
            if not matrix.is_low_precision and Fallback.FLOAT64 not in taken:
                logger.info("float32 products stalled, so float64 took over")
                taken |= Fallback.FLOAT64
            solution = scattered.solution(U, matrix.products, operator.sizes, stop, goal.tol)
            if solution.stop == "stagnation" and matrix.preconditioner.is_low_precision:
                taken |= Fallback.PRECISE_FACTOR
            elif solution.stop == "stagnation" and operator.tighten(1e-3):
                logger.info("the solve stalled, so the products are made more accurate")
            elif checked := _checked(solution, scattered, operator, goal.tol):
                checked = _gathered(checked, system, U, iterate.X, goal)
                steps = tuple(history[:-1])
                return replace(
                    checked, n_iter=iterate.n_iter, history=steps, resumed_from=first, fallbacks=taken
                )
        except VectorsLost:
            iterate.roll_back()
            losses.append(iterate.n_iter)
            if losses.count(iterate.n_iter) == ATTEMPTS:
                raise
            logger.warning("the workers have changed, so the solve goes on from iteration %d", iterate.n_iter)
            history[:] = history[: iterate.n_iter - first]
        except NegativeCurvature:
            if operator.invalidate():
                iterate.X = np.zeros(iterate.X.shape)
                continue
            if goal.is_definite:
                raise
            logger.warning("the kernel is not positive definite, so MINRES takes over")
            taken |= Fallback.MINRES | Fallback.INDEFINITE | Fallback.FLOAT64


def _gathered(
    solution: DualSolution, system: System, U: Vectors, checkpoint: Readable, goal: Goal
) -> DualSolution:
    """The solution as matrices in this process. The checkpoint is a copy of its unknowns U."""
    if (space := space_of(U)) is LOCAL:
        return solution
    try:
        unknowns = np.asarray(checkpoint)
    except InputError:  # A network's file system may not show it yet.
        unknowns = space.gather(U)
    C = system.lift(unknowns)
    return replace(
        solution, coefficients=C, products=space.gather(solution.products) if goal.needs_products else C[:0]
    )


def _checked(
    solution: DualSolution, system: System, operator: KernelOperator, tol: float
) -> DualSolution | None:
    """The solution with the operator's own error in its residual; `None` if that was too large, and is now less."""
    is_answer = system.has_targets and solution.stop in ("tolerance", "precision")
    if not is_answer or (errors := operator.error_estimate(solution.coefficients, solution.products)) is None:
        return solution
    error_estimate = system.errors(system.lower(errors))
    allowed = np.maximum(operator.error_share * tol, solution.floor)
    if tighten_if_needed(operator, float((error_estimate / allowed).max())):
        return None
    residual = solution.residual + error_estimate
    return replace(
        solution, residual=residual, stop=solution.stop if (residual <= tol).all() else "precision"
    )


def tighten_if_needed(operator: KernelOperator, excess: float) -> bool:
    """Make the operator more accurate if its error is `excess` > 1 times what is allowed; say whether it is."""
    if excess > 1:
        logger.info(
            "exact rows show %.1f times the error allowed, so the products are made more accurate", excess
        )
    return excess > 1 and operator.tighten(min(0.2 / excess, 0.1), may_give_up=True)


class _SystemMatrix:
    """P SᵀK S P + αI. It remembers each column's last exact K c, from which the solution is judged."""

    def __init__(
        self,
        operator: KernelOperator,
        system: System,
        make: Callable[[], Preconditioner],
        is_low_precision: bool,
    ) -> None:
        self._operator, self._system, self._make = operator, system, make
        self.is_low_precision = is_low_precision

    @cached_property
    def products(self) -> Vectors:
        return zeros_like(self._system.right_side)

    @cached_property
    def preconditioner(self) -> Preconditioner:
        """The preconditioner, made at its first use, since a resumed solve may be done already."""
        return self._make()

    def precondition(self, R: Vectors, columns: Indices) -> Vectors:
        if len(columns) == len(self._system.alphas):  # All are about to change, and a row's bytes count.
            vars(self).pop("products", None)
        return self.preconditioner.apply(R, columns)

    def apply(self, V: Vectors, columns: Indices) -> Vectors:
        product = self._operator.matmul(
            self._system.lift(V, columns), "low" if self.is_low_precision else "full"
        )
        product = self._system.lower(product, columns)
        product += self._system.alphas[columns] * V
        return product

    def apply_exactly(self, V: Vectors, columns: Indices) -> Vectors:
        product = self._operator.matmul(self._system.lift(V, columns))
        self.products[:, columns] = rowwise(_shaped_like, product, V)
        product = self._system.lower(product, columns)
        product += self._system.alphas[columns] * V
        return product


def _shaped_like(product: Matrix, V: Matrix) -> Matrix:
    return product.reshape(V.shape)


def refine(
    operator: SystemOperator,
    method: KrylovMethod,
    system: System,
    iterate: Iterate,
    tol: float,
    last_iteration: int,
    observe: Callable[[Iterate], None],
) -> Stop:
    """Improve `iterate` in place. On return, the operator's last exact product of each column is of that X."""
    X, B = iterate.X, system.right_side
    (sizes,) = norms(B)
    scale = np.ldexp(1.0, np.frexp(sizes)[1])  # The method's dot products would leave float64's range.
    residual = np.zeros(len(scale))

    def verify(columns: Indices) -> Vectors:
        chosen = as_view(columns, len(scale))
        if are_nonzero(X[:, chosen]).any():
            R = operator.apply_exactly(X[:, chosen], columns)
            np.subtract(B[:, chosen], R, out=R)
        else:
            R = B[:, columns]
        residual[columns] = system.errors(R, columns)
        iterate.residual = float(residual.max())
        return R

    def run_cycle(columns: Indices, goal: Vector) -> Vector:
        estimate = residual.copy()
        best, last_gain, began = residual.copy(), iterate.n_iter, iterate.n_iter
        while len(columns) and iterate.n_iter < last_iteration:
            change, R = method.step(columns)
            change *= scale[columns]
            X[:, as_view(columns, len(scale))] += change
            estimate[columns] = scale[columns] * system.errors(R, columns)
            del change, R
            iterate.n_iter += 1
            iterate.residual = float(estimate.max())
            observe(iterate)
            if (has_gained := estimate < best / 2).any():
                best[has_gained], last_gain = estimate[has_gained], iterate.n_iter
            if iterate.n_iter - last_gain > max(
                FLOAT32_PATIENCE if operator.is_low_precision else PATIENCE, last_gain - began
            ):
                break
            columns = columns[estimate[columns] > goal[columns]]
        return estimate

    active = np.arange(len(scale))
    X[:, sizes == 0] = 0
    hint, iterate.hint, keep_directions = iterate.hint, None, False
    noise = None  # That of R, until it is verified.
    if hint is not None:
        R = space_of(X).scatter(hint.R)
        residual[:] = system.errors(R)
    if hint is not None and (residual > CLEAR * max(tol, hint.noise)).all():
        noise, iterate.residual = hint.noise, float(residual.max())
    else:
        R = verify(active)
    del hint
    if not iterate.n_iter and (is_astray := are_nonzero(X) & (residual > system.errors(B))).any():
        X[:, is_astray] = 0  # A start that is worse than none.
        R[:, is_astray] = verify(active[is_astray])
    while True:
        is_open = residual[active] > tol
        active, R = active[is_open], R if is_open.all() else R[:, is_open]
        if not len(active):
            return "tolerance" if iterate.residual <= tol else "stagnation"
        if iterate.n_iter >= last_iteration:
            return "max_iter"
        before, goals = residual.copy(), _goals(residual, tol, operator.is_low_precision)
        if noise is not None:  # A hint may be wrong, so its cycle's result is no sign of stagnation.
            before[:], goals, noise = np.inf, np.maximum(goals, noise), None
        R /= scale[active]
        method.restart(R, active, keep_directions)
        del R
        try:
            estimate = run_cycle(active, goals)
        except NegativeCurvature:
            if not operator.is_low_precision:
                raise
            estimate, operator.is_low_precision = np.zeros_like(before), False
            before[:] = np.inf  # float32 is to blame, so this cycle's result is no sign of stagnation.
        R = verify(active)
        keep_directions = bool((residual[active] < 2 * estimate[active]).all())
        if iterate.n_iter >= last_iteration:
            continue
        # A cycle that began close to tol had little to gain; it has failed only if its recurrence misled it.
        has_failed = residual > np.maximum(2 * np.minimum(estimate, tol), MOST_LEFT * before)
        has_failed |= residual >= before
        if operator.is_low_precision:
            is_slow = residual > np.maximum(2 * tol, FLOAT32_MOST_LEFT * before)
            operator.is_low_precision = not (is_slow | has_failed)[active].any()
        else:
            active, R = active[~has_failed[active]], R[:, ~has_failed[active]]


def _goals(residual: Vector, tol: float, is_low_precision: bool) -> Vector:
    final = np.maximum(MARGIN * tol, 100 * EPSILON * residual)
    if not is_low_precision:
        return final
    return np.where(FLOAT32_GAIN * residual > 4 * final, FLOAT32_GAIN * residual, final)
