"""The memory that an iterative solve's parts say they take. With threads, the driver shares the workers' budget."""

import math
from dataclasses import dataclass

from bigkrr.kernels.engine import Engine
from bigkrr.operators.low_rank import panels
from bigkrr.operators.low_rank.pivoting import PivotedCholesky
from bigkrr.operators.tiles import sweeping
from bigkrr.planning.costs import panel_width
from bigkrr.planning.problem import Problem
from bigkrr.planning.room import USABLE
from bigkrr.preconditioners.ritz import Ritz
from bigkrr.preconditioners.woodbury import Woodbury
from bigkrr.runtime.calls import Resources
from bigkrr.solvers.krylov import ConjugateGradient, Minres

KEPT_VECTORS = 3  # For each column, solved or waiting.


@dataclass(frozen=True)
class Footprint:
    """Bytes, as a function of the preconditioner's rank."""

    problem: Problem
    resources: Resources
    solver: str
    tile_size: int
    columns: int = 1  # Solved at once.

    def driver(self, rank: int) -> int:
        problem = self.problem
        n, method = problem.n_samples, Minres if self.solver == "minres" else ConjugateGradient
        kept = (KEPT_VECTORS + problem.further_vectors) * problem.n_columns
        vectors = 8 * n * (method.VECTORS * self.columns + kept)
        if not problem.positive_definite:
            return vectors + Ritz.driver_bytes(n, rank, problem.n_systems)
        pivots = PivotedCholesky.driver_bytes(rank, min(panel_width(rank), rank), problem.row_bytes)
        return vectors + Woodbury.driver_bytes(rank, problem.n_systems) + pivots

    def tasks(self, rank: int) -> int:
        """One worker's tasks."""
        problem, size = self.problem, self.tile_size
        columns = self.columns if problem.positive_definite else max(self.columns, rank)
        sweep = sweeping.task_bytes(size, columns, self._touched(self.resources.threads))
        factoring = panels.task_bytes(size, rank, min(panel_width(rank), rank))
        rows = Engine.block_bytes(size, None if problem.may_read_by_columns else problem.row_bytes)
        return self.resources.threads_per_worker * (rows + max(sweep, factoring))

    def working(self, rank: int) -> int:
        """All that a worker's process needs, besides the rows and panels that it keeps."""
        return self.tasks(rank) + (0 if self.resources.is_cluster else self.driver(rank))

    def spare(self, rank: int) -> int:
        """What a worker has left for rows and panels; negative if it or the driver is short."""
        driver = int(USABLE * self.resources.driver_memory) - self.driver(rank)
        return driver if driver < 0 else int(USABLE * self.resources.memory) - self.working(rank)

    @property
    def sent_rows(self) -> int:
        """The rows that one worker of a cluster keeps."""
        return self._touched(self.resources.workers) * self.problem.row_bytes * self.resources.is_cluster

    def _touched(self, stretches: int) -> int:
        """The rows that one of so many stretches of the Z curve touches."""
        return int(min(2 / math.sqrt(stretches), 1) * self.problem.n_samples)
