"""NetCDF files, xarray's zarr stores and datasets as DATA. xarray's own flattening is the oracle."""

import gzip
import shutil
import warnings

import fsspec
import netCDF4
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from bigkrr import InputError, Job, Predictor
from bigkrr.data.tables.cube import Slabs, shape_of
from tests.reading import fitted, rows_read

pytestmark = pytest.mark.filterwarnings("ignore:Consolidated metadata")

DIMS = ("time", "lat", "lon")
PACKED = {"dtype": "int16", "scale_factor": 0.01, "add_offset": 5.0, "_FillValue": -999}


def make_cube(shape=(3, 4, 5)):
    random = np.random.default_rng(0)
    heat = np.where(random.random(shape) < 0.2, np.nan, random.normal(size=shape).round(2))
    return xr.Dataset(
        {
            "heat": (DIMS, heat, {"units": "K"}),
            "height": (("lon", "lat"), random.normal(size=shape[:0:-1]), {"units": "m"}),
            "wind": (DIMS, random.normal(size=shape)),
        },
        {
            "time": pd.date_range("2020-01-01", periods=shape[0]),
            "lat": np.linspace(60, -60, shape[1]),
            "lon": np.linspace(21, 379, shape[2]),
        },
    )


CUBE = make_cube()


def flat(cube, columns, dims=DIMS):
    """The cells that have a target, with times in seconds."""
    table = cube.to_dataframe(dims).reset_index().dropna(subset="heat")
    if "time" in columns:
        table["time"] = (table.time - pd.Timestamp(0)).dt.total_seconds()
    return table[list(columns)].to_numpy(float)


def assert_reads(data, cube=CUBE, columns=DIMS, dims=DIMS, **options):
    """The rows, and through a fit that interpolates, the targets."""
    model = fitted(data, target="heat", gamma=1e6, alpha=1e-9, intercept=False, **options)
    assert model.encoding_.names == tuple(columns)
    assert_allclose(model.X_fit_, flat(cube, columns, dims), rtol=1e-12)
    assert_allclose(model.dual_coef_, flat(cube, ["heat"], dims)[:, 0], atol=1e-5)


def packed_gzip(cube, path):
    cube.to_netcdf(path)
    path.write_bytes(gzip.compress(path.read_bytes()))


WRITERS = {
    "NetCDF-4": lambda cube, path: cube.to_netcdf(path),
    "classic": lambda cube, path: cube.to_netcdf(path, engine="scipy"),
    "packed": lambda cube, path: cube.to_netcdf(path, encoding={"heat": PACKED}),
    "missing_value": lambda cube, path: cube.to_netcdf(
        path, encoding={"heat": {"missing_value": -1e34, "_FillValue": None}}
    ),
    "chunks": lambda cube, path: cube.to_netcdf(
        path, encoding={"heat": {"chunksizes": (2, 3, 2), "zlib": True}}
    ),
    "gzip": packed_gzip,
    "zarr 2": lambda cube, path: cube.to_zarr(path, zarr_format=2, encoding={"heat": PACKED}),
    "zarr 3": lambda cube, path: cube.chunk(time=2, lon=2).to_zarr(path, encoding={"heat": PACKED}),
}


@pytest.mark.parametrize("writer", WRITERS)
def test_files(tmp_path, writer):
    WRITERS[writer](CUBE, tmp_path / "cube")
    assert_reads(tmp_path / "cube", columns=[*DIMS, "height", "wind"], features="height,wind")


def test_datasets_lazy_undecoded_or_remote(tmp_path):
    CUBE.to_netcdf(path := tmp_path / "cube.nc", encoding={"heat": PACKED})
    fsspec.filesystem("memory").put_file(str(path), url := f"memory://{tmp_path.name}/cube.nc")
    for data in (CUBE, CUBE.chunk(lat=3), xr.load_dataset(path, decode_cf=False), url):
        assert_reads(data)
    CUBE.to_netcdf(path)  # No handle is left open.


def test_coordinates_are_features_and_variables_have_to_be_named():
    notes = fitted(CUBE, target="heat", lat_lon="lat,lon").encoding_.notes
    assert "Left out, as --features does not name them: height, wind." in notes
    assert_reads(CUBE, columns=["lat", "lon", "time"], lat_lon="lat,lon")
    two = CUBE.isel(time=[0])
    assert_reads(two, two, ["lat", "lon", "wind"], features="wind", drop="time")
    assert_reads(CUBE.isel(time=0), two, ["lat", "lon"])


