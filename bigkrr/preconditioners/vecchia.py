"""The preconditioner of each kind of system, from approximate inverses of S K S + αI."""

from typing import Any, Protocol

import numpy as np

from bigkrr.arrays import Indices, Matrix, Vector
from bigkrr.solvers.hessians import SoftmaxSystem
from bigkrr.solvers.interfaces import Preconditioner
from bigkrr.solvers.system import RidgeSystem, System


class Inverter(Protocol):
    """Its factors have the `roots` of their weights, and the `alpha` that they were made for."""

    width: int
    is_rough: bool

    def only(self, wanted: list[tuple[Vector, float]]) -> list[Any]:
        """A factor for each pair of roots and penalty. Equal ones are used again, and the rest freed."""

    def solve(self, problems: list[tuple[Any, Matrix]]) -> list[Matrix]:
        """About (S K S + αI)⁻¹ R for each factor and R."""


def from_inverses(factors: Inverter, system: System) -> Preconditioner:
    """It frees what only earlier systems needed, which their preconditioners would have to make again."""
    if isinstance(system, SoftmaxSystem):
        return _ByClass(factors, system)
    assert isinstance(system, RidgeSystem)
    return _ByColumn(factors, system)


class _ByColumn:
    def __init__(self, factors: Inverter, system: RidgeSystem) -> None:
        self.rank, self._factors, self._has_intercept = factors.width, factors, system.fit_intercept
        self.is_rough = factors.is_rough
        pairs, self._kinds = np.unique(
            np.column_stack([system.groups, system.alphas]), axis=0, return_inverse=True
        )
        self._own = factors.only([(system.roots[:, int(group)], float(alpha)) for group, alpha in pairs])
        self._constants: list[Vector] = []
        if system.fit_intercept:
            self._constants = [
                Z[:, 0] for Z in factors.solve([(one, one.roots[:, None]) for one in self._own])
            ]

    def apply(self, R: Matrix, columns: Indices) -> Matrix:
        kinds = self._kinds[columns]
        used = np.unique(kinds).tolist()
        parts = [R] if len(used) == 1 else [R[:, kinds == kind] for kind in used]
        solved = self._factors.solve(
            [(self._own[kind], part) for kind, part in zip(used, parts, strict=True)]
        )
        for kind, part, Z in zip(used, parts, solved, strict=True) if self._has_intercept else ():
            # The inverse among the vectors orthogonal to √w. Along it, the system is α.
            factor, constant = self._own[kind], self._constants[kind]
            roots = factor.roots
            Z -= np.outer(constant, constant @ part / (constant @ roots))
            Z += np.outer(roots, roots @ part / (factor.alpha * (roots @ roots)))
        if len(used) == 1:
            return solved[0]
        joined = np.empty(R.shape)
        for kind, Z in zip(used, solved, strict=True):
            joined[:, kinds == kind] = Z
        return joined


class _ByClass:
    """Each class alone, with weights w p. The system is just α along each row's √p, and along the intercepts."""

    def __init__(self, factors: Inverter, system: SoftmaxSystem) -> None:
        self.rank, self._factors, self._system = factors.width, factors, system
        self._own = factors.only([(roots, float(system.alphas[0])) for roots in system.hessian.roots.T])
        self._idle, self.is_rough = np.sqrt(system.hessian.curvature), factors.is_rough

    def apply(self, R: Matrix, columns: Indices) -> Matrix:
        whole = R.reshape(self._idle.shape)
        curved = self._curved(whole)
        solved = self._factors.solve([(factor, curved[:, [one]]) for one, factor in enumerate(self._own)])
        return (self._curved(np.hstack(solved)) + (whole - curved) / self._system.alphas[0]).reshape(R.shape)

    def _curved(self, U: Matrix) -> Matrix:
        return self._system._project(U - self._idle * (self._idle * U).sum(axis=1, keepdims=True))
