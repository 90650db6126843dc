"""What a worker does with its branches of the factor."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from bigkrr.arrays import Matrix, spans
from bigkrr.errors import BudgetError
from bigkrr.kernels.radial import Term
from bigkrr.operators.vecchia import merging, neighbours, regressions
from bigkrr.runtime.places import Place
from bigkrr.runtime.site import Site
from bigkrr.storage.chunks import ChunkStore

FORMAT = {"format": "Vecchia factor", "version": 1}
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
        if _held(site, name, index) is not None:
            continue
        children, times, families, leaves = site.fetch(supply, index)
        children = frozen(children)
        states = np.concatenate([np.empty((len(children), leaves.shape[1])), leaves])
        rotations = merging.merge(children, states, errors)
        if (pattern := _held(site, recipe.name, index)) is None:
            members, starts, details = neighbours.search(
                children, frozen(times), frozen(families), states, recipe.width
            )
            pattern = _hold(site, recipe.name, index, [children, members, starts[None], details.copy()])
        _, members, (starts,), details = pattern
        values = np.empty((len(details), recipe.width), np.float32)
        for few in spans(len(members), FAMILIES_AT_ONCE):
            site.check()
            regressions.regress(members[few], starts[few.start :], details, states, rotations, terms, values)
        _hold(site, name, index, [rotations, values])
    return indices


def apply(
    site: Site, recipe: Recipe, vectors: dict[tuple[str, int], Matrix]
) -> dict[tuple[str, int], Matrix]:
    """For each system's name and branch, UᵀU times these values of its leaves. It leaves out what this site lacks."""
    products = {}
    for (name, index), leaves in vectors.items():
        site.check()
        pattern, factor = _held(site, recipe.name, index), _held(site, name, index)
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


def frozen(array: Matrix) -> Matrix:
    """Read-only, as it would come from a store or a socket: numba compiles again for each writability."""
    view = array.view()
    view.flags.writeable = False
    return view


def _hold(site: Site, name: str, index: int, arrays: list[Matrix]) -> list[Matrix]:
    arrays = [frozen(array) for array in arrays]
    size = sum(array.nbytes for array in arrays)
    if site.keep(name, index, arrays, size):
        return arrays
    if not site.reserve_disk(name, size):
        raise BudgetError(
            "The preconditioner fits neither in a worker's memory nor on its disk. "
            "Raise memory_limit or disk_limit, or add workers."
        )
    stores = []
    for number, array in enumerate(arrays):
        folder = Place(f"{name}/{index}-{number}").at(site)
        stores.append(ChunkStore(folder, array.shape, array.shape, array.dtype, FORMAT))
        stores[-1].create()
        stores[-1].write(0, 0, array)
    site.notes(name)[index] = stores
    return arrays


def _held(site: Site, name: str, index: int) -> list[Matrix] | None:
    arrays = site.notes(name).get(index)
    if arrays is None or not isinstance(arrays[0], ChunkStore):
        return arrays
    arrays = [store.read(0, 0, verify=False) for store in arrays]
    return None if any(array is None for array in arrays) else arrays
