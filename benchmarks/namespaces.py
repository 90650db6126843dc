"""Separate hosts on one Linux machine: a scheduler, a client and workers, each with a network stack and a disk.

The namespaces have no names and no route out, and their processes end with the one that made them. So the kernel
removes every link, rule and mount, even after SIGKILL.
"""

import json
import os
import pickle
import shutil
import subprocess
import sys
import time
import traceback
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.processes import PYTHON, Crash, Record

WORKERS = ("worker1", "worker2", "worker3", "worker4")
ADDRESSES = {name: f"10.77.0.{number}" for number, name in enumerate(("scheduler", "client", *WORKERS), 1)}
SCHEDULER = f"tcp://{ADDRESSES['scheduler']}:8786"
DISK_SIZE = "8g"
START_SECONDS = 120

PACKAGES = {"ip": "iproute2", "nsenter": "util-linux", "setpriv": "util-linux", "unshare": "util-linux"}
ENDS_WITH_PARENT = ("setpriv", "--pdeathsig", "KILL")
UNSHARE = ("unshare", "--net", "--mount", "--uts")
NO_DASHBOARD = ("--no-dashboard", "--dashboard-address", "127.0.0.1:0")
# The arguments are the host's name and the folder. bigkrr tells machines apart by their boot_id.
BOOT = f"""
    echo "$1" > /proc/sys/kernel/hostname
    mount --no-mtab --bind "$2/hosts" /etc/hosts
    mount --no-mtab --bind "$2/$1.boot" /proc/sys/kernel/random/boot_id
    mount --no-mtab -t tmpfs -o size={DISK_SIZE} disk "$2/disk"
    ip link set lo up
    echo ready
    exec cat
"""


def why_unavailable(needs_firewall: bool = False) -> str | None:
    """The reason why this process cannot make hosts, or cut their links, if there is one."""
    if sys.platform != "linux" or os.geteuid() != 0:
        return "making hosts needs root on Linux"
    packages = PACKAGES | ({"nft": "nftables"} if needs_firewall else {})
    if missing := sorted({package for program, package in packages.items() if not shutil.which(program)}):
        return f"making hosts needs {' and '.join(missing)}"
    script = "mount --no-mtab -t tmpfs disk /tmp && ip link add type bridge && ip link add type veth"
    script += " && nft add table ip faults" * needs_firewall
    trial = subprocess.run([*UNSHARE, "sh", "-c", script], capture_output=True, text=True)
    return f"this machine cannot make hosts: {trial.stderr.strip()}" if trial.returncode else None


@dataclass(frozen=True)
class Hosts:
    """The hosts' namespaces, and the faults that they can be given. It pickles, so the client can cause them."""

    folder: Path
    pids: dict[str, int]  # Of the processes that keep the namespaces in being.

    @property
    def disk(self) -> Path:
        """The path at which each host has its own disk. All other files are shared."""
        return self.folder / "disk"

    def prefix(self, host: str) -> list[str]:
        """The words that run a command on this host."""
        return ["nsenter", f"--target={self.pids[host]}", "--net", "--mount", "--uts"]

    def shell(self, host: str, script: str) -> None:
        """Run a script on this host, with the path of its disk as $1."""
        subprocess.run([*self.prefix(host), "sh", "-ec", script, "sh", self.disk], check=True)

    def cut(self, host: str, other: str, rule: str = "drop") -> None:
        """Apply the end of an nftables rule to the packets between two hosts, on the first of them."""
        rules = f"""table ip faults {{
            chain in {{ type filter hook input priority 0; ip saddr {ADDRESSES[other]} {rule}; }}
            chain out {{ type filter hook output priority 0; ip daddr {ADDRESSES[other]} {rule}; }}
        }}"""
        subprocess.run([*self.prefix(host), "nft", "--file", "-"], input=rules, text=True, check=True)

    def fill(self, host: str) -> None:
        """Leave no room on this host's disk, by shrinking it to what it holds.

        A worker's files get second names, so that removing those of an earlier fit frees nothing.
        """
        self.shell(
            host,
            """echo > "$1/filler"
            cp -al "$1/dask-scratch-space" "$(mktemp -d -p "$1" links.XXXX)" 2>/dev/null || true
            mount --no-mtab -o "remount,size=$(df -k --output=used "$1" | tail -1 | tr -d ' ')k" "$1" """,
        )

    def repair(self) -> None:
        """Undo every `cut` and `fill`."""
        for host in ADDRESSES:
            self.shell(host, "nft 'add table ip faults; delete table ip faults'")
            self.shell(host, f'mount --no-mtab -o remount,size={DISK_SIZE} "$1"; rm -rf "$1"/links.*')


