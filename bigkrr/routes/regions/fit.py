"""The route by regions, as the driver sees it: sample, shuffle the rows to shards, and solve each shard in one task."""

import math
import operator
import uuid
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from bigkrr.arrays import Matrix, Vector, ratio
from bigkrr.errors import BudgetError, InputError, StorageError
from bigkrr.kernels.geometry import Geometry
from bigkrr.kernels.kernel import Kernel
from bigkrr.model.bases import RowBasis
from bigkrr.model.function import Fit, Record
from bigkrr.model.regions import RegionBasis, Regions, Splits
from bigkrr.model.segments import Segments
from bigkrr.progress import format_bytes, logger
from bigkrr.routes.preparation import Prepared
from bigkrr.routes.regions import sampling, shards
from bigkrr.routes.regions.local import FLOOR, MISFIT, RESIDUAL, RIGHT_SIDE, LocalSolver
from bigkrr.routes.regions.partition import ShardTree
from bigkrr.routes.regions.plan import WITH_BORDER, RegionsPlan
from bigkrr.routes.regions.sampling import Merger, Sample
from bigkrr.routes.regions.shards import NONCE, Exchange, Layout, Shuffled, SolvedShard
from bigkrr.routes.route import Route
from bigkrr.routes.session import Session
from bigkrr.rows.sources import BLOCK_BYTES, MemoryRows, Rows
from bigkrr.runtime.blas import single_threaded_blas
from bigkrr.runtime.rounds import Call, Slot, stream, unique_name
from bigkrr.runtime.scratch import Scratch
from bigkrr.runtime.worker_cache import BlockList
from bigkrr.solvers.solution import Solution, stop_reason
from bigkrr.storage.chunks import read_record, write_record
from bigkrr.storage.folder import Folder
from bigkrr.storage.lease import lease

GEOMETRY_ROWS = 1024
AXIS_NOISE = 1e-4  # Lets the axes tell rows apart that differ only where the sample is constant.
LEAST_ROUNDS, MOST_TURNS = 8, 4  # A round gives each thread at most so many shards.
DISTANCE_FACTOR = 1.5  # On the change that a check's further rows make: all the rows would make more.
SHUFFLED = "shuffled-"


class RegionsSystem(NamedTuple):
    """Targets and penalties. A fold has `weights` of its own; it is neither kept nor checked against larger regions."""

    Y: Rows
    alphas: Vector
    weights: Rows | None = None


@dataclass(frozen=True, kw_only=True)
class RegionsSolution(Solution):
    """A solution whose coefficients and intercept are the trend's."""

    basis: RegionBasis
    misfits: Vector
    distance: float


