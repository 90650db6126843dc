"""What runs inside a contender's process: warm up, fit against the clock, then check the answer."""

import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import oracle
from benchmarks.cases import Case, Data
from benchmarks.clusters import connect, task_times
from benchmarks.processes import Record
from benchmarks.rivals import PEERS

WARM_ROWS = 2_048  # Enough for bigkrr to use its compiled loops.
WARM_MAP_ROWS = 40_000  # Enough for it to predict through a tree.


@dataclass(frozen=True)
class Trial:
    contender: str
    case: Case
    options: dict[str, Any] = field(default_factory=dict)  # For the contender's estimator.
    label: str = ""
    repeats: int = 1  # The least time counts.
    checked_rows: int = 20_000  # A larger case has its residual estimated.
    patience: float | None = None  # Seconds after which bigkrr is stopped.
    verbose: bool = False
    is_map: bool = False  # Then bigkrr warms its tree, and also predicts as many rows as it fitted.
    keeps_fitted: bool = False  # Then the record has the fitted values, which the oracle computes.
    keeps_predicted: bool = False  # Then the record has the predictions of the test rows.
    saved: Path | None = None  # Where the model is saved, once it has been timed.
    timer: Callable[[Case, Data, Any], Record] | None = None  # Times something other than a fit.


class Clock:
    """A progress listener that notes when each phase begins."""

    def __init__(self, trial: Trial) -> None:
        self._trial, self._iteration = trial, None
        self._starts = [("starting", time.perf_counter())]

    def __call__(self, update: Any) -> None:
        from bigkrr import FitInterrupted

        now = time.perf_counter()
        elapsed, is_new = now - self._starts[0][1], update.phase != self._starts[-1][0]
        if self._trial.verbose and (is_new or update.iteration != self._iteration):
            print(f"{elapsed:7.0f} s  {update}", flush=True)
        self._iteration = update.iteration
        if is_new:
            self._starts.append((update.phase, now))
        if self._trial.patience is not None and elapsed > self._trial.patience:
            raise FitInterrupted(f"unfinished after {elapsed:.3g} s")

    def phases(self) -> dict[str, float]:
        seconds: dict[str, float] = {}
        stops = [start for _, start in self._starts[1:]] + [time.perf_counter()]
        for (phase, start), stop in zip(self._starts, stops, strict=True):
            seconds[phase] = seconds.get(phase, 0) + stop - start
        return seconds


def run_trials(
    trials: Sequence[Trial], scheduler: str | None, workers: int | None, warm: bool
) -> Iterator[Record]:
    """One record for each trial. They share this process, so they are one contender's."""
    warmed = set()
    with connect(scheduler, workers) as client:
        for trial in trials:
            try:
                data = trial.case.load()
                kind = trial.case.kernel, trial.case.n > WARM_ROWS
                if trial.timer is not None:
                    yield {"status": "ok", **trial.timer(trial.case, data, client)}
                    continue
                if warm and kind not in warmed:
                    _warm_up(trial, data, client)
                    warmed.add(kind)
                yield _measure(trial, data, client, warm)
            except Exception as error:
                if trial.patience is not None and type(error).__name__ == "FitInterrupted":
                    yield {"status": "stopped", "why": str(error)}
                    continue
                traceback.print_exc()
                yield {"status": "failed", "why": f"{type(error).__name__}: {error}"}


def _estimator(trial: Trial, client: Any) -> Any:
    if trial.contender != "bigkrr":
        return PEERS[trial.contender].make(trial.case, **trial.options)
    from bigkrr import KernelRidge

    return KernelRidge(**trial.case.parameters | trial.options, client=client)