OnClient = Callable[[Callable[[], Any]], Any]


@contextmanager
def open_hosts(folder: Path) -> Iterator[tuple[Hosts, OnClient]]:
    """Hosts that run a cluster at `SCHEDULER`, and a function that calls another on the client's host.

    That call's result comes back as JSON. Each worker has one thread, and logs to a file in `folder`.
    """
    with ExitStack() as stack:

        def start(*command: Any, **options: Any) -> Any:
            process = stack.enter_context(subprocess.Popen([*ENDS_WITH_PARENT, *command], **options))
            stack.callback(process.kill)
            return process

        hosts = _make_hosts(folder.absolute(), start)
        checkout = str(Path(__file__).absolute().parents[1])
        environment = {**os.environ, "PYTHONPATH": checkout, "TMPDIR": str(hosts.disk)}
        environment["DASK_TEMPORARY_DIRECTORY"] = str(hosts.disk)

        def start_dask(host: str, *words: str) -> Any:
            command = [*hosts.prefix(host), *PYTHON, "dask", *words, "--host", ADDRESSES[host], *NO_DASHBOARD]
            with open(folder / f"{host}.log", "w") as log:
                return start(
                    *command, env=environment | {"OPENBLAS_NUM_THREADS": "1"}, stdout=log, stderr=log
                )

        servers = {"scheduler": start_dask("scheduler", "scheduler")}
        for host in WORKERS:
            servers[host] = start_dask(
                host, "worker", SCHEDULER, "--name", host, "--nthreads=1", "--no-nanny"
            )
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
        client = start(*hosts.prefix("client"), *PYTHON, "benchmarks.child", env=environment, **pipes)
        pickle.dump(_serve, client.stdin)

        def on_client(function: Callable[[], Any]) -> Any:
            pickle.dump(function, client.stdin)
            answer = json.loads(client.stdout.readline() or '{"error": "the client\'s process has ended"}')
            if "error" in answer:
                raise Crash(answer["error"])
            return answer["result"]

        _wait_for_workers(folder, servers)
        yield hosts, on_client


def _make_hosts(folder: Path, start: Callable[..., Any]) -> Hosts:
    """Start a process in new namespaces for each host, and wire them to a bridge that has its own."""
    (folder / "disk").mkdir(parents=True)
    names = {"localhost": "127.0.0.1", **ADDRESSES}
    (folder / "hosts").write_text("".join(f"{address} {name}\n" for name, address in names.items()))
    hosts = Hosts(folder, {})
    for host in ("switch", *ADDRESSES):
        (folder / f"{host}.boot").write_text(f"{uuid.uuid4()}\n")
        process = start(
            *UNSHARE, "sh", "-ec", BOOT, "sh", host, folder, stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        if not process.stdout.readline():  # Until then, entering its namespaces would enter the machine's.
            raise Crash(f"the namespaces of {host} could not be made")
        hosts.pids[host] = process.pid
    hosts.shell("switch", "ip link add bridge0 up type bridge")
    for host, address in ADDRESSES.items():
        wire = f"type veth peer name eth0 netns {hosts.pids[host]}"
        hosts.shell("switch", f"ip link add {host} up master bridge0 {wire}")
        hosts.shell(host, f"ip address add {address}/24 dev eth0; ip link set eth0 up")
    return hosts


def _wait_for_workers(folder: Path, servers: dict[str, Any]) -> None:
    deadline = time.monotonic() + START_SECONDS
    for host in WORKERS:
        while "Registered to" not in (folder / f"{host}.log").read_text():
            ended = [name for name, process in servers.items() if process.poll() is not None]
            if ended or time.monotonic() > deadline:
                name = ended[0] if ended else host
                raise Crash(f"{name} did not start:\n{(folder / f'{name}.log').read_text()}")
            time.sleep(0.1)


def _serve() -> Iterator[Record]:
    """The outcome of each function that arrives on standard input."""
    while sys.stdin.buffer.peek():
        try:
            yield {"result": pickle.load(sys.stdin.buffer)()}
        except BaseException:  # pytest's failures are no Exception, and would end the client for later tests.
            yield {"error": traceback.format_exc()}
