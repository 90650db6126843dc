"""Evaluate learnt hyperparameters on held-out rows, with routes that stay open from one penalty to the next.

Each fold has a kernel that was learnt without its held-out rows, and so a route of its own. The grid search, whose
folds share a kernel, solves them as columns of one route instead (`grid_search.FoldEvaluator`).
"""

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from bigkrr.arrays import Indices, Matrix, Vector, column_norms, dense, ratio
from bigkrr.data.dataset import Dataset
from bigkrr.data.training.tails import linked, mean_corrected
from bigkrr.errors import FitInterrupted
from bigkrr.kernels.kernel import Kernel
from bigkrr.model import calibration
from bigkrr.model.calibration import MOST_TARGETS, ClassCalibration, HeldOut
from bigkrr.model.function import Fit
from bigkrr.model.link import Link
from bigkrr.model.model import codes_of
from bigkrr.planning.problem import Request, entry_flops
from bigkrr.progress import Progress, Update, logger
from bigkrr.routes.planner import open_route
from bigkrr.routes.prediction import predict
from bigkrr.routes.preparation import Prepared
from bigkrr.routes.session import Session, is_worth_sending, side_by_side
from bigkrr.rows.sources import MemoryRows, Rows
from bigkrr.rows.views import RemainingRows, remaining
from bigkrr.selection.candidates import KernelFamily
from bigkrr.selection.holdouts import Holdout
from bigkrr.selection.likelihood import Estimate
from bigkrr.selection.open_routes import OpenRoutes

COMPARISON_ROWS = 6000  # On so many the kernels are compared.
MOST_ITERATIONS = 200  # Hyperparameters that need more would make the final fit too slow.
TOL_SHARE = 0.02  # Of the error that is being measured.
WORTHWHILE = 2e-3  # Of the squared error.
# The errors of a forecast drift together, so a series counts as a few blocks, and even those are related.
BLOCKS, BLOCK_MARGIN = 6, 4
PLAN_REACH = 30  # A route's plan serves penalties down to so many times less than its own.
KEPT_WHILE_PREDICTING = 0.5  # Of the free memory and disk, at most, stays with open routes.


class OutOfTime(FitInterrupted):
    """The deadline has passed, or the next step would pass it."""


@contextmanager
def session_until(session: Session, deadline: float) -> Iterator[Session]:
    """A session whose work raises `OutOfTime` at the deadline. That closes a runtime, so it has its own."""

    def listen(update: Update) -> None:
        session.progress.report(
            update.phase, update.fraction, update.iteration, update.residual, update.seconds_left
        )
        if time.monotonic() > deadline:
            raise OutOfTime("The time is up.")

    with closing(session.runtime.another(Progress(listen, is_logged=False))) as runtime:
        yield replace(session, runtime=runtime)


@dataclass(frozen=True)
class Hyperparameters:
    """A kernel family with its parameters, the penalty and the link: all that a fit needs beside the rows."""

    family: KernelFamily
    link: Link
    estimates: tuple[Estimate, ...]  # One for each fold, learnt without its held-out rows.
    scale_factor: float = 1.0  # Multiplies the learnt scales.
    alpha_factor: Any = 1.0  # Multiplies the learnt noise: one number, or one for each target.

    def kernel(self, fold: int = 0) -> Kernel:
        return self.family.parametrised.kernel(self.estimates[fold].theta, self.scale_factor)

    def alphas(self, mean_weight: float, n_targets: int, fold: int = 0) -> Vector:
        return np.resize(mean_weight * self.estimates[fold].noise * self.alpha_factor, n_targets)

    def shares_plan_with(self, later: "Hyperparameters") -> bool:
        """Whether a route that was planned for these suits the later ones, which may differ a little in the penalty."""
        own, other = np.unique(self.alpha_factor), np.unique(later.alpha_factor)
        return (
            later.family is self.family
            and later.estimates is self.estimates
            and later.scale_factor == self.scale_factor
            and len(other) <= len(own)  # Each distinct penalty may need a preconditioner.
            and bool(PLAN_REACH * other[0] >= own[0])
        )


