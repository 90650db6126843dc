"""Outputs and work directories on each kind of store."""

import json
import os
import stat
import subprocess

import fsspec
import numpy as np
import pytest
import zarr
from click.testing import CliRunner

from bigkrr import InputError, Job, StorageError, Submission, load
from bigkrr.cli import main
from bigkrr.storage.folder import Folder
from bigkrr.storage.zarr_arrays import open_store
from tests import oracle
from tests.cluster.fits import GAMMA, JOB, X, Y, assert_right, fit
from tests.cluster.processes import BIGKRR
from tests.cluster.sftp import PASSWORD

SMALL = {"tile_size": 300, "rank": 150}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    np.save(folder / "X.npy", X)
    Job(X, y=Y, **JOB, out=folder / "model").run()
    return folder


def predict(saved, store, name):
    words = ["predict", saved / "model", saved / "X.npy", "--out", f"{store.url}/{name}", "--overwrite"]
    result = CliRunner().invoke(main, [*map(str, words), "--storage-options", json.dumps(store.options)])
    assert result.exit_code == 0, result.output


def test_a_model_a_work_directory_and_a_gram_matrix_in_folders_yet_to_be_made(store):
    places = {"workdir": f"{store.url}/a/work[0]", "storage_options": store.options, "overwrite": True}
    for reused in (0, 3):
        model = Job(X, y=Y, **JOB | SMALL, **places, out=f"{store.url}/b/c/model*").run()
        assert model.report_.tiles_reused == reused
        Job(X[:50], **JOB, **places, out=f"{store.url}/d/gram").write_gram()
    assert_right(load(f"{store.url}/b/c/model*", storage_options=store.options))
    gram = zarr.open_array(open_store(Folder(f"{store.url}/d/gram", store.options), True), mode="r")
    np.testing.assert_allclose(gram[...], oracle.gram(X[:50], X[:50], "rbf", gamma=GAMMA), atol=1e-12)
    names = list(store.files())
    assert len({name.split("/")[3] for name in names if "/arrays-" in name}) == 1
    assert not any(".partial" in name or "lease" in name for name in names)


@pytest.mark.parametrize("store", ["sftp"], indirect=True)
@pytest.mark.parametrize("login_end", ["@", f":{PASSWORD}@"], ids=["user", "user and password"])
def test_a_run_remembers_the_user_of_its_out_and_no_password(store, login_end, tmp_path):
    options = {key: value for key, value in store.options.items() if login_end == "@" or key != "password"}
    out = f"{store.url.replace('@', login_end)}/model"
    Job(X, y=Y, **JOB | SMALL, workdir=tmp_path, out=out, storage_options=options).run()
    submission = Submission(tmp_path, storage_options=store.options)
    assert submission.status().out == f"{store.url}/model"
    assert_right(submission.result())
    assert not any(PASSWORD in path.read_text() for path in tmp_path.glob("runs/*.json"))


@pytest.mark.parametrize("name", ["p[12].csv", "p*.zarr", "d[12]/p1.npy", "p?.parquet"])
def test_a_name_is_never_a_pattern(store, saved, name):
    if "?" in name and store.url.startswith("sftp"):
        with pytest.raises(InputError, match="cannot name a path"):
            Folder(f"{store.url}/{name}", store.options).remove()
        return
    theirs = ["p1.csv", "p2.csv", "p1.zarr/zarr.json", "d1/p1.npy", "p1.parquet", f"{name}.old"]
    for other in theirs:
        store.put(other)
    predict(saved, store, name)
    predict(saved, store, name)
    assert any(path == name or path == f"{name}/zarr.json" for path in store.files())
    Folder(f"{store.url}/{name}", store.options).remove()
    assert store.files() == dict.fromkeys(theirs, b"theirs")


def test_a_file_of_theirs_is_not_taken_for_an_empty_folder(store):
    store.put("notes")
    with pytest.raises(InputError, match="left as it is"):
        Job(X, out=f"{store.url}/notes", storage_options=store.options, overwrite=True).write_gram()


@pytest.mark.parametrize("store", ["path", "sftp"], indirect=True)
def test_overwriting_keeps_modes(store, saved):
    def write():
        predict(saved, store, "p.csv")
        predict(saved, store, "p.zarr")
        fit(**SMALL).save(f"{store.url}/m", storage_options=store.options)

    modes = {"p.csv": 0o640, "p.zarr": 0o750, "m": 0o700, "m/zarr.json": 0o600}
    write()
    for name, mode in modes.items():
        (store.disk / name).chmod(mode)
    write()
    assert {name: stat.S_IMODE((store.disk / name).stat().st_mode) for name in modes} == modes


def test_a_connection_that_dropped_during_the_fit_is_made_again(sftp):
    def drop(update):
        Folder(sftp.url, sftp.options).resolve()[0].client.close()

    Job(X, y=Y, **JOB | SMALL, out=f"{sftp.url}/late", storage_options=sftp.options).run(drop)
    assert_right(load(sftp.disk / "late"))


def test_an_output_that_cannot_be_written_is_refused_before_the_data_is_opened(s3, sftp, tmp_path):
    (tmp_path / "file").touch()
    (tmp_path / "link").symlink_to(tmp_path / "nowhere")
    (sftp.disk / "file").touch()
    for out, options, message in [
        ("s3://no-such-bucket/m", s3, "Cannot write s3://no-such-bucket/m: .*bucket does not exist"),
        (f"{tmp_path}/file/a/m", {}, "file is not a folder"),
        (f"{tmp_path}/link/m", {}, "link is not a folder"),
        (f"{tmp_path}/a/{'long' * 70}/m", {}, "too long"),
        (f"{sftp.url}/file/m", sftp.options, "file is not a folder"),
        (f"{sftp.url}/m", sftp.options | {"password": "wrong"}, "Authentication failed"),
    ]:
        job = Job(tmp_path / "absent.csv", target="y", out=out, storage_options=options)
        for work in (job.run, job.write_gram):
            with pytest.raises((InputError, StorageError), match=message):
                work()
    assert sorted(os.listdir(tmp_path)) == ["file", "link"]
    assert not fsspec.filesystem("s3", **s3).exists("no-such-bucket")


@pytest.mark.parametrize("words", ["tune absent.csv --target y", "predict absent absent.csv"])
def test_a_folder_without_permission_is_refused_first(tmp_path, words):
    (tmp_path / "shut").mkdir(0o555)
    without_privilege = ["setpriv", "--bounding-set", "-dac_override"] if os.geteuid() == 0 else []
    command = [*without_privilege, *BIGKRR, *words.split(), "--out", "shut/new/p.csv"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode
    assert "new/p.csv: Permission denied" in " ".join(result.stderr.split())
