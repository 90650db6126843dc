"""The one driver of both Vecchia preconditioners: sparse inverse Cholesky factors of S K S + αI.

There is a factor for each pair of weights and penalty. It is cut into parts, which workers build, keep and apply.
`block_vecchia` and `tree_vecchia` say what a part is, and how the parts are applied.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from bigkrr.arrays import Indices, Matrix, Vector, as_view
from bigkrr.errors import BudgetError
from bigkrr.runtime.rounds import Runtime, unique_name
from bigkrr.runtime.worker_cache import ChunkDirectory, WorkerCache
from bigkrr.solvers.newton import SoftmaxSystem
from bigkrr.solvers.system import Preconditioner, RidgeSystem, System
from bigkrr.solvers.vectors import LOCAL, Vectors, VectorSpace, dots, zeros_like
from bigkrr.storage.chunks import ChunkStore

FORMAT = {"format": "Vecchia factor", "version": 1}
LEAST_PENALTY = 1e-30  # Of the largest weight. It keeps the factor inside float32's range.

ByPart = dict[tuple[str, int], Matrix]  # By a factor's name and a part's number.
Stage = tuple[float, float]  # For the progress: the fraction of all the work before a factor, and its own.


@dataclass
class VecchiaFactor:
    """The driver's record of one factor. The workers know their parts by `name`."""

    name: str
    roots: Vector  # Of the weights.
    alpha: float
    top: Any = None  # What couples the parts.


class VecchiaFactors(ABC):
    """Builds the factors that each system needs. A subclass builds again whatever the workers lose of them."""

    space: VectorSpace = LOCAL  # Of the vectors that `solve` takes.
    width: int  # The entries in a row of a factor.
    is_low_precision: bool
    _peak: float  # The largest k(x, x).

    def __init__(self, runtime: Runtime) -> None:
        runtime.progress.report("preconditioning")
        self._runtime = runtime
        self._built: dict[str, VecchiaFactor] = {}

    def for_system(self, system: System) -> Preconditioner:
        """The system's preconditioner. Factors that only earlier systems needed are freed."""
        if isinstance(system, SoftmaxSystem):
            return _ByClass(self, system)
        assert isinstance(system, RidgeSystem)
        return _ByColumn(self, system)

    def factors_for(self, wanted: list[tuple[Vector, float]]) -> list[VecchiaFactor]:
        """A factor for each pair of roots and penalty. Equal ones are used again, and the rest freed."""
        factors = []
        for roots, alpha in wanted:
            alpha = max(alpha, LEAST_PENALTY * self._peak * roots.max() ** 2)
            equal = (
                old for old in self._built.values() if old.alpha == alpha and np.array_equal(old.roots, roots)
            )
            factors.append(next(equal, None) or VecchiaFactor(unique_name("vecchia"), roots, alpha))
        self._free(self._built.keys() - {factor.name for factor in factors})
        new = [factor for factor in factors if factor.name not in self._built]
        for done, factor in enumerate(new):
            self._built[factor.name] = factor
            self._build(factor, (done / len(new), 1 / len(new)))
        return factors

    def solve_columns(self, factors: list[VecchiaFactor], kinds: Indices, R: Vectors) -> Vectors:
        """`solve`, with the factor `factors[kinds[j]]` for column j."""
        used = np.unique(kinds).tolist()
        if len(used) == 1:
            return self.solve([(factors[used[0]], R)])[0]
        solved = self.solve([(factors[kind], R[:, kinds == kind]) for kind in used])
        joined = zeros_like(R)
        for kind, Z in zip(used, solved, strict=True):
            joined[:, kinds == kind] = Z
        return joined

    def close(self) -> None:
        self._free(set(self._built))

    @abstractmethod
    def solve(self, problems: list[tuple[VecchiaFactor, Vectors]]) -> list[Vectors]:
        """About (S K S + αI)⁻¹ R for each factor and R."""

    @abstractmethod
    def _build(self, factor: VecchiaFactor, stage: Stage) -> None:
        """Have the workers make the factor's parts, and set its `top`."""

    def _free(self, names: set[str]) -> None:
        if names:
            self._runtime.forget(*names)
            self._built = {name: factor for name, factor in self._built.items() if name not in names}


