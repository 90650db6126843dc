"""The Gaussian process of a dual fit. It chooses among a dense factor, iterative solves and the nearest rows."""

import math
from functools import cached_property, partial

import numpy as np

from bigkrr.arrays import Block, Indices, Matrix, Vector, column_norms, ratio, spans
from bigkrr.errors import InputError, PrecisionWarning, warn_caller
from bigkrr.kernels.engine import engine_for, finite
from bigkrr.kernels.registry import is_builtin
from bigkrr.model.bases import FeatureBasis
from bigkrr.model.function import Fit
from bigkrr.model.model import Observations
from bigkrr.planning.plan import USABLE, refusal
from bigkrr.routes.dual.iterative_variances import IterativeProcess
from bigkrr.routes.dual.nearest_variances import FITC_BYTES, NEAREST_ROW_BYTES, Fitc, NearestRows
from bigkrr.routes.dual.planner import DIRECT_ROWS
from bigkrr.routes.posterior import BLOCK_ROWS, IMPRECISE, MOST_JOINT_ROWS, DenseProcess, Posterior
from bigkrr.routes.session import Session
from bigkrr.rows.sources import Rows
from bigkrr.runtime.blas import blas_for

QUICK_ROWS = 4000  # Up to here, a dense factor takes about a second.
NEW_ROWS = 100_000  # At once, for the nearest rows.
TOLERATED_EXCESS = 0.1
WIDE_ROWS, MANY_NUMBERS = 100, 20_000_000  # Past both, even the nearest rows are slow.
MOST_SOLVED = 2e12  # Training rows squared, times new rows: about half an hour of solves on a few cores.


