"""Write a Gram matrix out, for other programs."""

import shutil

from bigkrr.errors import BudgetError, InputError
from bigkrr.kernels.engine import WORTH_COMPILING, Engine
from bigkrr.kernels.foreign import Precomputed
from bigkrr.kernels.kernel import Kernel
from bigkrr.operators.export import FORMAT, export_gram
from bigkrr.operators.tiles.sweeping import Tiles
from bigkrr.operators.tiles.tiled import Gram
from bigkrr.operators.tiles.tiling import Tiling
from bigkrr.progress import format_bytes
from bigkrr.routes.session import Session
from bigkrr.rows.blocks import RowBlocks
from bigkrr.rows.sources import Rows
from bigkrr.runtime.calls import unique_name
from bigkrr.runtime.places import Place
from bigkrr.storage.folder import Folder
from bigkrr.storage.marks import require_replaceable

TILE_ROWS = 1024


def write_gram(session: Session, X: Rows, kernel: Kernel, target: Folder, overwrite: bool) -> None:
    if isinstance(kernel, Precomputed):
        raise InputError("A precomputed kernel is its own Gram matrix. Name the kernel to compute.")
    require_replaceable(target, FORMAT)
    if target.names() and not overwrite:
        raise InputError(f"{target} exists. Choose another path, or ask to overwrite it.")
    runtime, resources, n = session.runtime, session.resources(), len(X)
    size = min(TILE_ROWS, max(resources.memory // (24 * resources.threads_per_worker * X.row_bytes), 1))
    tiling = Tiling(n, min(session.settings.tile_size or -(-n // -(-n // size)), n))
    needed, free = 8 * (tiling.n_blocks * tiling.size) ** 2, runtime.budget.disk_limit
    if target.is_local:
        free = min(shutil.disk_usage(target.nearest_directory).free, needed if free is None else free)
    if free is not None and needed > free:
        raise BudgetError(
            f"The Gram matrix of {n:,} rows takes {format_bytes(needed)}, and {format_bytes(free)} of disk may be "
            "used. Raise disk_limit, choose another place, or use fewer rows. A fit does not need it stored."
        )
    name = unique_name("rows")
    runtime.allow(resources.memory // 4, resources.disk)
    runtime.provide(name, RowBlocks(X, tiling.size))
    tiles = Tiles(name, tiling, Engine(kernel, compiled=n**2 > 4 * WORTH_COMPILING), Place(name))
    export_gram(Gram(runtime, tiles), tiling, target)
