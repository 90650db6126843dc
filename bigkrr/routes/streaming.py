"""What the routes share that minimise any loss by repeated passes over the rows."""

from abc import abstractmethod
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any

from bigkrr.arrays import Vector
from bigkrr.kernels.kernel import Kernel
from bigkrr.model.function import Fit
from bigkrr.operators.streamed.passes import RowPasses
from bigkrr.planning.plan import Plan
from bigkrr.routes.preparation import Prepared
from bigkrr.routes.route import Route
from bigkrr.routes.session import Session
from bigkrr.rows.sources import Rows
from bigkrr.solvers.losses import Loss, Squared
from bigkrr.solvers.solution import Solution
from bigkrr.storage.chunks import fingerprint, fingerprint_rows
from bigkrr.storage.folder import Folder


@dataclass(frozen=True)
class LossSystem:
    Y: Rows
    alphas: Vector
    loss: Loss = field(default_factory=Squared)


@dataclass(frozen=True, kw_only=True)
class LossSolution(Solution):
    norms: Vector
    objective: float


class StreamingRoute(Route):
    remedy = "Raise alpha or tol"

    def __init__(
        self, session: Session, data: Prepared, kernel: Kernel, plan: Plan, rows: Rows, n_columns: int
    ) -> None:
        super().__init__(session, data, kernel, plan)
        self._session = session
        self.runtime.allow(plan.memory_allowance, plan.disk_allowance)
        self.scan = self.enter_context(closing(RowPasses(self.runtime, rows, n_columns, plan.threads)))

    def system(self, Y: Rows, alphas: Vector) -> LossSystem:
        return LossSystem(Y, alphas)

    def fit_loss(self, Y: Rows, alphas: Vector, loss: Loss) -> tuple[Fit, float]:
        """The fit of any convex loss, and the value of its objective."""
        solution = self.solve(LossSystem(Y, alphas, loss))
        return self.checked_newton_fit(solution, Y.is_vector), solution.objective

    @abstractmethod
    def solve(self, system: LossSystem) -> LossSolution: ...

    def _folder(self, system: LossSystem, *content: Any) -> Folder | None:
        """In the work directory, if anything is kept there."""
        if system.loss.key is None or (key := self.data.key(self.kernel)) is None:
            return None
        digests = [
            rows and fingerprint_rows(map(rows.read, rows.spans()), rows.shape)
            for rows in (system.Y, self.data.weight_rows)
        ]
        name = fingerprint(*digests, system.alphas, system.loss.key, self.data.fit_intercept, *content)
        workdir = self._session.workdir
        assert workdir is not None
        return workdir / key / f"solve-{self.plan.route}-{name}"
