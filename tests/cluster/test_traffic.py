"""Tasks and bytes, counted from outside. benchmarks/traffic.py does the same at full size."""

import os

import pytest

from benchmarks.traffic import bytes_on_centres, count_step, watch_scheduler
from tests.cluster.fits import assert_right, fit
from tests.cluster.slow import SlowRBF


def test_tasks_grow_with_the_workers_and_the_drivers_bytes_do_not(cluster):
    counts = {}
    for workers in (4, 2):
        cluster.scale(workers)
        counts[workers] = count_step(cluster.client, rows=640, targets=200, steps=2)
    for workers, count in counts.items():
        # Three rounds, two of which end in a sum. On a busy machine shares may move once, and rows with them.
        assert 3 * workers + 2 <= count["tasks"] <= 3.5 * workers + 2
        assert 4 < count["driver_vectors"] < 4.4  # Out and back, for the sweep and for the preconditioner.
    assert counts[4]["driver_bytes"] == pytest.approx(counts[2]["driver_bytes"], rel=0.05)


def test_the_scheduler_keeps_nothing_of_a_step(cluster):
    early, late = watch_scheduler(cluster.client, [5, 25])
    assert late["task_groups_on_record"] == early["task_groups_on_record"]
    assert late["tasks"] < 30


def test_a_slow_worker_gets_less(cluster):
    slow, quick = cluster.scale(2).values()
    kernel = SlowRBF(0.01, only_on=cluster.client.run(os.getpid)[slow])
    blocks = {}

    def note(update):
        if update.iteration is not None and update.iteration not in blocks:
            blocks[update.iteration] = cluster.client.run(SlowRBF.calls)

    assert_right(fit(client=cluster.client, kernel=kernel, gram="recompute", progress=note))
    first, last = (
        {name: blocks[step + 1][name] - blocks[step][name] for name in (slow, quick)} for step in (0, 6)
    )
    assert first[slow] == pytest.approx(first[quick], rel=0.3)
    assert last[slow] < last[quick] / 2


def test_on_centres_the_drivers_bytes_do_not_grow_with_the_rows(cluster, tmp_path):
    cluster.scale(2)
    few, many = (bytes_on_centres(cluster.client, tmp_path, rows, 100) for rows in (30_000, 300_000))
    assert many < 1.3 * few
