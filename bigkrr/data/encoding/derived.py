"""The further features of the rich encoding. Each follows from one column's values, which are NaN where empty."""

from abc import ABC, abstractmethod
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from bigkrr.arrays import Matrix, Vector
from bigkrr.kernels.kernel import Warp

DAY = 86_400
CYCLES = {"hour": DAY, "weekday": 7 * DAY, "season": 365.2425 * DAY}


@dataclass(frozen=True)
class Derived(ABC):
    column: int

    kind: ClassVar[str]

    @property
    def labels(self) -> list[str]:
        """One for each feature."""
        return [self.kind]

    @abstractmethod
    def of(self, values: Vector) -> Matrix: ...

    def slopes(self, features: Matrix) -> Matrix:
        """The derivatives of these features in the column's value."""
        return np.zeros(features.shape)

    def to_json(self) -> dict[str, Any]:
        return {"kind": self.kind, **asdict(self)}


class IsEmpty(Derived):
    kind = "empty"

    def of(self, values: Vector) -> Matrix:
        return 2.0 * np.isnan(values)[:, None]  # Half of the cells empty is a variance of 1.


@dataclass(frozen=True)
class Logarithm(Derived):
    centre: float
    unit: float
    offset: float
    scale: float

    kind = "log"

    def of(self, values: Vector) -> Matrix:
        return np.where(np.isnan(values), 0, self._warp.of(values))[:, None]

    def slopes(self, features: Matrix) -> Matrix:
        return self._warp.slope(features)

    @property
    def _warp(self) -> Warp:
        return Warp(self.column, self.centre, self.unit, self.offset, self.scale)


@dataclass(frozen=True)
class Phase(Derived):
    """A place on a circle, so that midnight is next to the hour before it."""

    cycle: str

    kind = "phase"

    @property
    def labels(self) -> list[str]:
        return [f"{self.cycle} sin", f"{self.cycle} cos"]

    def of(self, values: Vector) -> Matrix:
        seconds = np.floor(values / DAY) * DAY if self.cycle == "weekday" else values
        angles = 2 * np.pi * (seconds / CYCLES[self.cycle] % 1)
        return np.where(np.isnan(values), 0, [np.sin(angles), np.cos(angles)]).T

    def slopes(self, features: Matrix) -> Matrix:
        return features[:, ::-1] * [1, -1] * (2 * np.pi / CYCLES[self.cycle] * (self.cycle != "weekday"))


@dataclass(frozen=True)
class LevelEffects(Derived):
    """What each level adds to the targets. An empty cell, and a level that was not seen, add nothing."""

    effects: list[list[float]]  # (features, levels)

    kind = "effect"

    @property
    def labels(self) -> list[str]:
        count = len(self.effects)
        return [self.kind] if count == 1 else [f"{self.kind} {index + 1}" for index in range(count)]

    def of(self, values: Vector) -> Matrix:
        return self._table[places_of(values)]

    @cached_property
    def _table(self) -> Matrix:
        return np.pad(np.array(self.effects).T, ((0, 1), (0, 0)))


def places_of(codes: Vector) -> Vector:
    """The rows of these codes in a table of levels whose last row is for all other cells."""
    return np.where(codes >= 0, codes, -1).astype(np.intp)


def derived_from_json(stored: dict[str, Any]) -> Derived:
    kinds: dict[str, Any] = {kind.kind: kind for kind in (IsEmpty, Logarithm, Phase, LevelEffects)}
    return kinds[stored["kind"]](**{name: value for name, value in stored.items() if name != "kind"})
