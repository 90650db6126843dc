"""What the machine lets this process use. A cgroup's limit binds every group below it, so all levels count."""

import math
import os
import time
from collections.abc import Iterator
from contextlib import suppress
from functools import cache, lru_cache
from pathlib import Path

import psutil

PROCESS = Path("/proc/self")
LIMIT_SECONDS = 5
MEMORY_LIMITS = ("memory.max", "memory.high", "memory.limit_in_bytes")
UNRECLAIMABLE = ("anon", "shmem", "total_rss", "total_shmem")  # In memory.stat: version 2, then version 1.


def resident_bytes() -> int:
    return int(_own_process(os.getpid()).memory_info().rss)


def machine_memory(process: Path = PROCESS) -> int:
    """What the machine has free, or else the tightest of this process's cgroups."""
    machine = psutil.virtual_memory()
    free = [machine.available]
    with suppress(ImportError):  # Windows has no such limits.
        import resource

        if (limit := resource.getrlimit(resource.RLIMIT_RSS)[1]) > 0:
            free.append(limit - resident_bytes())
    for group, limit in _memory_limits(process, _period()):
        if limit < machine.total:
            counts = dict(line.split() for line in _read(group / "memory.stat").splitlines())
            taken = sum(int(counts.get(name, 0)) for name in UNRECLAIMABLE)
            free.append(limit - max(taken, resident_bytes()))
    return max(int(min(free)), 0)


def cpu_count(process: Path = PROCESS) -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min([cores, *_cpu_limits(process, _period())])


def _period() -> int:
    """A cache key that changes every few seconds. Reading the limits takes longer than a small fit."""
    return int(time.monotonic() / LIMIT_SECONDS)


_own_process = cache(psutil.Process)


@lru_cache(1)
def _memory_limits(process: Path, period: int) -> list[tuple[Path, int]]:
    return [
        (group, int(word))
        for group in _cgroups(process, "memory")
        for name in MEMORY_LIMITS
        for word in _read(group / name).split()
        if word != "max"
    ]


@lru_cache(1)
def _cpu_limits(process: Path, period: int) -> list[int]:
    counts = []
    for group in _cgroups(process, "cpu"):
        words = _read(group / "cpu.max") or _read(group / "cpu.cfs_quota_us") + _read(
            group / "cpu.cfs_period_us"
        )
        quota, span = words.split() or ("max", "")
        if quota.isdigit():
            counts.append(math.ceil(int(quota) / int(span)))
    return counts


@cache
def _cgroups(process: Path, controller: str) -> list[Path]:
    """The folders of the process's own group and of those above it, in both versions."""
    memberships = (line.split(":", 2) for line in _read(process / "cgroup").splitlines())
    own = {name: Path(path) for _, names, path in memberships for name in names.split(",")}
    folders: list[Path] = []
    for name, root, mount in _hierarchies(process, controller):
        # A container's mount starts at its own group, and shows none above it.
        below = own[name].relative_to(root) if name in own and own[name].is_relative_to(root) else Path()
        folders += (mount / level for level in (below, *below.parents))
    return folders


def _hierarchies(process: Path, controller: str) -> Iterator[tuple[str, str, Path]]:
    for line in _read(process / "mountinfo").splitlines():
        _, _, _, root, mount, *_, kind, _, options = line.split(" ")
        if kind == "cgroup2" or (kind == "cgroup" and controller in options.split(",")):
            yield "" if kind == "cgroup2" else controller, root, Path(mount)


def _read(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:
        return ""
