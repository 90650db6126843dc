"""The whole symmetric matrix, as a plain zarr array for other programs."""

import shutil

import numpy as np

from bigkrr.errors import BudgetError, InputError
from bigkrr.kernels.engine import engine_for
from bigkrr.kernels.kernel import Kernel, Precomputed
from bigkrr.operators.tiles.tiled import TiledMatrix
from bigkrr.progress import format_bytes
from bigkrr.routes.session import Session
from bigkrr.rows.blocks import Partition, RowBlocks
from bigkrr.rows.sources import Rows
from bigkrr.runtime.budget import format_limit
from bigkrr.storage.chunks import CHECKSUM_BYTES, ChunkStore
from bigkrr.storage.folder import Folder
from bigkrr.storage.marks import is_unused, require_replaceable
from bigkrr.storage.outputs import whole_node

FORMAT = "gram-matrix"
TILE_ROWS = 1024


def write_gram(session: Session, X: Rows, kernel: Kernel, target: Folder, overwrite: bool) -> None:
    """Write k(X, X) to `target`, tile by tile. Raises first if the disk has no room."""
    if isinstance(kernel, Precomputed):
        raise InputError("A precomputed kernel is its own Gram matrix. Name the kernel to compute.")
    require_replaceable(target, FORMAT)
    if not (overwrite or is_unused(target)):
        raise InputError(f"{target} exists. Choose another path, or replace it with overwrite=True.")
    runtime, resources, n = session.runtime, session.resources(), len(X)
    size = min(TILE_ROWS, max(resources.memory // (24 * resources.threads_per_worker * X.row_bytes), 1))
    partition = Partition.even(n, min(session.settings.tile_size or -(-n // -(-n // size)), n))
    needed, ways = len(partition) ** 2 * (8 * partition.size**2 + CHECKSUM_BYTES), []
    if runtime.budget.disk_left is not None and needed > runtime.budget.disk_left:
        ways.append(f"raise disk_limit to {format_limit(needed + sum(runtime.budget.staged))}")
    if target.is_local and needed > shutil.disk_usage(target.nearest_directory).free:
        ways.append(f"choose a place with {format_limit(needed)} free")
    if ways:
        raise BudgetError(
            f"The Gram matrix of {n:,} rows takes {format_bytes(needed)}, which is more disk than may be used. "
            f"Use fewer rows, or {' and '.join(ways)}. A fit does not need it stored."
        )
    runtime.allow(resources.memory // 4, resources.disk)
    engine, size = engine_for(kernel, n**2 / 4), partition.size
    with whole_node(target, FORMAT, overwrite) as draft:
        store = ChunkStore(draft, (n, n), (size, size), np.float64, {"format": FORMAT, "version": 1})
        for rows, columns, tile in TiledMatrix(runtime, RowBlocks(X, partition), engine).each_tile():
            row, column = rows.start // size, columns.start // size
            if row == column:
                store.write(row, column, np.triu(tile) + np.triu(tile, 1).T)
            else:
                store.write(row, column, tile)
                store.write(column, row, tile.T)
        store.create()