@dataclass(frozen=True)
class Trial:
    """How some hyperparameters predicted the held-out rows."""

    hyperparameters: Hyperparameters
    fit: Fit  # Of the first fold.
    score: float  # R², or the accuracy.
    values: Matrix  # Of the function, at all the scored rows.
    # Weighted: squares, of which a constant's have mean 1; or for classes, one log-loss a row.
    errors: Matrix
    seconds: float
    evaluator: "HoldoutEvaluator"  # Only the trials of one can be compared.
    probabilities: ClassCalibration | None = None

    @property
    def is_series(self) -> bool:
        return self.evaluator.holdouts[0].is_series

    @property
    def error(self) -> float:
        return float(self.errors.mean())

    def gains_on(self, other: "Trial", standard_errors: float) -> Vector:
        """Whether this trial is better by more than chance: for all the targets together, and then for each."""
        gains, earlier = (
            np.column_stack([part.mean(axis=1), part]) for part in (other.errors - self.errors, other.errors)
        )
        chance = gains.std(axis=0) / math.sqrt(len(gains))
        if (groups := self.evaluator.groups) is not None:
            sums = np.array([np.bincount(groups, column - column.mean()) for column in gains.T])
            chance = np.maximum(chance, np.linalg.norm(sums, axis=1) / len(gains))
        if self.is_series and len(gains) >= BLOCKS:
            means = [block.mean(axis=0) for block in np.array_split(gains, BLOCKS)]
            chance = np.maximum(chance, BLOCK_MARGIN * np.std(means, axis=0, ddof=1) / math.sqrt(BLOCKS))
        return gains.mean(axis=0) > np.maximum(standard_errors * chance, WORTHWHILE * earlier.mean(axis=0))


