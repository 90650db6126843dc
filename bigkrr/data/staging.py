"""Collect a stream of row blocks: in memory while they fit, and in zarr once they do not."""

import threading
import uuid
import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from scipy import sparse

from bigkrr.arrays import Block, Matrix, Vector
from bigkrr.errors import InputError
from bigkrr.rows.sources import MemoryRows, Rows
from bigkrr.rows.views import StackedRows
from bigkrr.rows.zarr_rows import ZarrRows
from bigkrr.runtime.budget import Budget
from bigkrr.runtime.scratch import Scratch
from bigkrr.storage.folder import Folder
from bigkrr.storage.zarr_arrays import create_array

MEMORY_SHARE = 0.15  # Joining the blocks at the end holds them twice.
MINOR_SHARE = 0.03  # For each stage of some parts but the largest.
STAGED_BLOCK_BYTES = 8_000_000  # At least; smaller blocks are slow to store.

Part = dict[str, Block]  # The same rows of several matrices, by their names.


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

    def __init__(self, budget: Budget, name: str = "X", share: float = MEMORY_SHARE, free: int = 0) -> None:
        """It may take a `share` of the `free` memory, which by default is what the budget leaves now."""
        self._name = name
        self._budget = budget
        self._memory = share * (free or budget.free_memory())
        self.blocks: dict[Any, Rows] = {}  # By their order.
        self._held: dict[Any, Block] = {}
        self._bytes = 0
        self._dtypes: dict[Any, np.dtype] = {}  # As they came: they may be stored in a narrower one.
        self._scratch: Scratch | None = None
        self._lock = threading.Lock()

    def put(self, order: Any, block: Block) -> None:
        """Add a block, which the caller then leaves unchanged. A second one of the same `order` is ignored."""
        rows = MemoryRows(block, self._name)
        with self._lock:
            if order in self.blocks:
                return
            self.blocks[order], self._held[order], self._dtypes[order] = rows, block, rows.dtype
            self._bytes += rows.nbytes
            if self._bytes <= self._memory or rows.is_sparse:
                return
            self._scratch = self._scratch or Scratch()
            waiting, self._held = self._held, {}
        while waiting:
            self._store(*waiting.popitem(), self._scratch)

    def finish(self, orders: Sequence[Any] | None = None, joins: bool = True) -> Rows:
        """The blocks of these `orders`, or all by rising order. Unless it `joins` them, those in memory stay apart."""
        orders = [order for order in orders or sorted(self.blocks) if len(self.blocks[order])]
        if not orders:
            raise InputError(f"{self._name} is empty: it has no rows.")
        filled, held = [self.blocks[order] for order in orders], self._held
        widths = {rows.shape[1 : 2 - rows.is_vector] for rows in filled}
        if len(widths) > 1:
            raise InputError(f"The blocks of {self._name} differ in their columns: {sorted(widths)}.")
        self._held, self.blocks = {}, {}
        if self._scratch is not None:
            dtype = np.result_type(*{self._dtypes[order] for order in orders})
            return StagedRows(filled, self._name, self._scratch, dtype)
        if joins:
            return MemoryRows(_joined([held[order] for order in orders]), self._name)
        return StackedRows(filled, self._name)

    def _store(self, order: Any, block: Block, scratch: Scratch) -> None:
        if not len(block):
            return
        block = _narrowed(block.astype(MemoryRows(block, self._name).dtype, copy=False))
        folder = Folder(scratch.path)
        weakref.finalize(scratch, self._budget.release_disk, block.nbytes)
        self._budget.claim_disk(block.nbytes, self._name)
        with folder.explaining("write"):
            array = create_array(folder / f"rows-{uuid.uuid4().hex}", block.shape, block.dtype)
            array[...] = block
        self.blocks[order] = ZarrRows(array, self._name)


class Stages:
    """One `Stage` for each member of some parts."""

    def __init__(self, budget: Budget, share: float = MEMORY_SHARE, free: int = 0) -> None:
        self._budget, self._share, self._free = budget, share, free
        self._stages: dict[str, Stage] = {}
        self._whole: set[Any] = set()  # The orders of which every member has been put.
        self._lock = threading.Lock()

    @staticmethod
    def title(member: str) -> str:
        return member.replace("weights", "sample_weight")

    def __contains__(self, order: Any) -> bool:
        return order in self._whole

    def put(self, order: Any, part: Part) -> None:
        with self._lock:
            largest = max(part, key=lambda member: part[member].size)
            for member in part.keys() - self._stages.keys():
                share = self._share if member == largest else MINOR_SHARE
                self._stages[member] = Stage(self._budget, self.title(member), share, self._free)
        for member, block in part.items():
            self._stages[member].put(order, block)
        self._whole.add(order)

    def get(self, member: str, order: Any) -> Rows:
        return self._stages[member].blocks[order]

    def finish(self, orders: Sequence[Any] | None = None, joins: bool = True) -> dict[str, Rows]:
        """Each member's rows. `joins` is for X; the others are always joined."""
        return {name: stage.finish(orders, joins or name != "X") for name, stage in self._stages.items()}


class Joiner:
    """Joins consecutive parts until they are large enough to store."""

    def __init__(self) -> None:
        self._waiting: list[Part] = []
        self._bytes = 0

    def put(self, part: Part) -> list[Part]:
        """The part that this one completes, if any."""
        self._waiting.append(part)
        self._bytes += sum(MemoryRows(block).nbytes for block in part.values())
        return self.rest() if self._bytes >= STAGED_BLOCK_BYTES else []

    def rest(self) -> list[Part]:
        parts, self._waiting, self._bytes = self._waiting, [], 0
        if len(parts) < 2:
            return parts
        return [{name: _joined([part[name] for part in parts]) for name in parts[0]}]


def part_size(part: Part) -> int:
    return part["X"].shape[0]


def chosen_rows(part: Part, is_chosen: Vector) -> Part:
    return {name: block[np.flatnonzero(is_chosen)] for name, block in part.items()}


def joined_parts(parts: Iterable[Part]) -> Iterator[Part]:
    """The rows of these parts, in parts that are large enough to store. None is empty."""
    joiner = Joiner()
    for part in filter(part_size, parts):
        yield from joiner.put(part)
    yield from joiner.rest()


def _joined(blocks: list[Block]) -> Block:
    return sparse.vstack(blocks) if sparse.issparse(blocks[0]) else np.concatenate(blocks)


def _narrowed(block: Matrix) -> Matrix:
    """The block in float32 if that changes no value, as with counts and codes. It halves the disk and the reading."""
    with np.errstate(over="ignore"):
        if block.dtype == np.float32 or not np.array_equal(block[0].astype(np.float32), block[0]):
            return block
        narrow = block.astype(np.float32)
    return narrow if np.array_equal(narrow, block) else block
