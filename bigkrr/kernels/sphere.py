"""A kernel on the Earth's surface."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from bigkrr.arrays import Block, Matrix, dense
from bigkrr.errors import InputError
from bigkrr.kernels.builtin import Builtin
from bigkrr.kernels.formula import Metric
from bigkrr.kernels.kernel import Combination, Kernel, Mapped, Precomputed, within

EARTH_RADIUS = 6371.0  # km


@dataclass(frozen=True)
class Sphere(Mapped):
    """`kernel` on two columns, latitude and longitude in degrees. Its distances are in km.

    They run straight through the Earth, which keeps every kernel positive definite. Up to 1,000 km apart, that is
    within 0.1% of the distance along the surface.
    """

    def __post_init__(self) -> None:
        if not isinstance(self.kernel, Kernel):
            raise InputError(f"Sphere takes a kernel, such as Abel(gamma=0.01), not {self.kernel!r}.")
        for part in within(self.kernel):
            _require_usable(part)

    def map(self, X: Block) -> Matrix:
        return in_space(X)

    def about(self, X: Block) -> Mapped:
        formulas = [
            getattr(part, "formula", None)
            for part in within(self.kernel)
            if not isinstance(part, Combination)
        ]
        is_round = all(one and one.metric == Metric.SQUARED and one.period is None for one in formulas)
        if not (is_round and len(places := _places(X))):
            return self
        latitude, longitude = places[len(places) // 2]
        return _LocalFrame(self.kernel, float(latitude), float(_wrapped(longitude)))

    def pull(self, X: Matrix, G: Matrix) -> Matrix:
        (x, y, z), (latitude, longitude) = in_space(X).T, np.radians(X).T
        north = -z * np.cos(longitude), -z * np.sin(longitude), EARTH_RADIUS * np.cos(latitude)
        return np.radians(np.einsum("tik,cki->tic", G, np.array([north, (-y, x, 0 * z)])))


@dataclass(frozen=True)
class _LocalFrame(Mapped):
    """Places as km east of, north of and above one place. From the Earth's centre, close ones would lose digits."""

    latitude: float
    longitude: float

    def map(self, X: Block) -> Matrix:
        latitudes, longitudes = _places(X).T
        north, east = (
            np.radians(latitudes - self.latitude),
            np.radians(_wrapped(longitudes) - self.longitude),
        )
        ring, own = np.sin(np.radians(90 - np.abs(latitudes))), math.radians(self.latitude)
        inward = 2 * ring * np.sin(east / 2) ** 2
        offsets = (
            ring * np.sin(east),
            np.sin(north) + math.sin(own) * inward,
            -2 * np.sin(north / 2) ** 2 - math.cos(own) * inward,
        )
        return np.multiply(np.array(offsets).T, EARTH_RADIUS, order="C")


def has_sphere(kernel: Kernel) -> bool:
    """Whether the kernel, or a part of it, reads its columns as degrees."""
    return any(isinstance(part, Sphere) for part in within(kernel))


def _require_usable(kernel: Kernel) -> None:
    if isinstance(kernel, Mapped | Precomputed):
        raise InputError(
            f"Sphere takes a kernel of points in space, such as Abel(gamma=0.01), not {kernel!r}."
        )
    if isinstance(kernel, Builtin) and not isinstance(getattr(kernel, "gamma", 0.0), float):
        raise InputError(
            f"On the sphere, gamma must be one number, but {kernel!r} has one for each column. "
            "Distances there are in km in every direction."
        )


def _wrapped(longitudes: Any) -> Any:
    """The longitudes from −180 up to 180, without rounding."""
    return longitudes - 360 * np.floor(longitudes / 360 + 0.5)


def _places(places: Block) -> Matrix:
    places = np.asarray(dense(places), np.float64)
    if places.shape[1:] != (2,):
        raise InputError(f"Sphere takes two columns, latitude and longitude, but X has shape {places.shape}.")
    if np.count_nonzero(is_wrong := np.abs(places[:, 0]) > 90):
        raise InputError(
            f"A latitude lies between -90 and 90, but one is {places[is_wrong.argmax(), 0]:g}. "
            "Latitude comes first and longitude second, both in degrees."
        )
    return places


def in_space(places: Block) -> Matrix:
    """Latitudes and longitudes as points (x, y, z), in km from the Earth's centre."""
    places = _places(places)
    # One place must be one point however it is written: the abel kernel would show the rounding.
    latitude, longitude = np.radians(places[:, 0]), np.radians(places[:, 1] % 360)
    ring = np.sin(np.pi / 2 - np.abs(latitude))
    directions = np.array([ring * np.cos(longitude), ring * np.sin(longitude), np.sin(latitude)])
    return np.multiply(directions.T, EARTH_RADIUS, order="C")
