"""What differs between fsspec's filesystems. Its `rm`, `mv`, `cat` and `copy` take names as patterns: avoid them."""

import re
import shutil
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from bigkrr.errors import InputError, redact

# These have no directories, and making one could create a bucket.
OBJECT_STORES = {"s3", "s3a", "gs", "gcs", "abfs", "abfss", "az", "oci", "oss", "hf", "http", "https"}
# Other processes write there too, so a cached listing would be stale.
NO_LISTINGS = {"use_listings_cache": False}
KEEPALIVE_SECONDS = 30
REQUESTS_AT_ONCE = 16


def is_object_store(url: str) -> bool:
    return not OBJECT_STORES.isdisjoint(re.findall(r"(\w+)://", url))


def open_filesystem(url: str, options: Mapping[str, Any]) -> tuple[Any, str]:
    import fsspec

    named = url.partition("::")[0]
    if "?" in named and "?" not in fsspec.core.strip_protocol(named):  # What is left would name another file.
        raise InputError(f'{redact(url)}?…: this kind of URL cannot name a path that holds "?". Rename it.')
    # SFTP would take the option for one of its connection's.
    filesystem, path = fsspec.url_to_fs(
        url, **({**NO_LISTINGS, **options} if is_object_store(url) else options)
    )
    if sftp_client(filesystem) is not None:
        transport = filesystem.client.get_transport()
        if not (transport and transport.is_active()):  # It may have lain idle for a whole fit.
            filesystem.clear_instance_cache()
            filesystem, path = fsspec.url_to_fs(url, **options)
        filesystem.client.get_transport().set_keepalive(KEEPALIVE_SECONDS)
    elif not is_object_store(url):
        filesystem.invalidate_cache()
    return filesystem, path


def sftp_client(filesystem: Any) -> Any:
    """paramiko's client, which renames and sets modes as `os` does; `None` for any other filesystem."""
    return getattr(filesystem, "ftp", None) if "sftp" in filesystem.protocol else None


def make_directories(filesystem: Any, path: str) -> None:
    if filesystem.isdir(path):
        return
    if (parent := path.rpartition("/")[0]) and not filesystem.exists(parent):
        make_directories(filesystem, parent)
    try:
        filesystem.makedirs(path, exist_ok=True)
    except Exception:  # FTP's are not OSErrors.
        filesystem.invalidate_cache()
        if not filesystem.isdir(path):  # Another worker may have made it meanwhile.
            raise


def in_parallel(request: Callable[[str], None], names: Iterable[str]) -> None:
    with ThreadPoolExecutor(REQUESTS_AT_ONCE) as pool:
        list(pool.map(request, names))


def move_file(filesystem: Any, source: str, target: str) -> None:
    """Move a file by the filesystem's own rename, or else copy it. An object store's copy appears in one step too."""
    from fsspec import AbstractFileSystem
    from fsspec.implementations.dirfs import DirFileSystem

    while isinstance(filesystem, DirFileSystem):
        filesystem, source, target = filesystem.fs, filesystem._join(source), filesystem._join(target)
    if not filesystem.async_impl and type(filesystem).mv is not AbstractFileSystem.mv:
        with suppress(FileExistsError):  # Some rename only to a new name.
            filesystem.mv(source, target)
            return
    try:
        filesystem.cp_file(source, target)
    except NotImplementedError:
        with filesystem.open(source, "rb") as reading, filesystem.open(target, "wb") as writing:
            shutil.copyfileobj(reading, writing)
    with suppress(PermissionError):  # Keys that may not delete leave the draft behind, and still publish.
        filesystem.rm_file(source)


def abort_uploads(filesystem: Any, path: str) -> None:
    if "s3" in filesystem.protocol:
        bucket, _, key = path.partition("/")
        for upload in filesystem.call_s3("list_multipart_uploads", Bucket=bucket, Prefix=key).get(
            "Uploads", ()
        ):
            filesystem.call_s3(
                "abort_multipart_upload", Bucket=bucket, Key=upload["Key"], UploadId=upload["UploadId"]
            )


def remove_objects(filesystem: Any, path: str) -> None:
    in_parallel(filesystem.rm_file, filesystem.find(path))


def remove_tree(filesystem: Any, entry: Mapping[str, Any]) -> None:
    if entry["type"] != "directory" or entry.get("islink"):
        filesystem.rm_file(entry["name"])
        return
    for child in filesystem.ls(entry["name"], detail=True):
        remove_tree(filesystem, child)
    with suppress(FileNotFoundError):  # Where a directory lasts only as long as its files.
        filesystem.rmdir(entry["name"])
