"""A refresh: an earlier model's kernel, penalty and route on today's rows, validated and calibrated again."""

import math
import time
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from bigkrr.arrays import Vector
from bigkrr.data.dataset import Dataset
from bigkrr.data.training.tails import bounds_of
from bigkrr.errors import BudgetError, warn_caller
from bigkrr.kernels.kernel import Kernel
from bigkrr.routes.session import Session
from bigkrr.selection.approximations import asks_for_exact
from bigkrr.selection.candidates import KernelFamily
from bigkrr.selection.evaluator import Hyperparameters, OutOfTime
from bigkrr.selection.large_tables import NO_MEMORY, NO_TIME, refit_approximately
from bigkrr.selection.learning import LEAST_ROWS, fit_exactly, learn, may_approximate
from bigkrr.selection.likelihood import Estimate
from bigkrr.selection.parametrised import Fixed
from bigkrr.selection.problem import LearningProblem, SearchSettings, Selected
from bigkrr.selection.trials import TIME_MARGIN, Trials

KEPT_ROUTE = "The earlier model's route is kept."


class Earlier(NamedTuple):
    """What a refresh keeps. The kernel and the importances are for today's features and columns."""

    family: str
    kernel: Kernel
    alphas: Vector
    is_log: Vector
    route: str
    importances: Vector
    pairs: list[tuple[str, str]]


class _Problem(LearningProblem):
    """A problem whose only family is the earlier kernel, with nothing to learn."""

    def __init__(
        self, session: Session, dataset: Dataset, settings: SearchSettings, earlier: Earlier
    ) -> None:
        self._earlier = earlier
        super().__init__(session, dataset, settings)
        self.link = self.link if earlier.is_log.any() else bounds_of(self.link)

    def _families(self) -> tuple[KernelFamily, list[KernelFamily]]:
        family = KernelFamily(self._earlier.family, Fixed(self._earlier.kernel), 0.0)
        return family, [family]

    def unlearnt(self, n_folds: int = 1) -> Hyperparameters:
        start, alphas = super().unlearnt(n_folds), self._earlier.alphas
        estimate = Estimate(start.estimates[0].theta, float(alphas.mean()) / self.mean_weight)
        return replace(start, estimates=(estimate,) * n_folds, alpha_factor=alphas / alphas.mean())


def refresh(session: Session, dataset: Dataset, settings: SearchSettings, earlier: Earlier) -> Selected:
    """Fit all the rows as the earlier model was. Like any learning, it approximates if time or memory are short."""
    problem = _Problem(session, dataset, settings, earlier)
    if (problem.link.is_log != earlier.is_log).any():
        warn_caller("The earlier model's logarithm no longer suits the targets, so a kernel is learnt anew.")
        return learn(session, dataset, settings)
    return replace(_refitted(problem, earlier), kept_pairs=earlier.pairs)


def _refitted(problem: _Problem, earlier: Earlier) -> Selected:
    given = problem.session.settings
    if len(problem.sample.rows) < LEAST_ROWS:
        fit = problem.fit(problem.unlearnt(), math.inf)
        return Selected(fit, problem.link, problem.pilot, None, [], problem.scales(fit), earlier.importances)
    route = "dual" if asks_for_exact(given) else earlier.route if given.route == "auto" else given.route
    # Centres that were asked for may have a distance to reach, so they are fitted as the settings say.
    is_approximated = route == "regions" or (route == "centres" and given.route == "auto")
    if is_approximated and len(problem.dataset.X) > 2 * given.region_size:
        return refit_approximately(problem, route, KEPT_ROUTE, earlier.importances)
    trials = Trials(problem, problem.holdouts())
    start, last_start = problem.unlearnt(len(trials.evaluator.holdouts)), trials.deadline
    try:
        with trials.evaluator as evaluator, suppress(OutOfTime):
            left = last_start - time.monotonic()
            seconds = TIME_MARGIN * trials.exact_seconds(start)
            if (spare := left - seconds) > 0:
                rows = evaluator.n_training if spare > seconds else problem.comparison_rows
                trials.best = trials.validate_solvable(start, rows)
                return fit_exactly(trials, trials.best.hyperparameters, last_start, earlier.importances)
    except BudgetError:
        if not may_approximate(problem):
            raise
        return refit_approximately(problem, "regions", NO_MEMORY, earlier.importances)
    return refit_approximately(problem, "regions", NO_TIME, earlier.importances)
