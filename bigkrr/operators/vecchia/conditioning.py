"""The Vecchia preconditioner of each kind of system."""

from collections.abc import Sequence

import numpy as np

from bigkrr.arrays import Indices, Matrix, Vector
from bigkrr.kernels.radial import Term
from bigkrr.operators.vecchia.factors import Factors
from bigkrr.operators.vecchia.sizing import (
    apply_seconds,
    build_seconds,
    driver_bytes,
    expected_iterations,
    kept_bytes,
    task_bytes,
)
from bigkrr.runtime.calls import Runtime
from bigkrr.solvers.interfaces import Preconditioner
from bigkrr.solvers.softmax import SoftmaxSystem
from bigkrr.solvers.system import RidgeSystem, System

__all__ = [
    "Vecchia",
    "apply_seconds",
    "build_seconds",
    "driver_bytes",
    "expected_iterations",
    "kept_bytes",
    "task_bytes",
]


class Vecchia:
    """`order` lists the rows along a space-filling curve. Nothing is random, so `seed` changes nothing."""

    def __init__(
        self, runtime: Runtime, points: Matrix, terms: Sequence[Term], order: Indices, seed: int = 0
    ) -> None:
        runtime.progress.report("preconditioning")
        self._factors = Factors(runtime, points, terms, order)

    def for_system(self, system: System) -> Preconditioner:
        """It frees what only earlier systems needed, which their preconditioners would have to make again."""
        if isinstance(system, SoftmaxSystem):
            return _ByClass(self._factors, system)
        assert isinstance(system, RidgeSystem)
        return _ByColumn(self._factors, system)

    def close(self) -> None:
        self._factors.close()


class _ByColumn:
    is_rough = False

    def __init__(self, factors: Factors, system: RidgeSystem) -> None:
        self.rank, self._factors, self._has_intercept = factors.width, factors, system.fit_intercept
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

    is_rough = False

    def __init__(self, factors: Factors, system: SoftmaxSystem) -> None:
        self.rank, self._factors, self._system = factors.width, factors, system
        self._own = factors.only([(roots, float(system.alphas[0])) for roots in system.hessian.roots.T])
        self._idle = np.sqrt(system.hessian.curvature)

    def apply(self, R: Matrix, columns: Indices) -> Matrix:
        whole = R.reshape(self._idle.shape)
        curved = self._curved(whole)
        solved = self._factors.solve([(factor, curved[:, [one]]) for one, factor in enumerate(self._own)])
        return (self._curved(np.hstack(solved)) + (whole - curved) / self._system.alphas[0]).reshape(R.shape)

    def _curved(self, U: Matrix) -> Matrix:
        return self._system._project(U - self._idle * (self._idle * U).sum(axis=1, keepdims=True))
