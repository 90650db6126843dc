"""Where an iterative solve's memory goes. With threads, the driver's share comes out of the same budget."""

import math
from dataclasses import dataclass

from bigkrr.kernels.metrics import COLUMNS_AT_ONCE
from bigkrr.operators.low_rank.panels import PRODUCT_ROWS
from bigkrr.planning.costs import panel_width
from bigkrr.planning.problem import Problem
from bigkrr.planning.room import USABLE
from bigkrr.runtime.calls import Resources

DRIVER_VECTORS = {"cg": 18, "minres": 34}  # Alive at once for each column being solved.
KEPT_VECTORS = 4  # For each column, solved or waiting.
RITZ_VECTORS = 6  # For each Ritz pair, while they are being found.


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
        vectors = DRIVER_VECTORS[self.solver] * self.columns + KEPT_VECTORS * problem.n_columns
        if not problem.positive_definite:
            return 8 * problem.n_samples * (vectors + rank * (RITZ_VECTORS + min(problem.n_systems, 5)))
        cores = 8 * rank**2 * (2 + min(problem.n_systems, 8))
        pivots = (rank + min(panel_width(rank), rank)) * problem.row_bytes
        return 8 * problem.n_samples * vectors + cores + pivots

    def tasks(self, rank: int) -> int:
        """One worker's tasks. Tiles are counted even where they are fused away, since not every kernel's are."""
        problem, size = self.problem, self.tile_size
        row_bytes = 16 * COLUMNS_AT_ONCE if problem.may_read_by_columns else 2 * problem.row_bytes
        columns = self.columns if problem.positive_definite else max(self.columns, rank)
        sweeping = 20 * size**2 + 24 * columns * self._touched(self.resources.threads)
        joined_rows = min(max(rank, PRODUCT_ROWS), size)
        factoring = 24 * size * min(panel_width(rank), rank) + 16 * rank * (rank + joined_rows)
        return self.resources.threads_per_worker * (3 * size * row_bytes + max(sweeping, factoring))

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
