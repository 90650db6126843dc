"""Minimise a convex function of a few unknowns, of which each value and gradient costs a pass over the rows.

Progress is measured by √(gᵀH⁻¹g), which for the squared loss is how far the fitted values are from the optimum's.
`Curvature` applies H⁻¹. Row 0 of a point is its intercept.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations
from typing import Protocol

import numpy as np
from scipy import linalg
from scipy.linalg import lapack

from bigkrr.arrays import EPSILON, Matrix, Vector, column_dots, ratio
from bigkrr.solvers.solution import Stop

PATIENCE = 12  # Steps in a row that gain nothing, before the solve is given up.
MEMORY = 30  # Pairs of steps and changes of the gradient.
SHORTENINGS = 40
LEAST_DAMPING = 1e-9
NEAR = 1e-3  # A Hessian from a point with this residual may judge the last one.

MOST_FACTORS = 3  # For more penalties, one eigendecomposition is cheaper.
COUPLED_SIDE, COUPLED_CLASSES = 3000, 12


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
    """Makes the inverse Hessian at a point."""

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


def is_coupled(n_classes: int, width: int) -> bool:
    """Whether a softmax gets its whole Hessian, from a matrix for each pair of classes, or one block for each."""
    return n_classes * (1 + width) <= COUPLED_SIDE and n_classes <= COUPLED_CLASSES


def count_grams(n_classes: int, width: int) -> int:
    """The number of matrices that a `Curvature` is made from. Any loss but a softmax counts as one class."""
    return max(n_classes * (n_classes - 1) // 2, 1) if is_coupled(n_classes, width) else n_classes


class Curvature:
    """The inverse of a penalised Hessian in a few features.

    It is made from the lower triangles of Σ share [1, φ][1, φ]ᵀ: one for all the columns, or those of a softmax.
    """

    def __init__(self, grams: Matrix, n_columns: int, fit_intercept: bool, is_softmax: bool = False) -> None:
        self._grams, self._n_columns, self._side = grams, n_columns, grams.shape[1]
        self._fit_intercept, self._is_softmax = fit_intercept, is_softmax
        self._roots: dict[tuple[int, float], Matrix] = {}
        if not fit_intercept:
            grams[:, :, 0], grams[:, 0, 0] = 0, 1

    def solve(self, R: Matrix, alphas: Vector) -> Matrix:
        if self._is_softmax:
            return self._solve_softmax(R, float(alphas[0]))
        if len(distinct := np.unique(alphas)) > MOST_FACTORS:
            return self._solve_by_eigenvalues(R, alphas)
        solved = np.empty(R.shape)
        for alpha in distinct:
            solved[:, alphas == alpha] = _solve(self.root(alpha), R[:, alphas == alpha])
        return solved

    def root(self, alpha: float, index: int = 0) -> Matrix:
        """The upper triangular R with RᵀR = H."""
        if (index, alpha) not in self._roots:
            self._roots[index, alpha] = _root(self._grams[index], self._penalties(alpha))
        return self._roots[index, alpha]

    def unwhiten(self, noise: Matrix, alpha: float) -> Matrix:
        """Points whose covariance is H⁻¹, from standard normal ones."""
        points = linalg.solve_triangular(self.root(alpha), noise, check_finite=False)
        points[0] *= self._fit_intercept
        return points

    def _penalties(self, alpha: float) -> Vector:
        return np.r_[0.0, np.full(self._side - 1, alpha)]

    def _solve_by_eigenvalues(self, R: Matrix, alphas: Vector) -> Matrix:
        total, means, values, vectors = self._spectrum
        slopes = vectors @ (vectors.T @ (R[1:] - np.outer(means, R[0])) / (values[:, None] + alphas))
        return np.vstack([R[0] / total - means @ slopes, slopes])

    @cached_property
    def _spectrum(self) -> tuple[float, Vector, Vector, Matrix]:
        """The eigendecomposition for the centred features, which leaves the unpenalised intercept out."""
        gram = self._grams[0]
        means = gram[1:, 0] / gram[0, 0]
        values, vectors = np.linalg.eigh(gram[1:, 1:] - np.outer(means, gram[1:, 0]))
        return gram[0, 0], means, np.maximum(values, EPSILON * np.trace(gram[1:, 1:])), vectors

    def _solve_softmax(self, R: Matrix, alpha: float) -> Matrix:
        if is_coupled(self._n_columns, self._side - 1):
            if not self._roots:
                self._roots[0, alpha] = self._coupled_root(alpha)
            solved = _solve(self._roots[0, alpha], R.T.ravel()).reshape(R.T.shape).T
        else:
            solved = np.column_stack([_solve(self.root(alpha, i), column) for i, column in enumerate(R.T)])
        # What all the classes share changes no probability.
        return solved - solved.mean(axis=1, keepdims=True)

    def _coupled_root(self, alpha: float) -> Matrix:
        n_classes, side = self._n_columns, self._side
        H = np.zeros((n_classes, side, n_classes, side))
        for (a, b), lower in zip(combinations(range(n_classes), 2), self._grams, strict=True):
            gram = np.tril(lower) + np.tril(lower, -1).T
            H[a, :, a] += gram
            H[b, :, b] += gram
            H[b, :, a] = -gram
        H[:, 0, :, 0] += np.trace(H[:, 0, :, 0]) / n_classes**2  # The intercepts' common shift is free.
        return _root(H.reshape(n_classes * side, -1), np.tile(self._penalties(alpha), n_classes))


def _root(lower: Matrix, penalties: Vector) -> Matrix:
    """The Cholesky factor. Where a penalty is lost in rounding, the diagonal is raised until there is one."""
    for share in (0, *EPSILON * 16.0 ** np.arange(1, 14)):
        H = lower.copy()
        H.flat[:: len(H) + 1] += penalties + share * lower.diagonal() + np.finfo(float).tiny
        root, failed = lapack.dpotrf(H.T, overwrite_a=True)
        if not failed:
            break
    return root


def _solve(root: Matrix, R: Matrix) -> Matrix:
    return linalg.cho_solve((root, False), R, check_finite=False)
