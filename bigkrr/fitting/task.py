"""From data and a kernel to a plan: gather the sizes, measure if it matters, and ask the planner."""

import json
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from bigkrr.data.blocks import NumberedRows, RowBlocks
from bigkrr.data.dataset import Dataset
from bigkrr.data.rows import Rows
from bigkrr.errors import InputError
from bigkrr.fitting.measure import measure, measure_machine
from bigkrr.fitting.plan import KeptLayout, Plan, Problem, Spectrum
from bigkrr.fitting.planner import plan_measured, plan_unmeasured
from bigkrr.fitting.planner_iterative import is_worth_compiling
from bigkrr.fitting.session import Session
from bigkrr.kernels.base import Kernel
from bigkrr.kernels.builtin import Linear
from bigkrr.kernels.evaluator import Evaluator
from bigkrr.kernels.features import feature_map
from bigkrr.kernels.foreign import Precomputed
from bigkrr.kernels.metrics import COLUMNS_AT_ONCE
from bigkrr.kernels.registry import is_builtin, kernel_key
from bigkrr.linalg.arrays import Vector
from bigkrr.progress import logger
from bigkrr.runtime.base import Resources
from bigkrr.storage.fingerprints import fingerprint, fingerprint_rows
from bigkrr.storage.folder import Folder
from bigkrr.storage.workdir import LAYOUT

LOADED_SHARE = (
    0.25  # Rows up to this share of the memory are loaded for the dual route, which reads them often.
)
ASYMMETRY = 1e-5


@dataclass(frozen=True)
class Task:
    """A planned fit."""

    session: Session
    dataset: Dataset
    kernel: Kernel
    plan: Plan
    key: str | None = None  # Names the rows and the kernel in the work directory, if anything is kept there.
    spectrum: Spectrum | None = None

    @property
    def kernel_rows(self) -> Rows:
        return _kernel_rows(self.dataset.X, self.kernel)


def plan_task(
    session: Session,
    dataset: Dataset,
    kernel: Kernel,
    alphas: Vector,
    n_groups: int = 1,
    always_measure: bool = False,
) -> Task:
    """`alphas` has the penalty of each right side, and `n_groups` counts the sets of weights among them."""
    settings, resources = session.settings, session.resources()
    problem = _describe(dataset, kernel, alphas, n_groups, settings.disk_limit is not None)
    rates = measure_machine(session.runtime) if always_measure else None
    plan = plan_unmeasured(
        problem, resources, settings, rates and replace(rates, entry_seconds={"float64": 0.0})
    )
    if plan is not None and plan.route == "primal":
        return Task(session, dataset, kernel, plan)

    dataset = replace(dataset, X=_settled(dataset.X, kernel, resources, session))
    problem, key = _with_storage(problem, session, dataset.X, kernel)
    if plan is not None and not always_measure:
        return Task(session, dataset, kernel, plan_unmeasured(problem, resources, settings) or plan, key)
    session.progress.report("planning")
    session.runtime.allow(0, resources.disk)
    evaluator = Evaluator(kernel, compiled=plan.compiled if plan else is_worth_compiling(problem))
    rates, spectrum = measure(session.runtime, evaluator, _kernel_rows(dataset.X, kernel), session.seed)
    # Again, now that the rows and the compiler are in memory.
    plan = plan_measured(problem, session.resources(), settings, rates, spectrum)
    logger.info("plan:\n%s", plan.describe())
    return Task(session, dataset, kernel, plan, key, spectrum)


def keep_layout(folder: Folder, plan: Plan) -> None:
    """Later runs cut and round their tiles the same way, whatever they measure, and so find these."""
    folder.write(
        LAYOUT,
        json.dumps(
            {"tile_size": plan.tile_size, "dtype": plan.tile_dtype, "stored": bool(plan.stored_tiles)}
        ).encode(),
    )


