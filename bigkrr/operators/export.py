"""The whole symmetric matrix, as a plain zarr array for other programs."""

import numpy as np

from bigkrr.operators.tiles.tiled import TiledMatrix
from bigkrr.storage.chunks import ChunkStore
from bigkrr.storage.folder import Folder
from bigkrr.storage.outputs import whole_output

FORMAT = "gram-matrix"


def export_gram(gram: TiledMatrix, target: Folder) -> None:
    n, size = len(gram.rows), gram.tiles.tiling.partition.size
    with whole_output(target) as draft:
        store = ChunkStore(draft, (n, n), (size, size), np.float64, {"format": FORMAT, "version": 1})
        for rows, columns, tile in gram.each_tile():
            row, column = rows.start // size, columns.start // size
            if row == column:
                store.write(row, column, np.triu(tile) + np.triu(tile, 1).T)
            else:
                store.write(row, column, tile)
                store.write(column, row, tile.T)
        store.create()  # Last, so that an object store never shows an array with chunks missing.
