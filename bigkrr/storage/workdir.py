"""The work directory: tiles, factors and checkpoints, each under a name that follows from its content."""

import re
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from bigkrr.progress import logger
from bigkrr.storage.folder import PARTIAL_SUFFIX, Folder, Location
from bigkrr.storage.lease import ABANDONED_SECONDS, CLAIMED
from bigkrr.storage.marks import (
    METADATA,
    read_mark,
    require_readable,
    require_replaceable,
    write_marked_group,
)

FORMAT = "work directory"
VERSION = 2
MARK = {"format": FORMAT, "version": VERSION}
RUNS = "runs"  # The folder of the jobs' status files.
LAYOUT = "layout.json"  # In each fit's folder.


def open_workdir(location: Location, options: Mapping[str, Any] | None) -> Folder:
    """Create the work directory, or check that an existing one is ours and not from a newer release."""
    folder = Folder(location, options)
    if _has_lost_its_mark(folder):
        logger.warning("%s is damaged, and will be replaced", folder / METADATA)
        write_marked_group(folder, MARK)
    require_replaceable(folder, FORMAT)
    if mark := read_mark(folder):
        require_readable(folder, mark, VERSION)
        _remove_abandoned_writes(folder)
    else:
        write_marked_group(folder, MARK)
    return folder


def names_by_blocks(folder: Folder) -> bool:
    """Whether this work directory names a tall matrix by its blocks' digests. Version 1 hashes the whole."""
    return (read_mark(folder) or MARK).get("version") != 1


def _has_lost_its_mark(folder: Folder) -> bool:
    """Whether the folder holds our fits and nothing else, without saying so."""
    mark = read_mark(folder) or {}
    if mark.get("format") == FORMAT and "version" in mark:
        return False
    fits = [
        name for name in folder.names() if name not in (METADATA, RUNS) and not name.endswith(PARTIAL_SUFFIX)
    ]
    return all(re.fullmatch("[0-9a-f]{32}", name) for name in fits) and any(
        part == LAYOUT or part.startswith(("gram-", "factor-", "solve-"))
        for name in fits
        for part in (folder / name).names()
    )


def _remove_abandoned_writes(folder: Folder) -> None:
    if folder.is_local:
        for path in folder.path.rglob(f".*{PARTIAL_SUFFIX}"):
            with suppress(OSError):
                if (
                    not CLAIMED.fullmatch(path.name)
                    and time.time() - path.stat().st_mtime > ABANDONED_SECONDS
                ):
                    path.unlink()
