"""Fits by regions, against dense solves of each region and of all the rows."""

import pickle
import shutil

import dask.array as da
import numpy as np
import pytest
import zarr
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import Matern as OracleMatern
from sklearn.linear_model import Ridge
from sklearn.model_selection import KFold, cross_val_score

import bigkrr
from bigkrr import (
    BudgetError,
    FitInterrupted,
    InputError,
    KernelHuberRegressor,
    KernelRidge,
    KernelRidgeClassifier,
    KernelRidgeCV,
    Predictor,
)
from bigkrr.kernels import Abel, Cosine, Gaussian, Laplacian, Linear, Matern, Periodic
from bigkrr.model.regions import Members
from bigkrr.model.segments import Segments
from bigkrr.routes.regions.partition import ShardTree, split
from bigkrr.routes.regions.sampling import Merger
from bigkrr.routes.regions.shards import Shuffled
from bigkrr.storage.folder import Folder
from tests import oracle
from tests.budgets import tight_limit

pytestmark = pytest.mark.filterwarnings("ignore:Standard deviations are those of each row's region")


def by_regions(kind=KernelRidge, **parameters):
    return kind(
        **{"kernel": "abel", "gamma": 0.6, "alpha": 0.1, "route": "regions", "region_size": 200} | parameters
    )


def rough(n, p=3, seed=0, n_new=300):
    random = np.random.default_rng(seed)
    X = 2 * random.random((n + n_new, p))
    y = np.sin(5 * X[:, 0]) * np.cos(4 * X[:, -1]) + X.sum(axis=1) + 0.1 * random.normal(size=len(X))
    return X[:n], y[:n], X[n:], y[n:]


def rms(errors):
    return np.sqrt(np.mean(np.square(errors)))


def regions_of(model):
    return model.model_.fit.basis.regions


def members_of(model, row):
    regions = regions_of(model)
    return Members.of(regions.tables.segment(regions.locate(row[None])[0])[:-1], len(row))


@pytest.mark.parametrize("fit_intercept", [False, True])
@pytest.mark.parametrize("kernel", sorted(set(oracle.KERNELS) - {"sigmoid", "additive_chi2"}))
def test_one_region_is_the_exact_fit(kernel, fit_intercept):
    (X, Y, Z), own = oracle.sample(150, targets=2), oracle.KERNELS[kernel]
    weights, alphas = np.random.default_rng(1).integers(0, 4, len(X)), [0.1, 2.0]
    model = KernelRidge(alphas, kernel=kernel, **own, route="regions", fit_intercept=fit_intercept)
    predicted = model.fit(X, Y, weights).predict(Z)
    for target, alpha in enumerate(alphas):
        c, b = oracle.solve(oracle.gram(X, X, kernel, **own), Y[:, target], alpha, weights, fit_intercept)
        assert predicted[:, target] == pytest.approx(oracle.gram(Z, X, kernel, **own) @ c + b, abs=1e-8)
    assert (model.report_.n_regions, model.report_.distance, model.report_.converged) == (1, 0, True)


def test_each_region_is_an_exact_fit_of_what_the_trend_leaves():
    X, y, Z, _ = rough(3000)
    weights = np.random.default_rng(1).uniform(0.2, 3, len(X))
    model = by_regions(fit_intercept=True).fit(X, y, weights)
    fit, number = model.model_.fit, {row.tobytes(): index for index, row in enumerate(X)}

    def trend(rows):
        return (
            oracle.gram(rows, fit.basis.centres.rows.read(), "abel", gamma=0.6) @ fit.coefficients[:, 0]
            + fit.intercept
        )

    for z in Z[:5]:
        own = [number[row.tobytes()] for row in members_of(model, z).X]
        assert len(set(own)) == 200
        K = oracle.gram(X[own], X[own], "abel", gamma=0.6)
        c, b = oracle.solve(K, y[own] - trend(X[own]), 0.1, weights[own], True)
        expected = trend(z[None]) + oracle.gram(z[None], X[own], "abel", gamma=0.6) @ c + b
        assert model.predict(z[None]) == pytest.approx(expected, abs=1e-8)
    assert model.report_.residual < 1e-10


