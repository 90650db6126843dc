"""Randomly pivoted Cholesky in blocks (Chen, Epperly, Tropp and Webber): K ≈ F Fᵀ, with F held by the workers.

Pivots are drawn from all rows, in proportion to weight × the diagonal that F has not yet explained. Drawing from
a subsample would miss the outliers, which are what makes a system stiff.
"""

import operator
from collections.abc import Callable
from dataclasses import replace
from itertools import islice
from typing import Any, Protocol

import numpy as np
from scipy.linalg import lapack

from bigkrr.arrays import EPSILON, Indices, Matrix, Vector, column_peaks, compact, ratio
from bigkrr.kernels.engine import Engine
from bigkrr.preconditioners.low_rank import panels as tasks
from bigkrr.preconditioners.low_rank.panels import PanelKind, Panels, Step
from bigkrr.progress import logger
from bigkrr.rows.blocks import Partition
from bigkrr.rows.sources import Rows
from bigkrr.runtime.rounds import Call, Runtime, Slot, unique_name
from bigkrr.runtime.worker_cache import BlockList, ChunkDirectory
from bigkrr.storage.chunks import fingerprint, read_record, write_record
from bigkrr.storage.folder import Folder

FLOAT32_EPSILON = float(np.finfo(np.float32).eps)
# A panel may be float32 once its rounding, ε × the remaining trace, is this share of alpha.
FLOAT32_SHARE = 0.06
KEPT_SHARE = 10.0  # That bound is far from tight, so a panel that is there already serves smaller alphas too.
NOISE = 100  # A pivot must be this many rounding errors large.
REDUNDANT = 1e-5  # A pivot that its own block explains this well adds nothing.


class PanelFactor:
    """A `TallMatrix` in row blocks on the workers, which grows by panels of columns. The driver never holds it."""

    def __init__(self, runtime: Runtime, panels: Panels) -> None:
        self._runtime, self.panels = runtime, panels
        self._steps = BlockList()
        self._slots: list[Slot] = []
        self._assignments: dict[Slot, list[int]] = {}
        runtime.provide(panels.name, self._steps)

    @property
    def rank(self) -> int:
        return self.panels.rank

    @property
    def kinds(self) -> tuple[PanelKind, ...]:
        return self.panels.kinds

    @property
    def is_low_precision(self) -> bool:
        return any(kind.dtype == "float32" for kind in self.kinds)

    def append(self, step: Step, name: str) -> Vector:
        """Add a panel, and return the sum of its squares in each row."""
        self._steps.append(step)
        kind = PanelKind(name, len(step.inverse), step.inverse.dtype.name)
        self.panels = replace(self.panels, kinds=(*self.kinds, kind))
        return self._by_block("factor", tasks.newest_squares)

    def take(self, indices: Indices) -> Matrix:
        """F[indices], for rising indices."""
        return (
            self._by_block("pivots", tasks.take_rows, indices) if self.rank else np.empty((len(indices), 0))
        )

    def project(self, V: Matrix) -> Matrix:
        """FᵀV"""
        return self._summed("project", tasks.project, V)

    def expand(self, C: Matrix) -> Matrix:
        """F @ C"""
        scale = np.abs(C).max(axis=0)
        product = self._by_block("expand", tasks.expand, ratio(C, scale))
        return np.multiply(product, scale, out=product)

    def weighted_products(self, weights: Vector) -> Matrix:
        """FᵀWF"""
        return self._summed("factor-products", tasks.weighted_products, weights)

    def close(self) -> None:
        self._runtime.forget(self.panels.name, self.panels.notes)

    def _by_block(self, label: str, task: Callable[..., Any], *arguments: Any) -> Matrix:
        results = self._runtime.run(label, lambda slots: self._calls(slots, task, lambda _: arguments))
        parts = {block: part for result in results for block, part in result.items()}
        return np.concatenate([parts[block] for block in sorted(parts)])

    def _summed(self, label: str, task: Callable[..., Any], V: Matrix) -> Matrix:
        scale = column_peaks(V)  # Keeps tiny and huge columns inside float32's range.

        def own_rows(blocks: list[int]) -> tuple[Matrix]:
            rows = np.concatenate(
                [V[self.panels.partition.span(block)] for block in blocks], dtype=np.float64
            )
            return (np.divide(rows, scale, out=rows, where=scale != 0),)

        return (
            self._runtime.run(label, lambda slots: self._calls(slots, task, own_rows), operator.add) * scale
        )

    def _calls(
        self, slots: list[Slot], task: Callable[..., Any], arguments: Callable[[list[int]], tuple[Any, ...]]
    ) -> list[Call]:
        panels = self.panels
        steps = [(panels.name, index) for index in range(len(self._steps))]
        return [
            Call(
                slot,
                task,
                (panels, blocks, *arguments(blocks)),
                [*steps, *((panels.rows, b) for b in blocks)],
            )
            for slot, blocks in self._assign(slots).items()
        ]

    def _assign(self, slots: list[Slot]) -> dict[Slot, list[int]]:
        """The blocks of each slot. Moving one means computing it again, so as few move as possible."""
        if slots != self._slots:
            shares = dict(zip(slots, map(len, self.panels.partition.deal(len(slots))), strict=True))
            assignments = {slot: self._assignments.get(slot, [])[:share] for slot, share in shares.items()}
            free = iter(sorted(set(range(len(self.panels.partition))).difference(*assignments.values())))
            for slot, assigned in assignments.items():
                assigned += islice(free, shares[slot] - len(assigned))
            self._slots = slots
            self._assignments = {slot: assigned for slot, assigned in assignments.items() if assigned}
        return self._assignments


