"""The scikit-learn splitter that a search's `cv`, `split` and `groups` call for."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from sklearn.model_selection import KFold, TimeSeriesSplit

from bigkrr.arrays import Vector
from bigkrr.data.encoding.sampling import held_out_whole, number_groups
from bigkrr.errors import InputError
from bigkrr.jobs.options import Settings


def make_splitter(cv: int | float, settings: Settings) -> Any:
    order, seed, is_grouped = settings["split"], settings["random_state"], settings["groups"] is not None
    if order == "blocks":  # The search is given them as its groups.
        order, is_grouped = "shuffled", True
    if isinstance(cv, float):
        return OneFold(cv, order, seed) if is_grouped or order != "shuffled" else cv
    if order == "ordered":
        return WholeGroups(KFold(cv), order) if is_grouped else cv
    splitter = TimeSeriesSplit(cv) if order == "time" else KFold(cv, shuffle=True, random_state=seed)
    return WholeGroups(splitter, order) if is_grouped else splitter


@dataclass(frozen=True)
class OneFold:
    """Validates on the rows that a hold-out of this `fraction` would take."""

    fraction: float
    order: str
    seed: int

    def split(self, X: Any, y: Any, groups: Vector | None = None) -> Iterator[tuple[Vector, Vector]]:
        is_held = held_out_whole(len(y), groups, self.fraction, self.order, self.seed)
        yield ~is_held, is_held


@dataclass(frozen=True)
class WholeGroups:
    """Splits the groups as `splitter` splits rows."""

    splitter: Any
    order: str

    def split(self, X: Any, y: Any, groups: Vector) -> Iterator[tuple[Vector, Vector]]:
        codes = number_groups(groups, self.order)
        n_groups, n_folds = codes.max() + 1, self.splitter.n_splits
        if n_groups < n_folds + (self.order == "time"):
            raise InputError(
                f"The training rows are in {n_groups} group(s), too few for {n_folds} folds. "
                "Lower --cv, or choose finer --groups."
            )
        for train, test in self.splitter.split(np.arange(n_groups)):
            yield np.isin(codes, train), np.isin(codes, test)
