"""Real `dask scheduler` and `dask worker` processes, on loopback unless a private network says otherwise."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

from distributed import Client

ROOT = Path(__file__).parents[2]
DASK = [sys.executable, "-m", "dask"]
BIGKRR = [sys.executable, "-m", "bigkrr"]
NO_DASHBOARD = ["--no-dashboard", "--dashboard-address", "127.0.0.1:0"]


def until(condition, seconds=60):
    """The condition's first true value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"{condition.__name__} did not come true in {seconds} s"
        time.sleep(0.02)
    return value


class Processes:
    """`environment` goes to every process; `client_options` to our own client."""

    def __init__(
        self, folder, host="127.0.0.1", protocol="tcp", environment=None, dask=DASK, **client_options
    ):
        self.folder, self.host, self.protocol = Path(folder), host, protocol
        self.dask = dask
        self.file = self.folder / "scheduler.json"
        self.environment = {
            **os.environ,
            "PYTHONPATH": str(ROOT),
            "OPENBLAS_NUM_THREADS": "1",
            "DASK_TEMPORARY_DIRECTORY": str(self.folder),
            **(environment or {}),
        }
        self.workers, self.started, self.client = {}, [], None
        self._client_options = client_options

    def __enter__(self):
        self.folder.mkdir(parents=True, exist_ok=True)
        where = ["--host", self.host, "--port", "0", "--protocol", self.protocol]
        self.scheduler = self._start(
            "scheduler", [*self.dask, "scheduler", *where, "--scheduler-file", self.file]
        )
        try:
            self.address = until(self._written_address)
            self.client = Client(self.address, set_as_default=False, **self._client_options)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        if self.client is not None:
            self.client.close()
        for process in self.started:
            process.kill()
            process.wait()

    def start_worker(self, *options, host=None, prefix=(), environment=None):
        name = f"worker-{len(self.started)}"
        where = ["--host", host or self.host, "--protocol", self.protocol, "--name", name]
        command = [
            *prefix,
            *self.dask,
            "worker",
            self.address,
            *where,
            "--no-nanny",
            "--nthreads",
            "1",
            *options,
        ]
        self.workers[name] = self._start(name, command, environment)
        return name

    def scale(self, count):
        """Have exactly so many workers, and return their addresses by name."""
        self.workers = {name: process for name, process in self.workers.items() if process.poll() is None}
        while len(self.workers) < count:
            self.start_worker()
        while len(self.workers) > count:
            self.kill(next(reversed(self.workers)))
        until(lambda: self.addresses().keys() == self.workers.keys())
        return self.addresses()

    def addresses(self):
        known = self.client.scheduler_info(n_workers=-1)["workers"]
        return {info["name"]: address for address, info in known.items()}

    def kill(self, name):
        process = self.workers.pop(name)
        process.kill()
        process.wait()

    def logs(self):
        return "".join(path.read_text() for path in self.folder.glob("*.log"))

    def _start(self, name, command, environment=None):
        with open(self.folder / f"{name}.log", "w") as log:
            process = subprocess.Popen(
                [*map(str, command), *NO_DASHBOARD],
                cwd=self.folder,
                env={**self.environment, **(environment or {})},
                stdout=log,
                stderr=log,
            )
        self.started.append(process)
        return process

    def _written_address(self):
        assert self.scheduler.poll() is None, self.logs()
        try:
            return json.loads(self.file.read_text())["address"]
        except (FileNotFoundError, ValueError):
            return None
