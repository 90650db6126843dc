"""The primal route: one streamed pass that summarises the rows, then a small system."""

import operator
from collections.abc import Iterator
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np
from scipy import sparse

from bigkrr.arrays import Block, Matrix, Vector, spans
from bigkrr.data.dataset import Dataset
from bigkrr.errors import InputError
from bigkrr.kernels.features import FeatureMap
from bigkrr.kernels.metrics import dense
from bigkrr.operators.tiles.tiled import NOT_FINITE
from bigkrr.runtime.blas import blas_for
from bigkrr.runtime.calls import Runtime
from bigkrr.runtime.passes import stream
from bigkrr.runtime.site import Site
from bigkrr.solvers.least_squares import PrimalSolution, Products, Triangle

SHIFT_ROWS = 1000
SPARSE_SHARE = 0.05  # Sparser rows than this are multiplied as they are.


@dataclass(frozen=True)
class Design:
    """How rows become A = √W [1, φ(X) − shift, Y − shift]. Without an intercept there is no shift and no 1."""

    features: FeatureMap
    shift: Vector | None  # Near the means, so that they do not drown the variation.

    @classmethod
    def of(cls, dataset: Dataset, features: FeatureMap, fit_intercept: bool) -> "Design":
        if not fit_intercept:
            return cls(features, None)
        first = slice(0, min(SHIFT_ROWS, features.rows_at_once))
        X = features(dataset.X.read(first))
        # Medians are values of the data, so a constant column becomes exactly zero, and integers stay exact.
        centre = np.zeros(X.shape[1]) if sparse.issparse(X) else _middle(X)
        return cls(features, np.concatenate([centre, _middle(dataset.read_targets(first))]))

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

    def split(self, solution: PrimalSolution) -> tuple[Matrix, Vector]:
        """The coefficients and the intercept, for the rows as the user has them."""
        if self.shift is None:
            return solution.coefficients, np.zeros(solution.coefficients.shape[1])
        offset, coef = solution.coefficients[0], solution.coefficients[1:]
        return coef, offset + self.shift[len(coef) :] - self.shift[: len(coef)] @ coef


def solve_primal(
    runtime: Runtime, dataset: Dataset, design: Design, alphas: Vector
) -> tuple[PrimalSolution, str]:
    """The solution, and the name of the factorisation that it took."""

    def solve_by(kind: type[Products] | type[Triangle]) -> Any:
        summary = summarise(runtime, dataset, design, kind)
        with blas_for(design.features.width):
            return summary.solve(alphas, design.shift is not None)

    solution = solve_by(Products)
    return (solution, "cholesky") if solution else (solve_by(Triangle), "qr")


def summarise(
    runtime: Runtime, dataset: Dataset, design: Design, kind: type[Products] | type[Triangle]
) -> Any:
    phase = "summing the rows" if kind is Products else "factorising the rows, to keep their digits"
    block_rows = min(dataset.X.block_rows(), max(4_000_000 // dataset.Y.row_bytes, 1))
    sources = dataset.X, dataset.Y, dataset.weights
    summary = reduce(
        operator.add, stream(runtime, phase, sources, block_rows, _summarise, (design, kind), operator.add)
    )
    if not np.isfinite(summary.matrix).all():
        raise InputError(NOT_FINITE)
    return summary


def _summarise(
    site: Site, blocks: Iterator[list[Any]], design: Design, kind: type[Products] | type[Triangle]
) -> Any:
    summary = None
    for X, Y, weights in blocks:
        for A in design.matrices(X, Y, weights, kind is Products, least_rows=design.features.width):
            summary = kind.of(A) if summary is None else summary.including(A)
    return summary


def _middle(X: Matrix) -> Vector:
    return np.quantile(X[:: 1 + len(X) // 64], 0.5, axis=0, method="lower").astype(np.float64)
