"""Fit a learnt kernel without some rows, and see how it predicts them."""

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from bigkrr.arrays import Indices, Matrix, Vector, column_norms, dense, ratio
from bigkrr.data.dataset import Dataset
from bigkrr.data.encoding.tails import calibrated, linked
from bigkrr.errors import FitInterrupted
from bigkrr.kernels.kernel import Kernel
from bigkrr.model.calibration import MOST_TARGETS, HeldOut
from bigkrr.model.classes import codes_of
from bigkrr.model.function import Model
from bigkrr.model.link import Link
from bigkrr.planning.problem import Demand
from bigkrr.progress import Progress, Update, logger
from bigkrr.routes.choice import open_route
from bigkrr.routes.prediction import predict
from bigkrr.routes.preparation import Prepared
from bigkrr.routes.session import Session
from bigkrr.rows.sources import MemoryRows, Rows
from bigkrr.rows.views import RemainingRows, remaining
from bigkrr.runtime.connect import open_runtime
from bigkrr.tuning.learning.forms import Form
from bigkrr.tuning.learning.holdouts import Holdout
from bigkrr.tuning.learning.likelihood import Learnt

RACE_ROWS = 6000  # On so many the kernels are compared.
CALIBRATION_ROWS = 2000  # Of each holdout.
MOST_ITERATIONS = 200  # A setting that needs more would make the final fit too slow.
TOL_SHARE = 0.02  # Of the error that is being measured.
WORTHWHILE = 2e-3  # Of the squared error.
# The errors of a forecast drift together, so a run of rows counts as a few blocks, and even those are related.
BLOCKS, BLOCK_MARGIN = 6, 4


class OutOfTime(FitInterrupted):
    pass


@dataclass(frozen=True)
class Setting:
    form: Form
    link: Link
    learnt: tuple[Learnt, ...]  # Without each holdout's rows.
    stretch: float = 1.0  # Multiplies the scales.
    boost: Any = 1.0  # Multiplies the penalty: one number, or one for each target.

    def kernel(self, turn: int = 0) -> Kernel:
        return self.form.part.kernel(self.learnt[turn].theta, self.stretch)

    def alphas(self, unit: float, n_targets: int, turn: int = 0) -> Vector:
        """`unit` is the mean weight."""
        return np.resize(unit * self.learnt[turn].noise * self.boost, n_targets)


@dataclass(frozen=True)
class Outcome:
    setting: Setting
    model: Model  # Without the first holdout's rows.
    score: float  # R², or the accuracy.
    values: Matrix  # Of the function, at all the scored rows.
    errors: Matrix  # Squared and weighted. A constant's have mean 1.
    seconds: float
    is_run: bool  # Whether the scored rows follow each other in a series.

    @property
    def error(self) -> float:
        return float(self.errors.mean())

    def gains_on(self, other: "Outcome", standard_errors: float) -> Vector:
        """For all the targets together, and then for each: whether it is better by more than chance."""
        gains, earlier = (
            np.column_stack([part.mean(axis=1), part]) for part in (other.errors - self.errors, other.errors)
        )
        chance = gains.std(axis=0) / math.sqrt(len(gains))
        if self.is_run and len(gains) >= BLOCKS:
            means = [block.mean(axis=0) for block in np.array_split(gains, BLOCKS)]
            chance = np.maximum(chance, BLOCK_MARGIN * np.std(means, axis=0, ddof=1) / math.sqrt(BLOCKS))
        return gains.mean(axis=0) > np.maximum(standard_errors * chance, WORTHWHILE * earlier.mean(axis=0))


@contextmanager
def session_until(session: Session, deadline: float, **changes: Any) -> Iterator[Session]:
    """With a runtime of its own, since one that has been interrupted is closed."""

    def listen(update: Update) -> None:
        session.progress.report(
            update.phase, update.fraction, update.iteration, update.residual, update.seconds_left
        )
        if time.monotonic() > deadline:
            raise OutOfTime("The time is up.")

    with open_runtime(session.client, session.runtime.budget, Progress(listen, is_logged=False)) as runtime:
        yield replace(session, settings=replace(session.settings, **changes), runtime=runtime)