def test_a_folder_of_cubes(tmp_path):
    for day in range(3):
        CUBE.isel(time=day).to_netcdf(tmp_path / f"day-{day}.nc")
    assert_reads(tmp_path, columns=["lat", "lon", "time"])
    CUBE.assign(heat=CUBE.heat.assign_attrs(units="degC")).isel(time=2).to_netcdf(tmp_path / "day-2.nc")
    with pytest.warns(UserWarning, match=r'day-2\.nc: "heat" is in degC'):
        fitted(tmp_path, target="heat")


def test_a_split_in_time_holds_out_the_last_days_in_any_layout():
    turned = CUBE.fillna(0).transpose("lat", "lon", "time")
    model = fitted(turned, target="heat", split="time", holdout=1 / 3, drop="lat")
    assert len(np.unique(model.X_fit_[:, model.encoding_.names.index("time")])) == 2


@pytest.mark.parametrize(
    ("units", "calendar", "numbers", "dates"),
    [
        (
            "hour since 0000-01-01 00:00:00",
            None,
            [6, 24, 1440],
            ["0000-01-01T06", "0000-01-02", "0000-03-01"],
        ),
        ("days since 2001-01-01", "noleap", [0.5, 59, 365], ["2001-01-01T12", "2001-03-01", "2002-01-01"]),
        ("days since 2001-01-01", "360_day", [0, 359, 360], ["2001-01-01", "2001-12-30", "2002-01-01"]),
        ("days since 2500-01-01", "standard", [0, 1, 365], ["2500-01-01", "2500-01-02", "2501-01-01"]),
    ],
)
def test_calendars(tmp_path, units, calendar, numbers, dates):
    attributes = {"units": units} | ({"calendar": calendar} if calendar else {})
    cube = CUBE.assign_coords(time=("time", numbers, attributes))
    cube.to_netcdf(tmp_path / "cube.nc")
    for data in [tmp_path / "cube.nc", *([xr.decode_cf(cube)] if calendar in ("noleap", "360_day") else [])]:
        seconds = np.unique(rows_read(data, target="heat")[:, 0])
        assert_array_equal(seconds, np.array(dates, "datetime64[s]").astype(int))


def test_numbers_that_are_counted_otherwise_than_at_fit():
    def counted(units):
        return CUBE.assign_coords(time=("time", [0, 1, 2], {"units": units}))

    model = fitted(counted("months since 1960-01-01"), target="heat", features="height")
    assert_array_equal(np.unique(model.X_fit_[:, 0]), [0, 1, 2])
    with pytest.raises(InputError, match="training rows are in months since 1960"):
        model.predict(counted("months since 1980-01-01"))
    with pytest.warns(UserWarning, match='"height" is in ft, but the training rows are in m'):
        model.predict(counted("months since 1960-01-01").assign(height=CUBE.height.assign_attrs(units="ft")))
    bare = CUBE.drop_vars("lon")
    assert_reads(bare, bare.assign_coords(lon=range(5)))
    with pytest.raises(InputError, match="positions among 3, but the training rows are in positions among 5"):
        fitted(bare, target="heat").predict(bare.isel(lon=slice(2, None)))


@pytest.mark.parametrize(
    ("valid", "encoding"),
    [({"valid_range": np.int16([-600, -400])}, PACKED), ({"valid_min": -1.0, "valid_max": 1.0}, {})],
)
def test_a_value_outside_the_valid_range_is_missing(tmp_path, valid, encoding):
    cube = CUBE.assign(heat=CUBE.heat.where(CUBE.lon > 21, 1.0).assign_attrs(valid))
    cube.to_netcdf(tmp_path / "cube.nc", encoding={"heat": encoding})
    assert_reads(tmp_path / "cube.nc", cube.where(abs(cube.heat) <= 1))


def test_cells_that_were_never_written_are_not_taken_for_values(tmp_path):
    with netCDF4.Dataset(tmp_path / "cube.nc", "w") as file:
        file.createDimension("x", 40)
        file.createVariable("heat", "f4", "x")[:30] = np.sin(np.arange(30))
    with pytest.raises(InputError, match=r"at x\[30\].*9\.96"):
        fitted(tmp_path / "cube.nc", target="heat")


