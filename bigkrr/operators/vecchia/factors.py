"""The factors of K W + αI for any weights and penalties, dealt to the workers by branch."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from bigkrr.arrays import Indices, Matrix, Vector
from bigkrr.errors import StorageError
from bigkrr.kernels.geometry import Term
from bigkrr.operators.holding import frozen
from bigkrr.operators.vecchia import branches, merging
from bigkrr.operators.vecchia.branches import Recipe
from bigkrr.operators.vecchia.hierarchy import Hierarchy
from bigkrr.operators.vecchia.sizing import SHAPES, branch_rows
from bigkrr.runtime.calls import Call, Runtime, Slot, unique_name

BRANCHES_A_ROUND = 8  # For each thread, while building.
LEAST_PENALTY = 1e-30  # Of the largest weight. It keeps the factor inside float32's range.
ATTEMPTS = 6


@dataclass
class SparseFactor:
    """The driver's part of one. The workers know theirs by `name`."""

    name: str
    roots: Vector  # Of the weights.
    alpha: float
    rotations: Matrix | None = None
    root_precision: float = 0.0


@dataclass(frozen=True)
class _Leaves:
    """A `Supply`: each branch with the states of its leaves."""

    hierarchy: Hierarchy
    states: Matrix
    is_reused = False

    def __getitem__(self, index: int) -> tuple[Matrix, ...]:
        children, times, families, leaves = self.hierarchy.branches[index]
        return children, times, families, self.states.take(leaves, axis=0)

    def stamp(self) -> None:
        return None


