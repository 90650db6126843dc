"""Block Vecchia as the driver sees it. A factor's parts are batches of supernodes, and its top is I + HᵀH."""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy import linalg

from bigkrr.arrays import EPSILON, Block, Matrix, spans
from bigkrr.errors import StorageError
from bigkrr.kernels.engine import Engine, finite
from bigkrr.kernels.geometry import Geometry
from bigkrr.preconditioners.block_vecchia import supernodes as tasks
from bigkrr.preconditioners.block_vecchia.supernodes import Landmarks, SupernodeBatch, Supernodes
from bigkrr.preconditioners.vecchia import ByPart, Stage, VecchiaFactor, VecchiaFactors
from bigkrr.rows.blocks import Partition
from bigkrr.rows.sources import Rows
from bigkrr.runtime.mapping import Tasks
from bigkrr.runtime.rounds import Call, Runtime, Slot, unique_name
from bigkrr.runtime.worker_cache import BlockList, WorkerCache

OWN_SHARE = 4  # One member in so many is the supernode's own.
BATCH_ROWS = 2560
SAMPLE_ROWS = 1024
LANDMARK_JITTER = 1e-8
ATTEMPTS = 6
PARTS_A_ROUND = 8  # For each thread, while building.


class BlockShape(NamedTuple):
    """The sizes of a block Vecchia factor, which the planner chooses."""

    width: int  # A supernode's members, its own rows among them.
    landmarks: int  # The rank of the Nyström approximation that is taken out first.

    @property
    def own(self) -> int:
        return self.width // OWN_SHARE


