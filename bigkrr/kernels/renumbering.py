"""A learnt kernel, carried over to another encoding of the same columns: one with new levels, or in other units."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from bigkrr.errors import InputError
from bigkrr.kernels.builtin import OF_SQUARES, Abel, Builtin, Laplacian, Matern
from bigkrr.kernels.kernel import Clipped, Kernel, On, Piecewise, Product, Scaled, Sum, Warped
from bigkrr.kernels.sphere import Sphere

NEAR_UNITS = 3.0  # Standardising like rows afresh changes a feature by less than this factor, or this shift.


class Origin(NamedTuple):
    """What a feature was in the earlier encoding: the one at `place`, whose value was factor · x + shift.

    A new feature has no place. It takes the median scale of the features that are `alike`, or else the scale 0.
    """

    place: int | None
    alike: tuple[int, ...]
    factor: float = 1.0
    shift: float = 0.0

    @property
    def has_other_units(self) -> bool:
        return max(self.factor, 1 / self.factor, abs(self.shift)) > NEAR_UNITS

    def now(self, earlier: Any) -> Any:
        """The feature's present values, from those in the earlier encoding."""
        return ((np.asarray(earlier) - self.shift) / self.factor).tolist()


def renumbered(kernel: Any, origins: Sequence[Origin], width: int) -> Kernel:
    """The same function of the present features. The kernel is on `width` earlier ones."""
    places = {origin.place: index for index, origin in enumerate(origins)}
    if type(kernel) in (Sum, Product):
        return type(kernel)(*(renumbered(part, origins, width) for part in kernel.parts))
    if type(kernel) is Scaled:
        return replace(kernel, kernel=renumbered(kernel.kernel, origins, width))
    if type(kernel) is On:
        return _on(kernel, origins)
    if type(kernel) is Sphere and width > 2:
        return _on_sphere(kernel, origins, width)
    if type(kernel) is Clipped:
        limits = [(places[at], *origins[places[at]].now(ends)) for at, *ends in kernel.limits if at in places]
        inner = renumbered(kernel.kernel, origins, width)
        return Clipped(inner, limits) if limits else inner
    if type(kernel) is Piecewise:
        maps = [(places[at], origins[places[at]].now(x), y) for at, x, y in kernel.maps if at in places]
        return Piecewise(renumbered(kernel.kernel, _mapped(origins, maps), width), maps)
    if type(kernel) is Warped:
        return _warped(kernel, origins, width, places)
    return _rescaled(kernel, origins, width) if isinstance(kernel, Builtin) else kernel


def _rescaled(kernel: Builtin, origins: Sequence[Origin], width: int) -> Kernel:
    """A gamma for each feature undoes a change of units, but only for a kernel of distances."""
    gamma, is_squared = getattr(kernel, "gamma", 0), type(kernel) in OF_SQUARES
    if any(one.has_other_units for one in origins):
        if not (is_squared or type(kernel) in (Abel, Laplacian, Matern)):
            raise InputError(
                f"The earlier model's kernel has a {type(kernel).__name__} term, which depends on the columns' units, "
                "and these rows are in others. Give them as they were given then, or learn anew, with no warm start."
            )
        gamma = np.broadcast_to(gamma, width)
    if not np.ndim(gamma):
        return kernel
    gamma = [
        np.median(np.take(gamma, one.alike)) * one.factor ** (1 + is_squared) if one.alike else 0.0
        for one in origins
    ]
    return replace(kernel, gamma=gamma)  # type: ignore[type-var]


def _mapped(origins: Sequence[Origin], maps: Sequence[Any]) -> list[Origin]:
    """The origins after these maps, each of which begins with its column, and gives the earlier units."""
    columns = {one[0] for one in maps}
    return [Origin(*one[:2]) if index in columns else one for index, one in enumerate(origins)]


def _on(kernel: On, origins: Sequence[Origin]) -> Kernel:
    inner = {column: index for index, column in enumerate(kernel.columns)}
    own = {
        index: one._replace(place=inner.get(one.place), alike=alike)
        for index, one in enumerate(origins)
        if (alike := tuple(inner[place] for place in one.alike if place in inner))
    }
    if not own:
        raise InputError(
            "A term of the earlier model's kernel is on columns that these rows lack. Learn anew, with no warm start."
        )
    order = sorted(own, key=lambda index: own[index].alike)
    return On(renumbered(kernel.kernel, [own[index] for index in order], len(inner)), order)


def _on_sphere(kernel: Sphere, origins: Sequence[Origin], width: int) -> Kernel:
    """The two columns of a place are three axes, so each further feature is one place later."""
    if len(origins) == 2:
        raise InputError(
            "These rows have only the places of the earlier model. Learn anew, with no warm start."
        )
    further = [
        one._replace(place=one.place and one.place + 1, alike=tuple(place + 1 for place in one.alike))
        for one in origins[2:]
    ]
    return Sphere(renumbered(kernel.kernel, [*(Origin(i, (i,)) for i in range(3)), *further], width + 1))


def _warped(kernel: Warped, origins: Sequence[Origin], width: int, places: dict[Any, int]) -> Kernel:
    kept = {end: warp for end, warp in enumerate(kernel.warps, width) if warp.column in places}
    warps = [
        warp._replace(
            column=index, centre=origins[index].now(warp.centre), unit=warp.unit / origins[index].factor
        )
        for warp in kept.values()
        for index in [places[warp.column]]
    ]
    if kernel.in_place:
        return Warped(renumbered(kernel.kernel, _mapped(origins, warps), width), warps)
    wider = [*origins, *(Origin(end, (end,)) for end in kept)]
    return Warped(renumbered(kernel.kernel, wider, width + len(kernel.warps)), warps, False)
