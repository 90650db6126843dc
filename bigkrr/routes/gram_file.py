"""The whole symmetric matrix, as a plain zarr array for other programs."""

import shutil

import numpy as np

from bigkrr.errors import BudgetError, InputError
from bigkrr.kernels.engine import WORTH_COMPILING, Engine
from bigkrr.kernels.foreign import Precomputed
from bigkrr.kernels.kernel import Kernel
from bigkrr.operators.tiles.tiled import TiledMatrix
from bigkrr.progress import format_bytes
from bigkrr.routes.session import Session
from bigkrr.rows.blocks import RowBlocks
from bigkrr.rows.partition import Partition
from bigkrr.rows.sources import Rows
from bigkrr.storage.chunks import ChunkStore
from bigkrr.storage.folder import Folder
from bigkrr.storage.marks import is_unused, require_replaceable
from bigkrr.storage.outputs import whole_node

FORMAT = "gram-matrix"
TILE_ROWS = 1024


def write_gram(session: Session, X: Rows, kernel: Kernel, target: Folder, overwrite: bool) -> None:
    if isinstance(kernel, Precomputed):
        raise InputError("A precomputed kernel is its own Gram matrix. Name the kernel to compute.")
    require_replaceable(target, FORMAT)
    if not (overwrite or is_unused(target)):
        raise InputError(f"{target} exists. Choose another path, or ask to overwrite it.")
    runtime, resources, n = session.runtime, session.resources(), len(X)
    size = min(TILE_ROWS, max(resources.memory // (24 * resources.threads_per_worker * X.row_bytes), 1))
    partition = Partition.even(n, min(session.settings.tile_size or -(-n // -(-n // size)), n))
    needed, free = 8 * (len(partition) * partition.size) ** 2, runtime.budget.disk_limit
    if target.is_local:
        free = min(shutil.disk_usage(target.nearest_directory).free, needed if free is None else free)
    if free is not None and needed > free:
        raise BudgetError(
            f"The Gram matrix of {n:,} rows takes {format_bytes(needed)}, and {format_bytes(free)} of disk may be "
            "used. Raise disk_limit, choose another place, or use fewer rows. A fit does not need it stored."
        )
    runtime.allow(resources.memory // 4, resources.disk)
    engine, size = Engine(kernel, compiled=n**2 > 4 * WORTH_COMPILING), partition.size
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
