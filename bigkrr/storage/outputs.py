"""Results that appear whole or not at all, and proof beforehand that they can."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from bigkrr.errors import InputError, StorageError
from bigkrr.storage.folder import Folder, partial_name, sync, sync_tree
from bigkrr.storage.marks import read_mark


def require_creatable(target: Folder, is_file: bool) -> None:
    """Write a trial file where `target` will need to, and remove it again."""
    if target.is_object_store:
        # Keys may be good for one prefix only.
        _try_writing(target, target.parent if is_file else target, [])
        return
    if target.is_dir():
        _try_writing(target, target, [])
        if (read_mark(target) or {}).get("format") == "model":  # Replaced from within, and not by renaming.
            return
        if target.is_local and os.path.ismount(target.path):
            raise InputError(f"{target} is a mount point, which cannot be replaced. Name a folder inside it.")
    above, missing = target.parent, [target.name]
    while above.parent.location != above.location and not (
        os.path.lexists(above.path) if above.is_local else above.exists()
    ):
        above, missing = above.parent, [above.name, *missing]
    if above.parent.location != above.location and not above.is_dir():
        raise InputError(f"{target} cannot be created, because {above} is not a folder.")
    _try_writing(target, above, missing)


def _try_writing(target: Folder, folder: Folder, names: list[str]) -> None:
    """The missing folders are made under a name of our own, where no other run can come to rely on them."""
    trial = folder / partial_name("trial")
    try:
        with target.explaining("write"), trial.joined(*names).create() as file:
            file.write(b"\n")
    finally:
        with suppress(StorageError):
            trial.remove()


@contextmanager
def whole_output(target: Folder) -> Iterator[Folder]:
    """Yield the place at which to create a file or a directory; on success it becomes `target`, with its mode.

    The caller has checked that `target` may be replaced. An object store cannot rename, so there the old
    output is removed first, and the new one is removed again if it fails.
    """
    with target.explaining("write"):
        draft = target.parent / partial_name(target.name) if target.can_rename else target
        if draft is target:
            target.remove()
        try:
            target.parent.make_directory()
            if (mode := target.mode()) is not None:
                _begin_with_mode(draft, mode, target.is_dir())
            yield draft
            if draft is not target:
                _publish(draft, target, mode)
        except BaseException:
            with suppress(StorageError):  # It would hide the first failure.
                draft.remove()
            raise


def _begin_with_mode(draft: Folder, mode: int, is_dir: bool) -> None:
    """What replaces a private output is private while it is written, too."""
    if is_dir:
        draft.make_directory()
    else:
        draft.create().close()
    draft.set_mode(mode | 0o700)


def _publish(draft: Folder, target: Folder, mode: int | None) -> None:
    if target.is_local:
        sync_tree(draft.path)
    old = target.parent / partial_name(target.name) if target.is_dir() else None
    draft.set_mode(mode)
    if old is not None:
        target.rename(old)
    draft.rename(target)
    if old is not None:
        old.remove()
    if target.is_local:
        sync(target.path.parent)
