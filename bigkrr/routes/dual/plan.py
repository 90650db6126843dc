"""The dual route's plan, and how an iterative solve gets its tile size, stored tiles, precision and rank."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from bigkrr.errors import BudgetError
from bigkrr.operators.tiles.tiling import Tiling
from bigkrr.planning.plan import USABLE, Plan, largest, refusal
from bigkrr.planning.problem import Problem, Rates, Spectrum
from bigkrr.preconditioners.ritz import Ritz
from bigkrr.progress import format_bytes, format_seconds
from bigkrr.routes.dual.costs import FLOAT32_LIMIT, WIDEST_PANEL, Costs, Footprint, RankGrowth, float32_error
from bigkrr.routes.settings import Settings
from bigkrr.runtime.rounds import Resources
from bigkrr.storage.chunks import CHECKSUM_BYTES

MAX_RANK = 8192
RITZ_RANK = 128
TILE_GRAIN = 64
TILES_A_THREAD = 6
STORING_MARGIN = 0.9  # Storing takes disk, so it has to win clearly.
HELD_FROM = 1e9  # Bytes of tiles. The system seldom writes fewer out to the disk before they are deleted.
HELD_SHARE = 0.5  # Of the budget, since the system cannot take this memory back as it can a file's.
PADDING = 1.1  # A stored panel of the last row block is padded to a whole chunk.


@dataclass(frozen=True, kw_only=True)
class DualPlan(Plan):
    """A plan with the dual route's configuration. None of that shows in the answer."""

    operator: str = field(repr=False)  # A key of `OPERATORS`.
    preconditioner_source: str = field(repr=False)  # A key of `PRECONDITIONERS`.
    by_columns: bool = field(repr=False)  # Whether very wide rows are read a range of columns at a time.
    right_sides_at_once: int = field(repr=False)  # Right sides in one solve.
    typical_entries: tuple[float, float] = field(default=(0.0, 0.0), repr=False)  # See `KernelMatrix`.
    is_sampled: bool = field(default=False, repr=False)  # See `SampledTiles`.
    reach: float = field(default=0.0, repr=False)  # See `Engine`.
    gain: float = field(default=1.0, repr=False)  # See `TreeMatrix`.
    precise_factor: bool = field(default=True, repr=False)  # Whether the low-rank factor is all float64.
    growth: RankGrowth | None = field(default=None, repr=False, compare=False)
    rank_if_indefinite: int = field(default=0, repr=False)  # The number of Ritz pairs.
    vecchia_shape: Any = field(default=None, repr=False)  # The sizes of the block Vecchia preconditioner.

    @property
    def tile_dtype(self) -> str:
        return "float32" if self.precision == "mixed" else "float64"

    def _method(self) -> dict[str, str]:
        stored = f", {self.stored_tiles:,} of them stored" * (self.gram == "zarr")
        stored += f", {self.held_tiles:,} in memory" * bool(self.held_tiles)
        tiles = f": {self.tiles:,} tiles of {self.tile_size:,} rows{stored}"
        lines = {"gram": self.gram + tiles * bool(self.tiles), "precision": self.precision}
        iterations = f"for about {self.iterations:,} iterations"
        if self.preconditioner in ("vecchia", "combined"):
            lines["solver"] = f"{self.solver}, {self.preconditioner} preconditioner, {iterations}"
        elif self.solver != "direct":
            lines["rank"] = f"about {self.rank:,}, {iterations}"
        return lines


@dataclass(frozen=True)
class _Choice:
    """The best rank for one precision, with tiles stored or not."""

    costs: Costs
    stored: int
    rank: int
    max_rank: int
    factor_disk: float  # On each worker.
    held: int = 0  # Of the stored tiles.

    @property
    def seconds(self) -> float:
        return self.costs.total(self.rank)


