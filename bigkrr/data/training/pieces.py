"""Scan the pieces of a table side by side, and offer their values as rows, in whichever process has read them.

A piece's values follow from its files and from the scan that it was forked from, and never from the workers. So
any process can read it again, and the driver needs only its counts, its levels and its checksums.
"""

import threading
import uuid
from collections import defaultdict
from collections.abc import Hashable, Iterator
from contextlib import closing
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import numpy as np

from bigkrr.arrays import Block, Indices, Matrix, Vector
from bigkrr.data.passes import Passes
from bigkrr.data.staging import MEMORY_SHARE, Part, Stages, joined_parts
from bigkrr.data.training.scanning import Recodes, TableScan
from bigkrr.data.training.training_set import Examples, require_rows, staged
from bigkrr.errors import BudgetError, InputError
from bigkrr.rows.guarding import checksum
from bigkrr.rows.sources import DerivedRows, Rows
from bigkrr.rows.views import by_run
from bigkrr.runtime.budget import Budget
from bigkrr.runtime.mapping import Tasks
from bigkrr.runtime.worker_cache import WorkerCache

MOST_CODES = 5_000_000  # In the recodes of all the pieces, which travel with the rows.

Key = tuple[int, bool, int]  # A piece, whether it was scanned again, and one of its blocks.


class BlockSummary(NamedTuple):
    n_rows: int
    checksum: int
    members: dict[str, tuple[tuple[int, ...], np.dtype]]  # The shape of a row of each, and its type.

    @classmethod
    def of(cls, part: Part) -> "BlockSummary":
        members = {name: (block.shape[1:], block.dtype) for name, block in part.items()}
        in_memory_order = (block.ravel("K") for block in part.values())
        return cls(len(part["X"]), checksum(in_memory_order), members)


class _Store:
    """The blocks that one process has read of a table."""

    def __init__(self, budget: Budget, memory: int) -> None:
        self.stages = Stages(budget, free=memory)
        self.locks: dict[int, threading.Lock] = defaultdict(threading.Lock)  # For reading each piece.


# By token. A worker gets X, y and the weights apart, and again in each pass, but they share one store.
_stores: "WeakValueDictionary[str, _Store]" = WeakValueDictionary()
_finding = threading.Lock()


class Pieces:
    """A table's pieces, with the scan that each is forked from."""

    def __init__(self, first: TableScan, ranges: list[range], passes: Passes) -> None:
        self._first, self.ranges, self.passes = first, ranges, passes
        self.rescans: dict[int, TableScan] = {}  # For the pieces that the first scan reads wrongly.
        self.blocks: list[list[BlockSummary]] = []
        self._token, self._budget, self.workers_memory = uuid.uuid4().hex, passes.budget, 0

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_store"} | {"passes": None}

    @property
    def store(self) -> _Store:
        with _finding:
            memory = self.workers_memory if self.passes is None else 0  # The driver measures its own.
            self._store = _stores[self._token] = _stores.get(self._token) or _Store(self._budget, memory)
            return self._store

    def stamp(self) -> Hashable | None:
        return self._first.table.stamp()

    def places(self) -> list[tuple[int, int]]:
        """Each block's piece, and its number in that, in the order of the rows."""
        return [(piece, block) for piece, own in enumerate(self.blocks) for block in range(len(own))]

    def key(self, piece: int, block: int) -> Key:
        return piece, piece in self.rescans, block

    def scan(self, cache: WorkerCache, piece: int) -> tuple[TableScan, list[BlockSummary]] | InputError:
        """The task that stages a piece. An error waits for its turn, since an earlier piece may have one too."""
        cache.notes("tables")[self._token] = store = self.store
        scan, blocks = self._fork(piece), []
        try:
            for block, part in enumerate(
                joined_parts(scan.parts(lambda _: cache.check(), self.ranges[piece]))
            ):
                blocks.append(BlockSummary.of(part))
                store.stages.put(self.key(piece, block), part)
        except BudgetError:
            raise
        except InputError as error:
            return error.with_traceback(None)
        return scan.detached(), blocks

    def block(self, member: str, piece: int, block: int) -> Rows:
        """A block's values. Its piece is read again if this process lacks it; for the first block, only so far."""
        store, key = self.store, self.key(piece, block)
        with store.locks[piece]:
            if key not in store.stages:
                summaries = self.blocks[piece][: None if block else 1]
                with closing(self._fork(piece).parts(lambda _: None, self.ranges[piece])) as parts:
                    found = joined_parts(parts)
                    for number, summary in enumerate(summaries):
                        if (part := next(found, None)) is None or BlockSummary.of(part) != summary:
                            raise InputError(
                                f"The files of {self._first.table.name} have changed since the fit first read "
                                "them. Leave them as they are while it runs, and run it again."
                            )
                        store.stages.put(self.key(piece, number), part)
        return store.stages.get(member, key)

    def _fork(self, piece: int) -> TableScan:
        return self.rescans.get(piece, self._first).fork()


