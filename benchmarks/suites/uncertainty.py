"""Standard deviations and intervals: their time, and how well they hold."""

import time
import timeit
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import cases
from benchmarks.bench import Bench, add_only_option, ratio
from benchmarks.cases import Case, Data
from benchmarks.processes import Record
from benchmarks.suites.maps import real_map
from benchmarks.suites.targets import run_rows
from benchmarks.trials import Trial

EXACT_ROWS = 32


def add_options(parser: ArgumentParser) -> None:
    parser.add_argument("--cases", type=Path, metavar="DIR", help="holds satellite.npz")
    add_only_option(parser, ROWS)


def run(bench: Bench, options: Namespace) -> None:
    run_rows(bench, options, ROWS)


def _timed(work: Callable[..., Any], *arguments: Any, **keywords: Any) -> tuple[float, Any]:
    began = time.perf_counter()
    result = work(*arguments, **keywords)
    return time.perf_counter() - began, result


def _on_a_map(case: Case, data: Data, client: Any) -> Record:
    from bigkrr import KernelRidge

    model, Z = KernelRidge(**case.parameters, client=client), data.X_test
    model.fit(data.X, data.y).predict(Z[:: 1 + len(Z) // 2000], return_std=True, std_method="nearest")
    fit = _timed(model.fit, data.X, data.y)[0]
    seconds, (_, near) = _timed(model.predict, Z, return_std=True, std_method="nearest")
    few = np.random.default_rng(0).choice(len(Z), EXACT_ROWS, replace=False)
    excess = float((near[few] / model.predict(Z[few], return_std=True)[1]).max()) - 1
    low, high = model.predict_interval(Z).T
    coverage = float(np.mean((low <= data.y_test) & (data.y_test <= high)))
    return {"seconds": seconds, "fit": fit, "excess": excess, "coverage": coverage}


def _satellite(bench: Bench, options: Namespace) -> None:
    record = bench.once(
        Trial("bigkrr", real_map(bench, options, "satellite").case, label="nearest", timer=_on_a_map)
    )
    bench.check(
        "satellite: deviations at all the test rows / the fit",
        ratio(record, record, "seconds", "fit"),
        most=3,
    )
    bench.check(f"satellite: their greatest excess at {EXACT_ROWS} rows", record.get("excess"), most=0.02)
    bench.check("satellite: coverage of 95% intervals", record.get("coverage"), 0.93, 0.97)


def _beside_process(n_new: int, case: Case, data: Data, client: Any) -> Record:
    from sklearn.gaussian_process import GaussianProcessRegressor
    from sklearn.gaussian_process.kernels import RBF

    from bigkrr import KernelRidge

    Z, model = np.resize(data.X_test, (n_new, case.p)), KernelRidge(**case.parameters, client=client)
    model.fit(data.X, data.y).predict(data.X_test, return_std=True)
    fit = _timed(model.fit, data.X, data.y)[0]
    seconds, (_, ours) = _timed(model.predict, Z, return_std=True)
    row = min(timeit.repeat(partial(model.predict, Z[:1], return_std=True), number=1, repeat=9))
    peer = GaussianProcessRegressor(RBF((2 * case.gamma) ** -0.5), alpha=case.alpha, optimizer=None)
    peer_seconds, (_, theirs) = _timed(peer.fit(data.X, data.y).predict, Z, return_std=True)
    gap = float(np.abs(ours / theirs - 1).max())
    return {"seconds": seconds, "fit": fit, "row": row, "peer": peer_seconds, "gap": gap}


def _exact(bench: Bench, options: Namespace) -> None:
    n, n_new = bench.by_size((200, 300), (3000, 10_000), (3000, 10_000))
    record = bench.once(
        Trial("bigkrr", cases.waves(n, gamma=0.2), label="exact", timer=partial(_beside_process, n_new))
    )
    bench.check("exact: bigkrr / GaussianProcessRegressor", ratio(record, record, "seconds", "peer"), most=1)
    bench.check("exact: their greatest relative gap", record.get("gap"), most=1e-3)
    bench.check("exact: one more row / the fit", ratio(record, record, "row", "fit"), most=0.01)


ROWS: dict[str, Callable[[Bench, Namespace], None]] = {"satellite": _satellite, "exact": _exact}
