"""The base classes that a route's package fills in, so that nothing else needs to know the route.

A `RouteDefinition` plans, and opens a `Route`. That solves, with `checkpoints` in the work directory.
"""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from bigkrr.arrays import Block, Vector
from bigkrr.data.dataset import Dataset
from bigkrr.errors import BigKRRError
from bigkrr.kernels.kernel import Kernel
from bigkrr.model.bases import Basis
from bigkrr.model.function import Fit, Record
from bigkrr.model.report import Report
from bigkrr.operators.streamed.passes import RowPasses
from bigkrr.planning.plan import Plan
from bigkrr.planning.problem import Problem, Rates, Request, Spectrum
from bigkrr.progress import Progress
from bigkrr.routes.posterior import Posterior
from bigkrr.routes.preparation import Prepared
from bigkrr.routes.session import Session
from bigkrr.routes.settings import Settings
from bigkrr.routes.validation import Validation
from bigkrr.rows.sources import Rows
from bigkrr.runtime.rounds import Resources
from bigkrr.solvers.losses import Loss, Squared
from bigkrr.solvers.solution import Solution, require_convergence
from bigkrr.storage.chunks import fingerprint, read_record, write_record
from bigkrr.storage.folder import Folder
from bigkrr.storage.lease import lease

CHECKPOINT = "checkpoint"
CHECKPOINT_SHARE = 0.05  # Of a solve's time, at most, goes into checkpoints.

State = dict[str, Any]  # A checkpoint: arrays and numbers, with "n_iter" among them.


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
    def open(self, session: Session, data: Prepared, kernel: Kernel, request: Request, plan: Any) -> "Route":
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


class Route(ExitStack, ABC):
    """One kernel's way from targets to a fit. Until it is closed, it keeps what one solve has prepared for the next.

    A subclass supplies the three steps of `fit_targets`: `system`, `solve` and `to_fit`.
    """

    remedy = "Raise rank, alpha or tol"  # For a solve that does not converge.
    # Whether its fits do not depend on the penalties that it has solved for before.
    serves_any_penalty = True
    has_timed_plan = False  # Whether the plan's time rests on measurements, so that progress may show it.

    def __init__(self, session: Session, data: Prepared, kernel: Kernel, plan: Plan) -> None:
        super().__init__()
        self.data, self.kernel, self.plan = data, kernel, plan
        self.runtime, self.progress, self.tol = session.runtime, session.progress, session.settings.tol
        self._session = session

    def fit_targets(self, Y: Rows, alphas: Vector, width: int, start: Fit | None = None) -> Fit:
        """Fit these targets, with a penalty each. An override may take `width` at a time, and use a `start`."""
        return self.fit(self.system(Y, alphas), Y.is_vector)

    def fit(self, system: Any, is_vector: bool) -> Fit:
        """Solve a system, and return its fit. Raises or warns if the solution misses `tol`."""
        solution = self.solve(system)
        require_convergence(solution, self.tol, remedy=self.remedy, is_vector=is_vector)
        return self.to_fit(solution)

    def checked_newton_fit(self, solution: Solution, is_vector: bool) -> Fit:
        """The fit that Newton's method found. Raises or warns if its gradient misses `tol`."""
        remedy = "Check that the loss is smooth and convex, raise alpha or tol"
        require_convergence(solution, self.tol, "The gradient's norm", remedy, "Newton steps", is_vector)
        return self.to_fit(solution)

    @abstractmethod
    def system(self, Y: Rows, alphas: Vector) -> Any:
        """These targets, with a penalty each, as `solve` takes them."""

    @abstractmethod
    def solve(self, system: Any) -> Solution: ...

    @abstractmethod
    def to_fit(self, solution: Any) -> Fit: ...

    def _solve_folder(self, Y: Rows, *content: Any) -> Folder | None:
        """A folder in the work directory, named by the rows, the kernel, the targets and further `content`."""
        if (key := self.data.key(self.kernel)) is None:
            return None
        digests = [rows and self.data.digest(rows) for rows in (Y, self.data.weight_rows)]
        workdir = self._session.workdir
        assert workdir is not None
        return workdir / key / f"solve-{self.plan.route}-{fingerprint(*digests, *content)}"

    def _fit_of(self, solution: Solution, basis: Basis, norms: Vector, report: Report, record: Record) -> Fit:
        """The fit whose coefficients on this basis are the solution's."""
        return Fit(
            basis,
            solution.coefficients,
            solution.intercept,
            self.kernel,
            norms,
            solution.alphas,
            report,
            history_of(solution),
            record,
        )

    def _report(self, solution: Solution, solver: str, **details: Any) -> Report:
        plan, worst = self.plan, float(solution.residual.max())
        return Report(
            route=plan.route,
            solver=solver,
            n_samples=plan.n_samples,
            n_features=plan.n_features,
            n_iter=max(solution.n_iter, 1),
            residual=worst,
            residual_floor=float(solution.floor.max()),
            converged=bool(worst <= self.tol) and solution.stop != "precision",
            stop=solution.stop,
            resumed_from=solution.resumed_from,
            seconds=self._session.seconds(),
            gram=details.pop("gram", plan.gram),
            **details,
        )


