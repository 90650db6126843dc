"""What the commands say, and what they refuse before any work."""

import json
import re
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
import zarr
from click.testing import CliRunner

from bigkrr import InputError, Job
from bigkrr.cli import main
from tests import oracle

X, y, _ = oracle.sample(40)
FIT = "fit in/data.csv --target y"
TUNE = "tune in/data.csv --target y --kernel rbf --gamma 1 --alpha 1"


def bigkrr(line, status=0):
    result = CliRunner().invoke(main, line.split() if isinstance(line, str) else line, catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("in").mkdir()
    pd.DataFrame({"id": range(40), "u": X[:, 0], "y": y}).to_csv("in/data.csv", index=False)


@pytest.mark.parametrize(
    ("line", "kind", "cause", "status"),
    [
        ("fit absent.csv --target y --out m", "InputError", "absent.csv", 2),
        (FIT, "UsageError", "--out", 2),
        (f"{FIT} --out m --colour", "UsageError", "--colour", 2),
        ("fitt", "UsageError", "fitt", 2),
        (f"{TUNE} --out m --plot p.gif", "InputError", "--plot", 2),
        (f"{FIT} --out m --solver cg --rank 0 --max-iter 1", "ConvergenceError", "tol", 1),
    ],
)
def test_an_error_is_json_too(line, kind, cause, status):
    result = bigkrr(f"{line} --json", status)
    error = json.loads(result.stdout)["error"]
    assert error["type"] == kind
    assert cause in error["message"]
    assert cause in result.stderr


def test_json_has_the_warnings_of_its_own_run():
    pd.read_csv("in/data.csv").assign(town=["Oslo", "oslo", "Bergen", "Bergen"] * 10).to_csv(
        "in/data.csv", index=False
    )
    (warning,) = json.loads(bigkrr(f"{FIT} --out m --json").stdout)["warnings"]
    assert "count as one level" in warning
    assert json.loads(bigkrr("inspect m --json").stdout)["warnings"] == []


@pytest.mark.parametrize(
    "line",
    [
        f"{FIT} --out m --workdir m/work",
        f"{FIT} --out m --workdir ./m/",
        f"{FIT} --out w/runs --workdir w",
        f"{TUNE} --out m --plot m/curves.png",
        f"{TUNE} --out m.png --plot m.png",
        f"{TUNE} --out m --workdir w.png --plot w.png",
        "fit in/** --target y --out m --workdir link/work",
        "fit X.npy --y m/y.zarr --out m",
        "predict model in/*.csv --out link/data.csv --overwrite",
        "predict model in --out in/data.csv --overwrite",
    ],
)
def test_places_that_overlap_are_refused_before_any_work(line):
    Path("link").symlink_to("in")
    before = sorted(Path().rglob("*"))
    assert "Choose another path for --" in bigkrr(line, 2).stderr
    assert sorted(Path().rglob("*")) == before


def test_urls_overlap_as_paths_do():
    with pytest.raises(InputError, match="would hold --workdir"):
        Job(X, y=y, out="memory://b/m/", workdir="memory://b/m/work").run()


def test_outputs_within_an_input_that_are_not_read_as_data():
    bigkrr("fit in --target y --drop id --out in/model.zarr")
    for _ in range(2):
        line = "fit in --target y --drop id --out m --workdir in/.work --overwrite --json"
        said = json.loads(bigkrr(line).stdout)
        assert said["n_samples"] == 40
        assert not any(".work" in warning for warning in said["warnings"])
    bigkrr("predict m in --out in/p.csv")
    assert len(pd.read_csv("in/p.csv")) == 40
    assert "lies within" in bigkrr("predict m in --out in/p.csv --overwrite", 2).stderr
    zarr.open_group("s.zarr").create_array("X", data=X)
    Job(X, y=y, out="of-array").run()
    for _ in range(2):
        bigkrr("predict of-array s.zarr --out s.zarr/pred.zarr --overwrite")
    assert zarr.open_array("s.zarr/pred.zarr").shape == (40,)


def test_an_input_at_a_url_is_not_overwritten(tmp_path):
    folder = f"memory://{tmp_path.name}"
    pd.read_csv("in/data.csv").to_csv(f"{folder}/data.csv", index=False)
    bigkrr(f"{FIT} --out m")
    line = f'predict m {folder} --out {folder}/data.csv --overwrite --storage-options {{"a":1}}'
    assert "lies within" in bigkrr(line, 2).stderr


def test_places_side_by_side_or_in_the_work_directory_are_apart():
    bigkrr("fit in/*.csv --target y --out in/m --workdir in/m-work")
    bigkrr(f"{TUNE} --out y/m --workdir y --plot y/curves.svg")


@pytest.mark.parametrize("place", ["in/data.csv/p.png", f"{'x' * 300}/p.png"])
def test_a_plot_that_cannot_be_written_is_refused_before_any_work(place):
    result = CliRunner().invoke(main, f"{TUNE} --out m --plot {place}".split(), catch_exceptions=False)
    assert result.stderr.startswith("Error: ")
    assert not Path("m").exists()


def test_inspect_shows_what_counts_in_six_digits():
    bigkrr(f"{FIT} --out gaussian")
    bigkrr(f"{FIT} --out cubic --kernel poly")
    gaussian, cubic = (bigkrr(f"inspect {name}").stdout for name in ("gaussian", "cubic"))
    assert ("gamma=" in gaussian, "degree=" in gaussian, "coef0=" in gaussian) == (True, False, False)
    assert "degree=3, coef0=1," in cubic
    assert not re.search(r"[1-9]\d{6}", gaussian)


def test_help_has_every_flag_in_short_sections():
    for name, command in main.commands.items():
        text = bigkrr(f"{name} --help").stdout.partition("Options:")[2]
        sections = [re.findall(r"^  (?:-h, )?(--[\w-]+)", part, re.MULTILINE) for part in text.split("\n\n")]
        assert max(map(len, sections)) <= 15
        assert sum(map(len, sections)) == 1 + sum(flag.opts[0].startswith("--") for flag in command.params)


@pytest.mark.parametrize("labels", [None, ["$\\a\x02$", "b\uffff-->"]])
def test_any_name_or_label_makes_a_valid_svg(labels):
    name = "cost\x01 $^$ <&"
    target = y if labels is None else np.array(labels)[(y > np.median(y)).astype(int)]
    pd.DataFrame({"u": X[:, 0], name: target}).to_parquet("odd.parquet")
    bigkrr(["fit", "odd.parquet", "--target", name, "--out", "m"])
    bigkrr("score m odd.parquet --plot p.svg")
    assert ElementTree.parse("p.svg").getroot().tag.endswith("svg")
    assert "cost\\x01 $^$" in Path("p.svg").read_text()
