"""The planner is pure, so its choices are tested at sizes that never run."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from bigkrr import BudgetError
from bigkrr.planning.problem import Problem, Rates, Spectrum
from bigkrr.routes.planner import plan_measured
from bigkrr.routes.settings import Settings
from bigkrr.runtime.rounds import Resources

GB = 10**9
SPECTRUM = Spectrum((0, 64, 256, 512), (1.0, 0.4, 0.2, 0.12), 0.1)


def plan(n, p=8, memory=16 * GB, disk=100 * GB, workers=1, settings=None, cores=2, **problem):
    entry = 6e-10 + 4e-11 * p
    resources = Resources(workers, cores * workers, memory, disk, 20 * GB, memory, workers > 1)
    return plan_measured(
        Problem(n, p, 8 * p, **{"alpha": 0.1, **problem}),
        resources,
        Settings(**settings or {}),
        Rates({"float64": entry, "float32": entry / 2}),
        SPECTRUM,
    )


def test_routes():
    assert plan(10**6, 100, width=100, is_linear=True).route == "primal"
    assert plan(500, 499, width=499, is_linear=True).route == "primal"
    assert plan(500, 501, width=501, is_linear=True).route == "dual"
    assert plan(20_000, width=165).route == "primal"
    assert plan(20_000, 40, width=12_341).route == "dual"
    assert plan(10**6).route == "dual"


@given(
    st.integers(1, 128), st.integers(GB // 20, 2 * GB), st.sampled_from([1, 4]), st.sampled_from([20, 300])
)
def test_a_tall_linear_fit_is_primal_on_the_threads_that_the_memory_allows(cores, memory, workers, p):
    chosen = plan(7_200_000, p, memory, workers=workers, cores=cores, width=p, is_linear=True)
    assert chosen.route == "primal"
    assert chosen.memory <= memory
    assert chosen.threads == cores * workers or chosen.memory > 0.4 * memory


def test_a_wide_linear_fit_is_dual_if_the_primal_would_leave_most_threads_idle():
    def route(memory):
        return plan(12_000, 5000, memory, cores=16, width=5000, is_linear=True).route

    assert (route(32 * GB), route(3 * GB)) == ("primal", "dual")


def test_solvers():
    assert plan(500).solver == "direct"
    assert plan(30_000).solver == "cg"
    assert plan(30_000, positive_definite=False).solver == "minres"
    assert plan(9_000, alpha=0).solver == "direct"


@given(st.integers(2001, 6000), st.sampled_from([8, 4000]), st.floats(0.6, 4), st.floats(-3, 4))
def test_about_as_many_right_sides_as_rows_are_solved_directly(n, p, share, exponent):
    assert plan(n, p, n_columns=int(share * n), n_systems=10, alpha=10**exponent).solver == "direct"


def test_costly_tiles_are_stored_and_cheap_ones_are_not():
    assert plan(40_000, 784).gram == "zarr"
    assert plan(40_000, 784, disk=0).gram == "recompute"
    assert plan(400_000, 4).gram == "recompute"
    partly = plan(40_000, 784, disk=GB)
    assert 0 < partly.stored_tiles < partly.tiles


def test_many_tiles_stay_in_memory_unless_they_are_wanted_on_disk():
    held = plan(40_000, 784)
    assert (held.held_tiles, held.disk) == (held.tiles, 0)
    assert held.memory > 2 * 40_000**2
    partly = plan(60_000, 784, memory=18 * GB)
    assert partly.tiles / 2 < partly.held_tiles < partly.tiles
    for changes in ({"memory": 2 * GB}, {"is_kept": True}, {"settings": {"gram": "zarr"}}, {"n": 12_000}):
        on_disk = plan(**{"n": 40_000, "p": 784, **changes})
        assert (on_disk.held_tiles, on_disk.stored_tiles) == (0, on_disk.tiles)


@pytest.mark.parametrize("memory", range(2 * GB, 8 * GB, GB // 2))
def test_block_vecchia_fits_beside_held_tiles_and_a_factor_in_reserve(memory):
    chosen = plan(
        30_000,
        784,
        memory,
        settings={"preconditioner": "combined"},
        has_geometry=True,
        n_systems=8,
        n_columns=8,
    )
    assert chosen.memory <= memory


def test_stiff_systems_stay_in_float64():
    assert plan(30_000).precision == "mixed"
    assert plan(30_000, alpha=1e-5).precision == "float64"


@pytest.mark.parametrize(
    "job",
    [
        {"n": 10**8, "memory": GB},
        {"n": 50_000, "alpha": 0},
        {"n": 10**6, "memory": GB, "disk": 0, "settings": {"rank": 2000}},
        {"n": 10**6, "p": 15_000, "width": 15_000, "memory": GB, "settings": {"route": "primal"}},
        {"n": 10**5, "disk": 0, "settings": {"gram": "zarr"}},
    ],
)
def test_a_refusal_says_what_would_fit(job):
    with pytest.raises(BudgetError, match=r"(memory|disk)_limit"):
        plan(**job)


@given(
    n=st.integers(3_000, 2_000_000),
    p=st.sampled_from([2, 50, 2000]),
    memory=st.integers(GB // 2, 30 * GB),
    disk=st.integers(GB // 10, 200 * GB),
    workers=st.sampled_from([1, 3, 16]),
    gram=st.sampled_from(["auto", "zarr", "recompute"]),
    is_kept=st.booleans(),
)
def test_a_plan_keeps_to_its_budgets(n, p, memory, disk, workers, gram, is_kept):
    try:
        chosen = plan(n, p, memory, disk, workers, {"gram": gram}, is_kept=is_kept)
    except BudgetError:
        assert memory < GB or disk < GB
    else:
        assert chosen.memory <= memory
        assert chosen.disk <= disk * workers
        assert 0 < chosen.seconds < float("inf")
