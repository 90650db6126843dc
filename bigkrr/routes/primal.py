"""The primal route: one streamed pass that summarises the rows, then a small system."""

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
from bigkrr.model.bases import FeatureBasis
from bigkrr.model.function import Model, PrimalRecord, Summary
from bigkrr.routes.route import Route, history_of
from bigkrr.rows.sources import Rows
from bigkrr.runtime.blas import blas_for
from bigkrr.runtime.passes import stream
from bigkrr.runtime.site import Site
from bigkrr.solvers.least_squares import Products, Triangle
from bigkrr.solvers.solution import Solution, judged

SUMMARY_SIDE = 1024  # A larger summary of the rows would dwarf the rest of the model.
SHIFT_ROWS = 1000
SPARSE_SHARE = 0.05  # Sparser rows than this are multiplied as they are.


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

    def matrices(
        self, X: Block, Y: Block, weights: Matrix | None, keep_sparse: bool, least_rows: int = 1
    ) -> Iterator[Block]:
        """A, a few rows at a time."""
        first, width = int(self.shift is not None), self.features.width
        is_thin = sparse.issparse(X) and X.nnz < SPARSE_SHARE * X.shape[0] * X.shape[1]
        keep_sparse = keep_sparse and is_thin and type(self.features) is FeatureMap
        for span in spans(
            X.shape[0], X.shape[0] if keep_sparse else max(self.features.rows_at_once, least_rows)
        ):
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


Summaries = type[Products] | type[Triangle]


@dataclass(frozen=True)
class PrimalSystem:
    Y: Rows
    alphas: Vector
    design: Design
    summary: Products | Triangle | None = None  # If a pass has been made already.


@dataclass(frozen=True, kw_only=True)
class PrimalSolution(Solution):
    system: PrimalSystem  # With the summary that was solved.


class PrimalRoute(Route):
    def system(self, Y: Rows, alphas: Vector) -> PrimalSystem:
        features = feature_map(self.kernel, self.data.X.shape[1])
        assert features is not None
        return PrimalSystem(Y, alphas, Design.of(self.data.X, Y, features, self.data.fit_intercept))

    def solve(self, system: PrimalSystem) -> PrimalSolution:
        """By the normal equations, or by QR where those would lose digits."""
        summary = system.summary or self._summary(system, "summing the rows", Products)
        while True:
            with blas_for(system.design.features.width):
                if found := summary.solve(system.alphas, self.data.fit_intercept):
                    stop = judged(found.stop, found.residual, found.floor, self.tol)
                    return PrimalSolution(
                        **vars(replace(found, stop=stop)), system=replace(system, summary=summary)
                    )
            summary = self._summary(system, "factorising the rows, to keep their digits", Triangle)

    def model(self, solution: PrimalSolution) -> Model:
        coef, intercept, summary = solution.coefficients, solution.intercept, solution.system.summary
        features, shift = solution.system.design.features, solution.system.design.shift
        assert summary is not None
        if shift is not None:
            intercept = intercept + shift[len(coef) :] - shift[: len(coef)] @ coef
        is_small = len(coef) + len(intercept) <= SUMMARY_SIDE
        kept = Summary(summary.matrix, isinstance(summary, Triangle), shift) if is_small else None
        report, record = self._report(solution, summary.name), PrimalRecord(self.data.X, None, kept)
        basis, norms, history = FeatureBasis(features), column_norms(coef), history_of(solution)
        return Model(basis, coef, intercept, self.kernel, norms, solution.alphas, report, history, record)

    def sum_over_rows(
        self,
        phase: str,
        columns: Sequence[Rows],
        task: Callable[..., Any],
        arguments: tuple[Any, ...],
        add: Any,
    ) -> Any:
        """One pass over blocks of X, the weights, the targets and any further `columns`."""
        X = self.data.X
        block_rows = min(X.block_rows(), max(4_000_000 // columns[0].row_bytes, 1))
        sources = X, self.data.weight_rows, *columns
        return reduce(add, stream(self.runtime, phase, sources, block_rows, task, arguments, add))

    def _summary(self, system: PrimalSystem, phase: str, kind: Summaries) -> Products | Triangle:
        summary = self.sum_over_rows(phase, [system.Y], _summarise, (system.design, kind), operator.add)
        finite(summary.matrix)
        return summary


def _summarise(site: Site, blocks: Iterator[list[Any]], design: Design, kind: Summaries) -> Any:
    summary = None
    for X, weights, Y in blocks:
        for A in design.matrices(X, Y, weights, kind is Products, least_rows=design.features.width):
            summary = kind.of(A) if summary is None else summary.including(A)
    return summary


def middle(X: Matrix) -> Vector:
    return np.quantile(X[:: 1 + len(X) // 64], 0.5, axis=0, method="lower").astype(np.float64)
