"""One learning of a kernel: what is asked, the rows and families that it works on, and what is found."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from bigkrr.arrays import Block, Matrix, Vector
from bigkrr.data.dataset import Dataset
from bigkrr.data.training.tails import linked, suggest_link
from bigkrr.kernels.kernel import Kernel
from bigkrr.model.calibration import ClassCalibration, HeldOut
from bigkrr.model.function import Fit
from bigkrr.model.link import Link
from bigkrr.routes.fitting import fit_ridge
from bigkrr.routes.prediction import predict
from bigkrr.routes.session import Session
from bigkrr.rows.sources import MemoryRows
from bigkrr.selection.approximations import Approximation, ApproximationPlanner
from bigkrr.selection.candidates import KernelFamily, families_for, suits_tree
from bigkrr.selection.estimation import TrainingSample, initial_estimate, rows_in_memory
from bigkrr.selection.evaluator import COMPARISON_ROWS, HoldoutEvaluator, Hyperparameters, session_until
from bigkrr.selection.holdouts import Holdout, make_holdouts
from bigkrr.selection.importance import importances_of, scales_of

LAST_SHARE = 0.5  # Of the time left, at most, is kept for an approximate fit of all the rows.


@dataclass(frozen=True)
class SearchSettings:
    """What the caller asks of the learning."""

    kernels: dict[str, Kernel] | None  # By default the usual ones.
    may_warp: bool
    class_weights: Vector | None  # Of each class in the score; `None` for a regression.
    scoring: str
    fit_intercept: bool
    split: str
    groups: Vector | None
    deadline: float  # On the monotonic clock.

    @property
    def is_shuffled(self) -> bool:
        return self.split == "shuffled" and self.groups is None


@dataclass(frozen=True)
class Selected:
    """The learnt model, which has all the rows, and what was found on the way."""

    fit: Fit
    link: Link  # From that fit's values to the targets.
    family: KernelFamily
    score: float | None  # R², or the accuracy, on the validation rows.
    trials: list[dict[str, Any]]
    scales: Vector
    importances: Vector
    held_out: list[HeldOut] = field(default_factory=list)
    probabilities: ClassCalibration | None = None
    validated: Fit | None = None  # The fit that made those errors, unless `fit` is the same on more rows.
    comparison: str = ""  # Of regions and centres, in words.
    caveats: Sequence[str] = ()  # How it falls short, unasked, of an exact fit after a whole search.
    kept_pairs: Sequence[tuple[str, str]] = ()  # Of columns, whose terms an earlier model's kernel has.


class LearningProblem:
    """A dataset with its sample, its link and the kernel families that are worth trying on it."""

    def __init__(self, session: Session, dataset: Dataset, settings: SearchSettings) -> None:
        self.session, self.dataset, self.settings = session, dataset, settings
        session.progress.report("sampling")
        self.most_rows = rows_in_memory(dataset, session)
        self.sample = sample = TrainingSample.of(dataset, self.most_rows, session.seed)
        self.mean_weight = float(sample.weights.mean())
        self.columns = list(dataset.names.by_column.values())  # Each one's features.
        has_classes = settings.class_weights is not None
        self.link = Link.identity(sample.Y.shape[1]) if has_classes else suggest_link(dataset.Y, sample.Y)
        self.pilot, self.families = self._families()
        self.has_tree = suits_tree(sample.X, len(dataset.X), settings.kernels)
        # Across a map's gaps, or into the future, the likelier kernel often predicts worse.
        self.trusts_likelihood = settings.is_shuffled and not self.has_tree
        self.comparison_rows = min(COMPARISON_ROWS, 3 * self.most_rows)
        self.planner = ApproximationPlanner(session, dataset)

    def _families(self) -> tuple[KernelFamily, list[KernelFamily]]:
        settings, X, Y = self.settings, self.sample.X, self.link.to_function(self.sample.Y)
        return families_for(settings.kernels, X, Y, len(self.dataset.X), settings.may_warp)

    # Validation.

    def holdouts(self) -> list[Holdout]:
        settings = self.settings
        return make_holdouts(self.dataset, settings.groups, settings.split, self.session.seed, self.most_rows)

    def evaluator(self, holdouts: list[Holdout]) -> HoldoutEvaluator:
        intercept, class_weights = self.settings.fit_intercept, self.settings.class_weights
        return HoldoutEvaluator(
            self.session, self.dataset, holdouts, intercept, class_weights, self.mean_weight
        )

    def unlearnt(self, n_folds: int = 1) -> Hyperparameters:
        """The pilot family at its initial point."""
        return Hyperparameters(self.pilot, self.link, (initial_estimate(self.pilot),) * n_folds)

    # Fits of all the rows.

    def alphas(self, hyperparameters: Hyperparameters) -> Vector:
        return hyperparameters.alphas(self.mean_weight, self.dataset.Y.shape[1])

    def approximation(
        self, hyperparameters: Hyperparameters, share: float = LAST_SHARE, route: str = "regions"
    ) -> Approximation:
        """The best approximate fit in this share of the time that is left."""
        seconds = share * (self.settings.deadline - time.monotonic())
        return self.planner.best(hyperparameters.kernel(), self.alphas(hyperparameters), seconds, route)

    def fit(
        self, hyperparameters: Hyperparameters, deadline: float, approximation: Approximation | None = None
    ) -> Fit:
        link, kernel, alphas = hyperparameters.link, hyperparameters.kernel(), self.alphas(hyperparameters)
        dataset = replace(self.dataset, Y=linked(self.dataset.Y, link))
        with session_until(
            approximation.applied(self.session) if approximation else self.session, deadline
        ) as session:
            return fit_ridge(session, dataset, kernel, alphas, self.settings.fit_intercept)

    # Findings.

    def scales(self, fit: Fit) -> Vector:
        return scales_of(fit.kernel, self.sample.X, self.columns)

    def importances(self, fit: Fit, evaluator: HoldoutEvaluator | None = None) -> Vector:
        """Each column's importance, on held-out rows if there are many: at its own, a rough model repeats the noise."""

        def predicted(X: Block) -> Matrix:
            return predict(fit, MemoryRows(X), self.session.runtime)

        X, deadline = self.sample.X, math.inf
        if evaluator is not None:
            held_out, now = evaluator.X[0], time.monotonic()
            if len(held_out) >= 100:
                rows = np.random.default_rng(0).permutation(len(held_out))[:1000]
                X = held_out.take(rows).astype(np.float64)
            deadline = now + max(self.settings.deadline - now, 1) / 5
        return importances_of(predicted, X, self.columns, self.scales(fit), deadline)
