"""The learning where an exact fit is too dear: on a few whole regions, and with an approximate fit of all the rows."""

import math
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

from bigkrr.arrays import Vector
from bigkrr.errors import BudgetError
from bigkrr.selection.approximations import Approximation
from bigkrr.selection.estimation import NOTHING_LEARNT
from bigkrr.selection.holdouts import Holdout, Hyperparameters, OutOfTime, Trial, session_until
from bigkrr.selection.problem import FIRST_ROWS, TIME_MARGIN, LearningProblem, Selected
from bigkrr.selection.regions import GatheredRegions, RegionEvaluator, dense_holdout
from bigkrr.selection.steps import Trials, adjust, winner

CHOOSING_REGIONS, SCORING_REGIONS = 48, 256
LEARNING_REGIONS = 32, 96  # Of the first gathering; and of each later one, if the memory allows.
LEARNING_BYTES = 25_000_000  # Of free memory, for each of those.
MOST_GATHERINGS = 3  # After the first.
SETTLED = 0.03  # Nats a row. A kernel that gains less on its own regions would cut much the same ones again.
PROBE_ROWS = 12  # For each centre.
CENTRES_ROWS = 300_000  # With more, a thousand centres gain next to nothing.

TOO_DEAR = "An exact fit of so many rows would take far longer."
NO_MEMORY = "The memory allowed no exact fit of all the rows."
NO_TIME = "The time allowed no exact fit of all the rows."
CUT_SHORT = "The time allowed only part of the search for a kernel."


def learn(problem: LearningProblem, reason: str) -> Selected:
    """Choose a kernel on the regions that the pilot family cuts, and `finish`."""
    trials = problem.new_trials([holdout := _holdout(problem)])
    with trials.evaluator, suppress(OutOfTime):
        if (approximation := problem.approximation(problem.unlearnt())).route != "regions":
            problem.choose(trials, problem.comparison_rows)
            return finish(problem, trials, holdout, reason)
        pilot = trials.learn_pilot(problem.pilot, problem.link)
        if math.isfinite(problem.settings.deadline) and pilot.estimates[0].error <= NOTHING_LEARNT:
            trials.best = trials.validate_solvable(pilot, FIRST_ROWS)
        gathered = _gather(problem, trials, holdout, pilot, approximation, CHOOSING_REGIONS)
        _learn_on(problem, trials, gathered, LEARNING_REGIONS[0])
        with _evaluator(problem, trials, gathered, approximation) as evaluator:
            rivals = [one.hyperparameters for one in problem.choose(trials, evaluator.n_training)[1:]]
        return finish(problem, trials, holdout, reason, rivals=rivals)
    return last_fit(problem, trials, reason)


def without_learning(problem: LearningProblem, route: str, reason: str, importances: Vector) -> Selected:
    """Validate the problem's starting point as it is, and fit all the rows: on this route, if that can serve."""
    trials, start = problem.new_trials([holdout := _holdout(problem)]), problem.unlearnt()
    approximation, trials.has_chosen = problem.approximation(start, route=route), True
    with trials.evaluator, suppress(OutOfTime):
        if approximation.route == "regions":
            gathered = _gather(problem, trials, holdout, start, approximation, SCORING_REGIONS)
            with _evaluator(problem, trials, gathered, approximation) as evaluator:
                trials.best = trials.validate_solvable(start, evaluator.n_training)
        else:
            trial = _on_centres(problem, trials, start, approximation, CENTRES_ROWS)
            trials.best = trial or trials.validate_solvable(start, problem.comparison_rows)
    return last_fit(problem, trials, reason, importances, route)


def _holdout(problem: LearningProblem) -> Holdout:
    if problem.settings.is_shuffled:
        return dense_holdout(len(problem.dataset.X), problem.session.seed)
    return problem.holdouts()[0]


def finish(
    problem: LearningProblem,
    trials: Trials,
    holdout: Holdout,
    reason: str,
    importances: Vector | None = None,
    rivals: Sequence[Hyperparameters] = (),
) -> Selected:
    """Refine the best hyperparameters, validate them by regions and on centres alone, and fit in the better way."""
    approximation, comparison, route = problem.approximation(trials.best.hyperparameters), "", "regions"
    trials.deadline = problem.settings.deadline - TIME_MARGIN * approximation.seconds
    with suppress(OutOfTime, BudgetError):  # The last fit needs less memory than refining does.
        if approximation.route == "centres":
            _on_centres(problem, trials, trials.best.hyperparameters, approximation, CENTRES_ROWS)
        elif approximation.route == "regions":
            gathered, leader = _relearn(problem, trials, holdout, approximation)
            for rival in rivals:  # A few regions cannot settle a close race.
                estimate = trials.learn_one(rival.family, rival.link, 0, rival.estimates[0])
                both = sorted(
                    [leader, replace(rival, estimates=(estimate,))], key=lambda one: one.family.additions
                )
                with _evaluator(problem, trials, gathered, approximation) as evaluator:
                    leader = winner(trials.validate_all(both, evaluator.n_training)).hyperparameters
            with _evaluator(problem, trials, gathered.first(CHOOSING_REGIONS), approximation) as evaluator:
                leader = adjust(
                    trials, [trials.validate_solvable(leader, evaluator.n_training)], True
                ).hyperparameters
            with _evaluator(problem, trials, gathered, approximation) as evaluator:
                by_regions = trials.validate_solvable(leader, evaluator.n_training)
                if problem.session.settings.route != "regions" and (
                    other := _on_centres_alone(problem, trials)
                ):
                    route = trials.best.fit.report.route  # Of the trial with the lower error.
                    comparison = (
                        f"On the validation rows, {trials.score_name} is {by_regions.score:.4g} by regions, "
                        f"and {other.score:.4g} on {other.fit.report.approximation} alone."
                    )
    return replace(last_fit(problem, trials, reason, importances, route), comparison=comparison)


