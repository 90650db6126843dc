"""What a plan is made from: the request, the sizes of the problem, and measurements."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from bigkrr.arrays import Vector
from bigkrr.kernels.engine import WORTH_COMPILING
from bigkrr.kernels.geometry import Radial
from bigkrr.planning.plan import Plan
from bigkrr.runtime.rounds import Resources

ANY_RANK = 1 << 30


def entry_flops(n_features: int, row_bytes: int, is_builtin: bool) -> float:
    """The cost of one kernel entry, in operations of a large matrix product."""
    is_sparse = row_bytes < 4 * n_features
    return (36 + 3 * min(n_features, row_bytes // 4)) * (1 if is_builtin and not is_sparse else 10)


class KeptLayout(NamedTuple):
    """How an earlier run on the same rows and kernel cut and rounded its tiles."""

    tile_size: int
    dtype: str
    stored: bool


class Request(NamedTuple):
    """What a caller is going to solve on a route."""

    alphas: Vector  # One for each right side.
    n_groups: int = 1  # The sets of weights among them.
    route: str | None = None  # In place of the settings'.
    tol: float | None = None  # In place of the settings'.
    most_rank: int = ANY_RANK
    n_classes: int = 1  # Those of a softmax, which couples its columns.
    other_plan: Plan | None = None  # That of a route that stays open meanwhile.
    further_vectors: int = 0  # That the caller keeps for each column, as Newton's method does.

    def at_once(self, width: int) -> "Request":
        """The request for one batch of `width` right sides, with the least penalties."""
        return (
            self
            if width >= len(self.alphas)
            else self._replace(alphas=np.resize(np.unique(self.alphas), width))
        )


@dataclass(frozen=True)
class Problem:
    """A fit's sizes, and what its kernel allows."""

    n_samples: int
    n_features: int
    row_bytes: int
    n_columns: int = 1  # Right sides: targets, times penalties, times folds.
    n_systems: int = 1  # Distinct pairs of a penalty and weights.
    alpha: float = 1.0  # The least penalty.
    tol: float | None = None
    most_rank: int = ANY_RANK
    n_classes: int = 1
    further_vectors: int = 0
    mean_weight: float = 1.0
    width: int | None = None  # Explicit features, if the kernel has them.
    is_linear: bool = False
    needs_qr: bool = False  # On the primal route, where only a plan without a fit asks.
    is_builtin: bool = True
    has_geometry: bool = False  # Whether the kernel is definite, and tells which rows are near.
    positive_definite: bool = True
    rows_in_memory: bool = True
    may_read_by_columns: bool = False
    is_kept: bool = False  # Whether tiles outlast the run, in a work directory.
    disk_taken: int = 0  # Of disk_limit, by other fits: in the work directory, or open beside this one.
    kept_layout: KeptLayout | None = None
    radial: Radial | None = None  # If a tree can serve the kernel and the columns.

    def sizes_on(self, resources: Resources) -> dict[str, Any]:
        """The fields of a `Plan` that no route decides."""
        sizes = {"n_samples": self.n_samples, "n_features": self.n_features}
        return sizes | {"workers": resources.workers, "threads": resources.threads}

    @property
    def entry_flops(self) -> float:
        return entry_flops(self.n_features, self.row_bytes, self.is_builtin)

    @property
    def dual_flops(self) -> float:
        """A rough count of an exact dual fit's operations: those of ten products with K."""
        return 10 * self.n_samples**2 * (self.entry_flops + 2 * self.n_columns)

    @property
    def is_worth_compiling(self) -> bool:
        """Whether the compiled loops pay for an iterative solve, which meets each entry some ten times."""
        return 10 * self.n_samples**2 > WORTH_COMPILING


@dataclass(frozen=True)
class Rates:
    """One thread's speeds. The defaults stand in where a fit is too small to be worth measuring."""

    # One kernel entry and its product with a vector, by type.
    entry_seconds: dict[str, float] = field(default_factory=lambda: {"float64": 5e-9, "float32": 5e-9})
    fill_seconds: float = 0.0  # One float64 entry of a tile that is written out.
    flops: dict[str, float] = field(default_factory=lambda: {"float64": 3e10, "float32": 6e10})
    write_bytes: float = 1.5e9  # A second, into the page cache.
    # A second, from memory. Assumed: a trial would only measure the processor's cache.
    read_bytes: float = 8e9
    round_seconds: float = 5e-4  # The fixed cost of a round of tasks.


@dataclass(frozen=True)
class Spectrum:
    """How much of K a factor leaves unexplained, as estimated on a sample."""

    ranks: tuple[int, ...]
    variances: tuple[float, ...]  # The mean diagonal of K − F Fᵀ at each rank, beginning with 0.
    off_diagonal: float  # The root mean square of K's other entries.
    sample: Any = field(default=None, compare=False, repr=False)  # The rows that it was measured on.
    # With the L1 distance: a few sampled rows' variances given their nearest rows, and given all the sample.
    screening: tuple[Vector, Vector] | None = field(default=None, compare=False, repr=False)

    def typical_entries(self, n_rows: int) -> tuple[float, float]:
        return float(np.hypot(self.variances[0] / n_rows**0.5, self.off_diagonal)), self.variances[0]

    def variance(self, rank: float) -> float:
        """The mean diagonal of K − F Fᵀ at this rank. Past the sample, the last slope on a log-log plot goes on."""
        x, y = np.log1p(self.ranks), np.log(np.maximum(self.variances, 1e-300))
        if rank <= self.ranks[-1] or len(x) < 2:
            return float(np.exp(np.interp(np.log1p(rank), x, y)))
        slope = min((y[-1] - y[-2]) / (x[-1] - x[-2]), 0)
        return float(np.exp(y[-1] + slope * (np.log1p(rank) - x[-1])))
