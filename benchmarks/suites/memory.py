"""Data larger than the memory limit. Each row deletes its data when it ends."""

from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from benchmarks import large_files
from benchmarks.bench import Bench, add_only_option, ratio
from benchmarks.cases import Case
from benchmarks.processes import Record
from benchmarks.suites.targets import add_row_options, check_answer, check_peak, real_trial, run_rows
from benchmarks.trials import Trial

LIMIT_GB = 1
LIMIT = f"{LIMIT_GB}GB"


def add_options(parser: ArgumentParser) -> None:
    add_row_options(parser)
    add_only_option(parser, ROWS)


def run(bench: Bench, options: Namespace) -> None:
    run_rows(bench, options, ROWS)


def _primal(form: str, bench: Bench, options: Namespace) -> None:
    """Through the command line, against normal equations that were summed as the files were written."""
    from bigkrr import load

    full = 2_700_000 if form == "csv" else 10_000_000
    table = large_files.Table(bench.by_size(1_000, full // 10, full))
    with TemporaryDirectory(dir=bench.scratch) as name:
        folder = Path(name)
        data = large_files.WRITERS[form](table, folder)
        size = sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())
        heading = {"case": f"synthetic {form}, {size / 1e6:,.0f} MB", "n": table.n, "p": table.p}
        command = partial(_command, bench, folder, heading)
        model, predictions = "model.zarr", "predictions.npy"
        flags = ["--kernel", "linear", "--alpha", large_files.ALPHA, "--no-standardize"]
        flags += ["--target", "y"] * (form != "zarr")
        fit = command("fit", [data, *flags, "--out", model])
        check_peak(bench, fit, f"{form}, fit", LIMIT_GB)
        if fit["status"] != "ok":
            return
        coef, intercept = table.solve()
        bench.check(
            f"{form}: relative error of β", _error(load(folder / "bigkrr" / model).coef_, coef), most=1e-8
        )
        predict = command("predict", [model, data, "--out", predictions])
        check_peak(bench, predict, f"{form}, predict", LIMIT_GB)
        if predict["status"] == "ok":
            predicted = np.load(folder / "bigkrr" / predictions, mmap_mode="r")
            errors = [_error(predicted[rows], X @ coef + intercept) for rows, X in _ends(table)]
            bench.check(f"{form}: relative error of the first and last predictions", max(errors), most=1e-8)
        if form == "parquet":
            parts = sorted(data.iterdir())
            tenth = [*parts[: len(parts) // 10], *flags, "--out", "tenth.zarr"]
            fewer = _command(
                bench, folder, heading | {"case": "a tenth of it", "n": table.n // 10}, "fit", tenth
            )
            bench.check("parquet: time of ten times the rows", ratio(fit, fewer), most=12)


def _ends(table: large_files.Table) -> Iterator[tuple[slice, np.ndarray]]:
    for rows in (table.spans[0], table.spans[-1]):
        yield rows, table.block(rows)[:, :-1]


def _error(found: np.ndarray, expected: np.ndarray) -> float:
    return float(np.linalg.norm(np.ravel(found) - expected) / np.linalg.norm(expected))


def _command(bench: Bench, folder: Path, heading: Record, name: str, arguments: Sequence[object]) -> Record:
    where = ["--scheduler", bench.scheduler] if bench.scheduler else []
    record = {"contender": "bigkrr", "label": name, "kernel": "linear", **heading}
    words = [name, *map(str, arguments), "--memory-limit", LIMIT, "--no-progress", *where]
    return bench.command(record, words, folder)


def _dual(bench: Bench, trial: Trial, title: str) -> Record:
    limit = None if bench.is_one_process else LIMIT  # It would count all that the process has run before.
    (record,) = bench.series([replace(trial, options={"memory_limit": limit, **trial.options})], warm=False)
    check_peak(bench, record, title, LIMIT_GB)
    check_answer(bench, record, title)
    return record


def _protein(disk_limit: str | None, bench: Bench, options: Namespace) -> None:
    title = "protein, stored tiles" + f", {disk_limit} of disk" * bool(disk_limit)
    trial = replace(real_trial(bench, options, "protein"), options={"gram": "zarr", "disk_limit": disk_limit})
    disk = _dual(bench, trial, title).get("disk_bytes")
    bench.check(f"{title}: disk GB", disk and disk / 1e9, most=LIMIT_GB if disk_limit else None)


def _wide(bench: Bench, options: Namespace) -> None:
    n, p = bench.by_size((60, 12_000), (3_000, 20_000), (10_000, 50_000))
    with TemporaryDirectory(dir=bench.scratch) as folder:
        load = large_files.write_wide(Path(folder) / "wide.zarr", n, p)
        _dual(bench, Trial("bigkrr", Case("synthetic float32 zarr", n, p, load, "linear", alpha=1.0)), "wide")


def _sparse(kernel: str, bench: Bench, options: Namespace) -> None:
    n, p = bench.by_size(300, 10_000, 50_000), 1_000_000
    case = Case("synthetic sparse", n, p, partial(large_files.sparse_rows, n, p), kernel, 0.5, 1.0)
    _dual(bench, Trial("bigkrr", case, checked_rows=500), f"sparse, {kernel}")


ROWS: dict[str, Callable[[Bench, Namespace], None]] = {
    **{form: partial(_primal, form) for form in large_files.WRITERS},
    "protein": partial(_protein, None),
    "protein-disk": partial(_protein, LIMIT),
    "wide": _wide,
    "sparse-linear": partial(_sparse, "linear"),
    "sparse-rbf": partial(_sparse, "rbf"),
}
