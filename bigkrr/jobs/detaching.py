"""Start a job's driver where it outlives its caller: in a process of its own, or as a task on the cluster."""

import os
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol, Self

import cloudpickle

from bigkrr.data.files.finding import find_files
from bigkrr.errors import BigKRRError, ClusterError, InputError, StorageError
from bigkrr.jobs.inputs import locations_of
from bigkrr.jobs.runs import Run, Submission, new_run_name, read_run
from bigkrr.progress import Listener, format_seconds, logger
from bigkrr.runtime.connect import open_client
from bigkrr.runtime.waiting import how_to_wait_longer, patience
from bigkrr.storage.folder import Folder
from bigkrr.storage.workdir import RUNS, open_workdir

POLL_SECONDS = 0.25
DRIVER_PRIORITY = 1000  # Ahead of waiting tasks: the driver gives its thread back at once.


class Detachable(Protocol):
    """What detaching needs of a `Job`."""

    data: Any
    settings: dict[str, Any]

    @property
    def is_saving(self) -> bool: ...
    def check(self) -> None: ...
    def anchored(self, **changes: Any) -> Self: ...
    def run_as(self, run: Run, listener: Listener | None = None) -> Any: ...


@dataclass(frozen=True)
class DetachedJob:
    """A job and its run's name. It reaches the driver by pipe or by Dask, and is never stored: it may hold secrets."""

    job: Detachable
    name: str

    @property
    def workdir(self) -> Folder:
        return Folder(self.job.settings["workdir"], self.job.settings["storage_options"])

    def prepare(self) -> None:
        """Refuse now, while somebody is listening, what would fail at once."""
        self.job.check()
        if locations := locations_of(self.job.data):
            find_files(locations, self.workdir.options)
        open_workdir(self.workdir.location, self.workdir.options)

    def has_begun(self) -> bool:
        return read_run(self.workdir, self.name) is not None

    def drive(
        self,
        is_restartable: bool = False,
        is_handed_on: Callable[[], bool] = lambda: False,
        listener: Listener | None = None,
    ) -> None:
        """Run the job, unless it has ended: Dask runs a task again if its worker dies, even just after the end."""
        earlier = read_run(self.workdir, self.name)
        if earlier is None or earlier.state in ("running", "dead"):
            run = Run(self.workdir, self.job.settings["out"], self.name, is_restartable)
            with run.recording(is_handed_on):
                self.job.run_as(run, listener)


def detach(job: Detachable) -> Submission:
    """Start the job on its cluster, or else in a new process, and return once it has begun."""
    settings = job.settings
    for name, use in (("workdir", "its status and checkpoints"), ("out", "its model")):
        if settings[name] is None:
            raise InputError(f'A detached job needs "{name}", a path or a URL for {use}.')
    cluster = {name: settings[name] for name in ("scheduler", "scheduler_file")}
    detached = DetachedJob(job.anchored(scheduler=None, scheduler_file=None, progress=False), new_run_name())
    submission = partial(
        Submission, detached.workdir.location, detached.name, storage_options=detached.workdir.options
    )
    if settings["workers"] is None or any(cluster.values()):
        ways = {name: settings[name] for name in ("workers", "scheduler_file")}
        with open_client(settings["scheduler"], **ways) as client:
            if client is not None:
                _start_on_cluster(detached, client)
                with suppress(StorageError, InputError):
                    if detached.has_begun():
                        return submission()
                return submission(**cluster) if any(cluster.values()) else submission(scheduler=client)
    _start_process(detached)
    return submission()


def _start_process(detached: DetachedJob) -> None:
    detached.prepare()
    log = os.devnull
    if detached.workdir.is_local:
        (detached.workdir / RUNS).write(f"{detached.name}.log", b"")
        log = (detached.workdir / RUNS / f"{detached.name}.log").location
    with open(log, "ab") as output:
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", "bigkrr", "drive"],
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            env={**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
            start_new_session=True,
        )
    threading.Thread(target=process.wait, name="bigkrr-reaper", daemon=True).start()
    assert process.stdin is not None
    with suppress(BrokenPipeError), process.stdin as pipe:
        cloudpickle.dump(detached, pipe)
    while not detached.has_begun():
        if process.returncode is not None and not detached.has_begun():
            way_out = "Run it without detaching to see why" if log == os.devnull else f"See {log}"
            raise BigKRRError(
                f"The job's process ended at once, with status {process.returncode}. {way_out}."
            )
        time.sleep(POLL_SECONDS)


def _start_on_cluster(detached: DetachedJob, client: Any) -> None:
    from distributed import fire_and_forget

    from bigkrr.runtime.cluster.driver import RemoteCalls
    from bigkrr.runtime.cluster.worker import Payload

    remote = RemoteCalls(client)
    remote.on_one(detached.prepare)
    _require_shared(detached, remote)
    with remote.connection.explaining():
        key = f"bigkrr-driver-{detached.name.rpartition('-')[2]}"
        future = client.submit(_drive_on_worker, Payload(detached), key=key, priority=DRIVER_PRIORITY)
        # From here on the scheduler wants the task, and the answers below show that it has heard so.
        fire_and_forget(future)
        deadline = time.monotonic() + patience()
        while not remote.on_one(partial(read_run, detached.workdir, detached.name)):
            if future.done() and (error := future.result()) is not None:
                raise error
            if time.monotonic() > deadline:
                client.cancel(future, force=True)
                raise ClusterError(
                    f"No worker had a thread free for {format_seconds(patience())}, so the job was withdrawn. "
                    + how_to_wait_longer()
                )
            time.sleep(POLL_SECONDS)


def _require_shared(detached: DetachedJob, remote: Any) -> None:
    """Refuse a work directory that some worker cannot see: the driver may be started again on any of them."""
    runs, nonce = detached.workdir / RUNS, f"{detached.name}.nonce"
    remote.on_one(partial(runs.write, nonce, b""))
    seen = remote.on_all(partial(runs.read, nonce))
    remote.on_one((runs / nonce).remove)
    if apart := [address for address, content in seen.items() if content is None]:
        raise InputError(
            f"A detached job needs a workdir that all the workers share, and {', '.join(apart)} cannot see "
            f"{detached.workdir}. Use a shared file system or an object store, or do not detach."
        )


def _drive_on_worker(payload: Any) -> BigKRRError | None:
    from distributed import Reschedule, get_worker, worker_client

    from bigkrr.runtime.cluster.worker import WORKER_SHARE, is_closing

    is_leaving = partial(is_closing, get_worker())
    with worker_client() as client:
        try:
            detached: DetachedJob = payload.open()
            # Left to itself, the driver would plan with the whole machine's memory, and Dask would kill it.
            allowed = int(WORKER_SHARE * (get_worker().memory_manager.memory_limit or 0)) or None
            job = detached.job.anchored(
                scheduler=client, memory_limit=detached.job.settings["memory_limit"] or allowed
            )
            DetachedJob(job, detached.name).drive(is_restartable=True, is_handed_on=is_leaving)
        except Exception as error:
            if is_leaving():
                raise Reschedule from None
            if not isinstance(error, BigKRRError):
                raise
            logger.warning("a detached job has ended: %s", error)
            return error
    return None
