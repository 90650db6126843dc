"""The primal route for the squared loss: one pass that summarises the rows, then a small system."""

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

import numpy as np
from scipy import sparse

from bigkrr.arrays import Block, Matrix, Vector, column_norms, dense, spans
from bigkrr.kernels.engine import finite
from bigkrr.kernels.features import FeatureMap, feature_map
from bigkrr.kernels.kernel import Kernel
from bigkrr.model.bases import FeatureBasis
from bigkrr.model.function import Fit, Record
from bigkrr.planning.problem import Problem
from bigkrr.routes.route import Route
from bigkrr.rows.conversion import as_rows
from bigkrr.rows.guarding import Runs, TrainingData, checksum
from bigkrr.rows.sources import MemoryRows, Rows
from bigkrr.rows.views import Submatrix, column_batches
from bigkrr.runtime.blas import blas_for
from bigkrr.runtime.rounds import stream
from bigkrr.runtime.worker_cache import WorkerCache
from bigkrr.solvers.least_squares import QR_ROWS, NormalEquations, RFactor, as_square
from bigkrr.solvers.solution import Solution, stop_reason

SUMMARY_SIDE = 1024  # A larger summary of the rows would dwarf the rest of the model.
SHIFT_ROWS = 1000
TARGET_BYTES = 8_000_000  # In one block.
SHARED_PRODUCTS = 2e8  # Fewer take less time than starting the threads.
SPARSE_SHARE = 0.05  # Sparser rows than this are multiplied as they are.
ROWS_A_FEATURE = 1.25  # With fewer, a sample is ill-conditioned where all the rows are not.

Summaries = type[NormalEquations] | type[RFactor]


@dataclass(frozen=True)
class Design:
    """How rows become A = √W [1, φ(X) − shift, Y − shift]. Without an intercept there is no shift and no 1."""

    features: FeatureMap
    shift: Vector | None  # Near the means, so that they do not drown the variation.

    @classmethod
    def of(cls, rows: Rows, Y: Rows, features: FeatureMap, fit_intercept: bool) -> "Design":
        if not fit_intercept:
            return cls(features, None)
        first = slice(0, min(SHIFT_ROWS, features.rows_at_once))
        X = features(rows.read(first))
        # Medians are values of the data, so a constant column becomes exactly zero, and integers stay exact.
        centre = np.zeros(X.shape[1]) if sparse.issparse(X) else middle(X)
        return cls(features, np.concatenate([centre, middle(dense(Y.read(first)))]))

    @property
    def size(self) -> int:
        """The number of unknowns."""
        return self.features.width + (self.shift is not None)

    def changes_nothing(self, X: Block, Y: Block) -> bool:
        """Whether A is these blocks side by side, and narrow enough for a copy to be a good part of the work."""
        is_plain = self.shift is None and type(self.features) is FeatureMap and self.size <= SUMMARY_SIDE
        return is_plain and all(type(block) is np.ndarray and block.dtype == np.float64 for block in (X, Y))

    def matrices(self, X: Block, Y: Block, weights: Matrix | None, kind: Summaries) -> Iterator[Block]:
        """Yield A a few rows at a time, as suits this kind of summary."""
        first, width = int(self.shift is not None), self.features.width
        is_thin = sparse.issparse(X) and X.nnz < SPARSE_SHARE * X.shape[0] * X.shape[1]
        keep_sparse = kind is NormalEquations and is_thin and type(self.features) is FeatureMap
        step = max(self.features.rows_at_once, width, QR_ROWS if kind is RFactor else 1)
        for span in spans(X.shape[0], X.shape[0] if keep_sparse else step):
            targets = dense(Y[span]) - (0.0 if self.shift is None else self.shift[width:])
            roots = None if weights is None else np.sqrt(weights[span], dtype=np.float64)
            if keep_sparse:
                A = sparse.hstack(
                    [np.ones((len(targets), first)), X, targets], format="csr", dtype=np.float64
                )
                yield A if roots is None else sparse.csr_array(A.multiply(roots))
                continue
            A = np.empty((len(targets), first + width + targets.shape[1]))
            A[:, :first], A[:, first + width :] = 1, targets
            with np.errstate(over="ignore", invalid="ignore"):  # The summary is checked.
                values = dense(self.features(X[span]))
            if self.shift is None:
                A[:, :width] = values
            else:
                np.subtract(values, self.shift[:width], out=A[:, 1 : 1 + width])
            if roots is not None:
                A *= roots
            yield A


