"""What the planner takes, and what it decides."""

from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple

import numpy as np

from bigkrr.arrays import Vector
from bigkrr.kernels.engine import WORTH_COMPILING
from bigkrr.kernels.geometry import Radial
from bigkrr.progress import format_bytes, format_seconds

ANY_RANK = 1 << 30


class KeptLayout(NamedTuple):
    """How an earlier run on the same rows and kernel cut and rounded its tiles."""

    tile_size: int
    dtype: str
    stored: bool


class Demand(NamedTuple):
    """What is going to be solved."""

    alphas: Vector  # One for each right side.
    n_groups: int = 1  # The sets of weights among them.
    is_dual: bool = False  # The primal route cannot serve it.
    tol: float | None = None  # In place of the settings'.
    most_rank: int = ANY_RANK
    n_classes: int = 1  # Those of a softmax, which couples its columns.
    beside: "Plan | None" = None  # That of a route that stays open meanwhile.
    further_vectors: int = 0  # That the caller keeps for each column, as Newton's method does.

    def at_once(self, width: int) -> "Demand":
        """That of a batch of the right sides, with the least penalties."""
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
    needs_qr: bool = False  # On the primal route, where only a forecast asks.
    is_builtin: bool = True
    has_geometry: bool = False  # Whether the kernel is definite, and tells which rows are near.
    positive_definite: bool = True
    rows_in_memory: bool = True
    may_read_by_columns: bool = False
    is_kept: bool = False  # Whether tiles outlast the run, in a work directory.
    disk_taken: int = 0  # Of disk_limit, by other fits: in the work directory, or open beside this one.
    kept_layout: KeptLayout | None = None
    radial: Radial | None = None  # If a tree can serve the kernel and the columns.

    @property
    def is_worth_compiling(self) -> bool:
        """For an iterative solve, whose sweeps meet each entry some ten times."""
        return 10 * self.n_samples**2 > WORTH_COMPILING


@dataclass(frozen=True)
class Rates:
    """One thread's speeds. The defaults stand in where a fit is too small to be worth measuring."""

    # One kernel entry and its product with a vector, by type.
    entry_seconds: dict[str, float] = field(default_factory=lambda: {"float64": 5e-9, "float32": 5e-9})
    fill_seconds: float = 0.0  # One float64 entry of a tile that is written out.
    flops: dict[str, float] = field(default_factory=lambda: {"float64": 3e10, "float32": 6e10})
    write_bytes: float = 1.5e9  # A second, into the page cache.
    read_bytes: float = (
        8e9  # A second, from memory. Assumed: a trial would only measure the processor's cache.
    )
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
        """Past the sample, the last slope on a log-log plot goes on."""
        x, y = np.log1p(self.ranks), np.log(np.maximum(self.variances, 1e-300))
        if rank <= self.ranks[-1] or len(x) < 2:
            return float(np.exp(np.interp(np.log1p(rank), x, y)))
        slope = min((y[-1] - y[-2]) / (x[-1] - x[-2]), 0)
        return float(np.exp(y[-1] + slope * (np.log1p(rank) - x[-1])))


@dataclass(frozen=True)
class Plan:
    """What a fit will do, and what it is expected to take."""

    route: str
    solver: str
    reason: str
    n_samples: int
    n_features: int
    workers: int
    threads: int
    seconds: float
    memory: int  # Bytes in each worker process, beyond what it held before.
    disk: int = 0  # Bytes on all the workers together.
    gram: str = "none"
    precision: str = "float64"
    tile_size: int = 0
    tiles: int = 0
    stored_tiles: int = 0
    rank: int = 0  # Expected. The factor stops growing when that no longer pays.
    max_rank: int = 0
    iterations: int = 1
    limited_by: str = "arithmetic"
    is_projection: bool = False  # For rows or machines that were only described.
    n_centres: int = 0  # Expected.
    alternative: str = ""  # What a tree would need; what centres would cost, if an exact fit is long.
    preconditioner: str = "none"  # Or "low_rank", "vecchia" or "combined".
    held_tiles: int = 0  # Of the stored ones, those that stay in memory.
    # How the solver is to work; none of this shows in the answer.
    compiled: bool = field(default=False, repr=False)
    by_columns: bool = field(default=False, repr=False)
    rank_if_indefinite: int = field(default=0, repr=False)
    columns_at_once: int = field(default=1, repr=False)
    memory_allowance: int = field(default=0, repr=False)
    disk_allowance: int = field(default=0, repr=False)
    operator: str = field(default="tiles", repr=False)
    families: Any = field(default=None, repr=False)  # Their `Shape`.
    gain: float = field(default=1.0, repr=False)  # See `TreeMatrix`.
    is_sampled: bool = field(default=False, repr=False)  # See `SampledTiles`.
    reach: float = field(default=0.0, repr=False)  # See `Engine`.
    precise_factor: bool = field(default=True, repr=False)
    typical_entries: tuple[float, float] = field(
        default=(0.0, 0.0), repr=False
    )  # See `KernelMatrix.typical`.
    next_width: Any = field(default=None, repr=False, compare=False)  # See `LowRank`.

    @property
    def tile_dtype(self) -> str:
        return "float32" if self.precision == "mixed" else "float64"

    def to_json(self) -> dict[str, Any]:
        return {item.name: getattr(self, item.name) for item in fields(self) if item.repr}

    def describe(self) -> str:
        lines = {
            "data": f"{self.n_samples:,} rows, {self.n_features:,} columns",
            "cores": f"{self.threads} in {self.workers} process{'es' * (self.workers > 1)}",
            "route": self.route,
            "solver": self.solver,
        }
        if self.route == "dual":
            stored = f", {self.stored_tiles:,} of them stored" * (self.gram == "zarr")
            stored += f", {self.held_tiles:,} in memory" * bool(self.held_tiles)
            tiles = f": {self.tiles:,} tiles of {self.tile_size:,} rows{stored}"
            lines["gram"] = self.gram + tiles * bool(self.tiles)
            lines["precision"] = self.precision
        if self.n_centres:
            lines["centres"] = f"about {self.n_centres:,}, for about {self.iterations:,} passes over the rows"
        elif self.preconditioner in ("vecchia", "combined"):
            lines["solver"] += (
                f", {self.preconditioner} preconditioner, for about {self.iterations:,} iterations"
            )
        elif self.solver in ("cg", "minres"):
            lines["rank"] = f"about {self.rank:,}, for about {self.iterations:,} iterations"
        lines["why"] = self.reason
        lines["time"] = f"about {format_seconds(self.seconds)}, limited by {self.limited_by}"
        lines["memory"] = f"{format_bytes(self.memory)} a process, beyond Python and the data already loaded"
        lines["disk"] = format_bytes(self.disk)
        if self.alternative:
            lines["or"] = self.alternative
        if self.is_projection:
            lines["note"] = (
                "This is a projection from a sample and from this machine's rates, not a measurement."
            )
        return "\n".join(f"{name:<10}{text}" for name, text in lines.items())
