"""A saved model in `Predictor`: a fresh process's first answer, and one warm row."""

import json
import subprocess
import sys
import timeit
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import cases, oracle
from benchmarks.bench import Bench, add_only_option, ratio
from benchmarks.cases import Case, Data
from benchmarks.processes import Record
from benchmarks.suites.targets import run_rows
from benchmarks.trials import Trial

HEAVY = ("dask", "distributed", "sklearn")
FLOOR = "import numpy, zarr"
FIRST_ANSWER = """
import bigkrr, json, sys
answer = bigkrr.Predictor(sys.argv[1]).predict(json.loads(sys.argv[2]))
print(json.dumps([answer.tolist(), list(sys.modules)]))
"""


def add_options(parser: ArgumentParser) -> None:
    add_only_option(parser, ROWS)


def run(bench: Bench, options: Namespace) -> None:
    run_rows(bench, options, ROWS)


def _fitted(kind: str, n: int) -> tuple[Any, Any, Any]:
    """A model, a row as JSON has it, and the same row as the estimator takes it."""
    import pandas as pd

    from bigkrr import Job, KernelRidge

    X, y, X_test, _ = cases.waves(n).load()
    if kind == "array":
        return KernelRidge(kernel="rbf").fit(X, y), X_test[0].tolist(), X_test[:1]
    days = pd.Timestamp("2024-01-01") + pd.to_timedelta(np.arange(n) % 365, "D")
    table = (
        pd.DataFrame(X).add_prefix("x").assign(town=np.resize(["Oslo", "Bergen"], n), day=days.astype(str))
    )
    target = y if kind == "table" else np.array(["low", "middle", "high"])[np.digitize(y, [-0.3, 0.3])]
    return Job(table.assign(y=target), target="y").run(), table.iloc[0].to_dict(), table[:1]


def _fresh(kind: str, bench: Bench, options: Namespace) -> None:
    model, row, rows = _fitted(kind, bench.by_size(100, 3_000, 3_000))
    model.save(path := bench.scratch / f"{kind}.zarr")

    def python(*arguments: Any) -> bytes:
        checkout = Path(__file__).parents[2]
        return subprocess.check_output([sys.executable, "-c", *arguments], cwd=checkout)

    start = partial(python, FIRST_ANSWER, path, json.dumps(row))
    answer, modules = json.loads(start())
    floor, ours = least_times([partial(python, FLOOR), start], bench.by_size(1, 5, 11), 1)
    expected = model.predict(rows)
    is_same = answer == expected.tolist() if kind == "classifier" else np.allclose(answer, expected, 1e-9)
    records = [
        bench.add({"contender": contender, "case": f"fresh {kind}"}, {"status": "ok", "seconds": seconds})
        for contender, seconds in (("bigkrr", ours), (FLOOR, floor))
    ]
    bench.check(f"fresh {kind}: bigkrr / {FLOOR}", ratio(*records), most=2)
    bench.check(f"fresh {kind}: free of {', '.join(HEAVY)}", float(not set(HEAVY) & set(modules)), least=1)
    bench.check(f"fresh {kind}: answers as the estimator", float(is_same), least=1)


def _warm(kernel: str, p: int, bench: Bench, options: Namespace) -> None:
    case = cases.linear(bench.by_size(100, 3_000, 3_000), p, kernel=kernel)
    timer = partial(_time_one_row, bench.scratch / f"{kernel}-{p}", bench.by_size(2, 15, 60))
    record, title = (
        bench.once(Trial("bigkrr", case, label="one row", timer=timer)),
        f"warm {kernel}, {p} columns",
    )
    bench.check(f"{title}: bigkrr / NumPy", ratio(record, record, below_key="numpy_seconds"), most=3)
    bench.check(
        f"{title}: from a dict / NumPy", ratio(record, record, "dict_seconds", "numpy_seconds"), most=10
    )
    bench.check(f"{title}: relative error", record.get("error"), most=1e-9)