def read_table(scan: TableScan, passes: Passes) -> tuple[TableScan, Examples, bool]:
    """Stage a table's values, in pieces if it has any.

    Returns the finished scan, the values, and whether the workers hold those.
    """
    table, progress, ranges = scan.table, passes.progress, scan.table.pieces()
    if not ranges or (first := scan.fork()).settle() * len(ranges) > MOST_CODES:
        parts = scan.parts(partial(progress.report, "reading"))
        return scan, staged(parts, passes.budget, table.name, joins=False), False
    pieces, scan, recodes = Pieces(first, ranges, passes), first.fork(), []
    tasks = Tasks(pieces.scan, pieces.stamp)
    on_workers = passes.workers_read(table, tasks)
    resources = passes.resources(on_workers)
    pieces.workers_memory = resources.memory
    with closing(
        passes.map_pieces(on_workers, "reading", table, tasks, len(ranges), not on_workers)
    ) as found:
        for piece, outcome in enumerate(found):
            if isinstance(outcome, InputError) or not scan.agrees(outcome[0]):
                pieces.rescans[piece] = scan.fork()
                (outcome,) = passes.run(on_workers, Tasks(partial(_scan_of, pieces, piece), pieces.stamp), 1)
            if isinstance(outcome, InputError):
                raise outcome
            recodes.append(scan.merge(outcome[0]))
            pieces.blocks.append(outcome[1])
    scan.finish()
    whole = _examples(pieces, recodes, table.name, on_workers)
    if on_workers and (share := whole.X.nbytes // resources.workers) > MEMORY_SHARE * resources.memory:
        passes.budget.staged.append(share)  # Each worker has so much less of `disk_limit` for the fit.
    return scan, whole, on_workers


def _scan_of(pieces: Pieces, piece: int, cache: WorkerCache, _: int) -> Any:
    return pieces.scan(cache, piece)


def _examples(pieces: Pieces, recodes: list[Recodes], name: str, on_workers: bool) -> Examples:
    starts = np.cumsum([0, *(sum(block.n_rows for block in own) for own in pieces.blocks)])
    require_rows(starts[-1], name)
    if on_workers:
        first = next(block for own in pieces.blocks for block in own)
        members: dict[str, Rows] = {member: _WorkerRows(pieces, member) for member in first.members}
    else:
        keys = [pieces.key(*place) for place in pieces.places()]
        members = pieces.store.stages.finish(keys, joins=False)
    for member, rows in members.items():
        if any(own := [each.get(member, {}) for each in recodes]):
            members[member] = _Recoded(rows, starts, own)
    return Examples(**members)


class _WorkerRows(Rows):
    """One member of the pieces' values. The driver asks the workers for them, except for runs of features."""

    def __init__(self, pieces: Pieces, member: str) -> None:
        blocks = [block for own in pieces.blocks for block in own]
        self._pieces, self._member, self._places = pieces, member, pieces.places()
        self._starts = np.cumsum([0, *(block.n_rows for block in blocks)])
        dtype = np.result_type(*{block.members[member][1] for block in blocks})
        super().__init__((self._starts[-1], *blocks[0].members[member][0]), dtype, Stages.title(member))

    def stamp(self) -> Hashable | None:
        return self._pieces.stamp()

    def take(self, indices: Indices) -> Block:
        indices = np.asarray(indices, np.intp)
        runs = dict(by_run(self._starts, indices))
        taken = np.empty((len(indices), self.shape[1]), self.dtype)
        wanted = {run: (indices[own] - self._starts[run]).astype(np.int32) for run, own in runs.items()}
        for run, block in self._fetch(wanted, may_ask=True):
            taken[runs[run]] = block
        return taken

    def _read(self, rows: slice, columns: slice) -> Block:
        first, end = np.searchsorted(self._starts, [rows.start + 1, rows.stop])
        wanted: dict[int, Any] = {
            run: slice(max(rows.start - self._starts[run], 0), rows.stop - self._starts[run])
            for run in range(first - 1, end if rows.start < rows.stop else 0)
        }
        # Reading the features again takes less than fetching them, but the targets are only a column of the files.
        blocks = [block for _, block in self._fetch(wanted, may_ask=self._member != "X")]
        if len(blocks) == 1:
            return blocks[0][:, columns]
        return np.concatenate([np.empty((0, self.shape[1]), self.dtype), *blocks])[:, columns]

    def _fetch(self, wanted: dict[int, Any], may_ask: bool) -> Iterator[tuple[int, Matrix]]:
        """The wanted rows of each block, in the order of the blocks."""
        pieces, held = self._pieces, self._pieces.store.stages
        is_here = all(pieces.key(*self._places[run]) in held for run in wanted)
        if is_here or not may_ask or pieces.passes is None or not pieces.passes.has_cluster:
            return ((run, self._of_block(run, own)) for run, own in wanted.items())
        found = pieces.passes.run(
            True, Tasks(partial(self._of_piece, wanted), self.stamp), len(pieces.ranges)
        )
        return (pair for own in found for pair in own)

    def _of_piece(self, wanted: dict[int, Any], cache: WorkerCache, piece: int) -> list[tuple[int, Matrix]]:
        return [
            (run, self._of_block(run, own)) for run, own in wanted.items() if self._places[run][0] == piece
        ]

    def _of_block(self, run: int, wanted: slice | Indices) -> Matrix:
        rows = self._pieces.block(self._member, *self._places[run])
        return rows.read(wanted) if isinstance(wanted, slice) else rows.take(wanted)


class _Recoded(DerivedRows):
    """Values with the table's codes of levels, in place of each piece's own. `recodes` go by piece and column."""

    def __init__(self, rows: Rows, starts: Indices, recodes: list[dict[int, Vector]]) -> None:
        super().__init__(rows)
        self._starts, self._recodes, self.is_checked = starts, recodes, True

    def take(self, indices: Indices) -> Block:
        return self._recoded(self._rows.take(indices), np.asarray(indices, np.intp))

    def _read(self, rows: slice, columns: slice) -> Block:
        return self._recoded(self._rows.read(rows), np.arange(rows.start, rows.stop))[:, columns]

    def _recoded(self, block: Matrix, numbers: Indices) -> Matrix:
        block = block.copy("K")
        for piece, own in by_run(self._starts, numbers):
            for column, recode in self._recodes[piece].items():
                filled = own[block[own, column] >= 0]
                block[filled, column] = recode[block[filled, column].astype(np.intp)]
        return block
