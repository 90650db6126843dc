"""Newton's method for Σ w ℓ(y, K c + b) + (α / 2) cᵀK c, with the loss's Hessian H = S Sᵀ row by row.

The optimum has g = w ℓ′ + α c = 0 and, with an intercept, Σ c = 0. Every step keeps the second condition, and
‖g / √w‖ measures the first. For the squared loss that is the residual of the ridge system.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import numpy as np
from scipy import linalg, optimize

from bigkrr.arrays import EPSILON, Matrix, Vector, column_norms, ratio
from bigkrr.errors import InputError
from bigkrr.solvers.losses import Loss, Softmax, checked_curvature
from bigkrr.solvers.solution import FLOOR_FACTOR, DualSolution, Stop
from bigkrr.solvers.system import ALL, Columns, System, TallMatrix, TargetSpread, UsedRows

FLAT = 1e-4  # Of the largest curvature. Dividing by less would drown the other rows.

# Each step builds and factorises a matrix whose side is classes × rank.
CORE_SIZE = 6144
CORE_GROWTH = 18  # Times √n: building it then costs about as much as the step's sweeps.

FORCING = 0.1  # The most of the gradient that an inexact step may leave.
PATIENCE = 5  # Steps in a row that gain nothing, before the solve is given up.
BISECTIONS = 60


class Hessian(ABC):
    """A loss's second derivatives, which act on each row of an (n_samples, n_outputs) array."""

    def __init__(self, curvature: Matrix, weights: Matrix) -> None:
        self.curvature, self.weights = curvature, weights
        self.roots = np.sqrt(weights * curvature)
        self._is_curved = curvature > FLAT * curvature.max()

    @abstractmethod
    def root(self, U: Matrix) -> Matrix:
        """S U"""

    @abstractmethod
    def root_transposed(self, V: Matrix) -> Matrix:
        """SᵀV"""

    @abstractmethod
    def split(self, G: Matrix) -> tuple[Matrix, Matrix]:
        """A and a remainder, with G = S A + remainder. The remainder is that of the flat entries."""

    @abstractmethod
    def constant_for(self, V: Matrix) -> Vector:
        """The constant row b for which H b has the column sums of V."""

    def times(self, V: Matrix) -> Matrix:
        return self.root(self.root_transposed(V))


class RowwiseHessian(Hessian):
    """The Hessian of a loss with one output: one number for each row."""

    def root(self, U: Matrix) -> Matrix:
        return self.roots * U

    def root_transposed(self, V: Matrix) -> Matrix:
        return self.roots * V

    def split(self, G: Matrix) -> tuple[Matrix, Matrix]:
        return ratio(G, self.roots * self._is_curved), G * ~self._is_curved

    def constant_for(self, V: Matrix) -> Vector:
        return V.sum(axis=0) / np.sum(self.roots**2)


class SoftmaxHessian(Hessian):
    """w (diag(p) − p pᵀ) for each row, with S = √w (diag(√p) − p √pᵀ). The probabilities are `curvature`."""

    def root(self, U: Matrix) -> Matrix:
        scaled = self.roots * U
        return scaled - self.curvature * scaled.sum(axis=1, keepdims=True)

    def root_transposed(self, V: Matrix) -> Matrix:
        return self.roots * (V - (self.curvature * V).sum(axis=1, keepdims=True))

    def split(self, G: Matrix) -> tuple[Matrix, Matrix]:
        flat = G * ~self._is_curved
        # The rows of G sum to zero, and so do those of any S A.
        return ratio(G, self.roots * self._is_curved), flat - self.curvature * flat.sum(axis=1, keepdims=True)

    def constant_for(self, V: Matrix) -> Vector:
        return self.total_inverse @ V.sum(axis=0)

    def pair_weights(self, first: int) -> Matrix:
        """w p[first] p[other] for each class, and zero for `first` itself: H is the Laplacian of these."""
        pairs = self.weights * self.curvature[:, [first]] * self.curvature
        pairs[:, first] = 0
        return pairs

    @cached_property
    def total_inverse(self) -> Matrix:
        """The pseudo-inverse of H summed over the rows."""
        pairs = (self.weights * self.curvature).T @ self.curvature
        np.fill_diagonal(pairs, 0)
        return linalg.pinvh(np.diag(pairs.sum(axis=1)) - pairs, rtol=1e-13)


