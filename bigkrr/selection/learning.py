"""From rows and targets to a model, in four steps.

1. Learn the parameters of some kernel families (`candidates`) by likelihood (`estimation`).
2. Choose among them on held-out rows (`steps.choose`).
3. Adjust the winner's penalty and scale on all the other rows (`steps.adjust`).
4. Fit all the rows.

Without a deadline no choice depends on the clock, so the same rows and seed give the same model.
"""

import math
import time
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from bigkrr.arrays import Block, Matrix, Vector
from bigkrr.data.dataset import Dataset
from bigkrr.data.encoding.tails import linked, suggest_link
from bigkrr.errors import BudgetError
from bigkrr.kernels.kernel import Kernel
from bigkrr.model.calibration import HeldOut
from bigkrr.model.function import Fit
from bigkrr.model.link import Link
from bigkrr.planning.problem import Request
from bigkrr.routes.fitting import fit_ridge
from bigkrr.routes.planner import plan_fit
from bigkrr.routes.prediction import predict
from bigkrr.routes.session import Session
from bigkrr.rows.sources import MemoryRows
from bigkrr.selection.candidates import families_for, suits_tree, winsorising_limits
from bigkrr.selection.estimation import Learner, TrainingSample, initial_estimate, rows_in_memory
from bigkrr.selection.holdouts import (
    COMPARISON_ROWS,
    SMALL_BYTES,
    Holdout,
    HoldoutEvaluator,
    Hyperparameters,
    OutOfTime,
    Trial,
    make_holdouts,
    other_fifths,
    session_until,
)
from bigkrr.selection.importance import importances_of, scales_of
from bigkrr.selection.steps import Trials, adjust, choose, fall_back

LEAST_ROWS = 10  # With fewer, nothing is held out.
FIRST_ROWS = 500  # Of the model that stands in if the time is very short.
MANY_ROWS = 30_000  # With more, and no tree, a fit of all the rows is too dear to spend on a small gain.
MARGIN = 1.3  # On the final fit's planned time.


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


@dataclass(frozen=True)
class Selected:
    """The learnt model, and what was found on the way."""

    fit: Fit
    link: Link  # From that fit's values to the targets.
    family: str  # In words.
    score: float | None  # R², or the accuracy, on the validation rows.
    trials: list[dict[str, Any]]
    scales: Vector
    importances: Vector
    is_whole: bool  # Whether it is the fit that was asked for, and not what the time allowed.
    held_out: list[HeldOut] = field(default_factory=list)