def history_of(solution: Solution) -> list[tuple[int, float]]:
    """The (iteration, residual) pairs of a solve, ending with its verified residual."""
    return [*solution.history, (solution.n_iter, float(solution.residual.max()))]


@contextmanager
def checkpoints(
    folder: Folder | None, progress: Progress, state: Callable[[], State], restore: Callable[[State], None]
) -> Iterator[Callable[[], None]]:
    """Restore what an earlier run left, and yield what to call after each step. However it ends, it is saved."""
    if folder is None:
        yield lambda: None
        return
    saved, due = 0, 0.0

    def save() -> None:
        nonlocal saved, due
        began, now = time.monotonic(), state()
        if now["n_iter"] != saved and all(np.isfinite(value).all() for value in now.values()):
            write_record(folder, CHECKPOINT, **now)
            saved, due = now["n_iter"], began + (time.monotonic() - began) / CHECKPOINT_SHARE

    with lease(folder, progress):
        if record := read_record(folder, CHECKPOINT):
            restore(record)
        saved = state()["n_iter"]
        try:
            yield lambda: save() if time.monotonic() >= due else None
        except BaseException:
            with suppress(BigKRRError):  # The first failure is the one to report.
                save()
            raise
        save()


@dataclass(frozen=True)
class LossSystem:
    """Targets, penalties and a loss, for a route that streams the rows."""

    Y: Rows
    alphas: Vector
    loss: Loss = field(default_factory=Squared)


@dataclass(frozen=True, kw_only=True)
class LossSolution(Solution):
    norms: Vector
    objective: float


class StreamingRoute(Route):
    """A route that minimises any loss by repeated passes over the rows."""

    remedy = "Raise alpha or tol"

    def __init__(
        self, session: Session, data: Prepared, kernel: Kernel, plan: Plan, rows: Rows, n_columns: int
    ) -> None:
        super().__init__(session, data, kernel, plan)
        self.runtime.allow(plan.memory_allowance, plan.disk_allowance)
        passes = RowPasses(self.runtime, rows, n_columns, plan.threads, plan.busy_threads)
        self.passes = self.enter_context(closing(passes))

    def system(self, Y: Rows, alphas: Vector) -> LossSystem:
        return LossSystem(Y, alphas)

    def fit_loss(self, Y: Rows, alphas: Vector, loss: Loss) -> tuple[Fit, float]:
        """The fit of any convex loss, and the value of its objective."""
        solution = self.solve(LossSystem(Y, alphas, loss))
        return self.checked_newton_fit(solution, Y.is_vector), solution.objective

    @abstractmethod
    def solve(self, system: LossSystem) -> LossSolution: ...

    def _folder(self, system: LossSystem, *content: Any) -> Folder | None:
        """The folder of this solve in the work directory; `None` if nothing is kept there."""
        if system.loss.key is None:
            return None
        return self._solve_folder(system.Y, system.alphas, system.loss.key, self.data.fit_intercept, *content)
