"""The plan for a fit by regions.

Whatever shapes the model follows from the sizes of the problem, and never from the machine. So the same seed gives the
same model on any cluster that has room for it.
"""

import math
from dataclasses import dataclass, field

import numpy as np

from bigkrr.errors import BudgetError, InputError
from bigkrr.kernels.engine import WORTH_COMPILING
from bigkrr.kernels.geometry import MOST_AXES, WIDEST
from bigkrr.planning.plan import DISK_BYTES, DRIVER_BYTES, FIXED_SECONDS, LOADED_SHARE, USABLE, Plan, refusal
from bigkrr.planning.problem import Problem, Rates, Spectrum
from bigkrr.progress import format_bytes, format_seconds
from bigkrr.routes.settings import Settings
from bigkrr.runtime.rounds import Resources

NOT_DEFINITE = 'The kernel is not positive definite, so regions cannot approximate it. Leave route at "auto".'
MOST_COLUMNS = WIDEST
MOST_REGION_ROWS = 12_000

TREND_CENTRES, TREND_ROWS = 300, 20_000
SHARD_ROWS, SHARD_BYTES = (8000, 64_000), 12_000_000  # Own rows.
LEAST_REGIONS, LEAST_SHARDS = 4, 16  # In a shard; and in a fit, unless its shards would be too small.
WITH_BORDER = 2.3  # A shard's rows over its own.
SAMPLED_ROWS = 100  # For each shard, at least.
CHECKS, CHECK_SHARE = (12, 32), 0.015  # Of the regions.
ENLARGED, MOST_ADDED = 2.5, 2000
FAR_ROWS = 500  # They stand for all the others in a check.
DEALT_COPIES, MOST_DEALING_BYTES = 8, 500_000_000  # In one task of the shuffle.

CHOLESKY_EFFICIENCY = 0.65
HALO_FLOPS = 24  # For each pair of rows in a region, and each axis.
ROW_SECONDS, NUMBER_SECONDS, REGION_SECONDS = 3e-6, 1.5e-7, 1e-3  # Sampling, dealing and splitting.
DRIVER_ROW_SECONDS = 1.5e-6  # On a cluster with a work directory, as the suite `hosts` measures it.


