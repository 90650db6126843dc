"""A finished fit is not lost at its saving, and replaces no other job's model unasked."""

import fsspec
import numpy as np
import pytest
from fsspec.implementations.memory import MemoryFileSystem
from numpy.testing import assert_allclose

import bigkrr
from bigkrr import InputError, Job, StorageError, TuningJob
from bigkrr.storage.folder import Folder

X = np.random.default_rng(0).normal(size=(40, 2))
y = X[:, 0] ** 2


class Undeletable(MemoryFileSystem):
    protocol = "undeletable"
    store, pseudo_dirs = {}, [""]

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(str(path).removeprefix("undeletable://"))

    def _rm(self, path):
        raise PermissionError(path)

    rm_file = _rm


def test_a_store_that_allows_no_deleting():
    fsspec.register_implementation("undeletable", Undeletable, clobber=True)
    model = Job(X, y=y, out="undeletable://bucket/model").run()
    assert_allclose(bigkrr.load("undeletable://bucket/model").predict(X), model.predict(X))


def test_a_dangling_link_is_refused_before_any_work(tmp_path):
    (tmp_path / "model").symlink_to(tmp_path / "elsewhere")
    with pytest.raises(InputError, match=r"is a link to .*elsewhere"):
        Job(X, y=y, out=tmp_path / "model").check()


@pytest.mark.parametrize(("rows", "alpha", "is_same"), [(X, 1, True), (X, 2, False), (X + 1, 1, False)])
def test_only_another_run_of_the_same_job_replaces_its_model(tmp_path, rows, alpha, is_same):
    shared = {"y": y, "kernel": "linear", "out": tmp_path / "model", "workdir": tmp_path / "work"}

    def run_first(note):
        if not (tmp_path / "model").exists():
            TuningJob(X, alpha=1, **shared).run()

    later = TuningJob(rows, alpha=alpha, **shared)
    if is_same:
        later.run(announce=run_first)
    else:
        with pytest.raises(InputError, match="--overwrite"):
            later.run(announce=run_first)
    assert bigkrr.load(tmp_path / "model").alpha_ == 1


def test_a_work_directory_that_fills_up_at_the_end(tmp_path, monkeypatch):
    write = Folder.write

    def fill_up(folder, name, content, **options):
        if "saving" in folder.location or b'"state": "done"' in content:
            raise StorageError("No space left on device.")
        write(folder, name, content, **options)

    monkeypatch.setattr(Folder, "write", fill_up)
    with pytest.warns(UserWarning, match="status could not say so"):
        model = Job(X, y=y, out=tmp_path / "model", workdir=tmp_path / "work").run()
    assert_allclose(bigkrr.load(tmp_path / "model").predict(X), model.predict(X))
