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
from bigkrr.progress import format_seconds, logger
from bigkrr.runtime.connect import open_client
from bigkrr.runtime.reach import how_to_wait_longer, patience
from bigkrr.storage.folder import Folder
from bigkrr.storage.workdir import RUNS, open_workdir

LOOK_SECONDS = 0.25
DRIVER_PRIORITY = 1000  # Ahead of waiting tasks: the driver gives its thread back at once.


class Detachable(Protocol):
    data: Any
    settings: dict[str, Any]

    def check(self) -> None: ...
    def anchored(self, **changes: Any) -> Self: ...
    def run_as(self, run: Run) -> Any: ...


@dataclass(frozen=True)
class Order:
    """What a driver is given. It travels by pipe or by Dask, and is never stored: it may hold secrets."""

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

    def drive(self, is_restartable: bool = False, is_handed_on: Callable[[], bool] = lambda: False) -> None:
        """Always by resuming, since Dask runs a task again if its worker dies, even just after it has ended."""
        earlier = read_run(self.workdir, self.name)
        if earlier is None or earlier.state in ("running", "dead"):
            run = Run(self.workdir, self.job.settings["out"], self.name, is_restartable)
            with run.recording(is_handed_on):
                self.job.run_as(run)


def detach(job: Detachable) -> Submission:
    settings = job.settings
    for name, use in (("workdir", "its status and checkpoints"), ("out", "its model")):
        if settings[name] is None:
            raise InputError(f'A detached job needs "{name}", a path or a URL for {use}.')
    cluster = {name: settings[name] for name in ("scheduler", "scheduler_file")}
    order = Order(job.anchored(scheduler=None, scheduler_file=None, progress=False), new_run_name())
    submission = partial(
        Submission, order.workdir.location, order.name, storage_options=order.workdir.options
    )
    if settings["workers"] is None or any(cluster.values()):
        ways = {name: settings[name] for name in ("workers", "scheduler_file")}
        with open_client(settings["scheduler"], **ways) as client:
            if client is not None:
                _start_on_cluster(order, client)
                with suppress(StorageError, InputError):
                    if order.has_begun():
                        return submission()
                return submission(**cluster) if any(cluster.values()) else submission(scheduler=client)
    _start_process(order)
    return submission()


def _start_process(order: Order) -> None:
    order.prepare()
    log = os.devnull
    if order.workdir.is_local:
        (order.workdir / RUNS).write(f"{order.name}.log", b"")
        log = (order.workdir / RUNS / f"{order.name}.log").location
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
        cloudpickle.dump(order, pipe)
    while not order.has_begun():
        if process.returncode is not None and not order.has_begun():
            way_out = "Run it without detaching to see why" if log == os.devnull else f"See {log}"
            raise BigKRRError(
                f"The job's process ended at once, with status {process.returncode}. {way_out}."
            )
        time.sleep(LOOK_SECONDS)


def _start_on_cluster(order: Order, client: Any) -> None:
    from distributed import fire_and_forget

    from bigkrr.runtime.cluster.errands import Errands
    from bigkrr.runtime.cluster.worker import Parcel

    errands = Errands(client)
    errands.on_one(order.prepare)
    _require_shared(order, errands)
    with errands.link.explaining():
        key = f"bigkrr-driver-{order.name.rpartition('-')[2]}"
        future = client.submit(_drive_on_worker, Parcel(order), key=key, priority=DRIVER_PRIORITY)
        # From here on the scheduler wants the task, and the answers below show that it has heard so.
        fire_and_forget(future)
        deadline = time.monotonic() + patience()
        while not errands.on_one(partial(read_run, order.workdir, order.name)):
            if future.done() and (error := future.result()) is not None:
                raise error
            if time.monotonic() > deadline:
                client.cancel(future, force=True)
                raise ClusterError(
                    f"No worker had a thread free for {format_seconds(patience())}, so the job was withdrawn. "
                    + how_to_wait_longer()
                )
            time.sleep(LOOK_SECONDS)


def _require_shared(order: Order, errands: Any) -> None:
    """The driver may be started again on any worker, and must find its checkpoints there."""
    runs, nonce = order.workdir / RUNS, f"{order.name}.nonce"
    errands.on_one(partial(runs.write, nonce, b""))
    seen = errands.on_all(partial(runs.read, nonce))
    errands.on_one((runs / nonce).remove)
    if apart := [address for address, content in seen.items() if content is None]:
        raise InputError(
            f"A detached job needs a workdir that all the workers share, and {', '.join(apart)} cannot see "
            f"{order.workdir}. Use a shared file system or an object store, or do not detach."
        )


def _drive_on_worker(parcel: Any) -> BigKRRError | None:
    from distributed import Reschedule, get_worker, worker_client

    from bigkrr.runtime.cluster.worker import WORKER_SHARE, is_closing

    is_leaving = partial(is_closing, get_worker())
    with worker_client() as client:
        try:
            order: Order = parcel.open()
            # Left to itself, the driver would plan with the whole machine's memory, and Dask would kill it.
            allowed = int(WORKER_SHARE * (get_worker().memory_manager.memory_limit or 0)) or None
            job = order.job.anchored(
                scheduler=client, memory_limit=order.job.settings["memory_limit"] or allowed
            )
            Order(job, order.name).drive(is_restartable=True, is_handed_on=is_leaving)
        except Exception as error:
            if is_leaving():
                raise Reschedule from None
            if not isinstance(error, BigKRRError):
                raise
            logger.warning("a detached job has ended: %s", error)
            return error
    return None
