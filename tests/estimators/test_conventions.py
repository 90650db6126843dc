"""scikit-learn's conventions, bad input, and what must not leak."""

import pickle

import dask.array as da
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import kernel_ridge
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils import estimator_html_repr
from sklearn.utils.estimator_checks import check_estimator

from bigkrr import ConvergenceError, InputError, Job, KernelRidge, PrecisionWarning
from tests import oracle

X, y, Z = oracle.sample(30)


@pytest.mark.parametrize(
    "estimator",
    [KernelRidge(), KernelRidge(kernel="rbf", fit_intercept=True), KernelRidge(kernel="precomputed")],
    ids=repr,
)
def test_check_estimator(estimator):
    results = check_estimator(estimator, on_fail=None, on_skip=None)
    assert len(results) > 40
    assert [
        (result["check_name"], result["exception"]) for result in results if result["status"] == "failed"
    ] == []


def test_grid_search_in_a_pipeline(where):
    def search(estimator):
        grid = {"kernelridge__alpha": [0.01, 1]}
        return GridSearchCV(make_pipeline(StandardScaler(), estimator), grid, cv=2).fit(X, y)

    ours = search(KernelRidge(kernel="rbf", solver="cg", tile_size=9, tol=1e-10, client=where))
    theirs = search(kernel_ridge.KernelRidge(kernel="rbf"))
    assert_allclose(ours.cv_results_["mean_test_score"], theirs.cv_results_["mean_test_score"], atol=1e-7)
    assert ours.best_estimator_[-1].client is where


def test_clients_and_secrets_stay_out_of_copies(client, tmp_path):
    model = KernelRidge(kernel="rbf", client=client, storage_options={"secret": "hunter2"}).fit(X, y)
    assert clone(model).client is client
    assert clone(model).storage_options == {"secret": "hunter2"}
    model.save(tmp_path / "model")
    pipeline = make_pipeline(model)
    shown = [repr(model), repr(pipeline), pipeline._repr_html_(), pickle.dumps(model).decode("latin1")]
    shown += [path.read_text("latin1") for path in tmp_path.rglob("*") if path.is_file()]
    assert not any("hunter2" in text for text in shown)
    assert "Client" not in repr(model)
    assert "hunter2" not in repr(KernelRidge(workdir="s3://me:hunter2@bucket/work"))
    assert_allclose(pickle.loads(pickle.dumps(model)).predict(Z), model.predict(Z))
    assert model.client is client


@pytest.mark.parametrize("address", ["tls://me:hunter2@host:8786", "me:hunter2@host:8786"])
def test_no_repr_shows_a_password_in_an_address(address):
    model = KernelRidge(client=address)
    assert model.client == address
    assert "hunter2" not in estimator_html_repr(model) + repr(make_pipeline(model))


def test_no_repr_shows_a_password_in_a_url():
    model = KernelRidge(workdir="s3://me:hunter2@bucket/work?signature=hunter2")
    pipeline, search = make_pipeline(model), GridSearchCV(model, {"alpha": [1]})
    shown = [
        repr(model.get_params()),
        *(text(one) for one in (model, pipeline, search) for text in (repr, estimator_html_repr)),
    ]
    assert all("bucket/work" in text and "hunter2" not in text for text in shown)
    assert clone(model).workdir == "s3://me:hunter2@bucket/work?signature=hunter2"


def test_a_pickle_never_takes_its_work_to_another_endpoint(tmp_path):
    X, y, Z = oracle.sample(20)
    options = {"storage_options": {"skip_instance_cache": True}, "kernel": "rbf"}
    fitted = KernelRidge(workdir=f"memory://{tmp_path}/work", **options).fit(X, y)
    copy = pickle.loads(pickle.dumps(fitted))
    assert copy.score(X, y) == fitted.score(X, y)
    for use in (lambda: clone(copy).fit(X, y), lambda: copy.save(f"memory://{tmp_path}/model")):
        with pytest.raises(InputError, match="drops its storage_options"):
            use()
    assert_allclose(copy.set_params(**options).fit(X, y).predict(Z), fitted.predict(Z))


