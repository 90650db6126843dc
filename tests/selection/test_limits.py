"""The learning keeps to its memory on wide rows, and judges centres where they are used."""

import subprocess
import sys

import numpy as np
import pytest

from bigkrr import AutoKernelRidge

SCRIPT = """
import sys, bigkrr
bigkrr.AutoJob(sys.argv[1], memory_limit="600MB", max_time=8).run()
print(next(line for line in open("/proc/self/status") if "VmHWM" in line).split()[1])
"""


@pytest.mark.slow
def test_wide_rows_stay_inside_the_memory_limit(tmp_path):
    X = np.random.default_rng(0).normal(size=(2000, 5000))
    np.savez(tmp_path / "wide.npz", X=X, y=X[:, 0])
    run = subprocess.run(
        [sys.executable, "-c", SCRIPT, tmp_path / "wide.npz"], capture_output=True, text=True
    )
    assert run.returncode == 0, run.stderr
    assert 1024 * int(run.stdout) < 600e6


def test_centres_are_judged_on_all_the_rows_and_not_on_a_sample():
    random = np.random.default_rng(0)
    X = random.normal(size=(7600, 4))
    model = AutoKernelRidge(kernel="rbf", route="centres").fit(X, np.sin(X[:, 0]) + random.normal(size=7600))
    assert [trial["centres"] is None for trial in model.trials_] == [t["rows"] == 6000 for t in model.trials_]
    assert model.report_.route == "centres"
