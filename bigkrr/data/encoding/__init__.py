"""A model's encoding: how raw columns become its features. `bigkrr.data.training` chooses it at fit."""

from typing import Any

from bigkrr.data.encoding.encoding import Encoding, Target
from bigkrr.errors import InputError

__all__ = ["Encoding", "Target", "encoding_from_json"]


def encoding_from_json(stored: dict[str, Any]) -> Encoding:
    """The inverse of `Encoding.to_json`."""
    try:
        if stored["kind"] == "array":
            from bigkrr.data.encoding.array_encoding import ArrayEncoding

            return ArrayEncoding.from_json(stored)
        if stored["kind"] == "table":
            from bigkrr.data.encoding.table_encoding import TableEncoding

            return TableEncoding.from_json(stored)
        raise ValueError(f"unknown kind {stored['kind']!r}")
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(f"The model's column encoding is damaged: {error!r}.") from None
