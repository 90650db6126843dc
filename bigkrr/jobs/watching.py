"""Follow and cancel the runs in a work directory, from here or through a worker that sees it."""

import math
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any

from bigkrr.errors import BigKRRError, FitInterrupted, InputError
from bigkrr.jobs.runs import Status, mark_cancelled, read_run, read_runs
from bigkrr.runtime.reach import patience
from bigkrr.storage.folder import Folder, Location

if TYPE_CHECKING:
    from bigkrr.estimators.ridge import KernelRidge

LOOK_SECONDS = 0.5
CANCEL_SECONDS = 60.0

Reach = Callable[[Callable[[], Any]], Any]  # Calls a function where the work directory is.


@dataclass(frozen=True)
class Submission:
    """A job's run, known by its work directory. Without a `run`, it is the running one or else the latest.

    With `scheduler` (an address or a `Client`) or `scheduler_file`, a worker reads the directory.
    """

    workdir: Location = field(repr=False)
    run: str | None = None
    scheduler: Any = field(default=None, repr=False)
    scheduler_file: Location | None = field(default=None, repr=False)
    storage_options: Mapping[str, Any] | None = field(default=None, repr=False)

    def status(self) -> Status:
        with self._reach() as reach:
            return self._status(reach)

    def wait(self, timeout: float | None = None) -> Status:
        """The status once the run has ended, or once `timeout` seconds have passed."""
        with self._reach() as reach:
            return self._wait(reach, self._status(reach).run, timeout)

    def cancel(self) -> Status:
        """Have the run checkpoint and stop, and give it a minute to do so. Without a `run`, all of them."""
        with self._reach() as reach:
            runs = [self._status(reach)] if self.run else reach(partial(read_runs, self._folder))
            for run in runs:
                if run.state in ("running", "dead"):  # A cluster may be about to start a dead run again.
                    reach(partial(mark_cancelled, self._folder, run.run))
            ended = [self._wait(reach, run.run, CANCEL_SECONDS) for run in runs if run.state == "running"]
            return (ended or runs)[0]

    def result(self, timeout: float | None = None) -> "KernelRidge":
        """Wait for the model, and load it."""
        from bigkrr.estimators.loading import load

        status = self.wait(timeout)
        if status.state == "running":
            raise TimeoutError(f"The job in {self._folder} is still running ({status.phase}).")
        require_done(status)
        if status.out is None:
            raise InputError(f"The job in {self._folder} had no out, so it saved no model.")
        return load(status.out, storage_options=self.storage_options)

    @property
    def _folder(self) -> Folder:
        return Folder(self.workdir, self.storage_options)

    @contextmanager
    def _reach(self) -> Iterator[Reach]:
        if self.scheduler is None and self.scheduler_file is None:
            yield lambda errand: errand()
            return
        from bigkrr.runtime.cluster.errands import Errands
        from bigkrr.runtime.connect import open_client

        with open_client(self.scheduler, scheduler_file=self.scheduler_file) as client:
            yield Errands(client).on_one

    def _status(self, reach: Reach) -> Status:
        return reach(partial(_read, self._folder, self.run))

    def _wait(self, reach: Reach, name: str, timeout: float | None) -> Status:
        deadline, revival = time.monotonic() + (math.inf if timeout is None else timeout), None
        while True:
            status: Status = reach(partial(_read, self._folder, name))
            if status.state == "dead" and status.is_restartable:
                revival = revival or time.monotonic() + patience()
            elif status.state == "running":
                revival = None
            else:
                return status
            if time.monotonic() > min(deadline, revival or math.inf):
                return status
            time.sleep(LOOK_SECONDS)


def require_done(status: Status) -> None:
    if status.state == "failed":
        raise BigKRRError(f"The job failed: {status.message}")
    if status.state != "done":
        raise FitInterrupted(f"The job is {status.state}. Submit it again to resume.")


def _read(workdir: Folder, name: str | None) -> Status:
    status = read_runs(workdir)[0] if name is None else read_run(workdir, name)
    if status is None:
        raise InputError(f"{workdir} has no status of the run {name}.")
    return status
