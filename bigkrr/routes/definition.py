"""What a route's package has to offer, so that nothing else needs to know the route."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np

from bigkrr.arrays import Block
from bigkrr.data.dataset import Dataset
from bigkrr.kernels.kernel import Kernel
from bigkrr.model.function import Fit
from bigkrr.planning.plan import Plan
from bigkrr.planning.problem import Problem, Rates, Request, Spectrum
from bigkrr.routes.posterior import Posterior
from bigkrr.routes.preparation import Prepared
from bigkrr.routes.route import Route
from bigkrr.routes.session import Session
from bigkrr.routes.settings import Settings
from bigkrr.routes.validation import Validation
from bigkrr.runtime.rounds import Resources
from bigkrr.solvers.losses import Loss


class RouteDefinition(ABC):
    """One route's planning, fitting, cross-validation and posterior. It has no state."""

    posterior: type[Posterior]
    validation: Callable[..., Validation]  # Takes the fields of `Validation`.
    takes_offers = False  # Whether its time grows faster than the rows, so that others may `offer`.
    streams_losses = True  # Whether Newton's method runs in passes, with no vector for each row.
    ridge_fits_in_a_loss = 20  # Its fit of another loss takes about as long as so many ridge fits.

    # Planning.

    def check_settings(self, settings: Settings) -> None:  # noqa: B027
        """Raise if the settings ask for this route and for something that it cannot do."""

    def suits(self, problem: Problem, resources: Resources, settings: Settings) -> bool:
        """Whether route="auto" may take this route. Only exact routes may be taken unasked."""
        return False

    def prepare_problem(
        self, session: Session, data: Prepared, kernel: Kernel, request: Request, may_write: bool
    ) -> Problem:
        """Lay the rows out as this route needs them, on disk only if it `may_write`, and describe the problem."""
        return data.problem(kernel, request)

    def refine_problem(self, problem: Problem, kernel: Kernel, sample: Block, fit_intercept: bool) -> Problem:
        """The problem with what a sample of the rows tells of it. Only a plan without a fit asks."""
        return problem

    def plan_unmeasured(self, problem: Problem, resources: Resources, settings: Settings) -> Plan | None:
        """The plan that a fit follows without stopping to measure; `None` if measurements would change it."""
        return self.plan(problem, resources, settings, Rates(), None)

    @abstractmethod
    def plan(
        self, problem: Problem, resources: Resources, settings: Settings, rates: Rates, spectrum: Any
    ) -> Plan:
        """The quickest plan that fits. The `Spectrum` is `None` only if `plan_unmeasured` passes that."""

    def offer(
        self, problem: Problem, resources: Resources, settings: Settings, rates: Rates, spectrum: Spectrum
    ) -> str:
        """A sentence on what this route would cost in place of a long or large exact fit. Raises if it cannot serve."""
        return ""

    def targets_at_once(self, problem: Problem, n_targets: int, memory: int) -> int:
        """How many of several hundred targets or more are solved together."""
        return n_targets

    def n_coefficients(self, problem: Problem) -> int:
        """The coefficients that each target adds, if the targets are solved in batches."""
        return problem.n_samples

    # Fitting.

    @abstractmethod
    def open(self, session: Session, data: Prepared, kernel: Kernel, request: Request, plan: Any) -> Route:
        """The route that follows this plan."""

    def loss_request(self, session: Session, shape: tuple[int, ...], alpha: float) -> Request:
        """What Newton's method will solve, for targets of this shape."""
        return Request(np.full(shape[1], alpha), n_classes=shape[1])

    def fit_loss(
        self,
        session: Session,
        dataset: Dataset,
        kernel: Kernel,
        loss: Loss,
        request: Request,
        fit_intercept: bool,
    ) -> tuple[Fit, float]:
        """The fit of any convex loss, and the value of its objective. Needless if `loss_request` raises."""
        raise NotImplementedError
