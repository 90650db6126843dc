"""Synthetic tables, each with one ordinary signal that a plain encoding loses. They come with the noiseless target."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

Signal = Callable[[np.random.Generator, int], tuple[Any, np.ndarray]]


def _levels(random: np.random.Generator, n: int) -> tuple[Any, np.ndarray]:
    codes = random.integers(120, size=n)
    return [f"shop {code}" for code in codes], random.normal(size=120)[codes]


def _empty_cells(random: np.random.Generator, n: int) -> tuple[Any, np.ndarray]:
    is_empty = random.random(n) < 0.3
    return np.where(is_empty, np.nan, random.normal(size=n)), 2.0 * is_empty


def _log_normal(random: np.random.Generator, n: int) -> tuple[Any, np.ndarray]:
    logs = random.normal(size=n)
    return np.exp(2.5 * logs), logs


def _normal(random: np.random.Generator, n: int) -> tuple[Any, np.ndarray]:
    values = random.normal(size=n)
    return values, 1.2 * values


def _timestamps(random: np.random.Generator, n: int) -> tuple[Any, np.ndarray]:
    times = pd.Timestamp("2022-01-01") + pd.to_timedelta(random.integers(2 * 365 * 24 * 60, size=n), "min")
    waves = np.sin(2 * np.pi * times.hour / 24) + np.cos(2 * np.pi * times.dayofyear / 365)
    return times, np.asarray(waves + (times.dayofweek >= 5))


def _table(
    signal: Signal, n: int, link: Callable[[Any], Any] = np.asarray
) -> tuple[pd.DataFrame, np.ndarray]:
    random = np.random.default_rng(0)
    (cells, effect), others = signal(random, n), random.normal(size=(n, 2))
    truth = effect + 0.5 * np.sin(others[:, 0])
    y = link(truth + 0.2 * random.normal(size=n))
    return pd.DataFrame({"signal": cells, "other": others[:, 0], "noise": others[:, 1], "y": y}), link(truth)


SIGNALS = {
    "120 levels": partial(_table, _levels),
    "empty cells": partial(_table, _empty_cells),
    "log-normal feature": partial(_table, _log_normal),
    "skewed target": partial(_table, _normal, link=np.exp),
    "timestamp": partial(_table, _timestamps),
}
