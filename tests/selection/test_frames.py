"""Every frame is encoded alike, and every kernel sees the units that it is defined in."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose

from bigkrr import AutoJob, AutoKernelRidge, InputError, Job, KernelRidge, TuningJob
from bigkrr.kernels import Gaussian, Periodic, Sphere

RANDOM = np.random.default_rng(0)
FRAME = pd.DataFrame({"a": RANDOM.normal(size=120), "same": 2.0, "b": RANDOM.normal(50, 10, size=120)})
y = (np.sin(FRAME.a) + FRAME.b / 20 + 0.05 * RANDOM.normal(size=120)).to_numpy()


@pytest.mark.parametrize("make", [pd.DataFrame, pl.from_pandas, lambda frame: dd.from_pandas(frame, 3)])
def test_a_frame_of_plain_numbers_is_a_table_too(make):
    model = AutoKernelRidge(kernel="rbf").fit(make(FRAME.assign(id=np.arange(120))), y)
    plain = KernelRidge(model.alpha_, kernel=model.kernel_, fit_intercept=True).fit(FRAME, y)
    assert_allclose(model.predict(FRAME[["b", "same", "a"]]), plain.predict(FRAME), atol=1e-5)
    gappy = FRAME.assign(b=FRAME.b.where(FRAME.index > 3))
    assert_allclose(model.predict(gappy), plain.predict(gappy.fillna(FRAME.b.mean())), atol=1e-5)
    assert model.feature_names_in_.tolist() == ["a", "same", "b", "id"]


def test_rows_of_no_weight_are_as_good_as_absent():
    wild = pd.concat([FRAME.assign(a=5000, kind="odd")[:5], FRAME.assign(kind=["x", "y"] * 60)])
    weighted = AutoKernelRidge(kernel="rbf").fit(wild, np.append(y[:5], y), np.arange(125) >= 5)
    plain = AutoKernelRidge(kernel="rbf").fit(wild[5:], y)
    assert_allclose(weighted.predict(wild[5:]), plain.predict(wild[5:]), atol=1e-6)


def test_a_refusal_says_where_its_flag_goes():
    coded = FRAME.assign(b=FRAME.b.where(FRAME.index != 7, -9999))
    with pytest.raises(InputError, match=r"(?s)row 8.*--na-values -9999.*AutoJob"):
        AutoKernelRidge(kernel="rbf").fit(coded, y)
    model = AutoJob(coded.assign(y=y), target="y", kernel="rbf", na_values=-9999).run()
    assert model.score(FRAME, y) > 0.9


def places():
    days = pd.Timestamp("2024-01-01") + pd.to_timedelta(RANDOM.integers(0, 10, 150), "D")
    frame = pd.DataFrame(
        {"lat": RANDOM.uniform(-60, 60, 150), "lon": RANDOM.uniform(-180, 180, 150), "day": days}
    )
    return frame, np.cos(np.radians(frame.lon)) * np.cos(np.radians(frame.lat)) + frame.day.dt.day / 20


def test_a_longitude_stays_in_degrees_beside_a_date():
    frame, target = places()
    model = AutoKernelRidge(kernel=Sphere(Gaussian()).on(["lat", "lon"]) * Gaussian().on("day")).fit(
        frame, target
    )
    west, east = model.predict(pd.DataFrame({"lat": 0, "lon": [-45, 315], "day": pd.Timestamp("2024-01-05")}))
    assert west == pytest.approx(east, abs=1e-9)
    assert west == pytest.approx(0.5**0.5 + 0.25, abs=0.02)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (Job, {"kernel": "periodic", "kernel_params": {"period": 12}, "alpha": 1e-3}),
        (Job, {"kernel": Periodic(period=12).on("month"), "alpha": 1e-3}),
        (TuningJob, {"kernel": ["linear", Periodic(period=12)]}),
        (AutoJob, {"kernel": ["linear", Periodic(period=12)]}),
    ],
)
@pytest.mark.filterwarnings("ignore:The best", "ignore:.*range at fit")
def test_a_period_is_in_the_columns_own_unit(kind, options):
    months = np.random.default_rng(0).uniform(0, 36, 100)
    target = np.sin(months * np.pi / 6) + 0.01 * np.random.default_rng(1).normal(size=100)
    model = kind({"month": months, "y": target}, target="y", **options).run()
    assert_allclose(model.predict({"month": [51, 57]}), [1, -1], atol=0.05)
