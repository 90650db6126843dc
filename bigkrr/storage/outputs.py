"""Results that appear whole or not at all, and proof beforehand that they can.

An output is written as a draft, and then published in one step. For a file or a new folder, that step is a rename.
A zarr node that exists, or that its store cannot rename, gets the new data beside the old, and then the `zarr.json`
that names it. Writers hold a lease for that step only. Any other folder that exists is renamed away first.
"""

import json
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from bigkrr.errors import InputError, StorageError
from bigkrr.storage.folder import PARTIAL_SUFFIX, Folder
from bigkrr.storage.lease import Claim, claim, lease
from bigkrr.storage.marks import DATA, METADATA, UNFINISHED, is_unused, require_replaceable

ARRIVING = f".predictions{PARTIAL_SUFFIX}"  # In a folder whose files are being replaced one by one.


def require_absent(target: Folder) -> None:
    if not is_unused(target):
        raise InputError(f"{target} already exists. Choose another path, or replace it with --overwrite.")


def require_own(target: Folder, is_ours: Callable[[Folder], bool]) -> None:
    """Refuse a place that holds anything but earlier predictions, or what a killed writer has left of some."""
    if not (is_unused(target) or (target.is_dir() and (ARRIVING in target.names() or is_ours(target)))):
        raise InputError(
            f"{target} exists and is not a bigkrr predictions folder, so it is left as it is. Choose another path."
        )


def require_creatable(target: Folder, is_file: bool) -> None:
    """Write a trial file where `target` will need to, and remove it again."""
    above, missing = target, []
    if target.is_local and target.path.is_symlink() and not target.exists():
        raise InputError(
            f"{target} is a link to {os.readlink(target.path)}, which does not exist. Name that instead."
        )
    if target.is_object_store:  # Keys may be good for one prefix only.
        above = _draft_folder(target) if is_file else target
    elif not target.is_dir():
        above, missing = target.parent, [target.name]
        while above.parent.location != above.location and not (
            os.path.lexists(above.path) if above.is_local else above.exists()
        ):
            above, missing = above.parent, [above.name, *missing]
        if above.parent.location != above.location and not above.is_dir():
            raise InputError(f"{target} cannot be created, because {above} is not a folder.")
    # The missing folders are made under a name of our own, where no other run can come to rely on them.
    with target.explaining("write"), claim(above) as trial, trial.draft.joined(*missing).create() as file:
        file.write(b"\n")


@contextmanager
def whole_file(target: Folder, overwrite: bool = True) -> Iterator[Folder]:
    """Yield the place at which to create a file. On success the file becomes `target`, with its mode."""
    home = _draft_folder(target)
    with target.explaining("write"), claim(home) as writer:
        draft = writer.draft
        if (mode := target.mode()) is not None:  # What replaces a private file is private as it is written.
            draft.create().close()
            draft.set_mode(mode | 0o600)
        yield draft
        draft.sync()
        draft.set_mode(mode)
        with lease(home, subject=target.name, may_pause=True):
            if not overwrite:
                require_absent(target)
            writer.require_held()
            draft.move(target)
        home.sync()


@contextmanager
def parts_beside(target: Folder) -> Iterator[Folder]:
    """Yield a hidden folder for the parts that `target` will be joined from. It is removed as a draft is."""
    with target.explaining("write"), claim(_draft_folder(target)) as writer:
        yield writer.draft


@contextmanager
def whole_node(target: Folder, format_name: str, overwrite: bool = True) -> Iterator[Folder]:
    """Yield the place at which to create a model or a zarr array. On success it becomes `target`."""

    def require_free() -> None:
        require_replaceable(target, format_name)
        if not overwrite:
            require_absent(target)

    require_free()
    is_beside = target.can_rename and not target.is_dir()
    with target.explaining("write"), claim(target.parent if is_beside else target) as writer:
        yield writer.draft
        writer.draft.sync(recursive=True)
        writer.require_held()
        if is_beside and _takes_place(writer.draft, target):
            return
        with lease(target, may_pause=True) as turn:
            require_free()
            _remove_unnamed_data(target, turn)
            try:
                _move_in(writer.draft, target, turn)
            finally:
                with suppress(StorageError):  # The next writer removes it.
                    _remove_unnamed_data(target, turn)