class RegionsRoute(Route):
    """Solves overlapping regions exactly. The driver holds a sample and the splits, and passes other rows on."""

    plan: RegionsPlan
    remedy = "Raise alpha or tol"

    def __init__(self, session: Session, data: Prepared, kernel: Kernel, plan: RegionsPlan) -> None:
        super().__init__(session, data, kernel, plan)
        self._merger = Merger.of(kernel, data.X.shape[1], session.seed)

    def system(self, Y: Rows, alphas: Vector) -> RegionsSystem:
        return RegionsSystem(Y, alphas)

    def solve(self, system: RegionsSystem) -> RegionsSolution:
        Y, alphas, sizes, is_fold = system.Y, system.alphas, self.plan.sizes, system.weights is not None
        sources = self.data.X, Y, system.weights or self.data.weight_rows
        sample, layout = self._lay_out(sources)
        solver = self._fit_trend(sample, alphas)
        content = alphas, self.data.fit_intercept, self._session.seed, sizes, len(layout.shards)
        kept = None if is_fold else self._solve_folder(Y, *content)
        # Some regions are solved again with more rows, to estimate the distance. They are spread evenly.
        n_checks = np.diff(
            np.linspace(0.5, sizes.n_checks * (not is_fold) + 0.5, len(layout.shards) + 1) // 1
        )
        far = self._on_any_worker(shards.pool_far_rows, sample, layout, solver) if n_checks.any() else None
        with self._exchange(kept, 2 * sample.n_distinct * sizes.row_bytes) as (exchange, scratch):
            done = _finished_shards(kept) if kept else {}
            resumed, wanted = len(done), np.array([index not in done for index in range(len(layout.shards))])

            def arguments(index: int) -> tuple[Any, ...]:
                return layout, solver, sample.targets.mean, int(n_checks[index]), far, exchange

            for index, shard in self._each_shard(shards.solve, arguments, sources, layout, wanted, exchange):
                done[index] = shard = exchange.put_shard(index, shard) if exchange else shard
                if kept:
                    write_record(kept, f"shard-{index}.index", **shard.to_record())
        parts = [done[index] for index in sorted(done)]
        tables = Segments.joined([part.tables for part in parts], scratch)
        if not self.plan.disk or tables.nbytes <= BLOCK_BYTES:
            tables = tables.load()
        regions = layout.regions([part.splits for part in parts], tables)
        solution = self._solution(solver, regions, _total_squares(parts, sample, alphas))
        return replace(solution, distance=_distance(parts), resumed_from=resumed)

    def to_fit(self, solution: RegionsSolution) -> Fit:
        n_regions = len(solution.basis.regions.splits) + 1
        report = self._report(solution, "direct", distance=solution.distance, n_regions=n_regions)
        norms = np.full(len(solution.alphas), np.nan)  # A function that jumps between regions has none.
        return self._fit_of(
            solution, solution.basis, norms, report, Record(None, arrays={"misfits": solution.misfits})
        )

    def gather(self, Y: Rows, Z: Matrix) -> tuple[Sample, Regions]:
        """The sample, and the unsolved tables of the regions that the rows Z lie in. The other tables are empty."""
        sources = self.data.X, Y, self.data.weight_rows
        sample, layout = self._lay_out(sources)
        points = layout.geometry.place(Z, float)
        homes = layout.shards.splits.locate(points)
        wanted = np.isin(np.arange(len(layout.shards)), homes)

        def arguments(index: int) -> tuple[Any, ...]:
            return layout, points[homes == index]

        with self._exchange(None, 0, wanted.mean()) as (exchange, _):
            found = dict(self._each_shard(shards.gather, arguments, sources, layout, wanted, exchange))
        empty = Splits.none(points.shape[1]), Segments.of([sample.table[:0]])
        subtrees, tables = zip(*(found.get(index, empty) for index in range(len(wanted))), strict=True)
        return sample, layout.regions(subtrees, Segments.joined(tables))

    def solve_gathered(self, name: str, sample: Sample, regions: Regions, alphas: Vector) -> RegionsSolution:
        """Solve the regions that `gather` gave, perhaps for another kernel. The solution holds only inside those.

        The workers keep them under `name`, for later solves on this runtime.
        """
        solver = self._fit_trend(sample, alphas)
        unsolved = BlockList(map(regions.tables.segment, range(len(regions.splits) + 1)))
        tables, filled = list(unsolved), np.flatnonzero(regions.tables.sizes)

        def make_calls(slots: list[Slot]) -> list[Call]:
            shares = (own.tolist() for own in np.array_split(filled, len(slots)))
            return [
                Call(slot, shards.solve_tables, (solver, name, own), [(name, index) for index in own])
                for slot, own in zip(slots, shares, strict=True)
                if own
            ]

        self.runtime.allow(self.plan.memory_allowance, self.plan.disk_allowance)
        self.runtime.provide(name, unsolved)
        solved = self.runtime.run("regions", make_calls, operator.or_)
        if not self.runtime.is_cluster:  # Nothing was sent, and the tables may be a copy.
            self.runtime.forget(name)
        for index, one in solved.items():
            tables[index] = solver.solved_table(tables[index], one.values)
        squares = np.sum([one.squares for one in solved.values()], axis=0)
        return self._solution(solver, replace(regions, tables=Segments.of(tables)), squares)

    def _fit_trend(self, sample: Sample, alphas: Vector) -> LocalSolver:
        """The solver of regions, with the trend that it takes from their targets."""
        self.progress.report("fitting the trend")
        engine, size = self.plan.engine(self.kernel), self.plan.sizes.region
        return self._on_any_worker(shards.make_solver, engine, sample, alphas, self.data.fit_intercept, size)

    def _on_any_worker(self, task: Callable[..., Any], *arguments: Any) -> Any:
        return self.runtime.run("trend", lambda slots: [Call(slots[0], task, arguments)])[0]

    def _solution(self, solver: LocalSolver, regions: Regions, squares: Matrix) -> RegionsSolution:
        """The solution that these solved regions make. Its residual is that of all their systems together."""
        residual, floor = np.sqrt(ratio(squares[[RESIDUAL, FLOOR]], squares[RIGHT_SIDE]))
        trend = solver.trend
        return RegionsSolution(
            trend.coefficients,
            trend.intercept,
            solver.alphas,
            residual,
            floor,
            stop_reason("stagnation", residual, floor, self.tol),
            basis=RegionBasis(
                RowBasis(solver.engine.kernel, MemoryRows(trend.centres), solver.n_features), regions
            ),
            misfits=solver.units * np.sqrt(np.maximum(squares[MISFIT], 0) + trend.norms**2),
            distance=0.0,
        )

    def _lay_out(self, sources: Sequence[Rows | None]) -> tuple[Sample, Layout]:
        """Draw the sample, and take the geometry and the upper splits from it."""
        self.runtime.allow(self.plan.memory_allowance, 0)
        sizes, found = self.plan.sizes, list[Sample]()
        for wave in self._pass(
            "sampling the rows", sources, sampling.draw, (self._merger, sizes.sample), sampling.joined
        ):
            found = sampling.joined(found, wave)
        (sample,) = found
        X = sample.members.X
        with single_threaded_blas():  # So that any machine cuts the same shards.
            geometry = Geometry.of(self.kernel, X[:GEOMETRY_ROWS])
            if (axes := geometry.axes) is not None:
                noise = AXIS_NOISE * np.random.default_rng(0).standard_normal(axes.shape)
                geometry = replace(geometry, axes=axes + noise)
            most = replace(sizes, n_rows=sample.n_distinct).shard * len(X) / sample.n_distinct
            return sample, Layout(self._merger, geometry, ShardTree.of(geometry.place(X, float), most), sizes)

    def _pass(
        self,
        phase: str,
        sources: Sequence[Rows | None],
        task: Callable[..., Any],
        arguments: tuple[Any, ...],
        combine: Callable[[Any, Any], Any] | None = None,
    ) -> Iterator[Any]:
        X, row_bytes = self.data.X, self.plan.sizes.row_bytes
        height = max(min(BLOCK_BYTES, self.plan.dealt_bytes) // row_bytes, 1)
        height = min(height, X.block_rows(), -(-len(X) // self.plan.threads))
        most = max(self.plan.dealt_bytes // (height * row_bytes), 1)
        return stream(self.runtime, phase, sources, height, task, arguments, combine, most_blocks=most)

    def _each_shard(
        self,
        task: Callable[..., Any],
        arguments: Callable[[int], tuple[Any, ...]],
        sources: Sequence[Rows | None],
        layout: Layout,
        wanted: Vector,
        exchange: Exchange | None,
    ) -> Iterator[tuple[int, Any]]:
        """Shuffle the rows to the `wanted` shards, and yield each one's number and the result of a task on it."""
        if not wanted.any():
            return
        blocks = []
        for wave in self._pass("shuffling the rows", sources, shards.deal, (layout, wanted, exchange)):
            blocks += [exchange.put_block(block) if exchange else block for own in wave for block in own]
        source = Shuffled(blocks, layout.merger, int(WITH_BORDER * layout.sizes.shard))
        name = unique_name("shards")
        sizes = np.minimum(np.sum([block.sizes for block in blocks], axis=0), 2 * source.most_rows)
        # Shards of like size share a round, so that no thread waits for long.
        waiting = [index for index in np.argsort(-sizes, kind="stable").tolist() if wanted[index]]
        turns = int(np.clip(len(waiting) // (LEAST_ROUNDS * self.plan.threads), 1, MOST_TURNS))
        most = len(waiting)
        if not self.runtime.reaches(source):  # Then a round's rows and results pass through the driver.
            turns = 1
            most = self._session.resources().driver_memory // (4 * sizes.max() * self.plan.sizes.row_bytes)
        taken: list[int] = []

        def make_calls(slots: list[Slot]) -> list[Call]:
            busy = [slot for slot in slots if slot.thread < self.plan.busy_threads]
            count = turns * len(slots) if len(busy) == len(slots) else len(busy)
            taken[:] = waiting[: max(min(count, most), 1)]
            return [
                Call(slot, task, (name, index, *arguments(index)), [(name, index)])
                for index, slot in zip(taken, (busy + busy[::-1]) * turns, strict=False)
            ]

        self.runtime.provide(name, source)
        try:
            while waiting:
                self.progress.report("solving regions", 1 - len(waiting) / len(wanted))
                results = self.runtime.run("regions", make_calls)
                del waiting[: len(taken)]
                yield from zip(taken, results, strict=True)
        finally:
            self.runtime.forget(name)

    @contextmanager
    def _exchange(
        self, kept: Folder | None, size: int, share: float = 1.0
    ) -> Iterator[tuple[Exchange | None, Any]]:
        """Where tasks leave their rows, or `None` for memory; and the owner of any scratch directory.

        The regions take `size` bytes there, and stay. This `share` of the rows is shuffled, and is removed at the end.
        """
        if kept is None and not self.plan.disk:
            yield None, None
            return
        budget, passing, scratch = self.runtime.budget, int(share * self.plan.sizes.stored_bytes), None
        with ExitStack() as stack:
            if kept is None:
                scratch = Scratch()
                weakref.finalize(scratch, budget.release_disk, size)
                stack.callback(budget.release_disk, passing)
                budget.claim_disk(size + passing, f"A fit by regions, of {format_bytes(size + passing)},")
            else:
                if budget.disk_left is not None and size + passing > budget.disk_left:
                    raise BudgetError(
                        f"A fit by regions writes {format_bytes(size + passing)}. Raise disk_limit."
                    )
                stack.enter_context(lease(kept, self.progress))
                kept.remove_all([name for name in kept.names() if name.startswith(SHUFFLED)])
            folder = kept or Folder(scratch.path)  # type: ignore[union-attr]
            exchange = Exchange(folder / f"{SHUFFLED}{uuid.uuid4().hex}", folder, kept is not None)
            exchange.shuffled.write(NONCE, b"\n")
            try:
                yield exchange, scratch
            finally:
                with suppress(StorageError):  # The next run removes it.
                    exchange.shuffled.remove()


def _total_squares(parts: list[SolvedShard], sample: Sample, alphas: Vector) -> Matrix:
    """The shards' summed `squares`. Rows that were merged add their spread about their means to the misfit."""
    squares = np.sum([part.squares for part in parts], axis=0)
    if sum(part.n_rows for part in parts) < sample.n_rows:
        total = np.square(sample.targets.spread / sample.deviations)
        within = np.maximum(total - sum(part.moments for part in parts), 0)
        squares[MISFIT] += np.resize(within, len(alphas)) / alphas
    return squares


def _distance(parts: list[SolvedShard]) -> float:
    """The estimated distance from the exact model. Unchecked shards change as the others do, for their misfit."""
    if not (checked := [part for part in parts if not np.isnan(part.changes).any()]):
        return 0.0
    whole, seen = (sum(max(part.squares[MISFIT].sum(), 1e-300) for part in own) for own in (parts, checked))
    changes = np.sum([part.changes for part in checked], axis=0) * (whole / seen)
    return DISTANCE_FACTOR * math.sqrt(changes.max() / sum(part.n_rows for part in parts))


def _finished_shards(folder: Folder) -> dict[int, SolvedShard]:
    """The shards that an earlier run left whole."""
    found = {}
    for name in (name for name in folder.names() if name.startswith("shard-") and name.endswith(".index")):
        index = int(name.removeprefix("shard-").removesuffix(".index"))
        if record := read_record(folder, name):
            shard = SolvedShard.from_record(record, folder, index)
            try:
                shard.tables.read()
                found[index] = shard
            except InputError:
                logger.warning("shard %d in %s is damaged, and will be solved again", index, folder)
    return found
