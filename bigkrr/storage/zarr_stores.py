"""A folder as a zarr store."""

from collections.abc import Iterator, MutableMapping
from typing import Any

from zarr.core.buffer import default_buffer_prototype
from zarr.storage import FsspecStore, LocalStore, MemoryStore

from bigkrr.storage.filesystems import NO_LISTINGS
from bigkrr.storage.folder import Folder


def open_store(folder: Folder, read_only: bool = False) -> Any:
    if folder.is_local:
        return LocalStore(folder.location, read_only=read_only)
    if not folder.is_object_store:
        return MemoryStore(_Files(folder), read_only=read_only)
    with folder.explaining("open"):
        return FsspecStore.from_url(folder.location, {**NO_LISTINGS, **folder.options}, read_only=read_only)


class _Files(MutableMapping[str, Any]):
    """zarr's own store for fsspec makes no directories, and shares one connection among threads."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder

    def __getitem__(self, key: str) -> Any:
        if (content := self._folder.read(key)) is None:
            raise KeyError(key)
        return default_buffer_prototype().buffer.from_bytes(content)

    def __setitem__(self, key: str, value: Any) -> None:
        self._folder.write(key, value.to_bytes())

    def __delitem__(self, key: str) -> None:
        (self._folder / key).remove()

    def __iter__(self) -> Iterator[str]:
        return iter(self._folder.files())

    def __len__(self) -> int:
        return sum(1 for _ in self)
