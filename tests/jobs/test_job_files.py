from pathlib import Path

import pytest

from bigkrr import InputError, Job
from bigkrr.jobs.job_files import read_job_file

ROOT = Path(__file__).parents[2]


def read(folder, text, encoding="utf-8"):
    (folder / "job.toml").write_text(text, encoding)
    return read_job_file(folder / "job.toml")


def test_paths_are_relative_to_the_file_and_names_stay_names(tmp_path):
    (tmp_path / "y.npy").touch()
    text = (
        'data = ["a/*.csv", "/b.csv", "s3://c/d"]\ny = "y.npy"\nweight = "w.kg"\nout = "m"\nworkdir = "~/w"'
    )
    assert read(tmp_path, text) == {
        "data": [f"{tmp_path}/a/*.csv", "/b.csv", "s3://c/d"],
        "y": f"{tmp_path}/y.npy",
        "weight": "w.kg",
        "out": f"{tmp_path}/m",
        "workdir": f"{Path.home()}/w",
    }


def test_keys_may_be_spelled_as_flags_and_the_file_may_come_from_notepad(tmp_path):
    read(tmp_path, 'version = 1\r\nData = "a.csv"\r\ntile-size = 5\r\nno-intercept = true', "utf-8-sig")
    job = Job.from_file(tmp_path / "job.toml", alpha=2)
    assert [job.settings[name] for name in ("tile_size", "intercept", "alpha")] == [5, False, 2]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('data = "a"\nalhpa = 1', 'no key "alhpa". Did you mean "alpha"'),
        ('dta = "a"', 'Did you mean "data"'),
        ('[job]\ndata = "a"', "Put its keys at the top"),
        ('data = "a"\n[storage_options]\nanon = true\nout = "m"', '"out" stands below'),
        ('data = "a"\nmax_iter = 1\nmax-iter = 2', "given twice"),
        ('data = "a"\nrank = "many"', "rank must be a whole number"),
        ('target = "y"', '"data" must be a path'),
        ("data = [1]", '"data" must be a path'),
        ("data = a.csv", "not valid TOML.*line 1"),
        ("version = 2\nfuture = 1", "version is 2.*Upgrade"),
        ('version = "1"', "version must be a whole number"),
    ],
)
def test_a_mistake_is_named_with_its_file(tmp_path, text, message):
    with pytest.raises(InputError, match=rf"job\.toml.*{message}"):
        read(tmp_path, text)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(InputError, match=r"absent\.toml: No such file"):
        read_job_file(tmp_path / "absent.toml")


def test_each_recipe_has_a_valid_job():
    files = list(ROOT.glob("cluster/*/job.toml"))
    assert len(files) == 5
    assert all({"data", "workdir", "out"} <= read_job_file(path).keys() for path in files)


def test_a_plot_and_a_model_in_a_list_of_kernels_are_paths_too(tmp_path):
    keys = read(tmp_path, 'command = "tune"\ndata = "a.csv"\nkernel = ["./old"]\nplot = "curves.png"')
    assert (keys["kernel"], keys["plot"]) == ([f"{tmp_path}/old"], f"{tmp_path}/curves.png")
