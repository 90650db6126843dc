"""The tasks on a worker's row blocks of the factor F.

F grows by panels of columns. A panel of one row block follows from that block's rows, its earlier panels and a
small `Step`, so any worker can make it again.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from dask.sizeof import sizeof

from bigkrr.arrays import Block, Indices, Matrix, Vector, spans
from bigkrr.errors import BudgetError
from bigkrr.kernels.engine import Engine
from bigkrr.rows.blocks import Partition
from bigkrr.runtime.worker_cache import ChunkDirectory, WorkerCache
from bigkrr.solvers.nogil_lapack import multiply_lower_in_place, subtract_product
from bigkrr.storage.chunks import ChunkStore

FORMAT = {"format": "factor panel", "version": 1}
PRODUCT_ROWS = 1024
# OpenBLAS copies the whole of a large matrix before it multiplies, but not a small one. With a few vectors, that
# copy would be most of the work.
SLAB_ROWS, THIN = 64, range(2, 31)


@dataclass(frozen=True)
class Step:
    """The next panel is (k(X, pivots) − F @ coupling) @ inverse, in the type of `inverse`."""

    pivots: Block  # Rows of X.
    coupling: Matrix  # (rank so far, width)
    inverse: Matrix  # (width, width), and upper triangular

    def __sizeof__(self) -> int:
        return int(sizeof(self.pivots)) + self.coupling.nbytes + self.inverse.nbytes


@dataclass(frozen=True)
class PanelKind:
    """The name, width and type of one panel of F."""

    name: str  # Follows from its step and all the earlier ones.
    width: int
    dtype: str


@dataclass(frozen=True)
class Panels:
    """How to get any panel, on any worker. The float64 panels come first."""

    name: str  # Of the `BlockSource` of steps.
    rows: str
    partition: Partition
    engine: Engine
    directory: ChunkDirectory
    kinds: tuple[PanelKind, ...] = ()

    @property
    def rank(self) -> int:
        return sum(kind.width for kind in self.kinds)

    @property
    def notes(self) -> str:
        return self.directory.name

    def of(self, cache: WorkerCache, block: int) -> list[Matrix]:
        cache.check()
        panels: list[Matrix] = []
        for kind in self.kinds:
            panel = cache.notes(self.notes).get((block, kind.name))
            panels.append(
                panel if isinstance(panel, np.ndarray) else self._recover(cache, block, panels, panel)
            )
        return panels

    def _recover(
        self, cache: WorkerCache, block: int, earlier: list[Matrix], store: ChunkStore | None
    ) -> Matrix:
        """Read or compute the next panel. `store` is where this worker left it, if it has met it."""
        kind, is_new = self.kinds[len(earlier)], store is None
        if is_new and self.directory.is_kept:
            store = self._store(cache, kind)
        panel = None if store is None else store.read(block, 0, verify=is_new or not store.folder.is_local)
        is_stored = panel is not None
        panel = (
            self._compute(cache, block, earlier) if panel is None else panel[: self.partition.count(block)]
        )
        key = block, kind.name
        is_held = is_new and cache.keep(self.notes, key, panel.copy() if is_stored else panel, panel.nbytes)
        if is_held and store is None:
            return panel
        store = store or self._store(cache, kind)
        if is_new and not cache.reserve_disk(self.notes, store.chunk_bytes):
            if is_held:
                return panel
            raise BudgetError(
                "The preconditioner fits neither in a worker's memory nor on its disk. "
                "Lower rank, raise memory_limit or disk_limit, or add workers."
            )
        if not is_stored:
            store.write(block, 0, panel)
        cache.notes(self.notes).setdefault(key, store)
        return panel

    def _compute(self, cache: WorkerCache, block: int, earlier: list[Matrix]) -> Matrix:
        step: Step = cache.fetch(self.name, len(earlier))
        engine = replace(self.engine, dtype=self.kinds[0].dtype)
        remainder, start = engine.tile(cache.fetch(self.rows, block), step.pivots), 0
        for panel in earlier:
            # What the float64 panels leave is small, and float32 keeps enough of its digits.
            remainder = remainder.astype(panel.dtype, copy=False)
            coupling = np.ascontiguousarray(step.coupling[start : start + panel.shape[1]], panel.dtype)
            subtract_product(remainder.T, coupling.T, panel.T)
            start += panel.shape[1]
        return multiply_lower_in_place(step.inverse.T, remainder.astype(step.inverse.dtype, copy=False).T).T

    def _store(self, cache: WorkerCache, kind: PanelKind) -> Any:
        notes = cache.notes(self.notes)
        if kind.name not in notes:
            shape, chunk = (self.partition.n_rows, kind.width), (self.partition.size, kind.width)
            directory = self.directory / kind.name
            store = ChunkStore(directory.at(cache), shape, chunk, kind.dtype, FORMAT, directory.name)
            store.create()
            notes[kind.name] = store
        return notes[kind.name]


def task_bytes(size: int, rank: int, width: int) -> int:
    """One task's memory: a new panel with what it is made from, and FᵀWF with the rows that are joined for it."""
    return 24 * size * width + 16 * rank * (rank + min(max(rank, PRODUCT_ROWS), size))


