"""How cells are written: which are empty, and which spell one level. Loading a model imports it, so it has no Arrow."""

import json
import re
import unicodedata
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import Any, Literal

import numpy as np

from bigkrr.arrays import Matrix, Vector

Kind = Literal["number", "date", "text", "nested"]

NO_VALUE = frozenset(
    {"", "na", "n/a", "n.a.", "n.a", "#n/a", "#na", "<na>", "nan", "nat", "null", "\\n", "?"}
)
# In a text column these are levels like any other.
NO_NUMBER = NO_VALUE | {"none", "nil", "missing", "-", "--", "–", "—", ".", "..", "-nan"}
SINGLE_ROUNDING = 2e-7  # 9.96921e36 and -999.9 are usually stored as float32.

MAX_LEVELS = 50  # Of a text column that is one-hot. With more, their effects stand in.
MAX_NAMED_LEVELS = 1_000  # Of one that is named in --categorical, and of a label.
MAX_KNOWN_LEVELS = 1_000_000  # Of any text column. Later ones count as not seen.
MAX_UNIQUE_LEVELS = 100_000  # So many cells that all differ are names of rows.
UNSEEN = -1
WHOLE_NUMBER = re.compile(r"(-?)0*([0-9]+?)([.,]0+)?")
YES_AND_NO = frozenset({"y", "n", "no", "ja", "si", "ok", "on", "t", "f", "m"})  # And male and female.
REGIONS = frozenset({"emea", "apac", "latam"})


@dataclass(frozen=True)
class Spelling:
    """How a column's numbers or dates are written, as far as its cells have shown."""

    decimal: str | None = None
    unit: str | None = None
    date_order: str | None = None
    orders_points: bool = False  # 01.02.2024 follows `date_order` too, and is not taken as day first.

    def joined(self, later: "Spelling") -> "Spelling | None":
        """What these cells and some later ones show together; `None` if they have been read in different ways."""
        settled = {name: value for name, value in vars(later).items() if value}
        agrees = all(getattr(self, name) in (None, False, value) for name, value in settled.items())
        return replace(self, **settled) if agrees and self.unit == later.unit else None


def quoted(cell: str) -> str:
    """A cell in a message: short, and with control characters made visible."""
    return json.dumps(cell if len(cell) <= 60 else f"{cell[:60]}…", ensure_ascii=False)


def listed(names: Sequence[str], most: int = 30) -> str:
    """Names in a message: the first few, and how many more there are."""
    more = len(names) - most
    return ", ".join(names[:most]) + (f" and {more:,} more" if more > 0 else "")


def printable(text: str) -> str:
    """The text with escapes for control characters, which a terminal would hide or obey."""
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in text)


def codes_in(entries: Iterable[str], kind: str = "number") -> list[float]:
    """The entries that are numbers; or, for a column of dates, the seconds of those that are ISO dates."""
    codes = []
    for entry in entries:
        with suppress(ValueError):
            is_date = kind == "date"
            codes.append(
                datetime.fromisoformat(entry).replace(tzinfo=UTC).timestamp() if is_date else float(entry)
            )
    return codes


def are_among(values: Matrix, codes: Iterable[float]) -> Matrix:
    """Whether each value is one of these numbers."""
    found = np.zeros(values.shape, bool)
    for code in map(np.float64, codes):
        with np.errstate(over="ignore"):
            if 1e15 <= abs(code) < np.inf:
                found |= np.abs(values - code) <= SINGLE_ROUNDING * abs(code)
            else:
                found |= (
                    values == code if code.is_integer() else values.astype(np.float32) == np.float32(code)
                )
    return found


def emptied(values: Matrix, codes: Iterable[float]) -> Matrix:
    """The values, with NaN for each that is one of these numbers."""
    return np.where(are_among(values, codes), np.nan, values) if codes else values


def level_key(text: str) -> str:
    """Equal for spellings that differ only in case, spacing, Unicode form or a final stop; and 7, 07, 7.0."""
    key = " ".join(unicodedata.normalize("NFKC", text).casefold().replace("\0", "").split()).removesuffix(".")
    whole = WHOLE_NUMBER.fullmatch(key)
    return whole[1] + whole[2] if whole else key


def is_symbol(key: str) -> bool:
    """Whether a level is so short that its letter case may be its meaning, as in CO and Co."""
    return len(key) <= 2 and key.isalpha() and key not in YES_AND_NO


