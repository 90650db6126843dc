"""A kernel on the Earth's surface."""

from dataclasses import dataclass

import numpy as np

from bigkrr.arrays import Block, Matrix, Vector, dense
from bigkrr.errors import InputError
from bigkrr.kernels.builtin import Builtin
from bigkrr.kernels.foreign import Precomputed
from bigkrr.kernels.kernel import Combination, Kernel

EARTH_RADIUS = 6371.0  # km


@dataclass(frozen=True)
class Sphere(Kernel):
    """`kernel` on two columns, latitude and longitude in degrees. Its distances are in km.

    They run straight through the Earth, which keeps every kernel positive definite. Up to 1,000 km apart, that is
    within 0.1% of the distance along the surface.
    """

    kernel: Kernel

    def __post_init__(self) -> None:
        if not isinstance(self.kernel, Kernel):
            raise InputError(f"Sphere takes a kernel, such as Abel(gamma=0.01), not {self.kernel!r}.")
        _require_usable(self.kernel)

    def __call__(self, X: Block, Z: Block) -> Matrix:
        return self.kernel(in_space(X), in_space(Z))

    def diagonal(self, X: Block) -> Vector:
        return self.kernel.diagonal(in_space(X))

    @property
    def positive_definite(self) -> bool:
        return self.kernel.positive_definite


def has_sphere(kernel: Kernel) -> bool:
    """Whether the kernel, or a part of it, reads its columns as degrees."""
    return (
        any(map(has_sphere, kernel.parts)) if isinstance(kernel, Combination) else isinstance(kernel, Sphere)
    )


def _require_usable(kernel: Kernel) -> None:
    if isinstance(kernel, Sphere | Precomputed):
        raise InputError(
            f"Sphere takes a kernel of points in space, such as Abel(gamma=0.01), not {kernel!r}."
        )
    if isinstance(kernel, Builtin) and kernel.formula.column_scale is not None:
        raise InputError(
            f"On the sphere, gamma must be one number, but {kernel!r} has one for each column. "
            "Distances there are in km in every direction."
        )
    for part in kernel.parts if isinstance(kernel, Combination) else ():
        _require_usable(part)


def in_space(places: Block) -> Matrix:
    """(x, y, z) in km."""
    places = np.asarray(dense(places), np.float64)
    if places.shape[1:] != (2,):
        raise InputError(f"Sphere takes two columns, latitude and longitude, but X has shape {places.shape}.")
    if np.count_nonzero(is_wrong := np.abs(places[:, 0]) > 90):
        raise InputError(
            f"A latitude lies between -90 and 90, but one is {places[is_wrong.argmax(), 0]:g}. "
            "Latitude comes first and longitude second, both in degrees."
        )
    # One place must be one point however it is written: the abel kernel would show the rounding.
    latitude, longitude = np.radians(places[:, 0]), np.radians(places[:, 1] % 360)
    ring = np.sin(np.pi / 2 - np.abs(latitude))
    directions = np.array([ring * np.cos(longitude), ring * np.sin(longitude), np.sin(latitude)])
    return np.multiply(directions.T, EARTH_RADIUS, order="C")