@pytest.mark.parametrize(
    "kernel",
    [
        Abel(0.6),
        Matern(2.0),
        0.5 * Laplacian([1, 0.1, 1]) + Matern(0.5),
        Gaussian(3.0).on([0, 2]) * Abel(0.2),
        Periodic(1.0, period=3.0),
    ],
    ids=["abel", "matern", "sum", "product", "periodic"],
)
def test_it_comes_near_the_exact_fit_and_says_about_how_near(kernel):
    X, y, Z, truth = rough(3000)
    c, b = oracle.solve(kernel(X, X), y, 0.1, fit_intercept=True)
    exact, model = kernel(Z, X) @ c + b, by_regions(kernel=kernel, gamma=None, fit_intercept=True).fit(X, y)
    distance = rms(model.predict(Z) - exact) / y.std()
    assert 0.5 * distance < model.report_.distance < 3 * distance < 0.3
    assert rms(model.predict(Z) - truth) < 1.08 * rms(exact - truth)
    assert model.report_.n_regions == 30


@pytest.mark.parametrize(
    ("kernel", "alpha", "fit_intercept"),
    [
        (Cosine(), 1.0, False),
        (Linear() + 1e-4 * Abel(0.6), 0.1, True),
        (Gaussian(0.02), 0.01, True),
        (Abel(1.0).on([0]) + Abel(1.0).on([2]), 0.1, True),
        (Abel(0.6), 1000.0, True),
    ],
    ids=["cosine", "nearly-linear", "wide", "additive", "large-alpha"],
)
def test_the_distance_counts_far_rows_where_they_matter(kernel, alpha, fit_intercept):
    X, y, Z, _ = rough(2000)
    X, Z = X - 1, Z - 1
    c, b = oracle.solve(kernel(X, X), y, alpha, fit_intercept=fit_intercept)
    model = by_regions(kernel=kernel, gamma=None, alpha=alpha, region_size=100, fit_intercept=fit_intercept)
    distance = rms(model.fit(X, y).predict(Z) - kernel(Z, X) @ c - b) / y.std()
    assert 0.2 < 0.9 * distance < model.report_.distance < 2.5 * distance


def test_the_distance_counts_the_rows_outside_the_sample():
    X, y, Z, _ = rough(60_000)
    X, Z, weights = X - 1, Z - 1, np.random.default_rng(1).uniform(0.5, 3.5, len(X))
    exact = Ridge(1e5, fit_intercept=False).fit(X, y - y.mean(), weights).predict(Z)
    model = by_regions(kernel="linear", alpha=1e5).fit(X, y - y.mean(), weights)
    assert 0.9 < model.report_.distance / (rms(model.predict(Z) - exact) / y.std()) < 2.5


@pytest.mark.parametrize("seed", range(3))
def test_the_distance_finds_detail_in_one_corner(seed):
    random = np.random.default_rng(0)
    X, Z = np.split(random.random((7000, 5)), [5000])
    y = np.sin(9 * X).prod(axis=1) * (X[:, :2] < 0.2).all(axis=1)
    exact = KernelRidge(1e-4, kernel="rbf", gamma=2.0).fit(X, y).predict(Z)
    model = by_regions(kernel="rbf", gamma=2.0, alpha=1e-4, region_size=100, random_state=seed).fit(X, y)
    assert 0.4 < model.report_.distance / (rms(model.predict(Z) - exact) / y.std()) < 3


def test_a_shard_merges_its_copies_as_it_reads_them():
    points = np.column_stack([np.arange(50.0), np.ones(50), np.arange(50.0)])
    rows = Shuffled([Segments.of([points])] * 40, Merger(1, slice(None), 0), 60)[0]
    assert len(rows) <= 110
    assert np.bincount(rows[:, 0].astype(int), rows[:, 1]).tolist() == [40] * 50


def test_a_loaded_model_survives_being_saved_over_itself(tmp_path):
    X, y, Z, _ = rough(600)
    (model := by_regions().fit(X, y)).save(tmp_path / "model")
    (loaded := bigkrr.load(tmp_path / "model")).save(tmp_path / "model")
    assert loaded.predict(Z) == pytest.approx(model.predict(Z))


def test_halos_reach_across_the_borders_of_shards():
    random = np.random.default_rng(0)
    x = np.sort(random.uniform(0, 100, 20_000))
    model = by_regions(gamma=5.0).fit(x[:, None], np.sin(3 * x))
    regions = regions_of(model)
    for region, own in regions.group(x[:, None]).items():
        members = Members.of(regions.tables.segment(region)[:-1], 1).X
        assert np.isin(x[max(own.min() - 5, 0) : own.max() + 6], members).all()


