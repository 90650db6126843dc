"""Writers that meet, fail or are killed leave one whole output, on each kind of store."""

import itertools
import json
import shutil
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import cache

import fsspec
import pytest

from bigkrr import InputError, Job, StorageError, load
from bigkrr.data.files.writing import require_new
from bigkrr.storage.folder import Folder
from bigkrr.storage.outputs import whole_file
from tests.cluster.writers import X, processes, read, try_writing, write, write_and_die

KINDS = ["model", "gram", "p.zarr", "p.csv"]
PLACES = [
    *itertools.product(["path", "memory"], KINDS),
    *itertools.product(["s3", "sftp", "dir"], ["p.zarr", "p.csv"]),
    ("s3", "model"),
]


def assert_tidy(store, name):
    """Nothing but the files of one output."""
    files = list(store.files())
    if name == "model":
        files = {tuple(file.split("/")[:2]) for file in files}
    assert len(files) == {"gram": 5, "p.csv": 1}.get(name, 2), files


@pytest.fixture(scope="module")
def pool():
    with ProcessPoolExecutor(3, processes()) as pool:
        yield pool


@pytest.mark.parametrize(("store", "name"), PLACES, indirect=["store"])
def test_of_several_writers_one_wins(store, name, pool):
    with ThreadPoolExecutor(3) as threads:
        pool, count = (threads, 2) if "://" in store.url else (pool, 3)

        def race(values, overwrite):
            futures = {value: pool.submit(try_writing, store, name, value, overwrite) for value in values}
            while overwrite and name == "model" and not all(future.done() for future in futures.values()):
                assert read(store, name) in range(1, 7)
            return {value: future.result() for value, future in futures.items()}

        errors = race([1, 2, 3][:count], overwrite=False)
        assert errors.pop(read(store, name)) is None
        assert all("exists" in error for error in errors.values())
        assert not any(race([4, 5, 6][:count], overwrite=True).values())
    assert read(store, name) in (4, 5, 6)
    assert_tidy(store, name)


@pytest.mark.parametrize("name", ["gram", "p.csv"])
@pytest.mark.parametrize("store", ["path", "sftp", "memory", "s3"], indirect=True)
def test_the_old_output_stays_while_the_new_one_is_written_and_if_that_fails(store, name):
    def fail():
        assert read(store, name) == 1
        raise KeyboardInterrupt

    write(store, name, 1)
    before = store.files()
    with pytest.raises(KeyboardInterrupt):
        write(store, name, 2, meanwhile=fail)
    assert store.files() == before
    write(store, name, 3, meanwhile=cache(lambda: write(store, name, 4)))
    assert read(store, name) == 3
    assert_tidy(store, name)


@pytest.mark.parametrize(
    ("store", "name"),
    [*itertools.product(["path"], KINDS), ("s3", "p.zarr")],
    indirect=["store"],
)
def test_a_killed_writer_leaves_the_old_or_the_new_and_is_cleared_up(store, name):
    def run(value, last_move):
        process = processes().Process(target=write_and_die, args=(store, name, value, last_move))
        process.start()
        process.join()
        return process.exitcode

    assert run(1, last_move=1 if store.disk is None and name == "p.zarr" else 0) == 9
    require_new(Folder(f"{store.url}/{name}", store.options), overwrite=False)
    write(store, name, value := 1, overwrite=False)
    for last_move in itertools.count(step=3 if name == "gram" else 1):
        status, old = run(last_move + 2, last_move), value
        value = read(store, name)
        assert value in (old, last_move + 2)
        if status != 9:
            break
    assert (status, value) == (0, last_move + 2)
    assert_tidy(store, name)


@pytest.mark.parametrize("has_workdir", [False, True])
def test_a_job_replaces_unasked_no_model_but_its_own(tmp_path, has_workdir):
    def job(alpha):
        return Job(
            X, y=X[:, 0], alpha=alpha, out=tmp_path / "m", workdir=tmp_path / "w" if has_workdir else None
        )

    def run_around(alpha):
        other = cache(job(alpha).run)
        job(1).run(lambda update: other())

    with pytest.raises(InputError, match="already exists"):
        run_around(2)
    assert load(tmp_path / "m").alpha == 2
    if has_workdir:
        shutil.rmtree(tmp_path / "m")
        run_around(1)


def test_a_writer_that_was_taken_for_dead_publishes_nothing(tmp_path):
    def write_in_silence():
        with whole_file(Folder(tmp_path / "p.csv")) as draft:
            draft.put(b"half")
            (beat,) = (path for path in tmp_path.iterdir() if path.name != draft.name)
            beat.write_text(
                json.dumps({"machine": "other", "pid": 1, "started": 0.0, "time": time.time() - 1e3})
            )
            with whole_file(Folder(tmp_path / "p.csv")) as other:
                other.put(b"whole")
            draft.put(b"rest")

    with pytest.raises(StorageError, match="for dead"):
        write_in_silence()
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"p.csv": "whole"}


@pytest.mark.parametrize("store", ["s3"], indirect=True)
def test_the_parts_of_a_killed_upload_are_dropped(store):
    s3, key = fsspec.filesystem("s3", **store.options), store.url.removeprefix("s3://bucket/")
    stem = ".p.csv.drafts/.bigkrr-draft-0123456789ab"
    beat = {"machine": "other", "pid": 1, "started": 0.0, "time": 0.0}
    s3.pipe_file(f"{store.url}/{stem}.partial", json.dumps(beat).encode())
    s3.call_s3("create_multipart_upload", Bucket="bucket", Key=f"{key}/{stem}.draft.partial")
    write(store, "p.csv", 1)
    assert "Uploads" not in s3.call_s3("list_multipart_uploads", Bucket="bucket", Prefix=key)
    assert_tidy(store, "p.csv")
