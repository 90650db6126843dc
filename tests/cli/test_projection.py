import json

import numpy as np
import pytest
from click.testing import CliRunner

from bigkrr.cli import main


def plan(arguments):
    result = CliRunner().invoke(main, ["plan", *arguments.split(), "--json"])
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


def test_a_cluster_that_is_only_described():
    small, large = (plan(f"--rows 1e7 --columns 8 --workers {count} --cores 16") for count in (4, 64))
    assert (large["n_samples"], large["threads"], large["is_projection"]) == (10**7, 1024, True)
    assert large["seconds"] < small["seconds"] / 3
    starved = plan("--rows 10,000,000 --columns 8 --workers 64 --cores 16 --bandwidth 10Mbit")
    assert starved["limited_by"] == "traffic through the driver"


def test_regions_without_a_work_directory_wait_for_the_driver(tmp_path):
    sizes = "--rows 1e8 --columns 8 --kernel abel --route regions --workers 64 --cores 16"
    passed_on, shared = plan(sizes), plan(f"{sizes} --workdir {tmp_path}")
    assert passed_on["limited_by"] == "the driver"
    assert passed_on["seconds"] > shared["seconds"] + 100


def test_the_serial_share_bounds_what_more_workers_gain():
    large = plan("--rows 1e9 --columns 20 --route centres --n-centres 500 --workers 64 --cores 16")
    assert large["limited_by"] == "the driver"


def test_more_rows_like_these(tmp_path):
    np.savez(tmp_path / "few.npz", X=np.random.default_rng(0).random((300, 3)), y=np.arange(300))
    assert plan(f"{tmp_path}/few.npz")["solver"] == "direct"
    assert plan(f"{tmp_path}/few.npz --rows 200000")["solver"] == "cg"
    assert plan(f"{tmp_path}/few.npz --rows 200000 --kernel linear")["route"] == "primal"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "either DATA, or --rows and --columns"),
        ("--columns 3", "either DATA"),
        ("--rows 0.5 --columns 3", "whole number"),
        ("--rows 1e9 --columns 3 --cores 1 --memory-limit 2GB", "memory_limit"),
        ("absent.csv --rows 1e15", "at most 1,000,000,000,000 rows"),
        ("--rows 1e12 --columns 8", "memory_limit"),
        ("--rows 1e6 --columns 3 --workers 1000000000", "at most 100,000 workers"),
        ("--rows 1e6 --columns 3 --cores 1e9", "at most 4,096 cores"),
        ("--rows 1e6 --columns 1e9", "the limit is"),
        ("absent.csv --workers 1000000000", "has memory for at most"),
        ("--rows 1e6 --columns 3 --bandwidth fast", "bandwidth must be a size"),
    ],
)
def test_refusals(arguments, message):
    result = CliRunner().invoke(main, ["plan", *arguments.split()])
    assert result.exit_code == 2
    assert message in result.output
