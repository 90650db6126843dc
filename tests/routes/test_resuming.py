"""What a work directory keeps, what it never reuses, and what it replaces."""

import contextlib
import json
import shutil

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bigkrr import FitInterrupted, InputError, KernelRidge
from bigkrr.kernels import Kernel
from tests import oracle
from tests.cluster.fits import N_TILES, X, Y, assert_right, chunk_files, fit

DAMAGES = ("delete", "truncate", "empty", "flip")


def damage(path, how, where=0.5):
    content = bytearray(path.read_bytes())
    place = int(where * (len(content) - 1))
    content[place] ^= 0x40
    if how == "delete":
        path.unlink()
    else:
        path.write_bytes({"truncate": content[:place], "empty": b"", "flip": content}[how])


@pytest.fixture(scope="module")
def interrupted(tmp_path_factory):
    def stop(update):
        if update.iteration == 4:
            raise FitInterrupted

    folder = tmp_path_factory.mktemp("interrupted")
    with contextlib.suppress(FitInterrupted):
        fit(workdir=folder, progress=stop)
    return folder


@pytest.fixture
def work(interrupted, tmp_path):
    return shutil.copytree(interrupted, tmp_path / "work")


def counts(model):
    return model.report_.tiles_computed, model.report_.tiles_reused, model.report_.resumed_from


def test_the_same_fit_takes_up_the_tiles_the_factor_and_the_iterate(work):
    before = chunk_files(work, "*/*/**/c/*/*")
    model = fit(workdir=work)
    assert counts(model) == (0, N_TILES, 4)
    assert len(before) > N_TILES
    assert chunk_files(work, "*/*/**/c/*/*") == before
    assert_right(model)


@pytest.mark.parametrize("change", [{"alpha": 0.3}, {"y": Y[::-1]}], ids=["alpha", "y"])
def test_another_system_takes_up_the_tiles_only(work, change):
    model = fit(workdir=work, **change)
    assert counts(model) == (0, N_TILES, 0)
    assert_right(model, **change)


@pytest.mark.parametrize(
    "change",
    [{"gamma": 0.7}, {"X": X[::-1]}, {"X": np.vstack([X[:-1], X[-1] + [0, 0, 1e-9]])}],
    ids=["gamma", "order", "cell"],
)
def test_other_rows_or_another_kernel_take_up_nothing(work, change):
    model = fit(workdir=work, **change)
    assert counts(model) == (N_TILES, 0, 0)
    assert_right(model, **change)


def test_damaged_tiles_are_replaced_and_the_others_left(work, where):
    tiles = sorted(chunk_files(work))
    contents = [path.read_bytes() for path in tiles]
    for path, how in zip(tiles[::9], DAMAGES, strict=False):
        damage(path, how)
    model = fit(workdir=work, client=where)
    assert counts(model) == (4, N_TILES - 4, 4)
    assert [path.read_bytes() for path in tiles] == contents
    assert_right(model)


@pytest.mark.parametrize("seals", ["kept", "copied too", "missing"])
def test_a_sound_tile_in_the_wrong_place_is_replaced(work, seals, where):
    (store,) = work.glob("*/gram-*")
    right = (store / "c/0/1").read_bytes()
    shutil.copy(store / "c/0/2", store / "c/0/1")
    if seals == "copied too":
        shutil.copy(store / "seals/0-2", store / "seals/0-1")
    elif seals == "missing":  # As the first release left its stores.
        shutil.rmtree(store / "seals")
    model = fit(workdir=work, client=where)
    assert counts(model) == (1, N_TILES - 1, 4)
    assert (store / "c/0/1").read_bytes() == right
    assert len(list(store.glob("seals/*"))) == N_TILES
    assert_right(model)


def test_another_kernels_whole_store_is_replaced(work):
    (first,) = work.glob("*/gram-*")
    fit(workdir=work, gamma=0.7)
    (second,) = set(work.glob("*/gram-*")) - {first}
    shutil.copytree(second, first, dirs_exist_ok=True)
    model = fit(workdir=work)
    assert counts(model) == (N_TILES, 0, 4)
    assert_right(model)


class Claimed(Kernel):
    key = "the same, whatever the sign"

    def __init__(self, sign):
        self.sign = sign

    def __call__(self, X, Z):
        return self.sign * oracle.gram(X, Z, "rbf")


@pytest.mark.parametrize("solver", ["direct", "cg"])
def test_a_definite_kernel_that_proves_indefinite_discards_its_tiles(solver, tmp_path):
    rows, targets, _ = oracle.sample(60)
    options = {"solver": solver, "gram": "zarr", "tile_size": 20, "rank": 0, "workdir": tmp_path}
    KernelRidge(0.1, kernel=Claimed(-1), **options).fit(rows, targets)
    model = KernelRidge(0.1, kernel=Claimed(1), **options).fit(rows, 2 * targets)
    assert (model.report_.solver, model.report_.tiles_computed) == (solver, 6)
    assert oracle.residual(oracle.gram(rows, rows, "rbf"), 2 * targets, 0.1, model.dual_coef_) <= 1e-6


@pytest.mark.parametrize("how", DAMAGES)
def test_a_damaged_checkpoint_is_replaced(work, how):
    damage(next(work.glob("*/solve-*/checkpoint")), how)
    model = fit(workdir=work)
    assert counts(model) == (0, N_TILES, 0)
    assert_right(model)
    assert fit(workdir=work).report_.resumed_from == model.n_iter_


@pytest.mark.parametrize("how", DAMAGES)
def test_a_tile_damaged_during_a_solve_does_not_reach_the_answer(work, how):
    def harm(update):
        if update.iteration == 6:
            damage(min(chunk_files(work)), how, where=0.50003)

    assert_right(fit(workdir=work, progress=harm))


@settings(max_examples=12)
@given(st.sampled_from(DAMAGES), st.floats(0, 1), st.integers(0, 2**16))
@pytest.mark.slow
def test_no_damage_to_any_kind_of_file_changes_the_answer(interrupted, tmp_path_factory, how, where, seed):
    work = shutil.copytree(interrupted, tmp_path_factory.mktemp("damaged") / "work")
    random = np.random.default_rng(seed)
    for path in sorted(work.rglob("*")):
        if path.is_file() and random.random() < (0.1 if "c" in path.relative_to(work).parts else 0.5):
            damage(path, how, where)
    assert_right(fit(workdir=work))


def test_a_folder_of_somebody_elses_or_from_a_newer_release_is_refused(work, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(InputError, match="not a bigkrr work directory"):
        fit(workdir=tmp_path)
    mark = json.loads((work / "zarr.json").read_text())
    mark["attributes"]["bigkrr"]["version"] = 3
    (work / "zarr.json").write_text(json.dumps(mark))
    with pytest.raises(InputError, match="newer bigkrr"):
        fit(workdir=work)
