"""A warm start takes over the earlier fit's products and preconditioner, and still gives the exact answer."""

import copy
import gc
import pickle
import weakref
from collections import Counter
from dataclasses import dataclass

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import sparse

from bigkrr import KernelRidge
from bigkrr.kernels import Kernel
from bigkrr.operators.families import clans, inverting
from bigkrr.operators.handover import put_in
from bigkrr.operators.low_rank import growing
from bigkrr.operators.low_rank.panels import Panels
from bigkrr.operators.tiles.tiled import TiledMatrix
from bigkrr.routes import inheriting
from bigkrr.runtime import shelf
from tests import oracle

X, Y, Z = oracle.sample(1500, 4, targets=2)
y, OLD = Y[:, 0], 1470
KERNEL = {"kernel": "matern", "gamma": 1.5}
K = oracle.gram(X, X, **KERNEL)
KINDS = ["low_rank", "vecchia", "combined"]


def ridge(kind, alpha=0.05, **options):
    usual = {"solver": "cg", "gram": "recompute", "precision": "mixed", "tile_size": 128}
    return KernelRidge(alpha, preconditioner=kind, **KERNEL | usual | options)


@pytest.fixture(autouse=True)
def work(monkeypatch):
    """The rows whose part of a factor was computed, and the sweeps of each accuracy."""
    counts = Counter()

    def count(owner, name, measure):
        original = getattr(owner, name)

        def counted(*arguments):
            counts.update(measure(*arguments))
            return original(*arguments)

        monkeypatch.setattr(owner, name, counted)

    count(clans, "_factorise", lambda *arguments: {"rows": int(arguments[3].starts[-1])})
    count(
        Panels,
        "_compute",
        lambda own, _, block, earlier: {"rows": own.partition.count(block) * (not earlier)},
    )
    count(TiledMatrix, "matmul", lambda _, V, accuracy="verified": [accuracy])
    for one in shelf.SHELVES:
        one.clear()
    return counts


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("make", [np.asarray, sparse.csr_array], ids=["dense", "sparse"])
def test_only_the_new_rows_are_added_to_the_factor(kind, make, work):
    model = ridge(kind, warm_start=True).fit(make(X[:1440]), y[:1440])
    fresh = model.n_iter_
    for n in (1470, 1470, 1471, 1500):
        work.clear()
        model.fit(make(X[:n]), y[:n])
        assert oracle.residual(K[:n, :n], y[:n], 0.05, model.dual_coef_) == pytest.approx(
            model.report_.residual, rel=1e-4
        )
        assert model.report_.residual <= 1e-6
        assert model.n_iter_ <= fresh
        assert work["rows"] <= 30 + 128
        assert work["verified"] <= 2
        assert work["rough"] <= model.n_iter_


@pytest.mark.parametrize("kind", KINDS)
def test_weights_an_intercept_and_two_penalties(kind, work):
    weights, alphas = np.random.default_rng(0).lognormal(0, 1, len(X)) * (X[:, 0] > 0.2), [0.05, 1]
    earlier = ridge(kind, alphas, fit_intercept=True).fit(X[:OLD], Y[:OLD], weights[:OLD])
    work.clear()
    model = ridge(kind, alphas, fit_intercept=True).fit(X, Y, weights, start=copy.deepcopy(earlier))
    assert 0 < work["rows"] <= 128
    assert work["rough"] == model.n_iter_ <= earlier.n_iter_
    for target, alpha in enumerate(alphas):
        c, b = oracle.solve(K, Y[:, target], alpha, weights, True)
        assert_allclose(model.predict(Z)[:, target], oracle.gram(Z, X, **KERNEL) @ c + b, atol=1e-5)


@pytest.mark.parametrize("kind", KINDS)
def test_other_targets_need_no_new_factor(kind, work):
    model = ridge(kind).fit(X, y)
    work.clear()
    model = ridge(kind).fit(X, Y[:, 1], start=model)
    assert not work["rows"]
    assert oracle.residual(K, Y[:, 1], 0.05, model.dual_coef_) <= 1e-6


