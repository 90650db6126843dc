"""A kernel on the Earth's surface."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from bigkrr.arrays import Block, Matrix, Vector, dense
from bigkrr.errors import InputError
from bigkrr.kernels.builtin import Builtin
from bigkrr.kernels.formula import Metric
from bigkrr.kernels.kernel import Combination, Kernel, Mapped, Precomputed, within

EARTH_RADIUS = 6371.0  # km


@dataclass(frozen=True)
class Sphere(Mapped):
    """`kernel` on rows that begin with a latitude and a longitude in degrees. Its distances are in km.

    They run straight through the Earth, which keeps every kernel positive definite. Up to 1,000 km apart, that is
    within 0.1% of the distance along the surface.

    Further columns are further axes beside x, y and z, taken as km. Then `kernel` may have a gamma for each axis.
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
        is_round = all(
            one and one.metric == Metric.SQUARED and one.period is None and one.column_scale is None
            for one in formulas
        )
        if not (is_round and len(places := _places(X))):
            return self
        latitude, longitude = places[len(places) // 2]
        return _LocalFrame(self.kernel, float(latitude), float(_wrapped(longitude)))

    def pull(self, X: Matrix, G: Matrix) -> Matrix:
        (x, y, z), (latitude, longitude) = in_space(X[:, :2]).T, np.radians(X[:, :2]).T
        north = -z * np.cos(longitude), -z * np.sin(longitude), EARTH_RADIUS * np.cos(latitude)
        in_degrees = np.radians(np.einsum("tik,cki->tic", G[..., :3], np.array([north, (-y, x, 0 * z)])))
        return np.concatenate([in_degrees, G[..., 3:]], axis=2)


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
        return _points(offsets, X)


def has_sphere(kernel: Kernel) -> bool:
    """Whether the kernel, or a part of it, reads its columns as degrees."""
    return any(isinstance(part, Sphere) for part in within(kernel))


def _require_usable(kernel: Kernel) -> None:
    if isinstance(kernel, Mapped | Precomputed):
        raise InputError(
            f"Sphere takes a kernel of points in space, such as Abel(gamma=0.01), not {kernel!r}."
        )
    gamma = getattr(kernel, "gamma", 0.0) if isinstance(kernel, Builtin) else 0.0
    if not (isinstance(gamma, float) or (isinstance(gamma, tuple) and len(gamma) > 3)):
        raise InputError(
            f"On the sphere, gamma must be one number, but {kernel!r} has one for each column. "
            "Distances there are in km in every direction. With further features, it may also be a list: "
            "three times the value for places, and then one for each feature."
        )


def _wrapped(longitudes: Any) -> Any:
    """The longitudes from −180 up to 180, without rounding."""
    return longitudes - 360 * np.floor(longitudes / 360 + 0.5)


def _places(X: Block) -> Matrix:
    """The first two columns, checked as latitudes and longitudes."""
    X = np.asarray(dense(X))
    if X.ndim != 2 or X.shape[1] < 2:
        raise InputError(f"Sphere needs two columns, latitude and longitude, but X has shape {X.shape}.")
    places = np.asarray(X[:, :2], np.float64)
    if np.count_nonzero(is_wrong := np.abs(places[:, 0]) > 90):
        raise InputError(
            f"A latitude lies between -90 and 90, but one is {places[is_wrong.argmax(), 0]:g}. "
            "Latitude comes first and longitude second, both in degrees."
        )
    return places


def _points(directions: tuple[Vector, ...], X: Block) -> Matrix:
    """Three coordinates on the unit sphere as km, followed by the further columns of X."""
    further = np.asarray(dense(X))[:, 2:]
    points = np.empty((len(further), 3 + further.shape[1]))
    np.multiply(np.array(directions).T, EARTH_RADIUS, out=points[:, :3])
    points[:, 3:] = further
    return points


def in_space(X: Block) -> Matrix:
    """Latitudes and longitudes as points (x, y, z), in km from the Earth's centre. Further columns follow."""
    places = _places(X)
    # One place must be one point however it is written: the abel kernel would show the rounding.
    latitude, longitude = np.radians(places[:, 0]), np.radians(places[:, 1] % 360)
    ring = np.sin(np.pi / 2 - np.abs(latitude))
    return _points((ring * np.cos(longitude), ring * np.sin(longitude), np.sin(latitude)), X)
