"""Sums that owe nothing to the tree, to check it with."""

import math

import numpy as np

from bigkrr.arrays import Block, Matrix, spans
from bigkrr.kernels.engine import Engine
from bigkrr.kernels.formula import Operands
from bigkrr.operators.tree.multipole import Crew
from bigkrr.progress import Progress
from bigkrr.rows.sources import Rows
from bigkrr.runtime.blas import single_threaded_blas

FINEST = 1e-15  # Of the kernel's peak. Below it, an expansion resolves only rounding.
TILE_ENTRIES = 2_000_000


def rounded_down(error: float) -> float:
    """To a power of two, so that near accuracies share their expansions."""
    return 2.0 ** math.floor(math.log2(max(error, 1e-300)))


def exact_sums(engine: Engine, Z: Block, X: Rows, V: Matrix, crew: Crew, progress: Progress) -> Matrix:
    """k(Z, X) @ V, entry by entry, on this machine's threads."""

    def part(rows: slice) -> Matrix:
        sums, block, vectors = np.zeros((Z.shape[0], V.shape[1])), X.read(rows), np.ascontiguousarray(V[rows])
        for span in spans(len(vectors), TILE_ENTRIES // Z.shape[0]):
            engine.multiply(Z, block[span], Operands(vectors[span], sums))
        progress.pulse()
        return sums

    with single_threaded_blas():
        size = min(-(-len(X) // crew.own_threads), 100_000)
        return sum(crew.pool.map(part, spans(len(X), size)), np.zeros(1))
