"""Scratch data counts once against disk_limit, for as long as it is there."""

import gc

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pytest

from bigkrr import BudgetError, Job
from bigkrr.data.staging import Stage
from bigkrr.progress import Progress
from bigkrr.runtime.budget import Budget, one_disk_account
from bigkrr.runtime.connect import open_runtime
from tests.budgets import MB, tight_limit
from tests.tables import learn, make_sales


def test_the_budgets_of_one_job_share_an_account():
    def staged(budget):
        stage = Stage(budget)
        stage.put(0, np.broadcast_to(0.1, (5 * MB // 100, 100)))
        return stage.finish()

    with one_disk_account():
        reading, fitting = (Budget.parse(tight_limit(), "70MB") for _ in range(2))
    rows = staged(reading)
    with open_runtime(None, fitting, Progress()) as runtime:
        assert runtime.resources().disk == 70 * MB - rows.staged_bytes == 30 * MB
    with pytest.raises(BudgetError, match="70 MB of disk"):
        staged(fitting)
    del rows
    assert staged(fitting).staged_bytes == 40 * MB
    assert Budget.parse(None, "70MB").free_disk() == 70 * MB


def test_a_job_that_stages_its_rows_plans_for_what_is_left():
    X = np.random.default_rng(0).normal(
        size=(4000, 1000)
    )  # 32 MB. Its tiles take 0.5 MB each, and 68 MB in all.
    lazy = da.from_array(X, chunks=(250, -1), name=False)
    options = {
        "y": X[:, 0],
        "solver": "cg",
        "gram": "zarr",
        "precision": "float64",
        "tile_size": 250,
        "rank": 20,
    }

    def plan(rows, disk_limit):
        return Job(rows, memory_limit=tight_limit(), disk_limit=disk_limit, **options).plan()

    Job(X, **options).plan()  # What this imports would take from the limit.
    in_memory, staged = plan(X, 20 * MB), plan(lazy, 20 * MB + X.nbytes)
    assert 15 * MB < staged.disk <= 20 * MB
    assert staged.stored_tiles == in_memory.stored_tiles


@pytest.mark.parametrize("source", ["Dask frame", "npz"])
def test_what_was_unpacked_for_reading_is_free_again_once_it_is_gone(source, tmp_path):
    np.savez(tmp_path / "data.npz", X=np.ones((4000, 1000)), y=np.arange(4000.0))
    with one_disk_account():
        budget, limits = Budget.parse(None, "1GB"), {"memory_limit": tight_limit(), "disk_limit": "1GB"}
        if source == "npz":
            data = learn(tmp_path / "data.npz", **limits)
            assert budget.disk_left < 970 * MB
        else:
            data = learn(dd.from_pandas(make_sales(), 2), target="price", **limits)
    del data
    gc.collect()
    assert budget.disk_left == 1000 * MB
