"""The plan for CG or MINRES: tile size, stored or recomputed tiles, precision and rank."""

import math
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass

from bigkrr.errors import BudgetError
from bigkrr.fitting.costs import ROUGH_LIMIT, Costs, panel_width, rough_error
from bigkrr.fitting.plan import Plan, Problem, Rates, Spectrum
from bigkrr.fitting.settings import Settings
from bigkrr.gram.tiling import Tiling
from bigkrr.kernels.evaluator import WORTH_COMPILING
from bigkrr.kernels.metrics import COLUMNS_AT_ONCE
from bigkrr.progress import format_bytes, format_seconds
from bigkrr.runtime.base import Resources
from bigkrr.runtime.budget import INTERPRETER_BYTES
from bigkrr.storage.chunks import CHECKSUM_BYTES

USABLE = 0.85  # Of the free memory; the allocator wastes some.
MAX_RANK = 8192
RITZ_RANK = 128
TILE_GRAIN = 64
DRIVER_VECTORS = {"cg": 18, "minres": 34}  # Alive at once for each column being solved.
KEPT_VECTORS = 4  # For each column, solved or waiting.
STORING_MARGIN = 0.9  # Storing takes disk, so it has to win clearly.


def refusal(what: str, needed: int, free: int, advice: str = "") -> BudgetError:
    limit = format_bytes(math.ceil((needed / USABLE + INTERPRETER_BYTES) / 1e8) * 1e8)
    return BudgetError(
        f"{what} needs about {format_bytes(needed)} of memory, and {format_bytes(USABLE * free)} is free. "
        f"Allow {limit} or more with memory_limit or a larger machine{advice}."
    )