class _ByColumn:
    """The preconditioner of a ridge system, whose columns share a factor if they share weights and penalty."""

    def __init__(self, factors: VecchiaFactors, system: RidgeSystem) -> None:
        self.rank, self._factors, self._has_intercept = factors.width, factors, system.fit_intercept
        self.is_low_precision = factors.is_low_precision
        pairs, self._kinds = np.unique(
            np.column_stack([system.groups, system.alphas]), axis=0, return_inverse=True
        )
        self._own = factors.factors_for(
            [(system.roots[:, int(group)], float(alpha)) for group, alpha in pairs]
        )
        self._constants: list[tuple[Vectors, Vectors]] = []  # For each factor, √w and its solution.

    def apply(self, R: Vectors, columns: Indices) -> Vectors:
        return self._factors.space.apply(partial(self._apply, self._kinds[columns]), R)

    def _apply(self, kinds: Indices, R: Vectors) -> Vectors:
        factors = self._factors
        if not self._has_intercept:
            return factors.solve_columns(self._own, kinds, R)
        if not (self._constants and factors.space.holds(self._constants[0][0])):
            roots = [factors.space.scatter(one.roots[:, None]) for one in self._own]
            solved = factors.solve(list(zip(self._own, roots, strict=True)))
            self._constants = list(zip(roots, solved, strict=True))
        corrections = []
        for kind in np.unique(kinds).tolist():
            root, constant = self._constants[kind]
            chosen = as_view(np.flatnonzero(kinds == kind), len(kinds))
            part = R[:, chosen]
            corrections.append(
                (kind, chosen, dots((constant, part), (constant, root), (root, part), (root, root)))
            )
        Z = factors.solve_columns(self._own, kinds, R)
        for kind, chosen, (across, length, along, square) in corrections:
            # The inverse among the vectors orthogonal to √w. Along it, the system is α.
            root, constant = self._constants[kind]
            Z[:, chosen] -= constant * (across / length)
            Z[:, chosen] += root * (along / (self._own[kind].alpha * square))
        return Z


class _ByClass:
    """The preconditioner of a softmax system: each class alone, with weights w p.

    The system is just α along each row's √p, and along the intercepts.
    """

    def __init__(self, factors: VecchiaFactors, system: SoftmaxSystem) -> None:
        self.rank, self._factors, self._system = factors.width, factors, system
        self._own = factors.factors_for(
            [(roots, float(system.alphas[0])) for roots in system.hessian.roots.T]
        )
        self._idle, self.is_low_precision = np.sqrt(system.hessian.curvature), factors.is_low_precision

    def apply(self, R: Matrix, columns: Indices) -> Matrix:
        whole = R.reshape(self._idle.shape)
        curved = self._curved(whole)
        solve = partial(self._factors.solve_columns, self._own, np.arange(len(self._own)))
        solved = self._factors.space.apply(solve, curved)
        return (self._curved(solved) + (whole - curved) / self._system.alphas[0]).reshape(R.shape)

    def _curved(self, U: Matrix) -> Matrix:
        return self._system._project(U - self._idle * (self._idle * U).sum(axis=1, keepdims=True))


def frozen(array: Matrix) -> Matrix:
    """A read-only view, as would come from a store or a socket: numba compiles again for each writability."""
    view = array.view()
    view.flags.writeable = False
    return view


def hold(cache: WorkerCache, name: str, index: int, arrays: list[Matrix]) -> list[Matrix]:
    """Keep a part's arrays on this worker: in its memory while that lasts, and then on its disk."""
    arrays = [frozen(array) for array in arrays]
    size = sum(array.nbytes for array in arrays)
    if cache.keep(name, index, arrays, size):
        return arrays
    if not cache.reserve_disk(name, size):
        raise BudgetError(
            "The preconditioner fits neither in a worker's memory nor on its disk. "
            "Raise memory_limit or disk_limit, or add workers."
        )
    stores = []
    for number, array in enumerate(arrays):
        folder = ChunkDirectory(f"{name}/{index}-{number}").at(cache)
        stores.append(ChunkStore(folder, array.shape, array.shape, array.dtype, FORMAT))
        stores[-1].create()
        stores[-1].write(0, 0, array)
    cache.notes(name)[index] = stores
    return arrays


def held(cache: WorkerCache, name: str, index: int) -> list[Matrix] | None:
    """The arrays of a part that this worker holds; `None` if it lacks any."""
    arrays = cache.notes(name).get(index)
    if arrays is None or not isinstance(arrays[0], ChunkStore):
        return arrays
    arrays = [store.read(0, 0, verify=False) for store in arrays]
    return None if any(array is None for array in arrays) else arrays
