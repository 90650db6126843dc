"""A model is saved whole, and a damaged one never predicts."""

import errno
import json
import pickle
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal
from scipy import sparse

from bigkrr import InputError, KernelRidge, StorageError, load
from bigkrr.kernels import Gaussian, Linear, Matern
from bigkrr.model.format import load_fit, save_fit
from bigkrr.storage.folder import Folder
from tests import oracle

X, Y, Z = oracle.sample(25, targets=2)


@pytest.fixture
def saved(tmp_path):
    KernelRidge(kernel="rbf").fit(X, Y).save(tmp_path / "model.zarr")
    return tmp_path / "model.zarr"


@pytest.mark.parametrize(
    "parameters",
    [
        {},
        {"route": "dual"},
        {"kernel": "poly", "degree": 2, "fit_intercept": True},
        {"kernel": "matern", "kernel_params": {"nu": 2.5}, "gamma": "median", "alpha": np.array([0.1, 2])},
        {"kernel": "sigmoid", "solver": "minres"},
        {"kernel": 2 * Gaussian([1, 2, 3]) * Matern(0.5) + Linear()},
    ],
)
@pytest.mark.parametrize(
    "form", [np.float32, sparse.csr_array, lambda rows: pd.DataFrame(rows, columns=[*"abc"])]
)
def test_round_trip(parameters, form, tmp_path):
    model = KernelRidge(**parameters).fit(form(X), Y)
    model.save(tmp_path / "model.zarr")
    loaded = load(tmp_path / "model.zarr")
    assert_array_equal(loaded.predict(form(Z)), model.predict(form(Z)))
    assert_array_equal(loaded.rkhs_norm_, model.rkhs_norm_)
    assert (loaded.report_, loaded.kernel_) == (model.report_, model.kernel_)
    np.testing.assert_equal(loaded.get_params(), model.get_params())


def test_precomputed_round_trip(tmp_path):
    model = KernelRidge(kernel="precomputed").fit(X @ X.T, Y[:, 0])
    model.save(tmp_path / "model")
    assert_array_equal(load(tmp_path / "model").predict(Z @ X.T), model.predict(Z @ X.T))


@pytest.mark.parametrize("damage", ["delete", "truncate", "flip"])
def test_damage_to_any_file_is_noticed(saved, damage):
    paths = [
        path for path in saved.rglob("*") if path.is_file() and not path.parent.name.startswith("arrays-")
    ]
    assert len(paths) == 9
    for path in paths:
        content = path.read_bytes()
        middle = len(content) // 2
        if damage == "delete":
            path.unlink()
        else:
            rest = bytes([content[middle] ^ 0x80]) + content[middle + 1 :]
            path.write_bytes(content[:middle] + rest * (damage == "flip"))
        with pytest.raises(InputError, match="damaged"):
            load(saved)
        path.write_bytes(content)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda mark: mark.update(version=4), "newer bigkrr"),
        (lambda mark: mark["model"]["kernel"].update(gamma=9), "damaged"),
    ],
)
def test_an_edited_description(saved, change, message):
    metadata = json.loads((saved / "zarr.json").read_text())
    change(metadata["attributes"]["bigkrr"])
    (saved / "zarr.json").write_text(json.dumps(metadata))
    with pytest.raises(InputError, match=message):
        load(saved)


def test_a_sound_chunk_in_the_wrong_place_is_noticed(saved):
    (arrays,) = saved.glob("arrays-*")
    (arrays / "intercept/c/0").write_bytes((arrays / "alphas/c/0").read_bytes())
    with pytest.raises(InputError, match="not the one that was saved"):
        load(saved)


def test_only_a_model_is_replaced(saved, tmp_path):
    other = KernelRidge().fit(X, Y)
    other.save(saved)
    assert_array_equal(load(saved).predict(Z), other.predict(Z))
    assert len(list(saved.glob("arrays-*"))) == 1
    (tmp_path / "notes.txt").write_text("mine")
    for path in (tmp_path, tmp_path / "notes.txt"):
        with pytest.raises(InputError, match="not a bigkrr model"):
            other.save(path)
        with pytest.raises(InputError, match="not a bigkrr model"):
            load(path)
    assert (tmp_path / "notes.txt").read_text() == "mine"


def test_a_failed_save_leaves_things_as_they_were(saved, tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    before, files = load(saved).predict(Z), sorted(tmp_path.rglob("*"))
    monkeypatch.setattr("os.fsync", full)
    for path in (saved, tmp_path / "new.zarr"):
        with pytest.raises(StorageError, match="disk is full"):
            KernelRidge().fit(X, Y).save(path)
    with pytest.raises(InputError, match="Python code"):
        KernelRidge(kernel=np.dot).fit(X, Y).save(saved)
    assert sorted(tmp_path.rglob("*")) == files
    assert_array_equal(load(saved).predict(Z), before)


@pytest.mark.slow
def test_many_rows_stay_in_the_store(saved):
    wide = np.random.default_rng(0).normal(size=(25, 520_000))  # Just over 100 MB.
    fitted = KernelRidge(kernel="rbf").fit(wide, Y)
    fitted.save(saved)
    before, model = fitted.predict(wide[:2]), load(saved)
    assert not isinstance(model.X_fit_, np.ndarray)
    assert_array_equal(model.predict(wide[:2]), before)
    copy = pickle.dumps(model)
    KernelRidge(kernel="rbf").fit(2 * X, Y).save(saved)
    assert_array_equal(pickle.loads(copy).predict(wide[:2]), before)
    with pytest.raises(InputError, match="replaced or damaged"):
        model.predict(wide[:2])


def test_the_arrays_of_a_route_that_the_format_does_not_know_come_back(saved, tmp_path):
    fit, _, estimator = load_fit(Folder(saved))
    record = replace(fit.record, arrays={"borders": X[:3]})
    other = replace(fit, report=replace(fit.report, route="other"), record=record)
    save_fit(other, estimator, Folder(tmp_path / "other"))
    found, *_ = load_fit(Folder(tmp_path / "other"))
    assert_array_equal(found.record.arrays["borders"], X[:3])
    assert_array_equal(found.predict(Z), fit.predict(Z))
