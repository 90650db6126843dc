"""Large tables: `auto` beside LightGBM, and regions beside the exact fit and beside bare factorisations."""

import json
import subprocess
import sys
import time
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pandas as pd

from benchmarks import cases, large_files, yardsticks
from benchmarks.bench import Bench, add_only_option, ratio
from benchmarks.processes import Record, run_apart
from benchmarks.suites.serving import FIRST_ANSWER, FLOOR, least_times
from benchmarks.suites.targets import MissingCase, check_forecast, check_peak, real_trial, run_rows
from benchmarks.trials import Trial

TEST_ROWS = 20_000
LIMIT_GB = 1
# The target, the most RMSE and time as shares of LightGBM's, and the shift of the logarithm that LightGBM fits.
TABLES = {
    "beijing": ("PM25", 0.8, 1.5, 10),
    "winds": ("uwnd", 0.35, 1.5, None),
    "delays": ("arr_delay", 1.0, None, None),
}
BOOSTING = {
    "n_estimators": 2000,
    "learning_rate": 0.1,
    "num_leaves": 255,
    "subsample": 0.8,
    "subsample_freq": 1,
    "colsample_bytree": 0.8,
}
PATIENCE = 50
PEAK_OF_ANSWER = "print(next(line for line in open('/proc/self/status') if 'VmHWM' in line).split()[1])"


def add_options(parser: ArgumentParser) -> None:
    parser.add_argument("--cases", type=Path, metavar="DIR", help="holds protein.npz")
    parser.add_argument("--files", type=Path, metavar="DIR", help="holds NAME.parquet for each real table")
    add_only_option(parser, ROWS)


def run(bench: Bench, options: Namespace) -> None:
    run_rows(bench, options, ROWS)


