"""Synthetic data sets that are written a block at a time."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.cases import Data
from benchmarks.oracle import blocks

ALPHA = 1.0
TEST_ROWS = 50


class Table:
    """100 features and a linear target, in 100 blocks. Reading it sums its normal equations."""

    p = 100

    def __init__(self, n: int) -> None:
        self.n, self.spans = n, list(blocks(n, n // 100))
        self._coef = np.random.default_rng(0).standard_normal(self.p)
        self._products, self._sums = np.zeros((self.p + 1, self.p + 1)), np.zeros(self.p + 1)

    def block(self, rows: slice) -> np.ndarray:
        """[X, y], with few enough digits to pass through text unchanged."""
        random = np.random.default_rng([1, rows.start])
        values = random.integers(-20_000, 30_000, (rows.stop - rows.start, self.p + 1), np.int32) / 10_000
        values[:, -1] = np.round(values[:, :-1] @ self._coef + 3 + values[:, -1], 4)
        return values

    def __iter__(self) -> Iterator[np.ndarray]:
        for rows in self.spans:
            values = self.block(rows)
            self._products += values.T @ values
            self._sums += values.sum(axis=0)
            yield values

    def solve(self) -> tuple[np.ndarray, float]:
        """β and the intercept, after one reading."""
        means = self._sums / self.n
        centred = self._products - self.n * np.outer(means, means)
        coef = np.linalg.solve(centred[:-1, :-1] + ALPHA * np.eye(self.p), centred[:-1, -1])
        return coef, float(means[-1] - means[:-1] @ coef)


class Waves:
    """8 uniform features of unit variance, in blocks of a million rows; y is 8 plane waves, plus noise of 0.1."""

    p = 8

    def __init__(self, n: int) -> None:
        self.n, self.spans = n, list(blocks(n, min(n // 10, 1_000_000)))

    def block(self, rows: slice) -> np.ndarray:
        shape, random = np.random.default_rng(0), np.random.default_rng([1, rows.start])
        X = random.uniform(-(3**0.5), 3**0.5, (rows.stop - rows.start, self.p))
        angles = X @ shape.normal(0, 0.3, (self.p, 8)) + shape.uniform(0, 2 * np.pi, 8)
        return np.column_stack(
            [X, np.cos(angles.astype("f4")).sum(axis=1) / 2 + random.normal(0, 0.1, len(X))]
        )

    def __iter__(self) -> Iterator[np.ndarray]:
        return map(self.block, self.spans)


class Ripples(Waves):
    """`Waves`, plus detail in three of the columns that is too fine for a few thousand centres."""

    def block(self, rows: slice) -> np.ndarray:
        values = super().block(rows)
        values[:, -1] += np.sin(9 * values[:, :3]).prod(axis=1)
        return values


def write_parquet(table: Table | Waves, folder: Path) -> Path:
    from pyarrow import parquet

    (path := folder / "table").mkdir()
    for index, values in enumerate(table):
        parquet.write_table(
            _arrow(values), path / f"part-{index:03}.parquet", compression="none", use_dictionary=False
        )
    return path


def write_zarr(table: Table, folder: Path) -> Path:
    import zarr

    group, rows = zarr.create_group(path := folder / "table.zarr"), min(table.spans[0].stop, 10_000)
    X = group.create_array(
        "X", shape=(table.n, table.p), chunks=(rows, table.p), dtype="f8", compressors=None
    )
    y = group.create_array("y", shape=(table.n,), chunks=(rows,), dtype="f8", compressors=None)
    for span, values in zip(table.spans, table, strict=True):
        X[span], y[span] = values[:, :-1], values[:, -1]
    return path


def write_csv(table: Table, folder: Path) -> Path:
    from pyarrow import csv

    with (path := folder / "table.csv").open("wb") as file:
        for index, values in enumerate(table):
            csv.write_csv(_arrow(values), file, csv.WriteOptions(include_header=index == 0))
    return path


WRITERS = {"parquet": write_parquet, "zarr": write_zarr, "csv": write_csv}


def write_wide(path: Path, n: int, p: int) -> Callable[[], Data]:
    """Float32 rows of about unit length. Returns the function that opens them."""
    import zarr

    random, group = np.random.default_rng(0), zarr.create_group(path)
    coef, chunk = random.standard_normal(p, np.float32), min(n, 500)
    X = group.create_array("X", shape=(n, p), chunks=(chunk, 5_000), dtype="f4", compressors=None)
    y = np.empty(n)
    for rows in blocks(n, chunk):
        X[rows] = values = random.standard_normal((rows.stop - rows.start, p), np.float32) / p**0.5
        y[rows] = values @ coef
    X_test = random.standard_normal((TEST_ROWS, p), np.float32) / p**0.5
    for name, array in (("y", y), ("X_test", X_test), ("y_test", X_test @ coef)):
        group.create_array(name, data=array)
    return partial(_open_wide, path)


def sparse_rows(n: int, p: int, entries: int = 50) -> Data:
    from scipy import sparse

    random, total = np.random.default_rng(0), n + TEST_ROWS
    # One column from each of `entries` bands, so that a row has no repeats.
    columns = random.integers(p // entries, size=(total, entries)) + np.arange(entries) * (p // entries)
    values = random.standard_normal(total * entries) / entries**0.5
    X = sparse.csr_array((values, columns.ravel(), np.arange(total + 1) * entries), shape=(total, p))
    y = X @ random.standard_normal(p)
    return Data(X[:n], y[:n], X[n:], y[n:])


def _open_wide(path: Path) -> Data:
    import zarr

    group: Any = zarr.open_group(path, mode="r")
    return Data(group["X"], *(group[name][:] for name in Data._fields[1:]))


def _arrow(values: np.ndarray) -> Any:
    import pyarrow

    names = [*(f"x{index}" for index in range(values.shape[1] - 1)), "y"]
    return pyarrow.table(list(np.ascontiguousarray(values.T)), names=names)
