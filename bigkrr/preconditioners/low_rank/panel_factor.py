"""A tall matrix F in row blocks on the workers. The driver never holds it."""

import operator
from collections.abc import Callable
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np

from bigkrr.arrays import Indices, Matrix, Vector, column_peaks, ratio
from bigkrr.preconditioners.low_rank import panels as tasks
from bigkrr.preconditioners.low_rank.panels import PanelKind, Panels, Step
from bigkrr.runtime.rounds import Call, Runtime, Slot
from bigkrr.runtime.worker_cache import BlockList


class PanelFactor:
    """The driver's handle on F: a `TallMatrix` that grows by panels of columns."""

    def __init__(self, runtime: Runtime, panels: Panels) -> None:
        self._runtime, self.panels = runtime, panels
        self._steps = BlockList()
        self._slots: list[Slot] = []
        self._assignments: dict[Slot, list[int]] = {}
        runtime.provide(panels.name, self._steps)

    @property
    def rank(self) -> int:
        return self.panels.rank

    @property
    def kinds(self) -> tuple[PanelKind, ...]:
        return self.panels.kinds

    @property
    def is_rough(self) -> bool:
        return any(kind.dtype == "float32" for kind in self.kinds)

    def append(self, step: Step, name: str) -> Vector:
        """Add a panel, and return the sum of its squares in each row."""
        self._steps.append(step)
        kind = PanelKind(name, len(step.inverse), step.inverse.dtype.name)
        self.panels = replace(self.panels, kinds=(*self.kinds, kind))
        return self._by_block("factor", tasks.newest_squares)

    def take(self, indices: Indices) -> Matrix:
        """F[indices], for rising indices."""
        return (
            self._by_block("pivots", tasks.take_rows, indices) if self.rank else np.empty((len(indices), 0))
        )

    def project(self, V: Matrix) -> Matrix:
        """FᵀV"""
        return self._summed("project", tasks.project, V)

    def expand(self, C: Matrix) -> Matrix:
        """F @ C"""
        scale = np.abs(C).max(axis=0)
        product = self._by_block("expand", tasks.expand, ratio(C, scale))
        return np.multiply(product, scale, out=product)

    def weighted_products(self, weights: Vector) -> Matrix:
        """FᵀWF"""
        return self._summed("factor-products", tasks.weighted_products, weights)

    def close(self) -> None:
        self._runtime.forget(self.panels.name, self.panels.notes)

    def _by_block(self, label: str, task: Callable[..., Any], *arguments: Any) -> Matrix:
        results = self._runtime.run(label, lambda slots: self._calls(slots, task, lambda _: arguments))
        parts = {block: part for result in results for block, part in result.items()}
        return np.concatenate([parts[block] for block in sorted(parts)])

    def _summed(self, label: str, task: Callable[..., Any], V: Matrix) -> Matrix:
        scale = column_peaks(V)  # Keeps tiny and huge columns inside float32's range.

        def own_rows(blocks: list[int]) -> tuple[Matrix]:
            rows = np.concatenate(
                [V[self.panels.partition.span(block)] for block in blocks], dtype=np.float64
            )
            return (np.divide(rows, scale, out=rows, where=scale != 0),)

        return (
            self._runtime.run(label, lambda slots: self._calls(slots, task, own_rows), operator.add) * scale
        )

    def _calls(
        self, slots: list[Slot], task: Callable[..., Any], arguments: Callable[[list[int]], tuple[Any, ...]]
    ) -> list[Call]:
        panels = self.panels
        steps = [(panels.name, index) for index in range(len(self._steps))]
        return [
            Call(
                slot,
                task,
                (panels, blocks, *arguments(blocks)),
                [*steps, *((panels.rows, b) for b in blocks)],
            )
            for slot, blocks in self._assign(slots).items()
        ]

    def _assign(self, slots: list[Slot]) -> dict[Slot, list[int]]:
        """The blocks of each slot. Moving one means computing it again, so as few move as possible."""
        if slots != self._slots:
            shares = dict(zip(slots, map(len, self.panels.partition.deal(len(slots))), strict=True))
            assignments = {slot: self._assignments.get(slot, [])[:share] for slot, share in shares.items()}
            free = iter(sorted(set(range(len(self.panels.partition))).difference(*assignments.values())))
            for slot, assigned in assignments.items():
                assigned += islice(free, shares[slot] - len(assigned))
            self._slots, self._assignments = (
                slots,
                {slot: assigned for slot, assigned in assignments.items() if assigned},
            )
        return self._assignments