def plan_iterative(
    problem: Problem,
    resources: Resources,
    settings: Settings,
    rates: Rates,
    spectrum: Spectrum,
    kind: Callable[..., Costs] = Costs,
    reserved: int = 0,
) -> DualPlan:
    """The plan for CG or MINRES on tiles with the low-rank preconditioner.

    `reserved` bytes of a worker's allowance are left for another preconditioner.
    """
    footprint, most_rank = _share_memory(problem, resources, settings)
    choices = []
    for dtype in _dtypes(problem, settings, spectrum):
        costs = kind(problem, resources, rates, spectrum, problem.tol or settings.tol, dtype)
        for stores in {"auto": (False, True), "zarr": (True,), "recompute": (False,)}[settings.gram]:
            choice = _choose(footprint, settings, costs, most_rank, stores)
            choices.append(_with_held_tiles(choice, footprint, settings, reserved))
    choices.sort(key=lambda choice: choice.seconds / (STORING_MARGIN if choice.stored else 1))
    if problem.kept_layout is not None and problem.kept_layout.stored:
        choices.sort(key=lambda choice: not choice.stored)  # The tiles are there already.
    best, size = choices[0], footprint.tile_size
    costs, spare = best.costs, footprint.spare(best.max_rank)
    kept = costs.factor_bytes(best.rank) // resources.workers + footprint.sent_rows
    tile_bytes, held = size**2 * costs.itemsize, best.held
    # A kernel that turns out to be indefinite gives up its factor, and Ritz pairs get that memory.
    ritz_room = spare // (16 * Ritz.VECTORS * problem.n_samples) if problem.positive_definite else best.rank
    return DualPlan(
        **problem.sizes_on(resources),
        route="dual",
        solver=footprint.solver,
        reason=_reason(problem, settings, choices),
        seconds=best.seconds,
        memory=footprint.working(best.rank) + min(kept, spare) + held * tile_bytes // resources.workers,
        disk=int((best.stored - held) * tile_bytes + best.factor_disk * resources.workers),
        gram="zarr" if best.stored else "recompute",
        precision="mixed" if costs.dtype == "float32" else "float64",
        tile_size=size,
        tiles=Tiling.even(problem.n_samples, size).n_tiles,
        stored_tiles=best.stored,
        held_tiles=held,
        rank=best.rank,
        max_rank=best.max_rank,
        preconditioner="low_rank",
        iterations=round(costs.iterations(best.rank)),
        limited_by=costs.bottleneck(best.rank),
        compiled=problem.is_worth_compiling,
        by_columns=problem.may_read_by_columns,
        rank_if_indefinite=min(best.max_rank, ritz_room, settings.rank or RITZ_RANK),
        right_sides_at_once=footprint.columns,
        memory_allowance=spare,
        disk_allowance=max(resources.disk - problem.disk_taken, 0),
        precise_factor=settings.precision == "float64" or not problem.is_builtin,
        is_sampled=costs.is_sampled,
        reach=costs.reach,
        typical_entries=spectrum.typical_entries(problem.n_samples),
        operator="tiles",
        preconditioner_source="low_rank",
        growth=RankGrowth(costs, None if settings.rank is not None else best.max_rank),
    )