class KernelLearning:
    """One learning of a kernel, its scales and the penalty. `run` takes the four steps."""

    def __init__(self, session: Session, dataset: Dataset, settings: SearchSettings) -> None:
        self._session, self._dataset, self._settings = session, dataset, settings
        session.progress.report("sampling")
        self._most_rows = rows_in_memory(dataset, session)
        self._sample = sample = TrainingSample.of(dataset, self._most_rows, session.seed)
        self._mean_weight, self._columns = (
            float(sample.weights.mean()),
            list(dataset.names.by_column.values()),
        )
        has_classes = settings.class_weights is not None
        self._link = Link.identity(sample.Y.shape[1]) if has_classes else suggest_link(dataset.Y, sample.Y)
        Y, n_rows = self._link.to_function(sample.Y), len(dataset.X)
        self._pilot, self._families = families_for(settings.kernels, sample.X, Y, n_rows, settings.may_warp)
        self._has_tree = suits_tree(sample.X, n_rows)
        # Across a map's gaps, or into the future, the likelier kernel often predicts worse.
        self._trusts_likelihood = (
            not self._has_tree and settings.split == "shuffled" and settings.groups is None
        )

    def run(self) -> Selected:
        if len(self._sample.rows) < LEAST_ROWS:
            return self._without_validation()
        trials, fitted, link, importances = self._new_trials(), None, None, None
        with trials.evaluator as evaluator, suppress(OutOfTime):
            finalists = self._learn_and_choose(trials)
            with trials.step("weighing the columns"):
                importances = self._importances(finalists[0].fit, evaluator)
            if self._reserve_time_to_fit(trials, finalists[0].hyperparameters):
                leader = adjust(trials, finalists, self._has_tree or evaluator.n_training <= MANY_ROWS)
                evaluator.close()
                fitted = self._fit(_relearnt(trials, leader.hyperparameters), self._settings.deadline)
                link = leader.hyperparameters.link
            else:
                fall_back(trials, finalists[0])
        best, is_whole = trials.best, fitted is not None
        model, link = fitted or self._unfinished(best.fit), link or best.hyperparameters.link
        importances = self._importances(model, evaluator) if importances is None else importances
        family, scales = str(best.hyperparameters.family), self._scales(model)
        held_out = self._held_out_errors(trials, is_whole)
        return Selected(
            model, link, family, best.score, trials.records, scales, importances, is_whole, held_out
        )

    def _without_validation(self) -> Selected:
        """Learn and fit the first family."""
        family = self._families[0]
        estimate = Learner(self._sample, [], self._pilot).learn(family, self._link, None, lambda: True)
        model = self._fit(Hyperparameters(family, self._link, (estimate,)), math.inf)
        scales, importances = self._scales(model), self._importances(model)
        return Selected(model, self._link, str(family), None, [], scales, importances, True)

    def _new_trials(self) -> Trials:
        session, settings = self._session, self._settings
        holdouts = make_holdouts(
            self._dataset, settings.groups, settings.split, session.seed, self._most_rows
        )
        learner = Learner(self._sample, [holdout.excluded for holdout in holdouts], self._pilot)
        evaluator, n_steps = self._evaluator(holdouts), 2 * len(self._families) + 8
        return Trials(session.progress, learner, evaluator, settings.deadline, n_steps, settings.scoring)

    def _evaluator(self, holdouts: list[Holdout]) -> HoldoutEvaluator:
        intercept, class_weights = self._settings.fit_intercept, self._settings.class_weights
        return HoldoutEvaluator(
            self._session, self._dataset, holdouts, intercept, class_weights, self._mean_weight
        )

    def _learn_and_choose(self, trials: Trials) -> list[Trial]:
        """The finalists. With a deadline, a small model of unlearnt scales comes first, so that there is one."""
        pilot, link = self._pilot, self._link
        if math.isfinite(self._settings.deadline):
            estimates = (initial_estimate(pilot),) * len(trials.evaluator.holdouts)
            trials.validate_solvable(Hyperparameters(pilot, link, estimates), FIRST_ROWS, math.inf)
        may_clip = self._settings.may_warp and not self._has_tree and link.is_log.any()
        limits = winsorising_limits(self._sample.X) if may_clip else []
        rows = len(self._dataset.X) if self._has_tree else min(COMPARISON_ROWS, 3 * self._most_rows)
        return choose(trials, pilot, self._families, link, limits, rows, self._trusts_likelihood)

    def _reserve_time_to_fit(self, trials: Trials, hyperparameters: Hyperparameters) -> bool:
        """Bring the trials' deadline forward for the exact fit of all the rows. False if that fit has no room."""
        if math.isinf(deadline := self._settings.deadline):
            return True
        kernel, request = hyperparameters.kernel(), Request(self._alphas(hyperparameters))
        try:
            with trials.step("planning", is_counted=False), session_until(self._session, deadline) as session:
                seconds = plan_fit(session, self._dataset, kernel, request, None).seconds
        except BudgetError:
            return False
        if has_time := time.monotonic() + MARGIN * seconds < deadline:
            trials.deadline = deadline - 2 * MARGIN * seconds
        return has_time

    def _fit(self, hyperparameters: Hyperparameters, deadline: float) -> Fit:
        link, kernel, alphas = hyperparameters.link, hyperparameters.kernel(), self._alphas(hyperparameters)
        dataset = replace(self._dataset, Y=linked(self._dataset.Y, link))
        with session_until(self._session, deadline) as session:
            return fit_ridge(session, dataset, kernel, alphas, self._settings.fit_intercept)

    def _unfinished(self, model: Fit) -> Fit:
        """A trial's model as the result, with a report that says whether it reached `tol`."""
        is_converged = model.report.residual <= self._session.settings.tol
        report = replace(model.report, converged=is_converged, seconds=self._session.seconds())
        return replace(model, report=report)

    def _held_out_errors(self, trials: Trials, is_refitted: bool) -> list[HeldOut]:
        """The best trial's errors, to calibrate intervals.

        A fifth of a few thousand rows gives a level only to a percent or so, so the other fifths are validated too.
        """
        X, holdouts, best = self._dataset.X, trials.evaluator.holdouts, trials.best.hyperparameters
        errors = trials.evaluator.held_out(trials.best, is_refitted)
        is_small = len(X) <= min(COMPARISON_ROWS, self._most_rows) and X.nbytes <= SMALL_BYTES
        if is_refitted and self._trusts_likelihood and len(errors) == len(holdouts) == 1 and is_small:
            others = other_fifths(holdouts[0], len(X))
            best = replace(best, estimates=best.estimates * len(others))
            with (
                suppress(OutOfTime),
                trials.step("validating on the other rows"),
                self._evaluator(others) as evaluator,
            ):
                if trial := evaluator.evaluate(best, COMPARISON_ROWS, self._settings.deadline):
                    errors += evaluator.held_out(trial, True)
        return errors

    def _alphas(self, hyperparameters: Hyperparameters) -> Vector:
        return hyperparameters.alphas(self._mean_weight, self._dataset.Y.shape[1])

    def _scales(self, model: Fit) -> Vector:
        return scales_of(model.kernel, self._sample.X, self._columns)

    def _importances(self, model: Fit, evaluator: HoldoutEvaluator | None = None) -> Vector:
        """Each column's importance, on held-out rows if there are many: at its own, a rough model repeats the noise."""

        def predicted(X: Block) -> Matrix:
            return predict(model, MemoryRows(X), self._session.runtime)

        X, deadline = self._sample.X, math.inf
        if evaluator is not None:
            held_out, now = evaluator.X[0], time.monotonic()
            if len(held_out) >= 100:
                rows = np.random.default_rng(0).permutation(len(held_out))[:1000]
                X = held_out.take(rows).astype(np.float64)
            deadline = now + max(self._settings.deadline - now, 1) / 5
        return importances_of(predicted, X, self._columns, self._scales(model), deadline)


def _relearnt(trials: Trials, hyperparameters: Hyperparameters) -> Hyperparameters:
    """Replace the estimates of a small table's several folds by one from all its rows, starting from their mean."""
    estimates = hyperparameters.estimates
    if len(estimates) == 1:
        return hyperparameters
    theta = np.mean([one.theta for one in estimates], axis=0)
    noise = math.exp(np.mean([math.log(one.noise) for one in estimates]))
    estimate = replace(estimates[0], theta=theta, noise=noise)
    with suppress(OutOfTime):
        estimate = trials.learn(hyperparameters.family, hyperparameters.link, None, estimate)
    return replace(hyperparameters, estimates=(estimate,))