def _describe(dataset: Dataset, kernel: Kernel, alphas: Vector, n_groups: int, limits_disk: bool) -> Problem:
    X, weights = dataset.X, dataset.weights
    features = feature_map(kernel, X.shape[1])
    total = (
        len(X) if weights is None else sum(weights.read(span).sum(dtype=float) for span in weights.spans())
    )
    return Problem(
        n_samples=len(X),
        n_features=X.shape[1],
        row_bytes=_kernel_rows(X, kernel).row_bytes,
        n_columns=len(alphas),
        n_systems=len(np.unique(alphas)) * n_groups,
        alpha=float(alphas.min()),
        mean_weight=float(total / len(X)),
        width=None if features is None else features.width,
        is_linear=type(kernel) is Linear,
        is_builtin=is_builtin(kernel),
        is_sparse=X.is_sparse,
        positive_definite=kernel.positive_definite,
        rows_in_memory=X.in_memory,
        disk_taken=(X.staged_bytes + dataset.Y.staged_bytes) * limits_disk,
    )


def _settled(X: Rows, kernel: Kernel, resources: Resources, session: Session) -> Rows:
    """The rows, checked, and copied if they are few: the model keeps them, and the caller may change theirs."""
    session.progress.report("checking the rows")
    if X.nbytes <= LOADED_SHARE * resources.driver_memory and not (
        X.in_memory and isinstance(kernel, Precomputed)
    ):
        X = X.load()
    else:
        for span in X.spans():
            X.read(span)
            session.progress.pulse()
    if isinstance(kernel, Precomputed):
        _require_symmetric(X)
    return X


def _with_storage(problem: Problem, session: Session, X: Rows, kernel: Kernel) -> tuple[Problem, str | None]:
    is_wide = (
        X.shape[1] > 2 * COLUMNS_AT_ONCE
        and not X.is_sparse
        and is_builtin(kernel)
        and not isinstance(kernel, Precomputed)
    )
    by_columns = is_wide and session.runtime.reaches(RowBlocks(X, 1))
    problem = replace(problem, rows_in_memory=X.in_memory, may_read_by_columns=by_columns)
    settings = session.settings
    if settings.workdir is None:
        return problem, None
    if (name := kernel_key(kernel)) is None:
        logger.warning("the kernel states no key, so nothing is kept in the work directory")
        return problem, None
    key = fingerprint(fingerprint_rows((X.read(span) for span in X.spans()), X.shape), name)
    workdir = Folder(settings.workdir, settings.storage_options)
    problem = replace(problem, is_kept=True)
    with suppress(ValueError, KeyError, TypeError):
        layout = json.loads((workdir / key).read(LAYOUT) or b"")
        if layout["dtype"] in ("float32", "float64") and int(layout["tile_size"]) > 0:
            problem = replace(
                problem,
                kept_layout=KeptLayout(int(layout["tile_size"]), layout["dtype"], bool(layout["stored"])),
            )
    if settings.disk_limit is not None:
        problem = replace(problem, disk_taken=problem.disk_taken + workdir.size() - (workdir / key).size())
    return problem, key


def _kernel_rows(X: Rows, kernel: Kernel) -> Rows:
    return NumberedRows(X) if isinstance(kernel, Precomputed) else X


def _require_symmetric(K: Rows) -> None:
    """Only the upper triangle is used, so any other matrix would silently become another one."""
    if K.shape[0] != K.shape[1]:
        raise InputError(f"A precomputed kernel must be a square matrix, but X has shape {K.shape}.")
    probe = np.random.default_rng(0).standard_normal(len(K))
    across, down = np.zeros(len(K)), np.zeros(len(K))
    for span in K.spans():
        block = K.read(span)
        across[span] = block @ probe
        down += block.T @ probe[span]
    if np.linalg.norm(across - down) > ASYMMETRY * np.linalg.norm(across):
        raise InputError("A precomputed kernel must be a symmetric matrix, and X is not.")
