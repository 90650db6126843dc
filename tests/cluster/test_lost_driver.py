"""SIGKILL of the driver at seeded moments. BIGKRR_TEST_KILLS=20 tries more of them."""

import multiprocessing
import os
import time
from functools import partial

import numpy as np

from bigkrr import Job, Submission, load
from tests.cluster.fits import JOB, N_TILES, X, Y, assert_right, chunk_files
from tests.cluster.processes import until

KILLS = int(os.environ.get("BIGKRR_TEST_KILLS", "3"))
PANELS = "*/factor-*/*/c/*/*"


def job_in(folder, address):
    places = {"workdir": folder / "work", "out": folder / "model", "scheduler": address}
    return Job(X, y=Y, **{**JOB, "rank": 120}, **places, overwrite=True)


def start_driver(folder, address):
    """A process that has just begun the job. Forked from a server, it need not import anything."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["bigkrr.jobs.job", "bigkrr.runtime.cluster.driver", "zarr"])
    driver = context.Process(target=job_in(folder, address).run)
    driver.start()
    until(lambda: list(folder.glob("work/runs/*.json")))
    return driver


def test_each_rerun_is_right_and_computes_no_finished_tile_again(cluster, tmp_path):
    job_in(tmp_path / "warm", cluster.address).run()
    driver = start_driver(tmp_path / "whole", cluster.address)
    began = time.monotonic()
    driver.join()
    seconds = time.monotonic() - began
    assert driver.exitcode == 0

    # One moment in each equal part of the run, so that even a few reach every phase.
    moments = (np.arange(KILLS) + np.random.default_rng(0).random(KILLS)) / KILLS
    for number, moment in enumerate([*moments, None]):
        folder = tmp_path / str(number)
        driver = start_driver(folder, cluster.address)
        if moment is None:  # The tiles are built in so short a time that chance may miss it.
            until(partial(chunk_files, folder / "work"))
        else:
            time.sleep(moment * seconds)
        driver.kill()
        driver.join()
        state = Submission(folder / "work").status().state
        assert state in ("dead", "done")
        tiles, panels = chunk_files(folder / "work"), chunk_files(folder / "work", PANELS)

        report = job_in(folder, cluster.address).run().report_
        print(f"{moment}: {state}, {len(tiles)} tiles, {len(panels)} panels, from {report.resumed_from}")
        assert_right(load(folder / "model"))
        assert tiles.items() <= chunk_files(folder / "work").items()
        assert panels.items() <= chunk_files(folder / "work", PANELS).items()
        assert report.tiles_computed <= N_TILES - len(tiles)


def test_two_drivers_on_one_work_directory_are_both_right(cluster, tmp_path):
    drivers = [start_driver(tmp_path, address) for address in (cluster.address, None)]
    other = Job(X, y=Y, **{**JOB, "alpha": 0.01}, workdir=tmp_path / "work").run()
    for driver in drivers:
        driver.join()
    assert [driver.exitcode for driver in drivers] == [0, 0]
    assert_right(other, alpha=0.01)
    assert_right(load(tmp_path / "model"))
    again = job_in(tmp_path, None).run()
    assert (again.report_.tiles_computed, again.report_.tiles_reused) == (0, N_TILES)