def _warm_up(trial: Trial, data: Data, client: Any) -> None:
    X, y = data.X[:WARM_ROWS], data.y[:WARM_ROWS]
    easy = replace(trial, case=replace(trial.case, alpha=10.0, tol=1e-3))
    if trial.contender != "bigkrr":
        options = {"features": 10} if "features" in trial.options else {}
        _estimator(replace(easy, options=options), client).fit(X[:300], y[:300])
        return
    if trial.is_map:
        step = max(trial.case.n // WARM_MAP_ROWS, 1)
        tree = {"gram": "tree"} if trial.case.n > WARM_ROWS else {}
        X, y = data.X[::step], data.y[::step]
        _estimator(replace(trial, options=tree), client).fit(X, y).predict(X)
        return
    if trial.options.get("route") == "centres":
        X, y = data.X[: 4 * WARM_ROWS], data.y[: 4 * WARM_ROWS]
        _estimator(replace(easy, options={"route": "centres", "n_centres": 200}), client).fit(X, y)
        return
    if trial.options.get("route") == "regions":
        _estimator(easy, client).fit(data.X[: 8 * WARM_ROWS], data.y[: 8 * WARM_ROWS])
        return
    choices: list[dict[str, Any]] = [{}]
    if trial.case.n > WARM_ROWS and trial.case.kernel != "linear":
        # Between them, every loop that a larger fit may use, on every worker.
        choices += [
            {"solver": "cg", "gram": "zarr", "precision": precision, "tile_size": 512}
            for precision in ("mixed", "float64")
        ]
    for options in choices:
        _estimator(replace(easy, options=options), client).fit(X, y)


def _measure(trial: Trial, data: Data, client: Any, warm: bool) -> Record:
    model, record = _estimator(trial, client), {"status": "ok"}
    is_ours = trial.contender == "bigkrr"
    if is_ours and warm:  # Planning would warm a cold start.
        record |= _plan(model, data, trial.verbose)
    fits = [_fit(model, trial, data, client) for _ in range(trial.repeats)]
    record |= min(fits, key=lambda fit: fit["seconds"])
    began = time.time()
    predicted = np.asarray(model.predict(data.X_test))
    result: Record = {**record, "_predicting": (began, time.time()), "predict_seconds": time.time() - began}
    if is_ours:
        result |= {"report": asdict(model.report_), "history": model.history_}
        result |= _predict_as_many(model, trial, data) if trial.is_map else {}
        result |= {} if warm else _plan(model, data, False)
        result |= {"distance": model.report_.distance} if model.report_.distance is not None else {}
    if trial.keeps_predicted:
        result["_predicted"] = predicted.tolist()
    if trial.saved:
        model.save(trial.saved)
    if hasattr(model, "centres_"):
        result["n_centres"] = model.report_.n_centres
        if trial.keeps_fitted:
            result["_fitted"] = oracle.product(trial.case, data.X, model.centres_, model.dual_coef_).tolist()
    elif trial.case.kernel == "linear" and hasattr(model, "coef_") and trial.case.p <= 10_000:
        result |= {"_coef": model.coef_.tolist(), **oracle.primal_residual(trial.case, data, model.coef_.T)}
    elif trial.case.kernel == "poly" and is_ours and model.report_.route == "primal":
        result |= oracle.cubic_residual(trial.case, data, model.predict(data.X))
    elif hasattr(model, "dual_coef_"):
        result |= oracle.dual_residual(trial.case, data, model.dual_coef_, trial.checked_rows)
        if trial.keeps_fitted:  # To the residual, which is checked above.
            result["_fitted"] = (data.y - trial.case.alpha * model.dual_coef_).tolist()
    return result | oracle.held_out_errors(data.y_test, predicted)


def _predict_as_many(model: Any, trial: Trial, data: Data) -> Record:
    """At new points, each near a training row. A sample of them is compared with the exact sums."""
    random = np.random.default_rng(0)
    Z = data.X + random.normal(0, 0.01 / trial.case.gamma, data.X.shape)
    start = time.perf_counter()
    predicted = model.predict(Z)
    seconds, rows = time.perf_counter() - start, random.choice(len(Z), trial.checked_rows // 4)
    exact = oracle.product(trial.case, Z[rows], data.X, model.dual_coef_)
    error = np.linalg.norm(predicted[rows] - exact) / np.linalg.norm(exact)
    return {"as_many_seconds": seconds, "as_many_error": float(error)}


def _plan(model: Any, data: Data, verbose: bool) -> Any:
    plan = model.set_params(progress=False).plan(data.X, data.y)
    if verbose:
        print(plan.describe(), flush=True)
    return {"plan": plan.to_json(), "predicted_seconds": plan.seconds}


def _fit(model: Any, trial: Trial, data: Data, client: Any) -> Record:
    record: Record = {}
    with nullcontext() if client is None else task_times(client) as tasks:
        clock = Clock(trial)
        if trial.contender == "bigkrr":
            model.set_params(progress=clock)
        began, start = time.time(), time.perf_counter()
        model.fit(data.X, data.y)
        record |= {"seconds": time.perf_counter() - start, "_fitting": (began, time.time())}
        if trial.contender == "bigkrr":
            record["phases"] = clock.phases()
            model.set_params(progress=False)
    if tasks is not None:
        record["split"] = tasks.split(record["seconds"], model.report_.tiles_computed > 0)
    return record
