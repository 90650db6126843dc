"""Maps, volumes and time series, beside a fast multipole peer."""

from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from benchmarks import cases
from benchmarks.bench import Bench, add_only_option, ratio
from benchmarks.processes import Record
from benchmarks.suites.targets import (
    MissingCase,
    add_row_options,
    check_answer,
    check_forecast,
    check_peak,
    run_rows,
)
from benchmarks.trials import Trial

PEER = "ferreus-rbf"
PARAMETERS: dict[str, Any] = {"kernel": "abel", "gamma": 0.05, "alpha": 1e-3}
SATELLITE_GAMMA, SATELLITE_RMSE = 2, 1.488
CHECKED_ROWS = 400
LIMIT_GB = 4


def add_options(parser: ArgumentParser) -> None:
    add_row_options(parser)
    add_only_option(parser, ROWS)
    parser.add_argument("--no-peer", action="store_true", help=f"leave out {PEER}")


def run(bench: Bench, options: Namespace) -> None:
    run_rows(bench, options, ROWS)


def _trial(case: cases.Case) -> Trial:
    return Trial("bigkrr", case, checked_rows=CHECKED_ROWS, is_map=True)


def real_map(bench: Bench, options: Namespace, name: str) -> Trial:
    if not (options.cases and (path := options.cases / f"{name}.npz").exists()):
        raise MissingCase(f"--cases has no {name}.npz")
    parameters = PARAMETERS | ({"gamma": SATELLITE_GAMMA} if name == "satellite" else {})
    return _trial(cases.from_file(path, bench.by_size(400, 50_000, None), **parameters))


def _ours(bench: Bench, trial: Trial) -> Record:
    record = bench.once(trial)
    check_answer(bench, record, trial.case.name)
    check_forecast(bench, record, trial.case.name)
    return record


def _beside_peer(name: str, speed: float, bench: Bench, options: Namespace) -> None:
    trial = real_map(bench, options, name)
    ours = _ours(bench, trial)
    if name == "satellite" and bench.size == "full":
        bench.check(
            f"{name}: test error", ours.get("test_rmse"), SATELLITE_RMSE - 1e-3, SATELLITE_RMSE + 1e-3
        )
    if not options.no_peer:
        theirs = bench.once(replace(trial, contender=PEER))
        bench.check(f"{name}: {PEER}'s true residual", theirs.get("residual"))
        bench.check(f"{name}: {PEER} / bigkrr", ratio(theirs, ours), least=speed)


def _beside_relief(bench: Bench, options: Namespace, trial: Trial, most: float) -> Record:
    ours, relief = _ours(bench, trial), {}
    with suppress(MissingCase):  # A synthetic row is worth its time alone.
        relief = bench.once(real_map(bench, options, "relief"))
    times = ratio(ours, relief)
    bench.check(
        f"{trial.case.name} / relief, time for a row", times and times * relief["n"] / ours["n"], most=most
    )
    return ours


def _inside_limit(bench: Bench, options: Namespace) -> None:
    trial = replace(real_map(bench, options, "relief-8m"), options={"memory_limit": f"{LIMIT_GB}GB"})
    check_peak(bench, _beside_relief(bench, options, trial, most=2), "relief-8m", LIMIT_GB)


def _synthetic(make: Callable[..., cases.Case], n: int, bench: Bench, options: Namespace) -> None:
    _beside_relief(bench, options, _trial(make(bench.by_size(400, n // 20, n), **PARAMETERS)), most=3)


def _predicting(bench: Bench, options: Namespace) -> None:
    ours = bench.once(real_map(bench, options, "relief"))
    bench.check(
        "relief: predicting as many rows / the fit",
        ratio(ours, ours, "as_many_seconds", "seconds"),
        most=1 / 3,
    )
    bench.check("relief: those predictions' relative error", ours.get("as_many_error"), most=ours["tol"])


def _two_workers(bench: Bench, options: Namespace) -> None:
    trial = real_map(bench, options, "relief")
    one, two = bench.once(trial, workers=1), bench.once(trial, workers=2)
    check_answer(bench, two, "relief, two workers")
    bench.check("relief: one worker / two", ratio(one, two), least=1.6)


ROWS: dict[str, Callable[[Bench, Namespace], None]] = {
    "satellite": partial(_beside_peer, "satellite", 3),
    "relief": partial(_beside_peer, "relief", 2),
    "ocean": partial(_beside_peer, "ocean", 1),
    "relief-8m": _inside_limit,
    "clusters": partial(_synthetic, cases.clusters, 1_000_000),
    "times": partial(_synthetic, cases.times, 10_000_000),
    "predicting": _predicting,
    "two-workers": _two_workers,
}
