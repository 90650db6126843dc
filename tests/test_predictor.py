"""A saved model predicts the same without the training machinery."""

import subprocess
import sys
from pathlib import Path

import dask.array as da
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

import bigkrr
from bigkrr import InputError, Job, KernelLogisticRegression, KernelRidge, Predictor
from bigkrr.kernels import Gaussian, Linear, Matern
from tests import oracle

X, Y, Z = oracle.sample(40, targets=2)
TABLE = pd.DataFrame(
    {
        "size": X[:, 0],
        "day": pd.date_range("2024-01-20", periods=40).astype(str),
        "colour": ["red", "blue"] * 20,
    }
).assign(price=Y[:, 0], grade=np.array(["low", "middle", "high"])[np.arange(40) % 3])


def saved(model, folder):
    model.save(folder / "model")
    return Predictor(folder / "model")


@pytest.mark.parametrize("kernel", oracle.KERNELS)
def test_every_kernel_on_one_row_and_on_many(kernel, tmp_path):
    predictor = saved(KernelRidge(kernel=kernel, **oracle.KERNELS[kernel]).fit(X, Y), tmp_path)
    K = oracle.gram(X, X, kernel, **oracle.KERNELS[kernel])
    right = K @ oracle.solve(K, Y, 1)[0]
    for rows in (X[0], X[:1], list(X[0]), X[:3].tolist(), X, sparse.csr_array(X), da.from_array(X)):
        predicted = predictor.predict(rows)
        assert_allclose(predicted, right[: len(predicted)], atol=1e-9)
    assert predictor.predict(X[:0]).shape == (0, 2)


def test_a_row_far_from_the_origin_keeps_its_digits(tmp_path):
    kernel = Matern([1, 2, 3], 0.5) * Gaussian(0.1) + 0 * Linear()
    model = KernelRidge(1e-3, kernel=kernel).fit(X + 1e6, Y[:, 0])
    assert_allclose(saved(model, tmp_path).predict(X[5] + 1e6), model.predict(X + 1e6)[5], rtol=1e-9)


@pytest.mark.parametrize(
    ("target", "loss"),
    [("price", "squared"), ("price", "huber"), ("grade", "squared"), ("grade", "logistic")],
)
def test_tables_by_name(target, loss, tmp_path):
    model = Job(TABLE, target=target, loss=loss, features=["size", "day", "colour"]).run()
    predictor, right, reordered = saved(model, tmp_path), model.predict(TABLE), TABLE[TABLE.columns[::-1]]
    for rows in (
        reordered,
        reordered.to_dict("list"),
        reordered.to_dict("records"),
        reordered.to_dict("records")[0],
    ):
        predicted = predictor.predict(rows)
        (assert_allclose if target == "price" else assert_array_equal)(predicted, right[: len(predicted)])
    if loss == "logistic":
        assert_allclose(predictor.predict_proba(TABLE), model.predict_proba(TABLE))
    else:
        with pytest.raises(InputError, match="has no probabilities"):
            predictor.predict_proba(TABLE)


def test_a_frames_names_and_labels(tmp_path):
    frame = pd.DataFrame(X, columns=[*"abc"])
    model = KernelLogisticRegression().fit(frame, Y[:, 0] > 0)
    assert_array_equal(saved(model, tmp_path).predict(frame[[*"cab"]]), model.predict(frame))


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (X[:1, :2], "expecting 3"),
        (X[:, :2], "expecting 3"),
        (np.array([0, np.nan, 1]), "NaN"),
        ({"a": 1}, "no names"),
    ],
)
def test_bad_rows(rows, message, tmp_path):
    with pytest.raises(InputError, match=message):
        saved(KernelRidge(kernel="rbf").fit(X, Y), tmp_path).predict(rows)


def test_the_released_models():
    for name in ("dual", "primal", "classifier"):
        path = Path(__file__).parent / "fixtures" / "version-1" / f"{name}.zarr"
        assert_array_equal(Predictor(path).predict(X[:, :2]), bigkrr.load(path).predict(X[:, :2]))


def test_nothing_heavy_is_imported(tmp_path):
    for kernel in oracle.KERNELS:
        KernelRidge(kernel=kernel).fit(X, Y).save(tmp_path / f"array-{kernel}")
    KernelRidge(kernel="abel", route="regions", region_size=10).fit(X, Y).save(tmp_path / "regions")
    Job(TABLE, target="grade", loss="logistic", out=tmp_path / "table").run()
    program = f"""
import sys, pathlib, bigkrr
for path in pathlib.Path(sys.argv[1]).iterdir():
    bigkrr.Predictor(path).predict({TABLE.to_dict("records")[0]} if path.name == "table" else [1, 2, 0.5])
print(*{{name.partition(".")[0] for name in sys.modules}})
"""
    loaded = set(subprocess.check_output([sys.executable, "-c", program, tmp_path], text=True).split())
    assert "numpy" in loaded
    assert not loaded & {"dask", "distributed", "sklearn", "scipy", "pandas", "pyarrow", "numba"}