def newest_squares(cache: WorkerCache, panels: Panels, blocks: list[int]) -> dict[int, Vector]:
    """What the newest panel takes from the diagonal, by block. This call is what first computes the panel."""
    newest = ((block, panels.of(cache, block)[-1]) for block in blocks)
    return {block: np.einsum("ij,ij->i", panel, panel) for block, panel in newest}


def take_rows(cache: WorkerCache, panels: Panels, blocks: list[int], indices: Indices) -> dict[int, Matrix]:
    """Rows of F, by block."""
    owners, offsets = panels.partition.locate(indices)
    wanted = ((block, offsets[owners == block]) for block in blocks)
    return {
        block: np.hstack([panel[rows] for panel in panels.of(cache, block)])
        for block, rows in wanted
        if len(rows)
    }


def project(cache: WorkerCache, panels: Panels, blocks: list[int], V: Matrix) -> Matrix:
    """These blocks' part of FᵀV, given their rows of V."""
    total = np.zeros((V.shape[1], panels.rank))
    for block, span in zip(blocks, panels.partition.only(blocks), strict=True):
        total += np.hstack(
            [_thin_times(V[span].astype(panel.dtype), panel) for panel in panels.of(cache, block)]
        )
    return total.T


def expand(cache: WorkerCache, panels: Panels, blocks: list[int], C: Matrix) -> dict[int, Matrix]:
    """F @ C, by block."""
    ends = np.cumsum([kind.width for kind in panels.kinds])
    parts = [part.astype(kind.dtype) for part, kind in zip(np.split(C, ends[:-1]), panels.kinds, strict=True)]
    return {
        block: sum(map(_times_thin, panels.of(cache, block), parts), np.zeros((1, 1))) for block in blocks
    }


def weighted_products(cache: WorkerCache, panels: Panels, blocks: list[int], weights: Vector) -> Matrix:
    """These blocks' part of FᵀWF, given their weights. Rows without weight cost nothing."""
    n_double = sum(kind.dtype == "float64" for kind in panels.kinds)
    split = sum(kind.width for kind in panels.kinds[:n_double])
    total = np.zeros((panels.rank, panels.rank))
    for block, span in zip(blocks, panels.partition.only(blocks), strict=True):
        parts, roots = panels.of(cache, block), np.sqrt(weights[span])
        used = np.flatnonzero(roots)
        for few in spans(len(used), max(PRODUCT_ROWS, panels.rank)):
            rows = few if len(used) == len(roots) else used[few]
            double, single = (
                _scaled_rows(group, rows, roots) for group in (parts[:n_double], parts[n_double:])
            )
            total[:split, :split] += double.T @ double
            total[:split, split:] += double.T @ single if split else 0
            total[split:, split:] += single.T @ single
    total[split:, :split] = total[:split, split:].T
    return total


def _thin_times(V: Matrix, panel: Matrix) -> Matrix:
    """Vᵀ @ panel"""
    (slabs, rest), (weights, others) = _slabs(panel, V.shape[1]), _slabs(V, V.shape[1])
    return (weights.mT @ slabs).sum(axis=0) + others.T @ rest


def _times_thin(panel: Matrix, C: Matrix) -> Matrix:
    slabs, rest = _slabs(panel, C.shape[1])
    return np.concatenate([(slabs @ C).reshape(-1, C.shape[1]), rest @ C])


def _slabs(A: Matrix, n_vectors: int) -> tuple[Matrix, Matrix]:
    """A stack of its first rows, and the rest."""
    count = len(A) // SLAB_ROWS if n_vectors in THIN else 0
    return A[: count * SLAB_ROWS].reshape(count, SLAB_ROWS, A.shape[1]), A[count * SLAB_ROWS :]


def _scaled_rows(panels: list[Matrix], rows: slice | Indices, roots: Vector) -> Matrix:
    roots = roots[rows]
    if not panels:
        return np.empty((len(roots), 0))
    joined = np.hstack([panel[rows] for panel in panels])
    if (roots != 1).any():
        joined *= roots.astype(joined.dtype)[:, None]
    return joined
