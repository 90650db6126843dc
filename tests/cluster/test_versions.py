"""A worker that cannot run our tasks is named, and not harmed."""

import os
import shutil

import pytest

from bigkrr import ClusterError, Job, __version__
from tests.cluster.fits import X, Y, assert_right, fit
from tests.cluster.processes import ROOT


def test_a_worker_that_lacks_bigkrr_is_named_at_the_start_and_left_out_later(cluster, tmp_path, log):
    (tmp_path / "bigkrr.py").write_text("raise ImportError")
    odd = []

    def add_it(update):
        if update.iteration == 2 and not odd:
            odd.append(cluster.start_worker(environment={"PYTHONPATH": str(tmp_path)}))
            odd.append(cluster.scale(len(cluster.workers))[odd[0]])

    def pretend(version):
        import sys
        import types

        sys.modules["bigkrr"] = types.SimpleNamespace(__version__=version)

    try:
        assert_right(fit(client=cluster.client, progress=add_it))
        name, address = odd
        assert f"going on without some new workers: worker {address} lacks bigkrr" in log.text
        with pytest.raises(ClusterError, match=f"worker {address} lacks bigkrr"):
            fit(client=cluster.client)
        cluster.client.run(pretend, "0.0.1", workers=[address])
        with pytest.raises(ClusterError, match=f"{address} has bigkrr 0.0.1, and this process {__version__}"):
            fit(client=cluster.client)
        assert cluster.workers[name].poll() is None
    finally:
        cluster.kill(odd[0])


def test_a_build_is_known_by_its_sources_and_not_by_their_path_or_line_ends(cluster, tmp_path):
    copy = shutil.copytree(ROOT / "bigkrr", tmp_path / "bigkrr", ignore=shutil.ignore_patterns("*.pyc"))
    for path in copy.rglob("*.py"):
        path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n"))
    (copy / "errors copy.py").touch()
    source = (copy / "solvers/krylov.py").read_bytes()
    name = cluster.start_worker(environment={"PYTHONPATH": str(tmp_path), "PYTHONSAFEPATH": "1"})
    address = cluster.scale(len(cluster.workers))[name]
    try:
        assert_right(fit(client=cluster.client))
        (copy / "solvers/krylov.py").write_bytes(source + b"# Another build.")
        os.utime(copy / "solvers/krylov.py", (0, 0))
        job = Job(X, y=Y, scheduler=cluster.address, workdir=tmp_path / "work", out=tmp_path / "model")
        for start in job.run, job.submit:
            with pytest.raises(ClusterError, match=rf"{address} has bigkrr {__version__}\+\w+, and this"):
                start()
        (copy / "solvers/krylov.py").write_bytes(source)
        with pytest.raises(ClusterError, match=r"changed since it was imported.*restart"):
            fit(client=cluster.client)
    finally:
        cluster.kill(name)


def test_a_kernel_whose_module_the_workers_lack_is_an_error_that_spares_them(cluster, tmp_path, monkeypatch):
    source = (
        "from bigkrr.kernels import Kernel\nclass Dot(Kernel):\n    def __call__(self, X, Z): return X @ Z.T"
    )
    (tmp_path / "private_kernels.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    kernel = __import__("private_kernels").Dot()
    before = cluster.addresses()
    with pytest.raises(ClusterError, match=r"cannot import .* 'private_kernels'"):
        fit(client=cluster.client, kernel=kernel)
    assert cluster.addresses() == before
