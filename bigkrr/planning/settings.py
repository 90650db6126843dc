"""The choices and limits that every estimator passes down to a fit."""

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import Any

import numpy as np

from bigkrr.errors import InputError, suggest
from bigkrr.runtime.budget import Budget, Size
from bigkrr.storage.folder import Folder, Location

CHOICES = {
    "route": ("auto", "primal", "dual", "centres"),
    "solver": ("auto", "direct", "cg", "minres"),
    "gram": ("auto", "zarr", "recompute", "tree"),
    "preconditioner": ("auto", "low_rank", "vecchia", "combined"),
    "precision": ("auto", "mixed", "float64"),
}


@dataclass(frozen=True)
class Settings:
    route: str = "auto"
    solver: str = "auto"
    gram: str = "auto"
    preconditioner: str = "auto"
    precision: str = "auto"
    tol: float = 1e-6
    max_iter: int | None = None
    tile_size: int | None = None
    rank: int | None = None
    max_distance: float = 0.01
    n_centres: int | None = None
    memory_limit: Size = None
    disk_limit: Size = None
    workdir: Any = field(default=None, repr=False)
    storage_options: Mapping[str, Any] | None = field(default=None, repr=False)
    client: Any = field(default=None, repr=False)
    progress: Any = False
    random_state: Any = 0
    lost: frozenset[str] = frozenset()  # Parameters that were given, and that a pickle has dropped.

    def __post_init__(self) -> None:
        for name, choices in CHOICES.items():
            value = getattr(self, name)
            if not isinstance(value, str) or value not in choices:
                raise InputError(f'Unknown {name} "{value}". {suggest(value, choices)}')
        if not isinstance(self.tol, Real) or not (math.isfinite(self.tol) and 0 < self.tol < 1):
            raise InputError(f"tol must lie between 0 and 1, but is {self.tol!r}.")
        distance = self.max_distance
        if isinstance(distance, bool) or not isinstance(distance, Real) or not 0 < distance < math.inf:
            raise InputError(f"max_distance must be a positive number, such as 0.01, not {distance!r}.")
        if self.route == "centres" and (self.solver not in ("auto", "cg") or self.gram in ("zarr", "tree")):
            raise InputError(
                'route="centres" has no Gram matrix, and its own solver. Leave solver and gram at "auto".'
            )
        if self.rank is not None and self.preconditioner in ("vecchia", "combined"):
            raise InputError(f'rank belongs to the low-rank preconditioner, not to "{self.preconditioner}".')
        for name, least in (("max_iter", 1), ("tile_size", 1), ("rank", 0), ("n_centres", 1)):
            require_count(name, getattr(self, name), least)
        if not isinstance(self.random_state, np.random.RandomState | np.random.Generator):
            require_count("random_state", self.random_state, 0)
        if not isinstance(self.workdir, str | os.PathLike | None) or self.workdir == "":
            raise InputError(f"workdir must be a path or a URL, not {self.workdir!r}.")
        if not isinstance(self.storage_options, Mapping | None):
            raise InputError("storage_options must be a dictionary.")
        _ = self.budget

    @property
    def budget(self) -> Budget:
        return Budget.parse(self.memory_limit, self.disk_limit)

    @property
    def work_folder(self) -> Folder | None:
        return None if self.workdir is None else self.folder(self.workdir)

    def folder(self, location: Location) -> Folder:
        folder = Folder(location, self.storage_options)
        if "storage_options" in self.lost and not folder.is_local:
            raise InputError(
                f"This estimator was pickled or copied, which drops its storage_options, so {folder} could now mean "
                "another server. Set storage_options again; in a search, leave n_jobs unset."
            )
        return folder

    def draw_seed(self) -> int:
        if isinstance(self.random_state, Integral):
            return int(self.random_state)
        return int.from_bytes((self.random_state or np.random.default_rng()).bytes(4))


def require_count(name: str, value: Any, least: int) -> None:
    if value is not None and (
        isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least
    ):
        raise InputError(f"{name} must be a whole number of at least {least}, not {value!r}.")
