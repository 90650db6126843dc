"""Cubes and partitioned folders on a server that can rename, and in a store that cannot."""

import json

import numpy as np
import pandas as pd
import pytest
import xarray as xr

from bigkrr import Job
from bigkrr.storage.folder import Folder
from bigkrr.storage.zarr_arrays import open_store
from tests.cli.running import bigkrr

pytestmark = pytest.mark.parametrize("store", ["sftp", "s3"], indirect=True)

CUBE = xr.Dataset({"heat": (("y", "x"), np.arange(12.0).reshape(3, 4))}, {"y": [1, 2, 3], "x": [1, 2, 4, 8]})


@pytest.fixture
def predict(store, tmp_path_factory):
    folder = tmp_path_factory.mktemp("cube")
    CUBE.to_netcdf(folder / "cube.nc")
    model = Job(CUBE, target="heat", out=folder / "model").run()

    def run(name, flags=""):
        places = f"--out {store.url}/{name} --storage-options '{json.dumps(store.options)}'"
        bigkrr(f"predict {folder}/model {folder}/cube.nc {places} --overwrite {flags}")
        assert not any(".partial" in name for name in store.files())
        return model.predict(CUBE)

    return run


def test_cubes_are_written_replaced_and_read(store, predict):
    predict("b/filled.zarr", "--keep heat")
    for name in ("a/filled.nc", "b/filled.zarr"):
        expected, url = predict(name), f"{store.url}/{name}"
        options = {"alpha": 1e-9, "gamma": 9, "storage_options": store.options}
        np.testing.assert_allclose(
            Job(url, target="heat_pred", **options).run().predict(CUBE), expected, atol=1e-6
        )
    assert list(xr.open_zarr(open_store(Folder(url, store.options), True), consolidated=False)) == [
        "heat_pred"
    ]


def test_a_partitioned_folder_is_replaced(store, predict):
    predict("c/out", "--partition-by x")
    expected = predict("c/out", "--partition-by y")
    out = Folder(f"{store.url}/c/out", store.options)
    assert out.names() == ["_SUCCESS", "y=1", "y=2", "y=3"]
    filesystem, path = out.resolve()
    with filesystem.open(f"{path}/y=2/part-00000.parquet") as file:
        np.testing.assert_allclose(pd.read_parquet(file).heat_pred, expected[4:8])
