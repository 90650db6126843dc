"""The tasks of a fit: dealing rows, fitting the trend, and solving regions. Any worker may repeat them."""

import uuid
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from bigkrr.arrays import Block, Matrix, Vector, column_dots, release_freed_memory
from bigkrr.kernels.formula import Operands
from bigkrr.kernels.geometry import Geometry
from bigkrr.model.regions import Members, Regions, Splits
from bigkrr.model.segments import Segments, working_file
from bigkrr.routes.regions.local import MISFIT, LocalSolver, Solved
from bigkrr.routes.regions.partition import ShardTree, split
from bigkrr.routes.regions.plan import FAR_ROWS, TREND_ROWS, RegionSizes
from bigkrr.routes.regions.sampling import Merger, Sample, pooled, tables_of
from bigkrr.runtime.blas import limited_blas
from bigkrr.runtime.worker_cache import WorkerCache
from bigkrr.storage.folder import Folder

NONCE = "nonce"
HELD_OUT_ONE_IN = 5  # Of a checked region's own rows.


@dataclass(frozen=True)
class Exchange:
    """The folders through which tasks pass rows on. A worker that cannot see them returns its rows to the driver."""

    shuffled: Folder  # It has a name of this run's own, and holds a nonce.
    solved: Folder
    is_kept: bool

    def is_seen(self, cache: WorkerCache) -> bool:
        return cache.sees(self.shuffled, lambda folder: folder.read(NONCE))

    def put_block(self, block: Segments) -> Segments:
        return block.written(self.shuffled, uuid.uuid4().hex) if block.in_memory else block

    def put_shard(self, index: int, shard: "SolvedShard") -> "SolvedShard":
        if not shard.tables.in_memory:
            return shard
        return replace(shard, tables=shard.tables.written(self.solved, f"shard-{index}", self.is_kept))


@dataclass(frozen=True)
class Layout:
    """What all the tasks of a fit share: the row merger, the kernel's coordinates, the shard tree and the sizes."""

    merger: Merger
    geometry: Geometry
    shards: ShardTree
    sizes: RegionSizes

    def place(self, table: Matrix) -> Matrix:
        return self.geometry.place(table[:, : self.merger.n_features], float)

    def regions(self, subtrees: Sequence[Splits], tables: Segments) -> Regions:
        """All the regions, from each shard's splits and all their tables."""
        return Regions(self.geometry, self.shards.splits.extended(subtrees), tables)


@dataclass(frozen=True)
class Shuffled:
    """The rows of each shard, from blocks that have a segment for each: a `BlockSource`."""

    blocks: Sequence[Segments]
    merger: Merger
    most_rows: int  # That a shard is expected to have, once equal rows are merged.
    is_reused = False

    def __getitem__(self, index: int) -> Matrix:
        pile: list[Matrix] = []
        for block in self.blocks:
            pile.append(block.segment(index))
            if sum(map(len, pile[1:])) > self.most_rows:  # Each block may repeat the same points.
                pile = [self.merger.merged(np.concatenate(pile))]
        return np.concatenate(pile)

    def stamp(self) -> Hashable | None:
        return max(self.blocks, key=len).stamp()


@dataclass(frozen=True)
class SolvedShard:
    """A shard's regions, and sums over them that the report needs. Those have a column for each target."""

    splits: Splits
    tables: Segments
    n_rows: int  # Its own distinct ones.
    squares: Matrix  # As in `Solved`. The misfits are summed over the own rows.
    moments: Vector  # The own rows' weighted squares about the targets' means, in their deviations.
    changes: Vector  # The own rows' summed squared change, as the checks estimate it; NaN without any.

    def to_record(self) -> dict[str, Any]:
        tables = {
            "starts": self.tables.starts,
            "checksums": self.tables.checksums,
            "shape": self.tables.shape,
        }
        sums = {name: getattr(self, name) for name in ("n_rows", "squares", "moments", "changes")}
        return vars(self.splits) | tables | sums

    @classmethod
    def from_record(cls, record: dict[str, Any], folder: Folder, index: int) -> "SolvedShard":
        rows = working_file(folder, f"shard-{index}", record["shape"].tolist())
        return cls(
            Splits(record["directions"], record["thresholds"], record["children"]),
            Segments(rows, record["starts"], record["checksums"]),
            int(record["n_rows"]),
            *(record[name] for name in ("squares", "moments", "changes")),
        )


