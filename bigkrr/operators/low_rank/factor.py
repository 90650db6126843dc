"""A tall matrix F in row blocks on the workers. The driver never holds it."""

import operator
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from bigkrr.arrays import Indices, Matrix, Vector, ratio
from bigkrr.operators.low_rank import panels as tasks
from bigkrr.operators.low_rank.panels import PanelKind, Panels, Step
from bigkrr.runtime.calls import Call, Runtime, Slot


class _Steps(list[Step]):
    """A `Supply`."""

    is_reused = True

    def stamp(self) -> None:
        return None


class Factor:
    def __init__(self, runtime: Runtime, panels: Panels) -> None:
        self._runtime, self._panels = runtime, panels
        self._steps = _Steps()
        self._owners: dict[int, Slot] = {}
        runtime.provide(panels.name, self._steps)

    @property
    def rank(self) -> int:
        return self._panels.rank

    @property
    def kinds(self) -> tuple[PanelKind, ...]:
        return self._panels.kinds

    def kernel_diagonal(self) -> Vector:
        return self._by_block("diagonal", tasks.diagonal)

    def append(self, step: Step, name: str) -> Vector:
        """Add a panel, and return the sum of its squares in each row."""
        self._steps.append(step)
        kind = PanelKind(name, len(step.inverse), step.inverse.dtype.name)
        self._panels = replace(self._panels, kinds=(*self.kinds, kind))
        return self._by_block("factor", tasks.newest_squares)

    def take(self, indices: Indices) -> Matrix:
        """F[indices], for rising indices."""
        return (
            self._by_block("pivots", tasks.take_rows, indices) if self.rank else np.empty((len(indices), 0))
        )

    def project(self, V: Matrix) -> Matrix:
        """FᵀV"""
        scale = np.abs(V).max(axis=0)  # Keeps tiny and huge columns inside float32's range.
        return self._summed("project", tasks.project, ratio(V, scale)) * scale

    def expand(self, C: Matrix) -> Matrix:
        """F @ C"""
        scale = np.abs(C).max(axis=0)
        return self._by_block("expand", tasks.expand, ratio(C, scale)) * scale

    def weighted_products(self, weights: Vector) -> Matrix:
        """FᵀWF"""
        return (
            self._summed("factor-products", tasks.weighted_products, ratio(weights, weights.max()))
            * weights.max()
        )

    def close(self) -> None:
        self._runtime.forget(self._panels.name, self._panels.notes)

    def _by_block(self, label: str, task: Callable[..., Any], *arguments: Any) -> Matrix:
        results = self._runtime.run(label, lambda slots: self._calls(slots, task, lambda _: arguments))
        parts = {block: part for result in results for block, part in result.items()}
        return np.concatenate([parts[block] for block in sorted(parts)])

    def _summed(self, label: str, task: Callable[..., Any], V: Matrix) -> Matrix:
        def own_rows(blocks: list[int]) -> tuple[Matrix]:
            return (np.concatenate([V[self._panels.tiling.span(block)] for block in blocks]),)

        return self._runtime.run(label, lambda slots: self._calls(slots, task, own_rows), operator.add)

    def _calls(
        self, slots: list[Slot], task: Callable[..., Any], arguments: Callable[[list[int]], tuple[Any, ...]]
    ) -> list[Call]:
        panels = self._panels
        steps = [(panels.name, index) for index in range(len(self._steps))]
        return [
            Call(
                slot,
                task,
                (panels, blocks, *arguments(blocks)),
                [*steps, *((panels.rows, b) for b in blocks)],
            )
            for slot, blocks in self._deal(slots).items()
        ]

    def _deal(self, slots: list[Slot]) -> dict[Slot, list[int]]:
        """A block stays with its owner for as long as that lives; moving it means computing it again."""
        n_blocks, living = self._panels.tiling.n_blocks, set(slots)
        if not self._owners:
            self._owners = {block: slots[block * len(slots) // n_blocks] for block in range(n_blocks)}
        loads = Counter(self._owners.values())
        hands: dict[Slot, list[int]] = {}
        for block in range(n_blocks):
            if self._owners[block] not in living:
                self._owners[block] = min(slots, key=loads.__getitem__)
                loads[self._owners[block]] += 1
            hands.setdefault(self._owners[block], []).append(block)
        return hands