def test_a_curvilinear_grid_and_stations():
    north, east = np.meshgrid(CUBE.lat, CUBE.lon, indexing="ij")
    curved = CUBE.rename(lat="j", lon="i").assign(lat=(("j", "i"), north + east / 99), lon=(("j", "i"), east))
    for cube in (curved, curved.set_coords(["lat", "lon"]).drop_vars(["i", "j"])):
        assert_reads(cube, cube, ["lat", "lon", "time"], ("time", "j", "i"), lat_lon="lat,lon")
    stations = CUBE.stack(station=["lat", "lon"])
    assert_reads(stations)


def test_a_model_takes_a_dataset_and_predicts_every_cell(tmp_path):
    model = Job(CUBE, target="heat", lat_lon="lat,lon", features="height", out=tmp_path / "model").run()
    expected = model.predict(CUBE.to_dataframe(DIMS).reset_index())
    with warnings.catch_warnings(action="error"):
        for rows in (CUBE, CUBE.chunk(lon=2), CUBE[["height", "time"]]):
            assert_allclose(model.predict(rows), expected)
            assert_allclose(Predictor(tmp_path / "model").predict(rows), expected)
    assert_allclose(model.predict(CUBE.isel(time=1)), expected[20:40])
    assert_allclose(model.predict(CUBE.transpose(*DIMS[::-1])), expected.reshape(3, 4, 5).T.ravel())


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"target": "height", "features": "wind"}, '"wind" has the dimensions'),
        ({"target": "heat,height"}, "differ in their dimensions"),
        ({"target": "haet"}, 'no column "haet".*heat'),
        ({}, "Name the column"),
        (
            {"target": "heat", "lat_lon": "lon,lat"},
            r'at time\[0\], lat\[0\], lon\[1\]: column "lon" holds "110.5"',
        ),
    ],
)
def test_refusals(options, words):
    with pytest.raises(InputError, match=words):
        fitted(CUBE, **options)


def test_damaged_cubes(tmp_path):
    cube = make_cube((6, 20, 30))
    for name, engine in (("new.nc", "netcdf4"), ("classic.nc", "scipy")):
        cube.to_netcdf(path := tmp_path / name, engine=engine)
        path.write_bytes(path.read_bytes()[:-9000])
        with pytest.raises(InputError, match=f"{name} is damaged"):
            fitted(path, target="heat", features="wind", max_rows=9)
    cube.chunk(time=2).to_zarr(tmp_path / "cube", encoding={"heat": PACKED})
    shutil.rmtree(tmp_path / "cube/heat/c/1")
    with pytest.raises(InputError, match="lacks 1 of its 3 chunks"):
        fitted(tmp_path / "cube", target="heat")


def test_many_slabs_in_pieces(tmp_path, where):
    """One slab has no rows at all."""
    cube = make_cube((6, 300, 400))
    cube["heat"] = (cube.wind + cube.lat / 50).where(cube.heat.notnull() & (cube.time.dt.day > 2))
    cube.to_netcdf(tmp_path / "cube.nc")
    cube.chunk(time=1, lat=70).to_zarr(tmp_path / "cube.zarr")
    for name in ("cube.nc", "cube.zarr"):
        options = {"kernel": "linear", "features": "wind", "alpha": 1e-6, "client": where}
        model = Job(tmp_path / name, target="heat", **options).run()
        assert model.report_.n_samples == cube.heat.count()
        assert_allclose(
            model.predict(cube[["wind"]].thin(lon=40)),
            (cube.wind + cube.lat / 50)[..., ::40].values.ravel(),
            atol=1e-6,
        )


@given(st.lists(st.integers(1, 5), min_size=1, max_size=4), st.integers(1, 200), st.integers(1, 4))
def test_slabs_are_consecutive_and_bounded(shape, most, chunk):
    cells = np.arange(np.prod(shape)).reshape(shape)
    slabs = Slabs.of(tuple(shape), most, dict.fromkeys(range(len(shape)), chunk))
    assert_array_equal(np.concatenate([cells[box].ravel() for box in slabs]), cells.ravel())
    assert all(np.prod(shape_of(box)) <= most and slabs.first_cell(box) == cells[box].min() for box in slabs)
    assert list(map(sum, slabs.lengths)) == shape