class HoldoutEvaluator(ExitStack):
    """Fits hyperparameters without each hold-out, and scores their predictions.

    It opens its runtimes when it needs them, and `close` frees them, so it may be used again after an interruption.
    """

    def __init__(
        self,
        session: Session,
        dataset: Dataset,
        holdouts: Sequence[Holdout],
        fit_intercept: bool,
        class_weights: Vector | None,
        mean_weight: float,
    ) -> None:
        super().__init__()
        self._session, self._dataset, self._fit_intercept = session, dataset, fit_intercept
        self._mean_weight, self._class_weights = mean_weight, class_weights
        self.holdouts, rows = holdouts, np.concatenate([holdout.scored for holdout in holdouts])
        groups = [
            one.groups[np.searchsorted(one.excluded, one.scored)]
            for one in holdouts
            if one.groups is not None
        ]
        self.groups = np.concatenate(groups) if groups else None
        self.X = [MemoryRows(dataset.X.take(holdout.scored)) for holdout in holdouts]
        self._Y = np.asarray(dense(dataset.Y.take(rows)), np.float64)
        self._weights = (
            np.ones(len(rows)) if dataset.weights is None else dataset.weights.take(rows)[:, 0] / mean_weight
        )
        self._roots = np.sqrt(self._weights / self._weights.mean())[:, None]
        centred = self._roots * (self._Y - np.average(self._Y, axis=0, weights=self._weights))
        self._spread = column_norms(centred) / math.sqrt(len(rows))
        self._samples: dict[int, tuple[Any, ...]] = {}  # By fold, as are the routes.
        self._routes, self._keeps_routes = OpenRoutes(), False
        self._planned: tuple[Hyperparameters, float] | None = None  # For the open routes, with their tol.
        self._timed: dict[float, tuple[Session, Session]] = {}  # For the latest deadline.

    @property
    def n_training(self) -> int:
        return len(self._dataset.X) - len(self.holdouts[0].excluded)

    @contextmanager
    def keeping_routes(self) -> Iterator[None]:
        """Keep each fold's route open for the next penalty. All the trials within must have the same rows."""
        self._keeps_routes = True
        try:
            yield
        finally:
            self._keeps_routes = False
            self._routes.close()

    def evaluate(
        self, hyperparameters: Hyperparameters, most_rows: int, deadline: float, **settings: Any
    ) -> Trial | None:
        """Fit at most so many rows for each fold, with these changes to the settings. `None` if a solve falls short."""
        arguments = hyperparameters, most_rows, deadline, self._changes(most_rows) | settings
        try:
            if self._routes and self._planned and self._planned[0].shares_plan_with(hyperparameters):
                is_direct = all(route.plan.solver == "direct" for route in self._routes.values())
                if (trial := self._trial(*arguments, self._planned[1])) or is_direct:
                    return trial
            # Where an iterative solve fell short on an earlier penalty's plan, it gets a plan of its own.
            return self._trial(*arguments, None)
        except BaseException:
            self.close()
            raise

    def is_worth_sharing(self, n_trials: int, most_rows: int) -> bool:
        """Whether trials on so many rows are small enough for one worker each, and together worth sending."""
        X, rows = self._dataset.X, min(most_rows, self.n_training)
        flops = 10 * rows**2 * entry_flops(X.shape[1], X.row_bytes, True) * len(self.holdouts) * n_trials
        is_sent = is_worth_sending(self._session, flops, (rows + len(self._Y)) * X.row_bytes * n_trials)
        return n_trials > 1 and most_rows <= COMPARISON_ROWS and is_sent

    def evaluate_side_by_side(
        self, candidates: Sequence[Hyperparameters], most_rows: int, deadline: float
    ) -> list[Trial | None]:
        """`evaluate` each candidate on a worker, which is sent only the sampled and the scored rows."""
        sampled = [self._sampled(fold, most_rows) for fold in range(len(self.holdouts))]
        kept = np.unique(np.concatenate([*sampled, *(holdout.scored for holdout in self.holdouts)]))
        holdouts = [
            Holdout(np.flatnonzero(~np.isin(kept, rows)), np.searchsorted(kept, one.scored), one.is_series)
            for rows, one in zip(sampled, self.holdouts, strict=True)
        ]
        X, Y, weights = self._dataset.X, self._dataset.Y, self._dataset.weights
        dataset = Dataset(_taken(X, kept), _taken(Y, kept), weights and _taken(weights, kept))
        arguments = dataset, holdouts, self._fit_intercept, self._class_weights, self._mean_weight
        function = partial(_evaluate_alone, arguments, most_rows, self._changes(most_rows))
        with session_until(self._session, deadline) as session:
            found = side_by_side(session, "trials", function, candidates)
        return [
            trial
            and replace(trial, hyperparameters=replace(one, link=trial.hyperparameters.link), evaluator=self)
            for one, trial in zip(candidates, found, strict=True)
        ]

    def classes(self) -> tuple[Indices, Vector]:
        """The scored rows' classes, and their weights with those of their classes."""
        assert self._class_weights is not None
        classes = codes_of(self._Y)
        return classes, self._weights * self._class_weights[classes]

    def residuals(self, trial: Trial) -> Matrix:
        """What a trial's function leaves of the scored rows' targets."""
        return trial.hyperparameters.link.to_function(self._Y) - trial.values

    def held_out(self, trial: Trial, is_refitted: bool) -> list[HeldOut]:
        """A sample of a trial's errors. Unless it `is_refitted` exactly, only those of its own fit."""
        errors, parts, first = self.residuals(trial), [], 0
        random, pairs = np.random.default_rng(0), list(zip(self.holdouts, self.X, strict=True))
        for holdout, X in pairs if is_refitted else pairs[:1]:
            own = np.sort(random.permutation(len(X))[: calibration.MOST_ROWS])
            if (counts := np.ones(len(self._dataset.X), np.uint8) if is_refitted else None) is not None:
                counts[holdout.excluded] = 0
            parts.append(HeldOut(X.take(own), trial.values[first + own], errors[first + own], counts))
            first += len(X)
        return parts if self._Y.shape[1] <= MOST_TARGETS and self._class_weights is None else []

    def _changes(self, most_rows: int) -> dict[str, Any]:
        """The changes to the settings for a sample. Whether centres come near enough shows only on all the rows."""
        given = self._session.settings
        is_open = given.route == "centres" and not given.n_centres
        return {"route": "auto"} if is_open and most_rows < self.n_training else {}

    def _trial(
        self,
        hyperparameters: Hyperparameters,
        most_rows: int,
        deadline: float,
        changes: dict[str, Any],
        tol: float | None,
    ) -> Trial | None:
        """Solve only as closely as the error that is found demands. A `tol` is that of the open routes."""
        began, settings = time.monotonic(), self._session.settings
        own = replace(settings, max_iter=settings.max_iter or MOST_ITERATIONS, workdir=None, **changes)
        solving, predicting = self._sessions(deadline)
        if tol is None:
            tol = max(TOL_SHARE * min(hyperparameters.estimates[0].error, 0.4), settings.tol)
            self._replan(hyperparameters, tol)
        while True:
            session, models, parts = replace(solving, settings=replace(own, tol=tol)), [], []
            for fold, X in enumerate(self.X):
                if (model := self._fit(session, hyperparameters, fold, most_rows)) is None:
                    return None
                models.append(model)
                parts.append(predict(model, X, predicting.runtime))
            values = np.vstack(parts)
            link = mean_corrected(hyperparameters.link, self._Y, values, self._weights)
            predictions = link.to_target(values)
            errors = np.square(ratio(self._roots * (self._Y - predictions), self._spread))
            needed = max(TOL_SHARE * math.sqrt(errors.mean()), settings.tol)
            if tol <= 5 * needed or max(model.report.residual for model in models) <= 5 * needed:
                break
            tol = needed / 2
            self._replan(hyperparameters, tol)
        model, seconds = models[0], time.monotonic() - began
        logger.info(
            "%s, scales × %g, alpha %.3g, %d rows: squared error %.5g of a constant's, in %.1f s",
            *(hyperparameters.family, hyperparameters.scale_factor, model.alphas.min()),
            *(model.report.n_samples, errors.mean(), seconds),
        )
        if not np.isfinite(errors).all():
            return None
        score = 1 - float(errors.mean())
        trial = Trial(replace(hyperparameters, link=link), model, score, values, errors, seconds, self)
        return trial if self._class_weights is None else self._as_classes(trial)

    def _as_classes(self, trial: Trial) -> Trial:
        """The trial, judged by the log-loss of its calibrated scores. Its score is the accuracy."""
        classes, weights = self.classes()
        probabilities = ClassCalibration.of(trial.values, classes, weights)
        losses = -np.take_along_axis(probabilities.log_probabilities(trial.values), classes[:, None], 1)
        logger.info("calibrated, it errs by a log-loss of %.5g", np.average(losses[:, 0], weights=weights))
        score = float(np.average(codes_of(trial.values) == classes, weights=weights))
        errors = losses * (weights / weights.mean())[:, None]
        return replace(trial, score=score, errors=errors, probabilities=probabilities)

    def _sessions(self, deadline: float) -> tuple[Session, Session]:
        """A session to solve in and one to predict in, since predicting would reset an open route's allowances."""
        if deadline not in self._timed:
            self.close()
            solving, predicting = (
                self.enter_context(session_until(self._session, deadline)) for _ in range(2)
            )
            self._timed[deadline] = solving, predicting
            self.callback(self._timed.clear)
            self.callback(self._routes.close)
        return self._timed[deadline]

    def _replan(self, hyperparameters: Hyperparameters, tol: float) -> None:
        self._routes.close()
        self._planned = hyperparameters, tol

    def _fit(
        self, session: Session, hyperparameters: Hyperparameters, fold: int, most_rows: int
    ) -> Fit | None:
        """Solve one fold, on its open route if it has one. `None` if the solution is not sound."""
        (X, Y, weights), routes = self._training(fold, most_rows), self._routes
        alphas = hyperparameters.alphas(self._mean_weight, Y.shape[1], fold)
        if fold not in routes:
            request = Request(alphas, other_plan=routes.make_room(session.resources()) if routes else None)
            data = Prepared(session, X, weights, self._fit_intercept)
            routes[fold] = open_route(session, data, hyperparameters.kernel(fold), request)
        route = routes[fold]
        solution = route.solve(route.system(linked(Y, hyperparameters.link), alphas))
        # The final fit has to reach the caller's tol, which float64 must allow.
        least = solution.residual if route.plan.solver == "direct" else solution.floor / 10
        is_sound = solution.stop == "tolerance" and least.max() <= max(self._session.settings.tol, 1e-9)
        model = route.to_fit(solution) if is_sound else None
        if self._keeps_routes and route.serves_any_penalty:
            routes.make_room(session.resources(), KEPT_WHILE_PREDICTING)
        else:
            routes.close()
        return model

    def _training(self, fold: int, most_rows: int) -> tuple[Any, ...]:
        """A fold's X, Y and weights. A small sample is kept, so that the models fitted to it share their rows."""
        dataset, excluded = self._dataset, self.holdouts[fold].excluded
        sources, count = (dataset.X, dataset.Y, dataset.weights), len(dataset.X) - len(excluded)
        size = min(count, most_rows)
        if size == count and most_rows > COMPARISON_ROWS:
            return tuple(rows and RemainingRows(rows, excluded) for rows in sources)
        if fold not in self._samples or len(self._samples[fold][0]) != size:
            indices = self._sampled(fold, most_rows)
            self._samples[fold] = tuple(rows and _taken(rows, indices) for rows in sources)
        return self._samples[fold]

    def _sampled(self, fold: int, most_rows: int) -> Indices:
        """The rising numbers of at most so many of a fold's training rows."""
        excluded, random = self.holdouts[fold].excluded, np.random.default_rng([self._session.seed, 7])
        count = len(self._dataset.X) - len(excluded)
        return remaining(np.sort(random.choice(count, min(count, most_rows), replace=False)), excluded)


def _evaluate_alone(
    arguments: tuple[Any, ...],
    most_rows: int,
    changes: dict[str, Any],
    session: Session,
    candidate: Hyperparameters,
) -> Trial | None:
    """One trial by an evaluator of its own, which stays behind."""
    with HoldoutEvaluator(session, *arguments) as evaluator:
        trial = evaluator.evaluate(candidate, most_rows, math.inf, **changes)
    return trial and replace(trial, evaluator=None)  # type: ignore[arg-type]


def _taken(rows: Rows, indices: Indices) -> Rows:
    taken = MemoryRows(rows.take(indices)[:, 0] if rows.is_vector else rows.take(indices), rows.name)
    taken.is_checked = True
    return taken
