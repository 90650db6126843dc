"""What the encodings of tables and of arrays share."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import numpy as np

from bigkrr.arrays import Matrix
from bigkrr.data.encoding.watch import Expected
from bigkrr.data.tables.spelling import Spelling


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
    def to_json(self) -> dict[str, Any]:
        """Plain values, from which `encoding_from_json` restores this."""
