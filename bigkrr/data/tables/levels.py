"""The distinct values of a text column, and their codes."""

import re
import unicodedata
from collections.abc import Sequence
from typing import Any

import numpy as np

from bigkrr.arrays import Vector
from bigkrr.data.tables.limits import MAX_NAMED_LEVELS
from bigkrr.data.tables.spelling import NO_VALUE

UNSEEN = -1
WHOLE_NUMBER = re.compile(r"(-?)0*([0-9]+?)([.,]0+)?")


def level_key(text: str) -> str:
    """Equal for spellings that differ only in case, spacing, Unicode form or a final stop; and 7, 07, 7.0."""
    key = " ".join(unicodedata.normalize("NFKC", text).casefold().replace("\0", "").split()).removesuffix(".")
    whole = WHOLE_NUMBER.fullmatch(key)
    return whole[1] + whole[2] if whole else key


class Levels:
    """Gives each level a code. With a `limit` it learns new levels, until it has more than that."""

    def __init__(self, known: Sequence[str] = (), limit: int | None = None) -> None:
        self.spellings = list(known)
        self.limit = limit
        self.respelled: tuple[str, str] | None = None  # An example of two spellings taken as one.
        self.unseen_example = ""
        self._codes = {level_key(level): code for code, level in enumerate(known)}

    @property
    def overflowed(self) -> bool:
        return self.limit is not None and len(self.spellings) > self.limit

    @property
    def is_full(self) -> bool:
        """Whether not even --categorical would take so many. Up to then, levels are counted past the limit."""
        return self.overflowed and len(self.spellings) > MAX_NAMED_LEVELS

    def read(self, text: Any) -> Vector:
        """Arrow cells' codes, with NaN where there is no value and `UNSEEN` for a level that is not known."""
        if self.is_full:
            return np.zeros(len(text))
        coded = text.dictionary_encode()
        lookup = np.full(len(coded.dictionary) + 1, np.nan)
        for index, cell in enumerate(coded.dictionary.to_pylist()):
            lookup[index] = self.code(cell.strip())
            if self.is_full:
                break
        return np.zeros(len(text)) if self.overflowed else lookup[coded.indices.fill_null(-1).to_numpy()]

    def code(self, cell: str) -> float:
        """Of one trimmed cell."""
        key = level_key(cell)
        if key in self._codes:
            if (spelling := self.spellings[self._codes[key]]) != cell:
                self.respelled = self.respelled or (cell, spelling)
            return self._codes[key]
        if key in NO_VALUE:
            return np.nan
        if self.limit is None:
            self.unseen_example = self.unseen_example or cell
            return UNSEEN
        self._codes[key] = len(self.spellings)
        self.spellings.append(cell)
        return self._codes[key]
