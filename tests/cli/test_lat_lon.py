import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import zarr
from click.testing import CliRunner
from numpy.testing import assert_allclose
from scipy.spatial.distance import cdist

from bigkrr import InputError, Job, KernelRidge, Predictor, load
from bigkrr.cli import main
from bigkrr.kernels import Abel, Sphere
from tests import oracle

X, y, Z = oracle.places(120)
TABLE = pd.DataFrame({"lon": X[:, 1], "depth": y**2, "lat": X[:, 0], "y": y})
ABEL = "--lat-lon lat,lon --target y --kernel abel --gamma 0.001 --out model"
FIT = f"fit data.csv {ABEL}"


def bigkrr(line, status=0):
    result = CliRunner().invoke(main, [*line.split(), "--json"], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return json.loads(result.stdout)["error"]["message"] if status else json.loads(result.stdout)


def expected(X=X, y=y):
    c, b = oracle.solve(np.exp(-1e-3 * oracle.chords(X, X)), y, 0.1, fit_intercept=True)
    return np.exp(-1e-3 * oracle.chords(Z, X)) @ c + b


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    TABLE.to_csv("data.csv", index=False)
    pd.DataFrame({"lat": Z[:, 0], "lon": Z[:, 1] % 360}).to_csv("new.csv", index=False)


def test_fit_predict_plan_and_gram():
    assert "Left out, as --features does not name them: depth." in bigkrr(FIT)["notes"]
    assert bigkrr("predict model new.csv --out out.npy")["warnings"] == []
    library = KernelRidge(0.1, kernel=Sphere(Abel(1e-3)), fit_intercept=True).fit(X, y)
    assert load("model").kernel_ == library.kernel_
    assert_allclose(np.load("out.npy"), library.predict(Z), atol=1e-9)
    assert_allclose(Predictor("model").predict({"lon": Z[:, 1], "lat": Z[:, 0]}), expected(), atol=1e-9)
    assert "gamma=0.001" in CliRunner().invoke(main, ["inspect", "model"]).output
    assert bigkrr(f"plan data.csv {ABEL}")["route"] == "dual"
    bigkrr(f"gram data.csv {ABEL}.gram")
    assert_allclose(zarr.open("model.gram")[:], np.exp(-1e-3 * oracle.chords(X, X)), atol=1e-12)


def test_job_files_arrays_and_kernel_objects():
    Path("job.toml").write_text(
        'data="data.csv"\ntarget="y"\nlat_lon=["lat","lon"]\nkernel="abel"\ngamma=1e-3'
    )
    for job in (
        Job.from_file("job.toml"),
        Job(X, y=y, lat_lon="0,1", kernel="abel", gamma=1e-3),
        Job(TABLE[["lat", "lon"]], y=y, lat_lon="lat,lon", kernel=Sphere(Abel(1e-3))),
        Job(TABLE, target="y", lat_lon=("lat", "lon"), features="lon,lat", kernel=Abel(1e-3)),
    ):
        assert_allclose(job.run().predict(Z), expected(), atol=1e-9)
    with pytest.raises(InputError, match="just the latitude and then the longitude"):
        Job(X, y=y, lat_lon="1,0").run()
    with pytest.raises(InputError, match="row 1: -999, but a longitude"):
        Job(np.array([[0, 0], [0, -999.0]]), y=y[:2], lat_lon="0,1").run()
    with pytest.raises(InputError, match="--lat-lon"):  # It would get standardised degrees.
        Job(X, y=y, kernel=2 * Sphere(Abel(1e-3))).run()


def with_features(train, new):
    """The kernel between rows: a place as a point in km, and the others in the places' deviations."""

    def points(table):
        north, east = np.radians(table[["lat", "lon"]].to_numpy().T)
        return 6371 * np.column_stack(
            [np.cos(north) * np.cos(east), np.cos(north) * np.sin(east), np.sin(north)]
        )

    def features(table):
        depth = (table.depth - train.depth.mean()) / train.depth.std(ddof=0)
        return np.column_stack([points(table), km * depth, km * (table.sea == "a"), km * (table.sea == "b")])

    km = float(f"{np.sqrt(points(train).var(axis=0).sum() / 2):.3g}")
    return np.exp(-1e-3 * cdist(features(new), features(train)))


def test_further_features_beside_a_periodic_longitude():
    train = TABLE.assign(sea=["a", "b", "b"] * 40)
    new = train[:30].assign(lat=0.9 * train.lat, lon=train.lon + 361, depth=train.depth + 0.1)
    train.to_csv("data.csv", index=False)
    assert bigkrr(f"{FIT} --features depth,sea,lon")["warnings"] == []
    c, b = oracle.solve(with_features(train, train), y, 0.1, fit_intercept=True)
    assert_allclose(Predictor("model").predict(new), with_features(train, new) @ c + b, atol=1e-8)
    bigkrr("fit data.csv --target y --warm-start model --out again")
    assert_allclose(load("again").predict(new), load("model").predict(new), atol=1e-5)
    for column, name in enumerate(["lat", "lon", "depth"]):
        above, below = (load("model").predict(new.assign(**{name: new[name] + h})) for h in (1e-5, -1e-5))
        assert_allclose(load("model").predict_gradient(new)[:, column], (above - below) / 2e-5, atol=1e-5)
    assert "one to three columns" in bigkrr(f"{FIT}2 --features depth --gram tree", 2)


@pytest.mark.parametrize("command", ["tune --cv 3", "auto --split blocks"])
def test_searches_with_further_features(command):
    random = np.random.default_rng(0)
    table = TABLE.assign(depth=random.uniform(0, 1e-3, 120))
    table.assign(y=y + 3e3 * table.depth).to_csv("data.csv", index=False)
    bigkrr(f"{command} data.csv --lat-lon lat,lon --features depth --target y --kernel rbf --out model")
    new = table.assign(depth=table.depth.to_numpy()[::-1])
    predicted = load("model").predict(new)
    assert np.std(predicted - y - 3e3 * new.depth) < 0.7 * np.std(3e3 * new.depth)
    assert_allclose(load("model").predict(new.assign(lon=new.lon - 360)), predicted, atol=1e-7)


def test_a_learnt_kernel_gives_each_feature_a_scale_and_is_learnt_again_for_other_columns():
    table = TABLE.assign(noise=np.random.default_rng(0).normal(size=120), sea=["a", "b"] * 60)
    table.to_csv("data.csv", index=False)
    bigkrr("auto data.csv --lat-lon lat,lon --features noise,sea --target y --kernel rbf --out model")
    scales = dict(zip(load("model").columns_, load("model").scales_, strict=True))
    assert scales["noise"] < 0.2 * scales["lat"]
    table.assign(sea=["a", "b", "c"] * 40).to_csv("data.csv", index=False)
    bigkrr("fit data.csv --target y --kernel ./model --out again")
    assert isinstance(load("again").kernel_, Sphere)
    assert load("again").n_features_in_ == 6
    table.assign(sea=["a", "b", "c"] * 40, lat=table.lat / 2).to_csv("data.csv", index=False)
    bigkrr("auto data.csv --target y --warm-start model --out refreshed")
    before, now = load("model"), load("refreshed")
    assert now.encoding_.km_per_unit != before.encoding_.km_per_unit
    assert_allclose(*(one.kernel_(*[one.encoding_.apply(table)] * 2) for one in (now, before)), atol=1e-9)


def test_a_kernel_that_chooses_its_columns():
    kernel = Sphere(Abel(1e-3)).on(["lat", "lon"]) * Abel(0.5).on("depth")
    model = Job(TABLE, target="y", lat_lon="lat,lon", kernel=kernel).run()
    K = np.exp(-1e-3 * oracle.chords(X, X) - 0.5 * cdist(*[(y**2 / np.std(y**2))[:, None]] * 2))
    c, b = oracle.solve(K, y, 0.1, fit_intercept=True)
    assert_allclose(model.predict(TABLE), K @ c + b, atol=1e-7)


def test_the_tree():
    assert bigkrr(f"{FIT} --gram tree --tol 1e-8")["gram"] == "tree"
    assert_allclose(load("model").predict(Z), expected(), atol=1e-6)


def test_tune():
    found = bigkrr("tune data.csv --lat-lon lat,lon --target y --alphas 0.01,0.1 --cv 3 --out model")
    assert len({one["gamma"] for one in found["cv_results"]["params"]}) > 3
    assert found["best_score"] > 0.9
    best = " ".join(f"--{name} {value}" for name, value in found["best_params"].items())
    bigkrr(f"fit data.csv --lat-lon lat,lon --target y {best} --out again")
    assert isinstance(load("model").kernel_, Sphere)
    assert_allclose(load("model").predict(Z), load("again").predict(Z), atol=1e-5)


@pytest.mark.parametrize(
    ("column", "cell", "words"),
    [
        ("lat", "", "is empty"),
        ("lat", 91, "a latitude lies between -90 and 90"),
        ("lon", -999, "a longitude lies between"),
    ],
)
def test_a_bad_coordinate_is_refused_or_dropped(column, cell, words):
    table = TABLE.astype(object)
    table.loc[5, column] = cell
    table.to_csv("data.csv", index=False)
    for line in (FIT, f"{FIT} --missing error"):
        assert f'line 7: column "{column}"' in (message := bigkrr(line, 2))
        assert words in message
    assert len(bigkrr(f"{FIT} --missing drop")["warnings"]) == (cell != "")  # The columns may be swapped.
    assert_allclose(load("model").predict(Z), expected(np.delete(X, 5, 0), np.delete(y, 5)), atol=1e-9)
    assert f'line 7: column "{column}"' in bigkrr("predict model data.csv --out out.npy", 2)
    with pytest.raises(InputError, match=words):
        Predictor("model").predict({"lat": 0.0, "lon": 0.0} | {column: cell})


def test_compass_letters_are_not_dropped():
    TABLE.assign(lat=[f"{abs(value):.3f} S" for value in X[:, 0]]).to_csv("data.csv", index=False)
    assert 'line 2: column "lat"' in bigkrr(FIT, 2)


def test_range_warnings_go_round_the_globe():
    """The places lie along one parallel, whose constant column must stay."""
    region = pd.DataFrame({"lat": 40.0, "lon": np.arange(-110, -90), "y": y[:20]})
    region.to_csv("data.csv", index=False)
    assert bigkrr(FIT)["warnings"] == []
    for shift, n_warnings in ((360, 0), (-360, 0), (180, 1)):
        region.assign(lon=region.lon + shift).to_csv("new.csv", index=False)
        assert len(bigkrr("predict model new.csv --out out.npy --overwrite")["warnings"]) == n_warnings


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--categorical depth", "Name it in --features too"),
        ("--drop lon", '"lon" is in --lat-lon'),
        ("--lat-lon lon,lat", "the latitude comes first"),
        ("--lat-lon lat", "two columns"),
        ("--lat-lon lat,LAT", "twice"),
        ("--lat-lon lat,east", 'no column "east"'),
        ("--kernel laplacian", "rbf, abel or matern"),
        ("--gamma 1,2", "gamma must be one number"),
    ],
)
def test_refusals(flags, words):
    assert words in bigkrr(f"{FIT} {flags}", 2)
