"""The steps of the learning that validate: `choose` a kernel family, and `adjust` it."""

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np

from bigkrr.arrays import Block, Vector, ratio
from bigkrr.data.training.tails import bounds_of
from bigkrr.errors import ConvergenceError
from bigkrr.kernels.builtin import Abel, Laplacian
from bigkrr.kernels.kernel import within
from bigkrr.model.bases import RowBasis
from bigkrr.model.function import Fit
from bigkrr.model.link import Link
from bigkrr.model.regions import RegionBasis
from bigkrr.progress import Progress
from bigkrr.rows.sources import Rows
from bigkrr.selection.candidates import KernelFamily
from bigkrr.selection.estimation import Learner, Task, initial_estimate
from bigkrr.selection.holdouts import COMPARISON_ROWS, HoldoutEvaluator, Hyperparameters, OutOfTime, Trial
from bigkrr.selection.likelihood import Estimate
from bigkrr.selection.pairs import screen

ALPHAS = 1e-12, 1e5  # For a row of mean weight.
LEARNING_SHARE = 0.3  # Of the time allowed.
EVIDENT = 1.2  # Standard errors by which a change must gain. One wild row alone makes about 1.

UNLIKELY = 0.1  # Nats a row behind the likeliest kernel.
TAIL_PRICE = 0.01  # Nats a row that winsorising may cost.
CLOSE = 1.04  # A runner-up's squared error is at most so many times the winner's.

ALPHA_STEP, SCALE_STEP = 3.0, 1.6
MOST_SCALE_STEPS = 5


class Trials:
    """Learns and validates within the deadline, reports progress, and records each trial and the best so far."""

    best: Trial
    has_chosen = False  # Whether all the families have been compared.

    def __init__(
        self,
        progress: Progress,
        learner: Learner,
        evaluator: HoldoutEvaluator,
        deadline: float,
        n_steps: int,
        scoring: str,
    ) -> None:
        self.evaluator, self.deadline = evaluator, deadline  # The deadline may be brought forward.
        self.records: list[dict[str, Any]] = []  # The estimator's `trials_`.
        self.score_name = "R²" if scoring == "r2" else scoring.replace("_", " ")
        self._progress, self.learner, self._began = progress, learner, time.monotonic()
        self._seconds, self._steps, self._planned_steps = max(deadline - self._began, 1e-9), 0, n_steps
        self._learning_seconds = LEARNING_SHARE * self._seconds

    def learn(self, tasks: Sequence[Task], link: Link) -> list[Estimate]:
        """Maximise the tasks' likelihoods. They leave at least one task's share of the time for learning."""
        if not tasks:
            return []
        self.require_time(0)
        began, names = time.monotonic(), dict.fromkeys(task.family.name for task in tasks)
        with self.step(f"learning {', '.join(names)}", sum(not task.fold for task in tasks)):
            estimates = self.learner.learn(
                tasks, link, self._learning_seconds * len(tasks) / (len(tasks) + 1)
            )
        self._learning_seconds -= time.monotonic() - began
        return estimates

    def learn_one(
        self, family: KernelFamily, link: Link, fold: int | None, start: Estimate | None = None
    ) -> Estimate:
        return self.learn([Task(family, fold, start)], link)[0]

    def learn_all_folds(
        self, families: Sequence[tuple[KernelFamily, Estimate]], link: Link
    ) -> list[Hyperparameters]:
        """Learn families for each fold after the first, whose estimate is given."""
        folds = range(1, len(self.evaluator.holdouts))
        later = iter(self.learn([Task(family, fold) for family, _ in families for fold in folds], link))
        return [
            Hyperparameters(family, link, (first, *islice(later, len(folds)))) for family, first in families
        ]

    def learn_pilot(self, pilot: KernelFamily, link: Link) -> Hyperparameters:
        return self.learn_all_folds([(pilot, self.learn_one(pilot, link, 0))], link)[0]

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
        with self._progress.within(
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


def winner(trials: list[Trial], standard_errors: float = EVIDENT / 2) -> Trial:
    """The first trial that is not evidently worse than the one with the least error."""
    best = min(trials, key=lambda one: one.error)
    return next(one for one in trials if not best.gains_on(one, standard_errors)[0])


def choose(
    trials: Trials,
    pilot: KernelFamily,
    families: list[KernelFamily],
    link: Link,
    limits: list[Any],
    rows: int,
    trusts_likelihood: bool,
) -> list[Trial]:
    """Learn each family, and compare them on so many rows. Returns the winner, and any close runner-up.

    The pilot family decides whether to take the logarithm of the target, and to winsorise the columns at `limits`.
    If one `trusts_likelihood`, it decides where validation cannot, and an unlikely kernel is not validated.
    It also decides for a forecast, where a kernel with a rough term goes first: a smooth one continues every slope.
    """
    links = [link, bounds_of(link)] if link.is_log.any() else [link]
    by_link = [trials.validate_solvable(trials.learn_pilot(pilot, one), rows) for one in links]
    first = winner(by_link, 1.5 * EVIDENT)
    link = first.hyperparameters.link
    if link.is_log.any() and limits and (clipped := _winsorised(trials, first, limits, rows)):
        families = [
            clipped.hyperparameters.family if one is pilot else one.clipped(limits) for one in families
        ]
        first, pilot = clipped, clipped.hyperparameters.family
    learnt = iter(trials.learn([Task(family, 0) for family in families if family is not pilot], link))
    pairs = [(one, first.hyperparameters.estimates[0] if one is pilot else next(learnt)) for one in families]
    least_cost = min(estimate.cost for _, estimate in pairs)
    if trusts_likelihood or first.is_series:
        pairs.sort(key=lambda pair: pair[1].cost - UNLIKELY * (first.is_series and _has_rough_term(pair[0])))
    else:  # Across a gap, a smooth kernel can overshoot by far more than the validation rows show.
        pairs.sort(key=lambda pair: (pair[0].additions, not _has_rough_term(pair[0])))
    if trusts_likelihood:
        pairs = [
            (family, estimate)
            for family, estimate in pairs
            if family is pilot or not (family.is_by_likelihood and estimate.cost > least_cost + UNLIKELY)
        ]
    rivals = trials.learn_all_folds([pair for pair in pairs if pair[0] is not pilot], link)
    found = iter(trials.validate_all(rivals, rows))
    validated = [first if family is pilot else next(found) for family, _ in pairs]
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
    estimate = trials.learn_one(family, given.link, 0, given.estimates[0])
    if estimate.cost > given.estimates[0].cost + TAIL_PRICE:
        return None
    estimates = estimate, *given.estimates[1:]
    clipped = trials.validate_solvable(replace(given, family=family, estimates=estimates), rows)
    return clipped if winner([clipped, plain], 2 * EVIDENT) is clipped else None


def with_pairs(trials: Trials, residuals_of: Trial, X: Block, columns: list[Any]) -> Hyperparameters | None:
    """A trial's hyperparameters, learnt again with a term for each pair of columns that its residuals show.

    X is a sample, and `columns` holds each column's features.
    """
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
    return Hyperparameters(family, given.link, tuple(trials.learn(tasks, given.link)))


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
