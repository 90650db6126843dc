"""From rows and targets to a model: learn some kernels, let validation choose and adjust one, and fit it.

Without a deadline no choice depends on the clock, so the same rows and seed give the same model.
"""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from bigkrr.arrays import Block, Matrix, Vector
from bigkrr.data.dataset import Dataset
from bigkrr.data.encoding.tails import bounds_of, linked, suggest_link
from bigkrr.errors import BudgetError, ConvergenceError
from bigkrr.kernels.kernel import Kernel
from bigkrr.model.classes import codes_of
from bigkrr.model.function import Model
from bigkrr.model.link import Link
from bigkrr.planning.problem import Demand
from bigkrr.routes.choice import fit_ridge, foresee
from bigkrr.routes.prediction import predict
from bigkrr.routes.session import Session
from bigkrr.rows.sources import MemoryRows
from bigkrr.tuning.learning.exams import Examiner, Outcome, OutOfTime, Setting, session_until
from bigkrr.tuning.learning.forms import Form, forms_for, is_map
from bigkrr.tuning.learning.holdouts import make_holdouts
from bigkrr.tuning.learning.importance import importances_of, scales_of
from bigkrr.tuning.learning.improvising import improvise
from bigkrr.tuning.learning.learner import Learner, unlearnt
from bigkrr.tuning.learning.pools import Pool

LEAST_ROWS = 10  # With fewer, nothing is held out.
FIRST_ROWS = 500  # Of the model that stands in if the time is very short.
RACE_ROWS = 6000
MANY_ROWS = 30_000  # With more, and no tree, each fit of all the rows is too dear to spend on a small gain.
UNLIKELY = 0.1  # Nats a row behind the likeliest kernel.
CLOSE = 1.04  # Of the leader's squared error.
BOOST, STRETCH = 3.0, 1.6
ALPHAS = 1e-12, 1e5  # For a row of mean weight.
MOST_STRETCHES = 5
EVIDENT = 1.0  # Standard errors by which a change must gain.
LEARNING_SHARE = 0.3  # Of the time allowed.
MARGIN = 1.3  # On the final fit's planned time.


@dataclass(frozen=True)
class Brief:
    kernels: dict[str, Kernel] | None  # By default the usual ones.
    may_warp: bool
    has_classes: bool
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


