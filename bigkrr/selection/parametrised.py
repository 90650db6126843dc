"""A kernel as a function of theta, the logarithms of its scales and weights, with its gradient."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from bigkrr.arrays import Block, Matrix, Vector, column_dots, dense, is_sparse
from bigkrr.kernels.builtin import OF_SQUARES, Gaussian, Laplacian, Matern, RationalQuadratic
from bigkrr.kernels.engine import engine_for
from bigkrr.kernels.kernel import Kernel, Mapped, Product, Scaled, Sum

REPEATS = 900  # About how often one learning computes a subset's kernel matrix.
DIFFERENCE_STEP = 1e-4
SHARED_DEVIATION = 2.0  # Of the prior of a parameter that is no single column's.


class Gradient(NamedTuple):
    """A gradient in a kernel's parameters, and in its rows. Only distances and their combinations give the second."""

    theta: Vector
    rows: Any = math.nan


Pullback = Callable[[Matrix], Gradient]  # From a symmetric gradient in K.


class ParametrisedKernel(ABC):
    """A kernel with parameters theta. The search for them begins at theta = 0."""

    @property
    @abstractmethod
    def is_column_scale(self) -> Vector:
        """For each parameter: whether it is one column's departure from the common scale."""

    @abstractmethod
    def evaluate(self, theta: Vector, X: Block) -> tuple[Matrix, Pullback]:
        """The kernel matrix of X, and the function that carries a gradient in it back to theta."""

    @abstractmethod
    def kernel(self, theta: Vector, scale_factor: float = 1.0) -> Kernel:
        """The plain kernel at theta, with its scales multiplied by `scale_factor`."""

    def changed(self, name: str, factor: float) -> "ParametrisedKernel":
        """A copy in which one field of the underlying kernel, such as its period, is multiplied."""
        raise NotImplementedError

    def precisions(self, column_deviation: float) -> Vector:
        """The precision of each parameter's normal prior, given the deviation of a column's log scale."""
        return np.where(self.is_column_scale, column_deviation or 1, SHARED_DEVIATION) ** -2.0

    @property
    def size(self) -> int:
        return len(self.is_column_scale)


@dataclass(frozen=True)
class Fixed(ParametrisedKernel):
    """A kernel with nothing to learn."""

    given: Kernel

    @property
    def is_column_scale(self) -> Vector:
        return np.zeros(0, bool)

    def evaluate(self, theta: Vector, X: Block) -> tuple[Matrix, Pullback]:
        return engine_for(self.given).tile(X, X), lambda G: Gradient(np.zeros(0))

    def kernel(self, theta: Vector, scale_factor: float = 1.0) -> Kernel:
        return self.given

    def changed(self, name: str, factor: float) -> ParametrisedKernel:
        return Fixed(_changed(self.given, name, factor))


@dataclass(frozen=True)
class Distance(ParametrisedKernel):
    """A kernel of distances. The parameters are the common scale, and then each column's, if it has any."""

    base: Any
    start: Any  # Multiplies the columns: one number, or one for each.
    per_column: bool

    @cached_property
    def is_column_scale(self) -> Vector:
        return np.arange(1 + self.per_column * len(np.atleast_1d(self.start))) > 0

    def scales(self, theta: Vector) -> Any:
        return self.start * np.exp(theta[0] + (theta[1:] if self.per_column else 0))

    def kernel(self, theta: Vector, scale_factor: float = 1.0) -> Kernel:
        scales = scale_factor * self.scales(theta)
        return replace(self.base, gamma=scales**2 if type(self.base) in OF_SQUARES else scales)

    def changed(self, name: str, factor: float) -> ParametrisedKernel:
        return replace(self, base=_changed(self.base, name, factor))

    def evaluate(self, theta: Vector, X: Block) -> tuple[Matrix, Pullback]:
        if is_sparse(X):  # It has one scale, so columns of zeros change nothing.
            X = dense(X[:, np.union1d(X.indices, [0])])
        scales = self.scales(theta)
        U = (X - X[0]) * scales

        def tile(kernel: Kernel) -> Matrix:
            return _gram(kernel, U)

        K = tile(replace(self.base, gamma=1.0))

        def pullback(G: Matrix) -> Gradient:
            if type(self.base) is Laplacian:
                from bigkrr.selection.signed_sums import signed_sums

                in_U = -2 * signed_sums(np.ascontiguousarray(U.T), G * K).T
            else:
                H = G * _negative_slope(self.base, K, tile)
                in_U = 4 * (H @ U - H.sum(axis=1)[:, None] * U)
            by_column = column_dots(U, in_U)
            return Gradient(np.append(by_column.sum(), by_column if self.per_column else ()), in_U * scales)

        return K, pullback


def _gram(kernel: Kernel, X: Block) -> Matrix:
    return engine_for(kernel, REPEATS * X.shape[0] ** 2).tile(X, X)


