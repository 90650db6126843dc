"""Broken links and full disks, on a scheduler, a client and four workers that are separate hosts."""

import re
from functools import partial

import pytest

from benchmarks.namespaces import ADDRESSES, open_hosts, why_unavailable
from tests.cluster import on_hosts
from tests.cluster.fits import N_TILES

ENDS = {ADDRESSES["worker1"], ADDRESSES["worker3"]}


@pytest.fixture(scope="module")
def shared_hosts(tmp_path_factory):
    if why := why_unavailable(needs_firewall=True):
        pytest.skip(why)
    with open_hosts(tmp_path_factory.mktemp("hosts")) as opened:
        yield opened


@pytest.fixture
def run(shared_hosts):
    """Calls a function of `on_hosts` on the client's host."""
    hosts, on_client = shared_hosts
    yield lambda function, *arguments: on_client(partial(function, hosts, *arguments))
    hosts.repair()


@pytest.mark.parametrize("is_own_client", [True, False])
def test_a_client_reconnects_and_the_scheduler_keeps_nothing(run, is_own_client):
    assert "has reconnected" in run(on_hosts.fit_across_an_outage, is_own_client)


def test_a_tree_goes_on_after_an_outage(run):
    log = run(on_hosts.tree_fit_across_an_outage)
    assert "has reconnected" in log
    assert "goes on from iteration" in log


def test_the_driver_writes_a_trees_checkpoints_for_workers_that_cannot(run):
    assert run(on_hosts.tree_fit_in_a_private_work_directory) == 2


def test_an_outage_that_outlasts_the_patience_is_an_error(run):
    assert "scheduler does not answer, after 1" in run(on_hosts.fit_until_an_outage)


@pytest.mark.parametrize("is_full_at_first", [False, True])
def test_the_tiles_of_a_full_disk_are_recomputed(run, is_full_at_first):
    log, n_stored = run(on_hosts.fit_on_a_full_disk, "worker2", is_full_at_first)
    assert "the disk of worker2 is full" in log
    assert "going on without" not in log
    assert 0 < n_stored < N_TILES


def test_threads_recompute_the_tiles_of_a_full_disk(run):
    log, n_stored = run(on_hosts.fit_on_a_full_disk, "client")
    assert "the disk of client is full" in log
    assert n_stored == 0


def test_a_worker_that_cannot_spill_its_rows_is_left_out_and_a_budget_error_names_its_host(run):
    n_holders, error = run(on_hosts.spill_rows_to_a_full_disk)
    assert n_holders == 3
    assert re.search(r"host worker\d: A worker's share of the rows", error)


def test_a_worker_that_cannot_write_its_factor_is_left_out(run, shared_hosts):
    log, n_stored = run(on_hosts.fit_on_a_full_disk, "worker2", False, shared_hosts[0].disk / "work")
    assert f"going on without worker tcp://{ADDRESSES['worker2']}:" in log
    assert n_stored == N_TILES


def test_the_error_for_the_last_full_disk_names_its_host(run):
    assert re.search(
        r"host worker\d: Cannot write .* the disk is full", run(on_hosts.spill_rows_to_full_disks)
    )


# These come last: a transfer that met a cut delays the next one until TCP tries again.


def hosts_named(text, words):
    """The hosts in the lines that have these words."""
    return {host for line in text.splitlines() if words in line for host in re.findall(r"tcp://(\S+):", line)}


def test_a_fit_goes_on_without_a_link_that_drops_large_packets(run):
    log = run(on_hosts.fit_across_a_cut, "meta length gt 1000 drop")
    # On a busy machine, a sound link may miss such short probes too.
    assert hosts_named(log, "passes through the driver") >= ENDS
    assert log.count("repeating a round") <= 2


def test_a_tree_goes_on_without_a_link(run):
    assert hosts_named(run(on_hosts.tree_fit_across_a_cut), "passes through the driver") >= ENDS


@pytest.mark.parametrize("driver", ["client", "worker3"])
def test_a_round_goes_on_without_a_link_and_keeps_its_order(run, driver):
    assert hosts_named(run(on_hosts.round_across_a_cut, driver), "passes through the driver") >= ENDS


def test_a_dask_array_that_needs_a_broken_link_is_an_error(run):
    assert hosts_named(run(on_hosts.read_a_dask_array_across_a_cut), "cannot reach") == ENDS
