"""Fits that meet a fault of the network or of a disk. They run on the client's host, and return its log."""

import logging
import threading
from contextlib import contextmanager
from logging.handlers import BufferingHandler

import dask.array
import dask.config
import numpy as np
import pytest
from distributed import Client, worker_client

from benchmarks.namespaces import SCHEDULER, WORKERS
from bigkrr import BudgetError, ClusterError, FitInterrupted, KernelRidge, StorageError
from bigkrr.progress import Progress
from bigkrr.runtime.budget import Budget
from bigkrr.runtime.connect import open_client, open_runtime
from bigkrr.runtime.rounds import Call
from bigkrr.runtime.worker_cache import BlockList, WorkerCache
from tests import oracle
from tests.cluster.fits import X, assert_right, fit
from tests.cluster.processes import until

RESET = "tcp dport 8786 reject with tcp reset"  # Only the client learns that its connection has ended.


@contextmanager
def logged(patience):
    handler = BufferingHandler(10_000)
    logging.getLogger("bigkrr").addHandler(handler)
    try:
        with dask.config.set({"bigkrr.patience": patience}):
            yield lambda: "\n".join(record.getMessage() for record in handler.buffer)
    finally:
        logging.getLogger("bigkrr").removeHandler(handler)


def at_step_two(action):
    pending = [action]
    return lambda update: update.iteration == 2 and pending and pending.pop()()


def quick_fit(**changes):
    model = fit(**{"client": SCHEDULER, "rank": 150, **changes})
    assert_right(model)
    return model


def fit_across_a_cut(hosts, rule):
    with logged("2s") as log:
        quick_fit(progress=at_step_two(lambda: hosts.cut("worker1", "worker3", rule)))
        return log()


def _round_on_a_large_argument(client):
    vector = np.arange(300_000.0)

    def pick(cache, vector, number):  # Being local, it spares the workers this module's imports.
        return [vector[number]]

    with logged("2s") as log, open_runtime(client, Budget(), Progress()) as runtime:
        found = runtime.run(
            "pick", lambda slots: [Call(s, pick, (vector, i)) for i, s in enumerate(slots)], list.__add__
        )
        assert found == [0, 1, 2, 3]
        return log()


def _round_from_a_worker():
    with worker_client() as client:
        return _round_on_a_large_argument(client)


def round_across_a_cut(hosts, driver):
    """A round that scatters its argument, and whose combination depends on the order."""
    hosts.cut("worker1", "worker3")
    if driver == "client":
        return _round_on_a_large_argument(SCHEDULER)
    with Client(SCHEDULER, set_as_default=False) as client:
        return client.submit(_round_from_a_worker, workers=[driver], pure=False).result()


def read_a_dask_array_across_a_cut(hosts):
    with Client(SCHEDULER, set_as_default=False) as client, logged("2s"):
        halves = [
            dask.array.from_delayed(client.scatter(X / 2, workers=[worker], hash=False), X.shape, X.dtype)
            for worker in ("worker1", "worker3")
        ]
        hosts.cut("worker1", "worker3")
        with pytest.raises(ClusterError) as failure:
            fit(halves[0] + halves[1], client=client)
    return str(failure.value)


def fit_across_an_outage(hosts, is_own_client):
    """Afterwards, the scheduler must hold nothing of the fit."""

    def interrupt():
        hosts.cut("client", "scheduler", RESET)
        client.subscribe_topic("any", print)  # A message on the client's stream, which finds it broken.
        until(lambda: client.status == "connecting")
        threading.Timer(1.5 * is_own_client, hosts.repair).start()

    # Dask alone would close the first after 1 s.
    with (
        logged("60s") as log,
        dask.config.set({"distributed.comm.timeouts.connect": "1s" if is_own_client else "30s"}),
        open_client(SCHEDULER) if is_own_client else Client(SCHEDULER, set_as_default=False) as client,
    ):
        quick_fit(client=client, progress=at_step_two(interrupt))
        until(lambda: not client.run_on_scheduler(lambda dask_scheduler: len(dask_scheduler.tasks)), 20)
        return log()