def deal(
    cache: WorkerCache,
    blocks: Iterator[list[Block]],
    layout: Layout,
    wanted: Vector,
    exchange: Exchange | None,
) -> list[Segments]:
    """The task that sorts some blocks' rows into a segment for each shard. Only those `wanted` get any."""
    pieces = []
    for table in map(layout.merger.merged, tables_of(blocks)):
        dealt = zip(layout.shards.deal(layout.place(table)), wanted, strict=True)
        pieces.append([table[rows if is_wanted else rows[:0]] for rows, is_wanted in dealt])
    if not pieces:
        return []
    segments = [np.concatenate(own) for own in zip(*pieces, strict=True)]
    del pieces
    block = Segments.of(segments)
    return [exchange.put_block(block) if exchange and exchange.is_seen(cache) else block]


class _ShardRows:
    """A shard's distinct rows, cut into regions."""

    def __init__(self, table: Matrix, index: int, layout: Layout) -> None:
        from bigkrr.routes.regions.halos import Halos  # With numba, which planning and predicting do without.

        self.table = layout.merger.merged(table)
        self._size = layout.sizes.region
        self._n_features = layout.merger.n_features
        points = layout.place(self.table)
        is_own = layout.shards.splits.locate(points) == index
        self.own = own = np.flatnonzero(is_own)
        self.splits, leaves = split(points[own], len(own) if len(points) <= self._size else layout.sizes.own)
        self.regions = [own[leaf] for leaf in leaves]
        self._halos = Halos(points, self.regions, np.flatnonzero(~is_own))
        release_freed_memory()  # Each thread's allocator would keep its temporaries, beside the matrices.

    def members(self, region: int, size: int | None = None) -> Matrix:
        """The table of a region's own rows, and then of the halo that brings it to this size."""
        own = self.table[self.regions[region]]
        if len(own) > self._size:  # They differ only in their last digits.
            own = pooled(own, np.arange(self._size) * len(own) // self._size, self._n_features)
        return np.concatenate([own, self.table[self._halos.around(region, (size or self._size) - len(own))]])


def gather(
    cache: WorkerCache, source: str, index: int, layout: Layout, points: Matrix
) -> tuple[Splits, Segments]:
    """The task that gives the unsolved tables of a shard's regions at these points, and empty ones for the rest."""
    rows = _ShardRows(cache.fetch(source, index), index, layout)
    wanted = set(rows.splits.locate(points).tolist())
    tables = [
        rows.members(region) if region in wanted else rows.table[:0] for region in range(len(rows.regions))
    ]
    return rows.splits, Segments.of(tables)


@limited_blas(1)  # Even alone: on such small matrices, BLAS's threads mostly wait for each other.
def solve(
    cache: WorkerCache,
    source: str,
    index: int,
    layout: Layout,
    solver: LocalSolver,
    means: Vector,
    n_checks: int,
    far: Matrix,
    exchange: Exchange | None,
) -> SolvedShard:
    """The task that solves a shard's regions, and checks some of them against larger ones."""
    rows = _ShardRows(cache.fetch(source, index), index, layout)
    room, solved = np.empty(2 * min(layout.sizes.region, len(rows.table)) ** 2), []
    squares = np.empty((len(rows.regions), MISFIT + 1, len(solver.alphas)))
    for region, own in enumerate(rows.regions):
        cache.check()
        values, squares[region] = solver.solve(table := rows.members(region), room)
        squares[region, MISFIT] *= len(own)
        solved.append(solver.solved_table(table, values))
    del room
    tables = Segments.of(solved)
    del solved
    release_freed_memory()
    # Regions are checked in proportion to their misfit: where there is much to fit, more rows change most.
    shares = np.maximum(squares[:, MISFIT].sum(axis=1), 1e-300)
    shares, random = shares / shares.sum(), np.random.default_rng([layout.merger.seed, 14, index])
    checked = np.searchsorted(
        np.cumsum(shares[:-1]), (np.arange(n_checks) + random.random()) / max(n_checks, 1)
    )
    changes = np.full(len(solver.alphas), 0 if n_checks else np.nan)
    for region, count in zip(*np.unique(checked, return_counts=True), strict=True):
        cache.check()
        weight = len(rows.regions[region]) * count / (n_checks * shares[region])
        changes = changes + weight * _change(rows, region, solver, layout, far)
    _, weights, Y = Members.of(rows.table[rows.own], solver.n_features)
    Y = (Y - means) / solver.units[: len(means)]
    moments = column_dots(weights[:, None] * Y, Y)
    shard = SolvedShard(rows.splits, tables, len(rows.own), squares.sum(axis=0), moments, changes)
    return exchange.put_shard(index, shard) if exchange and exchange.is_seen(cache) else shard


def make_solver(cache: WorkerCache, *arguments: Any) -> LocalSolver:
    """The task that fits the trend. Its arguments are those of `LocalSolver.of`."""
    return LocalSolver.of(*arguments)


def solve_tables(
    cache: WorkerCache, solver: LocalSolver, source: str, regions: list[int]
) -> dict[int, Solved]:
    """The task that solves some gathered regions."""
    room, solved = np.empty(0), {}
    for region in regions:
        cache.check()
        size = 2 * len(table := cache.fetch(source, region)) ** 2
        room = room if size <= len(room) else np.empty(size)
        solved[region] = solver.solve(table, room)
    return solved


def pool_far_rows(cache: WorkerCache, sample: Sample, layout: Layout, solver: LocalSolver) -> Matrix:
    """The task that makes a few rows stand for all: one from each cell of the sample, with the cell's whole weight.

    Its target is the trend plus the cell's mean residual: with that weight, a single row's noise would be fitted.
    """
    table = sample.table[:TREND_ROWS]
    cells = split(layout.place(table), max(len(table) / FAR_ROWS, 1))[1]
    table, starts = table[np.concatenate(cells)], np.cumsum([0, *map(len, cells[:-1])])
    X, weights, Y = Members.of(table, solver.n_features)
    weights *= sample.n_distinct / len(table)
    fitted = np.zeros(Y.shape)
    solver.engine.multiply(
        np.ascontiguousarray(X), solver.trend.centres, Operands(solver.trend.coefficients, fitted)
    )
    Y += np.repeat(fitted[starts], list(map(len, cells)), axis=0) - fitted
    return pooled(table, starts, solver.n_features)


def _change(rows: _ShardRows, region: int, solver: LocalSolver, layout: Layout, far: Matrix) -> Vector:
    """The mean squared change of a region's predictions at some of its own rows, held out, if it gets more rows.

    It is the larger of two changes. One solve has a larger halo; with the same trend it would hide that trend's error,
    and with none it would add an error of its own. The other has the `far` rows, which matter if a kernel is not local.
    """
    usual, larger = rows.members(region), rows.members(region, layout.sizes.enlarged)
    if len(larger) == len(usual):
        return np.zeros(len(solver.alphas))
    wider = np.concatenate([usual, far[~np.isin(layout.merger.keys(far), layout.merger.keys(usual))]])
    count = -(-min(len(rows.regions[region]), len(usual) - 1) // HELD_OUT_ONE_IN)
    Z = usual[:count, : solver.n_features]
    first, *others = (
        one.predict(table[count:], Z)
        for one, table in ((solver, usual), (solver.with_half_trend(), larger), (solver, wider))
    )
    return np.square(first - np.array(others)).mean(axis=1).max(axis=0)
