"""One way to address a local directory or a prefix in an object store."""

import errno
import mmap
import os
import re
import shutil
import stat
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from copy import copy
from pathlib import Path, PurePosixPath
from typing import IO, Any
from urllib.parse import urlsplit

from bigkrr.errors import BigKRRError, InputError, StorageError, redact
from bigkrr.storage import filesystems

Location = str | os.PathLike[str]

LOCAL_PREFIX = re.compile("^(file|local)://")
LOGINS = ("sftp://", "ssh://", "ftp://", "smb://")
PARTIAL_SUFFIX = ".partial"
LIBRARIES = {
    "s3": "s3fs",
    "s3a": "s3fs",
    "sftp": "paramiko",
    "ssh": "paramiko",
    "http": "aiohttp requests",
    "https": "aiohttp requests",
}
SECRET_NAME = re.compile("key|secret|token|password|credential|auth|connection_string", re.IGNORECASE)
SHORTEST_SECRET = 4  # Hiding a shorter text would garble the message.


def is_url(location: Location) -> bool:
    text = os.fspath(location)
    return "://" in text and not LOCAL_PREFIX.match(text)


def local_path(location: Location) -> Path:
    return Path(LOCAL_PREFIX.sub("", os.fspath(location))).expanduser().absolute()


class Folder:
    """A path or an fsspec URL. Its name is never a pattern. It pickles with its options, and prints without them."""

    def __init__(self, location: Location, options: Mapping[str, Any] | None = None) -> None:
        self.is_local = not is_url(location)
        self.location = local_path(location).as_posix() if self.is_local else os.fspath(location).rstrip("/")
        self.options = dict(options or {})

    def __truediv__(self, name: str) -> "Folder":
        return self.joined(name)

    def joined(self, *names: str) -> "Folder":
        return self._at("/".join([self.location.removesuffix("/"), *names]))

    def __repr__(self) -> str:
        return redact(self.location)

    @property
    def reopenable(self) -> str:
        """The location without secrets, but with the user of a login. Elsewhere that name may be a token."""
        user = urlsplit(self.location).username if self.location.startswith(LOGINS) else None
        return repr(self).replace("://", f"://{user}@", 1) if user else repr(self)

    @property
    def path(self) -> Path:
        return Path(self.location)

    @property
    def name(self) -> str:
        return self.location.rpartition("/")[2]

    @property
    def suffix(self) -> str:
        """The last suffix of the name, in lower case."""
        return PurePosixPath(self.name).suffix.lower()

    @property
    def parent(self) -> "Folder":
        """The folder above this one. The root is its own parent."""
        if self.is_local:
            return self._at(self.path.parent.as_posix())
        protocol, _, rest = self.location.partition("://")
        return self._at(f"{protocol}://{rest.rpartition('/')[0] or '/'}") if "/" in rest else self

    @property
    def is_object_store(self) -> bool:
        return not self.is_local and filesystems.is_object_store(self.location)

    @property
    def can_rename(self) -> bool:
        return self._posix()[0] is not None

    @property
    def nearest_directory(self) -> str:
        """This local folder, or the nearest above it that exists: where to ask about its disk."""
        return str(next(path for path in (self.path, *self.path.parents) if path.is_dir()))

    def exists(self) -> bool:
        return self._ask("exists")

    def is_dir(self) -> bool:
        return self._ask("isdir")

    def is_file(self) -> bool:
        return self._ask("isfile")

    def names(self) -> list[str]:
        """What the folder holds; nothing if it does not exist."""
        with self.explaining("list"), suppress(FileNotFoundError, NotADirectoryError):
            if self.is_local:
                return sorted(os.listdir(self.location))
            if not self.is_object_store and not self.is_dir():  # Servers differ in how they say so.
                return []
            filesystem, path = self.resolve()
            entries = (entry.rstrip("/") for entry in filesystem.ls(path, detail=False))
            return sorted(entry.rpartition("/")[2] for entry in entries if entry != path)
        return []

    def files(self) -> list[str]:
        """The relative paths of all the files below the folder."""
        filesystem, path = self.resolve()
        return [found.removeprefix(f"{path.rstrip('/')}/") for found in filesystem.find(path)]

    def size(self) -> int:
        with self.explaining("list"), suppress(FileNotFoundError):
            filesystem, path = self.resolve()
            return int(filesystem.du(path))
        return 0

    def read(self, name: str, start: int | None = None, stop: int | None = None) -> bytes | None:
        """A file's bytes, or those in a range; `None` if there is no such file."""
        with self.explaining("read"), suppress(FileNotFoundError, NotADirectoryError):
            if self.is_local:
                with open(f"{self.location}/{name}", "rb") as file:
                    file.seek(start or 0)
                    return file.read(-1 if stop is None else stop - (start or 0))
            filesystem, path = self.resolve()
            return bytes(filesystem.cat_file(f"{path}/{name}", start=start, end=stop))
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
        """Replace a file with these buffers, all at once, and keep its mode. A `durable` file survives a power cut."""
        target = self / name
        with self.explaining("write"):
            if not self.can_rename:
                target.put(b"".join(pieces))
                return
            partial = target.parent / f".{target.name[:50]}.{uuid.uuid4().hex[:8]}{PARTIAL_SUFFIX}"
            try:
                with partial.create() as file:
                    partial.set_mode(target.mode())
                    file.writelines(pieces if self.is_local else [b"".join(pieces)])
                if durable:
                    partial.sync()
                partial.move(target)
            except BaseException:
                with suppress(StorageError):
                    partial.remove()
                raise
            if durable:
                target.parent.sync()

    def sync(self, recursive: bool = False) -> None:
        """Flush this file, or this folder's entries, to a local disk. Other stores see to that themselves."""
        if self.is_local:
            for path in (*(self.path.rglob("*") if recursive else ()), self.path):
                _sync(path)

    def remove(self) -> None:
        """Delete this folder or file, and all below it."""
        with self.explaining("remove"), suppress(FileNotFoundError):
            if self.is_object_store:
                filesystems.remove_objects(*self.resolve())
            elif not self.is_local:
                filesystem, path = self.resolve()
                filesystems.remove_tree(filesystem, filesystem.info(path))
            elif self.path.is_dir() and not self.path.is_symlink():
                shutil.rmtree(self.path)
            else:
                self.path.unlink()

    def remove_all(self, names: list[str]) -> None:
        self._for_each(lambda name: (self / name).remove(), names)

    def abort_uploads(self) -> None:
        """Drop the parts of this file that a killed process has uploaded. S3 lists them nowhere, and bills them."""
        if self.is_object_store:
            with suppress(StorageError), self.explaining("remove"):  # It takes a permission of its own.
                filesystems.abort_uploads(*self.resolve())

    # These are steps of a larger write, whose `explaining` names the place that the user knows.

    def create(self) -> IO[bytes]:
        """This file, emptied and open for writing."""
        self.parent.make_directory()
        if self.is_local:
            return open(self.location, "wb")
        filesystem, path = self.resolve()
        return filesystem.open(path, "wb")

    def put(self, content: bytes) -> None:
        """Write this file in place."""
        if self.can_rename:
            with self.create() as file:
                file.write(content)
        else:
            self.parent.make_directory()
            filesystem, path = self.resolve()
            filesystem.pipe_file(path, content)

    def make_directory(self) -> None:
        if self.is_local:
            self.path.mkdir(parents=True, exist_ok=True)
        elif not self.is_object_store:
            filesystems.make_directories(*self.resolve())

    def move(self, target: "Folder") -> None:
        """Put this file in the target's place in one step; or this folder, if the store `can_rename`."""
        system, path = self._posix()
        if system is not None:
            (os.replace if self.is_local else system.posix_rename)(path, target._posix()[1])
        else:
            target.parent.make_directory()
            filesystems.move_file(*self.resolve(), target.resolve()[1])

    def move_files(self, new_names: Mapping[str, str], target: "Folder") -> None:
        self._for_each(lambda name: (self / name).move(target / new_names[name]), new_names)

    def mode(self) -> int | None:
        """The permission bits, where this exists and has any."""
        system, path = self._posix()
        with suppress(FileNotFoundError):
            return None if system is None else stat.S_IMODE(system.stat(path).st_mode)
        return None

    def set_mode(self, mode: int | None) -> None:
        if mode is not None:
            system, path = self._posix()
            with suppress(OSError):  # Some mounts and servers have no modes to set.
                system.chmod(path, mode)

    @contextmanager
    def explaining(self, verb: str) -> Iterator[None]:
        """Turn a failure of the storage into an error that names the place and holds no secret."""
        try:
            yield
        except BigKRRError:
            raise
        except ImportError as error:
            needed = [LIBRARIES[name] for name in re.findall(r"(\w+)://", self.location) if name in LIBRARIES]
            cause = f"Install it with: pip install {needed[0]}" if needed else error
            raise InputError(f"{self} needs a library that is not installed. {cause}") from None
        except OSError as error:
            cause = self.hide_secrets(str(error.strerror or error)).rstrip(".")
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                cause = "the disk is full. Free some space, or choose another place"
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

    def resolve(self) -> tuple[Any, str]:
        """fsspec's filesystem, with no stale listing, and the path in it."""
        if not self.is_local:
            return filesystems.open_filesystem(self.location, self.options)
        import fsspec

        return fsspec.filesystem("file"), self.location

    def _for_each(self, action: Callable[[str], None], names: Iterable[str]) -> None:
        if self.is_object_store:
            filesystems.in_parallel(action, names)
        else:
            for name in names:
                action(name)

    def _at(self, location: str) -> "Folder":
        other = copy(self)
        other.location = location
        return other

    def _ask(self, question: str) -> bool:
        with self.explaining("read"):
            system, path = (os.path, self.location) if self.is_local else self.resolve()
            return bool(getattr(system, question)(path))

    def _posix(self) -> tuple[Any, str]:
        """What has `stat` and `chmod` for this place, if anything does, and the path for it."""
        if self.is_local:
            return os, self.location
        filesystem, path = self.resolve()
        return filesystems.sftp_client(filesystem), path


def _secrets(options: Mapping[str, Any]) -> Iterator[str]:
    for name, value in options.items():
        if isinstance(value, Mapping):
            yield from _secrets(value)
        elif isinstance(value, str) and len(value) >= SHORTEST_SECRET and SECRET_NAME.search(name):
            yield value


def _sync(path: Path) -> None:
    """Flush one file, or one directory's entries, to the disk."""
    is_posix = hasattr(os, "O_DIRECTORY")  # Windows opens no directory, and flushes only what it may write.
    if not is_posix and path.is_dir():
        return
    descriptor = os.open(path, os.O_RDONLY if is_posix else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