@pytest.mark.parametrize("kind", KINDS[1:])
def test_what_a_site_has_no_room_for_is_built_again(kind, monkeypatch):
    earlier = ridge(kind).fit(X[:OLD], y[:OLD])
    whole = ridge(kind).fit(X, y, start=earlier)
    monkeypatch.setattr(
        inverting, "put_in", lambda runtime, name, notes: put_in(runtime, name, {0: notes[0]})
    )
    model = ridge(kind).fit(X, y, start=earlier)
    assert model.n_iter_ == whole.n_iter_
    assert_allclose(model.history_, whole.history_, rtol=0.05)


@pytest.mark.parametrize("kind", KINDS[1:])
def test_new_rows_in_a_region_of_their_own_cost_no_more_iterations(kind, work):
    rows = np.vstack([X[:1440], 5 + X[1440:]])
    earlier = ridge(kind, 1e-3).fit(rows[:1440], y[:1440])
    work.clear()
    model = ridge(kind, 1e-3).fit(rows, y, start=earlier)
    assert oracle.residual(oracle.gram(rows, rows, **KERNEL), y, 1e-3, model.dual_coef_) <= 1e-6
    assert work["rows"] <= 128
    assert model.n_iter_ <= earlier.n_iter_ + 2


SMOOTH = {"kernel": "rbf", "gamma": 2.0, "preconditioner": "low_rank", "solver": "cg", "warm_start": True}


def test_rows_that_drift_fit_after_fit_do_not_spoil_the_factor():
    random = np.random.default_rng(0)
    rows = np.column_stack([np.arange(2400) / 300, random.random((2400, 2))])
    targets, model = np.sin(rows.sum(axis=1)) + 0.1 * random.normal(size=2400), KernelRidge(1e-2, **SMOOTH)
    assert max(model.fit(rows[:n], targets[:n]).n_iter_ for n in range(1500, 2401, 60)) <= 15


@pytest.mark.parametrize(
    ("neglect", "most"), [(growing.NEGLECT, 2), (1e99, 40)], ids=["foreseen", "on trial"]
)
def test_a_factor_that_other_weights_make_slow_is_replaced(neglect, most, monkeypatch):
    monkeypatch.setattr(growing, "NEGLECT", neglect)
    rows = X * [3, 1, 1, 0]
    model = KernelRidge(1e-3, **SMOOTH).fit(rows, y, rows[:, 0] < 2).fit(rows, y)
    assert oracle.residual(oracle.gram(rows, rows, "rbf", gamma=2), y, 1e-3, model.dual_coef_) <= 1e-6
    assert model.n_iter_ <= KernelRidge(1e-3, **SMOOTH).fit(rows, y).n_iter_ + most
    assert model.history_[-1][0] == model.n_iter_


@pytest.mark.parametrize("kind", KINDS[1:])
def test_families_that_prove_slow_are_replaced(kind, monkeypatch, work):
    earlier = ridge(kind).fit(X[:OLD], y[:OLD])
    monkeypatch.setattr(inheriting, "SPARE_ITERATIONS", 2 - 2 * earlier.n_iter_)
    work.clear()
    model = ridge(kind).fit(X, y, start=earlier)
    assert work["rows"] == 30 + len(X)
    assert oracle.residual(K, y, 0.05, model.dual_coef_) <= 1e-6


def test_a_kernel_that_cannot_be_compared_starts_too():
    @dataclass(frozen=True)
    class Stretched(Kernel):
        scales: np.ndarray

        def __call__(self, A, B):
            return oracle.gram(A * self.scales, B * self.scales, **KERNEL)

    earlier = KernelRidge(0.05, kernel=Stretched(np.ones(4))).fit(X[:295], y[:295])
    model = KernelRidge(0.05, kernel=Stretched(np.ones(4))).fit(X[:300], y[:300], start=earlier)
    assert oracle.residual(K[:300, :300], y[:300], 0.05, model.dual_coef_) <= 1e-6


CHANGES = {
    "a cell": lambda fit: fit["X"].__setitem__((700, 2), 9),
    "a target": lambda fit: fit["y"].__setitem__(700, 9),
    "a weight": lambda fit: fit["sample_weight"].__setitem__(700, 0),
    "a new row's weight": lambda fit: fit["sample_weight"].__setitem__(-1, 1000),
    "alpha": lambda fit: fit["options"].update(alpha=0.01),
    "gamma": lambda fit: fit["options"].update(gamma=0.7),
    "the intercept": lambda fit: fit["options"].update(fit_intercept=True),
    "the tiles": lambda fit: fit["options"].update(tile_size=200),
    "the precision": lambda fit: fit["options"].update(precision="float64"),
}