def test_a_pickle_says_that_it_lost_its_cluster(client):
    X, y, _ = oracle.sample(20)
    with pytest.warns(UserWarning, match="runs on this process's threads"):
        pickle.loads(pickle.dumps(KernelRidge(client=client))).fit(X, y)


@pytest.mark.parametrize(
    "column",
    [
        list("abab"),
        pd.Categorical(list("abab")),
        pd.date_range("2020", periods=4),
        pd.period_range("2020", periods=4),
    ],
)
def test_a_clone_of_a_table_model_says_who_encodes_tables(column):
    table = pd.DataFrame({"a": [1.0, 2, 4, 3], "b": column, "y": [1, 2, 3, 5]})
    with pytest.raises(InputError, match=r"bigkrr\.Job"):
        clone(Job(table, target="y").run()).fit(table[["a", "b"]], table.y)


def test_named_rows_go_by_name_and_no_rows_give_no_predictions():
    X, y, _ = oracle.sample(20)
    table = pd.DataFrame(X, columns=[*"abc"])
    model, reordered = KernelRidge(kernel="rbf").fit(table, y), table[[*"cab"]]
    for rows in (reordered.to_dict("list"), reordered.to_dict("records"), pa.table(reordered)):
        assert_allclose(model.predict(rows), model.predict(table))
    assert_allclose(model.predict(reordered.iloc[0]), model.predict(table[:1]))
    assert [part.shape for part in model.predict(table[:0], return_std=True)] == [(0,), (0,)]


def spoiled(array, value):
    array = array.copy()
    array[(17, 2)[: array.ndim]] = value
    return array


@pytest.mark.parametrize("route", ["primal", "dual"])
@pytest.mark.parametrize("form", [np.asarray, da.from_array])
@pytest.mark.parametrize(
    ("data", "message"),
    [
        ((spoiled(X, np.nan), y), "X contains NaN at row 17, column 2"),
        ((spoiled(X, -np.inf), y), "X contains infinity"),
        ((X, spoiled(y, np.nan)), "y contains NaN at row 17"),
        ((X, y, spoiled(np.ones(30), np.inf)), "sample_weight contains infinity"),
        ((X, y, spoiled(np.ones(30), -1)), "sample_weight must not be negative"),
        ((X, y, np.zeros(30)), "every weight is zero"),
        ((X, y, np.ones(3)), "X has 30 rows, but sample_weight has 3"),
        ((X, y[:-1]), "X has 30 rows, but y has 29"),
        ((X[:0], y[:0]), "0 sample|empty"),
        ((y, y), "2D array|two dimensions"),
        ((X, y.astype(str)), "real numbers"),
        ((X * 1e200, y), "NaN or infinity"),
    ],
)
@pytest.mark.filterwarnings("ignore:overflow|invalid value")
def test_bad_data_is_named(route, form, data, message):
    with pytest.raises(InputError, match=message):
        KernelRidge(route=route).fit(*map(form, data))


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"alpha": -1}, "alpha must be a finite, non-negative"),
        ({"alpha": np.nan}, "alpha must be"),
        ({"alpha": [1, 2]}, "alpha has 2 values, but y has 1 target"),
        ({"kernel": "gausian"}, 'Unknown kernel "gausian". Did you mean "gaussian"'),
        ({"kernel": "rbf", "gamma": -1}, "gamma must be"),
        ({"kernel": "rbf", "gamma": [1, 2]}, "gamma has 2 values, but X has 3 columns"),
        ({"kernel": "poly", "gamma": [1, 2], "degree": 1}, "gamma has 2 values"),
        ({"kernel": "matern", "kernel_params": {"nu": 2}}, "nu must be"),
        ({"kernel": "poly", "degree": 0.5, "coef0": -9}, "fractional degree"),
        ({"kernel": "rbf", "route": "primal"}, "needs the linear kernel"),
        ({"kernel": "poly", "degree": 60, "route": "primal"}, "the limit is 20,000"),
        ({"kernel": "precomputed"}, "square matrix"),
        ({"solver": "lsqr"}, "Unknown solver"),
        ({"tol": 0}, "tol must"),
        ({"tile_size": 0}, "tile_size must"),
        ({"memory_limit": "plenty"}, "memory_limit must be a size"),
        ({"memory_limit": "1MB"}, "memory_limit is 1 MB"),
        ({"client": 5}, "client must be"),
    ],
)
def test_bad_parameters_are_named(parameters, message):
    with pytest.raises(InputError, match=message):
        KernelRidge(**parameters).fit(X, y)


