"""How large held-out errors are beside the deviations that were expected: split conformal prediction."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from bigkrr.arrays import Block, Matrix, Vector, column_dots, column_norms, ratio
from bigkrr.errors import InputError, warn_caller

MOST_ROWS = 4000
MOST_TARGETS = 16
# Errors whose neighbours correlate by r count as (1 − r) / (1 + r) each.
LEAST_CORRELATION, FEW_ROWS = 0.4, 200
GROUP_ROWS, MOST_GROUPS = 200, 10  # Of held-out rows with like predictions.
TAIL = 0.1  # The quantile of a group's scores that is its spread on one side.
LEAST_SPREAD = 0.1  # Of the spread of all the scores. Even where errors are rare, some are large.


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
