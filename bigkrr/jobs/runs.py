"""The runs of a job: each keeps a status file in the work directory, and stops when a marker appears beside it.

`Run` writes that file, and `Submission` follows or cancels the run from any process.
"""

import json
import math
import threading
import time
import uuid
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass, field, fields
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

from bigkrr.errors import BigKRRError, FitInterrupted, InputError, StorageError, warn_caller
from bigkrr.progress import Update
from bigkrr.runtime.waiting import patience
from bigkrr.storage.chunks import fingerprint
from bigkrr.storage.folder import Folder, Location
from bigkrr.storage.lease import beating, heartbeat, is_alive, lease, read_beat
from bigkrr.storage.marks import read_mark, require_readable
from bigkrr.storage.workdir import FORMAT, RUNS, VERSION, open_workdir

if TYPE_CHECKING:
    from bigkrr.estimators.ridge import KernelRidge

POLL_SECONDS = 0.5
CANCEL_SECONDS = 60.0
STATUS_VERSION = 1
BEAT_SECONDS = 1.0
KEPT_RUNS = 20

Caller = Callable[[Callable[[], Any]], Any]  # Calls a function where the work directory is.
State = Literal["running", "done", "failed", "stopped", "cancelled", "dead"]

# Python has one hook for warnings in a process, and a worker may drive several runs at once. So they share it.
_lock = threading.RLock()
_kept: dict[int, list[str]] = {}  # Each run's warnings, by the thread that drives it.
_show = warnings.showwarning  # The hook that this module's has replaced.


@dataclass(frozen=True)
class Status:
    """A run as its last heartbeat left it. A "dead" run ended without a word: it was killed."""

    state: State
    run: str
    phase: str
    fraction: float | None  # Of the phase.
    iteration: int | None
    residual: float | None
    seconds_left: float | None
    seconds: float  # From the start to the last heartbeat.
    seconds_silent: float  # Since the last heartbeat.
    host: str
    pid: int
    is_restartable: bool  # Whether a cluster starts it again if it dies.
    out: str | None
    message: str | None  # Why it failed or stopped.
    result: dict[str, Any] | None  # Once done: the keys that the job's command prints with --json.
    is_total: bool = False  # Whether `seconds_left` runs to the end of the work, and not only of the phase.
    notes: Sequence[str] = ()  # The lines that the job has announced so far.
    warnings: Sequence[str] = ()


def new_run_name() -> str:
    return f"{time.strftime('%Y%m%dT%H%M%S', time.gmtime())}-{uuid.uuid4().hex[:8]}"


@dataclass
class Run:
    """A listener that keeps a run's status file. It only remembers updates; a thread does the slow writing."""

    workdir: Folder
    out: str | None
    name: str = field(default_factory=new_run_name)
    is_restartable: bool = False
    result: dict[str, Any] | None = None
    notes: list[str] = field(default_factory=list)
    _warnings: list[str] = field(default_factory=list)
    _latest: Update = Update("starting")  # noqa: RUF009  (It is frozen.)
    _began: float = 0.0
    _is_cancelled: bool = False

    def __call__(self, update: Update) -> None:
        self._latest = update.step or update
        if self._is_cancelled:
            raise FitInterrupted(f"Cancelled ({update}).")

    @contextmanager
    def recording(self, is_handed_on: Callable[[], bool] = lambda: False) -> Iterator[None]:
        """Write the status while the block runs, and then its outcome, unless another process has taken over."""
        open_workdir(self.workdir.location, self.workdir.options)
        _remove_old_runs(self.workdir)
        self._began = time.time()
        self._beat()
        try:
            with beating(self._beat, BEAT_SECONDS), keeping_warnings(self._warnings):
                yield
        except BaseException as error:
            if not is_handed_on():
                with suppress(StorageError):  # The first failure is the one to report.
                    self._write(self._state_after(error), self._describe(error))
            raise
        result = self.result or {}
        self._latest = Update("finished", 1.0, result.get("n_iter"), result.get("residual"))
        try:
            self._write("done")
        except StorageError as error:  # The model is saved all the same.
            warn_caller(f"The job is done, but its status could not say so. {error}")

    def _beat(self) -> None:
        self._write("running")
        self._is_cancelled = (self.workdir / RUNS).read(f"{self.name}.cancel") is not None

    def _write(self, state: State, message: str | None = None) -> None:
        record = {"version": STATUS_VERSION, **heartbeat(), **asdict(self._latest), "began": self._began}
        del record["step"]
        warned = list(map(self.workdir.hide_secrets, self._warnings))
        record |= {"state": state, "message": message, "notes": self.notes, "warnings": warned}
        record["result"] = self.result and {**self.result, "warnings": warned}
        record |= {"out": self.out and Folder(self.out).reopenable, "is_restartable": self.is_restartable}
        (self.workdir / RUNS).write(f"{self.name}.json", json.dumps(record, default=_for_json).encode())

    def _state_after(self, error: BaseException) -> State:
        if isinstance(error, FitInterrupted | KeyboardInterrupt):
            return "cancelled" if self._is_cancelled else "stopped"
        return "failed"

    def _describe(self, error: BaseException) -> str:
        text = str(error) if isinstance(error, BigKRRError) else f"{type(error).__name__}: {error}"
        return self.workdir.hide_secrets(text)


