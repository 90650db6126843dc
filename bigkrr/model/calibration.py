"""How large held-out errors are beside the deviations that were expected: split conformal prediction."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from bigkrr.arrays import Block, Matrix, Vector, column_dots, column_norms, ratio
from bigkrr.errors import warn_caller

MOST_ROWS = 4000
MOST_TARGETS = 16
# Errors whose neighbours correlate by r count as (1 − r) / (1 + r) each.
LEAST_CORRELATION, FEW_ROWS = 0.4, 200


class HeldOut(NamedTuple):
    """Rows that a fit has not seen, and its errors there."""

    X: Block
    errors: Matrix  # Of the fitted function, before any link.
    counts: Vector | None = None  # How often that fit had each training row, if it is not the model's own.


def are_autocorrelated(parts: Sequence[HeldOut]) -> bool:
    """Whether neighbouring rows err so alike, as in a forecast, that together they count as only a few."""
    errors = np.vstack([part.errors for part in parts])
    directions = ratio(errors, column_norms(errors))
    alike = float(column_dots(directions[1:], directions[:-1]).max())
    return alike > max(LEAST_CORRELATION, 1 - 2 * FEW_ROWS / (len(errors) + FEW_ROWS))


@dataclass(frozen=True)
class Calibration:
    """The conformal scores of held-out rows, whose quantiles are the half-widths of intervals."""

    scores: Matrix  # Rising, in a column for each target.
    is_scaled: bool  # Whether each was divided by its row's deviation. Otherwise intervals have one width.

    @classmethod
    def of(cls, parts: Sequence[HeldOut], deviations: Sequence[Matrix] | None) -> "Calibration":
        scores = np.abs(np.vstack([part.errors for part in parts]))
        return cls(
            np.sort(scores if deviations is None else scores / np.vstack(deviations), axis=0),
            bool(deviations),
        )

    def at_least(self, amplitudes: Vector) -> "Calibration":
        """This calibration, with no quantile below that of normal scores with these deviations."""
        from scipy import special

        levels = np.arange(1, len(self.scores) + 1) / (len(self.scores) + 1)
        return replace(
            self, scores=np.maximum(self.scores, np.outer(special.ndtri((1 + levels) / 2), amplitudes))
        )

    def quantiles(self, level: float) -> Vector:
        """The score that a new row stays within at this level, if it is drawn as the held-out rows were."""
        count = len(self.scores)
        if (place := math.ceil((count + 1) * level - 1e-9)) <= count:
            return self.scores[max(place, 1) - 1]
        warn_caller(
            f"{count:,} held-out row(s) cannot vouch for a level of {level:g}, so its intervals assume normal errors."
        )
        from scipy import special

        normal = (
            special.stdtrit(count, (1 + level) / 2) * np.hypot.reduce(self.scores, axis=0) / math.sqrt(count)
        )
        return np.maximum(normal, self.scores[-1])

    def to_json(self) -> dict[str, Any]:
        scores = [[float(f"{score:.5g}") for score in column] for column in self.scores.T]
        return {"scores": scores, "is_scaled": self.is_scaled}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Calibration":
        return cls(np.array(stored["scores"], np.float64).T, stored["is_scaled"])
