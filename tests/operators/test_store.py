"""Stored tiles and exported matrices are plain zarr."""

import numpy as np
import pytest
import zarr
from numpy.testing import assert_allclose, assert_array_equal

from bigkrr import BudgetError, InputError, KernelRidge
from tests import oracle

X, y, _ = oracle.sample(50)
K = oracle.gram(X, X, "rbf")


def test_zarr_reads_the_stored_triangle(tmp_path):
    KernelRidge(kernel="rbf", solver="cg", gram="zarr", tile_size=20, workdir=tmp_path).fit(X, y)
    (store,) = tmp_path.glob("*/gram-*")
    stored = zarr.open_array(store, mode="r")[:]
    assert_allclose(np.triu(stored), np.triu(K))
    assert np.isnan(stored[20:, :20]).all()


def test_a_disk_limit_stores_part(tmp_path):
    model = KernelRidge(
        kernel="rbf", solver="cg", gram="zarr", tile_size=10, rank=0, disk_limit=5000, workdir=tmp_path
    )
    model.fit(X, y)
    assert model.report_.tiles_computed == 6
    assert sum(path.stat().st_size for path in tmp_path.glob("*/gram-*/c/*/*")) <= 5000
    assert oracle.residual(K, y, 1, model.dual_coef_) <= 1e-6


def test_export(tmp_path, where):
    out = tmp_path / "K.zarr"
    model = KernelRidge(kernel="rbf", tile_size=15, client=where)
    model.write_gram(X, out)
    written = zarr.open_array(out, mode="r")[:]
    assert_allclose(written, K)
    assert_array_equal(written, written.T)
    with pytest.raises(InputError, match="exists"):
        model.write_gram(X[:9], out)
    with pytest.raises(InputError, match="NaN"):
        model.write_gram(np.vstack([X, [np.nan] * 3]), out, overwrite=True)
    with pytest.raises(BudgetError, match="disk"):
        model.set_params(disk_limit="1kB").write_gram(X, out, overwrite=True)
    assert_array_equal(zarr.open_array(out, mode="r")[:], written)
    assert list(tmp_path.iterdir()) == [out]
