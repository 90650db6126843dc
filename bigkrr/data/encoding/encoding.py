"""What all encodings offer, and the parts that they are made of: columns, derived features and the target."""

from abc import ABC, abstractmethod
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from bigkrr.arrays import Matrix, Vector
from bigkrr.data.encoding.drift import Expected
from bigkrr.data.tables.spelling import Kind, Spelling
from bigkrr.kernels.kernel import Warp
from bigkrr.rows.conversion import is_dask, is_zarr

DAY = 86_400
CYCLES = {"hour": DAY, "weekday": 7 * DAY, "season": 365.2425 * DAY}


@dataclass(frozen=True)
class Column:
    """A number or a date is one feature, (value − offset) / scale. Text is one feature for each level."""

    name: str
    kind: Kind = "number"
    mean: float | None = None  # Stands in for an empty cell; without it, an empty cell is an error.
    offset: float = 0.0
    scale: float = 1.0
    levels: tuple[str, ...] = ()
    shares: tuple[float, ...] = ()  # Of the training rows at each level: the mean of the one-hot features.
    spelling: Spelling = Spelling()  # noqa: RUF009 (it is frozen)

    @property
    def width(self) -> int:
        return len(self.levels) if self.kind == "text" else 1


@dataclass(frozen=True)
class Target:
    """What is predicted. Numbers keep their units; labels are fitted as the codes 0, 1, …."""

    names: tuple[str, ...]
    labels: tuple[str, ...] | None = None
    spellings: tuple[Spelling, ...] = ()  # One for each name, if the target came from a table.

    @classmethod
    def unnamed(cls, n_targets: int, labels: tuple[str, ...] | None = None) -> "Target":
        return cls(("y",) if n_targets == 1 else tuple(f"y{index}" for index in range(n_targets)), labels)

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Target":
        labels = None if stored["labels"] is None else tuple(stored["labels"])
        return cls(tuple(stored["names"]), labels, tuple(Spelling(**one) for one in stored["spellings"]))

    def decode(self, predicted: Matrix) -> Matrix:
        """Predictions as the user wrote the target: numbers as they are, and codes as their labels."""
        if self.labels is None:
            return predicted
        labels = np.array(self.labels)
        if all(label.removeprefix("-").isdecimal() and str(int(label)) == label for label in self.labels):
            labels = np.array(list(map(int, self.labels)))
        return labels[np.asarray(predicted, np.intp)]


class Encoding(ABC):
    """A fitted model's way from raw input to its features. `notes` tell each choice that was made."""

    target: Target
    notes: tuple[str, ...]
    reading: dict[str, Any]

    @property
    @abstractmethod
    def expected(self) -> Expected:
        """What the training rows lead one to expect of new ones."""

    @abstractmethod
    def apply(self, Z: Any) -> Any:
        """The features of raw rows: lazy for Dask and zarr input, and otherwise an array or `Rows`.

        Warns of each column that looks broken beside the training rows.
        """

    @abstractmethod
    def pull(self, X: Matrix, G: Matrix) -> Matrix:
        """Gradients in the raw columns, from those (targets, rows, features) at these features."""

    @abstractmethod
    def to_json(self) -> dict[str, Any]:
        """Plain values, from which `encoding_from_json` restores this."""


def as_lazy_matrix(Z: Any) -> Any:
    """For a Dask collection or a zarr array, a Dask array whose blocks hold whole rows; otherwise `None`."""
    if not is_zarr(Z) and not is_dask(Z):
        return None
    from bigkrr.data.dask_input import whole_rows, zarr_as_dask

    return whole_rows(zarr_as_dask(Z) if is_zarr(Z) else Z)


@dataclass(frozen=True)
class Derived(ABC):
    """Further features of the rich encoding. They follow from one column's values, which are NaN where empty."""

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
