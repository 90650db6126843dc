"""Names that follow from content."""

import hashlib
from collections.abc import Iterable
from typing import Any

import numpy as np

from bigkrr.arrays import is_sparse


def fingerprint(*parts: Any) -> str:
    """A name for these arrays, texts and numbers, in this order."""
    digest = hashlib.sha256()
    for part in parts:
        if isinstance(part, np.ndarray):
            digest.update(f"{part.dtype.str}{part.shape}".encode())
            digest.update(np.ascontiguousarray(part).data)
        else:
            digest.update(f"{part!r};".encode())
    return digest.hexdigest()[:32]


def fingerprint_rows(blocks: Iterable[Any], shape: tuple[int, int]) -> str:
    """A name for a matrix, however it is cut into blocks of rows."""
    values, columns, counts = (hashlib.sha256() for _ in range(3))
    for block in blocks:
        if is_sparse(block):
            columns.update(block.indices.astype(np.int64).data)
            counts.update(np.diff(block.indptr).astype(np.int64).data)
            block = block.data
        values.update(np.ascontiguousarray(block, np.float64).data)
    return fingerprint(shape, *(digest.hexdigest() for digest in (values, columns, counts)))