def tiles_that_fit(tiling: Tiling, itemsize: int, disk: float, settings: Settings) -> int:
    """How many tiles the disk holds. Raises if gram="zarr" was asked for and none fits."""
    size = itemsize * tiling.partition.count(0) ** 2 + CHECKSUM_BYTES
    if disk < size and settings.gram == "zarr":
        raise BudgetError(
            f'gram="zarr" needs disk for at least one tile of {format_bytes(size)}, and '
            f"{format_bytes(max(disk, 0))} is free. Free more or raise disk_limit, lower tile_size, "
            'or use gram="recompute".'
        )
    return max(min(tiling.n_tiles, int(disk // size)), 0)


def _share_memory(problem: Problem, resources: Resources, settings: Settings) -> tuple[Footprint, int]:
    """The tile size and the columns to solve at once, and the largest rank that there is room to build."""
    n = problem.n_samples
    solver = "minres" if settings.solver == "minres" or not problem.positive_definite else "cg"
    footprint = Footprint(problem, resources, solver, 0)
    footprint = replace(footprint, tile_size=min(settings.tile_size or _tile_size(footprint), n))
    least_rank = min(settings.rank or 0, n)
    spare = footprint.spare(least_rank)
    if spare < 0:
        needed = max(footprint.working(least_rank), footprint.driver(least_rank))
        advice = ", or leave rank and tile_size unset" * bool(settings.rank or settings.tile_size)
        raise refusal(
            f"Solving for {n:,} rows",
            needed,
            min(resources.memory, resources.driver_memory),
            advice,
            resources.is_cluster,
        )
    # Columns may take half of what is spare, and building the factor most of the rest.
    columns = largest(
        1, problem.n_columns, lambda count: replace(footprint, columns=count).spare(least_rank) >= spare / 2
    )
    footprint = replace(footprint, columns=columns)
    most_rank = min(n, problem.most_rank, MAX_RANK if problem.positive_definite else RITZ_RANK)
    return footprint, largest(0, most_rank, lambda rank: footprint.spare(rank) >= spare / 8)


def _tile_size(footprint: Footprint) -> int:
    """The largest tile size that memory allows, with enough tiles to share out evenly, in about equal blocks."""
    problem, resources = footprint.problem, footprint.resources
    if problem.kept_layout is not None:
        return problem.kept_layout.tile_size
    n, threads = problem.n_samples, resources.threads
    is_wide = n >= 40_000 and problem.row_bytes >= 2000  # Each tile packs its rows again.
    size = 4096 if n >= 500_000 or is_wide else 2048
    while size > 256 and Tiling.even(n, size).n_tiles < TILES_A_THREAD * threads:
        size //= 2
    # Wide rows are read again for each tile, so there large tiles matter more than room for the factor.
    room = USABLE * resources.memory * (0.75 if problem.may_read_by_columns else 0.5)
    while size > 16 and replace(footprint, tile_size=size).tasks(0) > room:
        size //= 2
    n_blocks = -(-n // size)
    if n_blocks > threads:
        n_blocks += -n_blocks % threads
    grain = min(TILE_GRAIN, size)
    return -(-n // (n_blocks * grain)) * grain


def _choose(footprint: Footprint, settings: Settings, costs: Costs, most_rank: int, stores: bool) -> _Choice:
    """The best rank and the tiles to store. The factor claims the disk first, up to half if tiles are stored."""
    problem, resources = costs.problem, costs.resources
    tiling = Tiling.even(problem.n_samples, footprint.tile_size)
    disk = max(resources.disk - problem.disk_taken, 0)
    room = disk / 2 if stores and settings.rank is None else disk

    def memory(rank: int) -> int:
        return max(footprint.spare(rank) - footprint.sent_rows, 0)

    def factor_disk(rank: int) -> float:
        share = -(-tiling.n_blocks // resources.workers) / tiling.n_blocks  # Blocks are dealt whole.
        size = PADDING * share * costs.factor_bytes(rank)
        if size <= memory(rank):
            return min(size, room) if problem.is_kept else 0
        return size if problem.is_kept else size - memory(rank)

    def with_tiles(disk_left: float, rank: int) -> tuple[Costs, int]:
        stored = tiles_that_fit(tiling, costs.itemsize, disk_left * resources.workers, settings) * stores
        return replace(costs, stored_share=stored / tiling.n_tiles, factor_memory=memory(rank)), stored

    if settings.rank is not None:
        rank = most_rank = min(settings.rank, problem.n_samples, problem.most_rank)
        if factor_disk(rank) > disk:
            raise BudgetError(
                f"A preconditioner of rank {rank:,} takes {format_bytes(costs.factor_bytes(rank))}, which fits "
                "neither in memory nor on disk. Leave rank unset, or raise memory_limit or disk_limit."
            )
    elif problem.positive_definite:
        most_rank = largest(0, most_rank, lambda rank: factor_disk(rank) <= room)
        rank = with_tiles(disk, most_rank // 4)[0].best_rank(most_rank)
        most_rank = min(most_rank, rank + rank // 2 + 2 * WIDEST_PANEL)  # The sample may have misled.
    else:
        rank = most_rank
    return _Choice(*with_tiles(disk - factor_disk(most_rank), most_rank), rank, most_rank, factor_disk(rank))


def _with_held_tiles(choice: _Choice, footprint: Footprint, settings: Settings, reserved: int) -> _Choice:
    """The choice with its tiles held in memory, if no later run will read them and most of them fit."""
    size = choice.stored * footprint.tile_size**2 * choice.costs.itemsize
    if footprint.problem.is_kept or settings.gram != "auto" or size < HELD_FROM:
        return choice
    count = min(_tiles_in_memory(choice, footprint, reserved), choice.stored)
    return replace(choice, held=count) if 2 * count > choice.stored else choice


def _tiles_in_memory(choice: _Choice, footprint: Footprint, reserved: int) -> int:
    """How many tiles fit in the memory that the factor leaves."""
    costs, resources = choice.costs, footprint.resources
    taken = PADDING * costs.factor_bytes(choice.max_rank) / resources.workers + footprint.sent_rows + reserved
    room = min(footprint.spare(choice.max_rank) - taken, HELD_SHARE * resources.memory)
    return int(room // (footprint.tile_size**2 * costs.itemsize)) * resources.workers


def _dtypes(problem: Problem, settings: Settings, spectrum: Spectrum) -> tuple[str, ...]:
    if settings.precision != "auto":
        return ("float32" if settings.precision == "mixed" else "float64",)
    if problem.kept_layout is not None and problem.kept_layout.stored and settings.gram != "recompute":
        return (problem.kept_layout.dtype,)
    if problem.is_kept and settings.gram == "zarr":
        return ("float64",)  # Tiles that are kept on request are exact, so that they serve any later alpha.
    is_safe = (
        problem.is_builtin and problem.positive_definite and float32_error(problem, spectrum) < FLOAT32_LIMIT
    )
    return ("float64", "float32") if is_safe and problem.is_worth_compiling else ("float64",)


def _reason(problem: Problem, settings: Settings, choices: list[_Choice]) -> str:
    best, dense = choices[0], format_bytes(8 * problem.n_samples**2)
    sentences = [f"The Gram matrix would take {dense}, and is handled in tiles."]
    if not problem.positive_definite:
        sentences.append("The kernel is indefinite, which rules out conjugate gradient.")
    chosen, rejected = ("Storing", "recomputing") if best.stored else ("Recomputing", "storing")
    if other := next((choice for choice in choices if bool(choice.stored) != bool(best.stored)), None):
        times = format_seconds(best.seconds), format_seconds(other.seconds)
        sentences.append(f"{chosen} them should take {times[0]}, and {rejected} them {times[1]}.")
    elif settings.gram != "auto":
        sentences.append(f"{chosen} them was asked for.")
    if best.costs.dtype == "float32":
        where = ", on sampled rows" * best.costs.is_sampled
        sentences.append(f"Sweeps run in float32, and the residual is checked in float64{where}.")
    return " ".join(sentences)
