"""What a search, and a loss other than the square, cost in ridge fits. Prints JSON.

    python benchmarks/tuning.py --case protein-20k.npz --gamma 1

Without --case it runs on a little synthetic data. Every search includes its refit on all the rows.
"""

import argparse
import json
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import suppress
from functools import partial
from multiprocessing import get_context
from typing import Any

import numpy as np
from sklearn import kernel_ridge
from sklearn.model_selection import KFold

import bigkrr

ALPHAS = np.logspace(-2, 2, 20)
FOLDS = 5
WILD_SHARE = 0.05
PARTS = ("holdout", "folds", "primal", "losses")


def seconds(estimator: Any, X: Any, y: Any, repeats: int = 1) -> float:
    """The quickest of some fits."""
    times = []
    for _ in range(repeats):
        began = time.perf_counter()
        estimator.fit(X, y)
        times.append(time.perf_counter() - began)
    return min(times)


def synthetic(n_rows: int, n_columns: int) -> dict[str, Any]:
    random = np.random.default_rng(0)
    X = random.standard_normal((n_rows + n_rows // 10, n_columns))
    y = np.sin(X[:, 0]) + X[:, 1] / 2 + 0.3 * random.standard_normal(len(X))
    return {"X": X[:n_rows], "y": y[:n_rows], "X_test": X[n_rows:], "y_test": y[n_rows:]}


def holdout(case: Any, kernel: dict[str, Any]) -> dict[str, Any]:
    """The least alpha's fit is the slowest."""
    single = seconds(bigkrr.KernelRidge(ALPHAS[0], **kernel), case["X"], case["y"])
    search = seconds(bigkrr.KernelRidgeCV(ALPHAS, cv=0.2, **kernel), case["X"], case["y"])
    return {"slowest_fit_seconds": single, "search_seconds": search, "fits": search / single}


def folds(case: Any, kernel: dict[str, Any], peer_seconds: float | None) -> dict[str, Any]:
    """GridSearchCV's time is that of one fold's fit, times their number. Its scoring and refit come free."""
    X, y = case["X"], case["y"]
    if peer_seconds is None:
        train, _ = next(KFold(FOLDS).split(X))
        # OpenBLAS has crashed on matrices of this size, and that is no win: the ratio is then null.
        with suppress(BrokenProcessPool), ProcessPoolExecutor(1, get_context("spawn")) as pool:
            peer = kernel_ridge.KernelRidge(**kernel)
            peer_seconds = pool.submit(seconds, peer, X[train], y[train]).result()
    model = bigkrr.KernelRidgeCV(ALPHAS, cv=FOLDS, **kernel)
    search = seconds(model, X, y)
    return {
        "sklearn_fit_seconds": peer_seconds or "crashed",
        "search_seconds": search,
        "times_as_fast": peer_seconds and peer_seconds * len(ALPHAS) * FOLDS / search,
        "alpha": model.alpha_,
        "pruned": int(model.cv_results_["pruned"].sum()),
    }


def primal(n_rows: int) -> dict[str, Any]:
    case, result = synthetic(n_rows, 100), {"rows": n_rows, "columns": 100}
    timed = partial(seconds, X=case["X"], y=case["y"], repeats=2)
    single = timed(bigkrr.KernelRidge(fit_intercept=True))
    search = partial(bigkrr.KernelRidgeCV, ALPHAS, kernel="linear", fit_intercept=True)
    return result | {
        "fit_seconds": single,
        "fits": timed(search(cv=FOLDS)) / single,
        "fits_with_shuffled_folds": timed(search(cv=KFold(FOLDS, shuffle=True, random_state=0))) / single,
    }


def losses(case: Any, kernel: dict[str, Any], alpha: float) -> dict[str, Any]:
    """Logistic regression tells targets above the median from the rest. Huber's targets are partly wild."""
    X, y, random = case["X"], case["y"], np.random.default_rng(0)
    wild = y + (random.random(len(y)) < WILD_SHARE) * 20 * y.std() * random.standard_normal(len(y))
    options = {"alpha": alpha, "fit_intercept": True, **kernel}
    ridge, huber = bigkrr.KernelRidge(**options), bigkrr.KernelHuberRegressor(**options)
    single = seconds(ridge, X, wild)
    result: dict[str, Any] = {"ridge_seconds": single}
    for name, model, target in (
        ("logistic", bigkrr.KernelLogisticRegression(**options), y > np.median(y)),
        ("huber", huber, wild),
    ):
        cost = seconds(model, X, target) / single
        result[name] = {"fits": cost, "steps": model.n_iter_, "gradient_norm": model.gradient_norm_}
    for name, model in (("ridge", ridge), ("huber", huber)):
        errors = model.predict(case["X_test"]) - case["y_test"]
        result[f"{name}_clean_test_rmse"] = float(np.sqrt(np.mean(errors**2)))
    return result


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--case", help="an .npz file with X, y, X_test and y_test")
    parser.add_argument("--gamma", type=float, default=0.1)
    parser.add_argument("--alpha", type=float, default=0.1, help="for the losses")
    parser.add_argument("--sklearn-seconds", type=float, help="one fold's fit, if it has been timed already")
    parser.add_argument("--primal-rows", type=int, help="by default 2,000,000 with --case, and else 5,000")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    given = parser.parse_args(arguments)
    case = dict(np.load(given.case)) if given.case else synthetic(300, 4)
    kernel = {"kernel": "rbf", "gamma": given.gamma}
    warnings.filterwarnings("ignore", "The best .* edge of its grid")
    bigkrr.KernelRidge(100, **kernel).fit(case["X"], case["y"])  # Loads the compiled loops.
    parts = {
        "holdout": lambda: holdout(case, kernel),
        "folds": lambda: folds(case, kernel, given.sklearn_seconds),
        "primal": lambda: primal(given.primal_rows or (2_000_000 if given.case else 5_000)),
        "losses": lambda: losses(case, kernel, given.alpha),
    }
    print(json.dumps({"rows": len(case["X"])} | {name: parts[name]() for name in given.only}, indent=2))


if __name__ == "__main__":
    main()