class Examiner:
    def __init__(
        self,
        session: Session,
        dataset: Dataset,
        holdouts: Sequence[Holdout],
        fit_intercept: bool,
        class_weights: Vector | None,
        unit: float,
    ) -> None:
        """`unit` is the mean weight."""
        self._session, self._dataset, self._fit_intercept, self._unit = session, dataset, fit_intercept, unit
        self._samples: dict[int, tuple[Any, ...]] = {}
        self._class_weights, self.has_classes = class_weights, class_weights is not None
        self.holdouts, rows = holdouts, np.concatenate([holdout.scored for holdout in holdouts])
        self.X = [MemoryRows(dataset.X.take(holdout.scored)) for holdout in holdouts]
        self.Y = np.asarray(dense(dataset.Y.take(rows)), np.float64)
        self.weights = (
            np.ones(len(rows)) if dataset.weights is None else dataset.weights.take(rows)[:, 0] / unit
        )
        self._roots = np.sqrt(self.weights / self.weights.mean())[:, None]
        centred = self._roots * (self.Y - np.average(self.Y, axis=0, weights=self.weights))
        self._spread = column_norms(centred) / math.sqrt(len(rows))

    @property
    def n_training(self) -> int:
        return len(self._dataset.X) - len(self.holdouts[0].excluded)

    def examine(self, setting: Setting, most_rows: int, deadline: float, **changes: Any) -> Outcome | None:
        """`None` if it cannot be solved well. `changes` are to the session's settings."""
        began, settings = time.monotonic(), self._session.settings
        tol = max(TOL_SHARE * min(setting.learnt[0].error, 0.4), settings.tol)
        while True:
            fits = {"tol": tol, "max_iter": settings.max_iter or MOST_ITERATIONS, "workdir": None}
            with session_until(self._session, deadline, **fits, **changes) as session:
                models, values = [], []
                for turn, X in enumerate(self.X):
                    if (model := self._fit(session, setting, turn, most_rows)) is None:
                        return None
                    models.append(model)
                    values.append(predict(model, X, session.runtime))
            link = calibrated(setting.link, self.Y, np.vstack(values), self.weights)
            predictions = link.to_target(np.vstack(values))
            errors = np.square(ratio(self._roots * (self.Y - predictions), self._spread))
            needed = max(TOL_SHARE * math.sqrt(errors.mean()), settings.tol)
            if tol <= 5 * needed or max(model.report.residual for model in models) <= 5 * needed:
                break
            tol = needed / 2
        model, seconds = replace(models[0], link=link), time.monotonic() - began
        logger.info(
            "%s, scales × %g, alpha %.3g, %d rows: squared error %.5g of a constant's, in %.1f s",
            *(
                setting.form,
                setting.stretch,
                model.alphas.min(),
                model.report.n_samples,
                errors.mean(),
                seconds,
            ),
        )
        score = 1 - float(errors.mean())
        if self._class_weights is not None:
            classes = codes_of(self.Y)
            weights = self.weights * self._class_weights[classes]
            score = float(np.average(codes_of(predictions) == classes, weights=weights))
        if not np.isfinite(errors).all():
            return None
        is_run = self.holdouts[0].is_run
        return Outcome(replace(setting, link=link), model, score, np.vstack(values), errors, seconds, is_run)

    def held_out(self, outcome: Outcome, is_refitted: bool) -> list[HeldOut]:
        """A sample of its errors. Unless it `is_refitted`, its own model is kept, which has only the first holdout."""
        errors, parts, first = outcome.setting.link.to_function(self.Y) - outcome.values, [], 0
        random, pairs = np.random.default_rng(0), list(zip(self.holdouts, self.X, strict=True))
        for holdout, X in pairs if is_refitted else pairs[:1]:
            own = np.sort(random.permutation(len(X))[:CALIBRATION_ROWS])
            counts = np.ones(len(self._dataset.X), np.uint8)
            counts[holdout.excluded] = 0
            parts.append(HeldOut(X.take(own), errors[first + own], counts if is_refitted else None))
            first += len(X)
        return parts if self.Y.shape[1] <= MOST_TARGETS and not self.has_classes else []

    def _fit(self, session: Session, setting: Setting, turn: int, most_rows: int) -> Model | None:
        X, Y, weights = self._training(turn, most_rows)
        alphas = setting.alphas(self._unit, Y.shape[1], turn)
        data = Prepared(session, X, weights, self._fit_intercept)
        with open_route(session, data, setting.kernel(turn), Demand(alphas)) as route:
            solution = route.solve(route.system(linked(Y, setting.link), alphas))
            # The final fit has to reach the caller's tol, which float64 must allow.
            least = solution.residual if route.plan.solver == "direct" else solution.floor / 10
            is_sound = solution.stop == "tolerance" and least.max() <= max(self._session.settings.tol, 1e-9)
            return route.model(solution) if is_sound else None

    def _training(self, turn: int, most_rows: int) -> tuple[Any, ...]:
        """A small sample is kept, so that the models that are fitted to it share their rows."""
        dataset, excluded = self._dataset, self.holdouts[turn].excluded
        sources, count = (dataset.X, dataset.Y, dataset.weights), len(dataset.X) - len(excluded)
        size = min(count, most_rows)
        if size == count and most_rows > RACE_ROWS:
            return tuple(rows and RemainingRows(rows, excluded) for rows in sources)
        if turn not in self._samples or len(self._samples[turn][0]) != size:
            places = np.random.default_rng([self._session.seed, 7]).choice(count, size, replace=False)
            indices = remaining(np.sort(places), excluded)
            self._samples[turn] = tuple(rows and _taken(rows, indices) for rows in sources)
        return self._samples[turn]


def _taken(rows: Rows, indices: Indices) -> Rows:
    taken = MemoryRows(rows.take(indices)[:, 0] if rows.is_vector else rows.take(indices), rows.name)
    taken.is_checked = True
    return taken
