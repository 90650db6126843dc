"""Fits on centres, beside the exact fit and Nystroem, and the honesty of the distance that they report."""

from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from benchmarks import cases, distances, large_files, oracle, yardsticks
from benchmarks.bench import Bench, add_only_option, ratio
from benchmarks.clusters import connect
from benchmarks.processes import Record
from benchmarks.suites.targets import (
    add_row_options,
    check_answer,
    check_forecast,
    check_peak,
    real_trial,
    run_rows,
)
from benchmarks.trials import Trial

MAX_DISTANCE = 0.01
LIMIT_GB = 1
PASS_ROWS = 2_000_000


def add_options(parser: ArgumentParser) -> None:
    add_row_options(parser)
    add_only_option(parser, ROWS)


def run(bench: Bench, options: Namespace) -> None:
    run_rows(bench, options, ROWS)


def on_centres(trial: Trial, **options: Any) -> Trial:
    label = ", ".join(f"{name} {value:g}" for name, value in options.items())
    return replace(trial, label=label, options={"route": "centres", **options})


def _within_distance(bench: Bench, options: Namespace) -> None:
    trial = replace(real_trial(bench, options, "flights"), options={}, checked_rows=500, keeps_fitted=True)
    ours, exact = bench.once(on_centres(trial, max_distance=MAX_DISTANCE)), bench.once(trial)
    check_answer(bench, exact, "flights, exact")
    bench.check("flights: exact / centres, time", ratio(exact, ours), least=8)
    bench.check("flights: reported distance", ours.get("distance"), most=MAX_DISTANCE)
    check_forecast(bench, ours, "flights")
    if "_fitted" in ours and "_fitted" in exact:
        gap = np.subtract(ours["_fitted"], exact["_fitted"])
        true = float(np.sqrt(np.mean(gap**2)) / trial.case.load().y.std())
        bench.check("flights: true distance", true, most=ours["distance"])


def _beside_nystroem(bench: Bench, options: Namespace) -> None:
    trial, count = real_trial(bench, options, "flights"), bench.by_size(50, 500, 2_000)
    ours = bench.once(on_centres(trial, n_centres=count))
    theirs = bench.once(Trial("Nystroem", trial.case, {"features": count}, f"{count:,}"))
    title = f"flights, {count:,} centres: Nystroem / bigkrr"
    bench.check(f"{title}, time", ratio(theirs, ours), least=4)
    bench.check(f"{title}, test error", ratio(theirs, ours, "test_rmse"), least=1)
    bench.check(f"{title}, memory", ratio(theirs, ours, "peak_bytes"), least=5)


def _from_parquet(bench: Bench, options: Namespace) -> None:
    """Through the command line, from launch to exit."""
    from bigkrr import load

    table, count = (
        large_files.Waves(bench.by_size(4_000, 5_000_000, 100_000_000)),
        bench.by_size(50, 1000, 1000),
    )
    case = replace(cases.waves(min(table.n, PASS_ROWS)), n=table.n)
    flags = ["--target", "y", "--route", "centres", "--n-centres", count, "--memory-limit", f"{LIMIT_GB}GB"]
    flags += [
        "--kernel",
        "rbf",
        "--gamma",
        case.gamma,
        "--alpha",
        case.alpha,
        "--no-standardize",
        "--no-progress",
    ]
    flags += ["--scheduler", bench.scheduler] if bench.scheduler else []
    with TemporaryDirectory(dir=bench.scratch) as name:
        folder = Path(name)
        parts = sorted(large_files.write_parquet(table, folder).iterdir())

        def fit(share: int) -> Record:
            heading = {
                "contender": "bigkrr",
                "case": "synthetic parquet",
                "kernel": "rbf",
                "n": table.n // share,
                "p": table.p,
            }
            words = ["fit", *parts[: len(parts) // share], *flags, "--out", f"{share}.zarr"]
            return bench.command(heading, list(map(str, words)), folder)

        tenth, whole = fit(10), fit(1)
        if whole["status"] == "ok":
            new = table.block(slice(table.n, table.n + 5_000))
            predicted = load(folder / "bigkrr" / "1.zarr").predict(new[:, :-1])
            error = oracle.held_out_errors(new[:, -1], predicted)["test_rmse"]
            bench.check("parquet: test error, of which 0.1 is noise", error)
    one_pass = bench.once(
        Trial("bigkrr", case, label="one pass", timer=partial(yardsticks.centres_pass, count))
    )
    check_peak(bench, whole, "parquet", LIMIT_GB)
    bench.check("parquet: time of ten times the rows", ratio(whole, tenth), most=12)
    bench.check("parquet: time, in float64 passes over n × r", ratio(whole, one_pass), most=15)


def _fashion(bench: Bench, options: Namespace) -> None:
    trial = replace(real_trial(bench, options, "fashion"), checked_rows=500)
    ours, exact = bench.once(on_centres(trial, n_centres=bench.by_size(50, 1_000, 10_000))), bench.once(trial)
    bench.check("fashion: centres / exact, time", ratio(ours, exact))
    bench.check("fashion: centres / exact, misclassified", ratio(ours, exact, "misclassified"))


def _honesty(bench: Bench, options: Namespace) -> None:
    count, rows = bench.by_size((4, 300), (20, 4_000), (100, 6_000))
    shares = np.array([one.true / one.reported for one in distances.on_hard_problems(range(count), rows)])
    title = f"{count} hard problems: true / reported distance"
    bench.check(f"{title}, share under 1", float(np.mean(shares <= 1)), least=0.99)
    bench.check(f"{title}, largest", float(shares.max()), most=2)
    bench.check(f"{title}, median", float(np.median(shares)))


def _two_workers(bench: Bench, options: Namespace) -> None:
    trial = Trial("bigkrr", cases.waves(bench.by_size(400, 200_000, 2_000_000)))
    trial = on_centres(trial, n_centres=bench.by_size(50, 1_000, 1_000))
    bench.check(
        "one worker / two", ratio(bench.once(trial, workers=1), bench.once(trial, workers=2)), least=1.7
    )


def _traffic(bench: Bench, options: Namespace) -> None:
    from benchmarks.traffic import bytes_on_centres

    n = bench.by_size(20_000, 100_000, 400_000)
    with connect(None, 2) as client:
        few, many = (bytes_on_centres(client, bench.scratch, rows, 200) for rows in (n, 10 * n))
    bench.check(f"the driver's traffic for {n:,} rows, MB", few / 1e6)
    bench.check("the driver's traffic for ten times the rows, over that", many / few, most=1.2)


ROWS: dict[str, Callable[[Bench, Namespace], None]] = {
    "flights": _within_distance,
    "nystroem": _beside_nystroem,
    "parquet": _from_parquet,
    "fashion": _fashion,
    "honesty": _honesty,
    "two-workers": _two_workers,
    "traffic": _traffic,
}