@contextmanager
def keeping_warnings(messages: list[str]) -> Iterator[None]:
    """Add each warning of the block to `messages`, once. It is still shown."""
    global _show
    with _lock:
        if warnings.showwarning is not _keep_and_show:
            _show, warnings.showwarning = warnings.showwarning, _keep_and_show
        _kept[threading.get_ident()] = messages
        _forget_shown()
    try:
        yield
    finally:
        with _lock:
            _kept.pop(threading.get_ident(), None)
            if not _kept and warnings.showwarning is _keep_and_show:
                warnings.showwarning = _show


def _keep_and_show(message: Warning | str, *details: Any, **more: Any) -> None:
    """A warning from a thread that drives no run, such as a reader's, goes to all the runs."""
    with _lock:
        runs = [_kept[thread]] if (thread := threading.get_ident()) in _kept else list(_kept.values())
        lacking = [messages for messages in runs if str(message) not in messages]
        for messages in lacking:
            messages.append(str(message))
        _forget_shown()
    if lacking or not runs:
        _show(message, *details, **more)


def _forget_shown() -> None:
    """Python shows a warning once in a process, which would hide it from the next run. This resets that record."""
    with warnings.catch_warnings():
        pass


def _for_json(value: Any) -> Any:
    """NumPy's values as Python's, and a kernel as its text."""
    return value.tolist() if hasattr(value, "tolist") else repr(value)


@contextmanager
def taking_turns_to_save(settings: Mapping[str, Any], work: object) -> Iterator[bool]:
    """Hold the lease on saving, and yield whether `out` may be replaced: the job's own model may.

    Two runs of one job end at the same moment, since the second waits for the first one's solve. The `work` is
    equal for just such runs.
    """
    if settings["workdir"] is None or settings["overwrite"]:
        yield settings["overwrite"]
        return
    folder = Folder(settings["workdir"], settings["storage_options"]) / RUNS / "saving"
    out = Folder(settings["out"], settings["storage_options"])
    job = folder / fingerprint(out, work)

    def saved() -> bytes:
        return str((read_mark(out) or {}).get("sha256")).encode()

    with ExitStack() as stack:
        is_own = False
        with suppress(StorageError):  # A full work directory must not cost the model.
            stack.enter_context(lease(folder))
            is_own = folder.read(job.name) in (b"", saved())  # It is empty if a run was killed as it saved.
            folder.write(job.name, b"")
        try:
            yield is_own
        except InputError:
            job.remove()
            raise
        with suppress(StorageError):
            folder.write(job.name, saved())


def read_run(workdir: Folder, name: str) -> Status | None:
    """A run's status, or `None` if it has not begun or its file is damaged."""
    record = read_beat(workdir / RUNS, f"{name}.json")
    if record is None:
        return None
    if isinstance(version := record.get("version"), int):
        require_readable(workdir / RUNS, {"format": "status", "version": max(version, 1)}, STATUS_VERSION)
    with suppress(KeyError, TypeError):
        if record["state"] == "running" and not is_alive(record):
            record["state"] = "dead"
        if record["state"] != "running":
            record["seconds_left"] = None
        record |= {
            "run": name,
            "host": record["machine"].split()[0],
            "seconds": record["time"] - record["began"],
            "seconds_silent": max(time.time() - record["time"], 0.0),
        }
        return Status(**{each.name: record[each.name] for each in fields(Status) if each.name in record})
    return None


