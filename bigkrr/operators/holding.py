"""A worker's parts of a sparse factor: in its memory while that lasts, and then on its disk."""

from bigkrr.arrays import Matrix
from bigkrr.errors import BudgetError
from bigkrr.runtime.places import Place
from bigkrr.runtime.site import Site
from bigkrr.storage.chunks import ChunkStore

FORMAT = {"format": "Vecchia factor", "version": 1}


def frozen(array: Matrix) -> Matrix:
    """Read-only, as it would come from a store or a socket: numba compiles again for each writability."""
    view = array.view()
    view.flags.writeable = False
    return view


def hold(site: Site, name: str, index: int, arrays: list[Matrix]) -> list[Matrix]:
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


def held(site: Site, name: str, index: int) -> list[Matrix] | None:
    arrays = site.notes(name).get(index)
    if arrays is None or not isinstance(arrays[0], ChunkStore):
        return arrays
    arrays = [store.read(0, 0, verify=False) for store in arrays]
    return None if any(array is None for array in arrays) else arrays
