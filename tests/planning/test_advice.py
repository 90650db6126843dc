"""Each way out that a refusal names is followed, and leads to a result."""

import re
import subprocess
import sys

import dask.config
import numpy as np
import pytest
import zarr
from dask.utils import parse_bytes

from bigkrr import BudgetError, InputError, KernelRidge
from bigkrr.runtime.waiting import how_to_wait_longer, patience
from tests import oracle

X, y, _ = oracle.sample(300, p=5)

FIT = """
import re, sys, numpy as np, bigkrr
from bigkrr.runtime.machine import resident_bytes
X = np.random.default_rng(0).normal(size=(4000, 5))
ballast = np.ones(50_000_000)
model = bigkrr.KernelRidge(kernel="rbf", solver="direct")
for limit in 10**8, resident_bytes() + 10**8:
    try:
        model.set_params(memory_limit=limit).fit(X, X[:, 0])
    except bigkrr.BudgetError as error:
        advised = re.search(r"([\\d.]+ .B) or more", str(error))[1]
        print(limit, advised, model.set_params(memory_limit=advised).fit(X, X[:, 0]).score(X, X[:, 0]), sep=",")
"""


@pytest.mark.slow
def test_an_advised_memory_limit_counts_what_the_process_holds():
    lines = subprocess.check_output([sys.executable, "-c", FIT], text=True).splitlines()
    assert len(lines) == 2
    for limit, advised, score in (line.split(",") for line in lines):
        assert parse_bytes(advised) > int(limit)
        assert float(score) > 0.9


@pytest.mark.parametrize(
    ("parameters", "rows"),
    [
        ({}, 10**8),
        ({"solver": "direct"}, 50_000),
        ({"rank": 5000}, 50_000),
        ({"preconditioner": "combined"}, 3 * 10**6),
        ({"route": "centres", "n_centres": 9000}, 10**6),
        ({"kernel": "poly", "degree": 12, "route": "primal"}, 10**6),
        ({"gram": "tree"}, 10**8),
    ],
)
@pytest.mark.parametrize("workers", [1, 4])
def test_a_plan_fits_in_the_memory_that_its_refusal_names(parameters, rows, workers):
    model = KernelRidge(**{"kernel": "rbf", "memory_limit": "700MB"} | parameters)
    columns = 2 if "gram" in parameters else 5
    arguments = {"X": X[:, :columns], "y": y, "rows": rows, "workers": workers, "cores": 4}
    with pytest.raises(BudgetError) as refusal:
        model.plan(**arguments)
    advised = re.search("Allow (.*?) or more", str(refusal.value))[1]
    assert model.set_params(memory_limit=advised).plan(**arguments).memory < parse_bytes(advised)


@pytest.mark.parametrize("way_out", [{"disk_limit": "1MB"}, {"tile_size": 30}, {"gram": "recompute"}])
def test_the_ways_to_store_a_tile(way_out):
    model = KernelRidge(kernel="rbf", gram="zarr", disk_limit="10kB")
    with pytest.raises(BudgetError, match=next(iter(way_out))):
        model.fit(X, y)
    model.set_params(**way_out).fit(X, y)


def test_a_gram_matrix_fits_on_the_advised_disk(tmp_path):
    model = KernelRidge(disk_limit="10kB", tile_size=70)
    with pytest.raises(BudgetError) as refusal:
        model.write_gram(X, tmp_path / "K")
    advised = re.search("disk_limit to (.*?B)", str(refusal.value))[1]
    model.set_params(disk_limit=advised).write_gram(X, tmp_path / "K")
    np.testing.assert_allclose(zarr.open_array(tmp_path / "K")[...], X @ X.T, atol=1e-12)


@pytest.mark.parametrize("given", [60, "10min", "3 hours"])
def test_the_advised_patience_is_longer(given):
    with dask.config.set({"bigkrr.patience": given}):
        before, (name, value) = patience(), how_to_wait_longer().split()[0].split("=")
    with dask.config.set(dask.config.collect_env({name: value})):
        assert patience() > before
    with dask.config.set({"bigkrr.patience": "long"}), pytest.raises(InputError, match=name):
        patience()


@pytest.mark.parametrize(
    ("library", "words"),
    [
        ("s3fs", "fit t.csv --target y --out s3://bucket/m"),
        ("paramiko", "fit t.csv --target y --out sftp://127.0.0.1/m"),
        ("matplotlib", "tune t.csv --target y --plot p.png"),
    ],
)
@pytest.mark.slow
def test_a_missing_library_is_named_itself(library, words, tmp_path):
    program = f"import sys; sys.modules['{library}'] = None; from bigkrr.cli import main; main()"
    result = subprocess.run(
        [sys.executable, "-c", program, *words.split()], cwd=tmp_path, capture_output=True
    )
    assert result.stderr.decode().split()[-3:] == ["pip", "install", library]
