"""A `Risk` taken to its minimum, by the solver that suits its loss."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from bigkrr.arrays import EPSILON, Matrix, Vector, column_norms
from bigkrr.errors import InputError
from bigkrr.kernels.engine import finite
from bigkrr.operators.streamed.risk import Risk, ScaledLoss
from bigkrr.operators.streamed.sampling import Sample, TargetStatistics
from bigkrr.runtime.blas import blas_for
from bigkrr.solvers.descent import (
    Curvature,
    Descent,
    Inverse,
    count_grams,
    minimise_convex,
    minimise_quadratic,
)
from bigkrr.solvers.losses import Logistic, Loss, Softmax, Squared, require_consistent, require_in_range
from bigkrr.solvers.newton import Objective
from bigkrr.solvers.solution import Solution, stop_reason

MAX_STEPS = 1000
BULK = 6  # Median slopes. Heavy rows may not hide the others behind more.


@dataclass(frozen=True)
class InitialPoint:
    """Where the solves of one set of targets begin, and what their residuals are relative to."""

    scaled_loss: ScaledLoss
    intercept: Vector
    scale: Vector
    damping: float = 0.0
    bulk: float = 1.0  # The ordinary rows' share of the scale.

    @classmethod
    def of(cls, statistics: TargetStatistics, loss: Loss, fit_intercept: bool) -> "InitialPoint":
        spread = statistics.weighted
        zeros = np.zeros(len(spread.mean))
        if type(loss) is Squared:
            offset = spread.mean * fit_intercept
            return cls(ScaledLoss(loss, offset, spread.unit), zeros, zeros + math.sqrt(spread.weight))
        require_in_range(np.abs(spread.mean) + spread.unit * spread.norm.any())
        Y, masses, intercept = statistics.sample.rows.Y, statistics.sample.masses, zeros
        if not isinstance(loss, Logistic | Softmax):  # A rare class may be missing from the sample.
            intercept = Objective(loss, Y, masses, 1.0, fit_intercept).start.intercept
        values = np.broadcast_to(intercept, Y.shape)
        require_consistent(loss, Y, values)
        slopes = np.sqrt(masses[:, 0]) * column_norms(loss.gradient(Y, values).T)
        typical = np.average(loss.cautious_curvature(Y, values).mean(axis=1), weights=masses[:, 0])
        size = float(column_norms(slopes[:, None])[0]) or math.sqrt(spread.weight * typical) * spread.unit[0]
        bulk = float(np.clip(BULK * np.median(slopes) * math.sqrt(len(Y)) / size, 1e-6, 1))
        damping = float(not loss.curvature(Y, values).all())  # Where the loss is straight, Newton overshoots.
        return cls(
            ScaledLoss(loss, zeros, zeros + 1),
            intercept,
            np.array([size / math.sqrt(typical)]),
            damping,
            bulk,
        )

    def repeated(self, times: int) -> "InitialPoint":
        """The initial point for the same targets under several penalties."""
        intercept, scale = np.tile(self.intercept, times), np.tile(self.scale, times)
        return replace(
            self, scaled_loss=replace(self.scaled_loss, repeats=times), intercept=intercept, scale=scale
        )

    def start(self, width: int, earlier: Matrix | None = None) -> Matrix:
        """The first point in a space of this width. A space that has grown keeps the `earlier` coefficients."""
        known = self.intercept[None] if earlier is None else earlier
        return np.vstack([known, np.zeros((1 + width - len(known), known.shape[1]))])


class Minimiser:
    """Minimises a `Risk`. With a `pilot`, a Hessian sums about `n_rows` rows, which changes only the steps."""

    def __init__(
        self,
        risk: Risk,
        initial: InitialPoint,
        pilot: Sample | None = None,
        n_rows: int = 0,
        seed: tuple[int, ...] = (),
    ) -> None:
        self.risk, self._initial, self._pilot, self._n_rows, self._seed = risk, initial, pilot, n_rows, seed
        self.curvature: Curvature | None = None  # The latest.
        width, n_summed = risk.space.functions.width, risk.passes.n_rows if pilot is None else n_rows
        n_grams = count_grams(len(risk.alphas) if isinstance(risk.scaled_loss.loss, Softmax) else 1, width)
        self.price = 1 + (1 + n_grams) * n_summed * width**2 / max(risk.passes.n_rows * risk.row_flops, 1)

    def __call__(self, point: Matrix, damping: float) -> Inverse:
        risk, thinning = self.risk, None
        if self.curvature is None or not risk.scaled_loss.is_quadratic:
            self.curvature = None  # Its memory is needed.
            if self._pilot is not None:
                thinning = risk.thinning(point, damping, self._pilot, self._n_rows, self._seed)
            self.curvature, self._right = risk.curvature(point, damping, thinning)
        return partial(self.curvature.solve, alphas=risk.alphas)

    def run(
        self, state: Descent, tol: float, max_iter: int | None, observe: Callable[[], None] = lambda: None
    ) -> Solution:
        """Solve from `state`. The coefficients are those of the features, for the scaled targets."""
        risk, initial, first, history = self.risk, self._initial, state.n_iter, {}
        last, progress = first + (max_iter or MAX_STEPS), risk.passes.runtime.progress

        def watch() -> None:
            if not np.isfinite(state.worst):
                raise InputError("The loss or its gradient is not finite. Scale the columns and the targets.")
            history[state.n_iter] = state.worst
            observe()
            fraction = math.log(np.clip(state.worst, tol, 1)) / math.log(tol)
            progress.report("solving", fraction, state.n_iter, state.worst)

        def evaluate(point: Matrix) -> tuple[Vector, Matrix]:
            value, gradient = risk.evaluate(point)
            return value, finite(gradient)

        with blas_for(len(state.point)), np.errstate(over="ignore", invalid="ignore"):
            if risk.scaled_loss.is_quadratic:
                inverse = self(state.point, 0)
                if not state.point.any():  # The optimum of the Hessian's own rows saves a pass or two.
                    state.point, state.n_iter = inverse(self._right), state.n_iter + 1
                stop = minimise_quadratic(state, evaluate, inverse, tol, last, watch)
            else:
                stop = minimise_convex(
                    state, risk.evaluate, self, initial.damping, tol * initial.bulk, last, watch
                )
        assert state.residual is not None
        floor = self._floor(state)
        return Solution(
            state.point[1:],
            state.point[0],
            risk.alphas,
            state.residual,
            floor,
            stop_reason(stop, state.residual, floor, tol),
            state.n_iter,
            tuple(history.items())[:-1],
        )

    def _floor(self, state: Descent) -> Vector:
        """The least residual: from the sums' rounding, as the whitener magnifies it, and targets far from zero."""
        risk, whitener = self.risk, self.risk.space.whitener
        gain = (
            1.0 if whitener is None or not whitener.size else np.linalg.norm(whitener) / whitener[0, 0] ** 2
        )
        size = np.maximum(np.abs(state.point).max(axis=0), 1) if risk.scaled_loss.is_quadratic else 1.0
        floor = 16 * EPSILON * (size + gain / np.sqrt(risk.alphas))
        return floor if risk.scaled_loss.is_quadratic else floor.max(keepdims=True)
