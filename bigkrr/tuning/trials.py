"""The routes that a search has open: that of the kernel being tried, and the leader's, for the refit."""

from collections import defaultdict

import numpy as np

from bigkrr.arrays import Vector
from bigkrr.data.dataset import Dataset
from bigkrr.kernels.kernel import Kernel
from bigkrr.model.calibration import HeldOut
from bigkrr.model.function import Model
from bigkrr.planning.problem import Demand
from bigkrr.routes.choice import fit_prepared, open_route, targets_at_once
from bigkrr.routes.preparation import Prepared
from bigkrr.routes.session import Session
from bigkrr.tuning.centres_folds import CentresValidation
from bigkrr.tuning.direct_folds import DirectValidation
from bigkrr.tuning.dual_folds import DualValidation
from bigkrr.tuning.folds import Fold, Scoring
from bigkrr.tuning.primal_folds import PrimalValidation
from bigkrr.tuning.validation import Batches, Validation
from bigkrr.tuning.witnesses import Testimony, Witnesses

VALIDATIONS: dict[
    tuple[str, bool], type[Validation]
] = {  # By the route, and whether its solver is the direct one.
    ("dual", True): DirectValidation,
    ("dual", False): DualValidation,
    ("primal", False): PrimalValidation,
    ("centres", False): CentresValidation,
}
KEPT_SHARE = 0.25  # Of the memory and of the disk, at most, goes to the leader while another kernel is tried.


class Trials:
    def __init__(
        self, session: Session, dataset: Dataset, folds: list[Fold], scoring: Scoring, fit_intercept: bool
    ) -> None:
        self._session, self._Y, self._folds, self._scoring = session, dataset.Y, folds, scoring
        self._data = Prepared.of(session, dataset, fit_intercept)
        self._open: list[Validation] = []
        self._witnesses = Witnesses(dataset, folds, session.seed)
        self._testimonies: dict[int, Testimony] = defaultdict(dict)  # By the kernel's id.

    def of(self, kernel: Kernel, alphas: Vector) -> Validation:
        """The first alphas that a kernel is tried with decide its plan."""
        if (validation := self._find(kernel)) is None:
            resources = self._session.resources()
            room = KEPT_SHARE * min(resources.memory, resources.driver_memory), KEPT_SHARE * resources.disk
            leader = self._open[0].route.plan if self._open else None
            if leader and (leader.memory > room[0] or leader.disk / leader.workers > room[1]):
                self.keep(None)
                leader = None
            shape = len(self._Y), targets_at_once(self._session, self._data, kernel, self._Y.shape[1])
            batches = Batches.within(resources.driver_memory, shape, len(self._folds), len(alphas))
            columns = np.resize(
                np.sort(alphas)[: batches.alphas], batches.alphas * batches.folds * batches.targets
            )
            route = open_route(
                self._session, self._data, kernel, Demand(columns, batches.folds, beside=leader)
            )
            validation = VALIDATIONS[route.plan.route, route.plan.solver == "direct"](
                route,
                self._Y,
                self._folds,
                self._scoring,
                batches,
                self._witnesses,
                self._testimonies[id(kernel)],
            )
            self._open.append(validation)
        return validation

    def replanned(self, kernel: Kernel, alphas: Vector) -> Validation:
        """As `of`, but an iterative route is planned again: near float64's limit, each alpha needs its own plan."""
        if (validation := self._find(kernel)) and validation.least_alpha and validation.route.is_iterative:
            validation.route.close()
            self._open = [one for one in self._open if one is not validation]
        return self.of(kernel, alphas)

    def refit(self, kernel: Kernel, alphas: Vector) -> Model:
        if validation := self._find(kernel):
            return validation.refit(alphas)
        return fit_prepared(self._session, self._data, kernel, self._Y, alphas)

    def held_out(self, kernel: Kernel, alphas: Vector) -> list[HeldOut]:
        return self._witnesses.held_out(self._testimonies[id(kernel)], alphas)

    def keep(self, kernel: Kernel | None) -> None:
        """Close all the other kernels' routes."""
        for route in (one.route for one in self._open if one.route.kernel is not kernel):
            route.close()
        self._open = [one for one in self._open if one.route.kernel is kernel]

    def _find(self, kernel: Kernel) -> Validation | None:
        return next((one for one in self._open if one.route.kernel is kernel), None)
