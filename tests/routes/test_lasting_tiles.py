"""With warm_start=True the tiles stay in memory, and the next fit computes only those of the new rows."""

import gc
import weakref

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import sparse

from bigkrr import KernelRidge
from bigkrr.routes.preparation import Prepared
from bigkrr.runtime import shelf
from tests import oracle

X, Y, Z = oracle.sample(1100, 4, targets=2)
y, OLD = Y[:, 0], 1000
KERNEL = {"kernel": "matern", "gamma": 1.5}
K = oracle.gram(X, X, **KERNEL)
TILES = 36  # Of eight blocks.


def ridge(alpha=0.05, **options):
    usual = {"solver": "cg", "precision": "mixed", "tile_size": 128, "rank": 64, "warm_start": True}
    return KernelRidge(alpha, **KERNEL | usual | options)


def tiles(model):
    return model.report_.tiles_computed, model.report_.tiles_reused


def make_room(monkeypatch, n_tiles):
    monkeypatch.setattr(shelf.Shelf, "room", lambda *_: int(n_tiles * 4 * 128**2))


@pytest.fixture(autouse=True, scope="module")
def costly_entries():
    """The planner's choice is not left to this machine's rates."""
    measure = Prepared.measure

    def slow(*arguments):
        rates, spectrum = measure(*arguments)
        return type(rates)({"float64": 2e-7, "float32": 1e-7}), spectrum

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Prepared, "measure", slow)
        yield


@pytest.fixture(autouse=True)
def empty_shelves():
    for one in shelf.SHELVES:
        one.clear()


@pytest.mark.parametrize("precision", ["mixed", "float64"])
@pytest.mark.parametrize("make", [np.asarray, sparse.csr_array], ids=["dense", "sparse"])
@pytest.mark.parametrize("kind", ["low_rank", "combined"])
def test_only_the_last_blocks_tiles_are_computed(precision, make, kind):
    model = ridge(precision=precision, preconditioner=kind, rank=None)
    plan = model.plan(make(X[:OLD]), y[:OLD])
    assert (plan.held_tiles, plan.disk) == (TILES, 0)
    assert "from one fit to the next" in plan.reason
    for n, wanted in [(OLD, (36, 0)), (1001, (8, 28)), (1024, (8, 28)), (1025, (9, 36)), (1070, (9, 36))]:
        model.fit(make(X[:n]), y[:n])
        assert tiles(model) == wanted
        assert oracle.residual(K[:n, :n], y[:n], 0.05, model.dual_coef_) <= 1e-6


def test_other_targets_weights_and_penalties_need_no_tile():
    model, weights = ridge().fit(X[:OLD], y[:OLD]), 1 + X[:OLD, 0] ** 2
    model.set_params(alpha=0.5).fit(X[:OLD], Y[:OLD, 1], weights)
    assert tiles(model) == (0, TILES)
    c, _ = oracle.solve(K[:OLD, :OLD], Y[:OLD, 1], 0.5, weights, False)
    assert_allclose(model.predict(Z), oracle.gram(Z, X[:OLD], **KERNEL) @ c, atol=1e-5)


def test_heirs_of_one_model_do_not_see_each_others_rows():
    earlier = ridge(precision="float64").fit(X[:OLD], y[:OLD])
    for first, repeats in [(1000, True), (1020, False), (1040, True)]:
        rows = np.r_[:OLD, first : first + 20]
        model = ridge(precision="float64", warm_start=repeats).fit(X[rows], y[rows], start=earlier)
        assert tiles(model) == (8, 28)
        assert oracle.residual(K[np.ix_(rows, rows)], y[rows], 0.05, model.dual_coef_) <= 1e-6


CHANGES = {
    "a cell": lambda rows, options: rows.__setitem__((300, 2), 9),
    "the last cell": lambda rows, options: rows.__setitem__((OLD - 1, 3), 9),
    "the order": lambda rows, options: rows.__setitem__([5, 700], rows[[700, 5]]),
    "gamma": lambda rows, options: options.update(gamma=1.5001),
    "the kernel": lambda rows, options: options.update(kernel="rbf"),
    "the tiles": lambda rows, options: options.update(tile_size=192),
    "the precision": lambda rows, options: options.update(precision="mixed"),
    "the store": lambda rows, options: options.update(gram="zarr"),
}


@settings(max_examples=25)
@given(st.sampled_from(list(CHANGES)), st.integers(OLD, 1040), st.booleans())
def test_tiles_that_no_longer_hold_are_not_used(change, n, is_reversed):
    rows, options = X[:n].copy(), {"precision": "float64"}
    model = ridge(**options).fit(rows[:OLD], y[:OLD])
    CHANGES[change](rows, options)
    if is_reversed:
        model, rows, options = ridge(**options).fit(rows[:OLD], y[:OLD]), X[:n], {"precision": "float64"}
    model = ridge(**options).fit(rows, y[:n], start=model)
    assert not model.report_.tiles_reused
    own = oracle.gram(rows, rows, model.kernel, gamma=model.gamma)
    assert oracle.residual(own, y[:n], 0.05, model.dual_coef_) <= 1e-6


def test_as_many_stay_as_there_is_room_for(monkeypatch):
    make_room(monkeypatch, 20.5)
    model = ridge().fit(X[:OLD], y[:OLD])
    for target in (1, 0):
        assert tiles(model.fit(X[:OLD], Y[:OLD, target])) == (16, 20)
        assert oracle.residual(K[:OLD, :OLD], Y[:OLD, target], 0.05, model.dual_coef_) <= 1e-6
        assert sum(shelf.ON_REQUEST.parts().values()) <= shelf.ON_REQUEST.room()


def test_models_that_take_turns_keep_what_they_have(monkeypatch):
    make_room(monkeypatch, 50.9)
    models = {gamma: ridge(gamma=gamma).fit(X[:OLD], y[:OLD]) for gamma in (1, 2, 3)}
    for target in (1, 0):
        reused = [model.fit(X[:OLD], Y[:OLD, target]).report_.tiles_reused for model in models.values()]
        assert reused == [36, 14, 0]


@pytest.mark.parametrize(
    "options",
    [{"warm_start": False}, {"gram": "recompute"}, {"gram": "zarr"}, {"memory_limit": "20GB"}],
    ids=str,
)
def test_no_tiles_stay_unasked(options):
    model = ridge(**options).fit(X[:OLD], y[:OLD])
    assert not any(one.find(lambda bequest: bequest.tiles) for one in shelf.SHELVES)
    assert not ridge().fit(X[:1010], y[:1010], start=model).report_.tiles_reused


def test_a_window_that_slides_keeps_no_tiles():
    model = ridge().fit(X[:OLD], y[:OLD]).fit(X[10:1010], y[10:1010])
    gc.collect()
    assert shelf.ON_REQUEST.find(lambda bequest: bequest.is_from(model.model_)).tiles is None


def test_tiles_go_with_their_model():
    model = ridge().fit(X[:OLD], y[:OLD])
    first, last = (weakref.ref(shelf.ON_REQUEST.find(bool).tiles.tiles[number]) for number in (0, TILES - 1))
    model.fit(X[:1010], y[:1010])
    gc.collect()
    assert (first() is None, last() is None) == (False, True)
    del model
    gc.collect()
    assert first() is None