@settings(max_examples=25)
@given(st.sampled_from(KINDS), st.sampled_from(KINDS), st.sets(st.sampled_from(list(CHANGES)), max_size=2))
def test_whatever_has_changed_the_answer_is_exact(earlier_kind, kind, changes):
    fit = {"X": X.copy(), "y": y.copy(), "sample_weight": np.ones(len(X)), "options": {}}
    fit["start"] = ridge(earlier_kind).fit(X[:OLD], y[:OLD])
    for change in changes:
        CHANGES[change](fit)
    model = ridge(kind, **fit.pop("options")).fit(**fit)
    own, cross = (oracle.gram(rows, fit["X"], "matern", gamma=model.gamma) for rows in (fit["X"], Z))
    c, b = oracle.solve(own, fit["y"], model.alpha, fit["sample_weight"], model.fit_intercept)
    assert_allclose(model.predict(Z), cross @ c + b, atol=3e-5)


def test_without_a_bequest_the_first_residual_takes_a_rough_sweep(work, where):
    noisy = y + np.random.default_rng(1).normal(size=len(y))
    stored = pickle.dumps(ridge("combined").fit(X[:OLD], noisy[:OLD]))
    assert len(stored) < 3 * X.nbytes
    gc.collect()
    work.clear()
    model = ridge("combined", client=where).fit(X, noisy, start=pickle.loads(stored))
    assert (work["verified"], work["rough"]) == (2, model.n_iter_ + 1)
    assert oracle.residual(K, noisy, 0.05, model.dual_coef_) <= 1e-6


@pytest.mark.parametrize("kind", KINDS)
def test_a_bequest_goes_with_its_model(kind):
    model = ridge(kind, warm_start=True).fit(X[:OLD], y[:OLD])
    first = weakref.ref(shelf.ON_REQUEST.find(lambda bequest: bequest.factor))
    second = weakref.ref(model.fit(X, y) and shelf.ON_REQUEST.find(lambda bequest: bequest.factor))
    gc.collect()
    assert first() is None
    assert second() is not None
    del model
    gc.collect()
    assert second() is None


def test_a_memory_limit_frees_every_bequest_and_leaves_none():
    models = [ridge("vecchia", warm_start=flag).fit(X, y) for flag in (False, True)]
    assert all(one.find(bool) for one in shelf.SHELVES)
    models.append(ridge("vecchia", warm_start=True, memory_limit="20GB").fit(X, y))
    assert not any(one.find(bool) for one in shelf.SHELVES)


def test_a_factor_too_large_to_keep_leaves_the_products(monkeypatch, work):
    monkeypatch.setattr(shelf, "machine_memory", lambda: 1_000_000)
    earlier = ridge("vecchia").fit(X[:OLD], y[:OLD])
    work.clear()
    model = ridge("vecchia").fit(X, y, start=earlier)
    assert work["rows"] == len(X)
    assert work["verified"] <= 2
    assert work["rough"] == model.n_iter_


@dataclass
class Value:
    name: str
    size: int
    extra: int = 0

    @property
    def parts(self):
        return {self.name: self.size} | ({"shared": self.extra} if self.extra else {})

    def lighter(self):
        return Value(self.name, self.size)


def test_values_get_lighter_and_then_the_least_recently_used_give_way(monkeypatch):
    monkeypatch.setattr(shelf, "machine_memory", lambda: 200)
    own, owners = shelf.Shelf(0.5, 3), {name: KernelRidge() for name in "abcdef"}

    def held():
        return " ".join(sorted(own.parts()))

    assert own.room() == 100
    for name in "abc":
        own.put(owners[name], Value(name, 10, extra=60), 100)
    assert (own.room(), own.room(Value("d", 10, extra=60))) == (145, 150)
    own.find(lambda value: value.name == "a")
    own.put(owners["d"], Value("d", 10), 100)
    assert held() == "a c d shared"
    own.put(owners["b"], Value("b", 30), 100)
    assert held() == "a b d"
    own.put(owners["e"], Value("e", 65), 100)
    own.put(owners["f"], Value("f", 101), 100)
    assert held() == "b e"