class Factors:
    """An `Inverter`."""

    is_rough = False

    def __init__(self, runtime: Runtime, points: Matrix, terms: Sequence[Term], order: Indices) -> None:
        self._runtime, self._points = runtime, points
        self._variance = sum(term.factor for term in terms) or 1.0
        # Near is measured as the kernel does, where it falls fastest.
        falls = np.sqrt(sum(term.factor * term.scale * np.square(term.stretch) for term in terms))
        self._stretch = np.maximum(falls / falls.max(), 1e-9) if falls.any() else np.ones(len(falls))
        terms = [
            replace(term, factor=term.factor / self._variance, stretch=tuple(term.stretch / self._stretch))
            for term in terms
        ]
        self.width, family_size = SHAPES[points.shape[1]]
        self._recipe = Recipe(unique_name("neighbours"), terms, self.width)
        self._hierarchy = Hierarchy(self._placed(order), order, family_size, branch_rows(len(points)))
        self._children = frozen(self._hierarchy.children)
        self._built: dict[str, SparseFactor] = {}

    def only(self, wanted: list[tuple[Vector, float]]) -> list[SparseFactor]:
        factors = []
        for roots, alpha in wanted:
            alpha = max(alpha, LEAST_PENALTY * self._variance * roots.max() ** 2)
            equal = (
                old for old in self._built.values() if old.alpha == alpha and np.array_equal(old.roots, roots)
            )
            factors.append(next(equal, None) or SparseFactor(unique_name("vecchia"), roots, alpha))
        self._free(self._built.keys() - {factor.name for factor in factors})
        new = [factor for factor in factors if factor.name not in self._built]
        for done, factor in enumerate(new):
            self._build(factor, (done / len(new), 1 / len(new)))
        return factors

    def solve(self, problems: list[tuple[SparseFactor, Matrix]]) -> list[Matrix]:
        """About (S K S + αI)⁻¹ R for each factor and R, in one round."""
        children, order, n_merges = self._children, self._hierarchy.order, len(self._children)
        nodes = {}
        for factor, R in problems:
            values = nodes[factor.name] = np.empty((R.shape[1], n_merges + len(order)))
            for column, row in zip(R.T, values, strict=True):
                column.take(order, out=row[n_merges:], mode="clip")
            merging.climb(children, factor.rotations, values)
        products = self._products([factor for factor, _ in problems], nodes)
        solutions = []
        for factor, R in problems:
            sums = nodes.pop(factor.name)
            sums[:, 0] *= factor.root_precision
            sums[:, 1:] = 0
            for index, branch in enumerate(self._hierarchy.branches):
                merging.add_at(sums, branch.leaves, frozen(products.pop((factor.name, index))))
            merging.descend(children, factor.rotations, sums)
            solutions.append(np.empty(R.shape))
            merging.place(sums, order, 1 / factor.alpha, solutions[-1])
        return solutions

    def close(self) -> None:
        self._runtime.forget(self._recipe.name, *self._built)
        self._built.clear()

    def _free(self, names: set[str]) -> None:
        if names:
            self._runtime.forget(*names)
            self._built = {name: factor for name, factor in self._built.items() if name not in names}

    def _placed(self, order: Indices) -> Matrix:
        points = self._points.take(order, axis=0)
        points *= self._stretch
        return points

    def _products(
        self, factors: list[SparseFactor], nodes: dict[str, Matrix]
    ) -> dict[tuple[str, int], Matrix]:
        def make_calls(slots: list[Slot]) -> list[Call]:
            return [
                Call(slot, branches.apply, (self._recipe, leaves(hand))) for slot, hand in self._deal(slots)
            ]

        def leaves(hand: list[int]) -> dict[tuple[str, int], Matrix]:
            return {
                (name, index): values.take(self._hierarchy.branches[index].leaves, axis=1)
                for name, values in nodes.items()
                for index in hand
            }

        for _ in range(ATTEMPTS):
            results = self._runtime.run("precondition", make_calls)
            products = {key: product for result in results for key, product in result.items()}
            if len(products) == len(factors) * len(self._hierarchy.branches):
                return products
            for factor in factors:  # The workers have changed.
                self._build(factor)
        raise StorageError("The workers keep losing the preconditioner. Look at their logs and their disks.")

    def _build(self, factor: SparseFactor, stage: tuple[float, float] | None = None) -> None:
        """Whatever the workers lack of it. `stage` is the fraction of the work before it, and its own."""
        self._built[factor.name] = factor
        order, n_merges = self._hierarchy.order, len(self._children)
        states = np.empty((n_merges + len(order), self._points.shape[1] + 1))
        for axis, stretch in enumerate(self._stretch):
            states[n_merges:, axis] = self._points[order, axis] * stretch
        states[n_merges:, -1] = factor.roots[order] * np.sqrt(self._variance / factor.alpha)
        factor.rotations = frozen(
            merging.merge(self._children, states, merging.mean_errors(self._recipe.terms))
        )
        factor.root_precision = 1 / (1 + states[0, -1] ** 2)
        supply, waiting = unique_name("leaves"), set(range(len(self._hierarchy.branches)))

        def make_calls(slots: list[Slot]) -> list[Call]:
            hands = [
                (slot, [i for i in hand if i in waiting][:BRANCHES_A_ROUND])
                for slot, hand in self._deal(slots)
            ]
            return [
                Call(
                    slot,
                    branches.build,
                    (self._recipe, factor.name, supply, hand),
                    [(supply, i) for i in hand],
                )
                for slot, hand in hands
                if hand
            ]

        self._runtime.provide(supply, _Leaves(self._hierarchy, states))
        while waiting:
            if stage is not None:
                done = 1 - len(waiting) / len(self._hierarchy.branches)
                self._runtime.progress.report("preconditioning", stage[0] + stage[1] * done)
            waiting.difference_update(*self._runtime.run("neighbours", make_calls))
        self._runtime.forget(supply)

    def _deal(self, slots: list[Slot]) -> list[tuple[Slot, list[int]]]:
        """The largest branch first, to the slot that has least."""
        loads = np.zeros(len(slots))
        hands: list[list[int]] = [[] for _ in slots]
        sizes = np.array([len(branch.families) for branch in self._hierarchy.branches])
        for index in np.argsort(-sizes, kind="stable").tolist():
            hands[least := loads.argmin()].append(index)
            loads[least] += sizes[index]
        return [(slot, hand) for slot, hand in zip(slots, hands, strict=True) if hand]
