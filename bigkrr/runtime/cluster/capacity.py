"""What each worker may use, once what several of them share is divided among them."""

import math
import os
import shutil
import socket
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
from distributed import get_worker
from distributed.comm import get_address_host

from bigkrr.runtime.budget import LEAST_ROOM, MACHINE_SHARE, Budget
from bigkrr.runtime.cluster.worker import WORKER_SHARE
from bigkrr.runtime.machine import machine_memory, resident_bytes
from bigkrr.runtime.site import Site

PRIVATE_FILESYSTEMS = {"apfs", "btrfs", "ext2", "ext3", "ext4", "f2fs", "overlay", "tmpfs", "xfs", "zfs"}


@dataclass(frozen=True)
class Disk:
    machine: str
    is_private: bool  # Not mounted over a network, though its machine may serve it to others.
    total: int
    free: int

    def may_be(self, other: "Disk") -> bool:
        """Mounts of one disk have other names and numbers on each host, but one size."""
        is_apart = self.is_private and other.is_private and self.machine != other.machine
        return not is_apart and math.isclose(self.total, other.total, rel_tol=1e-3)


@dataclass(frozen=True)
class Capacity:
    """What one worker would have if it were alone."""

    host: str
    own_memory: int  # Under its own limits.
    host_memory: int  # Under its cgroups' limits.
    machine_memory: int  # Containers with addresses of their own still share this.
    disk: Disk


def measure(site: Site, budget: Budget, directory: str | None) -> Capacity:
    worker, memory = get_worker(), budget.free_memory()
    if limit := worker.memory_manager.memory_limit:
        memory = min(memory, max(int(WORKER_SHARE * limit) - resident_bytes(), LEAST_ROOM))
    # The directory may be the client's alone.
    disk = _disk_at(directory if directory and os.path.isdir(directory) else worker.local_directory)
    return Capacity(
        get_address_host(worker.address), memory, machine_memory(), psutil.virtual_memory().available, disk
    )


def least_share(capacities: list[Capacity], budget: Budget) -> tuple[int, int, int]:
    """The memory, disk and page cache that every worker has at once."""

    def share(one: Capacity) -> tuple[int, int, int]:
        free = min(
            one.host_memory // sum(other.host == one.host for other in capacities),
            one.machine_memory // sum(other.disk.machine == one.disk.machine for other in capacities),
        )
        disk = one.disk.free // sum(one.disk.may_be(other.disk) for other in capacities)
        memory = min(one.own_memory, max(int(MACHINE_SHARE * free), LEAST_ROOM))
        return memory, disk if budget.disk_left is None else min(disk, budget.disk_left), free

    memory, disk, page_cache = map(min, zip(*map(share, capacities), strict=True))
    return memory, disk, page_cache


def _disk_at(directory: str) -> Disk:
    path = Path(directory).resolve()
    kinds = {Path(mount.mountpoint): mount.fstype for mount in psutil.disk_partitions(all=True)}
    kind = next((kinds[above] for above in (path, *path.parents) if above in kinds), None)
    total = shutil.disk_usage(path).total
    return Disk(_machine(), kind in PRIVATE_FILESYSTEMS, total, Budget().free_disk(directory))


def _machine() -> str:
    """The same in all the containers of one machine."""
    with suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text()
    return socket.gethostname()
