"""What a worker does with its branches of the factor."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from bigkrr.arrays import Matrix, spans
from bigkrr.kernels.geometry import Term
from bigkrr.operators.holding import frozen, held, hold
from bigkrr.operators.vecchia import merging, neighbours, regressions
from bigkrr.runtime.site import Site

FAMILIES_AT_ONCE = 4096


@dataclass(frozen=True)
class Recipe:
    """What all the systems share. The neighbours are kept under `name`."""

    name: str
    terms: Sequence[Term]
    width: int


def build(site: Site, recipe: Recipe, name: str, supply: str, indices: list[int]) -> list[int]:
    """Make these branches of one system's factor, and keep them under its name."""
    errors, terms = merging.mean_errors(recipe.terms), regressions.term_table(recipe.terms)
    for index in indices:
        site.check()
        if held(site, name, index) is not None:
            continue
        children, times, families, leaves = site.fetch(supply, index)
        children = frozen(children)
        states = np.concatenate([np.empty((len(children), leaves.shape[1])), leaves])
        rotations = merging.merge(children, states, errors)
        if (pattern := held(site, recipe.name, index)) is None:
            members, starts, details = neighbours.search(
                children, frozen(times), frozen(families), states, recipe.width
            )
            pattern = hold(site, recipe.name, index, [children, members, starts[None], details.copy()])
        _, members, (starts,), details = pattern
        values = np.empty((len(details), recipe.width), np.float32)
        for few in spans(len(members), FAMILIES_AT_ONCE):
            site.check()
            regressions.regress(members[few], starts[few.start :], details, states, rotations, terms, values)
        hold(site, name, index, [rotations, values])
    return indices


def apply(
    site: Site, recipe: Recipe, vectors: dict[tuple[str, int], Matrix]
) -> dict[tuple[str, int], Matrix]:
    """For each system's name and branch, UᵀU times these values of its leaves. It leaves out what this site lacks."""
    products = {}
    for (name, index), leaves in vectors.items():
        site.check()
        pattern, factor = held(site, recipe.name, index), held(site, name, index)
        if pattern is None or factor is None:
            continue
        (children, members, (starts,), _), (rotations, values) = pattern, factor
        nodes, sums = (np.zeros((len(leaves), 2 * len(children) + 2)) for _ in range(2))
        nodes[:, len(children) : -1] = leaves
        merging.climb(children, rotations, nodes)
        regressions.multiply(members, starts, values, nodes, sums)
        merging.descend(children, rotations, sums)
        products[name, index] = sums[:, len(children) : -1].copy()
    return products