@given(st.integers(1, 4), st.integers(1, 6), st.integers(2, 40), st.integers(0, 99))
def test_every_training_row_is_in_its_own_region_whatever_the_ties(p, n_values, size, seed):
    random = np.random.default_rng(seed)
    X = 1e3 + 0.1 * random.integers(0, n_values, (300, p)) * random.choice([1, 1, 1e-13], (300, 1))
    model = by_regions(region_size=size).fit(X, random.normal(size=300))
    for row in X[:40]:
        members = members_of(model, row)
        assert len(members.X) <= size
        assert np.abs(members.X - row).max(axis=1).min() < 1e-9


@given(st.integers(1, 5), st.integers(1, 400), st.integers(1, 50), st.integers(0, 99))
def test_splits_lead_each_point_to_its_leaf_and_shards_hold_their_own(p, n, most, seed):
    points = (
        np.random.default_rng(seed).permutation(
            np.unique(np.random.default_rng(seed).integers(0, 7, (n, p)), axis=0)
        )
        / 3
    )
    splits, leaves = split(points, most)
    assert max(map(len, leaves)) <= most
    assert [np.flatnonzero(splits.locate(points) == leaf).tolist() for leaf in range(len(leaves))] == [
        sorted(own) for own in leaves
    ]
    for own, dealt in zip(leaves, ShardTree.of(points, most).deal(points), strict=True):
        assert set(own) <= set(dealt)
        assert len(dealt) <= 2 * len(own) + 7**2


def test_rows_with_equal_features_are_one_weighted_row():
    random = np.random.default_rng(0)
    X, Z = random.integers(0, 5, (2, 30_000, 3)).astype(float)
    X[:, 2], y = random.random(len(X)), X[:, 0] * X[:, 1] + random.normal(size=len(X))
    model = by_regions(kernel=Abel(0.6).on([0, 1]), gamma=None).fit(X, y)
    cells, codes, counts = np.unique(X[:, :2], axis=0, return_inverse=True, return_counts=True)
    c, _ = oracle.solve(
        oracle.gram(cells, cells, "abel", gamma=0.6), np.bincount(codes, y) / counts, 0.1, counts
    )
    assert model.predict(Z[:50]) == pytest.approx(oracle.gram(Z[:50, :2], cells, "abel", gamma=0.6) @ c)
    low, high = model.predict_interval(X[:2000]).T
    assert np.mean((low < y[:2000]) & (y[:2000] < high)) == pytest.approx(0.95, abs=0.02)


def test_the_model_depends_on_the_seed_alone(where, tmp_path):
    X, y, Z, _ = rough(20_000, 4)
    expected, order = by_regions().fit(X, y).predict(Z), np.random.default_rng(0).permutation(len(X))
    stored = zarr.create_array(tmp_path / "X", data=X[order], chunks=(1700, 4))
    other = by_regions(client=where, workdir=tmp_path / "work").fit(stored, y[order])
    assert other.predict(Z) == pytest.approx(expected, abs=1e-9)
    assert by_regions(client=where).fit(da.from_array(X, (3000, 4)), y).predict(Z) == pytest.approx(
        expected, abs=1e-9
    )
    assert 1e-6 < np.abs(by_regions(random_state=1).fit(X, y).predict(Z) - expected).max() < 0.5


def test_rows_beyond_the_memory_limit_go_through_the_disk():
    random = np.random.default_rng(0)
    X = random.random((20_000, 60))
    X[:, 2:] *= 0.01
    y = np.sin(9 * X[:, 0]) * X[:, 1]
    held, limited = (
        by_regions(region_size=100).fit(X, y),
        by_regions(region_size=100, memory_limit=tight_limit() + 10**8),
    )
    limited.fit(X, y)
    assert (regions_of(held).tables.in_memory, regions_of(limited).tables.in_memory) == (True, False)
    assert limited.predict(X[:99]) == pytest.approx(held.predict(X[:99]), abs=1e-9)
    copy = pickle.dumps(limited)
    with pytest.raises(BudgetError, match="disk_limit"):
        limited.set_params(disk_limit="1MB", memory_limit=tight_limit() + 10**8).fit(X, y)
    del limited
    assert pickle.loads(copy).set_params(memory_limit=None).predict(X[:99]) == pytest.approx(
        held.predict(X[:99])
    )


