"""The families' factors of S K S + αI for any weights and penalties, as the driver sees them."""

import operator
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import linalg

from bigkrr.arrays import EPSILON, Matrix, Vector, spans
from bigkrr.errors import StorageError
from bigkrr.kernels.engine import Engine, finite
from bigkrr.kernels.geometry import Geometry
from bigkrr.operators.families import clans as tasks
from bigkrr.operators.families.clans import Anchors, Clan
from bigkrr.operators.families.factors import FamilyFactor, Shape
from bigkrr.operators.families.grouping import Families
from bigkrr.rows.blocks import Partition
from bigkrr.rows.sources import Rows
from bigkrr.runtime.calls import Call, Runtime, Slot, unique_name

CLAN_ROWS = 2560
SAMPLE_ROWS = 1024
CLANS_A_ROUND = 8  # For each thread, while building.
ANCHOR_JITTER = 1e-8
LEAST_PENALTY = 1e-30  # Of the largest weight. It keeps the factor inside float32's range.
ATTEMPTS = 6


@dataclass(frozen=True)
class _ClanRows:
    """A `Supply`."""

    clans: list[Clan]
    rows: Rows
    roots: Vector
    is_reused = False

    def __getitem__(self, index: int) -> tuple[Any, ...]:
        clan = self.clans[index]
        return clan, self.rows.take(clan.rows), self.roots[clan.rows]

    def stamp(self) -> None:
        return None


class _Whole(list[Families]):
    """A `Supply` of one block."""

    is_reused = False

    def stamp(self) -> None:
        return None


