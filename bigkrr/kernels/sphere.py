"""A kernel on the Earth's surface."""

from dataclasses import dataclass

import numpy as np

from bigkrr.arrays import Block, Matrix, Vector, dense
from bigkrr.errors import InputError
from bigkrr.kernels.kernel import Kernel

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

    def __call__(self, X: Block, Z: Block) -> Matrix:
        return self.kernel(in_space(X), in_space(Z))

    def diagonal(self, X: Block) -> Vector:
        return self.kernel.diagonal(in_space(X))

    @property
    def positive_definite(self) -> bool:
        return self.kernel.positive_definite


def in_space(places: Block) -> Matrix:
    """(x, y, z) in km."""
    places = np.asarray(dense(places), np.float64)
    if places.shape[1] != 2:
        raise InputError(f"Sphere takes two columns, latitude and longitude, but X has {places.shape[1]}.")
    if (is_wrong := np.abs(places[:, 0]) > 90).any():
        raise InputError(
            f"A latitude lies between -90 and 90, but one is {places[is_wrong.argmax(), 0]:g}. "
            "Latitude comes first and longitude second, both in degrees."
        )
    latitude, longitude = np.radians(places).T
    ring = EARTH_RADIUS * np.cos(latitude)
    return np.column_stack(
        [ring * np.cos(longitude), ring * np.sin(longitude), EARTH_RADIUS * np.sin(latitude)]
    )
