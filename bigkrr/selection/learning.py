"""From rows and targets to a model, in four steps.

1. Learn the parameters of some kernel families (`candidates`) by likelihood (`estimation`).
2. Choose among them on held-out rows (`steps.choose_family`), and try terms for pairs of columns.
3. Adjust the winner's penalty and scale on all the other rows (`steps.adjust`).
4. Fit all the rows.

Where an exact fit is too dear, `large_tables` takes those steps on a few regions, and ends in an approximate fit.
Without a deadline no choice depends on the clock, so the same rows and seed give the same model.
"""

import math
import time
from contextlib import suppress
from dataclasses import replace

import numpy as np

from bigkrr.arrays import Vector
from bigkrr.data.dataset import Dataset
from bigkrr.errors import BudgetError
from bigkrr.model.calibration import MOST_TARGETS, ClassCalibration
from bigkrr.planning.problem import entry_flops
from bigkrr.routes.planner import FIT_ROUNDS
from bigkrr.routes.session import Session
from bigkrr.selection.approximations import asks_for_exact
from bigkrr.selection.estimation import Learner, Task
from bigkrr.selection.evaluator import COMPARISON_ROWS, Hyperparameters, OutOfTime, Trial
from bigkrr.selection.holdouts import SMALL_BYTES, other_fifths
from bigkrr.selection.large_tables import (
    NO_MEMORY,
    NO_TIME,
    TOO_DEAR,
    fit_approximately,
    learn_approximately,
    refine_and_fit,
)
from bigkrr.selection.problem import LearningProblem, SearchSettings, Selected
from bigkrr.selection.steps import EVIDENT, adjust, choose_family, winner, with_pairs
from bigkrr.selection.trials import TIME_MARGIN, Trials

PRODUCTS = 100  # With K, in a whole learning.
LEAST_ROWS = 10  # With fewer, nothing is held out.
MANY_ROWS = 30_000  # With more, and no tree, a fit of all the rows is too dear to spend on a small gain.


def placed_for_learning(session: Session, dataset: Dataset) -> Session:
    """The session; or, for a table so small that its many rounds would take longer than its fits, one on threads."""
    X, n_targets = dataset.X, dataset.Y.shape[1]
    flops = PRODUCTS * len(X) ** 2 * (entry_flops(X.shape[1], X.row_bytes, True) + 2 * n_targets)
    return replace(session, runtime=session.runtime.for_work(flops, X.nbytes, FIT_ROUNDS))


def learn(session: Session, dataset: Dataset, settings: SearchSettings) -> Selected:
    """Learn a kernel, its scales and the penalty, and fit all the rows."""
    problem = LearningProblem(session, dataset, settings)
    if len(problem.sample.rows) < LEAST_ROWS:
        return _without_validation(problem)
    start = problem.unlearnt()
    if problem.planner.is_needed(start.kernel(), problem.alphas(start)):
        return learn_approximately(problem, TOO_DEAR)
    try:
        return _learn_exactly(problem)
    except BudgetError:
        if not may_approximate(problem):
            raise
    return learn_approximately(problem, NO_MEMORY)


def may_approximate(problem: LearningProblem) -> bool:
    """Whether an approximate fit may stand in for an exact one that has no room."""
    settings = problem.session.settings
    return (
        settings.route == "auto" and not asks_for_exact(settings) and len(problem.dataset.X) > COMPARISON_ROWS
    )