class FamilyInverter:
    """An `Inverter`."""

    is_rough = True

    def __init__(self, runtime: Runtime, rows: Rows, engine: Engine, shape: Shape, seed: int) -> None:
        runtime.progress.report("preconditioning")
        self._shape = shape
        self._runtime, self._rows, self._engine, self.width = runtime, rows, engine, sum(shape)
        drawn = np.random.default_rng(seed).choice(
            len(rows), min(len(rows), max(SAMPLE_ROWS, shape.anchors)), False
        )
        sample = rows.take(drawn)
        self._peak = float(np.abs(engine.kernel.diagonal(sample)).max()) or 1.0
        geometry = Geometry(engine.kernel, sample[:SAMPLE_ROWS])
        points = np.concatenate([geometry.place(rows.read(span)) for span in spans(len(rows), SAMPLE_ROWS)])
        self._anchors = self._anchored(sample[: shape.anchors].copy()) if shape.anchors else None
        self._clans = self._gathered(Families.of(points, shape.own))
        self._built: dict[str, FamilyFactor] = {}

    def only(self, wanted: list[tuple[Vector, float]]) -> list[FamilyFactor]:
        factors = []
        for roots, alpha in wanted:
            alpha = max(alpha, LEAST_PENALTY * self._peak * roots.max() ** 2)
            equal = (
                old for old in self._built.values() if old.alpha == alpha and np.array_equal(old.roots, roots)
            )
            factors.append(next(equal, None) or FamilyFactor(unique_name("families"), roots, alpha))
        self._free(self._built.keys() - {factor.name for factor in factors})
        new = [factor for factor in factors if factor.name not in self._built]
        for done, factor in enumerate(new):
            self._build(factor, (done / len(new), 1 / len(new)))
        return factors

    def solve(self, problems: list[tuple[FamilyFactor, Matrix]]) -> list[Matrix]:
        factors, rank = (
            [factor for factor, _ in problems],
            0 if self._anchors is None else len(self._anchors.inverse),
        )
        vectors = {
            (factor.name, index): np.ascontiguousarray(R[clan.rows].T)
            for factor, R in problems
            for index, clan in enumerate(self._clans)
        }
        corrections = {factor.name: np.zeros((R.shape[1], rank)) for factor, R in problems}
        if rank:
            parts = self._applied(factors, vectors, corrections, is_final=False)
            for factor in factors:
                total = np.sum([parts[factor.name, index] for index in range(len(self._clans))], axis=0)
                corrections[factor.name] = linalg.cho_solve(factor.core, total.T, check_finite=False).T.copy()
        parts, solutions = self._applied(factors, vectors, corrections, is_final=True), []
        for factor, R in problems:
            solutions.append(np.zeros(R.shape))
            for index, clan in enumerate(self._clans):
                solutions[-1][clan.rows] += parts.pop((factor.name, index)).T
            solutions[-1] /= factor.alpha
        return solutions

    def close(self) -> None:
        self._free(set(self._built))

    def _free(self, names: set[str]) -> None:
        if names:
            self._runtime.forget(*names)
            self._built = {name: factor for name, factor in self._built.items() if name not in names}

    def _anchored(self, rows: Any) -> Anchors | None:
        """Random rows serve: the families see to the outliers. `None` if the kernel is not definite on them."""
        K = finite(self._engine.tile(rows, rows))
        K.flat[:: len(K) + 1] += ANCHOR_JITTER * self._peak
        try:
            return Anchors(rows, linalg.lapack.dtrtri(linalg.cholesky(K, lower=True), lower=True)[0])
        except linalg.LinAlgError:
            return None

    def _gathered(self, families: Families) -> list[Clan]:
        supply, threads, width = unique_name("points"), self._runtime.resources().threads, self._shape.width
        own = range(len(families.rows))
        count = min(-(-len(own) * self._shape.own // (CLAN_ROWS * threads)) * threads, len(own))
        runs = Partition.even(len(own), 1).deal(count)

        def make_calls(slots: list[Slot]) -> list[Call]:
            return [
                Call(slot, tasks.gather, (supply, [runs[index] for index in hand], width), [(supply, 0)])
                for slot, hand in _deal(slots, count)
            ]

        self._runtime.provide(supply, _Whole([families]))
        clans = [clan for found in self._runtime.run("neighbours", make_calls) for clan in found]
        self._runtime.forget(supply)
        return clans

    def _applied(
        self,
        factors: list[FamilyFactor],
        vectors: dict[tuple[str, int], Matrix],
        corrections: dict[str, Matrix],
        is_final: bool,
    ) -> dict[tuple[str, int], Matrix]:
        def make_calls(slots: list[Slot]) -> list[Call]:
            return [
                Call(slot, tasks.apply, (of(hand), corrections, is_final))
                for slot, hand in _deal(slots, len(self._clans))
            ]

        def of(hand: range) -> dict[tuple[str, int], Matrix]:
            return {(name, index): vectors[name, index] for name in corrections for index in hand}

        for _ in range(ATTEMPTS):
            if len(parts := _merged(self._runtime.run("precondition", make_calls))) == len(vectors):
                return parts
            for factor in factors:  # The workers have changed.
                self._build(factor)
        raise StorageError("The workers keep losing the preconditioner. Look at their logs and their disks.")

    def _build(self, factor: FamilyFactor, stage: tuple[float, float] | None = None) -> None:
        """Whatever the workers lack of it. `stage` is the fraction of the work before it, and its own."""
        self._built[factor.name] = factor
        supply, waiting, products = unique_name("clans"), set(range(len(self._clans))), np.zeros(())
        arguments, dealt = (self._engine, self._anchors, factor.name, supply), set[int]()

        def make_calls(slots: list[Slot]) -> list[Call]:
            hands = [
                (slot, [index for index in hand if index in waiting][:CLANS_A_ROUND])
                for slot, hand in _deal(slots, len(self._clans))
            ]
            dealt.clear()
            dealt.update(*(hand for _, hand in hands))
            return [
                Call(slot, tasks.build, (*arguments, hand), [(supply, index) for index in hand])
                for slot, hand in hands
                if hand
            ]

        self._runtime.provide(
            supply, _ClanRows(self._clans, self._rows, factor.roots / np.sqrt(factor.alpha))
        )
        while waiting:
            if stage is not None:
                done = 1 - len(waiting) / len(self._clans)
                self._runtime.progress.report("preconditioning", stage[0] + stage[1] * done)
            products = products + self._runtime.run("families", make_calls, operator.add)
            waiting -= dealt
        self._runtime.forget(supply)
        if self._anchors is not None:
            core = np.asarray(products)
            core.flat[:: len(core) + 1] += 1 + 100 * EPSILON * np.trace(core)
            factor.core = linalg.cho_factor(core, lower=True, check_finite=False)


def _deal(slots: list[Slot], count: int) -> list[tuple[Slot, range]]:
    hands = Partition.even(count, 1).deal(len(slots))
    return [(slot, hand) for slot, hand in zip(slots, hands, strict=True) if hand]


def _merged(parts: Iterable[dict[Any, Matrix]]) -> dict[Any, Matrix]:
    return {key: value for part in parts for key, value in part.items()}