class BlockVecchia(VecchiaFactors):
    """Vecchia's factors of K, or of what a Nyström approximation on random landmarks leaves of it."""

    is_low_precision = True

    def __init__(self, runtime: Runtime, rows: Rows, engine: Engine, shape: BlockShape, seed: int) -> None:
        super().__init__(runtime)
        self._rows, self._engine, self.width = rows, engine, sum(shape)
        drawn = np.random.default_rng(seed).choice(
            len(rows), min(len(rows), max(SAMPLE_ROWS, shape.landmarks)), False
        )
        sample = rows.take(drawn)
        self._peak = float(np.abs(engine.kernel.diagonal(sample)).max()) or 1.0
        geometry = Geometry.of(engine.kernel, sample[:SAMPLE_ROWS])
        points = np.concatenate([geometry.place(rows.read(span)) for span in spans(len(rows), SAMPLE_ROWS)])
        self._landmarks = (
            self._factorise_landmarks(sample[: shape.landmarks].copy()) if shape.landmarks else None
        )
        self._batches = self._find_neighbours(Supernodes.of(points, shape.own), shape)
        self._n_parts = len(self._batches)

    def solve(self, problems: list[tuple[VecchiaFactor, Matrix]]) -> list[Matrix]:
        factors = [factor for factor, _ in problems]
        rank = 0 if self._landmarks is None else len(self._landmarks.inverse)
        vectors = {
            (factor.name, index): np.ascontiguousarray(R[batch.rows].T)
            for factor, R in problems
            for index, batch in enumerate(self._batches)
        }
        corrections = {factor.name: np.zeros((R.shape[1], rank)) for factor, R in problems}

        def apply(is_final: bool) -> ByPart:
            return self._apply_parts(factors, tasks.apply, (corrections, is_final), lambda *key: vectors[key])

        if rank:
            parts = apply(is_final=False)
            for factor in factors:
                total = np.sum([parts[factor.name, index] for index in range(self._n_parts)], axis=0)
                corrections[factor.name] = linalg.cho_solve(factor.top, total.T, check_finite=False).T.copy()
        parts, solutions = apply(is_final=True), []
        for factor, R in problems:
            solutions.append(np.zeros(R.shape))
            for index, batch in enumerate(self._batches):
                solutions[-1][batch.rows] += parts.pop((factor.name, index)).T
            solutions[-1] /= factor.alpha
        return solutions

    def _build(self, factor: VecchiaFactor, stage: Stage | None) -> None:
        roots = factor.roots / np.sqrt(factor.alpha)

        def inputs(cache: WorkerCache, index: int) -> tuple[Any, ...]:
            batch = self._batches[index]
            return batch, self._rows.take(batch.rows), roots[batch.rows]

        source, waiting, core = unique_name("parts"), set(range(self._n_parts)), np.zeros(())
        arguments, assigned = (self._engine, self._landmarks, factor.name, source), list[list[int]]()

        def make_calls(slots: list[Slot]) -> list[Call]:
            assigned[:] = ([i for i in own if i in waiting][:PARTS_A_ROUND] for own in self._assign(slots))
            return [
                Call(slot, tasks.build, (*arguments, parts), [(source, i) for i in parts])
                for slot, parts in zip(slots, assigned, strict=True)
                if parts
            ]

        self._runtime.provide(source, Tasks(inputs, lambda: None))
        while waiting:
            if stage is not None:
                done = 1 - len(waiting) / self._n_parts
                self._runtime.progress.report("preconditioning", stage[0] + stage[1] * done)
            core = core + self._runtime.run("supernodes", make_calls, operator.add)
            waiting.difference_update(*assigned)
        self._runtime.forget(source)
        if self._landmarks is not None:
            core.flat[:: len(core) + 1] += 1 + 100 * EPSILON * np.trace(core)
            factor.top = linalg.cho_factor(core, lower=True, check_finite=False)

    def _apply_parts(
        self,
        factors: list[VecchiaFactor],
        task: Callable[..., ByPart],
        arguments: tuple[Any, ...],
        vector: Callable[[str, int], Matrix],
    ) -> ByPart:
        """Run `task(cache, *arguments, vectors)` on each part's `vector`. A task leaves out the parts that it lacks."""
        names = list(dict.fromkeys(factor.name for factor in factors))

        def make_calls(slots: list[Slot]) -> list[Call]:
            return [
                Call(slot, task, (*arguments, {(name, i): vector(name, i) for name in names for i in parts}))
                for slot, parts in zip(slots, self._assign(slots), strict=True)
                if parts
            ]

        for _ in range(ATTEMPTS):
            results = self._runtime.run("precondition", make_calls)
            found = {key: value for result in results for key, value in result.items()}
            if len(found) == len(names) * self._n_parts:
                return found
            for factor in factors:  # The workers have changed.
                self._built[factor.name] = factor
                self._build(factor, None)
        raise StorageError("The workers keep losing the preconditioner. Look at their logs and their disks.")

    def _assign(self, slots: list[Slot]) -> list[range]:
        return _split(self._n_parts, len(slots))

    def _factorise_landmarks(self, rows: Block) -> Landmarks | None:
        """`None` if K is not definite on these rows. Random ones serve, since the supernodes see to the outliers."""
        K = finite(self._engine.tile(rows, rows))
        K.flat[:: len(K) + 1] += LANDMARK_JITTER * self._peak
        try:
            return Landmarks(rows, linalg.lapack.dtrtri(linalg.cholesky(K, lower=True), lower=True)[0])
        except linalg.LinAlgError:
            return None

    def _find_neighbours(self, supernodes: Supernodes, shape: BlockShape) -> list[SupernodeBatch]:
        source = unique_name("points")
        threads = self._runtime.resources().threads
        total = len(supernodes.rows)
        runs = _split(total, min(-(-total * shape.own // (BATCH_ROWS * threads)) * threads, total))

        def make_calls(slots: list[Slot]) -> list[Call]:
            return [
                Call(slot, tasks.gather, (source, [runs[i] for i in own], shape.width), [(source, 0)])
                for slot, own in zip(slots, _split(len(runs), len(slots)), strict=True)
                if own
            ]

        self._runtime.provide(source, BlockList([supernodes], is_reused=False))
        batches = [batch for found in self._runtime.run("neighbours", make_calls) for batch in found]
        self._runtime.forget(source)
        return batches


def _split(count: int, n_runs: int) -> list[range]:
    return Partition.even(count, 1).deal(n_runs)