def most_rank(n_rows: int, n_classes: int, memory: int) -> int:
    """The largest rank of a low-rank preconditioner for a softmax system."""
    return min(CORE_SIZE, CORE_GROWTH * math.isqrt(n_rows), math.isqrt(memory // 100)) // n_classes


class SoftmaxSystem(System):
    """A Newton step's system for all the classes, flattened to one column. P keeps Σ c = 0 for an intercept."""

    def __init__(self, hessian: SoftmaxHessian, B: Matrix, alpha: float, fit_intercept: bool) -> None:
        self.hessian, self._B, self._fit_intercept = hessian, B, fit_intercept
        self.alphas, self.groups = np.array([alpha]), np.zeros(1, np.intp)

    @cached_property
    def right_side(self) -> Matrix:
        return self._project(self._B).reshape(-1, 1)

    def lift(self, U: Matrix, columns: Columns = ALL) -> Matrix:
        return self.hessian.root(self._project(U.reshape(self._B.shape)))

    def lower(self, V: Matrix, columns: Columns = ALL) -> Matrix:
        return self._project(self.hessian.root_transposed(V.reshape(self._B.shape))).reshape(-1, 1)

    def solution(self, U: Matrix, products: Matrix, sizes: Vector, stop: Stop, tol: float) -> DualSolution:
        residual, zero = self.errors(self.right_side - self.lower(products) - self.alphas * U), np.zeros(1)
        products = products.reshape(self._B.shape)
        return DualSolution(
            self.lift(U), zero, self.alphas, residual, zero, stop, products=products, norms=zero
        )

    def _project(self, U: Matrix) -> Matrix:
        hessian = self.hessian
        return (
            U - hessian.root_transposed(hessian.constant_for(hessian.root(U))) if self._fit_intercept else U
        )

    def factor_products(self, factor: TallMatrix) -> Iterator[Matrix]:
        """GᵀG, with one block for each pair of classes."""
        hessian = self.hessian
        n_classes, rank = hessian.curvature.shape[1], factor.rank
        core, sums = np.zeros((n_classes, rank, n_classes, rank)), np.zeros((n_classes, rank, n_classes))
        for first in range(n_classes):
            pairs = hessian.pair_weights(first)
            for second in range(first):
                if pairs[:, second].any():
                    block = factor.weighted_products(pairs[:, second])
                    core[first, :, second] = core[second, :, first] = -block
                    core[first, :, first] += block
                    core[second, :, second] += block
            if self._fit_intercept:
                sums[first] = -factor.project(pairs)
                sums[first, :, first] = -sums[first].sum(axis=1)
        square, tall = core.reshape(n_classes * rank, -1), sums.reshape(-1, n_classes)
        if self._fit_intercept:
            square -= tall @ hessian.total_inverse @ tall.T
        yield square


class Steps(Protocol):
    """The parts of a Newton step that involve K."""

    def multiply(self, V: Matrix) -> Matrix: ...

    def solve(self, hessian: Hessian, B: Matrix, accuracy: float) -> tuple[Matrix, Matrix]:
        """E = S P U and K E, where (P SᵀK S P + αI) U = P B up to a residual of norm `accuracy`."""


@dataclass(frozen=True)
class Point:
    """A function K c + b, or a direction among those."""

    coefficients: Matrix  # (n_samples, n_outputs)
    products: Matrix  # K c
    intercept: Vector

    @cached_property
    def values(self) -> Matrix:
        return self.products + self.intercept

    def moved(self, direction: "Point", length: float) -> "Point":
        return Point(
            self.coefficients + length * direction.coefficients,
            self.products + length * direction.products,
            self.intercept + length * direction.intercept,
        )


@dataclass(frozen=True)
class Objective:
    """The penalised loss, with its gradient and Hessian."""

    loss: Loss
    Y: Matrix
    weights: Matrix  # (n_samples, 1)
    alpha: float
    fit_intercept: bool

    def value(self, point: Point) -> float:
        losses = np.sum(self.weights * self.loss.value(self.Y, point.values))
        return float(losses + self.alpha / 2 * np.vdot(point.coefficients, point.products))

    def gradient(self, point: Point) -> Matrix:
        return self.weights * self.loss.gradient(self.Y, point.values) + self.alpha * point.coefficients

    def norm(self, G: Matrix) -> float:
        return float(column_norms(ratio(G, np.sqrt(self.weights)).reshape(-1, 1))[0])

    def hessian(self, point: Point, damping: float) -> Hessian:
        curvature = checked_curvature(self.loss, self.Y, point.values)
        if isinstance(self.loss, Softmax):
            return SoftmaxHessian(curvature, self.weights)
        damping = damping if (self.weights * curvature).any() else 1.0
        if damping:
            curvature = np.maximum(curvature, damping * self.loss.cautious_curvature(self.Y, point.values))
        return RowwiseHessian(curvature, self.weights)

    @cached_property
    def start(self) -> Point:
        """The best constant function."""
        zeros = np.zeros(self.Y.shape)
        if not self.fit_intercept:
            return Point(zeros, zeros, zeros[0])
        if isinstance(self.loss, Softmax):
            totals = (self.weights * (self.Y > 0)).sum(axis=0)
            logits = np.log(np.maximum(totals / totals.sum(), EPSILON))
            return Point(zeros, zeros, logits - logits.mean())

        def slope(constant: float) -> float:
            return float(
                np.clip(np.sum(self.weights * self.loss.gradient(self.Y, zeros + constant)), -1e300, 1e300)
            )

        reach = 1.0
        while not slope(-reach) <= 0 <= slope(reach):
            reach *= 16
            if reach > 1e150:
                raise InputError("No finite intercept minimises this loss on these targets.")
        constant = self.Y[0, 0]
        if slope(constant):
            constant = optimize.brentq(slope, -reach, reach, xtol=1e-300, maxiter=200, disp=False)
        return Point(zeros, zeros, np.array([constant]))


class Newton:
    """One solve by Newton's method. The attributes are its state, which stays valid if it is interrupted."""

    def __init__(self, objective: Objective, steps: Steps) -> None:
        self._objective, self._steps = objective, steps
        self.point = objective.start
        self.n_iter = 0
        self.floor = 0.0
        # Where the loss is straight, a plain Newton step overshoots by far.
        self.damping = float(not objective.loss.curvature(objective.Y, self.point.values).all())
        self._scale = objective.norm(objective.gradient(self.point))
        slopes = objective.loss.gradient(objective.Y, self.point.values)
        self._bulk = np.hypot.reduce(
            TargetSpread.of(slopes, UsedRows.of(objective.weights), objective.weights).median
        )

    @property
    def residual(self) -> float:
        """The gradient's norm, relative to that of the best constant function, or of its bulk if that is less."""
        return self._relative(self._objective.gradient(self.point))

    def minimise(self, tol: float, last_iteration: int, observe: Callable[[], None]) -> Stop:
        """Take steps until the residual is within `tol`. On return, `point` has a freshly computed K c."""
        objective = self._objective
        least, lowest, idle = self.residual, objective.value(self.point), 0
        while True:
            if self.residual <= tol or idle >= PATIENCE or self.n_iter >= last_iteration:
                self._recompute()
                if self.residual <= tol:
                    return "tolerance"
                if idle >= PATIENCE:
                    return "precision" if self.residual <= self.floor else "stagnation"
                if self.n_iter >= last_iteration:
                    return "max_iter"
            residual = self.residual
            forcing = max(min(FORCING, residual**0.5), tol / residual / 4) * 0.03**idle
            direction = self._direction(forcing)
            length = self._length(direction, least)
            self.point = self.point.moved(direction, length)
            self.n_iter += 1
            if length > 0.9:
                self.damping /= 10
            elif length < 0.3:
                self.damping = min(max(3 * self.damping, 1e-4), 1)
            value = objective.value(self.point)
            has_gained = self.residual < 0.7 * least or value < lowest - 1e-10 * abs(lowest)
            least, lowest, idle = min(least, self.residual), min(lowest, value), 0 if has_gained else idle + 1
            observe()

    def _direction(self, forcing: float) -> Point:
        """Solve H (K d + δ) + α d = −g. Where H is flat, d is known; the rest is a weighted ridge system."""
        objective, alpha = self._objective, self._objective.alpha
        G, hessian = objective.gradient(self.point), objective.hessian(self.point, self.damping)
        curved, flat = hessian.split(G)
        D, KD = -flat / alpha, np.zeros(G.shape)
        if D.any():
            if objective.fit_intercept:
                D -= hessian.times(hessian.constant_for(D + self.point.coefficients))
            KD = self._steps.multiply(D)
        accuracy = forcing * objective.norm(G) / np.sqrt(hessian.curvature.max())
        E, KE = self._steps.solve(hessian, -curved - hessian.root_transposed(KD), accuracy)
        D, KD = D + E, KD + KE
        shift = hessian.constant_for(-G - alpha * D - hessian.times(KD))
        return Point(D, KD, shift * objective.fit_intercept)

    def _length(self, direction: Point, least: float) -> float:
        """A line search on slopes, which keep their digits near the optimum, where values do not."""
        objective = self._objective

        def slope(length: float) -> float:
            G = objective.gradient(self.point.moved(direction, length))
            return float(np.vdot(G, direction.values))  # The intercept's term is right because Σ c = 0.

        # The objective is blind to K's null space, and the gradient's norm is not.
        if self._relative(objective.gradient(self.point.moved(direction, 1))) <= least / 2:
            return 1.0
        enough = -0.1 * slope(0)
        if not enough > 0:
            return 0.0
        low, length, high = 0.0, 1.0, 1.0
        for _ in range(BISECTIONS):
            found = slope(length)
            if abs(found) <= enough or (found < 0 and length == 1):
                return length
            low, high = (length, high) if found < 0 else (low, length)
            length = (low + high) / 2
        return low

    def _recompute(self) -> None:
        """Compute K c afresh. How far the sum of the steps had drifted from it shows what float64 can resolve."""
        old = self.point
        if old.coefficients.any():
            self.point = Point(old.coefficients, self._steps.multiply(old.coefficients), old.intercept)
        noise = 4 * np.abs(self.point.products - old.products) + FLOOR_FACTOR * np.abs(old.values)
        self.floor = self.effect_of(noise) + FLOOR_FACTOR

    def effect_of(self, errors: Matrix) -> float:
        """How much these errors in K c change the residual."""
        objective = self._objective
        return self._relative(
            objective.weights * objective.loss.curvature(objective.Y, self.point.values) * errors
        )

    def _relative(self, G: Matrix) -> float:
        unweighted = column_norms(ratio(G, self._objective.weights).reshape(-1, 1))[0]
        return max(self._objective.norm(G) / (self._scale or 1), float(unweighted / self._bulk))
