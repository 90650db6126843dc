"""One run of a real job, which is killed at a given moment and then brought to its end."""

import os
import signal
import time
import uuid
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.forks import BUCKET, FORKS, PATIENCE_SECONDS, Forks, until
from benchmarks.processes import Crash

ENDED = "ended"


class Scenario(NamedTuple):
    victim: str  # "driver", "worker", or "detached" for the driver of a detached job.
    runtime: str  # "threads" or "cluster"
    store: str  # "local" or "s3"
    job: str = "tiles"  # Or "tree" or "regions".

    def __str__(self) -> str:
        return "-".join(self).removesuffix("-tiles")


class JobRun:
    """Has a work directory and an output of its own, which it removes as a context manager."""

    def __init__(self, scenario: Scenario, keys: dict[str, Any], forks: Forks, scratch: Path) -> None:
        from bigkrr.storage.folder import Folder

        self._scenario, self._forks = scenario, forks
        options = forks.storage_options if scenario.store == "s3" else None
        self._root = Folder(f"s3://{BUCKET}" if options else scratch, options) / uuid.uuid4().hex
        self._keys = keys | {
            "workdir": (self._root / "work").location,
            "out": (self._root / "model").location,
            "overwrite": True,  # A kill may come between the save and the end.
            "storage_options": options,
            "scheduler": forks.scheduler if scenario.runtime == "cluster" else None,
        }
        self._is_detached = scenario.victim == "detached"
        self._phase = FORKS.Array("c", 200, lock=False)  # A killed writer would keep a lock for ever.
        self._process: Any = None

    def __enter__(self) -> "JobRun":
        """Returns once the job has begun."""
        if self._scenario.runtime == "cluster":
            self._forks.await_workers()
        self._process = self._forks.start(_drive, self._keys, self._phase, self._is_detached)
        has_begun = self._status if self._is_detached else lambda: self._phase.value
        until(lambda: has_begun() or self._process.exitcode, "the job to begin")
        self.began = time.monotonic()
        return self

    def __exit__(self, *_: object) -> None:
        self._process.kill()
        self._process.join()
        if self._is_detached and (status := self._status()) and status.state == "running":
            self._kill(status.pid)
        self._root.remove()

    def kill_after(self, seconds: float, which_worker: int) -> str | None:
        """The phase in which the kill fell, or `None` if the job had ended."""
        if self._is_detached:
            pid = self._status().pid
        else:
            pid = (
                self._process if self._scenario.victim == "driver" else self._forks.workers[which_worker]
            ).pid
        time.sleep(max(self.began + seconds - time.monotonic(), 0))
        self._kill(pid)
        phase, status = self._phase.value.decode(), self._status()
        if self._scenario.runtime == "cluster":
            self._forks.replace_workers()
        if phase == ENDED or (status and status.state == "done"):
            return None
        if set(self._root.names()) - {"work"}:
            return "saving"
        return "detached, before saving" if self._is_detached else phase

    def resume(self) -> None:
        """A cluster makes up for a worker, and for a driver that it ran. Any other job is run again."""
        victim, runtime, *_ = self._scenario
        if victim == "driver" or (victim == "detached" and runtime == "threads"):
            self._process.join(PATIENCE_SECONDS)
            until(lambda: not (status := self._status()) or status.state == "dead", "the status to say dead")
            self._is_detached = False
            self._process = self._forks.start(_drive, self._keys, self._phase, False)

    def await_end(self) -> None:
        if self._is_detached:
            until(
                lambda: self._process.exitcode or self._status().state not in ("running", "dead"), "the end"
            )
        else:
            until(lambda: self._phase.value == ENDED.encode() or not self._process.is_alive(), "the end")
        status = self._status()
        if status is None or status.state != "done":
            raise Crash(f"{status.state}: {status.message}" if status else "the job did not begin")

    def model(self) -> Any:
        from bigkrr import load

        return load(self._keys["out"], storage_options=self._root.options)

    def _kill(self, pid: int) -> None:
        if children := [child for child in (self._process, *self._forks.workers) if child.pid == pid]:
            children[0].kill()
            children[0].join()
        elif self._status().state == "running":  # So the number is still that of the detached process.
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)

    def _status(self) -> Any:
        from bigkrr import InputError, Submission

        with suppress(InputError):  # There is none yet.
            return Submission(self._keys["workdir"], storage_options=self._root.options).status()
        return None


def _drive(keys: dict[str, Any], phase: Any, is_detached: bool) -> None:
    from bigkrr import Job

    def note(text: str) -> None:
        phase.value = text.encode()

    if is_detached:
        Job(**keys).submit()
        return
    note("starting")
    Job(**keys).run(listener=lambda update: note(update.phase))
    note(ENDED)