def _intervals(n: int, bench: Bench, options: Namespace) -> None:
    """A model of `auto`, asked for another row each time."""
    import pandas as pd

    from bigkrr import AutoJob, Predictor

    X, y, X_test, _ = cases.waves(bench.by_size(100, min(n, 3_000), n)).load()
    AutoJob(
        pd.DataFrame(X).add_prefix("x").assign(y=y), target="y", out=(path := bench.scratch / f"auto-{n}")
    ).run()
    model, rows = Predictor(path), pd.DataFrame(X_test[:50]).add_prefix("x").to_dict("records")
    passes = [lambda call=call: list(map(call, rows)) for call in (model.predict, model.predict_interval)]
    predicting, bounding = least_times(passes, bench.by_size(2, 5, 11), 1)
    bench.check(f"auto on {n:,} rows: an interval / a prediction", bounding / predicting, most=5)


def _time_one_row(folder: Path, rounds: int, case: Case, data: Data, client: Any) -> Record:
    import pandas as pd

    from bigkrr import Job, KernelRidge, Predictor

    table, row = pd.DataFrame(data.X).add_prefix("x"), data.X_test[0]
    model = KernelRidge(**case.parameters, route="dual", client=client).fit(data.X, data.y)
    model.save(folder / "array")
    on_table = Job(
        table.assign(y=data.y),
        target="y",
        standardize=False,
        intercept=False,
        route="dual",
        **case.parameters,
    ).run()
    on_table.save(folder / "table")
    calls = [
        partial(Predictor(folder / "array").predict, row),
        partial(Predictor(folder / "table").predict, dict(zip(table, row.tolist(), strict=True))),
        partial(_bare_product(case, data.X, model.dual_coef_), row),
    ]
    # The two solves agree only to their tolerance.
    expected = [oracle.product(case, row[None], data.X, one.dual_coef_) for one in (model, on_table, model)]
    error = max(abs(call() / right - 1).item() for call, right in zip(calls, expected, strict=True))
    times = zip(("seconds", "dict_seconds", "numpy_seconds"), least_times(calls, rounds, 20), strict=True)
    return {**dict(times), "error": error}


def _bare_product(case: Case, X: np.ndarray, c: np.ndarray) -> Callable[[np.ndarray], Any]:
    """The quickest plain NumPy: the rows' lengths are known beforehand, and nothing is checked."""
    gamma, squares = case.gamma, np.einsum("ij,ij->i", X, X)

    def matern(z: np.ndarray) -> Any:
        r = 3**0.5 * gamma * np.sqrt(squares - 2 * (X @ z) + z @ z)
        return ((1 + r) * np.exp(-r)) @ c

    def poly(z: np.ndarray) -> Any:
        base = gamma * (X @ z) + 1
        return (base * base * base) @ c

    return {
        "rbf": lambda z: np.exp(-gamma * (squares - 2 * (X @ z) + z @ z)) @ c,
        "abel": lambda z: np.exp(-gamma * np.sqrt(squares - 2 * (X @ z) + z @ z)) @ c,
        "laplacian": lambda z: np.exp(-gamma * np.abs(X - z).sum(axis=1)) @ c,
        "matern": matern,
        "poly": poly,
    }[case.kernel]


def least_times(calls: list[Callable[[], Any]], rounds: int, number: int) -> list[float]:
    """They take turns, so that a busy machine slows them alike."""
    times = [[timeit.timeit(call, number=number) / number for call in calls] for _ in range(rounds)]
    return np.min(times, axis=0).tolist()


ROWS: dict[str, Callable[[Bench, Namespace], None]] = {
    **{f"fresh-{kind}": partial(_fresh, kind) for kind in ("array", "table", "classifier")},
    **{f"intervals-{n}": partial(_intervals, n) for n in (500, 16_000)},
    **{
        f"warm-{kernel}-{p}": partial(_warm, kernel, p)
        for kernel in ("rbf", "abel", "matern", "laplacian", "poly")
        for p in (2, 8, 50)
    },
}
