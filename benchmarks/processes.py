"""Run work in a process of its own, and watch the memory and scratch files of its whole tree."""

import json
import os
import pickle
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil

Record = dict[str, Any]
Work = Callable[[], Iterator[Record]]

PYTHON = sys.executable, "-P", "-m"
SAMPLE_SECONDS = 0.02
SLOW_EVERY = 10  # Listing processes and files costs far more than reading a size.


class Crash(Exception):
    """A process ended before it had finished."""


class Watch:
    """Samples from outside the process, so that they neither wait for its GIL nor take it."""

    def __init__(self, pid: int, folder: Path | None = None) -> None:
        self.began = time.time()
        self._root, self._folder = psutil.Process(pid), folder
        self._samples: list[tuple[float, int, int]] = []
        self._has_sample, self._done = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._sample, daemon=True)

    def __enter__(self) -> "Watch":
        self._thread.start()
        self._has_sample.wait()
        return self

    def __exit__(self, *_: object) -> None:
        self._done.set()
        self._thread.join()

    def peaks(self, start: float, stop: float) -> Record:
        """Of the samples between two times, or else of the last one before."""
        earlier = [sample for sample in self._samples if sample[0] <= stop]
        inside = [sample for sample in earlier if sample[0] >= start] or earlier[-1:]
        return {
            "peak_bytes": max((memory for _, memory, _ in inside), default=None),
            "disk_bytes": max((disk for _, _, disk in inside), default=None),
        }

    def _sample(self) -> None:
        tree, disk = [self._root], 0
        while not self._done.is_set():
            if len(self._samples) % SLOW_EVERY == 0:
                with suppress(psutil.Error):
                    tree = [self._root, *self._root.children(recursive=True)]
                disk = _folder_bytes(self._folder) if self._folder else 0
            memory = 0
            for process in tree:
                with suppress(psutil.Error):
                    memory += process.memory_info().rss
            self._samples.append((time.time(), memory, disk))
            self._has_sample.set()
            self._done.wait(SAMPLE_SECONDS)


def run_apart(work: Work, scratch: Path, environment: Mapping[str, str]) -> Iterator[Record]:
    """The records that `work` yields in a new interpreter, each as soon as it is made."""
    with _started([*PYTHON, "benchmarks.child"], scratch, environment) as (process, watch):
        process.stdin.write(pickle.dumps(work))
        process.stdin.close()
        for line in process.stdout:
            yield _with_peaks(json.loads(line), watch)


def run_here(work: Work) -> Iterator[Record]:
    with Watch(os.getpid()) as watch:
        for record in work():
            yield _with_peaks(record, watch)


def run_command(arguments: Sequence[str], folder: Path, environment: Mapping[str, str]) -> Record:
    """One bigkrr command in this folder, from launch to exit."""
    with _started([*PYTHON, "bigkrr", *arguments, "--json"], folder, environment) as (process, watch):
        output, _ = process.communicate()
        ended = time.time()
    return {"seconds": ended - watch.began, **watch.peaks(watch.began, ended), "_output": json.loads(output)}


@contextmanager
def _started(
    command: list[str], scratch: Path, environment: Mapping[str, str]
) -> Iterator[tuple[Any, Watch]]:
    """The `environment`'s PYTHONPATH comes before this checkout."""
    paths = [
        environment.get("PYTHONPATH"),
        Path(__file__).parents[1],
        *os.environ.get("PYTHONPATH", "").split(os.pathsep),
    ]
    path = os.pathsep.join(os.path.abspath(one) for one in paths if one)
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        variables = {**os.environ, **environment, "PYTHONPATH": path, "TMPDIR": folder}
        process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, cwd=scratch, env=variables
        )
        with process, Watch(process.pid, Path(folder)) as watch:
            try:
                yield process, watch
            except BaseException:
                process.kill()
                raise
    if status := process.returncode:
        raise Crash(f"ended by signal {-status}" if status < 0 else f"exit status {status}")


def _with_peaks(record: Record, watch: Watch) -> Record:
    if window := record.pop("_fitting", None):
        record |= {**watch.peaks(*window), "seconds_since_launch": window[1] - watch.began}
    if window := record.pop("_predicting", None):
        record["predict_peak_bytes"] = watch.peaks(*window)["peak_bytes"]
    return record


def _folder_bytes(folder: Path) -> int:
    total = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with suppress(OSError):
                total += os.stat(os.path.join(parent, name)).st_size
    return total