def test_rows_that_a_kernel_cannot_take():
    with pytest.raises(InputError, match="non-negative"):
        KernelRidge(kernel="chi2").fit(-X, y)
    with pytest.raises(InputError, match="symmetric"):
        KernelRidge(kernel="precomputed").fit(np.triu(X @ X.T), y)


@pytest.mark.parametrize("parameters", [{}, {"kernel": "rbf"}, {"kernel": "cosine", "solver": "cg"}])
def test_the_callers_arrays_are_left_alone(parameters):
    data = X.copy(), y.copy(), np.linspace(0, 1, 30)
    for array in data:
        array.flags.writeable = False
    model = KernelRidge(fit_intercept=True, **parameters).fit(*data)
    before = model.predict(Z)
    data[0].flags.writeable = True
    data[0][:] = 0
    assert_array_equal(model.predict(Z), before)


def test_a_missed_tolerance_raises_and_keeps_the_earlier_fit():
    model = KernelRidge(1e-3, kernel="rbf", solver="cg").fit(X, y)
    before = model.predict(Z)
    with pytest.raises(ConvergenceError, match="Raise max_iter") as caught:
        model.set_params(rank=0, max_iter=2).fit(X[:, :2], y)
    true = oracle.residual(oracle.gram(X[:, :2], X[:, :2], "rbf"), y, 1e-3, caught.value.iterate)
    assert pickle.loads(pickle.dumps(caught.value)).residual == pytest.approx(true)
    assert_array_equal(model.predict(Z), before)


@pytest.mark.parametrize("solver", ["direct", "cg"])
def test_float64s_floor_gives_a_warning(solver):
    X, y, _ = oracle.sample(300, p=1)
    with pytest.warns(PrecisionWarning, match="float64 cannot"):
        report = KernelRidge(1e-11, kernel="rbf", solver=solver).fit(X, y).report_
    assert (report.stop, report.converged) == ("precision", False)
    assert 1e-6 < report.residual <= report.residual_floor


def test_float32_gives_way_on_a_stiff_system():
    X, y, _ = oracle.sample(400, p=2)
    model = KernelRidge(1e-7, kernel="rbf", precision="mixed").fit(X, y)
    assert model.report_.precision == "float64"
    assert oracle.residual(oracle.gram(X, X, "rbf"), y, 1e-7, model.dual_coef_) < 1.1e-6


@pytest.mark.parametrize(
    ("kernel", "metric"), [("rbf", "sqeuclidean"), ("abel", "euclidean"), ("laplacian", "cityblock")]
)
def test_median_gamma(kernel, metric):
    from scipy.spatial.distance import pdist

    assert KernelRidge(kernel=kernel, gamma="median").fit(X, y).gamma_ == pytest.approx(
        1 / np.median(pdist(X, metric))
    )


@pytest.mark.slow
def test_a_long_plateau_is_not_stagnation():
    spectrum = np.geomspace(1, 1e5, 640)
    model = KernelRidge(kernel="precomputed", rank=0, tol=1e-8).fit(np.diag(spectrum), np.ones(640))
    assert_allclose(model.dual_coef_, 1 / (spectrum + 1), rtol=1e-6)
