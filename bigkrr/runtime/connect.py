"""Find the cluster that the caller means, or start one when asked."""

import json
import logging
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Any

import dask.config

from bigkrr.errors import BudgetError, ClusterError, InputError
from bigkrr.progress import Progress
from bigkrr.runtime.blas import blas_within_quota
from bigkrr.runtime.budget import Budget, Size, parse_size
from bigkrr.runtime.machine import cpu_count, machine_memory
from bigkrr.runtime.rounds import Runtime, Threads
from bigkrr.runtime.scratch import Scratch

# Ctrl-C reaches every process of a terminal. It is for the driver, which checkpoints and then stops the workers.
IGNORE_CTRL_C = "import signal; signal.signal(signal.SIGINT, signal.SIG_IGN)"
IDLE_WORKER_BYTES = 200_000_000


@contextmanager
def open_runtime(client: Any, budget: Budget, progress: Progress) -> Iterator[Runtime]:
    """The given client's cluster, else the active client's, else threads."""
    with (
        open_client(client) as connected,
        blas_within_quota(),
        closing(new_runtime(connected, budget, progress)) as runtime,
    ):
        yield runtime


def new_runtime(client: Any, budget: Budget, progress: Progress) -> Runtime:
    if client is None:
        return Threads(budget, progress, 1 if _inside_task() else None)
    from bigkrr.runtime.cluster.driver import Cluster

    return Cluster(client, budget, progress)


@contextmanager
def open_client(
    client: Any = None,
    *,
    workers: int | None = None,
    scheduler_file: str | os.PathLike[str] | None = None,
    memory_limit: Size = None,
) -> Iterator[Any]:
    """A `Client`, or `None` for threads. One that is opened here is closed here, and is never the default."""
    if sum(choice is not None for choice in (client, workers, scheduler_file)) > 1:
        raise InputError("Give only one of a scheduler, a scheduler file and a number of workers.")
    with ExitStack() as stack:
        if workers is not None:
            client = stack.enter_context(_local_cluster(workers, memory_limit)).scheduler_address
        if scheduler_file is not None:
            client = _address_in(scheduler_file)
        if isinstance(client, str):
            client = _connect(client, stack)
        elif client is None:
            client = active_client()
        elif not hasattr(client, "scatter") or client.asynchronous:
            raise InputError("client must be a synchronous distributed.Client, or a scheduler's address.")
        if client is not None:
            from bigkrr.runtime.cluster.versions import require_same_python

            require_same_python(client)
        yield client


def active_client() -> Any:
    """The caller's current client. Inside a task there is none: waiting on other tasks there can deadlock."""
    if "distributed" in sys.modules and not _inside_task():
        from distributed import Client

        with suppress(ValueError):
            client = Client.current()
            return client if client.status == "running" and not client.asynchronous else None
    return None


def _inside_task() -> bool:
    if "distributed" in sys.modules:
        from distributed import get_worker

        with suppress(ValueError):
            return get_worker() is not None
    return False


def _address_in(scheduler_file: str | os.PathLike[str]) -> str:
    """Read here, since Dask would wait for ever for a file that is missing."""
    try:
        return str(json.loads(Path(scheduler_file).expanduser().read_bytes())["address"])
    except OSError as error:
        raise InputError(
            f"Cannot read the scheduler file {os.fspath(scheduler_file)}: {error.strerror}."
        ) from None
    except (ValueError, KeyError, TypeError):
        raise InputError(f"{os.fspath(scheduler_file)} is not a file that `dask scheduler` wrote.") from None


def _connect(address: str, stack: ExitStack) -> Any:
    from bigkrr.runtime.cluster.connection import OwnClient

    if not address.strip():
        raise InputError("The scheduler's address is empty.")
    if "@" in address:  # Dask would quote it in its errors and logs.
        raise InputError("A scheduler's address takes no user or password. Dask authenticates by TLS.")
    try:
        client = OwnClient(address, set_as_default=False)
    except (ValueError, KeyError) as error:
        raise InputError(f"{address} does not lead to a scheduler: {error}") from None
    except (OSError, RuntimeError, TypeError) as error:
        cause = error.__cause__ or error
        raise ClusterError(
            f"Cannot connect to the scheduler at {address}: {cause}. "
            "Check that it runs, and for tls:// that Dask's configuration names your certificate."
        ) from None
    stack.callback(client.discard)
    return client


@contextmanager
def _local_cluster(workers: int, memory_limit: Size) -> Iterator[Any]:
    from distributed import LocalCluster

    from bigkrr.runtime.cluster.worker import WORKER_SHARE

    if isinstance(workers, bool) or not isinstance(workers, int) or workers < 1:
        raise InputError(f"workers must be a whole number of at least 1, not {workers!r}.")
    if workers > (most := max(machine_memory() // IDLE_WORKER_BYTES, 1)):
        raise BudgetError(
            f"workers is {workers:,}, and this machine has memory for at most {most:,} of them."
        )
    limit = parse_size(memory_limit, "memory_limit")
    scratch = Scratch()
    environment = dict(os.environ)
    try:
        with LocalCluster(
            n_workers=workers,
            threads_per_worker=max(cpu_count() // workers, 1),
            # Dask's own limit lies above ours, so that it never pauses a worker that keeps to the budget.
            memory_limit=max(int(limit / WORKER_SHARE), 10**9) if limit else "auto",
            host="127.0.0.1",
            protocol="tcp://",
            dashboard_address="127.0.0.1:0",
            local_directory=str(scratch.path),
            silence_logs=logging.CRITICAL,
            preload=[*dask.config.get("distributed.worker.preload"), IGNORE_CTRL_C],
        ) as cluster:
            yield cluster
    finally:
        # Dask's nannies set BLAS and allocator variables in this process too.
        for name in set(os.environ) - set(environment):
            del os.environ[name]
        os.environ.update(environment)
        scratch.close()