class DualPosterior(Posterior):
    """The exact posterior. It keeps its factors and its search trees from one call to the next."""

    def __init__(self, fit: Fit, observations: Observations, counts: Vector | None = None) -> None:
        super().__init__(fit, observations)
        assert fit.record.dual_coef is not None
        self._record, self._dual_coef = fit.record, fit.record.dual_coef
        self._weights = fit.record.arrays.get("weights", np.ones(len(self._dual_coef)))
        self._weights = self._weights if counts is None else self._weights * counts
        self._factors: dict[float, DenseProcess] = {}
        self._nearest: NearestRows | None = None
        self._fitcs: dict[float, Fitc | None] = {}
        self._excesses: dict[bool, float] = {}

    @staticmethod
    def is_quick(fit: Fit) -> bool:
        n_rows, width = fit.report.n_samples, fit.basis.n_features
        is_slow = not is_builtin(fit.kernel) or (width > WIDE_ROWS and n_rows * width > MANY_NUMBERS)
        return not (is_slow or isinstance(fit.basis, FeatureBasis))  # A saved linear model has no rows left.

    @staticmethod
    def rows_of_fold(counts: Vector) -> Indices:
        return np.flatnonzero(counts)

    def variances_at_hand(self, Z: Block) -> Matrix | None:
        n_ready = sum(factor.is_robust for factor in self._factors.values())
        if n_ready < len(self._alphas) or Z.shape[1:] != (self._fit.basis.n_features,):
            return None
        variances = np.column_stack(
            [self._factors[alpha].variances(Z.astype(np.float64)) for alpha in self._alphas]
        )
        return np.maximum(finite(variances), 0)[:, self._alpha_of_target]

    def needs_solves(self, session: Session) -> bool:
        if self._is_factorised(session, "auto") or self._fitc(session, self._alphas[0]):
            return False
        return self._excess(session, has_noise=True) > TOLERATED_EXCESS

    def _misfits(self) -> Vector:
        errors = column_norms(ratio(self._dual_coef, np.sqrt(self._weights)[:, None]))
        return np.hypot(np.sqrt(self._fit.alphas) * errors, self._fit.rkhs_norm)

    def _variances(self, session: Session, Z: Rows, method: str, counts: Vector | None) -> Matrix:
        if counts is not None:
            return DualPosterior(self._fit, self._observations, counts)._variances(session, Z, method, None)
        if method == "nearest" and (excess := self._excess(session, has_noise=False)) > TOLERATED_EXCESS:
            warn_caller(
                f"The nearest rows' standard deviations are typically {excess:.0%} too high, or more. "
                'Far rows matter for this kernel: use std_method="exact".'
            )
        if method == "auto" and self.needs_solves(session):
            self._require_affordable(len(Z))
            method = "exact"
        if method == "nearest" or (method != "exact" and not self._is_factorised(session, method)):
            return self._from_nearest(session, Z, method)
        variances, is_precise = np.empty((len(Z), len(self._alphas))), True
        for index, alpha in enumerate(self._alphas):
            if (process := self._dense(session, alpha, len(Z), is_forced=method != "exact")) is None:
                if method != "exact":  # Rounding left no factor.
                    return self._from_nearest(session, Z, method)
                variances[:, index:] = self._iterative.variances(session, Z, self._alphas[index:])
                break
            for span in spans(len(Z), min(BLOCK_ROWS, Z.block_rows())):
                session.progress.report(
                    "standard deviations", (index + span.start / len(Z)) / len(self._alphas)
                )
                block = Z.read(span).astype(np.float64)
                with blas_for(len(process.factor)):
                    variances[span, index] = process.variances(block)
                    if is_precise and method == "exact":
                        is_precise = process.is_precise(block, variances[span, index])
        if not is_precise:
            warn_caller(IMPRECISE, PrecisionWarning)
        return variances

    def _covariance(self, session: Session, Z: Block, alpha: float) -> Matrix:
        if (process := self._dense(session, alpha, Z.shape[0])) is None:
            return self._iterative.covariance(session, Z, alpha)
        covariance = process.covariance(Z)
        if not process.is_precise(Z, covariance.diagonal()):
            warn_caller(IMPRECISE, PrecisionWarning)
        return covariance

    def _log_determinant(self, session: Session, alpha: float) -> tuple[float, float]:
        process = self._dense(session, alpha, BLOCK_ROWS, is_forced=self._fit.report.solver == "direct")
        return (process.log_determinant, 0.0) if process else self._iterative.log_determinant(session, alpha)

    def _dense(
        self, session: Session, alpha: float, n_new: int, is_forced: bool = False
    ) -> DenseProcess | None:
        """The dense factor for this alpha; `None` where an iterative solve is the better way, or the only one."""
        if alpha in self._factors:
            return self._factors[alpha]
        used, solver, X = np.flatnonzero(self._weights), session.settings.solver, self._rows
        n, memory = len(used), session.resources().driver_memory
        pays = n <= QUICK_ROWS or (n <= DIRECT_ROWS and 200 * n_new > n)
        needed = self._dense_bytes(BLOCK_ROWS if is_forced else n_new)
        if not (is_forced or solver == "direct" or (solver == "auto" and pays)) or needed > USABLE * memory:
            return None
        if len(self._alphas) * needed > memory / 2:
            self._factors.clear()
        engine = engine_for(self._fit.kernel, n * (n + n_new))
        make = partial(DenseProcess.of, engine, X.take(used).astype(np.float64), alpha / self._weights[used])
        with blas_for(n):
            if process := session.progress.wait("factorising", partial(make, self._fit_intercept)):
                self._factors[alpha] = process
        return process

    def _dense_bytes(self, n_new: int) -> int:
        n = int(np.count_nonzero(self._weights))
        return 8 * n * (n + 4 * max(min(n_new, MOST_JOINT_ROWS), BLOCK_ROWS)) + 3 * n * self._rows.row_bytes

    def _is_factorised(self, session: Session, method: str) -> bool:
        """Whether "auto" or "quick" takes a dense factor. That must not depend on the new rows."""
        if len(self._weights) > (QUICK_ROWS if method == "quick" else DIRECT_ROWS):
            return False
        return bool(self._factors) or self._dense_bytes(0) <= USABLE * session.resources().driver_memory

    def _require_affordable(self, n_new: int) -> None:
        if (n := len(self._weights)) ** 2 * n_new > MOST_SOLVED:
            raise InputError(
                f"Far rows matter for this kernel, so each of {n_new:,} intervals takes a slow solve with all {n:,} "
                "training rows. Calibrate the model, with --holdout or calibrate. Or set std_method (--std-method): "
                '"nearest" gives intervals that are too wide, and "exact" takes the time.'
            )

    def _from_nearest(self, session: Session, Z: Rows, method: str) -> Matrix:
        """Variances from the nearest rows. For "auto", FITC lowers them if the kernel is smooth enough."""
        near, variances = self._near(session), np.empty((len(Z), len(self._alphas)))
        for span in spans(len(Z), min(NEW_ROWS, Z.block_rows())):
            session.progress.report("standard deviations", span.start / len(Z))
            block = Z.read(span).astype(np.float64)
            variances[span] = near.variances(block, self._alphas, session.progress)
            for index, alpha in enumerate(self._alphas if method == "auto" else ()):
                if process := self._fitc(session, alpha):
                    variances[span, index] = np.minimum(variances[span, index], process.variances(block))
        return variances

    def _fitc(self, session: Session, alpha: float) -> Fitc | None:
        if alpha not in self._fitcs:
            near = self._near(session)
            has_room = USABLE * session.resources().driver_memory >= FITC_BYTES
            made = session.progress.wait("factorising", partial(near.fitc, alpha)) if has_room else None
            self._fitcs[alpha] = made
        return self._fitcs[alpha]

    def _excess(self, session: Session, has_noise: bool) -> float:
        """The share by which the nearest rows' deviations are too high, at the least alpha."""
        if has_noise not in self._excesses:
            alpha, near = self._alphas[0], self._near(session)
            noise = has_noise * alpha / self._weights[self._weights > 0].mean()
            self._excesses[has_noise] = session.progress.wait(
                "checking the nearest rows", partial(near.excess, alpha, noise)
            )
        return self._excesses[has_noise]

    def _near(self, session: Session) -> NearestRows:
        if self._nearest is None:
            X, memory = self._rows, session.resources().driver_memory
            needed = len(X) * (NEAREST_ROW_BYTES + 24 * min(X.shape[1], 48)) + X.nbytes * (not X.in_memory)
            if needed > USABLE * memory:
                raise refusal(f"Finding the nearest of {len(X):,} rows", needed, memory)
            session.progress.report("finding the nearest rows")
            engine = engine_for(self._fit.kernel, math.inf if len(X) > QUICK_ROWS else 0)
            self._nearest = NearestRows(
                engine, X if X.in_memory else X.load(), self._weights, self._fit_intercept
            )
        return self._nearest

    @cached_property
    def _iterative(self) -> IterativeProcess:
        return IterativeProcess(self._fit.kernel, self._rows, self._weights, self._fit_intercept)

    @property
    def _rows(self) -> Rows:
        if self._record.rows is None:
            raise InputError(
                "A standard deviation needs the training rows, which a saved linear model does not keep. "
                'Ask for it before saving, or fit with route="primal".'
            )
        return self._record.rows