class Selection:
    def __init__(self, session: Session, dataset: Dataset, brief: Brief) -> None:
        self._session, self._dataset, self._brief, self._began = session, dataset, brief, time.monotonic()
        session.progress.report("sampling")
        self._pool = pool = Pool.of(dataset, session.resources().driver_memory, session.seed)
        self._unit, self._is_map = float(pool.weights.mean()), is_map(pool.X, len(dataset.X))
        self._link = Link.identity(pool.Y.shape[1]) if brief.has_classes else suggest_link(dataset.Y, pool.Y)
        Y = self._link.to_function(pool.Y)
        self._guide, self._forms = forms_for(brief.kernels, pool.X, Y, len(dataset.X), brief.may_warp)
        holdouts = []
        if len(pool.rows) >= LEAST_ROWS:
            holdouts = make_holdouts(dataset, brief.groups, brief.split, session.seed)
        self._examiner = (
            Examiner(session, dataset, holdouts, brief.fit_intercept, self._unit) if holdouts else None
        )
        self._learner = Learner(pool, holdouts, self._guide, self._goes_on_learning)
        self._learning_seconds = LEARNING_SHARE * (brief.deadline - self._began)
        self._learning_ends, self._deadline = math.inf, brief.deadline
        self._best: Outcome | None = None
        self._trials: list[dict[str, Any]] = []
        self._steps, self._planned_steps = 0, 2 * len(self._forms) + 8
        self._meanings: tuple[Vector, Vector] | None = None

    def run(self) -> Selected:
        if self._examiner is None:
            setting = Setting(self._forms[0], self._link, (self._learn(self._forms[0], self._link, None),))
            model = self._fit(setting, math.inf)
            return Selected(model, str(setting.form), None, [], *self._explain(model), True)
        if math.isfinite(self._brief.deadline):
            first = Setting(self._guide, self._link, (unlearnt(self._guide),) * len(self._examiner.holdouts))
            self._examine(first, FIRST_ROWS, math.inf)
        with suppress(OutOfTime):
            finalists = self._race()
            self._meanings = self._explain(finalists[0].model)
            if self._has_time_to_fit(finalists[0].setting):
                leader = self._adjusted(finalists)
                return self._selected(leader, self._fit(self._relearnt(leader.setting), self._brief.deadline))
            improvise(finalists[0], self._examiner.n_training, self._brief.deadline, self._examine)
        assert self._best is not None
        return self._selected(self._best, None)

    def _race(self) -> list[Outcome]:
        """On a few thousand rows. Returns the winner, and any rival that more rows might favour."""
        rows, links = len(self._dataset.X) if self._is_map else RACE_ROWS, [self._link]
        links += [bounds_of(self._link)] * bool(self._link.is_log.any())
        entries = [self._entry(self._setting(self._guide, link), rows) for link in links]
        link = _winner(entries).setting.link
        outcomes = {self._guide.title: _winner(entries)}
        learnt = {form.title: self._learn(form, link, 0) for form in self._forms if form is not self._guide}
        costs = {title: one.cost for title, one in learnt.items()}
        likeliest = min([*costs.values(), outcomes[self._guide.title].setting.learnt[0].cost])
        for form in self._forms:
            # Between a map's gaps, or on few rows, the likelier kernel often predicts worse.
            is_trusted = not self._is_map and form.deviation and self._brief.split == "shuffled"
            if form is not self._guide and not (is_trusted and costs[form.title] > likeliest + UNLIKELY):
                setting = self._setting(form, link, learnt[form.title])
                outcomes[form.title] = self._entry(setting, rows)
        ranked = [outcomes[form.title] for form in self._forms if form.title in outcomes]
        winner = _winner(ranked)
        rivals = sorted((one for one in ranked if one is not winner), key=lambda one: one.error)
        may_turn = winner.model.report.n_samples < self._n_training <= MANY_ROWS
        return [winner, *[one for one in rivals[:1] if may_turn and one.error < CLOSE * winner.error]]

    def _entry(self, setting: Setting, rows: int) -> Outcome:
        """With the least boost at which it can be solved well."""
        while (outcome := self._examine(setting, rows)) is None:
            if np.min(setting.boost) * setting.learnt[0].noise > ALPHAS[1]:
                raise ConvergenceError(
                    f"The kernel {setting.form} cannot be solved with any alpha. Choose another."
                )
            setting = replace(setting, boost=setting.boost * BOOST**3)
        return outcome

    def _adjusted(self, finalists: list[Outcome]) -> Outcome:
        """The sample's penalty and common scale are often wrong for all the rows."""
        leader, rows = finalists[0], self._n_training
        try:
            if leader.model.report.n_samples < rows:
                self._require_time(leader.seconds * (rows / RACE_ROWS) ** 2)
                leader = self._best = self._entry(leader.setting, rows)
                for rival in finalists[1:]:
                    self._require_time(leader.seconds)
                    leader = self._best = _winner([leader, self._entry(rival.setting, rows)])
            self._best = leader
            self._walk_alpha()
            if (self._is_map or rows <= MANY_ROWS) and self._walk_stretch():
                self._walk_alpha()
        except OutOfTime:
            return self._best if leader is self._best or leader is not finalists[0] else leader
        assert self._best is not None
        return self._best

    def _walk_alpha(self) -> None:
        """Each target walks alone. Classes walk together, since their functions are compared."""
        assert self._best is not None
        n_targets = self._best.errors.shape[1]
        is_unmoved = np.ones(n_targets, bool)
        for factor in (BOOST, 1 / BOOST):
            is_walking = is_unmoved.copy()
            while True:
                leader = self._best
                alphas = factor * leader.setting.boost * leader.setting.learnt[0].noise
                is_walking &= (alphas >= ALPHAS[0]) & (alphas <= ALPHAS[1])
                if not is_walking.any() or (trial := self._try(_boosted(leader, factor, is_walking))) is None:
                    break
                gains = trial.gains_on(leader, EVIDENT)
                gains = is_walking & (gains[0] if self._brief.has_classes else gains[1:])
                if gains.any() and (gains != is_walking).any():
                    trial = self._try(_boosted(leader, factor, gains))
                if trial is None or not gains.any():
                    break
                self._best, is_walking, is_unmoved = trial, gains, is_unmoved & ~gains

    def _walk_stretch(self) -> bool:
        assert self._best is not None
        first = self._best
        if first.setting.kernel() == replace(first.setting, stretch=STRETCH).kernel():
            return False
        for factor in (STRETCH, 1 / STRETCH):
            for _ in range(MOST_STRETCHES):
                leader = self._best
                trial = self._try(replace(leader.setting, stretch=leader.setting.stretch * factor))
                if trial is None or not trial.gains_on(leader, EVIDENT)[0]:
                    break
                self._best = trial
            if self._best is not first:
                return True
        return False

    def _try(self, setting: Setting) -> Outcome | None:
        """On all the rows. It does not become the best by itself."""
        leader = self._best
        assert leader is not None
        self._require_time(leader.seconds)
        outcome, self._best = self._examine(setting, self._n_training), leader
        return outcome

    def _examine(
        self, setting: Setting, rows: int, deadline: float | None = None, **changes: Any
    ) -> Outcome | None:
        assert self._examiner is not None
        with self._step(f"validating {setting.form.name}"):
            outcome = self._examiner.examine(setting, rows, deadline or self._deadline, **changes)
        if outcome is not None:
            self._trials.append(
                {
                    "kernel": str(setting.form),
                    "logarithm": bool(setting.link.is_log.any()),
                    "stretch": setting.stretch,
                    "alpha": float(np.median(outcome.model.alphas)),
                    "rows": outcome.model.report.n_samples,
                    "centres": outcome.model.report.n_centres,
                    "score": self._score(outcome),
                }
            )
            if self._best is None or outcome.error < self._best.error:
                self._best = outcome
        return outcome

    def _setting(self, form: Form, link: Link, first: Any = None) -> Setting:
        assert self._examiner is not None
        turns = range(len(self._examiner.holdouts))
        return Setting(
            form, link, tuple(first if first and not t else self._learn(form, link, t) for t in turns)
        )

    def _learn(self, form: Form, link: Link, turn: int | None, start: Any = None) -> Any:
        began = time.monotonic()
        self._learning_ends = began + self._learning_seconds / 2
        with self._step(f"learning {form.name}", is_counted=not turn):
            learnt = self._learner.learn(form, link, turn, start)
        self._learning_seconds -= time.monotonic() - began
        return learnt

    def _goes_on_learning(self) -> bool:
        self._session.progress.pulse()
        return time.monotonic() < self._learning_ends

    def _relearnt(self, setting: Setting) -> Setting:
        """A small table needs all its rows for that."""
        if len(setting.learnt) == 1:
            return setting
        theta = np.mean([one.theta for one in setting.learnt], axis=0)
        noise = math.exp(np.mean([math.log(one.noise) for one in setting.learnt]))
        start = replace(setting.learnt[0], theta=theta, noise=noise)
        return replace(setting, learnt=(self._learn(setting.form, setting.link, None, start),))

    def _has_time_to_fit(self, setting: Setting) -> bool:
        """If so, that time is set aside."""
        if math.isinf(self._brief.deadline):
            return True
        try:
            with session_until(self._session, self._brief.deadline) as session:
                plan = foresee(session, self._dataset, setting.kernel(), Demand(self._alphas(setting)), None)
        except BudgetError:
            return False
        if (latest := self._brief.deadline - MARGIN * plan.seconds) > time.monotonic():
            self._deadline = latest - (MARGIN - 1) * plan.seconds
        return latest > time.monotonic()

    def _require_time(self, seconds: float) -> None:
        if time.monotonic() + seconds > self._deadline:
            raise OutOfTime("The time is up.")

    def _fit(self, setting: Setting, deadline: float) -> Model:
        dataset, link = replace(self._dataset, Y=linked(self._dataset.Y, setting.link)), setting.link
        with session_until(self._session, deadline) as session:
            model = fit_ridge(
                session, dataset, setting.kernel(), self._alphas(setting), self._brief.fit_intercept
            )
        return replace(model, link=None if link.is_identity else link)

    def _alphas(self, setting: Setting) -> Vector:
        return setting.alphas(self._unit, self._dataset.Y.shape[1])

    def _explain(self, model: Model) -> tuple[Vector, Vector]:
        def predicted(X: Block) -> Matrix:
            return predict(replace(model, link=None), MemoryRows(X), self._session.runtime)

        X, columns = self._pool.X, list(self._dataset.names.by_column.values())
        if self._examiner is not None and len(self._examiner.holdouts) == 1:
            X = self._examiner.X[0].read()
            X = X[np.random.default_rng(0).permutation(X.shape[0])[:1000]].astype(np.float64)
        with self._step("weighing the columns"):
            scales = scales_of(model.kernel, self._pool.X, columns)
            return scales, importances_of(predicted, X, columns, scales)

    def _selected(self, leader: Outcome, fitted: Model | None) -> Selected:
        model, link = fitted or leader.model, leader.setting.link
        if fitted is None:
            is_converged = model.report.residual <= self._session.settings.tol
            report = replace(model.report, converged=is_converged, seconds=self._session.seconds())
            model = replace(model, report=report, link=None if link.is_identity else link)
        importances = (self._meanings or self._explain(model))[1]
        scales = scales_of(model.kernel, self._pool.X, list(self._dataset.names.by_column.values()))
        form, score = str(leader.setting.form), self._score(leader)
        return Selected(model, form, score, self._trials, scales, importances, fitted is not None)

    def _score(self, outcome: Outcome) -> float:
        assert self._examiner is not None
        if not self._brief.has_classes:
            return 1 - outcome.error
        is_right = codes_of(outcome.predictions) == codes_of(self._examiner.Y)
        return float(np.average(is_right, weights=self._examiner.weights))

    @property
    def _n_training(self) -> int:
        assert self._examiner is not None
        return self._examiner.n_training

    @contextmanager
    def _step(self, phase: str, is_counted: bool = True) -> Iterator[None]:
        name = "accuracy" if self._brief.has_classes else "R²"
        note = self._best and f"best {name} {self._score(self._best):.4g}"
        used = (time.monotonic() - self._began) / max(self._brief.deadline - self._began, 1e-9)
        fraction = max(self._steps / max(self._planned_steps, self._steps + 2), min(used, 0.99))
        with self._session.progress.within(phase, fraction, note):
            yield
        self._steps += is_counted


def _winner(outcomes: list[Outcome]) -> Outcome:
    """The earlier are the simpler, and stand unless a later one is evidently better."""
    best = min(outcomes, key=lambda one: one.error)
    return next(one for one in outcomes if not best.gains_on(one, EVIDENT / 2)[0])


def _boosted(outcome: Outcome, factor: float, is_changed: Vector) -> Setting:
    return replace(outcome.setting, boost=outcome.setting.boost * np.where(is_changed, factor, 1))
