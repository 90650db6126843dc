"""Explicit features φ, with k(x, z) = φ(x)·φ(z), for the kernels that have few."""

import math
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations_with_replacement

import numpy as np

from bigkrr.arrays import Block, Indices, Matrix, Vector, dense
from bigkrr.kernels import metrics
from bigkrr.kernels.builtin import Linear, Polynomial
from bigkrr.kernels.kernel import Kernel

CACHED_ENTRIES = 100_000
LEAST_ROWS = 512


@dataclass(frozen=True)
class FeatureMap:
    """The features of a kernel. This base class is the identity, which serves the linear kernel."""

    n_columns: int

    @property
    def width(self) -> int:
        return self.n_columns

    @property
    def rows_at_once(self) -> int:
        """The rows to map at a time: few enough to stay in cache, and enough for BLAS to be quick."""
        return max(CACHED_ENTRIES // self.width, LEAST_ROWS)

    def __call__(self, X: Block) -> Block:
        return X

    def gradient(self, X: Matrix, coefficients: Matrix) -> Matrix:
        """The gradient of φ(x) · coefficients, as (targets, rows, columns)."""
        return np.repeat(coefficients.T[:, None], len(X), axis=1)


@dataclass(frozen=True)
class Monomials(FeatureMap):
    """The monomials of (√coef0, √γ x) of one degree, each times the root of its multinomial coefficient."""

    kernel: Polynomial

    @property
    def width(self) -> int:
        return math.comb(self._n_variables + self._degree - 1, self._degree)

    def __call__(self, X: Block) -> Matrix:
        variables, (factors, weights) = self._variables(X), self._terms
        features = np.repeat(weights[:, None], X.shape[0], axis=1)
        for factor in factors.T:
            features *= variables[factor]
        return features.T

    def gradient(self, X: Matrix, coefficients: Matrix) -> Matrix:
        variables, (factors, weights) = self._variables(X), self._terms
        G = np.zeros((coefficients.shape[1], len(X), self.n_columns))
        for place, factor in enumerate(factors.T):
            others = weights[:, None] * variables[np.delete(factors, place, axis=1)].prod(axis=1)
            for column in range(self.n_columns):
                G[..., column] += coefficients[factor == column].T @ others[factor == column]
        return G * np.sqrt(self.kernel.gamma)

    def _variables(self, X: Block) -> Matrix:
        variables = np.full((self._n_variables, X.shape[0]), math.sqrt(self.kernel.coef0))
        variables[: self.n_columns] = (dense(X) * np.sqrt(self.kernel.gamma)).T
        return variables

    @property
    def _degree(self) -> int:
        return int(self.kernel.degree)

    @property
    def _n_variables(self) -> int:
        return self.n_columns + (self.kernel.coef0 > 0)

    @cached_property
    def _terms(self) -> tuple[Indices, Vector]:
        terms = list(combinations_with_replacement(range(self._n_variables), self._degree))
        orderings = [
            math.factorial(self._degree) // math.prod(math.factorial(term.count(i)) for i in set(term))
            for term in terms
        ]
        return np.array(terms, np.intp), np.sqrt(np.array(orderings, float))


def feature_map(kernel: Kernel, n_columns: int) -> FeatureMap | None:
    """The kernel's features, or `None` if it has no finite set of real ones."""
    if type(kernel) is Linear:
        return FeatureMap(n_columns)
    if type(kernel) is Polynomial and kernel.positive_definite:
        metrics.require_columns(kernel.formula, n_columns)
        return Monomials(n_columns, kernel)
    return None
