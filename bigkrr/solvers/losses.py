"""Convex losses ℓ(y, f), for minimising Σ w ℓ(y, f(x)) + (alpha / 2) ‖f‖²."""

from abc import ABC, abstractmethod

import numpy as np
from scipy import special

from bigkrr.arrays import EPSILON, Matrix
from bigkrr.errors import InputError

PROBE = 1e-6  # The step of the differences that check a gradient, relative to the size of y and f.


class Loss(ABC):
    """A loss that is convex in the prediction f, with a continuous first derivative.

    Each method takes two arrays of one shape, and returns a third, entry by entry. Set `key` to a text that
    changes whenever the loss does; without one, a fit is not resumed from a work directory.
    """

    key: str | None = None

    @abstractmethod
    def value(self, y: Matrix, f: Matrix) -> Matrix:
        """ℓ(y, f)"""

    @abstractmethod
    def gradient(self, y: Matrix, f: Matrix) -> Matrix:
        """∂ℓ/∂f"""

    @abstractmethod
    def curvature(self, y: Matrix, f: Matrix) -> Matrix:
        """∂²ℓ/∂f², which may be zero."""

    def cautious_curvature(self, y: Matrix, f: Matrix) -> Matrix:
        """A positive stand-in for `curvature`, used while Newton's steps overshoot. It affects only speed."""
        return np.full(f.shape, np.mean(self.curvature(y, f)) or 1.0)


class Squared(Loss):
    """(y − f)² / 2"""

    key = "squared"

    def value(self, y: Matrix, f: Matrix) -> Matrix:
        return (f - y) ** 2 / 2

    def gradient(self, y: Matrix, f: Matrix) -> Matrix:
        return f - y

    def curvature(self, y: Matrix, f: Matrix) -> Matrix:
        return np.ones(f.shape)


class Huber(Loss):
    """Squared for errors up to `delta`, and linear beyond."""

    def __init__(self, delta: float) -> None:
        self.delta, self.key = delta, f"huber {delta!r}"

    def value(self, y: Matrix, f: Matrix) -> Matrix:
        return special.huber(self.delta, f - y)

    def gradient(self, y: Matrix, f: Matrix) -> Matrix:
        return np.clip(f - y, -self.delta, self.delta)

    def curvature(self, y: Matrix, f: Matrix) -> Matrix:
        return (np.abs(f - y) <= self.delta).astype(float)

    def cautious_curvature(self, y: Matrix, f: Matrix) -> Matrix:
        """The curvature of the parabola that touches the loss from above, as in reweighted least squares."""
        return self.delta / np.maximum(np.abs(f - y), self.delta)


class Logistic(Loss):
    """log(1 + exp(−y f)), for y = ±1."""

    key = "logistic"

    def value(self, y: Matrix, f: Matrix) -> Matrix:
        return np.logaddexp(0, -y * f)

    def gradient(self, y: Matrix, f: Matrix) -> Matrix:
        return -y * special.expit(-y * f)

    def curvature(self, y: Matrix, f: Matrix) -> Matrix:
        return special.expit(f) * special.expit(-f)


class Softmax(Loss):
    """−log softmax(f)[class], where y is positive in the column of each row's class.

    It alone couples a row's columns: its Hessian is diag(p) − p pᵀ, and `curvature` returns p.
    """

    key = "softmax"

    def value(self, y: Matrix, f: Matrix) -> Matrix:
        return -special.log_softmax(f, axis=1) * (y > 0)

    def gradient(self, y: Matrix, f: Matrix) -> Matrix:
        return self.curvature(y, f) - (y > 0)

    def curvature(self, y: Matrix, f: Matrix) -> Matrix:
        return special.softmax(f, axis=1)


def checked_curvature(loss: Loss, y: Matrix, f: Matrix) -> Matrix:
    curvature = loss.curvature(y, f)
    if not (isinstance(loss, Softmax) or (curvature >= 0).all()):
        raise InputError(f"{type(loss).__name__}.curvature is negative or NaN: the loss must be convex.")
    return curvature


def require_in_range(y: Matrix) -> None:
    if not 1e-140 < (largest := np.abs(y).max() or 1) < 1e140:
        raise InputError(
            f"The targets reach {largest:.1e}, whose square this loss cannot hold in float64. Rescale them."
        )


def require_consistent(loss: Loss, y: Matrix, f: Matrix) -> None:
    """Refuse a loss whose `gradient` disagrees with its `value`: the solver would minimise another loss.

    A convex function's slope lies between its differences to the left and to the right.
    """
    if type(loss).__module__ == __name__:
        return
    name = type(loss).__name__
    for method in (loss.value, loss.gradient, loss.curvature):
        result = method(y, f)
        if np.shape(result) != f.shape or not np.isfinite(result).all():
            raise InputError(f"{name}.{method.__name__} must return one finite number for each entry of f.")
    step = PROBE * (np.abs(f) + (np.median(np.abs(y)) or 1))
    before, value, after = (loss.value(y, f + side * step) for side in (-1, 0, 1))
    gradient = loss.gradient(y, f)
    slack = 1e-4 * (np.abs(gradient) + np.abs(gradient).mean())
    slack += 100 * EPSILON * (np.abs(value) + np.abs(value).mean() + np.abs(f * gradient)) / step
    is_wrong = (gradient < (value - before) / step - slack) | (gradient > (after - value) / step + slack)
    if is_wrong.any():
        at = np.unravel_index(is_wrong.argmax(), f.shape)
        raise InputError(
            f"At y = {y[at]:g} and f = {f[at]:g}, {name}.gradient gives {gradient[at]:g}, but the slope of "
            f"its value is {(after - before)[at] / (2 * step[at]):g}. The two must agree, and be convex in f."
        )
