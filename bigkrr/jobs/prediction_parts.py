"""Predict the pieces of a table side by side. Each task writes a part, and the driver joins those into the output."""

import uuid
from collections.abc import Callable, Generator, Hashable
from contextlib import ExitStack, closing
from functools import partial
from typing import Any, NamedTuple

import pyarrow as pa

from bigkrr.data.encoding.drift import DriftCheck
from bigkrr.data.files.writing import DELIMITERS, read_part, write_part
from bigkrr.data.passes import Passes
from bigkrr.data.tables.spelling import Spelling
from bigkrr.data.tables.table import Table
from bigkrr.errors import BigKRRError, InputError
from bigkrr.runtime.mapping import Tasks
from bigkrr.runtime.scratch import Scratch
from bigkrr.runtime.worker_cache import WorkerCache
from bigkrr.storage.folder import Folder
from bigkrr.storage.outputs import parts_beside

NONCE = "nonce"


class PieceOutcome(NamedTuple):
    size: int  # Of its part, in bytes.
    n_rows: int
    drift: DriftCheck
    spellings: list[Spelling]


# It is given a piece, what to call after each batch, and the function that writes its tables.
PieceTask = Callable[[range, Callable[[], None], Callable[[Any], int]], PieceOutcome]


class _InDoubt(BigKRRError):
    """A piece has failed, or has read a column unlike the others. The rows above it may settle that."""


def write_in_parts(
    passes: Passes,
    table: Table,
    task: PieceTask,
    out: Folder,
    empty: pa.Table,
    write: Callable[[Any], None],
) -> list[PieceOutcome]:
    """Give `write` the batches of all the pieces' parts. `empty` has the output's columns.

    Returns the pieces' outcomes; or none, with nothing written, if the driver has to read the table in one pass.
    """
    pieces, suffix, outcomes = table.pieces(), out.suffix, list[PieceOutcome]()

    def batches(found: Generator[Any, None, None]) -> Generator[Any, None, None]:
        if suffix in DELIMITERS:
            yield empty  # For the header.
        spellings: list[Any] = []
        for result in found:
            if result is None:
                raise _InDoubt
            part, outcome = result
            spellings = list(map(Spelling.joined, spellings or outcome.spellings, outcome.spellings))
            if None in spellings:
                raise _InDoubt
            outcomes.append(outcome)
            yield from read_part(part, outcome.size, suffix)
        if not any(outcome.n_rows for outcome in outcomes):
            yield empty

    with ExitStack() as stack:
        if passes.has_cluster or out.is_local:
            folder = stack.enter_context(parts_beside(out))
        else:
            folder = Folder(stack.enter_context(closing(Scratch())).path)
        folder.write(NONCE, uuid.uuid4().bytes)
        tasks = Tasks(partial(_run, task, pieces, folder, suffix), partial(_stamp, table, folder))
        if passes.has_cluster and not passes.workers_read(table, tasks):
            return []  # The workers then still do the sums.
        found = passes.map_pieces(passes.has_cluster, "predicting", table, tasks, len(pieces), in_order=True)
        stack.callback(found.close)
        try:
            write(batches(found))
        except _InDoubt:
            return []
    return outcomes


def _stamp(table: Table, folder: Folder) -> Hashable | None:
    return None if (own := table.stamp()) is None else (own, folder.read(NONCE))


def _run(
    task: PieceTask, pieces: list[range], folder: Folder, suffix: str, cache: WorkerCache, index: int
) -> tuple[Folder, PieceOutcome] | None:
    part = folder / uuid.uuid4().hex  # A worker that was given up for lost may still be writing its own.
    try:
        return part, task(pieces[index], cache.check, partial(write_part, part=part, suffix=suffix))
    except InputError:
        return None
