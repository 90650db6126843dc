"""Arrays that pass from one run's site to a later one's. Only for threads, where nothing has to be sent."""

from collections.abc import Callable
from typing import Any

import numpy as np

from bigkrr.runtime.calls import Call, Runtime
from bigkrr.runtime.site import Site

Notes = dict[Any, Any]  # Of arrays, or of lists of them.


def at_site(runtime: Runtime, task: Callable[..., Any], *arguments: Any) -> Any:
    """The result of one task on the site that all the threads share."""
    return runtime.run("handover", lambda slots: [Call(slots[0], task, arguments)])[0]


def take_out(runtime: Runtime, name: str) -> Notes | None:
    """The notes of this name; `None` if some are on disk."""
    return at_site(runtime, _take_out, name)


def put_in(runtime: Runtime, name: str, notes: Notes) -> None:
    """As many as the site has room for. It makes the others again when they are needed."""
    at_site(runtime, _put_in, name, notes)


def bytes_of(notes: Notes) -> int:
    return sum(array.nbytes for value in notes.values() for array in _arrays(value))


def _take_out(site: Site, name: str) -> Notes | None:
    notes = dict(site.notes(name))
    is_held = all(isinstance(array, np.ndarray) for value in notes.values() for array in _arrays(value))
    return notes if is_held else None


def _put_in(site: Site, name: str, notes: Notes) -> None:
    for key, value in notes.items():
        site.keep(name, key, value, bytes_of({key: value}))


def _arrays(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
