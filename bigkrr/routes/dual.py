"""The dual route's solvers. One holds a kernel's tiles and factor for any number of systems."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import numpy as np

from bigkrr.arrays import Matrix
from bigkrr.kernels.engine import Engine
from bigkrr.operators.tiles.sweeping import Tiles
from bigkrr.operators.tiles.tiled import Gram
from bigkrr.operators.tiles.tiling import Tiling
from bigkrr.routes.layouts import keep_layout
from bigkrr.routes.task import Task
from bigkrr.rows.blocks import RowBlocks
from bigkrr.runtime.blas import blas_for, single_threaded_blas
from bigkrr.runtime.calls import unique_name
from bigkrr.runtime.places import Place
from bigkrr.solvers.direct import solve_directly
from bigkrr.solvers.system import DualSolution, RidgeSystem

THREADED_ROWS = 3000


class DualSolver(ABC):
    """The attributes say what has happened so far."""

    def __init__(self, task: Task, tiles: Tiles) -> None:
        self.task, self.tiles = task, tiles
        self.gram = Gram(task.session.runtime, tiles)
        self.name = task.plan.solver
        self.precision = task.plan.precision
        self.rank = 0
        self.resumed_from = 0
        self.history: list[tuple[int, float]] = []

    @abstractmethod
    def solve(
        self,
        system: RidgeSystem,
        start: Matrix | None = None,
        tol: float | None = None,
        checkpoint: bool = True,
    ) -> DualSolution:
        """Solve from the coefficients `start`. The caller judges the solution's `stop`."""

    @abstractmethod
    def multiply(self, V: Matrix) -> Matrix:
        """K @ V, in float64."""

    @abstractmethod
    def close(self) -> None: ...


class DirectSolver(DualSolver):
    _dense: Matrix | None = None

    def solve(
        self,
        system: RidgeSystem,
        start: Matrix | None = None,
        tol: float | None = None,
        checkpoint: bool = True,
    ) -> DualSolution:
        session, K = self.task.session, self.matrix()
        session.progress.report("factorising")
        tol = tol or session.settings.tol
        with blas_for(len(K)):
            solution = solve_directly(K, system, tol, self.task.kernel.positive_definite)
        self.history = [(1, float(solution.residual.max()))]
        return solution

    def multiply(self, V: Matrix) -> Matrix:
        return self.matrix() @ V

    def close(self) -> None:
        self._dense = None

    def matrix(self) -> Matrix:
        if self._dense is None:
            self._dense = self.gram.dense()
        return self._dense


def blas_for_many_solves(task: Task) -> AbstractContextManager[None]:
    """NumPy and SciPy each have a BLAS whose idle threads spin, so only large factorisations gain from them."""
    is_large = task.plan.solver == "direct" and task.plan.n_samples > THREADED_ROWS
    return nullcontext() if is_large else single_threaded_blas()


@contextmanager
def open_tiles(task: Task) -> Iterator[Tiles]:
    """Put the rows within the workers' reach, and say where their tiles are kept."""
    plan, runtime = task.plan, task.session.runtime
    name = unique_name("rows")
    place = Place(unique_name("gram"))
    if task.key is not None and (workdir := task.session.workdir) is not None:
        keep_layout(workdir / task.key, plan)
        place = Place(f"{task.key}/gram-{plan.tile_size}-{plan.tile_dtype}", workdir)
    runtime.allow(plan.memory_allowance, plan.disk_allowance)
    runtime.provide(name, RowBlocks(task.kernel_rows, plan.tile_size, plan.by_columns))
    engine = Engine(task.kernel, np.dtype(plan.tile_dtype), plan.compiled)
    try:
        yield Tiles(name, Tiling(plan.n_samples, plan.tile_size), engine, place, plan.stored_tiles)
    finally:
        runtime.forget(name, place.name)
