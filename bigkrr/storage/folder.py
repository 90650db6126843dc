"""One way to address a local directory or a prefix in an object store."""

import errno
import mmap
import os
import re
import shutil
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from copy import copy
from pathlib import Path
from typing import Any

from bigkrr.errors import BigKRRError, InputError, StorageError, redact

Location = str | os.PathLike[str]

PARTIAL_SUFFIX = ".partial"
SECRET_NAME = re.compile("key|secret|token|password|credential|auth|connection_string", re.IGNORECASE)
SHORTEST_SECRET = 4  # Hiding a shorter text would garble the message.


def is_url(location: Location) -> bool:
    text = os.fspath(location)
    return "://" in text and not text.startswith("file://")


def local_path(location: Location) -> Path:
    return Path(os.fspath(location).removeprefix("file://")).expanduser().absolute()


class Folder:
    """A path or an fsspec URL. It pickles with its options, and prints without them."""

    def __init__(self, location: Location, options: Mapping[str, Any] | None = None) -> None:
        self.is_local = not is_url(location)
        self.location = str(local_path(location)) if self.is_local else os.fspath(location).rstrip("/")
        self.options = dict(options or {})

    def __truediv__(self, name: str) -> "Folder":
        child = copy(self)
        child.location = f"{self.location}/{name}"
        return child

    def __repr__(self) -> str:
        return redact(self.location)

    @property
    def path(self) -> Path:
        return Path(self.location)

    @property
    def nearest_directory(self) -> str:
        """This local folder, or the nearest above it that exists: where to ask about its disk."""
        return str(next(path for path in (self.path, *self.path.parents) if path.is_dir()))

    def exists(self) -> bool:
        with self.explaining("read"):
            filesystem, path = self._resolve()
            return bool(filesystem.exists(path))

    def names(self) -> list[str]:
        """What the folder holds; nothing if it does not exist."""
        with self.explaining("list"), suppress(FileNotFoundError):
            filesystem, path = self._resolve()
            entries = (entry.rstrip("/") for entry in filesystem.ls(path, detail=False))
            return sorted(entry.rpartition("/")[2] for entry in entries if entry != path)
        return []

    def size(self) -> int:
        with self.explaining("list"), suppress(FileNotFoundError):
            filesystem, path = self._resolve()
            return int(filesystem.du(path))
        return 0

    def read(self, name: str) -> bytes | None:
        """A file's bytes, or `None` if there is no such file."""
        with self.explaining("read"), suppress(FileNotFoundError, NotADirectoryError):
            filesystem, path = self._resolve()
            return bytes(filesystem.cat_file(f"{path}/{name}"))
        return None

    def map(self, name: str) -> bytes | mmap.mmap | None:
        """Like `read`, but a local file is mapped until the result is dropped."""
        if not self.is_local:
            return self.read(name)
        with (
            self.explaining("read"),
            suppress(FileNotFoundError, ValueError),  # An empty file cannot be mapped.
            open(f"{self.location}/{name}", "rb") as file,
        ):
            return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        return None

    def write(self, name: str, *pieces: Any, durable: bool = False) -> None:
        """Replace a file with these buffers, all at once. A `durable` file survives a power cut."""
        with self.explaining("write"):
            if not self.is_local:
                filesystem, path = self._resolve()
                filesystem.pipe_file(f"{path}/{name}", b"".join(pieces))
                return
            target = self.path / name
            target.parent.mkdir(parents=True, exist_ok=True)
            partial = partial_sibling(target)
            try:
                with open(partial, "wb") as file:
                    file.writelines(pieces)
                if durable:
                    sync(partial)
                partial.replace(target)
            finally:
                partial.unlink(missing_ok=True)
            if durable:
                sync(target.parent)

    def remove(self) -> None:
        """Delete this folder or file, and all below it."""
        with self.explaining("remove"), suppress(FileNotFoundError):
            if self.is_local and self.path.is_dir():
                shutil.rmtree(self.path)
            else:
                filesystem, path = self._resolve()
                filesystem.rm(path, recursive=True)

    def zarr_store(self, read_only: bool = False) -> Any:
        from zarr.storage import FsspecStore, LocalStore

        if self.is_local:
            return LocalStore(self.location, read_only=read_only)
        with self.explaining("open"):
            return FsspecStore.from_url(self.location, storage_options=self.options, read_only=read_only)

    @contextmanager
    def explaining(self, verb: str) -> Iterator[None]:
        """Turn a failure of the storage into an error that names the place and holds no secret."""
        try:
            yield
        except BigKRRError:
            raise
        except ImportError as error:
            extra = ' Install it with pip install ".[s3]".' if self.location.startswith("s3") else ""
            raise InputError(f"{self} needs a package that is not installed: {error}.{extra}") from None
        except OSError as error:
            cause = self.hide_secrets(str(error.strerror or error)).rstrip(".")
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                cause = "the disk is full. Free some space, choose another place, or lower disk_limit"
            raise StorageError(f"Cannot {verb} {self}: {cause}.") from None
        except Exception as error:
            if self.is_local:
                raise
            # Object-store clients raise their own classes.
            raise StorageError(f"Cannot {verb} {self}: {self.hide_secrets(str(error))}") from None

    def hide_secrets(self, text: str) -> str:
        """`text` without this folder's credentials: servers and clients quote them in their errors."""
        for secret in _secrets(self.options):
            text = text.replace(secret, "***")
        return redact(text)

    def _resolve(self) -> tuple[Any, str]:
        import fsspec

        if self.is_local:
            return fsspec.filesystem("file"), self.location
        # Other processes write here too, so a cached listing would be stale.
        return fsspec.url_to_fs(self.location, **{"use_listings_cache": False, **self.options})


def _secrets(options: Mapping[str, Any]) -> Iterator[str]:
    for name, value in options.items():
        if isinstance(value, Mapping):
            yield from _secrets(value)
        elif isinstance(value, str) and len(value) >= SHORTEST_SECRET and SECRET_NAME.search(name):
            yield value


def partial_sibling(target: Path) -> Path:
    """A fresh name beside `target`, to be renamed to it once it is whole."""
    return target.with_name(f".{target.name[:100]}.{uuid.uuid4().hex[:8]}{PARTIAL_SUFFIX}")


def sync(path: Path) -> None:
    """Flush one file, or one directory's entries, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def sync_tree(root: Path) -> None:
    for path in (*root.rglob("*"), root):
        sync(path)
