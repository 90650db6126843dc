"""The cells of a cube in C order, cut into slabs: boxes whose cells are consecutive in that order."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

Box = tuple[slice, ...]


@dataclass(frozen=True)
class Slabs:
    """One index of each axis before `axis`, `step` indices of that one, and all of the later ones."""

    shape: tuple[int, ...]
    axis: int
    step: int

    @classmethod
    def of(cls, shape: tuple[int, ...], most_cells: int, chunks: Mapping[int, int] | None = None) -> "Slabs":
        """Slabs of at most so many cells. Where they can, they end with the `chunks`, which go by axis."""
        axis = next(axis for axis in range(len(shape)) if math.prod(shape[axis + 1 :]) <= most_cells)
        step = most_cells // max(math.prod(shape[axis + 1 :]), 1)
        chunk = (chunks or {}).get(axis, 1)
        return cls(shape, axis, step - step % chunk or step)

    @property
    def lengths(self) -> tuple[tuple[int, ...], ...]:
        """Along each axis, as Dask states the chunks of an array."""
        whole, rest = divmod(self.shape[self.axis], self.step)
        before, after = self.shape[: self.axis], self.shape[self.axis + 1 :]
        cut = (self.step,) * whole + (rest,) * bool(rest)
        return *((1,) * length for length in before), cut, *((length,) for length in after)

    def __len__(self) -> int:
        return math.prod(self.shape[: self.axis]) * self._n_steps * all(self.shape)

    def __iter__(self) -> Iterator[Box]:
        return map(self.box, range(len(self)))

    def box(self, number: int) -> Box:
        *before, step = map(int, np.unravel_index(number, (*self.shape[: self.axis], self._n_steps)))
        cut = slice(step * self.step, min((step + 1) * self.step, self.shape[self.axis]))
        return *(slice(i, i + 1) for i in before), cut, *(slice(0, n) for n in self.shape[self.axis + 1 :])

    def first_cell(self, box: Box) -> int:
        return int(np.ravel_multi_index([span.start for span in box], self.shape))

    @property
    def _n_steps(self) -> int:
        return -(-self.shape[self.axis] // self.step)


def shape_of(box: Box) -> tuple[int, ...]:
    return tuple(span.stop - span.start for span in box)
