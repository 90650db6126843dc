"""What the iterative solver needs of its vectors, wherever they are. The idea is that of pyMOR's vector arrays.

Vectors are the columns of a NumPy matrix, or of an object that stands for one whose rows are elsewhere. Both offer
`shape`, NumPy's elementwise arithmetic with other vectors or a number for each column, and `V[:, columns]`.
All else goes through their `VectorSpace`.
"""

from collections.abc import Callable, Iterable, Iterator
from functools import reduce
from typing import Any, TypeAlias, TypeVar

import numpy as np

from bigkrr.arrays import Indices, Matrix, Vector, column_dots, column_norms
from bigkrr.errors import ClusterError

Vectors: TypeAlias = Any
Readable: TypeAlias = Any  # A matrix, or one in storage that has a `shape`, and that `np.asarray` reads.
T = TypeVar("T")

ATTEMPTS = 6  # In a row, after losses.


class VectorsLost(ClusterError):
    """The vectors of a space are gone. New ones can be scattered."""

    def __init__(self) -> None:
        super().__init__(
            "The workers keep losing the solver's vectors or its preconditioner. Look at their logs and their "
            "disks; if they ran out of memory, set memory_limit."
        )


class VectorSpace:
    """Where vectors are held, in blocks of rows. This base class holds them in this process, as one block."""

    def scatter(self, V: Readable) -> Vectors:
        """The matrix as vectors of this space, which may share its memory."""
        return np.asarray(V)

    def gather(self, V: Vectors) -> Matrix:
        return V

    def numbers(self, V: Vectors) -> Vectors:
        """The number of each of these vectors' rows, as one column. They rise within a block."""
        return np.arange(len(V))[:, None]

    def holds(self, V: Vectors) -> bool:
        """Whether these are vectors of this space, and have not been lost."""
        return isinstance(V, np.ndarray)

    def map(self, function: Callable[..., Matrix], *arguments: Any) -> Vectors:
        """The vectors that a function makes of each block. It must treat each row alone."""
        return function(*arguments)

    def collect(self, function: Callable[..., T], *arguments: Any) -> Iterable[T]:
        """A function's small result for each block. Results that are asked for before any is read come together."""
        return [function(*arguments)]

    def is_checkpoint_due(self) -> bool:
        """Whether a solve should gather its iterate now, against a loss."""
        return False

    def apply(self, operator: Callable[[Vectors], Vectors], V: Vectors) -> Vectors:
        """Apply an operator on this space to its vectors, or to a matrix, whose result is a matrix."""
        if isinstance(V, np.ndarray):
            return despite_losses(lambda: self.gather(operator(self.scatter(V))))
        return operator(V)


LOCAL = VectorSpace()


def despite_losses(work: Callable[[], T]) -> T:
    """Do work that scatters its own vectors, and do it again if they are lost."""
    for _ in range(ATTEMPTS - 1):
        try:
            return work()
        except VectorsLost:
            continue
    return work()


def space_of(V: Vectors) -> VectorSpace:
    return getattr(V, "space", LOCAL)


def rowwise(function: Callable[..., Matrix], V: Vectors, *others: Any) -> Vectors:
    return space_of(V).map(function, V, *others)


def zeros_like(V: Vectors) -> Vectors:
    return rowwise(_zeros, V)


def dots(*pairs: tuple[Vectors, Vectors]) -> Iterator[Vector]:
    """The dot products of each pair's columns. One column is paired with all of the other's."""
    collected = [space_of(A).collect(_dots, A, B) for A, B in pairs]
    return (reduce(np.add, parts) for parts in collected)


def norms(*vectors: Vectors) -> Iterator[Vector]:
    """The Euclidean norms of the columns of each."""
    collected = [space_of(V).collect(column_norms, V) for V in vectors]
    return (reduce(np.hypot, parts) for parts in collected)


def sums(*vectors: Vectors) -> Iterator[Vector]:
    """The sums of the columns of each."""
    collected = [space_of(V).collect(np.sum, V, 0) for V in vectors]
    return (reduce(np.add, parts) for parts in collected)


def take(V: Vectors, rows: Indices) -> Matrix:
    """A few of the rows."""
    if (space := space_of(V)) is LOCAL:
        return V[rows]
    taken = np.empty((len(rows), V.shape[1]))
    for is_own, values in space.collect(_take, space.numbers(V), rows, V):
        taken[is_own] = values
    return taken


def only_at(rows: Indices, values: Matrix, like: Vectors) -> Vectors:
    """Vectors that have these values in a few rows, and zero in the others."""
    return rowwise(_only_at, space_of(like).numbers(like), rows, values)


def are_nonzero(V: Vectors) -> Vector:
    """For each column, whether any entry is not zero."""
    return reduce(np.logical_or, space_of(V).collect(np.any, V, 0))


def _find(numbers: Matrix, rows: Indices) -> tuple[Vector, Indices]:
    """Whether each of the rows is in a block with these numbers, and the places there of those that are."""
    places, ends = (np.searchsorted(numbers[:, 0], rows, side) for side in ("left", "right"))
    return places < ends, places[places < ends]


def _take(numbers: Matrix, rows: Indices, V: Matrix) -> tuple[Vector, Matrix]:
    is_own, places = _find(numbers, rows)
    return is_own, V[places]


def _only_at(numbers: Matrix, rows: Indices, values: Matrix) -> Matrix:
    (is_own, places), V = _find(numbers, rows), np.zeros((len(numbers), values.shape[1]))
    V[places] = values[is_own]
    return V


def _zeros(V: Matrix) -> Matrix:
    return np.zeros(V.shape)  # Unlike `np.zeros_like`, it takes no memory until it is written to.


def _dots(A: Matrix, B: Matrix) -> Vector:
    return column_dots(*np.broadcast_arrays(A, B))
