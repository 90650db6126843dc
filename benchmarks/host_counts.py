"""The bytes and processor time of each host of a Dask cluster, as their operating systems count them."""

import sys
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

from distributed import Client

from benchmarks.processes import Record


def count_hosts(address: str, work: Callable[[], Record]) -> Record:
    """The record of `work`, with what the client, the scheduler and the workers spent on it.

    Processor time is that of their processes. Bytes are all that pass a host's interface, whoever sends them.
    """
    with Client(address, set_as_default=False) as client:
        before = _read_all(client)
        record = _with_peak_memory(work)
        after = _read_all(client)
    by_host, seconds = defaultdict(list), {}
    for number, (name, reading) in enumerate(after.items(), -1):
        if name in before:  # A worker that came or went has no difference.
            role = name if number < 1 else f"worker {number}"  # The results name no address.
            spent = {key: reading[key] - before[name][key] for key in ("seconds", "sent", "received")}
            by_host[reading["host"]].append((role, spent))
            seconds[role] = spent["seconds"]
    hosts = {
        ", ".join(role for role, _ in processes): {
            "processor_seconds": sum(spent["seconds"] for _, spent in processes),
            "bytes_sent": processes[0][1]["sent"],
            "bytes_received": processes[0][1]["received"],
        }
        for processes in by_host.values()
    }
    serial = seconds["client"] + seconds["scheduler"]
    return record | {"hosts": hosts, "serial_share": serial / sum(seconds.values())}


def _with_peak_memory(work: Callable[[], Record]) -> Record:
    """The record, with this process's peak meanwhile. Linux keeps that count, so no sampling adds processor time."""
    if sys.platform != "linux":
        return work()
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    record, status = work(), Path("/proc/self/status").read_text()
    return record | {"peak_bytes": 1024 * int(status.partition("VmHWM:")[2].split()[0])}


def _read_all(client: Any) -> dict[str, Record]:
    """The counters of the client, of the scheduler, and then of each worker by its address."""

    def read(address: str = "", dask_scheduler: Any = None, dask_worker: Any = None) -> dict[str, Any]:
        # Being local, this pickles by value, and needs no checkout on the cluster.
        import socket
        import time

        import psutil
        from distributed.comm import get_address_host

        ip = get_address_host(address or (dask_scheduler or dask_worker).address)
        counters = psutil.net_io_counters(pernic=True)
        own = [name for name, found in psutil.net_if_addrs().items() if ip in {one.address for one in found}]
        interfaces = [counters[name] for name in own if name in counters] or list(counters.values())
        return {
            "host": (socket.gethostname(), ip),
            "seconds": time.process_time(),
            "sent": sum(interface.bytes_sent for interface in interfaces),
            "received": sum(interface.bytes_recv for interface in interfaces),
        }

    return {
        "client": read(client.scheduler_comm.comm.local_address),
        "scheduler": client.run_on_scheduler(read),
        **dict(sorted(client.run(read).items())),
    }