@dataclass(frozen=True)
class Summary:
    """AᵀA, or R of A = QR, for A = √W [1, φ(X) − shift, Y − shift]. Without an intercept: no shift, and no 1.

    What it holds between one target and another has no meaning.
    """

    matrix: Matrix
    is_triangle: bool
    shift: Vector | None
    runs: Runs

    @classmethod
    def of(cls, fit: Fit) -> "Summary | None":
        """The summary in a fit's record. `None` if it was too large to keep, or the fit is not a primal one."""
        arrays = fit.record.arrays
        if fit.report.route != "primal" or "summary" not in arrays:
            return None
        return cls(arrays["summary"], fit.report.solver == "qr", arrays.get("shift"), fit.record.runs)


@dataclass(frozen=True)
class PrimalSystem:
    """Targets and penalties, with how the rows become a least-squares problem."""

    Y: Rows
    alphas: Vector
    design: Design
    summary: NormalEquations | RFactor | None = None  # If a pass has been made already.
    runs: Runs = ()


@dataclass(frozen=True, kw_only=True)
class PrimalSolution(Solution):
    system: PrimalSystem  # With the summary that was solved.


class PrimalRoute(Route):
    """Solves ridge regression on explicit features from a summary of the rows."""

    def system(self, Y: Rows, alphas: Vector) -> PrimalSystem:
        features = feature_map(self.kernel, self.data.X.shape[1])
        assert features is not None
        return PrimalSystem(Y, alphas, Design.of(self.data.X, Y, features, self.data.fit_intercept))

    def fit_targets(self, Y: Rows, alphas: Vector, width: int, start: Fit | None = None) -> Fit:
        if len(alphas) <= width:
            return self.fit(self._continued(self.system(Y, alphas), start), Y.is_vector)
        parts = [self.fit(self.system(own, alphas[span]), False) for span, own in column_batches(Y, width)]
        by_target = ("coefficients", "intercept", "rkhs_norm", "alphas")
        joined: dict[str, Any] = {
            name: np.hstack([getattr(part, name) for part in parts]) for name in by_target
        }
        worst = max(parts, key=lambda part: (part.report.stop != "tolerance", part.report.residual))
        report = replace(worst.report, seconds=self._session.seconds())
        record = Record(None, training=TrainingData(self.data.X, self.data.weight_rows, Y))
        return replace(worst, **joined, report=report, record=record)

    def solve(self, system: PrimalSystem) -> PrimalSolution:
        """Solve by the normal equations, or by QR where those would lose digits."""
        system = system if system.summary else self._summarised(system, "summing the rows", NormalEquations)
        while True:
            assert system.summary is not None
            with blas_for(system.design.features.width):
                if found := system.summary.solve(system.alphas, self.data.fit_intercept):
                    stop = stop_reason(found.stop, found.residual, found.floor, self.tol)
                    return PrimalSolution(**vars(replace(found, stop=stop)), system=system)
            system = self._summarised(system, "factorising the rows, to keep their digits", RFactor)

    def to_fit(self, solution: PrimalSolution) -> Fit:
        coef, intercept, summary = solution.coefficients, solution.intercept, solution.system.summary
        features, shift = solution.system.design.features, solution.system.design.shift
        assert summary is not None
        if shift is not None:
            intercept = intercept + shift[len(coef) :] - shift[: len(coef)] @ coef
        report, runs = self._report(solution, summary.name), solution.system.runs
        training = TrainingData(self.data.X, self.data.weight_rows, solution.system.Y, runs)
        record = Record(None, training=training)
        if len(coef) + len(intercept) <= SUMMARY_SIDE:
            arrays = {"summary": as_square(summary)} | ({} if shift is None else {"shift": shift})
            record = replace(record, arrays=arrays, runs=runs)
        unshifted = replace(solution, intercept=intercept)
        return self._fit_of(unshifted, FeatureBasis(features), column_norms(coef), report, record)

    def sum_over_rows(
        self,
        phase: str,
        columns: Sequence[Rows],
        task: Callable[..., Any],
        design: Design,
        kind: Summaries,
        add: Any,
    ) -> Any:
        """One pass over blocks of X, the weights, the targets and any further `columns`."""
        sources = self.data.X, self.data.weight_rows, *columns
        block_rows = self._block_rows(columns[0], design, kind)
        return self._sum(phase, sources, block_rows, task, (design, kind), add)

    def _sum(self, phase: str, sources: Any, block_rows: int, task: Any, arguments: Any, add: Any) -> Any:
        threads = self.plan.busy_threads
        return reduce(
            add, stream(self.runtime, phase, sources, block_rows, task, arguments, add, threads=threads)
        )

    def _block_rows(self, Y: Rows, design: Design, kind: Summaries) -> int:
        X = self.data.X
        rows = min(X.block_rows(), max(TARGET_BYTES // Y.row_bytes, 1))
        if not X.in_memory or (kind is NormalEquations and len(X) * design.size**2 < SHARED_PRODUCTS):
            return rows
        # BLAS's threads gain little in QR and nothing in making features, so each of ours gets as many blocks.
        n_blocks = math.ceil(len(X) / rows / self.plan.threads) * self.plan.threads
        return min(rows, max(math.ceil(len(X) / n_blocks), 4 * design.size, 2 * QR_ROWS))

    def _summarised(self, system: PrimalSystem, phase: str, kind: Summaries, first: int = 0) -> PrimalSystem:
        """The system with the summary of the rows from `first` on."""
        X, weights, Y = self.data.X, self.data.weight_rows, system.Y
        block_rows = self._block_rows(Y, system.design, kind)
        sources: Sequence[Rows | None] = [
            rows and Submatrix(rows, slice(first, None)) for rows in (X, weights, Y)
        ]
        if not first:  # A NaN shows in the sums, which saves a pass over each block.
            sources = (
                Submatrix(X, checked=False) if kind is NormalEquations and type(X) is MemoryRows else X,
                weights,
                Y,
            )
        summary, total = self._sum(phase, sources, block_rows, _summarise, (system.design, kind), _added)
        for span in () if np.isfinite(summary.matrix).all() else X.spans():
            X.read(span)  # Raises, with the place.
        finite(summary.matrix)
        finite(summary.rest)
        return replace(system, summary=summary, runs=((len(system.Y) - first, block_rows, total),))

    def _continued(self, system: PrimalSystem, start: Fit | None) -> PrimalSystem:
        """The system with an earlier fit's summary, if checksums show that its data still come first."""
        kept = None if start is None else Summary.of(start)
        if start is None or kept is None or not kept.runs or start.kernel != self.kernel:
            return system
        design, first = replace(system.design, shift=kept.shift), 0
        is_alike = (design.size, len(start.alphas)) == (system.design.size, len(system.alphas))
        is_alike &= start.basis.n_features == self.data.X.shape[1]
        if not is_alike or sum(run[0] for run in kept.runs) > len(system.Y):
            return system
        for count, block_rows, total in kept.runs:
            span, first = slice(first, first + count), first + count
            sources = [
                rows and Submatrix(rows, span, checked=False)
                for rows in (self.data.X, self.data.weight_rows, system.Y)
            ]
            if total != self._sum("comparing the rows", sources, block_rows, _sum_up, (), operator.add):
                return system
        kind = RFactor if kept.is_triangle else NormalEquations
        system = replace(
            system, design=design, summary=kind.of_square(kept.matrix, design.size), runs=kept.runs
        )
        if first == len(system.Y):
            return system
        new: Any = self._summarised(system, "summing the new rows", kind, first)
        return replace(system, summary=new.summary + system.summary, runs=kept.runs + new.runs)


def _summarise(
    cache: WorkerCache, blocks: Iterator[list[Any]], design: Design, kind: Summaries
) -> tuple[Any, int]:
    summary: Any = None
    total = 0
    for X, weights, Y in blocks:
        total += checksum([X, weights, Y])
        with np.errstate(over="ignore", invalid="ignore"):  # The summary is checked.
            if kind is NormalEquations and weights is None and design.changes_nothing(X, Y):
                part = NormalEquations.of_parts(X, Y)
                summary = part if summary is None else summary + part
                continue
            for A in design.matrices(X, Y, weights, kind):
                summary = kind.of(A, design.size) if summary is None else summary.including(A)
    return summary, total


def _sum_up(cache: WorkerCache, blocks: Iterator[list[Any]]) -> int:
    return sum(map(checksum, blocks))


def _added(one: tuple[Any, int], other: tuple[Any, int]) -> tuple[Any, int]:
    return one[0] + other[0], one[1] + other[1]


def middle(X: Matrix) -> Vector:
    """The median of each column, on about 64 rows. It is a value of the data."""
    return np.quantile(X[:: 1 + len(X) // 64], 0.5, axis=0, method="lower").astype(np.float64)


def may_need_qr(problem: Problem, kernel: Kernel, sample: Block, fit_intercept: bool) -> bool:
    """Whether a fit will need its QR pass, as far as a sample shows. It only informs the expected time."""
    features, count = feature_map(kernel, problem.n_features), sample.shape[0]
    if features is None or count < ROWS_A_FEATURE * features.width:
        return False
    Y = np.zeros((count, 1))
    design = Design.of(as_rows(sample), as_rows(Y), features, fit_intercept)
    parts = (NormalEquations.of(A, design.size) for A in design.matrices(sample, Y, None, NormalEquations))
    alpha = problem.alpha * count / (problem.n_samples * problem.mean_weight)
    return reduce(operator.add, parts).solve(np.array([alpha]), fit_intercept) is None