@contextmanager
def whole_folder(
    target: Folder, last: str, is_ours: Callable[[Folder], bool], overwrite: bool = True
) -> Iterator[Folder]:
    """Yield the place at which to create a folder of files. On success it becomes `target`.

    A store that cannot rename gets the files one by one. There the file `last` is removed first and arrives last.
    """
    if target.is_local:  # A link stays one.
        target = Folder(target.path.resolve())
    home = _draft_folder(target)
    with target.explaining("write"), claim(home) as writer:
        new, old = writer.draft / "new", writer.draft / "old"
        new.make_directory()
        yield new
        new.sync(recursive=True)
        with lease(home, subject=target.name, may_pause=True):
            require_own(target, is_ours)
            if not overwrite:
                require_absent(target)
            writer.require_held()
            if target.can_rename:
                _exchange(new, target, old)
            else:
                _copy_in(new, target, last)
        home.sync()


def _exchange(new: Folder, target: Folder, old: Folder) -> None:
    """Rename `target` to `old`, and `new` to `target`; or neither."""
    new.set_mode(target.mode())
    try:
        if target.exists():
            target.move(old)
        new.move(target)
    except BaseException:
        if old.exists() and not target.exists():
            old.move(target)
        raise


def _copy_in(new: Folder, target: Folder, last: str) -> None:
    (target / ARRIVING).put(b"")
    (target / last).remove()
    target.remove_all([name for name in target.names() if name != ARRIVING])
    new.move_files({name: name for name in new.files() if name != last}, target)
    (new / last).move(target / last)
    (target / ARRIVING).remove()


def _draft_folder(file: Folder) -> Folder:
    """Where a file's drafts go. In an object store, listing all its neighbours could take minutes."""
    return file.parent / f".{file.name}.drafts" if file.is_object_store else file.parent


def _takes_place(draft: Folder, target: Folder) -> bool:
    """Rename the draft, unless another writer's folder has come first."""
    try:
        draft.move(target)
    except OSError:
        if target.is_dir():
            return False
        raise
    target.parent.sync()
    return True


def _move_in(draft: Folder, target: Folder, turn: Claim) -> None:
    """Move a draft's data in beside the old, and then its metadata.

    A model's arrays have a name of their own. An array's chunks take the key separator that the old ones lack.
    """
    metadata = json.loads(draft.read(METADATA) or b"")
    if metadata["node_type"] == "array" and (target / "c").exists():
        metadata["chunk_key_encoding"]["configuration"]["separator"] = "."
        draft.write(METADATA, json.dumps(metadata, indent=1).encode(), durable=True)
        draft.move_files({key: key.replace("/", ".") for key in draft.files() if key != METADATA}, target)
    else:
        (target / UNFINISHED).put(b"")
        names = draft.names() if draft.can_rename else draft.files()
        draft.move_files({name: name for name in names if name != METADATA}, target)
    (draft / METADATA).set_mode((target / METADATA).mode())
    target.sync()
    turn.require_held()
    (draft / METADATA).move(target / METADATA)
    target.sync()


def _remove_unnamed_data(node: Folder, turn: Claim) -> None:
    """Remove the arrays and chunks that the node's metadata does not name: an earlier or a killed writer's."""
    present = node.names()
    names = [name for name in present if DATA.fullmatch(name)]
    metadata = json.loads(node.read(METADATA) or b"{}")
    if keys := metadata.get("chunk_key_encoding"):
        is_nested = keys.get("configuration", {}).get("separator", "/") == "/"
        names = [name for name in names if (name == "c") != is_nested]
    elif metadata:
        current = metadata["attributes"]["bigkrr"].get("model", {}).get("arrays")
        names = [name for name in names if name.startswith("arrays-") and name != current]
    if names:
        turn.require_held()
        node.remove_all(names)
    if UNFINISHED in present:
        (node / UNFINISHED).remove()
