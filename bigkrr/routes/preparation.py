"""Training rows, checked, copied, hashed and sampled once, however many kernels are tried on them."""

import math
from dataclasses import replace
from functools import cached_property

import numpy as np

from bigkrr.arrays import Block, Vector, spans
from bigkrr.data.dataset import Dataset
from bigkrr.data.staging import Stage
from bigkrr.errors import InputError
from bigkrr.kernels.builtin import Linear
from bigkrr.kernels.engine import engine_for
from bigkrr.kernels.features import feature_map
from bigkrr.kernels.geometry import Radial
from bigkrr.kernels.kernel import Kernel, Mapped, Precomputed, within
from bigkrr.kernels.metrics import COLUMNS_AT_ONCE
from bigkrr.kernels.registry import is_builtin, kernel_key
from bigkrr.planning.measure import measure, sample_of
from bigkrr.planning.plan import LOADED_SHARE
from bigkrr.planning.problem import Problem, Rates, Request, Spectrum
from bigkrr.routes.session import Session
from bigkrr.rows.guarding import GuardedRows
from bigkrr.rows.sources import BLOCK_BYTES, MemoryRows, Rows
from bigkrr.rows.views import NumberedRows, ScaledRows, Submatrix
from bigkrr.runtime.mapping import map_rows
from bigkrr.runtime.rounds import Resources, Runtime
from bigkrr.storage.chunks import fingerprint, fingerprint_rows
from bigkrr.storage.workdir import names_by_blocks

RESTAGED_BYTES = 40_000_000  # In one block.
HASHED_ROWS = 300_000  # At most, by the driver alone.
ASYMMETRY = 1e-5


