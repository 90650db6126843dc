"""Fits on workers that share neither files nor loopback with the client.

Run by `test_storage.py` inside new user, network and mount namespaces, so none of this touches the machine.
"""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import zarr

from bigkrr import FitInterrupted, InputError, Job, load
from tests.cluster.fits import JOB, N_TILES, X, Y, assert_right, chunk_files, fit
from tests.cluster.processes import Processes, until

NET = "192.168.77"


def ip(words):
    subprocess.run(["ip", *words.split()], check=True)


def start_apart(cluster, folder, number):
    """A worker that sees an empty `folder`, and a network of its own with one wire to the bridge."""
    script = f"""
        mount -t tmpfs none {folder} && cd /
        until ip link set wire up 2>/dev/null; do sleep 0.05; done
        ip link set lo up && ip address add {NET}.{number}/24 dev wire && exec "$@"
    """
    name = cluster.start_worker(
        host=f"{NET}.{number}", prefix=["unshare", "--net", "--mount", "sh", "-c", script, "sh"]
    )
    pid = cluster.workers[name].pid
    until(lambda: os.readlink(f"/proc/{pid}/ns/net") != os.readlink("/proc/self/ns/net"))
    ip(f"link add wire{number} type veth peer name wire netns {pid}")
    ip(f"link set wire{number} master bridge0 up")


def main(folder):
    for words in ("link set lo up", "link add bridge0 type bridge", f"address add {NET}.1/24 dev bridge0"):
        ip(words)
    ip("link set bridge0 up")
    with Processes(folder / "cluster", host=f"{NET}.1") as cluster:
        for number in (2, 3):
            start_apart(cluster, folder, number)
        cluster.scale(2)
        stored = zarr.create_array(folder / "X.zarr", data=X, chunks=(100, 3))
        assert not any(cluster.client.run(os.path.exists, folder / "X.zarr").values())
        places = {"client": cluster.address, "workdir": folder / "work"}

        def stop(update):
            if update.iteration == 3:
                raise FitInterrupted

        with pytest.raises(FitInterrupted):
            fit(stored, **places, progress=stop)
        model = fit(stored, **places)
        assert_right(model)
        assert (model.report_.resumed_from, model.report_.tiles_reused) == (3, N_TILES)
        assert not chunk_files(folder / "work")

        np.savez(folder / "data.npz", X=X, y=Y)
        Job(folder / "data.npz", **JOB, client=cluster.address, out=folder / "model").run()
        assert_right(load(folder / "model"))
        with pytest.raises(InputError, match="a workdir that all the workers share"):
            Job(X, y=Y, **places, out=folder / "other").submit()
    print("all well")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