def stored_tiles_of(tiling: Tiling, itemsize: int, disk: float, settings: Settings) -> int:
    """How many tiles the disk has room for."""
    size = itemsize * tiling.size**2 + CHECKSUM_BYTES
    if disk < size and settings.gram == "zarr":
        raise BudgetError(
            f'gram="zarr" needs disk for at least one tile of {format_bytes(size)}, and {format_bytes(max(disk, 0))} '
            'is free. Raise disk_limit, lower tile_size, or use gram="recompute".'
        )
    return max(min(tiling.n_tiles, int(disk // size)), 0)


@dataclass(frozen=True)
class _Memory:
    """Where one process's memory goes. With threads, the driver's share comes out of the same budget."""

    problem: Problem
    resources: Resources
    solver: str

    def vectors(self, columns: int) -> int:
        problem = self.problem
        return (
            8 * problem.n_samples * (DRIVER_VECTORS[self.solver] * columns + KEPT_VECTORS * problem.n_columns)
        )

    def driver(self, columns: int, rank: int) -> int:
        problem = self.problem
        if not problem.positive_definite:
            return self.vectors(columns) + 8 * problem.n_samples * rank * (6 + min(problem.n_systems, 5))
        cores = 8 * rank**2 * (2 + min(problem.n_systems, 8))
        return self.vectors(columns) + cores + (rank + panel_width(rank) * bool(rank)) * problem.row_bytes

    def tasks(self, size: int, columns: int, rank: int) -> int:
        """One worker's tasks. A tile is counted even when it is fused away, since a solve may stop fusing."""
        problem, resources = self.problem, self.resources
        row_bytes = 16 * COLUMNS_AT_ONCE if problem.may_read_by_columns else 2 * problem.row_bytes
        touched = min(2 / math.sqrt(resources.threads), 1) * problem.n_samples
        columns = columns if problem.positive_definite else max(columns, rank)
        sweeping = 20 * size**2 + 24 * touched * columns
        factoring = 24 * size * min(panel_width(rank), rank) + 16 * rank * (rank + min(max(rank, 1024), size))
        return int(resources.threads_per_worker * (3 * size * row_bytes + max(sweeping, factoring)))

    def spare(self, size: int, columns: int, rank: int) -> int:
        """What a worker has left for rows and the factor; negative if it or the driver is short."""
        resources = self.resources
        driver = int(USABLE * resources.driver_memory) - self.driver(columns, rank)
        if not resources.is_cluster:
            return driver - self.tasks(size, columns, rank)
        return driver if driver < 0 else int(USABLE * resources.memory) - self.tasks(size, columns, rank)


def plan_iterative(
    problem: Problem, resources: Resources, settings: Settings, rates: Rates, spectrum: Spectrum
) -> Plan:
    solver = "minres" if settings.solver == "minres" or not problem.positive_definite else "cg"
    memory = _Memory(problem, resources, solver)
    tiling = Tiling(problem.n_samples, min(_tile_size(memory, settings), problem.n_samples))
    least_rank = min(settings.rank or 0, problem.n_samples)
    if memory.spare(tiling.size, 1, least_rank) < 0:
        needed = memory.driver(1, least_rank) + memory.tasks(tiling.size, 1, least_rank)
        advice = ", or leave rank and tile_size unset" * bool(settings.rank or settings.tile_size)
        free = min(resources.memory, resources.driver_memory)
        raise refusal(f"Solving for {problem.n_samples:,} rows", needed, free, advice)
    # Columns may take half of what is spare, and the factor's working space most of the rest.
    half = memory.spare(tiling.size, 1, least_rank) // 2
    columns = _largest(
        1, problem.n_columns, lambda count: memory.spare(tiling.size, count, least_rank) >= half
    )
    most_rank = min(problem.n_samples, MAX_RANK if problem.positive_definite else RITZ_RANK)
    most_rank = _largest(0, most_rank, lambda rank: memory.spare(tiling.size, columns, rank) >= half // 4)
    choices = [
        _Choice.best(memory, tiling, columns, settings, most_rank, rates, spectrum, dtype, stores)
        for dtype in _dtypes(problem, settings, spectrum)
        for stores in {"auto": (False, True), "zarr": (True,), "recompute": (False,)}[settings.gram]
    ]
    choices.sort(key=lambda choice: choice.seconds * (1 / STORING_MARGIN if choice.stored else 1))
    if problem.kept_layout is not None and problem.kept_layout.stored:
        choices.sort(key=lambda choice: not choice.stored)  # The tiles are there already.
    best = choices[0]
    costs, rank = best.costs, best.rank
    spare = memory.spare(tiling.size, columns, best.max_rank)
    held = min(costs.factor_bytes(rank) // resources.workers, spare) * problem.positive_definite
    working = memory.tasks(tiling.size, columns, rank) + memory.driver(columns, rank) * (
        not resources.is_cluster
    )
    on_disk = costs.factor_bytes(rank) * problem.positive_definite - held * resources.workers * (
        not problem.is_kept
    )
    return Plan(
        "dual",
        solver,
        _reason(problem, settings, best, choices),
        problem.n_samples,
        problem.n_features,
        resources.workers,
        resources.threads,
        best.seconds,
        working + held,
        disk=best.stored * tiling.size**2 * (4 if costs.dtype == "float32" else 8) + max(on_disk, 0),
        gram="zarr" if best.stored else "recompute",
        precision="mixed" if costs.dtype == "float32" else "float64",
        tile_size=tiling.size,
        tiles=tiling.n_tiles,
        stored_tiles=best.stored,
        rank=rank,
        max_rank=best.max_rank,
        iterations=round(costs.iterations(rank)),
        limited_by=_limit(costs, rank),
        compiled=is_worth_compiling(problem),
        by_columns=problem.may_read_by_columns,
        rank_if_indefinite=min(best.max_rank, RITZ_RANK, spare // (96 * problem.n_samples))
        if problem.positive_definite
        else rank,
        columns_at_once=columns,
        memory_allowance=spare,
        disk_allowance=max(resources.disk - problem.disk_taken, 0),
        costs=costs,
    )


def is_worth_compiling(problem: Problem) -> bool:
    return problem.n_samples**2 * 10 > WORTH_COMPILING


@dataclass(frozen=True)
class _Choice:
    costs: Costs
    stored: int
    rank: int
    max_rank: int

    @property
    def seconds(self) -> float:
        return self.costs.total(self.rank)

    @classmethod
    def best(
        cls,
        memory: _Memory,
        tiling: Tiling,
        columns: int,
        settings: Settings,
        most_rank: int,
        rates: Rates,
        spectrum: Spectrum,
        dtype: str,
        stores: bool,
    ) -> "_Choice":
        """The best rank for this precision and storage. The factor has the first claim on the disk."""
        problem, resources = memory.problem, memory.resources
        disk = max(resources.disk - problem.disk_taken, 0)
        itemsize = 4 if dtype == "float32" else 8
        rows = (
            min(2 / math.sqrt(resources.workers), 1)
            * problem.n_samples
            * problem.row_bytes
            * resources.is_cluster
        )

        def costs_with(stored: int, rank: int) -> Costs:
            spare = memory.spare(tiling.size, columns, rank) - rows
            return Costs(
                problem,
                resources,
                rates,
                spectrum,
                settings.tol,
                dtype,
                stored / tiling.n_tiles,
                max(int(spare), 0),
            )

        def disk_left(rank: int) -> float:
            costs = costs_with(0, rank)
            # Blocks are dealt whole, and a stored one is padded.
            share = -(-tiling.n_blocks // resources.workers) * tiling.size / problem.n_samples
            return disk - max(
                1.1 * share * costs.factor_bytes(rank) * problem.positive_definite - costs.factor_memory, 0
            )

        stored = stored_tiles_of(tiling, itemsize, disk * resources.workers, settings) * stores
        if settings.rank is not None:
            rank = most_rank = min(settings.rank, problem.n_samples)
            if disk_left(rank) < 0:
                raise BudgetError(
                    f"A preconditioner of rank {rank:,} takes {format_bytes(costs_with(0, rank).factor_bytes(rank))}, which "
                    "fits neither in memory nor on disk. Leave rank unset, or raise memory_limit or disk_limit."
                )
        elif problem.positive_definite:
            most_rank = _largest(0, most_rank, lambda rank: disk_left(rank) >= disk / 2 * bool(stored))
            rank = costs_with(stored, most_rank // 4).best_rank(most_rank)
            most_rank = min(
                most_rank, max(rank + rank // 2 + 512, problem.n_samples * (problem.n_samples <= 2048))
            )
        else:
            rank = most_rank
        if stored:
            taken = (
                min(disk - disk_left(most_rank), disk / 2)
                if not problem.is_kept
                else min(costs_with(0, rank).factor_bytes(most_rank) * 1.1 / resources.workers, disk / 2)
            )
            stored = max(
                min(
                    stored,
                    int((disk - taken) * resources.workers // (itemsize * tiling.size**2 + CHECKSUM_BYTES)),
                ),
                1,
            )
        return cls(costs_with(stored, rank), stored, rank, most_rank)


def _dtypes(problem: Problem, settings: Settings, spectrum: Spectrum) -> tuple[str, ...]:
    if settings.precision != "auto":
        return ("float32" if settings.precision == "mixed" else "float64",)
    if problem.kept_layout is not None and problem.kept_layout.stored and settings.gram != "recompute":
        return (problem.kept_layout.dtype,)
    # Tiles that are kept on request are kept exact, so that they serve any later alpha.
    is_safe = (
        problem.is_builtin and problem.positive_definite and rough_error(problem, spectrum) < ROUGH_LIMIT
    )
    if not is_safe or not is_worth_compiling(problem) or (problem.is_kept and settings.gram == "zarr"):
        return ("float64",)
    return "float64", "float32"


def _tile_size(memory: _Memory, settings: Settings) -> int:
    """As large as memory allows, with enough tiles to share out evenly, and blocks of about equal size."""
    problem, threads = memory.problem, memory.resources.threads
    if settings.tile_size is not None:
        return settings.tile_size
    if problem.kept_layout is not None:
        return problem.kept_layout.tile_size
    n = problem.n_samples
    size = 4096 if n >= 200_000 else 2048
    while size > 256 and Tiling(n, size).n_tiles < 6 * threads:
        size //= 2
    while size > 16 and memory.tasks(size, 1, 0) > USABLE * memory.resources.memory / 2:
        size //= 2
    n_blocks = -(-n // size)
    if n_blocks > threads:
        n_blocks += -n_blocks % threads
    grain = min(TILE_GRAIN, size)
    return -(-n // (n_blocks * grain)) * grain


def _largest(low: int, high: int, is_allowed: Callable[[int], bool]) -> int:
    """The largest allowed number in [low, high], or else `low`."""
    return low + bisect_left(range(low + 1, high + 1), True, key=lambda number: not is_allowed(number))


def _reason(problem: Problem, settings: Settings, best: _Choice, choices: list[_Choice]) -> str:
    dense = format_bytes(8 * problem.n_samples**2)
    sentences = [f"The Gram matrix would take {dense}, so it is handled in tiles."]
    if not problem.positive_definite:
        sentences.append("The kernel is indefinite, which rules out conjugate gradient.")
    verbs = {True: "Storing", False: "Recomputing"}
    if other := next((choice for choice in choices if bool(choice.stored) != bool(best.stored)), None):
        sentences.append(
            f"{verbs[bool(best.stored)]} them should take {format_seconds(best.seconds)}, and "
            f"{verbs[bool(other.stored)].lower()} them {format_seconds(other.seconds)}."
        )
    elif settings.gram != "auto":
        sentences.append(f"{verbs[bool(best.stored)]} them was asked for.")
    if best.costs.dtype == "float32":
        sentences.append("Sweeps run in float32, and the residual is checked in float64.")
    return " ".join(sentences)


def _limit(costs: Costs, rank: int) -> str:
    iterations = costs.iterations(rank)
    is_disk_bound = costs.is_past_cache and costs.stored_share * costs.stored_sweep > costs.sweep / 2
    shares = {
        "the disk" if is_disk_bound else "arithmetic": iterations * costs.sweep + costs.checks + costs.build,
        "the preconditioner": costs.factor(rank) + iterations * costs.precondition(rank),
        "traffic through the driver": iterations * costs.traffic,
    }
    return max(shares, key=shares.__getitem__)