class Prepared:
    """The training rows and weights of a fit or a search, with what has been worked out about them."""

    def __init__(self, session: Session, X: Rows, weight_rows: Rows | None, fit_intercept: bool) -> None:
        self.X, self.weight_rows, self.fit_intercept = X, weight_rows, fit_intercept
        self._runtime, self._seed, self._workdir = session.runtime, session.seed, session.settings.work_folder
        session.warn_of_idle_settings()
        self._is_settled, self._needs_tree = False, session.settings.gram == "tree"
        self._guarded: Rows | None = None
        self.source = X  # As they were given. `X` may become a copy.
        # By the class of the rows as a kernel sees them.
        self._digests: dict[type, str] = {}
        self._samples: dict[type, Block] = {}

    @classmethod
    def of(cls, session: Session, dataset: Dataset, fit_intercept: bool) -> "Prepared":
        return cls(session, dataset.X, dataset.weights, fit_intercept)

    @cached_property
    def weights(self) -> Vector | None:
        return None if self.weight_rows is None else np.asarray(self.weight_rows.read()[:, 0], np.float64)

    def load_or_stage(self, kernel: Kernel, resources: Resources, may_write: bool) -> None:
        """Lay the rows out for being read many times. They are copied or guarded: the caller may change theirs.

        Very wide rows are staged again if the disk allows. Their own chunks may span all the columns, and would
        then be read once for each few thousand.
        """
        if self._is_settled:
            return
        X, progress, is_precomputed = self.X, self._runtime.progress, isinstance(kernel, Precomputed)
        progress.report("checking the rows")
        may_restage = may_write and not (X.in_memory or X.staged_bytes) and 2 * X.nbytes < resources.disk
        if X.nbytes <= LOADED_SHARE * resources.driver_memory and not (X.in_memory and is_precomputed):
            X = X if X.is_checked and isinstance(X, MemoryRows) else X.load()
        elif may_restage and self.is_wide(kernel):
            stage = Stage(self._runtime.budget, X.name)
            for order, span in enumerate(spans(len(X), max(RESTAGED_BYTES // X.row_bytes, 1))):
                stage.put(order, X.read(span))
                progress.report("checking the rows", span.stop / len(X))
            X = stage.finish()
        else:
            self._guarded = X if isinstance(X, GuardedRows) else GuardedRows(X, progress.pulse)
        if is_precomputed:
            _require_symmetric(X)
        self.X, self._is_settled = X, True

    @property
    def rows_for_fit(self) -> Rows:
        """The settled rows, for a model to keep: a copy, or the caller's under checksums."""
        return self._guarded or self.X

    def origin(self, kernel: Kernel) -> Vector | None:
        """An origin near the rows, which keeps K's digits. A linear fit with an intercept is the same about any."""
        X = self.X
        if not self.fit_intercept or type(kernel) is not Linear or X.is_sparse:
            return None
        return X.read(slice(0, max(BLOCK_BYTES // (8 * X.shape[1]), 1))).mean(axis=0, dtype=np.float64)

    def rows_for(self, kernel: Kernel) -> Rows:
        if isinstance(kernel, Precomputed):
            return NumberedRows(self.X)
        origin = self.origin(kernel)
        return self.X if origin is None else _Shifted(self.X, origin, np.ones(len(origin)))

    def key(self, kernel: Kernel) -> str | None:
        """The name of the rows and the kernel in the work directory, if anything is kept there."""
        if self._workdir is None or (name := kernel_key(kernel)) is None:
            return None
        if type(X := self.rows_for(kernel)) not in self._digests:
            self._digests[type(X)] = self.digest(X)
        return fingerprint(self._digests[type(X)], name)

    def is_named_by_blocks(self, rows: Rows) -> bool:
        assert self._workdir is not None
        return len(rows) > HASHED_ROWS and not rows.is_sparse and names_by_blocks(self._workdir)

    def digest(self, rows: Rows) -> str:
        """A name for a matrix. That of a tall one is made of its blocks' names, each found where it is read."""
        if not self.is_named_by_blocks(rows):
            return fingerprint_rows(map(rows.read, rows.spans()), rows.shape)
        evenly_cut = Submatrix(rows)  # Its blocks do not follow the chunks of any store.
        return fingerprint(*map_rows(self._runtime, None, evenly_cut, fingerprint, in_order=False))

    def measure(self, runtime: Runtime, kernel: Kernel, compiled: bool) -> tuple[Rates, Spectrum]:
        runtime.progress.report("planning")
        if type(X := self.rows_for(kernel)) not in self._samples:
            self._samples[type(X)] = sample_of(X, self._seed)
        sample = self._samples[type(X)]
        rates, spectrum = measure(runtime, engine_for(kernel, math.inf if compiled else 0), sample)
        return rates, replace(spectrum, sample=sample)

    def problem(self, kernel: Kernel, request: Request) -> Problem:
        X, features, other = self.X, feature_map(kernel, self.X.shape[1]), request.other_plan
        taken = other.disk // other.workers if other else 0
        return Problem(
            n_samples=len(X),
            n_features=X.shape[1],
            row_bytes=NumberedRows(X).row_bytes if isinstance(kernel, Precomputed) else X.row_bytes,
            n_columns=len(request.alphas),
            n_systems=len(np.unique(request.alphas)) * request.n_groups,
            alpha=float(request.alphas.min()),
            tol=request.tol,
            most_rank=request.most_rank,
            n_classes=request.n_classes,
            further_vectors=request.further_vectors,
            mean_weight=self._mean_weight,
            width=features.width if features else None,
            is_linear=type(kernel) is Linear,
            is_builtin=is_builtin(kernel),
            has_geometry=is_builtin(kernel)
            and kernel.positive_definite
            and not isinstance(kernel, Precomputed),
            positive_definite=kernel.positive_definite,
            rows_in_memory=X.in_memory,
            radial=self._radial(kernel),
            disk_taken=taken * (self._runtime.budget.disk_limit is not None),
        )

    @cached_property
    def _mean_weight(self) -> float:
        rows = self.weight_rows
        return (
            1.0
            if rows is None
            else float(sum(rows.read(s).sum(dtype=float) for s in rows.spans())) / len(rows)
        )

    def _radial(self, kernel: Kernel) -> Radial | None:
        try:
            return Radial.of(kernel, self.X.shape[1])
        except InputError:
            if self._needs_tree:
                raise
            return None

    def is_wide(self, kernel: Kernel) -> bool:
        """Whether the kernel should, and can, take these rows a few thousand columns at a time."""
        is_additive = is_builtin(kernel) and not any(
            isinstance(part, Precomputed | Mapped) for part in within(kernel)
        )
        return is_additive and not self.X.is_sparse and self.X.shape[1] > 2 * COLUMNS_AT_ONCE


class _Shifted(ScaledRows):
    """The rows about a linear model's origin."""


def _require_symmetric(K: Rows) -> None:
    """Raise unless K is symmetric. Only its upper triangle is used, so another matrix would silently change."""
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