class Levels:
    """The codes of known levels. Another spelling of a level has its code, unless it could be that of several."""

    def __init__(self, known: Sequence[str] = (), na_values: Collection[str] = ()) -> None:
        self.spellings = list(known)
        self.unseen_example = ""
        self._absent = set(map(level_key, na_values))
        self._exact: dict[str, float] = {"": np.nan}
        self._alike: dict[str, float] = {}
        for code, level in enumerate(known):
            if (key := level_key(level)) not in self._absent:
                self._exact[level], self._alike[key] = code, UNSEEN if key in self._alike else code

    def read(self, text: Any, is_typed: bool = False) -> Vector:
        """Arrow cells' codes, with NaN where there is no value and `UNSEEN` for a level that is not known."""
        coded = text.dictionary_encode()
        lookup = self._codes([cell.strip() for cell in coded.dictionary.to_pylist()], is_typed)
        return np.array([*lookup, np.nan])[coded.indices.fill_null(-1).to_numpy()]

    def code(self, cell: str) -> float:
        """The code of one trimmed cell."""
        if cell in self._exact:
            return self._exact[cell]
        if (key := level_key(cell)) in self._absent or (key in NO_VALUE and key not in self._alike):
            return np.nan
        if (code := self._alike.get(key, UNSEEN)) == UNSEEN:
            self.unseen_example = self.unseen_example or cell
        return code

    def _codes(self, cells: list[str], is_typed: bool) -> list[float]:
        return list(map(self.code, cells))


class NewLevels(Levels):
    """Gives each spelling a code of its own as it comes. Past the `limit`, new ones are `UNSEEN`.

    A typed source has nulls of its own, so a word such as NA is a level there. In a text file it is one
    only among codes like it, or if it is in `real_values`.
    """

    def __init__(
        self, limit: int, na_values: Collection[str] = (), real_values: Collection[str] = ()
    ) -> None:
        super().__init__((), na_values)
        self.limit, self._real = limit, set(real_values)
        self.overflowed = False
        self.are_unique = False  # Whether so many cells have all differed that no more are looked at.
        # Whether a word such as NA is a level; `None` while in doubt.
        self._words: dict[str, bool | None] = {}
        self._earlier: list[str] = []  # Levels of the rows above a piece, which help to decide that.
        self._n_cells = 0.0

    @property
    def doubtful(self) -> list[str]:
        """The levels that a text file may have meant as empty cells."""
        return [word for word, is_level in self._words.items() if is_level and word in self._exact]

    @property
    def may_be_unique(self) -> bool:
        """Whether nearly all cells have differed so far, though too few for `are_unique`."""
        is_open = not self.are_unique and self.limit <= MAX_KNOWN_LEVELS  # Groups have no limit.
        return is_open and len(self.spellings) > 0.99 * self._n_cells

    def read(self, text: Any, is_typed: bool = False) -> Vector:
        if self.are_unique:
            return np.full(len(text), float(UNSEEN))
        codes = super().read(text, is_typed)
        self._n_cells += np.count_nonzero(codes >= 0)
        self.are_unique = self.may_be_unique and len(self.spellings) > MAX_UNIQUE_LEVELS
        return codes

    def fork(self) -> "NewLevels":
        """Levels for one piece of a table. They number their spellings afresh, and keep what has been decided."""
        twin = NewLevels(self.limit, (), self._real)
        twin._absent = self._absent
        # Once some rows have been read, a piece alone cannot tell whether the column's cells all differ.
        twin.are_unique, twin._n_cells = self.are_unique, np.inf if self._n_cells else 0
        twin._words = {word: is_level for word, is_level in self._words.items() if is_level is not None}
        twin._earlier = (self._earlier + self.spellings)[:MAX_NAMED_LEVELS]
        return twin

    def agrees(self, piece: "NewLevels") -> bool:
        """Whether the next piece has taken words such as NA as these levels do."""
        return all(self._words.get(word) in (None, is_level) for word, is_level in piece._words.items())

    def merge(self, piece: "NewLevels") -> Vector:
        """Add the next piece's spellings, and return the code here of each."""
        for spelling in piece.spellings:
            self._learn(spelling)
        self._words |= piece._words
        self.overflowed |= piece.overflowed
        self.are_unique |= piece.are_unique
        return np.array([self._exact.get(spelling, UNSEEN) for spelling in piece.spellings], np.int32)

    def _codes(self, cells: list[str], is_typed: bool) -> list[float]:
        words = []
        for cell in (cell for cell in cells if cell not in self._exact):
            if (key := level_key(cell)) in self._absent:
                self._exact[cell] = np.nan
            elif key in NO_VALUE and not is_typed and cell not in self._real:
                words.append(cell)
            else:
                self._learn(cell)
        for word in dict.fromkeys(words):
            if self._words.get(word) is None:
                known = self._earlier + self.spellings
                self._words[word] = _is_among_codes(word, known) if known else None
            if self._words[word]:
                self._learn(word)
            elif self._words[word] is not None:
                self._exact[word] = np.nan
        return [self._exact.get(cell, np.nan if cell in words else UNSEEN) for cell in cells]

    def _learn(self, cell: str) -> None:
        if cell in self._exact:
            return
        if len(self.spellings) < self.limit:
            self._exact[cell] = len(self.spellings)
            self.spellings.append(cell)
        else:
            self.overflowed = True


def _is_among_codes(word: str, levels: Sequence[str]) -> bool:
    """NA beside EU and AS is a place, and Na beside Cl an element. NA beside YES and NO is neither."""
    if len(word) != 2 or not word.isalpha() or not all(len(level) <= 5 for level in levels):
        return False
    alike = (level.lower() for level in levels if level.isupper() == word.isupper())
    return any((len(key) == 2 and is_symbol(key)) or key in REGIONS for key in alike)
