"""The checkpoints of a dual solve. Where its vectors are on a cluster's workers, those write the iterate themselves."""

import secrets
from contextlib import suppress
from typing import Any

import numpy as np

from bigkrr.errors import InputError, StorageError
from bigkrr.progress import logger
from bigkrr.routes.route import CHECKPOINT, State
from bigkrr.rows.sources import Rows
from bigkrr.rows.zarr_rows import ZarrRows
from bigkrr.solvers.iterative import Iterate
from bigkrr.solvers.vectors import norms
from bigkrr.storage.chunks import read_record
from bigkrr.storage.folder import Folder
from bigkrr.storage.zarr_arrays import open_store

PREFIX = "iterate-"


class IterateRecord:
    """An iterate as the state of a checkpoint: its matrix "X", or the number of the zarr "array" beside it."""

    def __init__(self, iterate: Iterate, folder: Folder | None, is_cluster: bool) -> None:
        self._iterate, self._folder = iterate, folder
        self._latest = 0  # The number of the array that was last written or restored.
        self._norms = np.zeros(0)  # Those of its columns, which show whether it is finite.
        if folder is not None and is_cluster:
            iterate.store = self._store

    def state(self) -> State:
        X = self._iterate.checkpoint()
        state = {"array": self._latest, "norms": self._norms} if isinstance(X, Rows) else {"X": X}
        return state | {"n_iter": self._iterate.n_iter}

    def restore(self, saved: State) -> None:
        try:
            self._latest = int(saved.get("array", 0))
            X = np.asarray(self._open(self._latest)) if self._latest else saved["X"]
        except (InputError, OSError, ValueError, TypeError, KeyError):
            logger.warning("the iterate in %s is damaged, so the solve begins again", self._folder)
            return
        self._iterate.X, self._iterate.n_iter = X, int(saved["n_iter"])

    def _store(self, X: Any) -> Rows:
        """Have the workers write a new array. Only the last one and the saved one stay meanwhile."""
        assert self._folder is not None
        number, saved = 1 + secrets.randbits(62), (read_record(self._folder, CHECKPOINT) or {}).get("array")
        kept, lengths = {f"{PREFIX}{one}" for one in (self._latest, saved)}, norms(X)
        with suppress(StorageError):  # A store may forbid deleting.
            self._folder.remove_all(
                [one for one in self._folder.names() if one.startswith(PREFIX) and one not in kept]
            )
        X.space.write(X, self._folder / f"{PREFIX}{number}")
        self._latest, self._norms = number, next(lengths)
        return self._open(number)

    def _open(self, number: int) -> Rows:
        import zarr

        assert self._folder is not None
        store = open_store(self._folder / f"{PREFIX}{number}", read_only=True)
        return ZarrRows(zarr.open_array(store, mode="r"), f"The iterate in {self._folder}")
