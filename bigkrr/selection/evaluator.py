"""Evaluate a kernel and its penalties on folds, with routes that stay open from one penalty to the next.

An open route keeps its tiles and its preconditioner, so a further penalty costs little more than the iterations.
`OpenRoutes` holds them for both searches. The grid search has one kernel for all the folds, so its `FoldEvaluator`
solves them as columns of one route. The learning has a kernel for each fold, so `holdouts.HoldoutEvaluator`
opens a route for each.
"""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from bigkrr.arrays import Vector
from bigkrr.data.dataset import Dataset
from bigkrr.kernels.kernel import Kernel
from bigkrr.model.calibration import HeldOut
from bigkrr.model.function import Fit
from bigkrr.planning.plan import Plan
from bigkrr.planning.problem import Request
from bigkrr.routes.fitting import fit_prepared, validation_of
from bigkrr.routes.folds import Fold, Scoring
from bigkrr.routes.planner import open_route, targets_at_once
from bigkrr.routes.preparation import Prepared
from bigkrr.routes.route import Route
from bigkrr.routes.session import Session, is_worth_sending, side_by_side
from bigkrr.routes.validation import Batches, CalibrationSet, FoldPredictions, Scores, Validation
from bigkrr.runtime.rounds import Resources

SHARED_ROWS, SHARED_BYTES = 10_000, 32_000_000  # With more, one kernel's tiles keep all the workers busy.
KEPT_SHARE = 0.25  # Of the free memory and disk, at most, stays with open routes while another is opened.


class OpenRoutes(dict[int, Route]):
    """Routes that are kept for further penalties, for as long as they leave room for other work."""

    def make_room(self, resources: Resources, share: float = KEPT_SHARE) -> Plan | None:
        """Close all the routes if they take more than this share. Returns the plan of one that stays open."""
        plans = [route.plan for route in self.values()]
        memory, disk = sum(plan.memory for plan in plans), sum(plan.disk / plan.workers for plan in plans)
        if memory > share * min(resources.memory, resources.driver_memory) or disk > share * resources.disk:
            self.close()
        return plans[0] if self else None

    def close(self, but: int | None = None) -> None:
        for key in [key for key in self if key != but]:
            self.pop(key).close()


class FoldEvaluator:
    """Scores kernels on the same folds. The current kernel's route is open, and so is the leader's, for the refit."""

    def __init__(
        self, session: Session, dataset: Dataset, folds: list[Fold], scoring: Scoring, fit_intercept: bool
    ) -> None:
        self._session, self._Y, self._folds, self._scoring = session, dataset.Y, folds, scoring
        self._data = Prepared.of(session, dataset, fit_intercept)
        self._calibration_set = CalibrationSet(dataset, folds, session.seed)
        # These are by the kernel's id.
        self._routes = OpenRoutes()
        self._validations: dict[int, Validation] = {}
        self._out_of_fold: dict[int, FoldPredictions] = defaultdict(dict)

    def validation(self, kernel: Kernel, alphas: Vector) -> Validation:
        """The validation on this kernel's route. The first alphas that a kernel is tried with decide its plan."""
        if id(kernel) not in self._routes:
            self._open(kernel, alphas)
        return self._validations[id(kernel)]

    def scores_side_by_side(self, kernels: Sequence[Kernel], alphas: Vector) -> list[Scores] | None:
        """Each kernel's scores, from one worker each; `None` if the rows are too many, or not worth sending."""
        session, (X, Y, weights) = self._session, (self._data.X, self._Y, self._data.weight_rows)
        flops = len(kernels) * self._data.problem(kernels[0], Request(alphas)).dual_flops * len(self._folds)
        is_small = len(X) <= SHARED_ROWS and X.nbytes + Y.nbytes <= SHARED_BYTES
        if (
            len(kernels) < 2
            or not is_small
            or session.workdir
            or not is_worth_sending(session, flops, X.nbytes)
        ):
            return None
        dataset = Dataset(X.load(), Y.load(), weights and weights.load())
        arguments = dataset, self._folds, self._scoring, self._data.fit_intercept
        found = side_by_side(session, "trials", partial(_scores_alone, arguments, alphas), kernels)
        self._out_of_fold.update({id(kernel): own for kernel, (_, own) in zip(kernels, found, strict=True)})
        return [scores for scores, _ in found]

    def replanned(self, kernel: Kernel, alphas: Vector) -> Validation:
        """`validation`, with an iterative route planned again: near float64's limit, each alpha needs its own plan."""
        if (old := self._validations.get(id(kernel))) and old.least_alpha and old.route.is_iterative:
            self._routes.pop(id(kernel)).close()
            del self._validations[id(kernel)], old
        return self.validation(kernel, alphas)

    def refit(self, kernel: Kernel, alphas: Vector) -> Fit:
        """Fit all the rows, with one penalty for each target."""
        if id(kernel) in self._routes:
            return self._validations[id(kernel)].refit(alphas)
        return fit_prepared(self._session, self._data, kernel, self._Y, alphas)

    def held_out(self, kernel: Kernel, alphas: Vector) -> list[HeldOut]:
        """Out-of-fold errors of some rows, to calibrate intervals."""
        return self._calibration_set.held_out(self._out_of_fold[id(kernel)], alphas)

    def keep(self, kernel: Kernel) -> None:
        """Close all the other kernels' routes."""
        self._routes.close(but=id(kernel))
        self._forget_closed()

    def _open(self, kernel: Kernel, alphas: Vector) -> None:
        session, resources = self._session, self._session.resources()
        leader = self._routes.make_room(resources)
        self._forget_closed()
        shape = len(self._Y), targets_at_once(session, self._data, kernel, self._Y.shape[1])
        batches = Batches.within(resources.driver_memory, shape, len(self._folds), len(alphas))
        columns = np.resize(
            np.sort(alphas)[: batches.alphas], batches.alphas * batches.folds * batches.targets
        )
        route = open_route(session, self._data, kernel, Request(columns, batches.folds, other_plan=leader))
        self._routes[id(kernel)] = route
        self._validations[id(kernel)] = validation_of(
            route,
            self._Y,
            self._folds,
            self._scoring,
            batches,
            self._calibration_set,
            self._out_of_fold[id(kernel)],
        )

    def _forget_closed(self) -> None:
        self._validations = {key: self._validations[key] for key in self._routes}


def _scores_alone(
    arguments: tuple[Any, ...], alphas: Vector, session: Session, kernel: Kernel
) -> tuple[Scores, FoldPredictions]:
    """One kernel's scores and out-of-fold predictions, by an evaluator of its own."""
    validation = FoldEvaluator(session, *arguments).validation(kernel, alphas)
    with validation.route:
        return validation.scores_of_all(alphas, None), validation.fold_predictions
