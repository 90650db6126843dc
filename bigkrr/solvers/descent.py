"""Minimise a convex function of a few unknowns, of which each value and gradient costs a pass over the rows.

Progress is measured by √(gᵀH⁻¹g), which for the squared loss is how far the fitted values are from the optimum's.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from bigkrr.arrays import EPSILON, Matrix, Vector, column_dots, ratio
from bigkrr.solvers.solution import Stop

PATIENCE = 12  # Steps in a row that gain nothing, before the solve is given up.
MEMORY = 30  # Pairs of steps and changes of the gradient.
SHORTENINGS = 40
LEAST_DAMPING = 1e-9
NEAR = 1e-3  # A Hessian from a point with this residual may judge the last one.

Inverse = Callable[[Matrix], Matrix]
Evaluate = Callable[[Matrix], tuple[Vector, Matrix]]  # To a value for each column, and the gradient.


@dataclass
class Descent:
    """The state of a solve, which stays valid if it is interrupted."""

    point: Matrix
    scale: Vector  # What a residual is relative to, for each column or for all together.
    n_iter: int = 0
    residual: Vector | None = None
    value: Vector | None = None

    @property
    def worst(self) -> float:
        return 1.0 if self.residual is None else float(self.residual.max())


class Hessians(Protocol):
    price: float  # Of one, in passes.

    def __call__(self, point: Matrix, damping: float) -> Inverse: ...


def minimise_quadratic(
    state: Descent, evaluate: Evaluate, inverse: Inverse, tol: float, last: int, observe: Callable[[], None]
) -> Stop:
    """Conjugate gradient on independent columns. Each step interpolates two true gradients, so none drifts."""
    state.value, G = evaluate(state.point)
    Z = inverse(G)
    D, is_sure, least, idle = -Z, True, np.inf, 0
    while True:
        squares = np.maximum(column_dots(G, Z), 0)
        state.residual = np.sqrt(squares) / state.scale
        observe()
        if state.worst <= tol and is_sure:
            return "tolerance"
        least, idle = (state.worst, 0) if state.worst < 0.8 * least else (least, idle + 1)
        if idle > PATIENCE or state.n_iter >= last:
            return "stagnation" if idle > PATIENCE else "max_iter"
        D *= state.residual > tol
        trial = evaluate(state.point + D)[1]
        slope, curvature = column_dots(D, G), column_dots(D, trial - G)
        step = np.where(curvature > 0, ratio(-slope, curvature), 1.0 * ~D.any(axis=0))
        is_sure = bool((np.abs(step - 1) <= 1).all())  # A long extrapolation magnifies rounding.
        state.point, state.value = state.point + step * D, state.value + step * slope / 2
        G, earlier = G + step * (trial - G), Z
        Z = inverse(G)
        D = np.maximum(ratio(column_dots(G, Z - earlier), squares), 0) * D - Z
        state.n_iter += 1


def minimise_convex(
    state: Descent,
    evaluate: Evaluate,
    hessians: Hessians,
    damping: float,
    tol: float,
    last: int,
    observe: Callable[[], None],
) -> Stop:
    """Newton's method on all the columns together. Between two Hessians, L-BFGS corrects the earlier one."""
    state.value, G = evaluate(state.point)
    pairs: deque[tuple[Matrix, Matrix]] = deque(maxlen=MEMORY)
    inverse, age, lifetime, made_at = None, 0, hessians.price / 2, 1.0
    least, lowest, idle = np.inf, np.inf, 0
    while True:
        if inverse is None:
            inverse, age = hessians(state.point, max(damping, LEAST_DAMPING)), 0
            pairs.clear()
        D = -_corrected(inverse, pairs, G)
        before, decrement = state.worst, max(-_dot(G, D), _dot(G, inverse(G)), 0)
        state.residual = np.sqrt(decrement) / state.scale
        made_at = made_at if age else state.worst
        observe()
        if state.worst <= tol:
            if made_at <= NEAR:
                return "tolerance"
            inverse = None
            continue
        if age >= lifetime and state.worst > before / 5:
            inverse, lifetime = None, lifetime * (1.3 if state.worst < 0.1 else 1)
            continue
        value = state.value.sum()
        idle = 0 if state.worst < 0.7 * least or value < lowest - 1e-13 * abs(value) else idle + 1
        least, lowest = min(least, state.worst), min(lowest, value)
        if idle > PATIENCE or state.n_iter >= last:
            return "stagnation" if idle > PATIENCE else "max_iter"
        length, state.value, later = _search(evaluate, state.point, state.value, G, D)
        if _dot(D, later - G) > 0:
            pairs.append((length * D, later - G))
        damping = damping / 4 if length == 1 else min(max(3 * damping, 1e-4), 1) if length < 0.3 else damping
        state.point, G, age = state.point + length * D, later, age + 1
        state.n_iter += 1


def _corrected(inverse: Inverse, pairs: deque[tuple[Matrix, Matrix]], G: Matrix) -> Matrix:
    """The two-loop recursion of L-BFGS."""
    shares = []
    for step, change in reversed(pairs):
        shares.append(_dot(step, G) / _dot(step, change))
        G = G - shares[-1] * change
    Z = inverse(G)
    for (step, change), share in zip(pairs, reversed(shares), strict=True):
        Z = Z + (share - _dot(change, Z) / _dot(step, change)) * step
    return Z


def _search(
    evaluate: Evaluate, point: Matrix, value: Vector, G: Matrix, D: Matrix
) -> tuple[float, Vector, Matrix]:
    """A step's length, and the value and gradient there. Slopes keep their digits where values do not."""
    first, length = _dot(G, D), 1.0
    for _ in range(SHORTENINGS):
        found, later = evaluate(point + length * D)
        slope, rise = _dot(later, D), found.sum() - value.sum()
        if not np.isfinite(slope + rise):
            length /= 16
        elif slope <= 0 or (slope < -0.8 * first and rise <= 1e3 * EPSILON * np.abs(value).sum()):
            return length, found, later
        else:
            length *= np.clip(first / (first - slope), 0.05, 0.8)
    return 0.0, value, G


def _dot(A: Matrix, B: Matrix) -> np.float64:
    return np.einsum("ij,ij", A, B)
