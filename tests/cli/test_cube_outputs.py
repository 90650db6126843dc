"""`predict` and `score` on a cube."""

import tracemalloc
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xarray as xr
import zarr
from numpy.testing import assert_allclose, assert_array_equal

from bigkrr import load
from tests.budgets import MB, tight_limit
from tests.cli.running import bigkrr

DIMS = ("time", "y", "x")
FIT = "fit cube.nc --target heat --lat-lon lat,lon --holdout 0.3 --split blocks --out model"


def make_cube():
    """A curvilinear grid with a calendar of 360 days, bounds and a projection. Some cells are off the Earth."""
    north, east = np.meshgrid(np.linspace(-50, 50, 6), np.linspace(21, 379, 7), indexing="ij")
    heat = np.arange(4)[:, None, None] / 3 + np.cos(np.radians(north)) + np.sin(np.radians(east))
    north[0, :2] = north[-1, -1] = np.nan
    heat[(np.random.default_rng(0).random(heat.shape) < 0.2) | np.isnan(north)] = np.nan
    time = {"units": "days since 2001-01-01", "calendar": "360_day", "bounds": "time_bounds"}
    return xr.Dataset(
        {
            "heat": (DIMS, heat, {"units": "K", "grid_mapping": "crs"}),
            "kind": (DIMS, np.where(np.isnan(heat), "", np.where(heat > 1, "hot/dry", "very cold"))),
            "time_bounds": (("time", "end"), 30 * np.arange(4)[:, None] + [0, 30]),
            "crs": ((), 0, {"grid_mapping_name": "geostationary"}),
        },
        {
            "time": ("time", 15 + 30 * np.arange(4), time),
            "lat": (DIMS[1:], north, {"units": "degrees_north"}),
            "lon": (DIMS[1:], east, {"units": "degrees_east"}),
        },
    )


CUBE = make_cube()
PLACED = np.broadcast_to(CUBE.lat.notnull(), CUBE.heat.shape)
ROWS = CUBE.fillna({"heat": 0}).assign_coords(lat=CUBE.lat.fillna(0))


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    CUBE.to_netcdf("cube.nc")


@pytest.mark.parametrize("out", ["filled.nc", "filled.zarr"])
def test_predictions_and_bounds_on_the_grid(out):
    bigkrr(FIT)
    assert bigkrr(f"predict model cube.nc --interval 0.8 --keep heat --out {out} --json")["warnings"] == []
    filled, given, model = xr.load_dataset(out), xr.load_dataset("cube.nc"), load("model")
    for name in ("heat", "time_bounds", "crs"):
        xr.testing.assert_identical(filled[name], given[name])
    expected = np.column_stack([model.predict(ROWS), model.predict_interval(ROWS, 0.8)])
    for end, values in zip(("pred", "low", "high"), expected.T, strict=True):
        own = filled[f"heat_{end}"]
        assert (own.dims, own.attrs) == (DIMS, {"units": "K", "grid_mapping": "crs"})
        assert_allclose(own, np.where(PLACED, values.reshape(PLACED.shape), np.nan), atol=1e-9)
    assert "already exists" in bigkrr(f"predict model cube.nc --out {out}", 2)
    CUBE.drop_vars("heat").isel(time=[1]).to_netcdf("new.nc")
    bigkrr(f"predict model new.nc --out {out} --overwrite")
    again = xr.load_dataset(out)
    assert "heat_low" not in again
    assert again.heat_pred.units == "K"
    assert_allclose(again.heat_pred, filled.heat_pred[[1]])


def test_score_and_tables():
    bigkrr(FIT)
    predicted = load("model").predict(ROWS).reshape(PLACED.shape)
    scores = bigkrr("score model cube.nc --json")
    assert scores["n_samples"] == CUBE.heat.count()
    assert scores["rmse"] == pytest.approx(np.sqrt(np.nanmean((predicted - CUBE.heat) ** 2)))
    for out, read in (("p.parquet", pd.read_parquet), ("p.csv", pd.read_csv)):
        bigkrr(f"predict model cube.nc --out {out}")
        assert list(read(out)) == ["time", "lat", "lon", "heat_pred"]
        assert_allclose(read(out).heat_pred, predicted[PLACED])
        assert_allclose(read(out).lon, np.broadcast_to(CUBE.lon, PLACED.shape)[PLACED])
    assert "would lose" in bigkrr("predict model cube.nc --out p.npy", 2)
    assert "is no cube" in bigkrr("predict model p.parquet --out p.nc", 2)


def test_classes():
    CUBE.assign(
        kind=CUBE.kind.where(CUBE.heat.notnull(), "very cold"), code=7 + 2 * (CUBE.heat > 1)
    ).to_netcdf("cube.nc")
    for target in ("kind", "code"):
        bigkrr(f"fit cube.nc --target {target} --drop lat --loss logistic --out {target}")
        bigkrr(f"predict {target} cube.nc --proba --out {target}.zarr")
    kind, code = xr.load_dataset("kind.zarr"), xr.load_dataset("code.zarr")
    assert kind.kind_pred.flag_meanings == "hot/dry very_cold"
    assert_array_equal(kind.kind_pred, kind["kind_proba_hot%2Fdry"] < 0.5)
    assert_array_equal(code.code_pred, 9 - 2 * kind.kind_pred)


@pytest.mark.parametrize("out", ["filled.nc", "filled.zarr"])
def test_a_failure_leaves_the_earlier_cube(out):
    bigkrr(FIT)
    bigkrr(f"predict model cube.nc --out {out}")
    before = xr.load_dataset(out)
    CUBE.assign_coords(lat=CUBE.lat.fillna(91)).to_netcdf("cube.nc")
    assert "at time[0], y[0], x[0]" in bigkrr(f"predict model cube.nc --out {out} --overwrite", 2)
    xr.testing.assert_identical(xr.load_dataset(out), before)
    assert sorted(path.name for path in Path().iterdir()) == ["cube.nc", out, "model"]


@pytest.mark.filterwarnings("ignore:Consolidated metadata")
def test_only_predictions_are_replaced():
    bigkrr(FIT)
    CUBE[["heat"]].to_zarr("mine.zarr")
    bigkrr("predict model cube.nc --out added.zarr")
    zarr.open_group("added.zarr").create_array("mine", data=np.ones(3))
    for out in ("mine.zarr", "added.zarr"):
        assert "left as it is" in bigkrr(f"predict model cube.nc --out {out} --overwrite", 2)


@pytest.mark.slow
def test_a_cube_is_never_held_whole():
    """Its values take 128 MB, and so do its predictions."""
    axes = {"time": np.arange(16.0), "y": np.arange(1000.0), "x": np.arange(1000.0)}
    plane = xr.Dataset(coords=axes).chunk()
    heat = plane.time.chunk(1) + plane.y / 100 - plane.x / 50
    xr.Dataset({"heat": heat.where((plane.x % 50 == 0) & (plane.y < 900))}).to_netcdf("large.nc")
    tracemalloc.start()
    try:
        limit = f"--memory-limit {tight_limit()}"
        bigkrr(f"fit large.nc --target heat --kernel linear --alpha 1e-6 --out model {limit}")
        bigkrr(f"predict model large.nc --out filled.nc {limit}")
        assert tracemalloc.get_traced_memory()[1] < 100 * MB
    finally:
        tracemalloc.stop()
    with xr.open_dataset("filled.nc") as filled:
        assert_allclose(filled.heat_pred[:, ::37, ::41], heat[:, ::37, ::41], atol=1e-6)