Traces = list[tuple[int, float]]  # (rank, the weighted trace of K − F Fᵀ)


class BlockedKernel(Protocol):
    """What the factor needs of K: its diagonal, and the row blocks that the workers can fetch."""

    rows: Rows
    engine: Engine

    @property
    def diagonal(self) -> Vector: ...

    @property
    def partition(self) -> Partition: ...

    @property
    def row_source(self) -> str: ...


class PivotedCholesky:
    """Grows a factor. With a `folder`, the steps are kept there, and those of an earlier run are taken up."""

    def __init__(
        self, factor: PanelFactor, matrix: BlockedKernel, weights: Vector, seed: int, folder: Folder | None
    ) -> None:
        self.factor = factor
        self._rows, self._engine, self._weights = matrix.rows, matrix.engine, weights
        self._seed, self._folder = seed, folder
        self._remaining = matrix.diagonal.copy()
        self._noise = np.broadcast_to(NOISE * EPSILON * np.abs(compact(matrix.diagonal)), len(weights))
        self.traces: Traces = [(0, self._trace())]

    @staticmethod
    def driver_bytes(rank: int, width: int, row_bytes: int) -> int:
        """The driver's memory for the pivots' rows."""
        return (rank + width) * row_bytes

    def serves(self, alpha: float) -> bool:
        """Whether the panels so far are precise enough for this alpha."""
        in_float32 = (
            trace
            for kind, (_, trace) in zip(self.factor.kinds, self.traces, strict=False)
            if kind.dtype == "float32"
        )
        return FLOAT32_EPSILON * max(in_float32, default=0) <= KEPT_SHARE * alpha

    def resume(self, most: int, alpha: float) -> bool:
        """Take up the next kept step, if it continues this factor, suits this alpha and stays within `most`."""
        record = None if self._folder is None else read_record(self._folder, self._record_name)
        if (
            record is None
            or str(record["after"]) != self._newest
            or self.factor.rank + len(record["indices"]) > most
        ):
            return False
        if record["inverse"].dtype == np.float32 and self._next_dtype(alpha) == np.float64:
            return False
        self._append(record["indices"], record["coupling"], record["inverse"])
        return True

    def grow(self, width: int, alpha: float) -> bool:
        """Add up to `width` columns; false if nothing is left to explain.

        An alpha of 0 keeps them in float64.
        """
        dtype = self._next_dtype(alpha)
        noise = self._noise_with(dtype)
        is_open = (self._remaining > noise) & (self._weights * self._remaining > 0)
        indices = self._draw(np.flatnonzero(is_open), width)
        if not len(indices):
            return False
        pivots, known = self._rows.take(indices), self.factor.take(indices).astype(np.float64)
        block = self._engine.tile(pivots, pivots) - known @ known.T
        # Duplicate rows make the block singular. Scaled so, pivoting stops where only noise is left.
        scale = np.sqrt(np.maximum(noise[indices], REDUNDANT * self._remaining[indices]))
        triangle, order, rank, _ = lapack.dpstrf(block / scale / scale[:, None], tol=1.0)
        if rank == 0 or not triangle[0, 0] > 1:
            return False
        kept = order[:rank] - 1
        inverse = lapack.dtrtri(np.triu(triangle[:rank, :rank]) * scale[kept])[0]
        step = indices[kept], np.ascontiguousarray(known[kept].T), np.ascontiguousarray(inverse, dtype)
        if self._folder is not None:
            arrays = dict(zip(("indices", "coupling", "inverse"), step, strict=True))
            write_record(self._folder, self._record_name, after=self._newest, **arrays)
        self._append(*step)
        return True

    def _append(self, indices: Indices, coupling: Matrix, inverse: Matrix) -> None:
        self._noise = self._noise_with(inverse.dtype)
        name = fingerprint(self._newest, indices, coupling, inverse)
        self._remaining -= self.factor.append(Step(self._rows.take(indices), coupling, inverse), name)
        self._remaining[indices] = 0
        self.traces.append((self.factor.rank, self._trace()))

    @property
    def _newest(self) -> str:
        return self.factor.kinds[-1].name if self.factor.kinds else ""

    @property
    def _record_name(self) -> str:
        return f"step-{len(self.factor.kinds)}"

    def _trace(self) -> float:
        return float(self._weights @ np.maximum(self._remaining, 0))

    def _next_dtype(self, alpha: float) -> Any:
        is_in_range = 1e-20 < self._remaining.max() < 1e20
        is_low_precision = is_in_range and FLOAT32_EPSILON * self.traces[-1][1] < FLOAT32_SHARE * alpha
        return np.float32 if is_low_precision or self.factor.is_low_precision else np.float64

    def _noise_with(self, dtype: Any) -> Vector:
        if dtype == np.float64:  # What remains is no more than the diagonal was.
            return self._noise
        return np.maximum(self._noise, NOISE * np.finfo(dtype).eps * self._remaining)

    def _draw(self, candidates: Indices, count: int) -> Indices:
        """A weighted sample without replacement: the earliest of exponential clocks."""
        if len(candidates) <= count:
            return candidates
        random = np.random.default_rng([self._seed, len(self.factor.kinds)])
        clocks = self._remaining[candidates]
        clocks *= self._weights[candidates]
        clocks /= clocks.max()
        np.divide(random.exponential(size=len(candidates)), clocks, out=clocks)
        return np.sort(candidates[np.argpartition(clocks, count)[:count]])


