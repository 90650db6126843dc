"""The one driver of both Vecchia preconditioners: sparse inverse Cholesky factors of S K S + αI.

There is a factor for each pair of weights and penalty. It is cut into parts, which workers build, keep and apply.
`block_vecchia` and `tree_vecchia` say what a part is, and what the driver does before and after the workers.
"""

import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from bigkrr.arrays import Indices, Matrix, Vector
from bigkrr.errors import BudgetError, StorageError
from bigkrr.runtime.rounds import Call, Runtime, Slot, unique_name
from bigkrr.runtime.worker_cache import ChunkDirectory, WorkerCache
from bigkrr.solvers.newton import SoftmaxSystem
from bigkrr.solvers.system import Preconditioner, RidgeSystem, System
from bigkrr.storage.chunks import ChunkStore

FORMAT = {"format": "Vecchia factor", "version": 1}
PARTS_A_ROUND = 8  # For each thread, while building.
LEAST_PENALTY = 1e-30  # Of the largest weight. It keeps the factor inside float32's range.
ATTEMPTS = 6

ByPart = dict[tuple[str, int], Matrix]  # By a factor's name and a part's number.
Stage = tuple[float, float]  # For the progress: the fraction of all the work before a factor, and its own.


@dataclass
class VecchiaFactor:
    """The driver's record of one factor. The workers know their parts by `name`."""

    name: str
    roots: Vector  # Of the weights.
    alpha: float
    top: Any = None  # What couples the parts, and so stays on the driver.


class VecchiaFactors(ABC):
    """Builds the factors that each system needs, and builds again whatever the workers lose of them."""

    width: int  # The entries in a row of a factor.
    is_low_precision: bool
    _peak: float  # The largest k(x, x).
    _n_parts: int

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

    def close(self) -> None:
        self._free(set(self._built))

    @abstractmethod
    def solve(self, problems: list[tuple[VecchiaFactor, Matrix]]) -> list[Matrix]:
        """About (S K S + αI)⁻¹ R for each factor and R."""

    @abstractmethod
    def _build(self, factor: VecchiaFactor, stage: Stage | None) -> None:
        """Set the factor's `top`, and make its parts with `_build_parts`."""

    @abstractmethod
    def _assign(self, slots: list[Slot]) -> Sequence[Sequence[int]]:
        """The parts of each slot."""

    def _build_parts(
        self,
        label: str,
        task: Callable[..., Any],
        arguments: tuple[Any, ...],
        inputs: Callable[[int], Any],
        stage: Stage | None,
    ) -> Any:
        """The sum of `task(cache, *arguments, source, parts)` over all the parts, whose `inputs` are in `source`."""
        source, waiting, total = unique_name("parts"), set(range(self._n_parts)), np.zeros(())
        assigned: list[list[int]] = []

        def make_calls(slots: list[Slot]) -> list[Call]:
            assigned[:] = (
                [i for i in parts if i in waiting][:PARTS_A_ROUND] for parts in self._assign(slots)
            )
            return [
                Call(slot, task, (*arguments, source, parts), [(source, i) for i in parts])
                for slot, parts in zip(slots, assigned, strict=True)
                if parts
            ]

        self._runtime.provide(source, _PartInputs(inputs))
        while waiting:
            if stage is not None:
                done = 1 - len(waiting) / self._n_parts
                self._runtime.progress.report("preconditioning", stage[0] + stage[1] * done)
            total = total + self._runtime.run(label, make_calls, operator.add)
            waiting.difference_update(*assigned)
        self._runtime.forget(source)
        return total

    def _apply_parts(
        self,
        factors: list[VecchiaFactor],
        task: Callable[..., ByPart],
        arguments: tuple[Any, ...],
        vector: Callable[[str, int], Matrix],
    ) -> ByPart:
        """Run `task(cache, *arguments, vectors)` on each part's `vector`. A task leaves out the parts that it lacks."""
        names = list(dict.fromkeys(factor.name for factor in factors))

        def make_calls(slots: list[Slot]) -> list[Call]:
            return [
                Call(slot, task, (*arguments, {(name, i): vector(name, i) for name in names for i in parts}))
                for slot, parts in zip(slots, self._assign(slots), strict=True)
                if parts
            ]

        for _ in range(ATTEMPTS):
            results = self._runtime.run("precondition", make_calls)
            found = {key: value for result in results for key, value in result.items()}
            if len(found) == len(names) * self._n_parts:
                return found
            for factor in factors:  # The workers have changed.
                self._built[factor.name] = factor
                self._build(factor, None)
        raise StorageError("The workers keep losing the preconditioner. Look at their logs and their disks.")

    def _free(self, names: set[str]) -> None:
        if names:
            self._runtime.forget(*names)
            self._built = {name: factor for name, factor in self._built.items() if name not in names}


class _PartInputs:
    """A `BlockSource` that makes each block when it is asked for."""

    is_reused = False

    def __init__(self, make: Callable[[int], Any]) -> None:
        self._make = make

    def __getitem__(self, index: int) -> Any:
        return self._make(index)

    def stamp(self) -> None:
        return None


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
        solved = self._factors.solve([(factor, curved[:, [one]]) for one, factor in enumerate(self._own)])
        return (self._curved(np.hstack(solved)) + (whole - curved) / self._system.alphas[0]).reshape(R.shape)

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