def _learn_exactly(problem: LearningProblem) -> Selected:
    """Learn on samples, adjust on all the rows, and fit those exactly if the time allows."""
    trials, importances, n_rows = Trials(problem, problem.holdouts()), None, len(problem.dataset.X)
    last_start = trials.deadline  # Of an approximate fit.
    with trials.evaluator as evaluator, suppress(OutOfTime):
        finalists = choose_family(trials, n_rows if problem.has_tree else problem.comparison_rows)
        if paired := with_pairs(trials, plain := finalists[0]):
            trial = trials.validate_solvable(paired, problem.comparison_rows)
            trials.best = winner([plain, trial], EVIDENT)
            finalists = finalists if trials.best is plain else [trial, plain]
        with trials.step("weighing the columns"):
            importances = problem.importances(finalists[0].fit, evaluator)
        seconds = TIME_MARGIN * trials.exact_seconds(finalists[0].hyperparameters)
        if time.monotonic() + seconds < last_start:
            trials.deadline -= 2 * seconds
            leader = adjust(trials, finalists, problem.has_tree or evaluator.n_training <= MANY_ROWS)
            best = _with_one_estimate(trials, leader.hyperparameters)
            return fit_exactly(trials, best, last_start, importances)
        if n_rows > COMPARISON_ROWS:
            return refine_and_fit(trials, evaluator.holdouts[0], NO_TIME, importances)
    return fit_approximately(trials, NO_TIME, importances)


def fit_exactly(
    trials: Trials, best: Hyperparameters, deadline: float, importances: Vector | None
) -> Selected:
    """The last step: all the rows are fitted, and what was held out calibrates the intervals or probabilities."""
    trials.evaluator.close()
    fit, validated = trials.problem.fit(best, deadline), [trials.best, *_on_other_fifths(trials)]
    held_out = [part for trial in validated for part in trial.evaluator.held_out(trial, True)]
    selected = trials.selected(fit, importances, held_out)
    if selected.probabilities is None or len(validated) == 1:
        return selected
    parts = zip(*((trial.values, *trial.evaluator.classes()) for trial in validated), strict=True)
    return replace(selected, probabilities=ClassCalibration.of(*map(np.concatenate, parts)))


def _without_validation(problem: LearningProblem) -> Selected:
    """Learn and fit the first family."""
    family, link = problem.families[0], problem.link
    learner = Learner(problem.session, problem.sample, [], problem.pilot)
    (estimate,) = learner.estimate([Task(family, None)], link)
    fit = problem.fit(Hyperparameters(family, link, (estimate,)), math.inf)
    return Selected(fit, link, family, None, [], problem.scales(fit), problem.importances(fit))


def _on_other_fifths(trials: Trials) -> list[Trial]:
    """The best trial on the other rows, if they are few. A fifth of a few thousand calibrates only to a percent."""
    problem, best = trials.problem, trials.best
    X, holdouts = problem.dataset.X, trials.evaluator.holdouts
    is_small = len(X) <= min(COMPARISON_ROWS, problem.most_rows) and X.nbytes <= SMALL_BYTES
    if not (
        problem.trusts_likelihood and len(holdouts) == 1 and is_small and best.values.shape[1] <= MOST_TARGETS
    ):
        return []
    others = other_fifths(holdouts[0], len(X))
    repeated = replace(best.hyperparameters, estimates=best.hyperparameters.estimates * len(others))
    with (
        suppress(OutOfTime),
        trials.step("validating on the other rows"),
        problem.evaluator(others) as evaluator,
    ):
        return list(filter(None, [evaluator.evaluate(repeated, COMPARISON_ROWS, problem.settings.deadline)]))
    return []


def _with_one_estimate(trials: Trials, hyperparameters: Hyperparameters) -> Hyperparameters:
    """Replace the estimates of a small table's several folds by one from all its rows, starting from their mean."""
    estimates = hyperparameters.estimates
    if len(estimates) == 1:
        return hyperparameters
    theta = np.mean([one.theta for one in estimates], axis=0)
    noise = math.exp(np.mean([math.log(one.noise) for one in estimates]))
    estimate = replace(estimates[0], theta=theta, noise=noise)
    with suppress(OutOfTime):
        estimate = trials.estimate_one(hyperparameters.family, hyperparameters.link, None, estimate)
    return replace(hyperparameters, estimates=(estimate,))
