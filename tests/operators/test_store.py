"""Stored tiles and exported matrices are plain zarr. Tiles that nothing will read again may stay in memory."""

from contextlib import closing
from pathlib import Path

import dask
import numpy as np
import pytest
import zarr
from numpy.testing import assert_allclose, assert_array_equal

from bigkrr import BudgetError, InputError, KernelRidge
from bigkrr.kernels import Gaussian
from bigkrr.kernels.engine import Engine
from bigkrr.operators.tiles.tiled import TiledMatrix
from bigkrr.progress import Progress
from bigkrr.rows.blocks import Partition, RowBlocks
from bigkrr.rows.sources import MemoryRows
from bigkrr.runtime.budget import Budget
from bigkrr.runtime.connect import open_runtime
from bigkrr.runtime.machine import resident_bytes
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


@pytest.mark.parametrize(
    ("n_stored", "n_held", "memory", "n_computed"),
    [(15, 15, 10**6, 15), (15, 9, 10**6, 15), (11, 7, 10**6, 11), (15, 9, 0, 6)],
)
def test_held_tiles_take_no_disk(n_stored, n_held, memory, n_computed, where, tmp_path):
    homes = (
        [tmp_path] if where is None else where.run(lambda dask_worker: dask_worker.local_directory).values()
    )
    blocks, engine = RowBlocks(MemoryRows(X), Partition.even(50, 11)), Engine(Gaussian(1 / 3))
    with (
        dask.config.set({"temporary-directory": str(tmp_path)}),
        open_runtime(where, Budget(), Progress()) as runtime,
        closing(TiledMatrix(runtime, blocks, engine, n_stored=n_stored, n_held=n_held)) as matrix,
    ):
        runtime.allow(memory, 10**6)
        for V in (X, y[:, None]):
            assert_allclose(matrix.matmul(V), K @ V)
        files = [path for home in homes for path in Path(home).glob("*/gram-*/c/*/*")]
    assert (len(files), matrix.tiles_computed, matrix.tiles_reused) == (n_stored - n_held, n_computed, 0)


@pytest.mark.slow
def test_a_fit_on_held_tiles_gives_their_memory_back():
    rows = np.random.default_rng(0).normal(size=(15_500, 200))
    model = KernelRidge(kernel="rbf", gamma=0.01, precision="float64", rank=0)
    plan, before = model.plan(rows, rows[:, 0]), resident_bytes()
    c = model.fit(rows, rows[:, 0]).dual_coef_
    assert (plan.to_json()["held_tiles"], plan.disk) == (model.report_.tiles_computed, 0) == (plan.tiles, 0)
    assert resident_bytes() < before + plan.memory / 3
    residual = rows[::50, 0] - oracle.gram(rows[::50], rows, "rbf", gamma=0.01) @ c - c[::50]
    assert np.linalg.norm(residual) < 2e-6 * np.linalg.norm(rows[::50, 0])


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
