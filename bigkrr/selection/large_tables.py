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
from bigkrr.selection.evaluator import Hyperparameters, OutOfTime, Trial, session_until
from bigkrr.selection.holdouts import Holdout, dense_holdout
from bigkrr.selection.problem import LearningProblem, Selected
from bigkrr.selection.regions import GatheredRegions, RegionEvaluator
from bigkrr.selection.steps import adjust, choose_family, winner, with_pairs
from bigkrr.selection.trials import FIRST_ROWS, TIME_MARGIN, Trials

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


def learn_approximately(problem: LearningProblem, reason: str) -> Selected:
    """Choose a kernel on the regions that the pilot family cuts, and `refine_and_fit`."""
    trials = Trials(problem, [holdout := _holdout(problem)])
    with trials.evaluator, suppress(OutOfTime):
        if (approximation := problem.approximation(problem.unlearnt())).route != "regions":
            choose_family(trials, problem.comparison_rows)
            return refine_and_fit(trials, holdout, reason)
        pilot = trials.estimate_pilot(problem.link)
        if math.isfinite(problem.settings.deadline) and pilot.estimates[0].error <= NOTHING_LEARNT:
            trials.best = trials.validate_solvable(pilot, FIRST_ROWS)
        gathered = _gather(trials, holdout, pilot, approximation, CHOOSING_REGIONS)
        _learn_on(trials, gathered, LEARNING_REGIONS[0])
        with _validating_on(trials, gathered, approximation) as evaluator:
            rivals = [one.hyperparameters for one in choose_family(trials, evaluator.n_training)[1:]]
        return refine_and_fit(trials, holdout, reason, rivals=rivals)
    return fit_approximately(trials, reason)


def refit_approximately(problem: LearningProblem, route: str, reason: str, importances: Vector) -> Selected:
    """Validate the problem's starting point as it is, and fit all the rows: on this route, if that can serve."""
    trials, start = Trials(problem, [holdout := _holdout(problem)]), problem.unlearnt()
    approximation, trials.has_chosen = problem.approximation(start, route=route), True
    with trials.evaluator, suppress(OutOfTime):
        if approximation.route == "regions":
            gathered = _gather(trials, holdout, start, approximation, SCORING_REGIONS)
            with _validating_on(trials, gathered, approximation) as evaluator:
                trials.best = trials.validate_solvable(start, evaluator.n_training)
        else:
            trial = _on_centres(trials, start, approximation, CENTRES_ROWS)
            trials.best = trial or trials.validate_solvable(start, problem.comparison_rows)
    return fit_approximately(trials, reason, importances, route)


def _holdout(problem: LearningProblem) -> Holdout:
    if problem.settings.is_shuffled:
        return dense_holdout(len(problem.dataset.X), problem.session.seed)
    return problem.holdouts()[0]


def refine_and_fit(
    trials: Trials,
    holdout: Holdout,
    reason: str,
    importances: Vector | None = None,
    rivals: Sequence[Hyperparameters] = (),
) -> Selected:
    """Refine the best hyperparameters, validate them by regions and on centres alone, and fit in the better way."""
    problem, comparison, route = trials.problem, "", "regions"
    approximation = problem.approximation(trials.best.hyperparameters)
    trials.deadline = problem.settings.deadline - TIME_MARGIN * approximation.seconds
    with suppress(OutOfTime, BudgetError):  # The last fit needs less memory than refining does.
        if approximation.route == "centres":
            _on_centres(trials, trials.best.hyperparameters, approximation, CENTRES_ROWS)
        elif approximation.route == "regions":
            gathered, leader = _relearn(trials, holdout, approximation)
            for rival in rivals:  # A few regions cannot settle a close race.
                estimate = trials.estimate_one(rival.family, rival.link, 0, rival.estimates[0])
                both = sorted(
                    [leader, replace(rival, estimates=(estimate,))], key=lambda one: one.family.additions
                )
                with _validating_on(trials, gathered, approximation) as evaluator:
                    leader = winner(trials.validate_all(both, evaluator.n_training)).hyperparameters
            with _validating_on(trials, gathered.first(CHOOSING_REGIONS), approximation) as evaluator:
                trial = trials.validate_solvable(leader, evaluator.n_training)
                leader = adjust(trials, [trial], is_thorough=True).hyperparameters
            with _validating_on(trials, gathered, approximation) as evaluator:
                by_regions = trials.validate_solvable(leader, evaluator.n_training)
                if problem.session.settings.route != "regions" and (other := _on_centres_alone(trials)):
                    route = trials.best.fit.report.route  # Of the trial with the lower error.
                    comparison = (
                        f"On the validation rows, {trials.score_name} is {by_regions.score:.4g} by regions, "
                        f"and {other.score:.4g} on {other.fit.report.approximation} alone."
                    )
    return replace(fit_approximately(trials, reason, importances, route), comparison=comparison)


