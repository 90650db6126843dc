"""Collect a stream of row blocks: in memory while they fit, and in zarr once they do not."""

import threading
import weakref
from typing import Any

import numpy as np
from scipy import sparse

from bigkrr.arrays import Block, Matrix
from bigkrr.errors import InputError
from bigkrr.rows.sources import MemoryRows, Rows
from bigkrr.rows.views import StackedRows
from bigkrr.rows.zarr_rows import ZarrRows
from bigkrr.runtime.budget import Budget
from bigkrr.runtime.scratch import Scratch
from bigkrr.storage.folder import Folder
from bigkrr.storage.zarr_arrays import create_array

MEMORY_SHARE = 0.15  # Joining the blocks at the end holds them twice.


class StagedRows(StackedRows):
    """Rows in a scratch directory that lives as long as this object."""

    def __init__(self, pieces: list[Rows], name: str, scratch: Scratch, dtype: np.dtype) -> None:
        super().__init__(pieces, name)
        self._scratch: Scratch | None = scratch
        self.dtype, self.staged_bytes = dtype, sum(piece.nbytes for piece in pieces)

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_scratch": None}  # A worker's copy reads the directory but does not own it.


class Stage:
    """Collects the blocks of one matrix or vector, from any thread and in any order."""

    def __init__(self, budget: Budget, name: str = "X", share: float = MEMORY_SHARE) -> None:
        self._name = name
        self._budget = budget
        self._memory = share * budget.free_memory()
        self._held: dict[int, Block] = {}
        self._stored: dict[int, Rows] = {}
        self._bytes, self._dtype = 0, np.dtype(np.float32)
        self._scratch: Scratch | None = None
        self._lock = threading.Lock()

    def put(self, order: int, block: Block) -> None:
        """Add a block, which the caller then leaves unchanged. Blocks are joined by rising `order`."""
        rows = MemoryRows(block, self._name)
        with self._lock:
            self._held[order] = block
            self._bytes += rows.nbytes
            self._dtype = np.promote_types(self._dtype, rows.dtype) if len(rows) else self._dtype
            if self._bytes <= self._memory or rows.is_sparse:
                return
            self._scratch = self._scratch or Scratch()
            waiting, self._held = self._held, {}
        while waiting:
            self._store(*waiting.popitem(), self._scratch)

    def finish(self) -> Rows:
        pieces = [piece for _, piece in sorted({**self._held, **self._stored}.items())]
        filled = [piece for piece in pieces if piece.shape[0]]
        if not filled:
            raise InputError(f"{self._name} is empty: it has no rows.")
        widths = {piece.shape[1:] for piece in filled}
        if len(widths) > 1:
            raise InputError(f"The blocks of {self._name} differ in their columns: {sorted(widths)}.")
        self._held, self._stored = {}, {}
        if self._scratch is not None:
            return StagedRows(filled, self._name, self._scratch, self._dtype)
        join = sparse.vstack if sparse.issparse(filled[0]) else np.concatenate
        return MemoryRows(join(filled), self._name)

    def _store(self, order: int, block: Block, scratch: Scratch) -> None:
        if not len(block):
            return
        block, folder = (
            _narrowed(block.astype(MemoryRows(block, self._name).dtype, copy=False)),
            Folder(scratch.path),
        )
        weakref.finalize(scratch, self._budget.release_disk, block.nbytes)
        self._budget.claim_disk(block.nbytes, self._name)
        with folder.explaining("write"):
            array = create_array(folder / f"rows-{order}", block.shape, block.dtype)
            array[...] = block
        self._stored[order] = ZarrRows(array, self._name)


def _narrowed(block: Matrix) -> Matrix:
    """The block in float32 if that changes no value, as with counts and codes. It halves the disk and the reading."""
    with np.errstate(over="ignore"):
        if block.dtype == np.float32 or not np.array_equal(block[0].astype(np.float32), block[0]):
            return block
        narrow = block.astype(np.float32)
    return narrow if np.array_equal(narrow, block) else block
