"""Limits that the machine and the caller set."""

import subprocess
import sys
import threading

import numpy as np
import pytest
from threadpoolctl import threadpool_info, threadpool_limits

from bigkrr import KernelRidge
from bigkrr.kernels import Kernel
from bigkrr.runtime.blas import allowed_threads, limited_blas
from bigkrr.runtime.machine import cpu_count, machine_memory, resident_bytes

VERSION_2 = {
    "cgroup": "0::/pod/job/step\n",
    "mountinfo": "30 23 0:26 {root} {mount} rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate\n",
    "outer": {
        "memory.max": "{limit}\n",
        "memory.stat": "anon {used}\nfile 999999999\n",
        "cpu.max": "50000 100000\n",
    },
    "inner": {"memory.max": "max\n", "memory.high": "max\n", "cpu.max": "max 100000\n"},
}
VERSION_1 = {
    "cgroup": "5:pids:/elsewhere\n4:memory:/pod/job/step\n1:cpu,cpuacct:/pod/job/step\n",
    "mountinfo": "40 36 0:36 {root} {mount} rw - cgroup cgroup rw,memory\n"
    "41 36 0:37 {root} {mount} rw - cgroup cgroup rw,cpu,cpuacct\n",
    "outer": {
        "memory.limit_in_bytes": "{limit}\n",
        "memory.stat": "rss 0\ntotal_cache 999999999\ntotal_rss {used}\n",
        "cpu.cfs_quota_us": "100000\n",
        "cpu.cfs_period_us": "100000\n",
    },
    "inner": {
        "memory.limit_in_bytes": "9223372036854771712\n",
        "cpu.cfs_quota_us": "-1\n",
        "cpu.cfs_period_us": "100000\n",
    },
}


@pytest.mark.parametrize("layout", [VERSION_1, VERSION_2])
@pytest.mark.parametrize(("root", "job"), [("/", "pod/job"), ("/pod/job", ".")])
def test_the_limits_of_a_cgroup_above_our_own_are_seen(tmp_path, layout, root, job):
    used, mount = resident_bytes() + 50_000_000, tmp_path / "groups"
    values = {"root": root, "mount": mount, "used": used, "limit": used + 77_000_000}
    (mount / job / "step").mkdir(parents=True)
    own = {name: layout[name] for name in ("cgroup", "mountinfo")}
    for folder, files in (
        (tmp_path, own),
        (mount / job, layout["outer"]),
        (mount / job / "step", layout["inner"]),
    ):
        for name, text in files.items():
            (folder / name).write_text(text.format(**values))
    assert (machine_memory(tmp_path), cpu_count(tmp_path)) == (77_000_000, 1)


def blas_threads():
    return {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}


def test_a_fit_keeps_to_threadpool_limits():
    seen = set()

    class Watched(Kernel):
        def __call__(self, X, Z):
            seen.add(threading.current_thread().name)
            return X @ Z.T

    X = np.random.default_rng(0).normal(size=(400, 3))
    with threadpool_limits(1):
        KernelRidge(kernel=Watched(), solver="cg", tile_size=50).fit(X, X[:, 0])
        assert blas_threads() == {1}
    assert seen == {threading.current_thread().name}


def test_our_own_limit_on_blas_is_not_taken_for_the_callers():
    with threadpool_limits(2):
        with limited_blas(1):
            with limited_blas(2):
                assert (blas_threads(), allowed_threads()) == ({1}, min(2, cpu_count()))
            assert blas_threads() == {1}
        assert blas_threads() == {2}


@pytest.mark.slow
def test_work_on_threads_never_imports_distributed(tmp_path):
    program = """
import sys, numpy as np, bigkrr, bigkrr.cli
X = np.random.default_rng(0).normal(size=(200, 3))
bigkrr.KernelRidge(kernel="rbf", solver="cg", tile_size=50, memory_limit="2GB").fit(X, X[:, 0]).predict(X)
np.savetxt("t.csv", X, delimiter=",", header="a,b,y", comments="")
for words in ("fit t.csv --target y --out m --workdir w", "predict m t.csv --out p.csv"):
    sys.argv[1:] = words.split()
    try:
        bigkrr.cli.main()
    except SystemExit as stop:
        assert not stop.code
assert "distributed" not in sys.modules
"""
    result = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert (tmp_path / "p.csv").exists()
