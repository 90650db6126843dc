"""The route on centres: a model in the span of a few rows' kernel functions, at a measured distance from exact."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from bigkrr.arrays import Matrix, Vector, column_norms
from bigkrr.errors import BudgetError, ConvergenceError
from bigkrr.kernels.kernel import Kernel, Precomputed
from bigkrr.model.bases import RowBasis
from bigkrr.model.function import Fit, Record
from bigkrr.planning.problem import Rates, Spectrum
from bigkrr.progress import format_seconds
from bigkrr.routes import route_named
from bigkrr.routes.centres.plan import CentresPlan
from bigkrr.routes.centres.search import CentreSearch, Shortfall
from bigkrr.routes.planner import offers, plan_measured
from bigkrr.routes.preparation import Prepared
from bigkrr.routes.route import LossSolution, LossSystem, StreamingRoute, checkpoints
from bigkrr.routes.session import Session
from bigkrr.rows.sources import MemoryRows, Rows
from bigkrr.solvers.descent import Descent
from bigkrr.solvers.solution import Solution

STD_CENTRES = 5000  # With more, what standard deviations need would dwarf the rest of the model.


@dataclass(frozen=True, kw_only=True)
class CentresSolution(LossSolution):
    """A solution whose coefficients weigh the kernel at the centres."""

    misfits: Vector
    distance: float
    root: Matrix | None


class CentresRoute(StreamingRoute):
    """Chooses centres, and minimises a loss in their span by passes over the rows."""

    serves_any_penalty = False
    search: CentreSearch  # Its centres serve the next solve of the same targets.

    def __init__(self, session: Session, data: Prepared, kernel: Kernel, plan: CentresPlan) -> None:
        self._settings, self._resources, self._costs = session.settings, session.resources(), plan.costs
        rows = data.rows_for(kernel) if isinstance(kernel, Precomputed) else data.X
        super().__init__(session, data, kernel, plan, rows, plan.costs.problem.n_columns)

    def solve(self, system: LossSystem) -> CentresSolution:
        search, settings = self._begin(system), self._settings
        content = (
            self._session.seed,
            settings.n_centres or settings.max_distance,
            search.current.centres.indices,
        )
        with checkpoints(self._folder(system, *content), self.progress, search.state, search.restore) as save:
            resumed_from = search.current.n_iter
            if shortfall := self._choose(save):
                raise ConvergenceError(f"{shortfall} {self._ways_out(shortfall)}", None, shortfall.distance)
            solution, state = search.finish(save)
        distance = search.current.tries[-1][1] if search.current.tries else search.measure(state)[0]
        scaled_loss, curvature = search.initial.scaled_loss, search.minimiser.curvature
        assert state.value is not None and curvature is not None  # noqa: PT018
        has_root = scaled_loss.is_quadratic and len(search.current.centres) <= STD_CENTRES
        with np.errstate(over="ignore"):
            objective = float(state.value @ np.square(scaled_loss.unit))
        return CentresSolution(
            **vars(replace(self._on_centres(solution), resumed_from=resumed_from)),
            norms=scaled_loss.unit * column_norms(solution.coefficients),
            misfits=scaled_loss.unit * np.sqrt(np.maximum(2 * state.value / system.alphas, 0)),
            objective=objective,
            distance=distance,
            root=curvature.root(system.alphas.min()) if has_root else None,
        )

    def to_fit(self, solution: CentresSolution) -> Fit:
        centres, C, root = self.search.current.centres, solution.coefficients, solution.root
        indices, X = centres.indices, centres.functions.centres
        if not len(centres):  # The kernel is zero at every row, and any one of them says so.
            first = self.search.statistics.sample.rows[:1]
            indices, X, C, root = first.indices, first.X, np.zeros((1, C.shape[1])), None
        rows = MemoryRows(indices[:, None] if isinstance(self.kernel, Precomputed) else X)
        report = self._report(solution, "cg", distance=solution.distance, n_centres=len(rows))
        record = Record(
            C, rows, {"misfits": solution.misfits} | ({} if root is None else {"root": _packed(root)})
        )
        basis = RowBasis(self.kernel, rows, self.data.X.shape[1])
        return self._fit_of(replace(solution, coefficients=C), basis, solution.norms, report, record)

    def prepare(self, Y: Rows, alpha: float) -> Shortfall | None:
        """Choose centres for this penalty, to serve `solve_weighted`."""
        self._begin(LossSystem(Y, np.full(Y.shape[1], alpha)))
        return self._choose(lambda: None)

    def solve_weighted(self, Y: Rows, weights: Rows, alphas: Vector) -> Solution:
        """Solve on the same centres with other weights. The columns run over the penalties, then the targets."""
        self.passes.use(Y, weights)
        current, initial = self.search.current, self.search.initial.repeated(len(alphas))
        pool = replace(
            current.pool, rows=replace(current.pool.rows, weights=weights.take(current.pool.rows.indices))
        )
        minimiser = self.search.minimiser_of(initial, np.repeat(alphas, Y.shape[1]), pool)
        state = Descent(np.tile(current.point, len(alphas)), initial.scale)
        return self._on_centres(minimiser.run(state, self.tol, self._settings.max_iter))

    def _begin(self, system: LossSystem) -> CentreSearch:
        # Another route may have been open since.
        self.runtime.allow(self.plan.memory_allowance, self.plan.disk_allowance)
        self.passes.use(system.Y, self.data.weight_rows)
        if not hasattr(self, "search"):
            engine, seed = self.plan.engine(self.kernel), self._session.seed
            self.search = CentreSearch(
                self.passes, engine, self._costs, self._settings, seed, system.loss, self.data.fit_intercept
            )
        self.search.begin(system.alphas)
        return self.search

    def _choose(self, save: Callable[[], None]) -> Shortfall | None:
        if not self._settings.n_centres:
            return self.search.grow(self.plan.max_rank, self._timing, save)
        self.search.fill(self.plan.max_rank, save)
        return None

    def _on_centres(self, solution: Solution) -> Solution:
        """Convert a solution from whitened features to the centres, and to the targets' own units."""
        scaled_loss, n_columns = self.search.initial.scaled_loss, len(solution.intercept)
        offset, unit = np.resize(scaled_loss.offset, n_columns), np.resize(scaled_loss.unit, n_columns)
        coefficients = unit * (self.search.current.centres.whitener @ solution.coefficients)
        return replace(solution, coefficients=coefficients, intercept=offset + unit * solution.intercept)

    def _timing(self, count: int) -> tuple[float, float]:
        rates, _ = self._measured
        return self._costs.round_seconds(count, self.tol, rates, self._resources), self._exact[1]

    @cached_property
    def _measured(self) -> tuple[Rates, Spectrum]:
        return self.data.measure(self.runtime, self.kernel, self.plan.compiled)

    @cached_property
    def _exact(self) -> tuple[str, float]:
        """The setting of `route` for the quickest exact fit, and its seconds."""
        settings = replace(self._settings, route="auto", solver="auto", gram="auto")
        measured = self._measured
        try:
            plan = plan_measured(self._costs.problem, self._resources, settings, *measured)
        except BudgetError:
            return "auto", math.inf
        if self.search.initial.scaled_loss.is_quadratic:
            return "auto", plan.seconds
        # With another loss, "auto" would be `LOSS_ROUTE`, which need not be the quickest.
        return plan.route, plan.seconds * route_named(plan.route).ridge_fits_in_a_loss

    def _ways_out(self, shortfall: Shortfall) -> str:
        route, seconds = self._exact
        ways = [f"Set n_centres={shortfall.n_centres} to accept about that distance, or raise alpha."]
        if self.search.initial.scaled_loss.is_quadratic:
            ways += offers(self._costs.problem, self._resources, self._settings, *self._measured)
        if seconds == math.inf:
            ways.append("The exact fit needs more memory.")
        else:
            ways.append(f'The exact fit, route="{route}", would take about {format_seconds(seconds)}.')
        return " ".join(ways)


def _packed(root: Matrix) -> Vector:
    """The upper triangle, row by row, in float32 if it fits. That costs a deviation about 1e-6 of the prior's."""
    values = np.concatenate([row[index:] for index, row in enumerate(root)])
    is_in_range = np.abs(values).max() < 1e30 and root.diagonal().min() > 1e-20
    return values.astype(np.float32) if is_in_range else values
