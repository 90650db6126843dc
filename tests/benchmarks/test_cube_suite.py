"""The suite of cubes at its tiny size, on a synthetic stand-in for the real file."""

import json

import numpy as np
import xarray as xr

from benchmarks.__main__ import main


def test_cubes(tmp_path):
    axes = {"TIME": np.arange(12.0), "COADSY": np.arange(-89.0, 90, 2), "COADSX": np.arange(21.0, 380, 2)}
    cube = xr.Dataset(coords=axes)
    noise = np.random.default_rng(0).normal(0, 0.1, (12, 90, 180))
    heat = np.sin(cube.TIME / 2) + np.cos(np.radians(cube.COADSY)) * (9 + np.sin(np.radians(cube.COADSX)))
    cube.assign(SST=heat + noise).to_netcdf(tmp_path / "cube.nc")
    flags = ["--size", "tiny", "--one-process", "--only", "monthly", "--file", tmp_path / "cube.nc"]
    assert main(["cubes", *map(str, flags), "--out", str(tmp_path)]) == 0
    results = json.loads((tmp_path / "cubes-tiny-monthly.json").read_text())
    _, ours, theirs = results["runs"]
    error, coverage = (check["value"] for check in results["checks"])
    assert 0.05 < ours["test_rmse"] < 0.2
    assert error == ours["test_rmse"] / theirs["test_rmse"]
    assert 0.8 < coverage <= 1
