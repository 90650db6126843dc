"""Where a worker keeps chunks."""

from dataclasses import dataclass

from bigkrr.runtime.reach import is_in_reach
from bigkrr.runtime.site import Site
from bigkrr.storage.folder import Folder
from bigkrr.storage.marks import read_mark


@dataclass(frozen=True)
class Place:
    """Where workers keep one set of chunks: under `name` in a work directory, or else in their scratch space."""

    name: str
    workdir: Folder | None = None

    @property
    def is_kept(self) -> bool:
        return self.workdir is not None

    @property
    def folder(self) -> Folder | None:
        """As the driver sees it, if it is kept."""
        return None if self.workdir is None else self.workdir / self.name

    def __truediv__(self, name: str) -> "Place":
        return Place(f"{self.name}/{name}", self.workdir)

    def at(self, site: Site) -> Folder:
        """A worker that cannot see the work directory's mark shares no storage with it, and uses its own disk."""
        if self.workdir is None:
            return Folder(site.scratch) / self.name
        if site.home is None or _sees(site, self.workdir):
            return self.workdir / self.name
        return Folder(site.home) / "bigkrr-work" / self.name


def _sees(site: Site, workdir: Folder) -> bool:
    """Asked once, since a store that only the client can get to may take long to fail."""
    known = site.notes("work directories")
    if workdir.location not in known:
        answer = is_in_reach(lambda: read_mark(workdir) is not None, str(workdir))
        known.setdefault(workdir.location, answer)  # All the worker's threads go by the first answer.
    return known[workdir.location]