def _table(bench: Bench, options: Namespace, name: str) -> tuple[Path, pd.DataFrame]:
    """The training file, and the test rows, which are the table's first."""
    if not (options.files and (path := options.files / f"{name}.parquet").exists()):
        raise MissingCase(f"--files has no {name}.parquet")
    table, folder = pd.read_parquet(path)[: bench.by_size(400, 100_000, None)], bench.scratch / name
    folder.mkdir(exist_ok=True)
    count = min(TEST_ROWS, len(table) // 5)
    table[count:].to_parquet(folder / "train.parquet", index=False, row_group_size=250_000)
    return folder / "train.parquet", table[:count]


def _command(bench: Bench, train: Path, test: pd.DataFrame, target: str, label: str, *words: Any) -> Record:
    """A command that saves a model, from launch to exit; then that model's errors. A run does each only once."""
    from bigkrr import load

    heading = {"contender": "bigkrr", "case": train.parent.name, "label": label}
    if known := next((one for one in bench.records if heading.items() <= one.items()), None):
        return known
    out = train.parent / f"{label}.zarr"
    words += (train, "--target", target, "--out", out, "--no-progress")
    words += ("--scheduler", bench.scheduler) if bench.scheduler else ()
    record = bench.command(heading, list(map(str, words)), train.parent)
    if record["status"] == "ok":
        model = load(out)
        predicted, report = model.predict(test), model.report_
        record |= {"_predicted": predicted, "_model": out, "test_rmse": _rms(test[target] - predicted)}
        record |= {"n": report.n_samples, "route": report.route, "distance": report.distance}
        if words[0] == "auto":
            record["coverage"] = float(test[target].between(*model.predict_interval(test).T).mean())
    return record


def _rms(errors: Any) -> float:
    return float(np.sqrt(np.mean(np.square(errors))))


def _boost(train: Path, test: pd.DataFrame, target: str, shift: float | None) -> Iterator[Record]:
    import lightgbm

    began, table = time.time(), pd.read_parquet(train)
    X = pd.concat([table, test]).drop(columns=target)
    for name in X:
        if pd.api.types.is_datetime64_any_dtype(X[name]):
            X[name] = X[name].astype("int64")
        elif not pd.api.types.is_numeric_dtype(X[name]):
            X[name] = X[name].astype("category")
    y, held = (
        table[target] if shift is None else np.log(table[target] + shift),
        min(TEST_ROWS, len(table) // 10),
    )
    model = lightgbm.LGBMRegressor(**BOOSTING, verbose=-1).fit(
        X[held : len(table)],
        y[held:],
        eval_set=[(X[:held], y[:held])],
        callbacks=[lightgbm.early_stopping(PATIENCE, verbose=False)],
    )
    window, values = (began, time.time()), model.predict(X[len(table) :])
    predicted = values if shift is None else np.exp(values) - shift
    yield {"status": "ok", "_fitting": window, "test_rmse": _rms(test[target] - predicted)}


def _beside_trees(name: str, bench: Bench, options: Namespace) -> None:
    (train, test), (target, most_error, most_time, shift) = _table(bench, options, name), TABLES[name]
    ours, theirs = _command(bench, train, test, target, "auto", "auto"), {"status": "not installed"}
    if find_spec("lightgbm"):
        (theirs,) = run_apart(partial(_boost, train, test, target, shift), bench.scratch, {})
        theirs["seconds"] = theirs["seconds_since_launch"]
    theirs = bench.add({"contender": "LightGBM", "case": name}, theirs)
    bench.check(f"{name}: RMSE / LightGBM's", ratio(ours, theirs, "test_rmse"), most=most_error)
    bench.check(f"{name}: time / LightGBM's", ratio(ours, theirs), most=most_time)
    bench.check(f"{name}: coverage of 95% intervals", ours.get("coverage"), 0.93, 0.97)


def _under_limit(bench: Bench, train: Path, test: pd.DataFrame, target: str, n_rows: int) -> None:
    ours = _command(bench, train, test, target, "limited", "auto", "--memory-limit", f"{LIMIT_GB}GB")
    title = f"{train.parent.name} under {LIMIT_GB} GB"
    check_peak(bench, ours, title, LIMIT_GB)
    bench.check(f"{title}: share of the rows in the model", ours.get("n") and ours["n"] / n_rows, least=1)
    bench.check(f"{title}: coverage of 95% intervals", ours.get("coverage"), 0.93, 0.97)
    bench.check(f"{title}: RMSE", ours.get("test_rmse"))


def _winds_limited(bench: Bench, options: Namespace) -> None:
    train, test = _table(bench, options, "winds")
    _under_limit(bench, train, test, "uwnd", len(pd.read_parquet(train, columns=["uwnd"])))


def _synthetic_limited(bench: Bench, options: Namespace) -> None:
    table = large_files.Ripples(bench.by_size(400, 1_000_000, 30_000_000))
    with TemporaryDirectory(dir=bench.scratch) as name:
        (folder := Path(name) / "synthetic").mkdir()
        new = table.block(slice(table.n, table.n + min(TEST_ROWS, table.n)))
        test = pd.DataFrame(new[:, :-1]).add_prefix("x").assign(y=new[:, -1])
        _under_limit(bench, large_files.write_parquet(table, folder), test, "y", table.n)


def _pairs(bench: Bench, options: Namespace) -> None:
    train, test = _table(bench, options, "pairs")
    _under_limit(bench, train, test, "y", len(pd.read_parquet(train, columns=["y"])))
    error = _command(bench, train, test, "y", "limited").get("test_rmse")
    bench.check("pairs: R²", error and 1 - error**2 / float(test.y.var()), least=0.9)


def _refresh(bench: Bench, options: Namespace) -> None:
    """From a model that lacks the last 2% of the rows, beside a fresh one."""
    train, test = _table(bench, options, "beijing")
    table, before = pd.read_parquet(train), train.with_name("before.parquet")
    table[: round(len(table) / 1.02)].to_parquet(before, index=False, row_group_size=250_000)
    if earlier := _command(bench, before, test, "PM25", "earlier", "auto").get("_model"):
        fresh = _command(bench, train, test, "PM25", "auto", "auto")
        ours = _command(bench, train, test, "PM25", "refresh", "auto", "--warm-start", earlier)
        bench.check("refresh / fresh, time", ratio(ours, fresh), most=0.7)
        bench.check("refresh / fresh, test RMSE", ratio(ours, fresh, "test_rmse"), most=1.02)


def _check_nearness(
    bench: Bench, name: str, ours: Record, exact: Record, deviation: float, most: float
) -> None:
    bench.check(f"{name}: regions / exact, test RMSE", ratio(ours, exact, "test_rmse"), most=most)
    bench.check(f"{name}: exact / regions, time", ratio(exact, ours))
    if "_predicted" in ours and "_predicted" in exact:
        true = _rms(np.subtract(ours["_predicted"], exact["_predicted"])) / deviation
        bench.check(f"{name}: stated / true distance", ours["distance"] / true, 0.8, 3)


def _exact_delays(bench: Bench, options: Namespace) -> None:
    """With the kernel and the penalty that `auto` learns."""
    (train, test), rows = _table(bench, options, "delays"), bench.by_size(300, 20_000, 100_000)
    if learnt := _command(bench, train, test, "arr_delay", "auto", "auto").get("_model"):
        words = "fit", "--kernel", learnt, "--max-rows", rows, "--region-size", bench.by_size(100, 1000, 1000)
        ours, exact = (
            _command(bench, train, test, "arr_delay", route, *words, "--route", route)
            for route in ("regions", "dual")
        )
        _check_nearness(bench, "delays", ours, exact, float(test.arr_delay.std()), 1.01)


def _exact(name: str, rows: int | None, gamma: float, alpha: float, bench: Bench, options: Namespace) -> None:
    case = real_trial(bench, options, name).case
    if rows and bench.size == "full":
        case = cases.flights(bench.scratch, rows)
    case = replace(case, name=name, kernel="abel", gamma=gamma, alpha=alpha)
    trial = Trial("bigkrr", case, checked_rows=500, keeps_predicted=True)
    ours, exact = bench.once(_by_regions(bench, trial)), bench.once(trial)
    _check_nearness(bench, name, ours, exact, float(case.load().y.std()), 1.03)


def _by_regions(bench: Bench, trial: Trial) -> Trial:
    return replace(
        trial, label="regions", options={"route": "regions", "region_size": bench.by_size(100, 1000, 1000)}
    )


def _synthetic(bench: Bench, rows: int) -> Trial:
    return _by_regions(bench, Trial("bigkrr", cases.waves(rows, kernel="abel", gamma=0.3)))


def _speed(bench: Bench, options: Namespace) -> None:
    """The model of the larger fit is then served."""
    rows, path = bench.by_size(4_000, 1_000_000, 10_000_000), bench.scratch / "served.zarr"
    tenth, trial = bench.once(_synthetic(bench, rows // 10)), _synthetic(bench, rows)
    whole = bench.once(replace(trial, saved=path))
    if whole["status"] == "ok":
        timer = partial(yardsticks.factorisations, whole["report"]["n_regions"], trial.options["region_size"])
        bare = bench.once(Trial("LAPACK", cases.waves(10), label="bare Cholesky", timer=timer))
        bench.check("regions: time / bare factorisations", ratio(whole, bare), most=2.5)
        bench.check("regions: time of ten times the rows", ratio(whole, tenth), most=11)
        check_forecast(bench, whole, "regions")
        _serve(bench, path)


def _serve(bench: Bench, path: Path) -> None:
    def python(*arguments: Any) -> bytes:
        return subprocess.check_output([sys.executable, "-c", *arguments], cwd=Path(__file__).parents[2])

    start = partial(python, FIRST_ANSWER + PEAK_OF_ANSWER, path, json.dumps([0.5] * 8))
    floor, ours = least_times([partial(python, FLOOR), start], bench.by_size(1, 5, 11), 1)
    bench.check(f"Predictor: first answer / {FLOOR}", ours / floor, most=2)
    bench.check("Predictor: peak MB", int(start().split()[-1]) * 1024 / 1e6, most=300)


def _two_workers(bench: Bench, options: Namespace) -> None:
    trial = _synthetic(bench, bench.by_size(400, 200_000, 2_000_000))
    bench.check(
        "one worker / two", ratio(bench.once(trial, workers=1), bench.once(trial, workers=2)), least=1.8
    )


ROWS: dict[str, Callable[[Bench, Namespace], None]] = {
    **{name: partial(_beside_trees, name) for name in TABLES},
    "limit-winds": _winds_limited,
    "limit-synthetic": _synthetic_limited,
    "pairs": _pairs,
    "refresh": _refresh,
    "exact-delays": _exact_delays,
    "exact-protein": partial(_exact, "protein", None, 0.3, 1e-3),
    "exact-flights": partial(_exact, "flights", 60_000, 0.1, 0.05),
    "speed": _speed,
    "two-workers": _two_workers,
}
