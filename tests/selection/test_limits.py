"""The learning keeps to its memory on wide rows."""

import subprocess
import sys

import numpy as np

SCRIPT = """
import sys, bigkrr
bigkrr.AutoJob(sys.argv[1], memory_limit="600MB", max_time=8).run()
print(next(line for line in open("/proc/self/status") if "VmHWM" in line).split()[1])
"""


def test_wide_rows_stay_inside_the_memory_limit(tmp_path):
    X = np.random.default_rng(0).normal(size=(2000, 5000))
    np.savez(tmp_path / "wide.npz", X=X, y=X[:, 0])
    run = subprocess.run(
        [sys.executable, "-c", SCRIPT, tmp_path / "wide.npz"], capture_output=True, text=True
    )
    assert run.returncode == 0, run.stderr
    assert 1024 * int(run.stdout) < 600e6