def fit_approximately(
    trials: Trials, reason: str, importances: Vector | None = None, route: str = "regions"
) -> Selected:
    """Fit all the rows, as well as the time left allows. There has to be a model, so no deadline stops this fit."""
    problem, best = trials.problem, trials.best
    approximation = problem.approximation(best.hyperparameters, 1 / TIME_MARGIN, route)
    if approximation.route == "centres" and best.fit.report.n_regions:  # The memory left allows no regions.
        with suppress(OutOfTime), trials.evaluator:
            best = trials.best = (
                _on_centres(trials, best.hyperparameters, approximation, CENTRES_ROWS) or best
            )
    allowed = max(2 * approximation.seconds, (problem.settings.deadline - time.monotonic()) / TIME_MARGIN)
    is_exact = reason == NO_TIME and trials.exact_seconds(best.hyperparameters) <= allowed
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
    selected = trials.selected(fit, importances, best.evaluator.held_out(best, False))
    return replace(selected, validated=best.fit, caveats=caveats)


def _gather(
    trials: Trials, holdout: Holdout, leader: Hyperparameters, approximation: Approximation, count: int
) -> GatheredRegions:
    """So many regions, as the leader's kernel cuts them."""
    problem = trials.problem
    with (
        trials.step("gathering regions"),
        session_until(approximation.applied(problem.session), trials.deadline) as session,
    ):
        return GatheredRegions.of(session, problem.dataset, holdout, leader, count)


def _learn_on(trials: Trials, gathered: GatheredRegions, most: int) -> None:
    """Have the learning see some of these regions too: as many as the memory allows, up to `most`."""
    resources = trials.problem.session.resources()
    affordable = min(resources.memory, resources.driver_memory) // LEARNING_BYTES
    few = gathered.first(max(min(affordable, most), LEARNING_REGIONS[0]))
    trials.learner.add_neighbours(partial(few.subsets, trials.problem.mean_weight))


def _validating_on(
    trials: Trials, gathered: GatheredRegions, approximation: Approximation
) -> RegionEvaluator:
    """Make an evaluator of these regions the trials' own, from now on."""
    problem = trials.problem
    trials.evaluator = RegionEvaluator(approximation.applied(problem.session), problem, gathered)
    return trials.evaluator


def _relearn(
    trials: Trials, holdout: Holdout, approximation: Approximation
) -> tuple[GatheredRegions, Hyperparameters]:
    """The best hyperparameters, learnt again until they agree with the regions that they cut; and those regions.

    A kernel may find rows alike that were in different regions when it was learnt. Only its own regions show that.
    """
    leader = trials.best.hyperparameters
    for _ in range(MOST_GATHERINGS):
        gathered = _gather(trials, holdout, leader, approximation, SCORING_REGIONS)
        _learn_on(trials, gathered, LEARNING_REGIONS[1])
        estimate = trials.estimate_one(leader.family, leader.link, 0, leader.estimates[0])
        leader = replace(leader, estimates=(estimate,))
        if estimate.gain < SETTLED:
            break
    return gathered, leader


def _on_centres_alone(trials: Trials) -> Trial | None:
    """The best hyperparameters on centres alone. `trials` keeps the better of the two.

    A probe on few rows comes first. More rows can only take away the error of estimating so many coefficients.
    """
    leader = trials.best
    approximation = trials.problem.approximation(leader.hyperparameters, route="centres")
    if approximation.route != "centres":
        return None
    # A term for a pair is not local, so it suits centres better than regions.
    candidate = with_pairs(trials, leader) or leader.hyperparameters
    rows = PROBE_ROWS * approximation.changes["n_centres"]
    probe = _on_centres(trials, candidate, approximation, rows)
    if probe and probe.error * (1 - 1 / PROBE_ROWS) < leader.error:
        return _on_centres(trials, candidate, approximation, CENTRES_ROWS) or probe
    return probe


def _on_centres(
    trials: Trials, candidate: Hyperparameters, approximation: Approximation, rows: int
) -> Trial | None:
    rows = min(rows, trials.evaluator.n_training, 3 * trials.problem.most_rows)
    return trials.validate(candidate, rows, **approximation.changes)
