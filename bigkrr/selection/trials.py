"""The state of one learning: the time that is left, the trials so far, and the best of them."""

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np

from bigkrr.arrays import Vector
from bigkrr.errors import BudgetError, ConvergenceError
from bigkrr.model.calibration import HeldOut
from bigkrr.model.function import Fit
from bigkrr.model.link import Link
from bigkrr.model.regions import RegionBasis
from bigkrr.planning.problem import Request
from bigkrr.routes.planner import plan_fit
from bigkrr.selection.candidates import KernelFamily
from bigkrr.selection.estimation import Learner, Task
from bigkrr.selection.evaluator import COMPARISON_ROWS, Hyperparameters, OutOfTime, Trial
from bigkrr.selection.holdouts import Holdout
from bigkrr.selection.likelihood import Estimate
from bigkrr.selection.problem import LearningProblem, Selected

FIRST_ROWS = 500  # Of the trial that stands in if the time is very short.
TIME_MARGIN = 1.3  # On a fit's planned time.
ALPHAS = 1e-12, 1e5  # For a row of mean weight.
LEARNING_SHARE = 0.3  # Of the time allowed.


class Trials:
    """Estimates and validates within the deadline, reports progress, and records each trial and the best so far."""

    best: Trial
    has_chosen = False  # Whether all the families have been compared.

    def __init__(self, problem: LearningProblem, holdouts: list[Holdout]) -> None:
        """With a deadline, time is kept for a last fit, and a small model of unlearnt scales is the first trial."""
        self.problem = problem
        self.records: list[dict[str, Any]] = []  # The estimator's `trials_`.
        scoring, start = problem.settings.scoring, problem.unlearnt(len(holdouts))
        self.score_name = "R²" if scoring == "r2" else scoring.replace("_", " ")
        excluded = [holdout.excluded for holdout in holdouts]
        self.learner = Learner(problem.session, problem.sample, excluded, problem.pilot)
        self.evaluator = problem.evaluator(holdouts)  # For a large table, a `RegionEvaluator` replaces it.
        self.deadline = problem.settings.deadline  # It may be brought forward.
        if has_deadline := math.isfinite(self.deadline):
            self.deadline -= TIME_MARGIN * problem.approximation(start).seconds
        self._began, self._steps, self._planned_steps = time.monotonic(), 0, 2 * len(problem.families) + 8
        self._seconds = max(self.deadline - self._began, 1e-9)
        self._learning_seconds = LEARNING_SHARE * self._seconds
        if has_deadline:
            with self.evaluator:
                self.validate_solvable(start, FIRST_ROWS, math.inf)

    def estimate(self, tasks: Sequence[Task], link: Link) -> list[Estimate]:
        """Maximise the tasks' likelihoods. They leave at least one task's share of the time for learning."""
        if not tasks:
            return []
        self.require_time(0)
        began, names = time.monotonic(), dict.fromkeys(task.family.name for task in tasks)
        with self.step(f"learning {', '.join(names)}", sum(not task.fold for task in tasks)):
            estimates = self.learner.estimate(
                tasks, link, self._learning_seconds * len(tasks) / (len(tasks) + 1)
            )
        self._learning_seconds -= time.monotonic() - began
        return estimates

    def estimate_one(
        self, family: KernelFamily, link: Link, fold: int | None, start: Estimate | None = None
    ) -> Estimate:
        return self.estimate([Task(family, fold, start)], link)[0]

    def estimate_all_folds(
        self, families: Sequence[tuple[KernelFamily, Estimate]], link: Link
    ) -> list[Hyperparameters]:
        """Estimate the families for each fold after the first, whose estimate is given."""
        folds = range(1, len(self.evaluator.holdouts))
        later = iter(self.estimate([Task(family, fold) for family, _ in families for fold in folds], link))
        return [
            Hyperparameters(family, link, (first, *islice(later, len(folds)))) for family, first in families
        ]

    def estimate_pilot(self, link: Link) -> Hyperparameters:
        pilot = self.problem.pilot
        return self.estimate_all_folds([(pilot, self.estimate_one(pilot, link, 0))], link)[0]

    def validate(
        self, hyperparameters: Hyperparameters, rows: int, deadline: float | None = None, **settings: Any
    ) -> Trial | None:
        """Run and record a trial on at most so many rows."""
        with self.step(f"validating {hyperparameters.family.name}"):
            trial = self.evaluator.evaluate(hyperparameters, rows, deadline or self.deadline, **settings)
        return trial and self._record(trial)

    def validate_all(self, candidates: Sequence[Hyperparameters], rows: int) -> list[Trial]:
        """`validate_solvable` for each candidate. Where that is quicker, the workers take one each."""
        if not self.evaluator.is_worth_sharing(len(candidates), rows):
            return [self.validate_solvable(one, rows) for one in candidates]
        with self.step("validating the kernels", len(candidates)):
            found = self.evaluator.evaluate_side_by_side(candidates, rows, self.deadline)
        return [
            self._record(trial) if trial else self.validate_solvable(_more_penalised(one), rows)
            for one, trial in zip(candidates, found, strict=True)
        ]

    def validate_solvable(
        self, hyperparameters: Hyperparameters, rows: int, deadline: float | None = None
    ) -> Trial:
        """`validate`, with the penalty raised until the folds can be solved well."""
        while (trial := self.validate(hyperparameters, rows, deadline)) is None:
            hyperparameters = _more_penalised(hyperparameters)
        return trial

    def _record(self, trial: Trial) -> Trial:
        """Record a trial. It becomes the best if its evaluator has had no better."""
        if not self.records or trial.evaluator is not self.best.evaluator or trial.error < self.best.error:
            self.best = trial
        hyperparameters, report = trial.hyperparameters, trial.fit.report
        self.records.append(
            {
                "kernel": str(hyperparameters.family),
                "logarithm": bool(hyperparameters.link.is_log.any()),
                "stretch": hyperparameters.scale_factor,
                "alpha": float(np.median(trial.fit.alphas)),
                "rows": report.n_samples,
                "centres": report.n_centres,
                "regions": report.n_regions and _solved_regions(trial.fit),
                "score": trial.score,
            }
            | ({"log_loss": trial.error} if trial.probabilities else {})
        )
        return trial

    def selected(self, fit: Fit, importances: Vector | None, held_out: list[HeldOut]) -> Selected:
        """The result of the learning, given the best hyperparameters' fit of all the rows."""
        best = self.best
        if importances is None:
            with self.step("weighing the columns"):
                importances = self.problem.importances(fit, best.evaluator)
        link, family, scales = (
            best.hyperparameters.link,
            best.hyperparameters.family,
            self.problem.scales(fit),
        )
        return Selected(
            fit, link, family, best.score, self.records, scales, importances, held_out, best.probabilities
        )

    def exact_seconds(self, hyperparameters: Hyperparameters) -> float:
        """The planned time of the exact fit. Without a deadline it does not matter, and is 0."""
        problem = self.problem
        if math.isinf(problem.settings.deadline):
            return 0.0
        kernel, request = hyperparameters.kernel(), Request(problem.alphas(hyperparameters))
        with suppress(BudgetError), self.step("planning", 0):
            return plan_fit(problem.session, problem.dataset, kernel, request, None).seconds
        return math.inf

    def require_time(self, seconds: float) -> None:
        if time.monotonic() + seconds > self.deadline:
            raise OutOfTime("The time is up.")

    @contextmanager
    def step(self, phase: str, count: int = 1) -> Iterator[None]:
        """Show a phase as so many steps of the whole, with the best score so far."""
        note = f"best {self.score_name} {self.best.score:.4g}" if self.records else None
        used = 0 if math.isinf(self._seconds) else min((time.monotonic() - self._began) / self._seconds, 0.99)
        fraction = max(self._steps / max(self._planned_steps, self._steps + 2), used)
        # With more rows than the kernels are compared on, the last steps take nearly all the time.
        with self.problem.session.progress.within(
            phase, fraction, note, is_even=self.evaluator.n_training <= COMPARISON_ROWS
        ):
            yield
        self._steps += count


def _more_penalised(hyperparameters: Hyperparameters) -> Hyperparameters:
    """What to try after a solve has fallen short."""
    if np.min(hyperparameters.alpha_factor) * hyperparameters.estimates[0].noise > ALPHAS[1]:
        raise ConvergenceError(
            f"The kernel {hyperparameters.family} cannot be solved with any alpha. Choose another."
        )
    return replace(hyperparameters, alpha_factor=30 * hyperparameters.alpha_factor)


def _solved_regions(fit: Fit) -> int:
    assert isinstance(fit.basis, RegionBasis)
    return int(np.count_nonzero(fit.basis.regions.tables.sizes))
