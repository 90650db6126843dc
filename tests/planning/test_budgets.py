"""memory_limit holds, as the system counts it, in a process of its own."""

import subprocess
import sys

import pytest

FIT = """
import sys, numpy as np, zarr, bigkrr
folder, kernel, n, p = sys.argv[1], sys.argv[2], *map(int, sys.argv[3:])
random = np.random.default_rng(0)
X = zarr.create_array(folder + "/X.zarr", shape=(n, p), chunks=(500_000 // p, p), dtype="f8", compressors=None)
y = np.empty(n)
for start in range(0, n, X.chunks[0]):
    X[start : start + X.chunks[0]] = block = random.normal(size=(min(X.chunks[0], n - start), p))
    y[start : start + len(block)] = block[:, 0]
options = {"gram": "zarr", "rank": 1500} if kernel == "rbf" else {}
model = bigkrr.KernelRidge(kernel=kernel, memory_limit="650MB", **options).fit(X, y)
model.save(folder + "/model")
peak = next(line for line in open("/proc/self/status") if line.startswith("VmHWM"))
print(model.score(X, y), 1024 * int(peak.split()[1]))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(("kernel", "n", "p"), [("linear", 1_000_000, 90), ("rbf", 16_000, 12)])
@pytest.mark.slow
def test_data_or_tiles_larger_than_the_limit(kernel, n, p, tmp_path):
    output = subprocess.check_output([sys.executable, "-c", FIT, tmp_path, kernel, str(n), str(p)])
    score, peak = map(float, output.split())
    assert score > 0.99
    assert peak < 650e6
