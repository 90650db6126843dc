"""The steps of the learning that validate: `choose_family`, try it `with_pairs`, and `adjust` it."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from bigkrr.arrays import Vector, is_sparse, ratio
from bigkrr.data.training.tails import bounds_of
from bigkrr.kernels.builtin import Abel, Laplacian
from bigkrr.kernels.kernel import within
from bigkrr.model.bases import RowBasis
from bigkrr.rows.sources import Rows
from bigkrr.selection.candidates import KernelFamily, winsorising_limits
from bigkrr.selection.estimation import Task, initial_estimate
from bigkrr.selection.evaluator import COMPARISON_ROWS, Hyperparameters, OutOfTime, Trial
from bigkrr.selection.pairs import screen
from bigkrr.selection.trials import ALPHAS, Trials

EVIDENT = 1.2  # Standard errors by which a change must gain. One wild row alone makes about 1.

UNLIKELY = 0.1  # Nats a row behind the likeliest kernel.
TAIL_PRICE = 0.01  # Nats a row that winsorising may cost.
CLOSE = 1.04  # A runner-up's squared error is at most so many times the winner's.

ALPHA_STEP, SCALE_STEP = 3.0, 1.6
MOST_SCALE_STEPS = 5


def winner(trials: list[Trial], standard_errors: float = EVIDENT / 2) -> Trial:
    """The first trial that is not evidently worse than the one with the least error."""
    best = min(trials, key=lambda one: one.error)
    return next(one for one in trials if not best.gains_on(one, standard_errors)[0])


def choose_family(trials: Trials, rows: int) -> list[Trial]:
    """Learn each family, and compare them on so many rows. Returns the winner, and any close runner-up.

    The pilot family decides whether to take the logarithm of the target, and to winsorise the columns.
    If the problem `trusts_likelihood`, that decides where validation cannot, and an unlikely kernel is not validated.
    It also decides for a forecast, where a kernel with a rough term goes first: a smooth one continues every slope.
    """
    problem = trials.problem
    pilot, families, link = problem.pilot, problem.families, problem.link
    links = [link, bounds_of(link)] if link.is_log.any() else [link]
    by_link = [trials.validate_solvable(trials.estimate_pilot(one), rows) for one in links]
    first = winner(by_link, 1.5 * EVIDENT)
    link = first.hyperparameters.link
    is_dense = problem.has_tree or rows > COMPARISON_ROWS  # Then outlying rows have neighbours of their own.
    may_clip = problem.settings.may_warp and not is_dense and link.is_log.any()
    limits = winsorising_limits(problem.sample.X) if may_clip else []
    if limits and (clipped := _winsorised(trials, first, limits, rows)):
        families = [
            clipped.hyperparameters.family if one is pilot else one.clipped(limits) for one in families
        ]
        first, pilot = clipped, clipped.hyperparameters.family
    learnt = iter(trials.estimate([Task(family, 0) for family in families if family is not pilot], link))
    estimated = [
        (one, first.hyperparameters.estimates[0] if one is pilot else next(learnt)) for one in families
    ]
    least_cost = min(estimate.cost for _, estimate in estimated)
    if problem.trusts_likelihood or first.is_series:
        estimated.sort(key=lambda one: one[1].cost - UNLIKELY * (first.is_series and _has_rough_term(one[0])))
    else:  # Across a gap, a smooth kernel can overshoot by far more than the validation rows show.
        estimated.sort(key=lambda one: (one[0].additions, not _has_rough_term(one[0])))
    if problem.trusts_likelihood:
        estimated = [
            (family, estimate)
            for family, estimate in estimated
            if family is pilot or not (family.is_by_likelihood and estimate.cost > least_cost + UNLIKELY)
        ]
    rivals = trials.estimate_all_folds([one for one in estimated if one[0] is not pilot], link)
    found = iter(trials.validate_all(rivals, rows))
    validated = [first if family is pilot else next(found) for family, _ in estimated]
    best = trials.best = winner(validated)
    trials.has_chosen = True
    others = sorted((one for one in validated if one is not best), key=lambda one: one.error)
    return [best, *(one for one in others[:1] if one.error < CLOSE * best.error)]


def _winsorised(trials: Trials, plain: Trial, limits: list[Any], rows: int) -> Trial | None:
    """The same trial on winsorised columns, unless the target evidently follows their tails.

    Through a logarithm, a row that is extreme in several columns has their effects multiplied. Validation seldom
    meets such a row, so this trial does not have to win.
    """
    given, family = plain.hyperparameters, plain.hyperparameters.family.clipped(limits)
    estimate = trials.estimate_one(family, given.link, 0, given.estimates[0])
    if estimate.cost > given.estimates[0].cost + TAIL_PRICE:
        return None
    estimates = estimate, *given.estimates[1:]
    clipped = trials.validate_solvable(replace(given, family=family, estimates=estimates), rows)
    return clipped if winner([clipped, plain], 2 * EVIDENT) is clipped else None


def with_pairs(trials: Trials, residuals_of: Trial) -> Hyperparameters | None:
    """A trial's hyperparameters, learnt again with a term for each pair of columns that its residuals show.

    The errors of a forecast or across a gap drift together, so they would show pairs that are none.
    """
    problem = trials.problem
    X, columns = problem.sample.X, problem.columns
    if problem.settings.kernels or not problem.trusts_likelihood or is_sparse(X):
        return None
    given, evaluator = residuals_of.hyperparameters, residuals_of.evaluator
    rows, residuals, fit = list[Rows](evaluator.X), [evaluator.residuals(residuals_of)], residuals_of.fit
    # A dual coefficient is a multiple of its row's leave-one-out residual.
    if fit.report.route == "dual" and len(evaluator.X) == 1 and isinstance(fit.basis, RowBasis):
        rows, residuals = [*rows, fit.basis.rows], [*residuals, fit.coefficients]
    residuals = [ratio(part, part.std()) for part in residuals]
    if not (shares := screen(np.vstack([part.read() for part in rows]), np.vstack(residuals), columns)):
        return None
    prior = float(given.kernel().diagonal(X[:1])[0])
    family = given.family.with_pairs({pair: prior * share for pair, share in shares.items()}, X)
    added = np.zeros(family.parametrised.size - given.family.parametrised.size)
    tasks = [
        Task(family, fold, replace(estimate, theta=np.append(estimate.theta, added)))
        for fold, estimate in enumerate(given.estimates)
    ]
    return Hyperparameters(family, given.link, tuple(trials.estimate(tasks, given.link)))


def _has_rough_term(family: KernelFamily) -> bool:
    kernel = family.parametrised.kernel(initial_estimate(family).theta)
    return any(isinstance(term, Laplacian | Abel) for term in within(kernel))


def adjust(trials: Trials, finalists: list[Trial], is_thorough: bool) -> Trial:
    """Tune the penalty of the best finalist on all the training rows, since a sample's is often wrong for those.

    A simpler runner-up is compared on those rows too. With `is_thorough` any is, and the common scale is tuned.
    """
    leader = trials.best = finalists[0]
    rivals = (one for one in finalists[1:] if is_thorough or _additions(one) < _additions(leader))
    rows, runner_up = trials.evaluator.n_training, next(rivals, None)
    with suppress(OutOfTime), trials.evaluator.keeping_routes():
        if (compared := leader.fit.report.n_samples) < rows:
            trials.require_time(leader.seconds * (rows / compared) ** 2 / 2)
            leader = trials.best = trials.validate_solvable(leader.hyperparameters, rows)
            runner_up = runner_up and _on_all_rows(trials, runner_up.hyperparameters)
        _settle(trials, leader, runner_up or leader)
        if is_thorough and _walk_scale(trials):
            _walk_alpha(trials)
    return trials.best


def _settle(trials: Trials, leader: Trial, runner_up: Trial) -> None:
    """Make one of two finalists the best, with its penalty tuned.

    Warps and pairs have many parameters, and cost time. So they must evidently beat the simpler kernel at its best.
    """
    trials.best = winner([leader, runner_up])
    simpler, richer = sorted((leader, runner_up), key=_additions)
    if _additions(richer) > _additions(simpler) and simpler.error < CLOSE**2 * richer.error:
        trials.best = simpler
        _walk_alpha(trials)
        if not richer.gains_on(trials.best, EVIDENT)[0]:
            return
        trials.best = richer
    _walk_alpha(trials)


def _additions(trial: Trial) -> int:
    return trial.hyperparameters.family.additions


def _walk_alpha(trials: Trials) -> None:
    """Raise, or else lower, each target's penalty while that gains. Classes have one error, and one penalty."""

    def moved(leader: Trial, factor: float, is_moved: Vector) -> Trial | None:
        factors = leader.hyperparameters.alpha_factor * np.where(is_moved, factor, 1)
        return _on_all_rows(trials, replace(leader.hyperparameters, alpha_factor=factors))

    is_unmoved = np.ones(trials.best.errors.shape[1], bool)
    for factor in (ALPHA_STEP, 1 / ALPHA_STEP):
        is_walking = is_unmoved.copy()
        while True:
            leader = trials.best
            alphas = factor * leader.hyperparameters.alpha_factor * leader.hyperparameters.estimates[0].noise
            is_walking &= (alphas >= ALPHAS[0]) & (alphas <= ALPHAS[1])
            if not is_walking.any() or not (trial := moved(leader, factor, is_walking)):
                break
            gains = is_walking & trial.gains_on(leader, EVIDENT)[1:]
            if gains.any() and (gains != is_walking).any():
                trial = moved(leader, factor, gains)
            if not (trial and gains.any()):
                break
            trials.best, is_walking, is_unmoved = trial, gains, is_unmoved & ~gains


def _walk_scale(trials: Trials) -> bool:
    """Lower, or else raise, the common scale while that gains. Returns whether it moved."""
    first = trials.best
    if first.hyperparameters.kernel() == replace(first.hyperparameters, scale_factor=SCALE_STEP).kernel():
        return False
    for factor in (1 / SCALE_STEP, SCALE_STEP):
        for _ in range(MOST_SCALE_STEPS):
            leader, given = trials.best, trials.best.hyperparameters
            trial = _on_all_rows(trials, replace(given, scale_factor=given.scale_factor * factor))
            if not (trial and trial.gains_on(leader, EVIDENT)[0]):
                break
            trials.best = trial
        if trials.best is not first:
            return True
    return False


def _on_all_rows(trials: Trials, hyperparameters: Hyperparameters) -> Trial | None:
    """A trial on all the training rows. A lower error alone does not make it the best."""
    leader = trials.best
    trials.require_time(leader.seconds)
    trial, trials.best = trials.validate(hyperparameters, trials.evaluator.n_training), leader
    return trial
