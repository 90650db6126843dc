"""bigkrr uses nothing that Windows lacks."""

import subprocess
import sys

import numpy as np
import pytest

# The other libraries choose by the platform's name, so they are imported before anything is hidden.
PROGRAM = """
import mmap, os, signal, sys
import dask.threaded, fsspec, locket, numba, pandas, psutil, sklearn.base, zarr
for module in ("resource", "fcntl", "pwd", "grp", "termios"):
    sys.modules[module] = None
for module, names in {
    os: "sched_getaffinity fork register_at_fork O_DIRECTORY O_CLOEXEC O_NOFOLLOW posix_fadvise posix_fallocate killpg "
    "getpgid setsid getuid geteuid fchmod fdatasync sysconf uname pread pwrite",
    signal: "SIGHUP SIGKILL SIGALRM SIGUSR1 SIGPIPE pthread_sigmask",
    mmap: "MAP_SHARED MAP_PRIVATE PROT_READ",
}.items():
    for name in names.split():
        vars(module).pop(name, None)
opening = os.open
def open_no_folder(path, flags, *others, **named):
    if os.path.isdir(path) and sys._getframe(1).f_globals["__name__"].startswith("bigkrr"):
        raise PermissionError(13, "Permission denied")
    return opening(path, flags, *others, **named)
os.open = open_no_folder
from bigkrr.cli import main
fit = "fit data.npz --out model --overwrite --kernel rbf --alpha 1e-3 --memory-limit 2GB"
for words in fit, f"{fit} --solver cg --gram zarr --workdir work", "status work", "predict model data.npz --out p.npy":
    main(words.split(), standalone_mode=False)
"""


@pytest.mark.slow
def test_a_fit_a_save_and_a_prediction(tmp_path):
    X = np.random.default_rng(0).uniform(size=(200, 2))
    np.savez(tmp_path / "data.npz", X=X, y=np.sin(X.sum(axis=1)))
    result = subprocess.run([sys.executable, "-c", PROGRAM], cwd=tmp_path, capture_output=True, text=True)
    assert (result.returncode, "Error" in result.stderr) == (0, False), result.stderr
    np.testing.assert_allclose(np.load(tmp_path / "p.npy"), np.sin(X.sum(axis=1)), atol=0.02)
