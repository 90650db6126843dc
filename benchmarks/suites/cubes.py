"""Filling the gaps of a NetCDF cube with two commands, beside SciPy's interpolator."""

import time
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.bench import Bench, add_only_option, ratio, select
from benchmarks.processes import Record, run_apart, run_here

COADS = Path("/usr/share/ferret-vis/data/coads_climatology.cdf")  # Of Debian's ferret-datasets.
HIDDEN_SHARE = 1 / 8
# The months, latitudes and longitudes in a patch. A cell is 2° wide.
PATCHES = {"monthly": (1, 5, 10), "seasonal": (3, 5, 10), "lasting": (12, 5, 10)}
NEIGHBOURS, STRETCH = 40, (4, 1, 0.5)  # SciPy's: on 4 times the month, the latitude and half the longitude.


def add_options(parser: ArgumentParser) -> None:
    parser.add_argument("--file", type=Path, default=COADS, metavar="FILE", help="coads_climatology.cdf")
    add_only_option(parser, PATCHES)


def run(bench: Bench, options: Namespace) -> None:
    for name in select(PATCHES, options.only):
        case = f"coads, {name} patches"
        if options.file.exists():
            _fill(bench, case, options.file, PATCHES[name])
        else:
            bench.add({"contender": "bigkrr", "case": case}, {"status": "skipped", "why": "no --file"})


def hidden_cells(shape: tuple[int, ...], patch: tuple[int, ...]) -> Any:
    """A random eighth of the patches that tile a grid."""
    counts = -(-np.array(shape) // patch)
    is_hidden = (
        np.random.default_rng(0).permutation(counts.prod()).reshape(counts) < HIDDEN_SHARE * counts.prod()
    )
    return is_hidden[np.ix_(*(np.arange(length) // size for length, size in zip(shape, patch, strict=True)))]


def _fill(bench: Bench, case: str, path: Path, patch: tuple[int, ...]) -> None:
    import xarray as xr

    folder, every = bench.scratch / case, bench.by_size(30, 3, 1)
    folder.mkdir()
    whole = xr.load_dataset(path, decode_times=False)[["SST"]].thin(COADSY=every, COADSX=every)
    true = whole.SST.to_numpy()
    is_hidden = hidden_cells(true.shape, (patch[0], *(-(-size // every) for size in patch[1:])))
    is_scored, seen = is_hidden & ~np.isnan(true), folder / "seen.nc"
    whole.where(~is_hidden).to_netcdf(seen)

    def command(label: str, *words: Any) -> Record:
        words += ("--no-progress", *(("--scheduler", bench.scheduler) if bench.scheduler else ()))
        return bench.command(
            {"contender": "bigkrr", "case": case, "label": label}, list(map(str, words)), folder
        )

    model, filled = folder / "model.zarr", folder / "filled.nc"
    ours = command(
        "auto",
        "auto",
        seen,
        "--target",
        "SST",
        "--lat-lon",
        "COADSY,COADSX",
        "--split",
        "blocks",
        "--out",
        model,
    )
    if ours["status"] == "ok":
        ours = command("predict", "predict", model, seen, "--interval", 0.95, "--out", filled)
    if ours["status"] == "ok":
        found = xr.load_dataset(filled, decode_times=False)
        predicted, low, high = (found[f"SST_{end}"].to_numpy()[is_scored] for end in ("pred", "low", "high"))
        ours["test_rmse"] = _rms(predicted - true[is_scored])
        ours["coverage"] = float(np.mean((low <= true[is_scored]) & (true[is_scored] <= high)))
    axes = np.arange(len(true)), whole.COADSY.to_numpy(), whole.COADSX.to_numpy()
    points = np.stack(np.meshgrid(*axes, indexing="ij"), axis=-1) * STRETCH
    is_seen = ~is_hidden & ~np.isnan(true)
    work = partial(_interpolate, points[is_seen], true[is_seen], points[is_scored], true[is_scored])
    (theirs,) = run_here(work) if bench.is_one_process else run_apart(work, bench.scratch, {})
    theirs = bench.add({"contender": "RBFInterpolator", "case": case}, theirs)
    bench.check(f"{case}: RMSE / RBFInterpolator's", ratio(ours, theirs, "test_rmse"), most=0.9)
    bench.check(f"{case}: coverage of 95% intervals", ours.get("coverage"), 0.93, 0.97)


def _interpolate(X: Any, y: Any, Z: Any, true: Any) -> Iterator[Record]:
    from scipy.interpolate import RBFInterpolator

    began = time.time()
    predicted = RBFInterpolator(X, y, neighbors=NEIGHBOURS, kernel="linear")(Z)
    ended = time.time()
    yield {
        "status": "ok",
        "seconds": ended - began,
        "_fitting": (began, ended),
        "test_rmse": _rms(predicted - true),
    }


def _rms(errors: Any) -> float:
    return float(np.sqrt(np.mean(np.square(errors, dtype=float))))
