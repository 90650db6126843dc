"""From rows and targets to a model: learn some kernels, let validation choose and adjust one, and fit it.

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
from bigkrr.model.function import Model
from bigkrr.model.link import Link
from bigkrr.planning.problem import Demand
from bigkrr.routes.choice import fit_ridge, foresee
from bigkrr.routes.prediction import predict
from bigkrr.routes.session import Session
from bigkrr.rows.sources import MemoryRows
from bigkrr.tuning.learning.adjusting import adjusted
from bigkrr.tuning.learning.exams import RACE_ROWS, Examiner, OutOfTime, Setting, session_until
from bigkrr.tuning.learning.forms import forms_for, is_map, limits_of
from bigkrr.tuning.learning.holdouts import SMALL_BYTES, Holdout, make_holdouts, other_fifths
from bigkrr.tuning.learning.importance import importances_of, scales_of
from bigkrr.tuning.learning.improvising import improvise
from bigkrr.tuning.learning.learner import Learner, unlearnt
from bigkrr.tuning.learning.ledger import Ledger
from bigkrr.tuning.learning.pools import Pool, rows_in_memory
from bigkrr.tuning.learning.racing import race

LEAST_ROWS = 10  # With fewer, nothing is held out.
FIRST_ROWS = 500  # Of the model that stands in if the time is very short.
MANY_ROWS = 30_000  # With more, and no tree, a fit of all the rows is too dear to spend on a small gain.
MARGIN = 1.3  # On the final fit's planned time.


@dataclass(frozen=True)
class Brief:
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
    model: Model
    form: str
    score: float | None  # R², or the accuracy, on the validation rows.
    trials: list[dict[str, Any]]
    scales: Vector
    importances: Vector
    is_whole: bool  # Whether it is the fit that was asked for, and not what the time allowed.
    held_out: list[HeldOut] = field(default_factory=list)


class Selection:
    def __init__(self, session: Session, dataset: Dataset, brief: Brief) -> None:
        self._session, self._dataset, self._brief = session, dataset, brief
        session.progress.report("sampling")
        self._most_rows = rows_in_memory(dataset, session)
        self._pool = pool = Pool.of(dataset, self._most_rows, session.seed)
        self._unit, self._columns = float(pool.weights.mean()), list(dataset.names.by_column.values())
        has_classes = brief.class_weights is not None
        self._link = Link.identity(pool.Y.shape[1]) if has_classes else suggest_link(dataset.Y, pool.Y)
        Y = self._link.to_function(pool.Y)
        self._guide, self._forms = forms_for(brief.kernels, pool.X, Y, len(dataset.X), brief.may_warp)

    def run(self) -> Selected:
        session, dataset, brief, guide = self._session, self._dataset, self._brief, self._guide
        if len(self._pool.rows) < LEAST_ROWS:
            learnt = Learner(self._pool, [], guide).learn(self._forms[0], self._link, None, lambda: True)
            model = self._fit(Setting(self._forms[0], self._link, (learnt,)), math.inf)
            return Selected(
                model, str(self._forms[0]), None, [], self._scales(model), self._importances(model), True
            )
        holdouts = make_holdouts(dataset, brief.groups, brief.split, session.seed, self._most_rows)
        examiner = Examiner(session, dataset, holdouts, brief.fit_intercept, brief.class_weights, self._unit)
        learner, n_steps = Learner(self._pool, holdouts, guide), 2 * len(self._forms) + 8
        ledger, fitted, importances = (
            Ledger(session.progress, learner, examiner, brief.deadline, n_steps, brief.scoring),
            None,
            None,
        )
        if math.isfinite(brief.deadline):
            ledger.enter(Setting(guide, self._link, (unlearnt(guide),) * len(holdouts)), FIRST_ROWS, math.inf)
        # Across a map's gaps, or into the future, the likelier kernel often predicts worse.
        has_tree = is_map(self._pool.X, len(dataset.X))
        is_trusted = not has_tree and brief.split == "shuffled" and brief.groups is None
        with suppress(OutOfTime):
            may_clip = brief.may_warp and not has_tree and self._link.is_log.any()
            limits, rows = (
                limits_of(self._pool.X) if may_clip else [],
                len(dataset.X) if has_tree else min(RACE_ROWS, 3 * self._most_rows),
            )
            finalists = race(ledger, guide, self._forms, self._link, limits, rows, is_trusted)
            with ledger.step("weighing the columns"):
                importances = self._importances(finalists[0].model, ledger)
            if self._sets_time_aside(ledger, finalists[0].setting):
                leader = adjusted(ledger, finalists, has_tree or examiner.n_training <= MANY_ROWS)
                fitted = self._fit(_relearnt(ledger, leader.setting), brief.deadline)
            else:
                improvise(ledger, finalists[0])
        best = ledger.best
        model = fitted or self._unfinished(best.model)
        importances = self._importances(model, ledger) if importances is None else importances
        form, scales = str(best.setting.form), self._scales(model)
        held_out = examiner.held_out(best, fitted is not None)
        is_small = len(dataset.X) <= min(RACE_ROWS, self._most_rows) and dataset.X.nbytes <= SMALL_BYTES
        if fitted and is_trusted and len(held_out) == len(holdouts) == 1 and is_small:
            with suppress(OutOfTime), ledger.step("validating on the other rows"):
                held_out += self._further_errors(best.setting, other_fifths(holdouts[0], len(dataset.X)))
        return Selected(
            model, form, best.score, ledger.trials, scales, importances, fitted is not None, held_out
        )

    def _further_errors(self, setting: Setting, holdouts: list[Holdout]) -> list[HeldOut]:
        """A fifth of a few thousand rows gives an interval's level only to a percent or so."""
        examiner = Examiner(
            self._session, self._dataset, holdouts, self._brief.fit_intercept, None, self._unit
        )
        outcome = examiner.examine(
            replace(setting, learnt=setting.learnt * len(holdouts)), RACE_ROWS, self._brief.deadline
        )
        return examiner.held_out(outcome, True) if outcome else []

    def _sets_time_aside(self, ledger: Ledger, setting: Setting) -> bool:
        """For the exact fit of all the rows, if there is enough."""
        if math.isinf(deadline := self._brief.deadline):
            return True
        try:
            with ledger.step("planning", is_counted=False), session_until(self._session, deadline) as session:
                seconds = foresee(
                    session, self._dataset, setting.kernel(), Demand(self._alphas(setting)), None
                ).seconds
        except BudgetError:
            return False
        if has_time := time.monotonic() + MARGIN * seconds < deadline:
            ledger.deadline = deadline - 2 * MARGIN * seconds
        return has_time

    def _fit(self, setting: Setting, deadline: float) -> Model:
        dataset, link = replace(self._dataset, Y=linked(self._dataset.Y, setting.link)), setting.link
        with session_until(self._session, deadline) as session:
            model = fit_ridge(
                session, dataset, setting.kernel(), self._alphas(setting), self._brief.fit_intercept
            )
        return replace(model, link=None if link.is_identity else link)

    def _unfinished(self, model: Model) -> Model:
        """One from validation, which was solved less closely than `tol`."""
        is_converged = model.report.residual <= self._session.settings.tol
        report = replace(model.report, converged=is_converged, seconds=self._session.seconds())
        return replace(
            model, report=report, link=None if not model.link or model.link.is_identity else model.link
        )

    def _alphas(self, setting: Setting) -> Vector:
        return setting.alphas(self._unit, self._dataset.Y.shape[1])

    def _scales(self, model: Model) -> Vector:
        return scales_of(model.kernel, self._pool.X, self._columns)

    def _importances(self, model: Model, ledger: Ledger | None = None) -> Vector:
        """On held-out rows, if there are many: at its own rows a rough model only repeats the noise."""

        def predicted(X: Block) -> Matrix:
            return predict(replace(model, link=None), MemoryRows(X), self._session.runtime)

        X, deadline = self._pool.X, math.inf
        if ledger is not None:
            held_out, now = ledger.examiner.X[0], time.monotonic()
            if len(held_out) >= 100:
                X = held_out.take(np.random.default_rng(0).permutation(len(held_out))[:1000]).astype(
                    np.float64
                )
            deadline = now + max(self._brief.deadline - now, 1) / 5
        return importances_of(predicted, X, self._columns, self._scales(model), deadline)


def _relearnt(ledger: Ledger, setting: Setting) -> Setting:
    """A small table needs all its rows for that."""
    if len(setting.learnt) == 1:
        return setting
    theta = np.mean([one.theta for one in setting.learnt], axis=0)
    noise = math.exp(np.mean([math.log(one.noise) for one in setting.learnt]))
    start = replace(setting.learnt[0], theta=theta, noise=noise)
    with suppress(OutOfTime):
        start = ledger.learn(setting.form, setting.link, None, start)
    return replace(setting, learnt=(start,))
