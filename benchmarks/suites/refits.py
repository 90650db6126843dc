"""Work that is repeated: many targets beside himalaya, and warm starts beside fresh fits."""

import time
import warnings
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import cases
from benchmarks.bench import Bench, add_only_option, ratio
from benchmarks.cases import Case, Data
from benchmarks.processes import Record
from benchmarks.suites.targets import real_trial, run_rows, with_kernel
from benchmarks.trials import Trial

ALPHAS = np.logspace(1, 6, 10)
FOLDS = 5
NEW_SHARE = 0.01
TURNS = 3


def add_options(parser: ArgumentParser) -> None:
    parser.add_argument("--cases", type=Path, metavar="DIR", help="holds protein.npz")
    add_only_option(parser, ROWS)


def run(bench: Bench, options: Namespace) -> None:
    run_rows(bench, options, ROWS)


def _responses(n: int, p: int, n_targets: int) -> Data:
    """Ten directions of X drive the targets, each with its own share of noise."""
    random = np.random.default_rng(0)
    X, Y = random.standard_normal((n, p)), np.empty((n, n_targets))
    drives = X @ random.standard_normal((p, 10)) / p**0.5
    for first in range(0, n_targets, 1000):
        part = Y[:, first : first + 1000]
        part[...] = (
            drives @ random.standard_normal((10, part.shape[1])) * random.lognormal(-1, 1, part.shape[1])
        )
        part += random.standard_normal(part.shape)
    return Data(X, Y, X[:10], Y[:10])


def _search(is_ours: bool, case: Case, data: Data, client: Any) -> Record:
    from sklearn.model_selection import GroupKFold

    folds = list(GroupKFold(FOLDS).split(data.X, groups=np.arange(case.n) * 10 // case.n))
    if is_ours:
        from bigkrr import KernelRidgeCV

        scoring = "neg_mean_squared_error"
        model = KernelRidgeCV(
            ALPHAS, cv=folds, kernel="linear", scoring=scoring, alpha_per_target=True, client=client
        )
    else:
        from himalaya.kernel_ridge import KernelRidgeCV

        model = KernelRidgeCV(ALPHAS, cv=folds, kernel="linear")
    with warnings.catch_warnings(action="ignore"):
        began, start = time.time(), time.perf_counter()
        model.fit(data.X, data.y)
    record = {"seconds": time.perf_counter() - start, "_fitting": (began, time.time())}
    return record | {"_alphas": np.asarray(model.alpha_ if is_ours else model.best_alphas_).tolist()}


def _many(n: int, p: int, n_targets: int) -> Trial:
    case = Case(f"{n_targets:,} targets", n, p, partial(_responses, n, p, n_targets), "linear")
    return Trial("bigkrr", case, timer=partial(_search, True))


def _beside_himalaya(bench: Bench, options: Namespace) -> None:
    trial = _many(*bench.by_size((60, 80, 30), *[(1200, 1500, 2000)] * 2))
    ours = bench.series([trial, trial])[-1]
    if find_spec("himalaya"):
        theirs = bench.series(
            [replace(trial, contender="himalaya's search", timer=partial(_search, False))] * 2
        )[-1]
        bench.check("targets: himalaya / bigkrr", ratio(theirs, ours), least=1)
        if ours["status"] == theirs["status"] == "ok":
            same = float(np.isclose(ours["_alphas"], theirs["_alphas"], rtol=1e-3).mean())
            bench.check("targets: share with the same alpha", same, least=0.99)


def _inside_limit(bench: Bench, options: Namespace) -> None:
    peak = bench.once(_many(*bench.by_size((60, 80, 300), (1500, 2000, 20_000), (3000, 4000, 50_000)))).get(
        "peak_bytes"
    )
    bench.check("many targets: peak GB", peak and peak / 1e9, most=4)


def _refit(case: Case, data: Data, client: Any) -> Record:
    """The best times of a fresh fit and of a warm start, after 1% more rows."""
    from bigkrr import KernelRidge

    options = case.parameters | {"client": client}

    def timed(start: Any = None) -> tuple[float, Any]:
        began = time.perf_counter()
        model = KernelRidge(**options).fit(data.X, data.y, start=start)
        return time.perf_counter() - began, model.predict(data.X_test)

    old = round(case.n / (1 + NEW_SHARE))
    earlier = KernelRidge(**options).fit(data.X[:old], data.y[:old])
    turns = [(timed(), timed(earlier)) for _ in range(TURNS)]
    (fresh, wanted), (warm, found) = (min(side, key=itemgetter(0)) for side in zip(*turns, strict=True))
    return {
        "seconds": warm,
        "fresh": fresh,
        "gap": float(np.linalg.norm(found - wanted) / np.linalg.norm(wanted)),
    }


def _warm(case: Case, most: float, bench: Bench) -> None:
    record = bench.once(Trial("bigkrr", case, label="warm start", timer=_refit))
    bench.check(f"{case.name}: warm / fresh", ratio(record, record, "seconds", "fresh"), most=most)
    bench.check(f"{case.name}: relative gap in predictions", record.get("gap"), most=100 * case.tol)


def _warm_dual(name: str, bench: Bench, options: Namespace) -> None:
    _warm(real_trial(bench, options, name).case, 1.0, bench)


def _warm_primal(p: int, bench: Bench, options: Namespace) -> None:
    n = bench.by_size(2000, 40_000_000 // p, 200_000_000 // p)
    _warm(replace(cases.linear(n, p), name=f"{p:,} columns"), 0.1, bench)


def _warm_cubic(bench: Bench, options: Namespace) -> None:
    case = with_kernel("protein", "poly", bench, options).case
    _warm(replace(case, name="protein, cubic"), 0.1, bench)


ROWS: dict[str, Callable[[Bench, Namespace], None]] = {
    "targets": _beside_himalaya,
    "many-targets": _inside_limit,
    "warm-dual": partial(_warm_dual, "protein"),
    "warm-primal": partial(_warm_primal, 100),
    "warm-cubic": _warm_cubic,
}
