"""From the fitted function to a target that is skewed or bounded."""

from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any

import numpy as np

from bigkrr.arrays import Matrix, Vector

MOST_EXPONENT = 700.0


@dataclass(frozen=True, eq=False)
class Link:
    """The transform between the fitted function and the targets. Each vector has one value for each target.

    Where `is_log`, the function f is fitted to log(y + shift), and the prediction is factor · exp(f) − shift: exp(f)
    alone would be a median, not a mean. Above `knee`, which lies beyond all the training targets, exp(f) goes on as
    its tangent. All predictions are then kept between `low` and `high`.
    """

    is_log: Vector
    shift: Vector
    factor: Vector
    low: Vector
    high: Vector
    knee: Vector

    @classmethod
    def identity(cls, n_targets: int) -> "Link":
        return cls(
            *(np.full(n_targets, value) for value in (False, 0.0, 1.0, -np.inf, np.inf, MOST_EXPONENT))
        )

    @property
    def is_identity(self) -> bool:
        return not (self.is_log.any() or np.isfinite([self.low, self.high]).any())

    def to_function(self, Y: Matrix) -> Matrix:
        shifted = np.maximum(np.maximum(Y, self.low) + self.shift, np.finfo(np.float64).tiny)
        beyond = np.maximum(shifted * np.exp(-self.knee) - 1, 0)
        return np.where(self.is_log, np.minimum(np.log(shifted), self.knee) + beyond, Y)

    def to_target(self, F: Matrix) -> Matrix:
        grown = self.slope(F) * (1 + np.maximum(F - self.knee, 0)) - self.shift
        return np.clip(np.where(self.is_log, grown, F), self.low, self.high)

    def to_value(self, F: Matrix) -> Matrix:
        """The inverse of `to_function`: for a draw or a quantile, which are no means."""
        return replace(self, factor=np.ones(len(self.factor))).to_target(F)

    def interval(self, F: Matrix, offsets: Matrix) -> Matrix:
        """A stack of f + offset in the target's units. Where f is past a bound, they reach inwards from that."""
        return self.to_value(np.clip(F, *self._bounds) + offsets)

    @cached_property
    def _bounds(self) -> tuple[Vector, Vector]:
        return self.to_function(self.low), self.to_function(self.high)

    def slope(self, F: Matrix) -> Matrix:
        """The derivative of the prediction in f, before the bounds."""
        return self.factor * np.exp(np.minimum(F, self.knee), out=np.ones(np.shape(F)), where=self.is_log)

    def to_json(self) -> dict[str, Any]:
        return {
            field.name: [v if np.isfinite(v) else None for v in getattr(self, field.name).tolist()]
            for field in fields(self)
        }

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Link":
        stored = {"knee": [MOST_EXPONENT] * len(stored["is_log"])} | stored  # Version 2 has none.
        is_log, shift, factor, low, high, knee = (
            np.array(stored[field.name], float) for field in fields(cls)
        )
        low, high = np.where(np.isnan(low), -np.inf, low), np.where(np.isnan(high), np.inf, high)
        return cls(is_log > 0, shift, factor, low, high, knee)
