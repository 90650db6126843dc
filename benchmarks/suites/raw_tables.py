"""`bigkrr auto` on raw files, beside CatBoost and LightGBM on the same split."""

import statistics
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
from benchmarks.boosting import RIVALS, scores_of, with_categories
from benchmarks.processes import Record
from benchmarks.signals import SIGNALS
from benchmarks.suites.targets import MissingCase, add_row_options, run_rows

Split = tuple[pd.DataFrame, pd.DataFrame]

CLASSES = {
    "adult": "income",
    "bank_marketing": "deposit",
    "churn": "churn",
    "online_shoppers": "Revenue",
    "electricity": "class",
    "students_dropout": "Target",
    "splice": "target",
    "letter": "target",
}
NUMBERS = {
    "wine_quality": "quality",
    "bike_sharing": "cnt",
    "cpu_act": "target",
    "house_16H": "target",
    "ames": "Sale_Price",
}
UNEVEN_NOISE = "bike_sharing", "housing"
MOST_ROWS = 20_000
TINY_ROWS = 150


def add_options(parser: ArgumentParser) -> None:
    add_row_options(parser)
    parser.add_argument("--files", type=Path, metavar="DIR", help="holds housing, wine, abalone and tables/")
    add_only_option(parser, ROWS)


def run(bench: Bench, options: Namespace) -> None:
    run_rows(bench, options, ROWS)
    _check_means(bench)


def _find(folder: Path | None, name: str) -> Path:
    if not (folder and (folder / name).exists()):
        raise MissingCase(f"{name} is not among the --cases or --files")
    return folder / name


def _split(frame: pd.DataFrame, target: str, most_rows: int | None = None) -> Split:
    """A random fifth is held out."""
    frame = frame.rename(columns={target: "y"}).sample(frac=1, random_state=0)[:most_rows]
    return frame[len(frame) // 5 :], frame[: len(frame) // 5]


def _of_file(name: str, target: str, options: Namespace, is_distinct: bool = False, **reading: Any) -> Split:
    frame = pd.read_csv(_find(options.files, name), **reading)
    return _split(frame.drop_duplicates() if is_distinct else frame, target)


def _of_table(name: str, target: str, options: Namespace) -> Split:
    return _split(pd.read_csv(_find(options.files, f"tables/{name}.csv.gz")), target, MOST_ROWS)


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
    flags += ("--categorical", "y") * (name in CLASSES)
    known = next((one for one in bench.records if heading.items() <= one.items()), None)
    record = known or bench.command(heading, [*arguments, "../train.csv", *flags], folder)
    if record["status"] == "ok" and not known:
        from bigkrr import load

        model, test = load(folder / "bigkrr/model"), pd.read_csv(folder / "test.csv")
        record |= scores_of(model, test, test.y) | {"why": record["_output"].get("learnt", [""])[0]}
        if name not in CLASSES:
            inside = {level: test.y.between(*model.predict_interval(test, level).T) for level in (0.8, 0.95)}
            fifths = np.array_split(inside[0.8].to_numpy()[np.argsort(model.predict(test))], 5)
            record |= {
                "coverage": float(inside[0.95].mean()),
                "fifths": [float(one.mean()) for one in fifths],
            }
    return record


def _boosted(bench: Bench, name: str) -> Record:
    """The better of the rivals that are installed."""
    train, test = (pd.read_csv(bench.scratch / name / f"{part}.csv") for part in ("train", "test"))
    X, records = with_categories(pd.concat([train, test]).drop(columns="y")), []
    for contender, fit in RIVALS.items():
        outcome: Record = {"status": "not installed"}
        if find_spec(contender.lower()):
            began, model = time.perf_counter(), fit(X[: len(train)], train.y, name in CLASSES)
            outcome = {"status": "ok", "seconds": time.perf_counter() - began}
            outcome |= scores_of(model, X[len(train) :], test.y)
        records.append(bench.add({"contender": contender, "case": name}, outcome))
    return min(records, key=lambda record: record.get("error", np.inf))


def _beside_trees(
    name: str, make: Callable[[Namespace], Split], most: float, bench: Bench, options: Namespace
) -> None:
    ours = _command(bench, name, make(options), "auto")
    ours["over_trees"] = ratio(ours, _boosted(bench, name), "error")
    bench.check(
        f"{name}: {'log-loss' if name in CLASSES else 'RMSE'} / the trees'", ours["over_trees"], most=most
    )
    if name not in CLASSES:
        bench.check(f"{name}: coverage of 95% intervals", ours.get("coverage"), 0.93, 0.97)
    for end in (min, max) * (name in UNEVEN_NOISE and "fifths" in ours):
        bench.check(
            f"{name}: {end.__name__}. coverage of 80% intervals in a fifth", end(ours["fifths"]), 0.72, 0.88
        )


def _check_means(bench: Bench) -> None:
    """The geometric mean of each group of tables that has been run whole."""
    found = {record["case"]: record["over_trees"] for record in bench.records if record.get("over_trees")}
    for title, names, most in (("classes", CLASSES, 0.97), ("numbers", NUMBERS, 1.0)):
        if names.keys() <= found.keys():
            mean = statistics.geometric_mean(found[name] for name in names)
            bench.check(f"{title}: geometric mean of the error / the trees'", mean, most=most)


def _wide(bench: Bench, options: Namespace) -> None:
    """Five of the columns matter."""
    X = np.random.default_rng(0).standard_normal((2500, bench.by_size(20, 1000, 5000))).round(3)
    frame = pd.DataFrame(X).add_prefix("x").assign(y=X[:, :5].sum(axis=1))
    ours = _command(bench, "wide", _split(frame, "y"), "auto")
    bench.check("wide: seconds", ours.get("seconds"), most=60)
    bench.check("wide: R²", ours.get("r2"))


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
    **{name: (partial(_of_table, name, target), 1.15) for name, target in (CLASSES | NUMBERS).items()},
}
ROWS: dict[str, Callable[[Bench, Namespace], None]] = {
    **{name: partial(_beside_trees, name, make, most) for name, (make, most) in TABLES.items()},
    **{f"signal-{name.replace(' ', '-')}": partial(_signal, name) for name in SIGNALS},
    "satellite": _satellite,
    "wide": _wide,
    "time": _time,
}
