"""What workers share is counted once."""

import shutil

import pytest

from bigkrr.progress import Progress
from bigkrr.runtime.budget import DISK_SHARE, Budget
from bigkrr.runtime.cluster.worker import Capacity, Disk, least_share
from bigkrr.runtime.connect import open_runtime

GB = 10**9


def test_hosts_with_addresses_of_their_own_on_one_disk(cluster, tmp_path):
    other = cluster.start_worker(host="127.0.0.2")
    try:
        cluster.scale(len(cluster.workers))
        with open_runtime(cluster.client, Budget(), Progress()) as runtime:
            resources = runtime.resources(str(tmp_path))
    finally:
        cluster.kill(other)
    assert resources.workers * resources.disk == pytest.approx(
        DISK_SHARE * shutil.disk_usage(tmp_path).free, 0.1
    )


@pytest.mark.parametrize(
    ("private", "sharing"), [((True, True, True), 1), ((False, False, False), 3), ((True, False, False), 3)]
)
def test_three_machines_with_disks_of_one_size(private, sharing):
    capacities = [
        Capacity(name, GB, 9 * GB, 9 * GB, Disk(name, is_private, 100 * GB, 63 * GB))
        for name, is_private in zip("abc", private, strict=True)
    ]
    assert least_share(capacities, Budget()) == (GB, 63 * GB // sharing, 9 * GB)
