"""What the caller asks of a fit: its settings and limits, and for a plan alone, a projection to other sizes."""

import math
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from numbers import Integral, Real
from typing import Any

import numpy as np

from bigkrr.errors import InputError, suggest
from bigkrr.planning.problem import Problem, Rates
from bigkrr.routes import ROUTES, route_named
from bigkrr.runtime.budget import INTERPRETER_BYTES, LEAST_ROOM, Budget, Size, parse_size
from bigkrr.runtime.rounds import CLUSTER_ROUND_SECONDS, Resources
from bigkrr.storage.folder import Folder, Location

CHOICES = {
    "route": ("auto", *ROUTES),
    "solver": ("auto", "direct", "cg", "minres"),
    "gram": ("auto", "zarr", "recompute", "tree"),
    "preconditioner": ("auto", "low_rank", "vecchia", "combined"),
    "precision": ("auto", "mixed", "float64"),
}


@dataclass(frozen=True)
class Settings:
    """The checked choices and limits that every estimator passes down to a fit.

    A route's own parameters are checked whichever route is set, since an exact plan prices the approximations too.
    """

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
    region_size: int = 1000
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
        if self.route != "auto":
            route_named(self.route).check_settings(self)
        if self.rank is not None and self.preconditioner in ("vecchia", "combined"):
            raise InputError(f'rank belongs to the low-rank preconditioner, not to "{self.preconditioner}".')
        for name, least in (("max_iter", 1), ("tile_size", 1), ("rank", 0), ("n_centres", 1)):
            require_count(name, getattr(self, name), least)
        require_count("region_size", self.region_size or 0, 2)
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
    """Raise unless the value is `None` or a whole number of at least `least`."""
    if value is not None and (
        isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least
    ):
        raise InputError(f"{name} must be a whole number of at least {least}, not {value!r}.")


CORE_MEMORY = 4 * 10**9
WORKER_DISK = 500 * 10**9
MOST = {"rows": 10**12, "workers": 10**5, "cores": 4096}
TASK_SECONDS = 3e-4  # What the scheduler spends on each task of a round.


@dataclass(frozen=True)
class Projection:
    """Other sizes to plan for. `None` keeps the data's rows, or this machine's cores."""

    rows: int | None = None
    workers: int | None = None
    cores: int | None = None  # In each worker.
    bandwidth: Size = None  # Bytes a second on each link.

    def __post_init__(self) -> None:
        for name, most in MOST.items():
            require_count(name, count := getattr(self, name), 1)
            if count is not None and count > most:
                raise InputError(f"A projection takes at most {most:,} {name}.")
        if self._bytes_a_second == 0:
            raise InputError("bandwidth must be more than 0 bytes a second.")

    @property
    def _bytes_a_second(self) -> float | None:
        """The bandwidth in bytes. Text may give it in bits, as networks are sold."""
        if not isinstance(self.bandwidth, str):
            return parse_size(self.bandwidth, "bandwidth")
        size, in_bits = re.subn(r"(?i:bits?|bps)$", "B", self.bandwidth.strip().removesuffix("/s"))
        return (parse_size(size, "bandwidth") or 0) / (8 if in_bits or size.endswith("b") else 1)

    def problem(self, measured: Problem) -> Problem:
        return replace(measured, n_samples=self.rows or measured.n_samples, kept_layout=None, disk_taken=0)

    def resources(self, measured: Resources, budget: Budget) -> Resources:
        """The resources of the described cluster. Its driver has as much memory as a worker."""
        if self.workers is None and self.cores is None and self.bandwidth is None:
            return measured
        workers, cores = self.workers or 1, self.cores or measured.threads_per_worker
        limit = budget.memory_limit or cores * CORE_MEMORY
        memory = max(limit - INTERPRETER_BYTES, LEAST_ROOM)
        disk = WORKER_DISK if budget.disk_limit is None else budget.disk_limit
        bandwidth = self._bytes_a_second or measured.bandwidth
        return Resources(workers, workers * cores, memory, disk, memory // 2, memory, workers > 1, bandwidth)

    def rates(self, measured: Rates, resources: Resources) -> Rates:
        """The rates on the described cluster. Each core is as fast as one of this machine's."""
        if not resources.is_cluster:
            return measured
        return replace(measured, round_seconds=CLUSTER_ROUND_SECONDS + TASK_SECONDS * resources.threads)
