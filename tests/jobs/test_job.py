import logging
import os

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn import kernel_ridge, linear_model, metrics
from sklearn.preprocessing import StandardScaler

from bigkrr import FitInterrupted, InputError, Job, load
from bigkrr.data.training.sampling import held_out
from tests.tables import make_sales, sales_features, write

SALES = make_sales(60)
NEW = make_sales(15, seed=1)


def test_the_saved_model_predicts_raw_frames_as_scikit_learn_does_encoded_ones(tmp_path, caplog):
    path = write(tmp_path, SALES.to_csv(index=False))
    with caplog.at_level(logging.INFO, "bigkrr"):
        model = Job(data=path, target="price", gamma=0.2, no_intercept=True, out=tmp_path / "model").run()
    oracle = kernel_ridge.KernelRidge(0.1, kernel="rbf", gamma=0.2).fit(sales_features(SALES), SALES.price)
    expected = oracle.predict(sales_features(NEW, SALES))
    assert_allclose(model.predict(NEW), expected, rtol=1e-6)
    saved = load(tmp_path / "model")
    assert_allclose(saved.predict(NEW.iloc[:, ::-1]), expected, rtol=1e-6)
    assert_allclose(saved.predict(dd.from_pandas(NEW, npartitions=2)).compute(), expected, rtol=1e-6)
    assert "Text, one-hot: town (3 levels)." in caplog.messages


def test_a_holdout_is_scored_beside_the_training_mean():
    job = Job(dd.from_pandas(SALES, npartitions=3), target="price", kernel="linear", holdout=0.25)
    model = job.run()
    is_held = held_out(0, 60, 0.25, 0)
    train, test = SALES[~is_held], SALES[is_held]
    oracle = linear_model.Ridge(0.1).fit(sales_features(train), train.price)
    predicted, scores = oracle.predict(sales_features(test, train)), job.holdout_scores
    assert (model.report_.n_samples, scores["n_samples"]) == (45, 15)
    assert_allclose(scores["r2"], metrics.r2_score(test.price, predicted))
    assert_allclose(scores["mae"], metrics.mean_absolute_error(test.price, predicted))
    assert_allclose(scores["baseline"]["rmse"], np.sqrt(np.mean((test.price - train.price.mean()) ** 2)))


def test_arrays_with_weights_and_a_penalty_for_each_target():
    random = np.random.default_rng(0)
    X, Y, weights = random.normal(3, [1, 50], (30, 2)), random.normal(size=(30, 2)), random.random(30)
    model = Job(da.from_array(X, (7, 1)), y=Y, weight=weights, kernel="linear", alpha=[1, 20]).run()
    standardised = StandardScaler().fit_transform(X)
    oracle = linear_model.Ridge(np.array([1, 20])).fit(standardised, Y, weights)
    assert_allclose(model.predict(X), oracle.predict(standardised))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"aplha": 1}, 'no option "aplha". Did you mean "alpha"'),
        ({"holdout": 20}, "--holdout must be above 0 and below 1"),
        ({"max_rows": 1.5}, "--max-rows must be a whole number"),
        ({"max_time": "soon"}, "--max-time must be"),
        ({"overwrite": "no"}, "--overwrite must be true or false"),
        ({"storage_options": "{secret"}, r'JSON object such as \{"key": 1\}\.$'),
        ({"alpha": -1}, "alpha must be"),
        ({"kernel": "rfb"}, 'Did you mean "rbf"'),
        ({"memory_limit": "lots"}, "memory_limit must be"),
    ],
)
def test_a_bad_option_is_refused_before_the_data_is_opened(options, message):
    with pytest.raises(InputError, match=message):
        Job("absent.csv", target="y", **options).run()


def test_a_listener_or_the_clock_stops_a_job_and_leaves_no_model(tmp_path):
    def stop(update):
        if update.phase not in ("reading", "measuring columns"):
            raise FitInterrupted("enough")

    with pytest.raises(FitInterrupted, match="enough"):
        Job(SALES, target="price", solver="cg", out=tmp_path / "model").run(stop)
    with pytest.raises(FitInterrupted, match="--max-time"):
        Job(SALES, target="price", max_time="1us", out=tmp_path / "model").run()
    assert not os.listdir(tmp_path)


def test_the_same_job_resumes_where_it_was_stopped(tmp_path):
    def stop(update):
        if update.iteration == 3:
            raise FitInterrupted("enough")

    path = write(tmp_path, SALES.to_csv(index=False))
    job = Job(
        path,
        target="price",
        holdout=0.2,
        solver="cg",
        rank=0,
        gram="zarr",
        tile_size=16,
        workdir=tmp_path / "work",
    )
    with pytest.raises(FitInterrupted):
        job.run(stop)
    report = job.run().report_
    assert (report.tiles_computed, report.tiles_reused) == (0, 6)
    assert report.resumed_from > 0
