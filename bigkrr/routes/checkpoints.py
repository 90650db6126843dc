"""The last iterate of a solve, kept in the work directory."""

import time

import numpy as np

from bigkrr.solvers.refinement import Iterate
from bigkrr.solvers.system import RidgeSystem
from bigkrr.storage.fingerprints import fingerprint
from bigkrr.storage.folder import Folder
from bigkrr.storage.records import read_record, write_record

NAME = "checkpoint"
TIME_SHARE = 0.05  # Of a solve, at most, goes into checkpoints.


class Checkpoints:
    def __init__(self, parent: Folder, system: RidgeSystem) -> None:
        """The name leaves out `tol` and the workers: a solve may resume with others."""
        key = fingerprint(system.Y, system.alphas, system.weights, system.groups, system.fit_intercept)
        self.folder = parent / f"solve-{key}"
        self._saved = 0
        self._due = 0.0

    def load(self) -> Iterate | None:
        record = read_record(self.folder, NAME)
        if record is None:
            return None
        self._saved = int(record["n_iter"])
        return Iterate(record["X"], self._saved)

    def save(self, iterate: Iterate) -> None:
        if iterate.n_iter != self._saved and np.isfinite(iterate.X).all():
            began = time.monotonic()
            write_record(self.folder, NAME, X=iterate.X, n_iter=iterate.n_iter)
            self._saved, self._due = iterate.n_iter, began + (time.monotonic() - began) / TIME_SHARE

    def save_if_due(self, iterate: Iterate) -> None:
        if time.monotonic() >= self._due:
            self.save(iterate)
