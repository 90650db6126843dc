"""From data and a kernel to a plan: gather the sizes, measure if it matters, and ask the planner."""

from dataclasses import dataclass, replace

import numpy as np

from bigkrr.arrays import Vector
from bigkrr.data.dataset import Dataset
from bigkrr.kernels.builtin import Linear
from bigkrr.kernels.engine import Engine
from bigkrr.kernels.features import feature_map
from bigkrr.kernels.kernel import Kernel
from bigkrr.kernels.registry import is_builtin, kernel_key
from bigkrr.planning.direct_plan import plan_if_direct
from bigkrr.planning.measure import measure
from bigkrr.planning.planner import plan_measured
from bigkrr.planning.primal_plan import plan_primal
from bigkrr.planning.problem import Plan, Problem, Rates, Spectrum
from bigkrr.planning.projection import Projection
from bigkrr.planning.settings import Settings
from bigkrr.progress import logger
from bigkrr.routes.layouts import read_layout
from bigkrr.routes.preparation import is_wide, kernel_rows, origin_for, settle
from bigkrr.routes.session import Session
from bigkrr.rows.blocks import RowBlocks
from bigkrr.rows.sources import Rows
from bigkrr.storage.fingerprints import fingerprint, fingerprint_rows
from bigkrr.storage.folder import Folder


@dataclass(frozen=True)
class Task:
    """A planned fit."""

    session: Session
    dataset: Dataset
    kernel: Kernel
    plan: Plan
    key: str | None = None  # Names the rows and the kernel in the work directory, if anything is kept there.
    spectrum: Spectrum | None = None
    origin: Vector | None = None  # Taken from the rows before the kernel sees them.

    @property
    def kernel_rows(self) -> Rows:
        return kernel_rows(self.dataset.X, self.kernel, self.origin)


def plan_task(
    session: Session,
    dataset: Dataset,
    kernel: Kernel,
    alphas: Vector,
    n_groups: int = 1,
    fit_intercept: bool = False,
) -> Task:
    """`alphas` has the penalty of each right side, and `n_groups` counts the sets of weights among them."""
    settings, resources = session.settings, session.resources()
    problem = _describe(dataset, kernel, alphas, n_groups, settings)
    if (plan := plan_primal(problem, resources, settings)) is not None:
        return Task(session, dataset, kernel, plan)
    dataset = replace(dataset, X=settle(dataset.X, kernel, resources, session, may_write=True))
    origin = origin_for(dataset.X, kernel, fit_intercept)
    rows = kernel_rows(dataset.X, kernel, origin)
    problem = _describe(dataset, kernel, alphas, n_groups, settings) if dataset.X.staged_bytes else problem
    problem, key = _with_storage(problem, session, rows, kernel)
    if (plan := plan_if_direct(problem, resources, settings)) is not None:
        return Task(session, dataset, kernel, plan, key, origin=origin)
    rates, spectrum = _measure(session, rows, kernel, problem.is_worth_compiling)
    # Asked again, now that the rows and the compiler are in memory.
    plan = plan_measured(problem, session.resources(), settings, rates, spectrum)
    logger.info("plan:\n%s", plan.describe())
    return Task(session, dataset, kernel, plan, key, spectrum, origin)


def foresee(
    session: Session, dataset: Dataset, kernel: Kernel, alphas: Vector, projection: Projection | None
) -> Plan:
    """The plan alone. Its time rests on measured rates even where a fit would not stop to measure them."""
    settings, resources, X = session.settings, session.resources(), dataset.X
    problem = _describe(dataset, kernel, alphas, 1, settings)
    if projection is None and plan_primal(problem, resources, settings) is None:
        X = settle(X, kernel, resources, session, may_write=False)
        problem, _ = _with_storage(problem, session, kernel_rows(X, kernel), kernel)
    if projection is not None:
        problem, resources = projection.problem(problem), projection.resources(resources, settings.budget)
    obvious = plan_primal(problem, resources, settings) or plan_if_direct(problem, resources, settings)
    rates, spectrum = _measure(
        session, kernel_rows(X, kernel), kernel, obvious.compiled if obvious else problem.is_worth_compiling
    )
    if projection is None:
        return plan_measured(problem, session.resources(), settings, rates, spectrum)
    plan = plan_measured(problem, resources, settings, projection.rates(rates, resources), spectrum)
    return replace(plan, is_projection=True)


def _measure(session: Session, X: Rows, kernel: Kernel, compiled: bool) -> tuple[Rates, Spectrum]:
    session.progress.report("planning")
    return measure(session.runtime, Engine(kernel, compiled=compiled), X, session.seed)


def _describe(dataset: Dataset, kernel: Kernel, alphas: Vector, n_groups: int, settings: Settings) -> Problem:
    X, weights = dataset.X, dataset.weights
    features = feature_map(kernel, X.shape[1])
    total = (
        len(X) if weights is None else sum(weights.read(span).sum(dtype=float) for span in weights.spans())
    )
    return Problem(
        n_samples=len(X),
        n_features=X.shape[1],
        row_bytes=kernel_rows(X, kernel).row_bytes,
        n_columns=len(alphas),
        n_systems=len(np.unique(alphas)) * n_groups,
        alpha=float(alphas.min()),
        mean_weight=float(total / len(X)),
        width=None if features is None else features.width,
        is_linear=type(kernel) is Linear,
        is_builtin=is_builtin(kernel),
        positive_definite=kernel.positive_definite,
        rows_in_memory=X.in_memory,
        disk_taken=(X.staged_bytes + dataset.Y.staged_bytes) * (settings.disk_limit is not None),
    )


def _with_storage(problem: Problem, session: Session, X: Rows, kernel: Kernel) -> tuple[Problem, str | None]:
    """The problem as its rows and its work directory now stand, and their name there."""
    by_columns = is_wide(X, kernel) and session.runtime.reaches(RowBlocks(X, 1))
    problem = replace(problem, rows_in_memory=X.in_memory, may_read_by_columns=by_columns)
    settings = session.settings
    if settings.workdir is None:
        return problem, None
    if (name := kernel_key(kernel)) is None:
        logger.warning("the kernel states no key, so nothing is kept in the work directory")
        return problem, None
    key = fingerprint(fingerprint_rows((X.read(span) for span in X.spans()), X.shape), name)
    workdir = Folder(settings.workdir, settings.storage_options)
    problem = replace(problem, is_kept=True, kept_layout=read_layout(workdir / key))
    if settings.disk_limit is not None:
        problem = replace(problem, disk_taken=problem.disk_taken + workdir.size() - (workdir / key).size())
    return problem, key
