"""The work directory: tiles, factors and checkpoints, each under a name that follows from its content."""

import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from bigkrr.runtime.site import Site
from bigkrr.storage.folder import PARTIAL_SUFFIX, Folder, Location
from bigkrr.storage.marks import read_mark, require_readable, require_replaceable, write_marked_group

FORMAT = "work directory"
VERSION = 1
ABANDONED_SECONDS = 600


def open_workdir(location: Location, options: Mapping[str, Any] | None) -> Folder:
    """Create the work directory, or check that an existing one is ours and not from a newer release."""
    folder = Folder(location, options)
    require_replaceable(folder, FORMAT)
    if mark := read_mark(folder):
        require_readable(folder, mark, VERSION)
        _remove_abandoned_writes(folder)
    else:
        write_marked_group(folder, {"format": FORMAT, "version": VERSION})
    return folder


@dataclass(frozen=True)
class Place:
    """Where workers keep one set of chunks: under `name` in a work directory, or else in their scratch space."""

    name: str
    workdir: Folder | None = None

    @property
    def is_kept(self) -> bool:
        return self.workdir is not None

    def at(self, site: Site) -> Folder:
        """A worker that cannot see the work directory's mark shares no storage with it, and uses its own disk."""
        if self.workdir is None:
            return Folder(site.scratch) / self.name
        if site.home is None or read_mark(self.workdir) is not None:
            return self.workdir / self.name
        return Folder(site.home) / "bigkrr-work" / self.name


def _remove_abandoned_writes(folder: Folder) -> None:
    if folder.is_local:
        for path in folder.path.rglob(f".*{PARTIAL_SUFFIX}"):
            with suppress(OSError):
                if time.time() - path.stat().st_mtime > ABANDONED_SECONDS:
                    path.unlink()
