"""Probabilities from a ridge classifier's scores: a softmax over one rising, piecewise-linear function of each."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from bigkrr.arrays import Indices, Matrix, Vector

KNOT_LEVELS = 0.002, 0.05, 0.2, 0.4, 0.6, 0.8, 0.95, 0.998
MOST_SCORES = 120_000  # That the function is fitted to.
LEAST_ROWS = 1000
FIRST_SLOPE = 2.5  # Scores estimate 2p − 1, so the logit's slope is 2 at p = ½, and steeper elsewhere.
BENDING = 0.7  # The prior's deviation of the change in log slope from one piece to the next.
SLOPE_DEVIATION = 3.0
# Beyond the knots. No row vouches for more certainty there, but the classes keep their order.
OUTER_SLOPE = 0.01


def log_softmax(scores: Matrix) -> Matrix:
    """Log-probabilities from logits. Two classes have one column, which is positive for the second."""
    if scores.shape[1] == 1:
        return -np.logaddexp(0, np.hstack([scores, -scores]))
    shifted = scores - scores.max(axis=1, keepdims=True, initial=-np.inf)
    return shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True))


@dataclass(frozen=True)
class ClassCalibration:
    """The logit at each of some scores. It is 0 at 0, so the likeliest class is always the predicted one."""

    knots: Vector
    logits: Vector

    @classmethod
    def of(cls, scores: Matrix, classes: Indices, weights: Vector) -> "ClassCalibration":
        """Fit the function to held-out rows, by their likelihood and a prior that keeps it smooth."""
        from scipy import optimize

        rows = slice(None, None, -(-len(scores) // max(MOST_SCORES // scores.shape[1], LEAST_ROWS)))
        scores, classes, weights = scores[rows], classes[rows], weights[rows] / weights[rows].mean()
        leading = np.sort(scores, axis=1)[:, -2:]
        knots = np.unique(np.append(np.quantile(leading, KNOT_LEVELS), 0.0))
        knots = knots if len(knots) > 1 else np.array([-1.0, 0.0, 1.0])
        lengths = _lengths(knots, scores)
        # As in Platt's scaling, half a row of doubt keeps the logits finite where no row is misclassified.
        wanted = np.eye(max(scores.shape[1], 2))[classes]
        wanted += (1 / wanted.shape[1] - wanted) / (len(scores) + 1)
        bends = np.diff(np.eye(len(knots) - 1), axis=0) / BENDING
        precision = bends.T @ bends + np.eye(len(knots) - 1) / SLOPE_DEVIATION**2 / (len(knots) - 1)

        def cost(point: Vector) -> tuple[float, Vector]:
            slopes, prior = FIRST_SLOPE * np.exp(point), precision @ point
            logs = log_softmax((lengths @ slopes).reshape(scores.shape))
            residuals = (weights[:, None] * (np.exp(logs) - wanted))[:, -scores.shape[1] :]
            value = point @ prior / 2 - weights @ (wanted * logs).sum(axis=1)
            return value / len(scores), (slopes * (residuals.ravel() @ lengths) + prior) / len(scores)

        start, options = np.zeros(len(knots) - 1), {"ftol": 1e-8, "gtol": 1e-6}
        found = optimize.minimize(cost, start, jac=True, bounds=[(-8, 8)] * len(start), options=options)
        return cls(knots, _lengths(knots, knots) @ (FIRST_SLOPE * np.exp(found.x)))

    def log_probabilities(self, scores: Matrix) -> Matrix:
        beyond = scores - np.clip(scores, self.knots[0], self.knots[-1])
        return log_softmax(np.interp(scores, self.knots, self.logits) + OUTER_SLOPE * beyond)

    def to_json(self) -> dict[str, Any]:
        return {"knots": self.knots.tolist(), "logits": self.logits.tolist()}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "ClassCalibration":
        return cls(np.array(stored["knots"], np.float64), np.array(stored["logits"], np.float64))


UNCALIBRATED = ClassCalibration(np.array([-1.0, 1.0]), np.array([-FIRST_SLOPE, FIRST_SLOPE]))


def _lengths(knots: Vector, scores: Matrix) -> Matrix:
    """For each score, the signed length of the way from 0 to it that lies in each piece."""
    left, right = knots[:-1], knots[1:]
    return np.clip(scores.reshape(-1, 1), left, right) - np.clip(0, left, right)