def _negative_slope(base: Any, K: Matrix, tile: Callable[[Kernel], Matrix]) -> Matrix:
    """−dk/d(r²). A Matérn kernel's is that of the next rougher one."""
    if type(base) is Gaussian:
        return K
    if type(base) is RationalQuadratic:
        return K ** (1 + 1 / base.alpha)
    nu = getattr(base, "nu", 0.5)
    if nu == 0.5:
        with np.errstate(divide="ignore"):
            distances = np.log(K)
        np.putmask(distances, distances > -1e-9, -np.inf)
        distances *= -2
        return np.divide(K, distances, out=distances)
    return tile(Matern(math.sqrt(nu / (nu - 1)), nu - 1)) * (nu / (2 * nu - 2))


def _changed(kernel: Any, name: str, factor: float) -> Kernel:
    return replace(kernel, **{name: np.multiply(getattr(kernel, name), factor).tolist()})


@dataclass(frozen=True)
class VariedField(ParametrisedKernel):
    """A kernel whose field `name`, such as a period, is learnt by finite differences.

    The first parameter, times `unit`, is the logarithm of the factor on that field.
    """

    inner: ParametrisedKernel
    name: str
    unit: float = 1.0

    @cached_property
    def is_column_scale(self) -> Vector:
        return np.append(False, self.inner.is_column_scale)

    def evaluate(self, theta: Vector, X: Block) -> tuple[Matrix, Pullback]:
        K, pullback = self._at(theta[0]).evaluate(theta[1:], X)

        def slope(G: Matrix) -> float:
            kernels = (
                self._at(theta[0] + step).kernel(theta[1:]) for step in (DIFFERENCE_STEP, -DIFFERENCE_STEP)
            )
            above, below = (float(np.vdot(G, _gram(one, X))) for one in kernels)
            return (above - below) / (2 * DIFFERENCE_STEP)

        return K, lambda G: Gradient(np.append(slope(G), pullback(G).theta))

    def kernel(self, theta: Vector, scale_factor: float = 1.0) -> Kernel:
        return self._at(theta[0]).kernel(theta[1:], scale_factor)

    def changed(self, name: str, factor: float) -> ParametrisedKernel:
        return replace(self, inner=self.inner.changed(name, factor))

    def _at(self, value: float) -> ParametrisedKernel:
        return self.inner.changed(self.name, math.exp(self.unit * value))


@dataclass(frozen=True)
class Weighted(ParametrisedKernel):
    """A kernel times a weight. The first parameter is the logarithm of the weight over `start`."""

    inner: ParametrisedKernel
    start: float

    @cached_property
    def is_column_scale(self) -> Vector:
        return np.append(False, self.inner.is_column_scale)

    def evaluate(self, theta: Vector, X: Block) -> tuple[Matrix, Pullback]:
        (K, pullback), weight = self.inner.evaluate(theta[1:], X), self.start * math.exp(theta[0])

        def weighted(G: Matrix) -> Gradient:
            inner = pullback(G)
            return Gradient(weight * np.append(np.vdot(G, K), inner.theta), weight * inner.rows)

        return weight * K, weighted

    def kernel(self, theta: Vector, scale_factor: float = 1.0) -> Kernel:
        return Scaled(self.inner.kernel(theta[1:], scale_factor), self.start * math.exp(theta[0]))


@dataclass(frozen=True)
class Combined(ParametrisedKernel):
    """The sum or the product of two kernels."""

    kind: type[Sum] | type[Product]
    left: ParametrisedKernel
    right: ParametrisedKernel

    @cached_property
    def is_column_scale(self) -> Vector:
        return np.append(self.left.is_column_scale, self.right.is_column_scale)

    def precisions(self, column_deviation: float) -> Vector:
        return np.append(self.left.precisions(column_deviation), self.right.precisions(column_deviation))

    def evaluate(self, theta: Vector, X: Block) -> tuple[Matrix, Pullback]:
        first, second = np.split(theta, [self.left.size])
        (A, of_left), (B, of_right) = self.left.evaluate(first, X), self.right.evaluate(second, X)
        if self.kind is Sum:
            return A + B, lambda G: _joined(of_left(G), of_right(G))
        return A * B, lambda G: _joined(of_left(G * B), of_right(G * A))

    def kernel(self, theta: Vector, scale_factor: float = 1.0) -> Kernel:
        first, second = np.split(theta, [self.left.size])
        return self.kind(self.left.kernel(first, scale_factor), self.right.kernel(second, scale_factor))


def _joined(left: Gradient, right: Gradient) -> Gradient:
    return Gradient(np.append(left.theta, right.theta), left.rows + right.rows)


@dataclass(frozen=True)
class OnMappedRows(ParametrisedKernel):
    """A kernel that sees the rows through a fixed map, such as a warp or a choice of columns."""

    mapped: Mapped
    inner: ParametrisedKernel

    @property
    def is_column_scale(self) -> Vector:
        return self.inner.is_column_scale

    def precisions(self, column_deviation: float) -> Vector:
        return self.inner.precisions(column_deviation)

    def evaluate(self, theta: Vector, X: Block) -> tuple[Matrix, Pullback]:
        K, pullback = self.inner.evaluate(theta, self.mapped.map(X))
        return K, lambda G: Gradient(pullback(G).theta)

    def kernel(self, theta: Vector, scale_factor: float = 1.0) -> Kernel:
        return replace(self.mapped, kernel=self.inner.kernel(theta, scale_factor))
