"""The parts that encodings are made of, and what those of tables and of arrays share."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import numpy as np

from bigkrr.arrays import Matrix
from bigkrr.data.encoding.drift import Expected
from bigkrr.data.tables.spelling import Kind, Spelling
from bigkrr.rows.conversion import is_dask, is_zarr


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
