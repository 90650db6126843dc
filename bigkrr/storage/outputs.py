"""Results that appear whole or not at all."""

from collections.abc import Iterator
from contextlib import contextmanager

from bigkrr.storage.folder import Folder, partial_sibling, sync, sync_tree


@contextmanager
def whole_output(target: Folder) -> Iterator[Folder]:
    """Yield the place at which to create a file or a directory; on success it becomes `target`.

    The caller has checked that `target` may be replaced. An object store cannot rename, so there the old
    output is removed first, and the new one is removed again if it fails.
    """
    draft = Folder(partial_sibling(target.path)) if target.is_local else target
    with target.explaining("write"):
        if target.is_local:
            target.path.parent.mkdir(parents=True, exist_ok=True)
        else:
            target.remove()
        try:
            yield draft
            if target.is_local:
                _publish(draft, target)
        except BaseException:
            draft.remove()
            raise


def _publish(draft: Folder, target: Folder) -> None:
    sync_tree(draft.path)
    if target.path.is_dir():
        old = target.path.rename(partial_sibling(target.path))
        draft.path.rename(target.path)
        Folder(old).remove()
    else:
        draft.path.replace(target.path)
    sync(target.path.parent)