def last_fit(
    problem: LearningProblem,
    trials: Trials,
    reason: str,
    importances: Vector | None = None,
    route: str = "regions",
) -> Selected:
    """Fit all the rows, as well as the time left allows. There has to be a model, so no deadline stops this fit."""
    best = trials.best
    approximation = problem.approximation(best.hyperparameters, 1 / TIME_MARGIN, route)
    if approximation.route == "centres" and best.fit.report.n_regions:  # The memory left allows no regions.
        with suppress(OutOfTime), trials.evaluator:
            best = trials.best = (
                _on_centres(problem, trials, best.hyperparameters, approximation, CENTRES_ROWS) or best
            )
    allowed = max(2 * approximation.seconds, (problem.settings.deadline - time.monotonic()) / TIME_MARGIN)
    is_exact = reason == NO_TIME and problem.exact_seconds(trials, best.hyperparameters) <= allowed
    is_exact |= approximation.route == "auto"
    fit = problem.fit(best.hyperparameters, math.inf, None if is_exact else approximation)
    caveats = [CUT_SHORT] * (not trials.has_chosen)
    if (validated := best.fit.report.n_samples) < min(CENTRES_ROWS, best.evaluator.n_training / 2):
        caveats.append(
            f"Its score and intervals are those of a fit of {validated:,} rows, which is likely worse."
        )
    if not is_exact and (reason == NO_TIME or problem.session.settings.route == "auto"):
        caveats.append(
            f"{reason} This model is approximate: it fits all the rows on {fit.report.approximation}, at an "
            f"estimated distance of {fit.report.distance:.2g} standard deviations from the exact one."
        )
    selected = problem.selected(trials, fit, importances, best.evaluator.held_out(best, False))
    return replace(selected, validated=best.fit, caveats=caveats)


def _gather(
    problem: LearningProblem,
    trials: Trials,
    holdout: Holdout,
    leader: Hyperparameters,
    approximation: Approximation,
    count: int,
) -> GatheredRegions:
    """So many regions, as the leader's kernel cuts them."""
    with (
        trials.step("gathering regions"),
        session_until(approximation.applied(problem.session), trials.deadline) as session,
    ):
        return GatheredRegions.of(session, problem.dataset, holdout, leader, count)


def _learn_on(problem: LearningProblem, trials: Trials, gathered: GatheredRegions, most: int) -> None:
    """Have the learning see some of these regions too: as many as the memory allows, up to `most`."""
    resources = problem.session.resources()
    affordable = min(resources.memory, resources.driver_memory) // LEARNING_BYTES
    few = gathered.first(max(min(affordable, most), LEARNING_REGIONS[0]))
    trials.learner.add_neighbours(partial(few.subsets, problem.mean_weight))


def _evaluator(
    problem: LearningProblem, trials: Trials, gathered: GatheredRegions, approximation: Approximation
) -> RegionEvaluator:
    """Have the trials validate on these regions."""
    trials.evaluator = RegionEvaluator(
        gathered, *problem.evaluating([gathered.holdout], approximation.applied(problem.session))
    )
    return trials.evaluator


def _relearn(
    problem: LearningProblem, trials: Trials, holdout: Holdout, approximation: Approximation
) -> tuple[GatheredRegions, Hyperparameters]:
    """The best hyperparameters, learnt again until they agree with the regions that they cut; and those regions.

    A kernel may find rows alike that were in different regions when it was learnt. Only its own regions show that.
    """
    leader = trials.best.hyperparameters
    for _ in range(MOST_GATHERINGS):
        gathered = _gather(problem, trials, holdout, leader, approximation, SCORING_REGIONS)
        _learn_on(problem, trials, gathered, LEARNING_REGIONS[1])
        estimate = trials.learn_one(leader.family, leader.link, 0, leader.estimates[0])
        leader = replace(leader, estimates=(estimate,))
        if estimate.gain < SETTLED:
            break
    return gathered, leader


def _on_centres_alone(problem: LearningProblem, trials: Trials) -> Trial | None:
    """The best hyperparameters on centres alone. `trials` keeps the better of the two.

    A probe on few rows comes first. More rows can only take away the error of estimating so many coefficients.
    """
    leader = trials.best
    approximation = problem.approximation(leader.hyperparameters, route="centres")
    if approximation.route != "centres":
        return None
    # A term for a pair is not local, so it suits centres better than regions.
    candidate = problem.with_pairs(trials, leader) or leader.hyperparameters
    rows = PROBE_ROWS * approximation.changes["n_centres"]
    probe = _on_centres(problem, trials, candidate, approximation, rows)
    if probe and probe.error * (1 - 1 / PROBE_ROWS) < leader.error:
        return _on_centres(problem, trials, candidate, approximation, CENTRES_ROWS) or probe
    return probe


def _on_centres(
    problem: LearningProblem,
    trials: Trials,
    candidate: Hyperparameters,
    approximation: Approximation,
    rows: int,
) -> Trial | None:
    rows = min(rows, trials.evaluator.n_training, 3 * problem.most_rows)
    return trials.validate(candidate, rows, **approximation.changes)