def test_it_resumes_by_shard_and_solves_damaged_ones_again(tmp_path):
    X, y, Z, _ = rough(40_000)

    def stop(update):
        if update.phase == "solving regions" and update.fraction > 0:
            raise FitInterrupted("Stopped.")

    model, expected = by_regions(region_size=60, workdir=tmp_path), by_regions(region_size=60).fit(X, y)
    with pytest.raises(FitInterrupted):
        model.set_params(progress=stop).fit(X, y)
    n_done = len(list(tmp_path.rglob("shard-*.index")))
    assert 0 < n_done == model.set_params(progress=False).fit(X, y).report_.resumed_from < 5
    first, second, *others = (path.with_suffix("") for path in tmp_path.rglob("shard-*.index"))
    first.unlink()
    second.write_bytes(second.read_bytes()[:-9] + b"corrupted")
    assert model.fit(X, y).report_.resumed_from == len(others)
    assert model.report_.distance == pytest.approx(expected.report_.distance)
    assert not list(tmp_path.rglob("shuffled-*"))
    assert model.fit(X, -y).report_.resumed_from == 0
    shutil.rmtree(tmp_path)
    assert model.predict(Z) == pytest.approx(-expected.predict(Z), abs=1e-9)


@pytest.mark.parametrize("p", [3, 60])
def test_a_saved_model_reads_only_the_region_that_it_needs(p, tmp_path, monkeypatch):
    X, y, Z, _ = rough(4000, p)
    (model := by_regions().fit(X, y)).save(tmp_path / "model")
    read, sizes = Folder.read, []

    def counting(folder, name, *span):
        content = read(folder, name, *span)
        sizes.extend([len(content)] if folder.name == "regions" else [])
        return content

    monkeypatch.setattr(Folder, "read", counting)
    predictor, loaded = Predictor(tmp_path / "model"), bigkrr.load(tmp_path / "model")
    assert sizes == []
    assert predictor.predict(Z[0]) == pytest.approx(model.predict(Z[:1]))
    assert sum(sizes) == 201 * (p + 2) * 8
    assert loaded.predict_interval(Z) == pytest.approx(model.predict_interval(Z))
    assert loaded.predict(da.from_array(Z, (100, p))).compute() == pytest.approx(model.predict(Z))
    assert loaded.report_ == model.report_
    assert zarr.open_array(next(tmp_path.glob("model/*/regions")))[:].shape == (40 * 201, p + 2)


@pytest.mark.parametrize("harm", ["flip", "cut", "replace"])
def test_a_damaged_or_replaced_region_is_refused(harm, tmp_path):
    X, y, Z, _ = rough(1000)
    (model := by_regions().fit(X, y)).save(tmp_path / "model")
    loaded, chunk = bigkrr.load(tmp_path / "model"), next(tmp_path.glob("model/*/regions/c/0/0"))
    content = chunk.read_bytes()
    if harm == "replace":
        model.save(tmp_path / "model")
    else:
        chunk.write_bytes(
            content[:9000] + (b"" if harm == "cut" else bytes([content[9000] ^ 1]) + content[9001:])
        )
    for action in (lambda: loaded.predict(Z), lambda: loaded.save(tmp_path / "copy")):
        with pytest.raises(InputError, match="is damaged, or has been replaced"):
            action()


def test_deviations_are_those_of_the_region_and_bound_the_exact_ones():
    X, y, Z, _ = rough(2000, n_new=1000)
    model, kernel = by_regions(kernel="matern", gamma=1.0, alpha=0.003).fit(X, y), OracleMatern(1.0, "fixed")
    with pytest.warns(UserWarning, match="upper bounds"):
        std = model.predict(Z, return_std=True)[1]

    def exact_given(rows, new):
        return (
            GaussianProcessRegressor(kernel, alpha=0.003).fit(rows, np.zeros(len(rows))).predict(new, True)[1]
        )

    assert std[0] == pytest.approx(exact_given(members_of(model, Z[0]).X, Z[:1])[0])
    assert (std > exact_given(X, Z) - 1e-9).all()
    exact = by_regions(kernel="matern", gamma=1.0, alpha=0.003, route="dual").fit(X, y)
    widths = (np.diff(one.predict_interval(Z)).mean() for one in (model, exact))
    assert np.divide(*widths) == pytest.approx(1, abs=0.1)


