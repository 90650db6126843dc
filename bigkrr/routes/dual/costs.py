"""The time and the memory of an iterative solve, as functions of the low-rank preconditioner's rank."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from bigkrr.kernels.engine import Engine
from bigkrr.operators.tiles import sweeping
from bigkrr.planning.measure import USUAL_REACH
from bigkrr.planning.plan import BLAS_EFFICIENCY, DISK_BYTES, USABLE
from bigkrr.planning.problem import Problem, Rates, Spectrum
from bigkrr.preconditioners.low_rank import panels
from bigkrr.preconditioners.low_rank.pivoted_cholesky import FLOAT32_EPSILON, FLOAT32_SHARE, PivotedCholesky
from bigkrr.preconditioners.low_rank.woodbury import Woodbury
from bigkrr.preconditioners.ritz import Ritz
from bigkrr.runtime.rounds import Resources
from bigkrr.solvers.iterative import FLOAT32_GAIN
from bigkrr.solvers.krylov import ConjugateGradient, Minres

Trace = Callable[[float], float]  # Of K − F Fᵀ, by rank.

FLOAT32_LIMIT = 0.02  # float32 sweeps are used while their error is below this share of alpha.
LOOSE_TOL, SAMPLED_FROM = 1e-4, 8000
LEAST_REACH = 3.0
SLACK = 1.25  # Rates are the best of a few trials on one thread, and a round waits for its slowest task.
MAPPING_COST = 1.2  # Mapping and unmapping a tile, on top of reading it.
FIRST_PANEL = 128
WIDEST_PANEL = 512
INDEFINITE_ITERATIONS = 150
KEPT_VECTORS = 3  # For each column, solved or waiting.


def panel_width(rank: int) -> int:
    """The width of the factor's next panel. Wide ones cost hardly more iterations than single pivots do."""
    return min(max(FIRST_PANEL, rank // 2 // 64 * 64), WIDEST_PANEL)


def float32_error(problem: Problem, spectrum: Spectrum) -> float:
    """About the norm of K's float32 rounding errors, as a share of alpha."""
    entry = max(spectrum.off_diagonal, spectrum.variances[0] / math.sqrt(problem.n_samples))
    return 2 * FLOAT32_EPSILON * problem.mean_weight * entry * math.sqrt(problem.n_samples) / problem.alpha


@dataclass(frozen=True)
class Costs:
    """The seconds of each part of a solve, for one precision and one share of stored tiles."""

    problem: Problem
    resources: Resources
    rates: Rates
    spectrum: Spectrum
    tol: float
    dtype: str
    stored_share: float = 0.0
    factor_memory: int = 0  # What each worker can hold of the factor; the rest is read from disk.

    def total(self, rank: int, trace: Trace | None = None) -> float:
        """The seconds of the whole solve, with a factor of this rank."""
        solving = self.iterations(rank, trace) * self.step(rank) + self.checks
        return SLACK * (self.build + self.factor(rank) + solving)

    def expected_trace(self, rank: float) -> float:
        return self.problem.mean_weight * max(self.problem.n_samples - rank, 0) * self.spectrum.variance(rank)

    def best_rank(self, most: int, start: int = 0, trace: Trace | None = None) -> int:
        ranks = [start]
        while ranks[-1] < most:
            ranks.append(min(ranks[-1] + panel_width(ranks[-1]), most))
        return min(ranks, key=lambda rank: self.total(rank, trace))

    def iterations(self, rank: int, trace: Trace | None = None) -> float:
        """CG's bound on the iterations. The largest eigenvalue left is about twice what one more pivot removes."""
        if not self.problem.positive_definite:
            return INDEFINITE_ITERATIONS
        trace, further = trace or self.expected_trace, 1 + rank / 8
        largest = 2 * max(trace(rank) - trace(rank + further), 0) / further
        root = math.sqrt(1 + largest / self.problem.alpha) + 1e-9
        steps = math.log(1 / self.tol) / math.log1p(2 / (root - 1))
        return min(0.5 + steps, 2.0 * self.problem.n_samples)

    def bottleneck(self, rank: int) -> str:
        iterations = self.iterations(rank)
        is_disk_bound = self.is_past_cache and self.stored_share * self.stored_sweep > self.sweep / 2
        shares = {
            "the disk" if is_disk_bound else "arithmetic": iterations * self.sweep + self.checks + self.build,
            "the preconditioner": self.factor(rank) + iterations * self.precondition(rank),
            "traffic through the driver": iterations * self.traffic,
        }
        return max(shares, key=shares.__getitem__)

    @property
    def itemsize(self) -> int:
        return 4 if self.dtype == "float32" else 8

    def step(self, rank: int) -> float:
        return self.sweep + self.precondition(rank) + self.traffic

    @property
    def sweep(self) -> float:
        return self.stored_share * self.stored_sweep + (1 - self.stored_share) * self.computed_sweep(
            self.dtype
        )

    def computed_sweep(self, dtype: str) -> float:
        further_columns = 4 * (self._columns - 1) / self.rates.flops[dtype]
        return self._each_entry(self.rates.entry_seconds[dtype] + further_columns) + self._rereading

    @property
    def stored_sweep(self) -> float:
        itemsize = self.itemsize
        seconds = self._each_entry(
            MAPPING_COST * itemsize / self.rates.read_bytes + 4 * self._columns / self.rates.flops[self.dtype]
        )
        return max(
            seconds, self._entries * itemsize / self.resources.workers / DISK_BYTES * self.is_past_cache
        )

    @property
    def is_past_cache(self) -> bool:
        size = self.stored_share * self._entries * self.itemsize
        return size > 0.8 * self.resources.page_cache * self.resources.workers

    @property
    def build(self) -> float:
        return self._filling * self.stored_share

    @property
    def is_sampled(self) -> bool:
        """Whether exact rows are to check the residual of a loose ridge solve, in place of a float64 sweep."""
        problem = self.problem
        is_plain = problem.tol is None and not problem.further_vectors and not problem.may_read_by_columns
        is_loose = self.tol >= max(LOOSE_TOL, 4 * float32_error(problem, self.spectrum))
        return self.dtype == "float32" and is_plain and is_loose and problem.n_samples >= SAMPLED_FROM

    @property
    def reach(self) -> float:
        """The largest `Engine.reach` for which a float32 cycle, or a sampled check, has digits to spare."""
        if self.dtype == "float64":
            return 0.0
        allowed = min(FLOAT32_GAIN, self.tol / 4) if self.is_sampled else FLOAT32_GAIN
        error = max(float32_error(self.problem, self.spectrum), 4 * allowed / USUAL_REACH)
        return max(4 * allowed / error, LEAST_REACH)

    @property
    def checks(self) -> float:
        """The seconds of the float64 sweeps that recompute the residual."""
        if self.dtype == "float64" or self.is_sampled:
            return self.sweep * (1 + self.stored_share)
        gain = min(max(FLOAT32_GAIN, float32_error(self.problem, self.spectrum)), 0.5)
        return max(math.ceil(math.log(4 * self.tol) / math.log(gain)), 1) * self.computed_sweep("float64")

    def factor(self, rank: int) -> float:
        n, dtype = self.problem.n_samples, self.factor_dtype(rank)
        flops = (2 * rank + 2 * panel_width(rank)) / (BLAS_EFFICIENCY * self.rates.flops[dtype])
        entry = self._fill(dtype) + 32 / self.rates.read_bytes + flops
        on_driver = self.problem.n_systems * rank**3 / 3 / (BLAS_EFFICIENCY * self.rates.flops["float64"])
        n_panels = math.ceil(rank / panel_width(rank // 2))
        rounds = n_panels * (
            3 * self.rates.round_seconds + self._reading + self._spilled(rank) / DISK_BYTES / 2
        )
        return n * rank * entry / self.resources.threads + on_driver + rounds

    def precondition(self, rank: int) -> float:
        dtype = self.factor_dtype(rank)
        entry = (
            4 if dtype == "float32" else 8
        ) / self.rates.read_bytes + 2 * self._columns / self.rates.flops[dtype]
        on_driver = 8 * rank**2 * self.problem.n_systems / self.rates.read_bytes
        past_cache = max(self._spilled(rank) - self.resources.page_cache, 0) / DISK_BYTES
        return 2 * (self.problem.n_samples * rank * entry / self.resources.threads + past_cache) + on_driver

    def factor_dtype(self, rank: int) -> str:
        """The type of most of the factor's panels."""
        is_low_precision = (
            FLOAT32_EPSILON * self.expected_trace(rank // 4) < FLOAT32_SHARE * self.problem.alpha
        )
        return "float32" if is_low_precision and self.problem.is_builtin else "float64"

    def factor_bytes(self, rank: int) -> int:
        precise = rank if self.factor_dtype(rank) == "float64" else min(rank, FIRST_PANEL)
        return 4 * self.problem.n_samples * (rank + precise) if self.problem.positive_definite else 0

    @property
    def traffic(self) -> float:
        """The seconds of one step's three rounds: four vectors pass the driver, and two pass between workers."""
        vector = 8 * self.problem.n_samples * self._columns
        passes = 6 / self.resources.bandwidth if self.resources.is_cluster else 0
        return 3 * self.rates.round_seconds + vector * (passes + 60 / self.rates.read_bytes)

    @property
    def _columns(self) -> float:
        """The mean number of columns in a sweep. Those with larger penalties drop out early."""
        return max(self.problem.n_columns / (3 if self.problem.n_systems > 3 else 1), 1)

    @property
    def _entries(self) -> float:
        return self.problem.n_samples**2 / 2

    def _fill(self, dtype: str) -> float:
        """The seconds for one entry of a tile that is written out. A sparse or linear product is far quicker."""
        rates = self.rates
        return max(rates.fill_seconds / (3 if dtype == "float32" else 1.5), rates.entry_seconds[dtype])

    @property
    def _filling(self) -> float:
        """The seconds to compute and store all the tiles."""
        passes = 1 / self.rates.write_bytes + 3 / self.rates.read_bytes
        return self._each_entry(self._fill(self.dtype) + self.itemsize * passes) + self._rereading

    def _each_entry(self, seconds: float) -> float:
        return self._entries * seconds / self.resources.threads

    @property
    def _reading(self) -> float:
        """The seconds of one pass over rows that are not in memory."""
        problem = self.problem
        return (
            0
            if problem.rows_in_memory
            else problem.n_samples * problem.row_bytes / DISK_BYTES / self.resources.workers
        )

    @property
    def _rereading(self) -> float:
        return self._reading * (1 + self.problem.n_samples / 4096)

    def _spilled(self, rank: int) -> float:
        return max(self.factor_bytes(rank) / self.resources.workers - self.factor_memory, 0)


@dataclass(frozen=True)
class RankGrowth:
    """The rule by which the low-rank factor grows: while the measured traces say that a larger one saves time."""

    costs: Costs
    most: int | None  # `None` if the rank was given, so that it grows to that whatever it costs.

    def next_width(self, traces: list[tuple[int, float]], alpha: float) -> int:
        """The width of the next panel, or 0 if none pays."""
        costs = replace(self.costs, problem=replace(self.costs.problem, alpha=alpha))
        return (
            panel_width(traces[-1][0]) if self.most is None or _should_grow(costs, traces, self.most) else 0
        )


def _should_grow(costs: Costs, traces: list[tuple[int, float]], most: int) -> bool:
    """Whether some larger rank saves more than it costs, if the trace goes on falling as it just did."""
    rank, trace = traces[-1]
    if len(traces) < 3:
        return rank == 0 or costs.best_rank(most, rank) > rank
    earlier_rank, earlier_trace = traces[-2]
    slope = math.log(max(trace, 1e-300) / max(earlier_trace, 1e-300)) / math.log(rank / earlier_rank)
    return costs.best_rank(most, rank, lambda later: trace * (later / rank) ** slope) > rank


@dataclass(frozen=True)
class Footprint:
    """The bytes that a solve needs, as a function of the rank. With threads, the driver shares the workers' budget."""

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
        """The bytes of one worker's running tasks."""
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
