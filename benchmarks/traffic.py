"""Count a CG step's tasks and bytes on 1, 2, 4 and 8 workers, and watch the scheduler's memory.

    python benchmarks/traffic.py [--workers 1 2 4 8] [--iterations 1000]

Nothing here asks bigkrr. The driver's bytes are counted by a relay between it and the scheduler, tasks and
the bytes between workers by Dask's own counters, and memory by the operating system.
"""

import argparse
import gc
import json
import socket
import socketserver
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import numpy as np
import psutil
import zarr
from distributed import Client

from bigkrr import FitInterrupted, KernelRidge

LOOPBACK = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
WARM_STEPS = 2


@contextmanager
def relay(address: str) -> Iterator[tuple[str, list[int]]]:
    """Another address for the scheduler, and the sizes of all that passes through it either way."""
    host, port = address.removeprefix("tcp://").split(":")
    sizes: list[int] = []

    def copy(source: socket.socket, target: socket.socket) -> None:
        target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with suppress(OSError):
            while piece := source.recv(1 << 20):
                sizes.append(len(piece))
                target.sendall(piece)
            target.shutdown(socket.SHUT_WR)

    class Handler(socketserver.BaseRequestHandler):
        def handle(self) -> None:
            with socket.create_connection((host, int(port))) as scheduler:
                back = threading.Thread(target=copy, args=(scheduler, self.request), daemon=True)
                back.start()
                copy(self.request, scheduler)
                back.join()

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler) as server:
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"tcp://127.0.0.1:{server.server_address[1]}", sizes
        finally:
            server.shutdown()


def sample_steps(
    estimator: KernelRidge, X: np.ndarray, Y: np.ndarray, steps: list[int], look: Callable[[], dict]
) -> list[dict]:
    """What `look` sees after each of these steps of a fit, which then stops."""
    seen: dict[int, dict] = {}

    def listener(update) -> None:  # noqa: ANN001
        if update.iteration in steps and update.iteration not in seen:
            seen[update.iteration] = look()
        if update.iteration == steps[-1]:
            raise FitInterrupted

    with suppress(FitInterrupted):
        estimator.set_params(solver="cg", precision="float64", tol=1e-13, progress=listener).fit(X, Y)
    return [seen[step] for step in steps]


def count_step(client: Client, rows: int = 2000, targets: int = 64, steps: int = 10) -> dict:
    """The mean over some steps. Each is one sweep and one use of the preconditioner."""
    random = np.random.default_rng(0)
    X, Y = random.normal(size=(rows, 4)), random.normal(size=(rows, targets))

    def counters(dask_worker) -> tuple[int, int]:  # noqa: ANN001
        return dask_worker.state.executed_count, dask_worker.transfer_outgoing_bytes_total

    with relay(client.scheduler.address) as (address, sizes):

        def look() -> dict:
            tasks, sent = map(sum, zip(*client.run(counters).values(), strict=True))
            return {"tasks": tasks, "driver_bytes": sum(sizes), "bytes_sent_by_workers": sent}

        estimator = KernelRidge(
            1e-4, kernel="rbf", gram="zarr", tile_size=rows // 32, rank=16, client=address
        )
        first, last = sample_steps(estimator, X, Y, [WARM_STEPS, WARM_STEPS + steps], look)
    counts = {name: (last[name] - first[name]) / steps for name in first}
    return {"workers": len(client.nthreads()), **counts, "driver_vectors": counts["driver_bytes"] / Y.nbytes}


def bytes_on_centres(client: Client, folder: Path, rows: int, n_centres: int) -> int:
    """All that the driver sends and receives in one fit on centres, of rows that the workers read from zarr."""
    random = np.random.default_rng(0)
    X = random.normal(size=(rows, 8))
    arrays = [
        zarr.create_array(folder / f"{name}-{rows}.zarr", data=values, chunks=(10_000, *values.shape[1:]))
        for name, values in (("X", X), ("y", np.sin(X[:, 0]) + random.normal(0, 0.1, rows)))
    ]
    with relay(client.scheduler.address) as (address, sizes):
        options = {"route": "centres", "n_centres": n_centres, "client": address, "progress": False}
        KernelRidge(0.1, kernel="rbf", gamma=0.05, **options).fit(*arrays)
    return sum(sizes)


def watch_scheduler(client: Client, steps: list[int]) -> list[dict]:
    """The scheduler's size during one long solve: evenly spread logarithms of eigenvalues make CG slow."""

    def size(dask_scheduler) -> dict:  # noqa: ANN001
        gc.collect()
        spans = dask_scheduler.extensions["spans"].spans.values()
        return {
            "resident_bytes": psutil.Process().memory_info().rss,
            "objects": len(gc.get_objects()),
            "tasks": len(dask_scheduler.tasks),
            "task_groups_on_record": sum(len(span.groups) for span in spans),
        }

    K = np.diag(np.geomspace(1, 2e4, 640))  # About 1,300 steps.
    estimator = KernelRidge(1.0, kernel="precomputed", tile_size=80, rank=8, client=client)
    sizes = sample_steps(estimator, K, np.ones(len(K)), steps, lambda: client.run_on_scheduler(size))
    return [{"iteration": step, **found} for step, found in zip(steps, sizes, strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--workers", type=int, nargs="+", default=[1, 2, 4, 8])
    parser.add_argument("--iterations", type=int, default=1000, help="on the most workers; 1200 at most")
    arguments = parser.parse_args()
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        file = str(Path(folder, "scheduler.json"))

        def start(*words: str) -> None:
            command = [sys.executable, "-m", "dask", *words, "--scheduler-file", file, *LOOPBACK]
            stack.callback(stack.enter_context(subprocess.Popen(command, stderr=subprocess.DEVNULL)).kill)

        start("scheduler", "--port", "0")
        client = stack.enter_context(Client(scheduler_file=file, set_as_default=False))
        counts = []
        for workers in sorted(arguments.workers):
            for _ in range(workers - len(client.nthreads())):
                start("worker", "--no-nanny", "--nthreads", "1", "--local-directory", folder)
            client.wait_for_workers(workers, timeout=120)
            counts.append(count_step(client))
        steps = sorted({max(arguments.iterations * tenth // 10, 1) for tenth in range(1, 11)})
        print(json.dumps({"each_step": counts, "scheduler": watch_scheduler(client, steps)}, indent=2))


if __name__ == "__main__":
    main()