def test_gradients_match_differences_inside_a_region():
    X, y, Z, _ = rough(1500, n_new=20)
    model = by_regions(kernel="matern").fit(X, np.column_stack([y, X[:, 0]]))
    steps = 1e-6 * np.eye(3)
    expected = np.stack([model.predict(Z + step) - model.predict(Z - step) for step in steps], axis=2) / 2e-6
    assert model.predict_gradient(Z) == pytest.approx(expected, abs=1e-5)


def test_classes_sparse_rows_and_many_targets():
    X, y, Z, truth = rough(2000)
    edges = np.quantile(y, [0.3, 0.7])
    classifier = by_regions(KernelRidgeClassifier).fit(X, np.digitize(y, edges))
    assert classifier.score(Z, np.digitize(truth, edges)) > 0.88
    alone, scales = by_regions().fit(X, y).predict(Z), 10.0 ** np.arange(-150, 151, 50)
    many = by_regions().fit(sparse.csr_array(X), np.outer(y, scales))
    assert many.predict(sparse.csr_array(Z)) / scales == pytest.approx(
        np.tile(alone[:, None], len(scales)), rel=1e-7
    )


@pytest.mark.filterwarnings("ignore:The best alpha")
def test_a_search_scores_each_fold_as_a_fit_without_it():
    X, y, Z, _ = rough(1200)
    folds, alphas = KFold(3, shuffle=True, random_state=0), [0.01, 1.0]
    search = KernelRidgeCV(alphas, kernel="abel", gamma=0.6, cv=folds, route="regions", region_size=200).fit(
        X, y
    )
    plain = by_regions(fit_intercept=search.fit_intercept)
    scores = [cross_val_score(plain.set_params(alpha=alpha), X, y, cv=folds).mean() for alpha in alphas]
    assert search.best_score_ == pytest.approx(max(scores))
    assert search.predict(Z) == pytest.approx(plain.set_params(alpha=search.alpha_).fit(X, y).predict(Z))
    assert np.diff(search.predict_interval(Z)).mean() == pytest.approx(4 * 0.15, rel=0.3)


def test_a_plan_gives_the_cost_and_a_long_exact_fit_names_regions():
    X, y, _, _ = rough(3000, 5)
    small, large = (by_regions(region_size=1000).plan(X, y, rows=rows) for rows in (10**7, 10**8))
    assert (small.route, small.n_regions, large.n_regions) == ("regions", 20_000, 200_000)
    assert "20,000, each of 1,000 rows" in small.describe()
    with pytest.raises(BudgetError, match="of disk"):
        by_regions(disk_limit="1GB").plan(X, y, rows=10**9)
    exact = by_regions(route="auto")
    assert 'route="regions"' in exact.plan(X, y, rows=5 * 10**6, workers=2).alternative
    with pytest.raises(BudgetError, match='route="regions"'):
        exact.set_params(memory_limit="1GB").plan(X, y, rows=30_000_000, workers=1, cores=1)


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"kernel": "sigmoid"}, "not positive definite"),
        ({"kernel": lambda x, z: x @ z, "gamma": None}, "which rows are near"),
        ({"alpha": 0}, "positive alpha"),
        ({"region_size": 1}, "region_size must be"),
        ({"region_size": None}, "region_size must be"),
        ({"gram": "zarr"}, "no Gram matrix"),
        ({"kind": KernelHuberRegressor}, "only the squared loss"),
    ],
)
def test_what_regions_cannot_serve_is_refused(parameters, message):
    with pytest.raises(InputError, match=message):
        by_regions(**parameters).fit(*rough(50)[:2])


def test_what_a_model_by_regions_lacks_is_refused():
    X, y, Z, _ = rough(500)
    model = by_regions(kernel="linear").fit(X, y)
    assert not any(hasattr(model, name) for name in ("coef_", "dual_coef_", "X_fit_", "centres_"))
    for action in (lambda: model.predict(Z, return_cov=True), model.log_marginal_likelihood):
        with pytest.raises(InputError, match="solved apart"):
            action()
    with pytest.raises(InputError, match="up to 2,048 columns"):
        by_regions().fit(sparse.eye_array(50, 3000, format="csr"), y[:50])
