"""What cross-validation offers on any route."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from bigkrr.arrays import Matrix, Vector
from bigkrr.model.function import Model
from bigkrr.rows.sources import Rows
from bigkrr.tuning.folds import Fold, Scoring

FOLDS_AT_ONCE = 10
COLUMN_BYTES = 400  # For each row: several times what a column takes, which leaves room for the factor.


@dataclass(frozen=True)
class Scores:
    """How some penalties fared with one kernel."""

    values: Matrix  # (n_alphas, n_folds, n_targets or 1)
    is_pruned: Vector  # For each alpha: whether it lost so clearly that its solves were left unfinished.


@dataclass(frozen=True)
class Batches:
    """How many folds and penalties are solved together."""

    folds: int
    alphas: int

    @classmethod
    def within(cls, memory: int, shape: tuple[int, int], n_folds: int, n_alphas: int) -> "Batches":
        """`shape` is that of the targets."""
        room = max(memory // (COLUMN_BYTES * shape[0] * shape[1]), 1)
        alphas = min(n_alphas, room)
        return cls(min(n_folds, FOLDS_AT_ONCE, room // alphas), alphas)


@dataclass
class Validation(ABC):
    """Of one kernel, whose open route serves every try and the refit."""

    route: Any
    Y: Rows
    folds: Sequence[Fold]
    scoring: Scoring
    batches: Batches

    has_free_alphas = False  # Whether further penalties cost next to nothing.

    @abstractmethod
    def scores(self, alphas: Vector, bar: float | None) -> Scores:
        """With a `bar`, the best score of any other kernel so far, clear losers may be pruned."""

    def refit(self, alphas: Vector) -> Model:
        """On all the rows, with one penalty for each target."""
        return self.route.fit(self.route.system(self.Y, alphas), self.Y.is_vector)
