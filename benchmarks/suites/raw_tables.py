"""`bigkrr auto` on raw files, beside LightGBM on the same split."""

import time
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from benchmarks import cases
from benchmarks.bench import Bench, add_only_option, ratio
from benchmarks.processes import Record
from benchmarks.signals import SIGNALS
from benchmarks.suites.targets import MissingCase, run_rows

Split = tuple[pd.DataFrame, pd.DataFrame]

EARLY_STOPPED = {
    "n_estimators": 3000,
    "learning_rate": 0.05,
    "num_leaves": 63,
    "subsample": 0.8,
    "subsample_freq": 1,
    "colsample_bytree": 0.8,
}
PATIENCE = 50
TINY_ROWS = 150


def add_options(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--cases", type=Path, metavar="DIR", help="holds NAME.npz for protein, pol and satellite"
    )
    parser.add_argument("--files", type=Path, metavar="DIR", help="holds the housing, wine and abalone files")
    add_only_option(parser, ROWS)


def run(bench: Bench, options: Namespace) -> None:
    run_rows(bench, options, ROWS)


def _find(folder: Path | None, name: str) -> Path:
    if not (folder and (folder / name).exists()):
        raise MissingCase(f"{name} is not among the --cases or --files")
    return folder / name


def _split(frame: pd.DataFrame, target: str) -> Split:
    """A random fifth is held out."""
    frame = frame.rename(columns={target: "y"}).sample(frac=1, random_state=0)
    return frame[len(frame) // 5 :], frame[: len(frame) // 5]


def _of_file(name: str, target: str, options: Namespace, is_distinct: bool = False, **reading: Any) -> Split:
    frame = pd.read_csv(_find(options.files, name), **reading)
    return _split(frame.drop_duplicates() if is_distinct else frame, target)


def _of_case(name: str, options: Namespace) -> Split:
    data = cases.from_file(_find(options.cases, f"{name}.npz")).load()
    train, test = (pd.DataFrame(X).add_prefix("x").assign(y=y) for X, y in (data[:2], data[2:]))
    return train.sample(frac=1, random_state=0), test


def _flights(options: Namespace) -> Split:
    return _split(
        pd.read_csv(cases.flights_file()).dropna(subset="arr_delay").sample(50_000, random_state=0),
        "arr_delay",
    )


def _command(bench: Bench, name: str, split: Split, *arguments: str) -> Record:
    """From the launch to the saved model; then scored."""
    folder, most = bench.scratch / name, bench.by_size(TINY_ROWS, 4000, None)
    folder.mkdir(exist_ok=True)
    for part, frame in zip(("train", "test"), split, strict=True):
        frame[:most].to_csv(folder / f"{part}.csv", index=False)
    heading = {"contender": "bigkrr", "case": name, "label": " ".join(arguments)}
    flags = "--target", "y", "--out", "model", "--overwrite", "--no-progress"
    known = next((one for one in bench.records if heading.items() <= one.items()), None)
    record = known or bench.command(heading, [*arguments, "../train.csv", *flags], folder)
    if record["status"] == "ok" and not known:
        from bigkrr import load

        model, test = load(folder / "bigkrr/model"), pd.read_csv(folder / "test.csv")
        record |= _scores(test.y, model.predict(test)) | {"why": record["_output"].get("learnt", [""])[0]}
        low, high = model.predict_interval(test).T
        record["coverage"] = float(test.y.between(low, high).mean())
    return record


def _boosted(bench: Bench, name: str) -> Record:
    """The better of LightGBM's defaults and of stopping early on a tenth of the rows. Text is given as categories."""
    if find_spec("lightgbm") is None:
        return bench.add({"contender": "LightGBM", "case": name}, {"status": "not installed"})
    import lightgbm

    train, test = (pd.read_csv(bench.scratch / name / f"{part}.csv") for part in ("train", "test"))
    both = pd.concat([train, test]).drop(columns="y")
    both = both.astype(
        {column: "category" for column in both if not pd.api.types.is_numeric_dtype(both[column])}
    )
    both.columns = range(both.shape[1])
    X, Z, y, tenth, records = both[: len(train)], both[len(train) :], train.y, len(train) // 10, []
    stopping = {
        "eval_set": [(X[:tenth], y[:tenth])],
        "callbacks": [lightgbm.early_stopping(PATIENCE, verbose=False)],
    }
    for label, parameters, first, keywords in (
        ("defaults", {}, 0, {}),
        ("early-stopped", EARLY_STOPPED, tenth, stopping),
    ):
        began = time.perf_counter()
        model = lightgbm.LGBMRegressor(**parameters, verbose=-1).fit(X[first:], y[first:], **keywords)
        outcome = {
            "status": "ok",
            "seconds": time.perf_counter() - began,
            **_scores(test.y, model.predict(Z)),
        }
        records.append(bench.add({"contender": "LightGBM", "case": name, "label": label}, outcome))
    return min(records, key=lambda record: record["test_rmse"])


def _scores(y: pd.Series, predicted: Any) -> Record:
    error = float(np.sqrt(np.mean((y - predicted) ** 2)))
    return {"test_rmse": error, "r2": 1 - error**2 / float(np.var(y))}


def _beside_trees(
    name: str, make: Callable[[Namespace], Split], most: float, bench: Bench, options: Namespace
) -> None:
    ours = _command(bench, name, make(options), "auto")
    bench.check(f"{name}: RMSE / LightGBM's", ratio(ours, _boosted(bench, name), "test_rmse"), most=most)
    bench.check(f"{name}: coverage of 95% intervals", ours.get("coverage"), 0.93, 0.97)


def _signal(name: str, bench: Bench, options: Namespace) -> None:
    ours = _command(bench, name, _split(SIGNALS[name](5000)[0], "y"), "auto")
    theirs = _boosted(bench, name).get("r2")
    bench.check(f"{name}: R²", ours.get("r2"), least=0.9 if name == "timestamp" else theirs and theirs - 0.02)


def _satellite(bench: Bench, options: Namespace) -> None:
    ours = _command(bench, "satellite", _of_case("satellite", options), "auto", "--kernel", "abel")
    bench.check("satellite: RMSE", ours.get("test_rmse"), most=1.5)


def _time(bench: Bench, options: Namespace) -> None:
    auto, tune = (_command(bench, "housing", _housing(options), command) for command in ("auto", "tune"))
    bench.check("housing: auto / tune, time", ratio(auto, tune), most=1 / 3)


_housing = partial(_of_file, "housing.csv", "median_house_value")
TABLES: dict[str, tuple[Callable[[Namespace], Split], float]] = {
    "housing": (_housing, 0.97),
    "protein": (partial(_of_case, "protein"), 0.95),
    "pol": (partial(_of_case, "pol"), 0.75),
    "wine": (partial(_of_file, "winequality-red.csv", "quality", is_distinct=True, sep=";"), 1),
    "abalone": (partial(_of_file, "abalone.data", "i", names=list("abcdefghi")), 1),
    "flights": (_flights, 1),
}
ROWS: dict[str, Callable[[Bench, Namespace], None]] = {
    **{name: partial(_beside_trees, name, make, most) for name, (make, most) in TABLES.items()},
    **{f"signal-{name.replace(' ', '-')}": partial(_signal, name) for name in SIGNALS},
    "satellite": _satellite,
    "time": _time,
}