@dataclass(frozen=True)
class RegionSizes:
    """The sizes of a fit's regions, shards and sample, in rows."""

    region: int  # With the halo.
    n_rows: int
    row_bytes: int  # In a table.

    @property
    def own(self) -> int:
        return self.region // 2

    @property
    def n_regions(self) -> int:
        return 1 if self.n_rows <= self.region else math.ceil(self.n_rows / self.own)

    @property
    def shard(self) -> int:
        """A shard's own rows. Smaller shards would lose more of their halos, and larger ones share out worse."""
        rows = min(np.clip(self.n_rows // LEAST_SHARDS, *SHARD_ROWS), SHARD_BYTES // self.row_bytes)
        return max(int(rows), LEAST_REGIONS * self.own)

    @property
    def sample(self) -> int:
        for_trend = min(TREND_ROWS, SHARD_BYTES // self.row_bytes)
        return max(for_trend, self.region + 1, SAMPLED_ROWS * self.n_rows // self.shard)

    @property
    def enlarged(self) -> int:
        """The rows of a region that is solved again, to estimate the distance from the exact model."""
        return min(int(ENLARGED * self.region), self.region + MOST_ADDED)

    @property
    def n_checks(self) -> int:
        return 0 if self.n_regions == 1 else int(np.clip(CHECK_SHARE * self.n_regions, *CHECKS))

    @property
    def stored_bytes(self) -> int:
        """The size of the shuffled rows with their borders, or of the regions with their halos."""
        return 2 * self.n_rows * self.row_bytes


@dataclass(frozen=True, kw_only=True)
class RegionsPlan(Plan):
    """A plan with the sizes of the regions. It has no `disk` if all the rows stay in memory."""

    sizes: RegionSizes = field(repr=False)
    dealt_bytes: int = field(repr=False)  # Of the rows in one task of the shuffle.

    def _method(self) -> dict[str, str]:
        return {"regions": f"about {self.n_regions:,}, each of {self.sizes.region:,} rows with its halo"}


def plan_regions(
    problem: Problem, resources: Resources, settings: Settings, rates: Rates, spectrum: Spectrum | None = None
) -> RegionsPlan:
    """The plan of a fit by regions. The rates affect only its expected time."""
    _require_suitable(problem, settings)
    n, row_bytes = problem.n_samples, 8 * (problem.n_features + 1 + problem.n_columns)
    sizes, threads = RegionSizes(settings.region_size, n, row_bytes), resources.threads_per_worker
    point_bytes = 8 * min(2 * problem.n_features, MOST_AXES)
    matrices = 16 * min(max(sizes.enlarged, sizes.region + FAR_ROWS), n) ** 2
    shard = min(WITH_BORDER * sizes.shard, n) * (3 * row_bytes + 3 * point_bytes + 16 * problem.n_features)
    task = int(max(shard, matrices + shard / 2))  # Cutting a shard into regions takes copies of it.
    driver = min(sizes.sample, n) * (4 * row_bytes + 3 * point_bytes) + 3 * sizes.n_regions * point_bytes
    room = int(USABLE * resources.memory) - driver * (not resources.is_cluster)
    at_once = int(np.clip(room // task, 1, threads))
    dealing = min(room // threads, max(task, min(resources.memory // threads // 4, MOST_DEALING_BYTES)))
    worker = max(at_once * task, threads * min(dealing, DEALT_COPIES * n * row_bytes))
    worker += driver * (not resources.is_cluster)
    if worker > USABLE * resources.memory or driver > USABLE * resources.driver_memory:
        what = f"A fit by regions of {sizes.region:,} rows"
        free = min(resources.memory, resources.driver_memory)
        advice = ", or lower region_size" * (matrices > driver)  # Smaller regions need more splits.
        raise refusal(what, max(worker, driver), free, advice, resources.is_cluster)
    spare = USABLE * resources.driver_memory - (driver if resources.is_cluster else worker)
    is_held = not resources.is_cluster and 2 * sizes.stored_bytes <= min(
        LOADED_SHARE * resources.memory, spare
    )
    disk = 0 if is_held else 2 * sizes.stored_bytes
    if disk > resources.disk * resources.workers:
        raise BudgetError(
            f"A fit by regions needs about {format_bytes(disk)} of disk, and "
            f"{format_bytes(resources.disk * resources.workers)} may be used. Raise disk_limit or memory_limit, or "
            "point DASK_TEMPORARY_DIRECTORY at a larger disk."
        )
    # Without a folder that all see, the rows come to the driver, go to their shards, and come back solved.
    passed = 3 * sizes.stored_bytes * (settings.workdir is None)
    serial = (passed / DRIVER_BYTES + n * DRIVER_ROW_SECONDS) * resources.is_cluster
    return RegionsPlan(
        **problem.sizes_on(resources),
        route="regions",
        solver="direct",
        reason="Regions were asked for. The model is approximate, and its distance from the exact one is estimated.",
        seconds=_seconds(problem, sizes, rates, resources.workers * at_once)
        + 2 * disk / DISK_BYTES / resources.workers,
        memory=worker + 2 * sizes.stored_bytes * is_held,
        disk=disk,
        n_regions=sizes.n_regions,
        compiled=sizes.n_regions * min(sizes.region, n) ** 2 > WORTH_COMPILING,
        memory_allowance=max(int(USABLE * resources.memory) - worker, 0),
        disk_allowance=resources.disk,
        sizes=sizes,
        dealt_bytes=dealing // DEALT_COPIES,
        busy_threads=at_once,
    ).with_serial(serial)


def offer_regions(
    problem: Problem, resources: Resources, settings: Settings, rates: Rates, spectrum: Spectrum
) -> str:
    """A sentence on what regions would cost in place of an exact fit."""
    seconds = format_seconds(plan_regions(problem, resources, settings, rates, spectrum).seconds)
    return f'An approximation that suits rough kernels, route="regions", would take about {seconds}.'


def _require_suitable(problem: Problem, settings: Settings) -> None:
    if not problem.positive_definite:
        raise InputError(NOT_DEFINITE)
    if not problem.has_geometry:
        raise InputError(
            'route="regions" needs a kernel that is made of those in bigkrr.kernels, and is not precomputed, to '
            'tell which rows are near. Use route="centres".'
        )
    if not problem.alpha:
        raise InputError('route="regions" needs a positive alpha.')
    if problem.n_features > MOST_COLUMNS:
        raise InputError(
            f'route="regions" serves up to {MOST_COLUMNS:,} columns, and X has {problem.n_features:,}. '
            'Use route="centres".'
        )
    if min(settings.region_size, problem.n_samples) > MOST_REGION_ROWS:
        raise InputError(f"region_size is {settings.region_size:,}, and the limit is {MOST_REGION_ROWS:,}.")


def _seconds(problem: Problem, sizes: RegionSizes, rates: Rates, threads: int) -> float:
    flops, entry = rates.flops["float64"], rates.fill_seconds or rates.entry_seconds["float64"]

    def solving(rows: int) -> float:
        rows, axes = min(rows, sizes.n_rows), min(problem.n_features, MOST_AXES) + 8
        factors = problem.n_systems * rows**3 / 3 / CHOLESKY_EFFICIENCY
        others = rows**2 * (4 * problem.n_columns + HALO_FLOPS * axes / 4)
        return REGION_SECONDS + (factors + others) / flops + rows * (rows / 2 + TREND_CENTRES) * entry

    check = solving(sizes.region) + solving(sizes.enlarged) + solving(sizes.region + FAR_ROWS)
    shared = sizes.n_regions * solving(sizes.region) + sizes.n_checks * check
    shared += sizes.n_rows * (ROW_SECONDS + NUMBER_SECONDS * sizes.row_bytes / 8)
    n_shards = math.ceil(sizes.n_rows / sizes.shard)
    trend = min(TREND_ROWS, sizes.n_rows) * TREND_CENTRES * (entry + 4 * TREND_CENTRES / flops)
    turns = math.ceil(n_shards / threads)
    return FIXED_SECONDS + trend + shared * turns / n_shards + (turns + 4) * rates.round_seconds
