"""Small files of named arrays, which are either read back whole or not at all."""

import io
from typing import Any

import numpy as np

from bigkrr.progress import logger
from bigkrr.storage.chunks import CHECKSUM_BYTES, checksum
from bigkrr.storage.folder import Folder


def write_record(folder: Folder, name: str, **arrays: Any) -> None:
    """An .npz file followed by its crc32c, synced to the disk."""
    buffer = io.BytesIO()
    np.savez(buffer, allow_pickle=False, **arrays)
    payload = buffer.getvalue()
    folder.write(name, payload, checksum(payload), durable=True)


def read_record(folder: Folder, name: str) -> dict[str, Any] | None:
    content = folder.read(name)
    if content is None:
        return None
    payload = content[:-CHECKSUM_BYTES]
    if not payload or checksum(payload) != content[-CHECKSUM_BYTES:]:
        logger.warning("%s is damaged, and will be replaced", folder / name)
        return None
    return dict(np.load(io.BytesIO(payload), allow_pickle=False))
