"""Predictions on a runtime, block by block. Neither the new rows nor the training rows are held whole."""

from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing
from functools import singledispatch

import numpy as np

from bigkrr.arrays import Block, Matrix, spans
from bigkrr.kernels.engine import Engine, engine_for
from bigkrr.kernels.registry import is_builtin
from bigkrr.model.bases import BLOCK_BYTES, TILE_ROWS, Basis, RowBasis, TreeBasis, expand
from bigkrr.model.function import Function
from bigkrr.model.regions import RegionBasis
from bigkrr.planning.problem import entry_flops
from bigkrr.progress import Progress
from bigkrr.rows.blocks import Partition, RowBlocks
from bigkrr.rows.sources import MemoryRows, Rows
from bigkrr.runtime.blas import single_threaded_blas
from bigkrr.runtime.budget import Budget
from bigkrr.runtime.rounds import Runtime, Threads, stream, unique_name
from bigkrr.runtime.worker_cache import WorkerCache

WAVE_ENTRIES = 2_000_000_000  # In one task: a few seconds, so that progress shows.
ROUNDS = 8  # In a small prediction on a cluster.
REGION_BLOCK_BYTES = 250_000_000
TREE_BATCH = 20_000, 5_000_000  # Rows.

Waves = Generator[list[Matrix], None, None]


def predict(function: Function, Z: Rows, runtime: Runtime) -> Matrix:
    """The predictions for Z, as (len(Z), n_targets)."""
    predictions = np.empty((len(Z), len(function.intercept)))
    for span, part in predict_in_parts(function, Z, runtime):
        predictions[span] = part
    return predictions


def predict_here(function: Function, Z: Rows) -> Matrix:
    """The predictions for Z, computed in the calling thread."""
    with single_threaded_blas(), closing(Threads(Budget(), Progress(), count=1)) as runtime:
        return predict(function, Z, runtime)


def predict_in_parts(function: Function, Z: Rows, runtime: Runtime) -> Iterator[tuple[slice, Matrix]]:
    """Rows of Z and their predictions, in order."""
    function.require_features(None if Z.is_vector else Z.shape[1])
    done, basis = 0, function.basis
    if Z.in_memory and isinstance(basis, RowBasis) and basis.rows.in_memory and is_builtin(basis.kernel):
        each = entry_flops(basis.n_features, Z.row_bytes, True) + 2 * len(function.intercept)
        runtime = runtime.for_work(len(Z) * len(function.coefficients) * each, Z.nbytes, ROUNDS)
    with closing(_waves(function.basis, np.ascontiguousarray(function.coefficients), Z, runtime)) as waves:
        for part in (part for wave in waves for part in wave):
            yield slice(done, done + len(part)), function.from_sums(part)
            done += len(part)


@singledispatch
def _waves(basis: Basis, coefficients: Matrix, Z: Rows, runtime: Runtime) -> Waves:
    """The sums for Z, a round of tasks at a time. By default the basis is small, and travels with each task."""
    most = max(BLOCK_BYTES // (8 * Z.block_rows() * coefficients.shape[1]), 1)
    yield from stream(
        runtime, "predicting", [Z], Z.block_rows(), _evaluate, (basis, coefficients), most_blocks=most
    )


@_waves.register
def _waves_over_rows(basis: RowBasis, coefficients: Matrix, Z: Rows, runtime: Runtime) -> Waves:
    name, resources, n = unique_name("support"), runtime.resources(), len(basis.rows)
    runtime.allow(resources.memory // 2, resources.disk)
    runtime.provide(name, RowBlocks(basis.rows, basis.partition))
    even_share = max(-(-len(Z) // resources.threads), 1 + 200_000 // n)
    height = min(TILE_ROWS // 2, max(BLOCK_BYTES // Z.row_bytes, 1), even_share)
    arguments = (
        engine_for(basis.kernel, len(Z) * n),
        name,
        basis.partition,
        coefficients,
    )
    needs = [(name, index) for index in range(len(basis.partition))]
    most = max(WAVE_ENTRIES // (height * n), 1)
    try:
        yield from stream(
            runtime, "predicting", [Z], height, _expand, arguments, needs=needs, most_blocks=most
        )
    finally:
        runtime.forget(name)


@_waves.register
def _waves_through_tree(basis: TreeBasis, coefficients: Matrix, Z: Rows, runtime: Runtime) -> Waves:
    if not basis.pays_for(len(Z)):
        yield from _waves_over_rows(basis, coefficients, Z, runtime)
        return
    from bigkrr.operators.tree.tree_matrix import TreePredictor

    runtime.progress.report("predicting", 0)
    tree, resources = TreePredictor.of(basis, coefficients, runtime), runtime.resources()
    # Each batch meets all the training rows, so batches are as large as memory allows.
    most = int(np.clip(resources.driver_memory // (400 + 32 * coefficients.shape[1]), *TREE_BATCH))
    for span in spans(len(Z), -(-len(Z) // -(-len(Z) // most))):
        runtime.progress.report("predicting", span.start / len(Z))
        if (sums := tree.evaluate(block := Z.read(span), runtime)) is not None:
            yield [sums]
        else:
            yield from _waves_over_rows(basis, coefficients, MemoryRows(block), runtime)


@_waves.register
def _waves_by_regions(basis: RegionBasis, coefficients: Matrix, Z: Rows, runtime: Runtime) -> Waves:
    """Workers that cannot read the regions would have to be sent them all, so then this process predicts."""
    tables = basis.regions.tables
    with ExitStack() as stack:
        if not runtime.reaches(RowBlocks(tables, Partition.even(len(tables), len(tables)))):
            runtime = stack.enter_context(closing(Threads(runtime.budget, runtime.progress)))
        resources = runtime.resources()
        most = rows_at_once(Z, coefficients.shape[1], resources.memory // resources.threads_per_worker)
        height = min(most, max(-(-len(Z) // resources.threads), 1))
        yield from stream(runtime, "predicting", [Z], height, _evaluate, (basis, coefficients), most_blocks=1)


def rows_at_once(Z: Rows, n_targets: int, memory: int) -> int:
    """The rows in a block for regions. Each block reads every region that it meets, so blocks are large."""
    return max(min(memory // 4, REGION_BLOCK_BYTES) // (2 * Z.row_bytes + 24 * n_targets + 32), 1)


def _evaluate(
    cache: WorkerCache, blocks: Iterator[list[Block]], basis: Basis, coefficients: Matrix
) -> Matrix:
    return np.concatenate([basis.evaluate(Z, coefficients) for (Z,) in blocks])


def _expand(
    cache: WorkerCache,
    blocks: Iterator[list[Block]],
    engine: Engine,
    name: str,
    partition: Partition,
    coefficients: Matrix,
) -> Matrix:
    def fetch(index: int) -> Block:
        cache.check()
        return cache.fetch(name, index)

    return np.concatenate([expand(engine, Z, fetch, partition, coefficients) for (Z,) in blocks])
