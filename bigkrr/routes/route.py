"""A route takes targets and penalties to a model, for one kernel on prepared rows."""

from abc import ABC, abstractmethod
from contextlib import ExitStack
from typing import Any

from bigkrr.arrays import Vector
from bigkrr.kernels.kernel import Kernel
from bigkrr.model.function import Model
from bigkrr.model.report import Report
from bigkrr.planning.problem import Plan
from bigkrr.routes.preparation import Prepared
from bigkrr.routes.session import Session
from bigkrr.rows.sources import Rows
from bigkrr.solvers.solution import Solution, verdict


class Route(ExitStack, ABC):
    """Until it is closed, it keeps what one solve has prepared for the next."""

    remedy = "Raise rank, alpha or tol"  # For a solve that does not converge.

    def __init__(self, session: Session, data: Prepared, kernel: Kernel, plan: Plan) -> None:
        super().__init__()
        self.data, self.kernel, self.plan = data, kernel, plan
        self.runtime, self.progress, self.tol = session.runtime, session.progress, session.settings.tol
        self._seconds = session.seconds

    def fit_targets(self, Y: Rows, alphas: Vector, width: int, start: Model | None = None) -> Model:
        """A route may take them `width` at a time, and may begin with what an earlier model knows."""
        return self.fit(self.system(Y, alphas), Y.is_vector)

    def fit(self, system: Any, is_vector: bool) -> Model:
        """Raises or warns if the solution misses `tol`."""
        solution = self.solve(system)
        verdict(solution, self.tol, remedy=self.remedy, is_vector=is_vector)
        return self.model(solution)

    @abstractmethod
    def system(self, Y: Rows, alphas: Vector) -> Any:
        """These targets, with a penalty each, as `solve` takes them."""

    @abstractmethod
    def solve(self, system: Any) -> Solution: ...

    @abstractmethod
    def model(self, solution: Any) -> Model: ...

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
            seconds=self._seconds(),
            gram=details.pop("gram", plan.gram),
            **details,
        )


def history_of(solution: Solution) -> list[tuple[int, float]]:
    return [*solution.history, (solution.n_iter, float(solution.residual.max()))]