def tree_fit_across_an_outage(hosts):
    def interrupt():
        hosts.cut("client", "scheduler", RESET)
        client.subscribe_topic("any", print)
        until(lambda: client.status == "connecting")
        hosts.repair()

    with logged("60s") as log, open_client(SCHEDULER) as client:
        _tree_fit(client, interrupt)
        return log()


def tree_fit_across_a_cut(hosts):
    with logged("2s") as log:
        _tree_fit(SCHEDULER, lambda: hosts.cut("worker1", "worker3"))
        return log()


def tree_fit_in_a_private_work_directory(hosts):
    """The steps from which a stopped fit resumes. Only the client sees its checkpoints."""

    def stop():
        raise FitInterrupted

    with pytest.raises(FitInterrupted):
        _tree_fit(SCHEDULER, stop, workdir=hosts.disk / "tree")
    return _tree_fit(SCHEDULER, lambda: None, workdir=hosts.disk / "tree").report_.resumed_from


def _tree_fit(client, fault, **changes):
    rows, y, _ = oracle.sample(12_000, p=2)
    model = KernelRidge(1e-3, kernel="abel", gamma=2, gram="tree", client=client, **changes)
    c = model.set_params(progress=at_step_two(fault)).fit(rows, y).dual_coef_
    residual = y[::20] - oracle.gram(rows[::20], rows, "abel", gamma=2) @ c - 1e-3 * c[::20]
    assert np.linalg.norm(residual) < 2e-6 * np.linalg.norm(y[::20])
    return model


def fit_until_an_outage(hosts):
    with logged("1s"), pytest.raises(ClusterError) as failure:
        fit(client=SCHEDULER, progress=at_step_two(lambda: hosts.cut("client", "scheduler", RESET)))
    return str(failure.value)


def _filling(hosts, full):
    """A listener that fills these disks once the plan is made."""
    pending = list(full)

    def listener(update):
        while update.phase == "preconditioning" and pending:
            hosts.fill(pending.pop())

    return listener


def fit_on_a_full_disk(hosts, host, is_full_at_first=False, workdir=None):
    """On the client's host, the fit runs on threads."""
    if is_full_at_first:
        hosts.fill(host)
    with logged("60s") as log:
        client = None if host == "client" else SCHEDULER
        model = quick_fit(client=client, progress=_filling(hosts, [host]), workdir=workdir)
        return log(), model.report_.tiles_computed


def spill_rows_to_a_full_disk(hosts):
    """Returns the number of workers that held the rows, and the error for rows that may not be spilled."""

    def fetch_everywhere(name, disk):
        runtime.allow(0, disk)
        runtime.provide(name, BlockList([X]))
        return runtime.run(
            "fetch", lambda slots: [Call(slot, WorkerCache.fetch, (name, 0), [(name, 0)]) for slot in slots]
        )

    hosts.fill("worker2")
    with open_runtime(SCHEDULER, Budget(), Progress()) as runtime:
        found = fetch_everywhere("spilled", 10**6)
        with pytest.raises(BudgetError) as failure:
            fetch_everywhere("refused", 0)
    return sum(np.array_equal(block, X) for block in found), str(failure.value)


def spill_rows_to_full_disks(hosts):
    """The block is far larger than any room that the files of earlier tests could leave when they are removed."""
    with open_runtime(SCHEDULER, Budget(), Progress()) as runtime:
        for worker in WORKERS:
            hosts.fill(worker)
        runtime.allow(0, 10**9)
        runtime.provide("rows", BlockList([np.ones((3_000_000, 1))]))
        with pytest.raises(StorageError) as failure:
            runtime.run(
                "fetch", lambda slots: [Call(slots[0], WorkerCache.fetch, ("rows", 0), [("rows", 0)])]
            )
    return str(failure.value)
