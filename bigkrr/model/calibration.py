"""Calibration on held-out rows: of a regressor's intervals, and of a ridge classifier's probabilities.

`Calibration` is split conformal prediction: how large the errors are beside the deviations that were expected.
`ClassCalibration` is a softmax over one rising, piecewise-linear function of each score.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from bigkrr.arrays import Block, Indices, Matrix, Vector, column_dots, column_norms, ratio
from bigkrr.errors import InputError, warn_caller

# For intervals.
MOST_ROWS = 4000
MOST_TARGETS = 16
# Errors whose neighbours correlate by r count as (1 − r) / (1 + r) each.
LEAST_CORRELATION, FEW_ROWS = 0.4, 200
GROUP_ROWS, MOST_GROUPS = 200, 10  # Of held-out rows with like predictions.
TAIL = 0.1  # The quantile of a group's scores that is its spread on one side.
LEAST_SPREAD = 0.1  # Of the spread of all the scores. Even where errors are rare, some are large.

# For probabilities.
KNOT_LEVELS = 0.002, 0.05, 0.2, 0.4, 0.6, 0.8, 0.95, 0.998
MOST_SCORES = 120_000  # That the function is fitted to.
LEAST_ROWS = 1000
FIRST_SLOPE = 2.5  # Scores estimate 2p − 1, so the logit's slope is 2 at p = ½, and steeper elsewhere.
BENDING = 0.7  # The prior's deviation of the change in log slope from one piece to the next.
SLOPE_DEVIATION = 3.0
# Beyond the knots. No row vouches for more certainty there, but the classes keep their order.
OUTER_SLOPE = 0.01


class HeldOut(NamedTuple):
    """Rows that a fit has not seen, and its values and errors there, before any link."""

    X: Block
    values: Matrix
    errors: Matrix
    counts: Vector | None = None  # How often that fit had each training row, if it is not the model's own.


def are_autocorrelated(parts: Sequence[HeldOut]) -> bool:
    """Whether neighbouring rows err so alike, as in a forecast, that together they count as only a few."""
    errors = np.vstack([part.errors for part in parts])
    directions = ratio(errors, column_norms(errors))
    alike = float(column_dots(directions[1:], directions[:-1]).max())
    return alike > max(LEAST_CORRELATION, 1 - 2 * FEW_ROWS / (len(errors) + FEW_ROWS))


def checked_level(level: Any) -> float:
    if isinstance(level, bool) or not isinstance(level, Real) or not 0 < float(level) < 1:
        raise InputError(f"level must lie between 0 and 1, as 0.95 does, not {level!r}.")
    return float(level)


@dataclass(frozen=True)
class Calibration:
    """The conformal scores of held-out rows, whose quantiles give the ends of intervals.

    A score is an error over its row's deviation. Without `spreads` it is absolute, and intervals are symmetric.
    With them it keeps its sign, and is also divided by the spread on its side at that prediction.
    """

    scores: Matrix  # Rising, in a column for each target.
    # Those of the "posterior", or given a few "neighbours". Without any, they count as 1.
    deviations: str | None
    # For each target: some rising predictions, the spreads below, and those above.
    spreads: Matrix | None = None

    @classmethod
    def of(
        cls, parts: Sequence[HeldOut], deviations: Matrix | float = 1.0, kind: str | None = None
    ) -> "Calibration":
        """The calibration for symmetric intervals."""
        return cls(np.sort(np.abs(np.vstack([part.errors for part in parts])) / deviations, axis=0), kind)

    def with_spreads(self, parts: Sequence[HeldOut], deviations: Matrix | float) -> "Calibration":
        """The calibration for intervals that follow the noise and its skew, if the rows are enough to show those."""
        values = np.vstack([part.values for part in parts])
        scores = np.vstack([part.errors for part in parts]) / deviations
        least = LEAST_SPREAD * np.quantile(np.abs(scores), 1 - 2 * TAIL, axis=0)
        if (count := min(len(scores) // GROUP_ROWS, MOST_GROUPS)) < 2 or not least.all():
            return self

        def of_target(values: Vector, scores: Vector, least: float) -> Matrix:
            groups = np.array_split(np.argsort(values, kind="stable"), count)
            sides = np.array([np.quantile(scores[own], [TAIL, 1 - TAIL]) * [-1, 1] for own in groups])
            return np.vstack([[np.median(values[own]) for own in groups], np.maximum(sides.T, least)])

        spread = replace(self, spreads=np.array(list(map(of_target, values.T, scores.T, least))))
        return replace(spread, scores=np.sort(scores / spread.spread(values, scores), axis=0))

    def at_least(self, amplitudes: Vector) -> "Calibration":
        """This symmetric calibration, with no quantile below that of normal scores with these deviations."""
        from scipy import special

        levels = np.arange(1, len(self.scores) + 1) / (len(self.scores) + 1)
        return replace(
            self, scores=np.maximum(self.scores, np.outer(special.ndtri((1 + levels) / 2), amplitudes))
        )

    def spread(self, values: Matrix, scores: Matrix) -> Matrix | float:
        """The spread at each of these predictions, on the side that its score is on."""
        if self.spreads is None:
            return 1.0
        below, above = (
            np.column_stack(
                [
                    np.interp(own, table[0], table[side])
                    for own, table in zip(values.T, self.spreads, strict=True)
                ]
            )
            for side in (1, 2)
        )
        return np.where(scores < 0, below, above)

    def quantiles(self, level: float) -> Matrix:
        """The low and the high score that a new row stays between, if it is drawn as the held-out rows were."""
        count, is_signed = len(self.scores), self.spreads is not None
        place = max(math.ceil((count + 1) * ((1 + level) / 2 if is_signed else level) - 1e-9), 1)
        high = self.scores[min(place, count) - 1]
        ends = np.array([self.scores[-min(place, count)] if is_signed else -high, high])
        if place <= count:
            return ends
        warn_caller(
            f"{count:,} held-out row(s) cannot vouch for a level of {level:g}, so its intervals assume normal errors."
        )
        from scipy import special

        normal = (
            special.stdtrit(count, (1 + level) / 2) * np.hypot.reduce(self.scores, axis=0) / math.sqrt(count)
        )
        return np.array([np.minimum(-normal, ends[0]), np.maximum(normal, ends[1])])

    def to_json(self) -> dict[str, Any]:
        scores = [[float(f"{score:.5g}") for score in column] for column in self.scores.T]
        spreads = None if self.spreads is None else self.spreads.tolist()
        return {"scores": scores, "deviations": self.deviations, "spreads": spreads}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Calibration":
        # Version 2 has "is_scaled" in place of "deviations".
        deviations = "posterior" if stored.get("is_scaled") else stored.get("deviations")
        spreads = stored.get("spreads")
        return cls(
            np.array(stored["scores"], np.float64).T, deviations, spreads and np.array(spreads, np.float64)
        )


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
