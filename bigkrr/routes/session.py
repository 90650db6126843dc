"""What one fit has open: its cluster or threads, its progress display and its work directory."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from bigkrr.data.dataset import Dataset, make_dataset
from bigkrr.errors import warn_caller
from bigkrr.progress import Progress, track
from bigkrr.routes.settings import Settings
from bigkrr.runtime.connect import open_client, open_runtime
from bigkrr.runtime.rounds import Resources, Runtime
from bigkrr.storage.folder import Folder
from bigkrr.storage.workdir import open_workdir


@dataclass
class Session:
    """The settings, runtime and seed of one fit or prediction."""

    settings: Settings
    client: Any = field(repr=False)
    runtime: Runtime
    seed: int
    began: float

    @property
    def progress(self) -> Progress:
        return self.runtime.progress

    def seconds(self) -> float:
        return time.perf_counter() - self.began

    @cached_property
    def workdir(self) -> Folder | None:
        """The work directory, if there is one. It is created on first use."""
        location = self.settings.workdir
        return None if location is None else open_workdir(location, self.settings.storage_options)

    def lasting(self) -> "Session":
        """A copy of the session that need not be closed: what its runtime keeps goes with the last reference."""
        progress = Progress()
        progress.follow(self.progress)
        return replace(self, runtime=self.runtime.another(progress))

    def take_over(self, later: "Session") -> bool:
        """Send progress to a later session. Returns whether that has the same cluster and settings."""
        self.progress.follow(later.progress)
        return (
            later.client is self.client
            and replace(later.settings, progress=self.settings.progress) == self.settings
        )

    def warn_of_idle_settings(self) -> None:
        """Warn of the settings that were given and that a fit will not follow."""
        if "client" in self.settings.lost:
            where = "this process's threads" if self.client is None else "the active client"
            warn_caller(f"A pickle or a copy dropped this estimator's client, so it runs on {where}.")
        if self.settings.n_centres and self.settings.route != "centres":
            warn_caller('n_centres has no effect without route="centres".')

    def dataset(self, X: Any, y: Any, weights: Any) -> Dataset:
        return make_dataset(X, y, weights, self.runtime.budget, self.client, self.progress)

    def resources(self) -> Resources:
        place = self.settings.work_folder
        return self.runtime.resources(
            place.nearest_directory if place is not None and place.is_local else None
        )


@contextmanager
def open_session(settings: Settings) -> Iterator[Session]:
    """Open the cluster or threads and the progress display that the settings name."""
    began = time.perf_counter()
    with (
        track(settings.progress) as progress,
        open_client(settings.client) as client,
        open_runtime(client, settings.budget, progress) as runtime,
    ):
        yield Session(settings, client, runtime, settings.draw_seed(), began)
