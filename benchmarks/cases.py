"""The problems. A case holds a recipe for its data, which each contender's process follows for itself."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from importlib.metadata import distribution
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np


class Data(NamedTuple):
    X: Any
    y: np.ndarray
    X_test: Any
    y_test: np.ndarray


@dataclass(frozen=True)
class Case:
    name: str
    n: int
    p: int
    load: Callable[[], Data]
    kernel: str = "rbf"
    gamma: float = 0.05
    alpha: float = 0.1
    tol: float = 1e-6

    @property
    def parameters(self) -> dict[str, Any]:
        return {"kernel": self.kernel, "gamma": self.gamma, "alpha": self.alpha, "tol": self.tol}


def from_file(path: Path, rows: int | None = None, **parameters: Any) -> Case:
    """An .npz with X, y, X_test and y_test, or its first rows."""
    with np.load(path) as arrays:
        if missing := set(Data._fields) - set(arrays):
            raise SystemExit(f"{path} has no {', '.join(sorted(missing))}; a case needs {Data._fields}.")
        n, p = arrays["X"][:rows].shape
    return Case(path.stem, n, p, partial(_read, path.absolute(), rows), **parameters)


def flights(folder: Path, rows: int | None = None, **parameters: Any) -> Case:
    """Arrival delays from H. Wickham's nycflights13: all 294,611 training rows, or a seeded sample."""
    path = folder / "flights.npz" if rows is None else folder / str(rows) / "flights.npz"
    if not path.exists():
        values = _flight_values()
        train, test = np.delete(values, np.s_[::10], axis=0), values[::10]
        if rows is not None:
            train, test = train[np.random.default_rng(0).permutation(len(train))[:rows]], test[:: _thin(rows)]
        train, test = ((part - train.mean(axis=0)) / train.std(axis=0) for part in (train, test))
        path.parent.mkdir(exist_ok=True)
        X, X_test = np.ascontiguousarray(train[:, :-1]), np.ascontiguousarray(test[:, :-1])
        np.savez(path, X=X, y=train[:, -1], X_test=X_test, y_test=test[:, -1])
    return from_file(path, **parameters)


def flights_file() -> Path:
    # The package cannot be imported without pkg_resources.
    return Path(str(distribution("nycflights13").locate_file("nycflights13/data/flights.csv.zip")))


def waves(n: int, frequency: float = 0.3, **parameters: Any) -> Case:
    """Synthetic: 8 uniform features of unit variance; y is a sum of 64 plane waves, plus noise of 0.1."""
    return Case("synthetic waves", n, 8, partial(_waves, n, frequency), **parameters)


def linear(n: int, p: int, **parameters: Any) -> Case:
    """Synthetic: Gaussian X, β and noise."""
    defaults: dict[str, Any] = {"kernel": "linear", "alpha": 10.0, "gamma": 1 / p}
    return Case("synthetic linear", n, p, partial(_linear, n, p), **defaults | parameters)


def clusters(n: int, **parameters: Any) -> Case:
    """Synthetic: 200 clusters of unequal sizes on a map of 360 × 180, with deviations from 0.001 to 0.3."""
    return Case("clusters", n, 2, partial(_clusters, n), **parameters)


def times(n: int, **parameters: Any) -> Case:
    """Synthetic: one column of times, whose gaps are log-normal, so that they come in bursts and pauses."""
    return Case("times", n, 1, partial(_times, n), **parameters)


def _thin(rows: int) -> int:
    """A small case gets fewer test rows, or a dense peer's predictions would outgrow its fit."""
    return 1 if rows >= 100_000 else max(32_000 // min(rows, 8_000), 1)


def _read(path: Path, rows: int | None) -> Data:
    with np.load(path) as arrays:
        return Data(*(arrays[name][:rows] for name in Data._fields))


@cache
def _flight_values() -> np.ndarray:
    import pandas as pd

    raw = pd.read_csv(flights_file())
    columns = [
        raw.month,
        raw.day,
        pd.to_datetime(raw[["year", "month", "day"]]).dt.day_of_week,
        *(clock - 40 * (clock // 100) for clock in (raw.sched_dep_time, raw.sched_arr_time)),  # In minutes.
        raw.dep_delay,
        raw.air_time,
        raw.distance,
        raw.arr_delay,
    ]
    values = np.column_stack(columns).astype(float)
    return values[np.isfinite(values).all(axis=1)]


def _waves(n: int, frequency: float) -> Data:
    random = np.random.default_rng(0)
    directions, phases = random.normal(0, frequency, (64, 8)), random.uniform(0, 2 * np.pi, 64)
    X = random.uniform(-(3**0.5), 3**0.5, (n + min(n, 5_000), 8))
    y = random.normal(0, 0.1, len(X))
    for direction, phase in zip(directions, phases, strict=True):
        y += np.cos(X @ direction + phase) / 32**0.5
    return Data(X[:n], y[:n], X[n:], y[n:])


def _clusters(n: int) -> Data:
    random = np.random.default_rng(0)
    centres, widths = random.uniform(0, (360, 180), (200, 2)), 10 ** random.uniform(-3, -0.5, (200, 1))
    own = random.choice(200, n + min(n, 5_000), p=random.dirichlet(np.ones(200)))
    X = centres[own] + widths[own] * random.standard_normal((len(own), 2))
    y = (
        np.sin(X[:, 0] / 20) * np.cos(X[:, 1] / 15)
        + np.sin(X.sum(axis=1)) / 4
        + random.normal(0, 0.03, len(X))
    )
    return Data(X[:n], y[:n], X[n:], y[n:])


def _times(n: int) -> Data:
    random = np.random.default_rng(0)
    t = np.cumsum(random.lognormal(-2, 1.5, n + min(n, 5_000)))
    y = np.sin(t / 50) + np.sin(t / 7) / 2 + random.normal(0, 0.03, len(t))
    held = random.choice(len(t), len(t) - n, replace=False)
    return Data(np.delete(t, held)[:, None], np.delete(y, held), t[held, None], y[held])


def _linear(n: int, p: int) -> Data:
    random = np.random.default_rng(0)
    X = random.standard_normal((n + 200, p))
    y = X @ random.standard_normal(p) + random.standard_normal(len(X))
    return Data(X[:n], y[:n], X[n:], y[n:])
