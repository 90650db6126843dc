"""zarr reads a chunk that it cannot find as fill values, so rows that travel must prove that they arrived."""

from collections.abc import Hashable
from copy import deepcopy
from pathlib import Path
from typing import Any

from bigkrr.arrays import Block
from bigkrr.errors import StorageError
from bigkrr.rows.sources import Rows


def anchored(array: Any) -> Any:
    """The zarr array under an absolute path, which means the same in any working directory."""
    root = getattr(array.store, "root", None)
    if isinstance(root, Path) and not root.is_absolute():
        array = deepcopy(array)
        array.store.root = root.absolute()
    return array


class WitnessedRows(Rows):
    """Stored rows that are read only where, and while, their storage looks as it does here and now."""

    def __init__(self, rows: Rows, name: str, zarr_array: Any = None) -> None:
        super().__init__(rows.shape[: 2 - rows.is_vector], rows.dtype, name)
        self._rows, self._zarr_array = rows, zarr_array
        self.chunk_rows, self.is_checked = rows.chunk_rows, True
        self._expected = self._evidence()

    def stamp(self) -> Hashable | None:
        return self._rows.stamp()

    def _read(self, rows: slice, columns: slice) -> Block:
        if self._expected is None or self._evidence() != self._expected:
            raise StorageError(
                f"{self.name} cannot be seen from the process that has to read it, or has changed since the "
                "prediction was set up. Keep it where every worker sees it at one path, or load it into memory."
            )
        return self._rows.read(rows, columns)

    def _evidence(self) -> Hashable | None:
        try:
            return self._rows.stamp(), self._zarr_array is None or has_metadata(self._zarr_array)
        except (FileNotFoundError, NotADirectoryError, PermissionError):
            return None


def has_metadata(array: Any) -> bool:
    """Not every store has a stamp, but each keeps this beside the chunks."""
    from zarr.core.sync import sync

    return bool(
        sync((array.store_path / ("zarr.json" if array.metadata.zarr_format == 3 else ".zarray")).exists())
    )