class LowRank:
    """One kernel's low-rank factor, which grows as the systems that it has to serve ask."""

    def __init__(
        self,
        runtime: Runtime,
        matrix: BlockedKernel,
        parent: ChunkDirectory | None,
        seed: int,
        ranks: tuple[int, int],
        next_width: Callable[[Traces, float], int],
    ) -> None:
        """`ranks` are the expected and the largest. `next_width` takes alpha, and gives 0 if growth does not pay."""
        self._runtime, self._matrix, self._parent, self._seed = runtime, matrix, parent, seed
        (self._expected, self._most), self._next_width = ranks, next_width
        self._cholesky: PivotedCholesky | None = None
        self._alpha = float("inf")  # The least that it has grown for.

    def factor(self, weights: Vector, alpha: float, is_precise: bool) -> PanelFactor:
        """The factor for this alpha, grown further if that is smaller. The first call's weights choose the pivots."""
        if self._cholesky is not None:
            if not self._cholesky.serves(0 if is_precise else alpha):
                self.close()
            elif alpha >= self._alpha:
                return self._cholesky.factor
        self._cholesky = cholesky = self._cholesky or self._begin(weights)
        factor, float32_below, self._alpha = cholesky.factor, 0 if is_precise else alpha, alpha
        while factor.rank < self._most:
            self._runtime.progress.report(
                "preconditioning", min(factor.rank / max(self._expected, 1), 0.99) ** 2
            )
            if not cholesky.resume(self._most, float32_below):
                width = min(self._next_width(cholesky.traces, alpha), self._most - factor.rank)
                if not (width and cholesky.grow(width, float32_below)):
                    break
        logger.debug("traces by rank: %s", cholesky.traces)
        return factor

    def close(self) -> None:
        if self._cholesky is not None:
            self._cholesky.factor.close()
            self._cholesky = None

    def _begin(self, weights: Vector) -> PivotedCholesky:
        logger.debug("beginning a factor")
        matrix = self._matrix
        partition, directory = matrix.partition, ChunkDirectory(unique_name("panels"))
        if self._parent is not None:
            directory = self._parent / f"factor-{fingerprint(partition.size, self._seed, weights)}"
        panels = Panels(unique_name("factor"), matrix.row_source, partition, matrix.engine, directory)
        factor = PanelFactor(self._runtime, panels)
        return PivotedCholesky(factor, matrix, weights, self._seed, directory.folder)
