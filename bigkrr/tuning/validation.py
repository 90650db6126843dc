"""What cross-validation offers on any route."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from bigkrr.arrays import Indices, Matrix, Vector, spans
from bigkrr.model.function import Model
from bigkrr.rows.sources import Rows
from bigkrr.rows.views import column_batches
from bigkrr.tuning.folds import Fold, Scoring
from bigkrr.tuning.witnesses import Testimony, Witnesses

FOLDS_AT_ONCE = 10
COLUMN_BYTES = 400  # For each row: several times what a column takes, which leaves room for the factor.


@dataclass(frozen=True)
class Scores:
    """How some penalties fared with one kernel."""

    values: Matrix  # (n_alphas, n_folds, n_targets or 1)
    is_pruned: Vector  # For each alpha: whether it lost so clearly that its solves were left unfinished.


@dataclass(frozen=True)
class Batches:
    """How many folds, penalties and targets are solved together."""

    folds: int
    alphas: int
    targets: int

    @classmethod
    def within(cls, memory: int, shape: tuple[int, int], n_folds: int, n_alphas: int) -> "Batches":
        """`shape` is that of a batch of the targets."""
        room = max(memory // (COLUMN_BYTES * shape[0] * shape[1]), 1)
        alphas = min(n_alphas, room)
        return cls(min(n_folds, FOLDS_AT_ONCE, room // alphas), alphas, shape[1])


@dataclass
class Validation(ABC):
    """Of one kernel, whose open route serves every try and the refit."""

    route: Any
    Y: Rows
    folds: Sequence[Fold]
    scoring: Scoring
    batches: Batches
    witnesses: Witnesses
    testimony: Testimony

    has_free_alphas = False  # Whether further penalties cost next to nothing.

    @property
    def least_alpha(self) -> float:
        """The penalty below which float64 is known not to solve these folds."""
        return 0.0

    @abstractmethod
    def scores(self, alphas: Vector, bar: float | None) -> Scores:
        """With a `bar`, the best score of any other kernel so far, clear losers may be pruned."""

    def scores_of_all(self, alphas: Vector, bar: float | None) -> Scores:
        """`scores`, a batch of the targets at a time."""
        if (width := self._targets_at_once) >= self.Y.shape[1]:
            return self.scores(alphas, bar)
        parts = [replace(self, Y=own).scores(alphas, None).values for _, own in column_batches(self.Y, width)]
        return Scores(self._joined(parts), np.zeros(len(alphas), bool))

    def refit(self, alphas: Vector) -> Model:
        """On all the rows, with one penalty for each target."""
        return self.route.fit_targets(self.Y, alphas, self.batches.targets)

    def _testify(self, fold: int, alphas: Vector, predict: Callable[[Indices], Matrix]) -> None:
        """`predict` gives (rows, alphas, targets) for the fold's witnesses."""
        if fold in self.witnesses.rows:
            predictions = predict(self.witnesses.rows[fold])
            self.testimony.update(
                {(fold, alpha): predictions[:, index] for index, alpha in enumerate(alphas.tolist())}
            )

    @property
    def _targets_at_once(self) -> int:
        return self.batches.targets if self.scoring.is_mean_of_targets else self.Y.shape[1]

    def _joined(self, parts: list[Matrix]) -> Matrix:
        if self.scoring.per_target or len(parts) == 1:
            return np.concatenate(parts, axis=-1)
        widths = [span.stop - span.start for span in spans(self.Y.shape[1], self._targets_at_once)]
        return np.average(parts, axis=0, weights=widths)