def read_runs(workdir: Folder) -> list[Status]:
    """The status of every run: the running ones first, and then by their last heartbeat, newest first."""
    mark = read_mark(workdir) or {}
    if mark.get("format") != FORMAT:
        cause = "is not a bigkrr work directory" if workdir.exists() else "does not exist"
        raise InputError(f"{workdir} {cause}. If only a cluster sees it, give --scheduler.")
    require_readable(workdir, mark, VERSION)
    runs = [status for name in _run_names(workdir) if (status := read_run(workdir, name))]
    if not runs:
        raise InputError(
            f"No job has run in {workdir}. A Job or a command leaves a status; an estimator does not."
        )
    return sorted(runs, key=lambda run: (run.state != "running", run.seconds_silent))


def mark_cancelled(workdir: Folder, name: str) -> None:
    (workdir / RUNS).write(f"{name}.cancel", b"")


def _run_names(workdir: Folder) -> list[str]:
    return [name.removesuffix(".json") for name in (workdir / RUNS).names() if name.endswith(".json")]


def _remove_old_runs(workdir: Folder) -> None:
    """Remove the files of old runs that have ended, with any that a killed run was still writing."""
    for name in _run_names(workdir)[:-KEPT_RUNS]:
        status = read_run(workdir, name)
        if status is not None and status.state != "running":
            (workdir / RUNS).remove_all([file for file in (workdir / RUNS).names() if name in file])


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
        with self._caller() as call:
            return self._status(call)

    def wait(self, timeout: float | None = None) -> Status:
        """The status once the run has ended, or once `timeout` seconds have passed."""
        with self._caller() as call:
            return self._wait(call, self._status(call).run, timeout)

    def cancel(self) -> Status:
        """Have the run checkpoint and stop, and give it a minute to do so. Without a `run`, all of them."""
        with self._caller() as call:
            runs = [self._status(call)] if self.run else call(partial(read_runs, self._folder))
            for run in runs:
                if run.state in ("running", "dead"):  # A cluster may be about to start a dead run again.
                    call(partial(mark_cancelled, self._folder, run.run))
            ended = [self._wait(call, run.run, CANCEL_SECONDS) for run in runs if run.state == "running"]
            return (ended or runs)[0]

    def result(self, timeout: float | None = None) -> "KernelRidge":
        """Wait for the model, and load it."""
        from bigkrr.estimators.loading import load

        status = self.wait(timeout)
        if status.state == "running":
            raise TimeoutError(f"The job in {self._folder} is still running ({status.phase}).")
        if status.state == "failed":
            raise BigKRRError(f"The job failed: {status.message}")
        if status.state != "done":
            raise FitInterrupted(f"The job is {status.state}. Submit it again to resume.")
        if status.out is None:
            raise InputError(f"The job in {self._folder} had no out, so it saved no model.")
        return load(status.out, storage_options=self.storage_options)

    @property
    def _folder(self) -> Folder:
        return Folder(self.workdir, self.storage_options)

    @contextmanager
    def _caller(self) -> Iterator[Caller]:
        if self.scheduler is None and self.scheduler_file is None:
            yield lambda function: function()
            return
        from bigkrr.runtime.cluster.driver import RemoteCalls
        from bigkrr.runtime.connect import open_client

        with open_client(self.scheduler, scheduler_file=self.scheduler_file) as client:
            yield RemoteCalls(client).on_one

    def _status(self, call: Caller) -> Status:
        return call(partial(_read, self._folder, self.run))

    def _wait(self, call: Caller, name: str, timeout: float | None) -> Status:
        deadline, revival = time.monotonic() + (math.inf if timeout is None else timeout), None
        while True:
            status: Status = call(partial(_read, self._folder, name))
            if status.state == "dead" and status.is_restartable:
                revival = revival or time.monotonic() + patience()
            elif status.state == "running":
                revival = None
            else:
                return status
            if time.monotonic() > min(deadline, revival or math.inf):
                return status
            time.sleep(POLL_SECONDS)


def _read(workdir: Folder, name: str | None) -> Status:
    status = read_runs(workdir)[0] if name is None else read_run(workdir, name)
    if status is None:
        raise InputError(f"{workdir} has no status of the run {name}.")
    return status
