"""Databricks leaves replaced and unfinished files in a folder, and tells them apart by marker files."""

import json
import re
from collections.abc import Callable, Collection
from posixpath import basename, dirname, join

from bigkrr.data.files.selection import warn_of_left
from bigkrr.errors import InputError

TRANSACTION = re.compile(r"tid-(\d+)-")


def may_be_marked(path: str) -> bool:
    return bool(TRANSACTION.search(basename(path))) or basename(path).startswith("_committed_")


def disowned(paths: Collection[str], read: Callable[[str], bytes], holder: str) -> set[str]:
    """Those of these files that the markers among them leave out of the table."""
    added, removed, begun = set(), set(), set()
    for path in paths:
        if marker := re.fullmatch(r"_(started|committed)_(?:vacuum)?(\d+)", basename(path)):
            folder = dirname(path)
            begun.add((folder, marker[2]))
            try:
                lists = json.loads(read(path)) if marker[1] == "committed" else {}
                added |= {join(folder, name) for name in lists.get("added", ())}
                removed |= {join(folder, name) for name in lists.get("removed", ())}
            except (ValueError, TypeError, AttributeError):
                raise InputError(
                    f"{holder}: {marker[0]}, in which Databricks lists the table's files, is damaged. "
                    "Write the table again, or copy the files that you mean to another folder."
                ) from None
    unfinished = [
        path
        for path in sorted(set(paths) - added - removed)
        if (found := TRANSACTION.search(basename(path)))
        and (dirname(path), found[1]) in begun
        and not basename(path).startswith(".")
    ]
    warn_of_left(holder, list(map(basename, unfinished)), "Databricks did not commit them")
    return removed.union(unfinished)
