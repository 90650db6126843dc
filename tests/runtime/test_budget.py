"""Scratch data counts once against disk_limit, for as long as it is there."""

import numpy as np
import pytest

from bigkrr import BudgetError
from bigkrr.data.staging import Stage
from bigkrr.progress import Progress
from bigkrr.runtime.budget import Budget, one_disk_account
from bigkrr.runtime.connect import open_runtime
from bigkrr.runtime.machine import resident_bytes

MB = 10**6


def test_the_budgets_of_one_job_share_an_account():
    def staged(budget):
        stage = Stage(budget)
        stage.put(0, np.broadcast_to(1.0, (5 * MB // 100, 100)))
        return stage.finish()

    with one_disk_account():
        reading, fitting = (Budget.parse(resident_bytes() + 150 * MB, "70MB") for _ in range(2))
    rows = staged(reading)
    with open_runtime(None, fitting, Progress()) as runtime:
        assert runtime.resources().disk == 70 * MB - rows.staged_bytes == 30 * MB
    with pytest.raises(BudgetError, match="70 MB of disk"):
        staged(fitting)
    del rows
    assert staged(fitting).staged_bytes == 40 * MB
    assert Budget.parse(None, "70MB").free_disk() == 70 * MB
