"""What a solve found, how far to trust it, and the verdict on that."""

from dataclasses import dataclass, replace
from enum import Flag, auto
from typing import Any, Literal, get_args

import numpy as np

from bigkrr.arrays import EPSILON, Matrix, Vector
from bigkrr.errors import ConvergenceError, PrecisionWarning, warn_caller
from bigkrr.solvers.vectors import Vectors, dots, norms

Stop = Literal["tolerance", "precision", "singular", "stagnation", "max_iter"]  # From best to worst.

FLOOR_FACTOR = 4 * EPSILON


class Fallback(Flag):
    """The slower and safer ways. A solve begins with those that were planned, and takes others as it must."""

    NONE = 0
    FLOAT64 = auto()  # No float32 products.
    MINRES = auto()
    INDEFINITE = auto()  # A preconditioner that does not take K to be positive definite.
    PRECISE_FACTOR = auto()


@dataclass(frozen=True)
class Solution:
    """The result of a solve. Vectors have one value, and matrices one column, for each right side."""

    coefficients: Matrix
    intercept: Vector
    alphas: Vector
    residual: Vector  # True and relative.
    floor: Vector  # About the least residual that float64 allows.
    stop: Stop
    n_iter: int = 1
    history: tuple[tuple[int, float], ...] = ()  # (iteration, residual), before the last.
    resumed_from: int = 0
    fallbacks: Fallback = Fallback.FLOAT64


@dataclass(frozen=True, kw_only=True)
class DualSolution(Solution):
    """The solution of a dual system, with its products. Within a solve, the matrices are vectors of its space."""

    products: Matrix  # K c in float64, on every row, held out or not.
    norms: Vector  # From `rkhs_norms`.

    def concatenate(self, *others: "DualSolution") -> "DualSolution":
        """Join the solutions of further columns to this one. The worst stop counts."""
        if not others:
            return self
        parts = self, *others
        by_column = ("coefficients", "intercept", "alphas", "residual", "floor", "products", "norms")
        joined: dict[str, Any] = {
            name: np.hstack([getattr(part, name) for part in parts]) for name in by_column
        }
        return replace(
            parts[-1],
            **joined,
            stop=max((part.stop for part in parts), key=get_args(Stop).index),
            n_iter=max(part.n_iter for part in parts),
            history=sum((part.history for part in parts), ()),
            resumed_from=max(part.resumed_from for part in parts),
        )


def rkhs_norms(C: Vectors, products: Vectors) -> Vector:
    """√(cᵀKc) for each column, even where the square would leave float64's range. Negative, if the square is."""
    (lengths,) = norms(C)
    (squares,) = dots((C / np.where(lengths, lengths, 1), products))
    return np.sqrt(lengths) * np.sqrt(np.abs(squares)) * np.sign(squares)


def stop_reason(stop: Stop, residual: Vector, floor: Vector, tol: float) -> Stop:
    """Why a solve ended, once its true residual is known."""
    if stop == "singular":
        return stop
    if (residual <= tol).all():
        return "tolerance"
    if stop == "max_iter":
        return stop
    return "precision" if (residual <= np.maximum(floor, tol)).all() else "stagnation"


def require_convergence(
    solution: Solution,
    tol: float,
    quantity: str = "The residual",
    remedy: str = "Raise rank, alpha or tol",
    steps: str = "iterations",
    is_vector: bool = False,
    system: str = "The system",
) -> None:
    """Raise or warn if a solve missed `tol`. Only float64's own limits excuse that, and then with a warning."""
    worst = float(solution.residual.max())
    reached = f"{quantity} is {worst:.1e}, and tol is {tol:g}"
    message = {
        "tolerance": "",
        "singular": f"{system} is singular, so the solution of least norm is taken. A larger alpha avoids this.",
        "precision": f"{reached}, but float64 cannot vouch for less than {solution.floor.max():.1e} here. "
        "Raise alpha or tol, standardise the columns, or look for extreme targets and weights.",
        "stagnation": f"{reached}, and it has stopped falling. {remedy}, and check that the kernel is symmetric.",
        "max_iter": f"{reached}, after {solution.n_iter} {steps}. Raise max_iter; with a workdir, running again "
        f"goes on from here. Otherwise {remedy[0].lower()}{remedy[1:]}.",
    }[solution.stop]
    if solution.stop in ("stagnation", "max_iter"):
        raise ConvergenceError(
            message, solution.coefficients[:, 0] if is_vector else solution.coefficients, worst
        )
    if message:
        warn_caller(message, PrecisionWarning)
