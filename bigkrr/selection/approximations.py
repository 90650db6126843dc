"""When an exact fit is too dear, and which approximation of all the rows the memory and the time allow."""

import math
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from bigkrr.arrays import Vector
from bigkrr.data.dataset import Dataset
from bigkrr.errors import InputError
from bigkrr.kernels.kernel import Kernel
from bigkrr.planning.problem import Rates, Request
from bigkrr.routes import route_named
from bigkrr.routes.planner import plan_fit
from bigkrr.routes.preparation import Prepared
from bigkrr.routes.session import Session
from bigkrr.routes.settings import Settings

EXACT_ROWS = 50_000  # So few are always fitted exactly.
# The operations of one product with K that are allowed: where regions can stand in, and where only centres can.
EXACT_FLOPS, WIDE_EXACT_FLOPS = 4e11, 2e13
TREE_ROWS = 1_000_000, 1_000_000, 200_000  # By the number of columns.
CENTRES = 1000
LEAST_SIZE = 100  # Rows in a region, or centres.
DUAL_CHOICES = "solver", "gram", "preconditioner"  # To choose one is to ask for an exact fit.


class Approximation(NamedTuple):
    """The changes to the settings that make a fit approximate, and its planned time."""

    changes: dict[str, Any]
    seconds: float

    def applied(self, session: Session) -> Session:
        return replace(session, settings=replace(session.settings, **self.changes))

    @property
    def route(self) -> str:
        return str(self.changes["route"])


class ApproximationPlanner:
    """Plans approximate fits of one dataset."""

    def __init__(self, session: Session, dataset: Dataset) -> None:
        self._session, self._dataset = session, dataset
        self._data = Prepared(self._quiet(session), dataset.X, dataset.weights, False)

    def is_needed(self, kernel: Kernel, alphas: Vector) -> bool:
        """Whether regions were asked for, or nothing was and an exact fit is too dear by a count of operations."""
        settings, (n, width) = self._session.settings, self._dataset.X.shape
        if settings.route != "auto":
            return settings.route == "regions" and n > 2 * settings.region_size
        if n <= EXACT_ROWS or asks_for_exact(settings):
            return False
        problem = self._data.problem(kernel, Request(alphas))
        allowed = EXACT_FLOPS if self.best(kernel, alphas).route == "regions" else WIDE_EXACT_FLOPS
        if n**2 * problem.entry_flops <= allowed:
            return False
        if problem.width or (problem.radial and n <= TREE_ROWS[min(width, len(TREE_ROWS)) - 1]):
            with suppress(InputError):
                plan = plan_fit(self._session, self._dataset, kernel, Request(alphas), None)
                return not (plan.route == "primal" or plan.gram == "tree")
        return True

    def best(
        self, kernel: Kernel, alphas: Vector, seconds: float = math.inf, route: str = "regions"
    ) -> Approximation:
        """The largest approximation that is planned to take at most so long, or else the quickest.

        It is on this route if that can serve, and otherwise on centres. Failing both, a few rows are fitted exactly.
        """
        session, settings = self._session, self._session.settings
        problem, rates = self._data.problem(kernel, Request(alphas)), Rates()
        if math.isfinite(seconds):
            rates = self._data.measure(session.runtime, kernel, problem.is_worth_compiling)[0]
        routes = (
            [settings.route]
            if settings.route in ("regions", "centres")
            else dict.fromkeys([route, "centres"])
        )
        resources, refusals = session.resources(), []
        for name in routes:
            key, size = (
                ("region_size", settings.region_size)
                if name == "regions"
                else ("n_centres", settings.n_centres or CENTRES)
            )
            found = []
            for smaller in (
                size,
                *(size >> halved for halved in range(1, 8) if size >> halved >= LEAST_SIZE),
            ):
                changes: dict[str, Any] = {
                    "route": name,
                    "solver": "auto",
                    "gram": "auto",
                    "n_centres": None,
                    key: smaller,
                }
                try:
                    plan = route_named(name).plan(
                        problem, resources, replace(settings, **changes), rates, None
                    )
                    found.append(Approximation(changes, plan.seconds))
                except InputError as error:
                    refusals.append(error)
            if found:
                return next((one for one in found if one.seconds <= seconds), found[-1])
        if settings.route == "auto" and problem.n_samples <= EXACT_ROWS:  # Very wide rows, in little memory.
            return Approximation({"route": "auto"}, 0.0)
        raise refusals[0]

    @staticmethod
    def _quiet(session: Session) -> Session:
        """The fits themselves warn of settings that have no effect."""
        return replace(session, settings=replace(session.settings, n_centres=None, lost=frozenset()))


def asks_for_exact(settings: Settings) -> bool:
    """Whether the settings name an exact route, or a part of one."""
    return settings.route in ("primal", "dual") or any(
        getattr(settings, name) != "auto" for name in DUAL_CHOICES
    )
