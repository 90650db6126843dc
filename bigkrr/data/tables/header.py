"""The names of a table's columns, and how a name that the user gives is found among them."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence

from bigkrr.data.tables.spelling import printable
from bigkrr.errors import InputError, suggest

MAX_COLUMNS = 100_000  # Also after one-hot encoding.
# The last two, after pandas or readr have read a file.
UNNAMED = re.compile(r"|Unnamed: \d+(\.\d+)?|\.\.\.\d+")
NUMBERED = re.compile(r"column\d+")


class Columns:
    """A header, in which a name is found whatever its letter case and spacing."""

    def __init__(self, names: Sequence[str], holder: str, is_text: bool = False) -> None:
        if len(names) > MAX_COLUMNS:
            raise InputError(
                f"{holder} has {len(names):,} columns, and a table may have {MAX_COLUMNS:,}. "
                "Save data as wide as this as .npy or zarr."
            )
        self.names = [name.strip() or f"column{index}" for index, name in enumerate(names)]
        self.holder, self._is_text = holder, is_text
        n_unnamed = next(
            (index for index, name in enumerate(names) if not UNNAMED.fullmatch(name.strip())), 0
        )
        self.unnamed = self.names[:n_unnamed]  # The first columns, if they have no name and later ones do.
        self.nested: list[str] = []  # The columns that may hold lists or structs.
        self.elements: dict[str, list[str]] = {}  # The columns that each of those has been split into.
        self.positions = {name: index for index, name in enumerate(self.names)}
        self._counts = Counter(self.names)
        self._alike: dict[str, list[str]] = defaultdict(list)
        for name in self.positions:
            self._alike[name_key(name)].append(name)

    def __contains__(self, wanted: str) -> bool:
        return bool(self._matches(wanted))

    def find(self, wanted: str) -> str:
        """The column's name as the header spells it."""
        matches = self._matches(wanted)
        if not matches:
            raise InputError(f'{self.holder} has no column "{wanted}". {printable(self._advice(wanted))}')
        if len(matches) > 1 or self._counts[matches[0]] > 1:
            raise InputError(f'{self.holder} has several columns named "{wanted}". Rename all but one.')
        return matches[0]

    @property
    def are_numbered(self) -> bool:
        """Whether these are the columns of a text file without a header."""
        return self._is_text and all(map(NUMBERED.fullmatch, self.names))

    def find_all(self, wanted: Iterable[str], splits: bool = True) -> list[str]:
        """The columns that flags name. An entry that is no column's name may be a list with commas.

        The name of a list or a struct stands for its elements if `splits`, and else for the stored column.
        """
        wholes = {name_key(name): name for name in self.elements}
        found = []
        for entry in wanted:
            for part in [entry] if entry in self or name_key(entry) in wholes else entry.split(","):
                if part in self or not (whole := wholes.get(name_key(part))):
                    found.append(self.find(part))
                else:
                    found += self.elements[whole] if splits else [whole]
        return list(dict.fromkeys(found))

    def _matches(self, wanted: str) -> list[str]:
        if wanted.strip() in self.positions:
            return [wanted.strip()]
        key = name_key(wanted)
        # pandas numbers the columns of a file without a header 0, 1, …
        return self._alike.get(key) or self._alike.get(re.sub(r"^column(?=\d+$)", "", key), [])

    def _advice(self, wanted: str) -> str:
        if not self.names:
            return "It has no columns."
        if not self._is_text:
            return suggest(wanted, self.names)
        if self.are_numbered:
            return (
                f"No header was found, so its columns are column0 to {self.names[-1]}. "
                "If it has one, give --skip-rows or --delimiter, and no --no-header."
            )
        advice = suggest(wanted, self.names)
        if len(self.names) == 1:
            advice += " If it has more than this one column, give --delimiter."
        return advice


def name_key(name: str) -> str:
    """Leaves out the "#" that numpy.savetxt puts before a header."""
    return re.sub(r"^# |^#(?=[^\W\d])|[\s_]+", "", unicodedata.normalize("NFKC", name).casefold())


def keys_of(wanted: Iterable[str]) -> set[str]:
    """The keys of the names that flags give, each of which may be a list with commas."""
    return {name_key(part) for name in wanted for part in (name, *name.split(","))}


def named_among(names: Sequence[str], wanted: Iterable[str]) -> list[str]:
    """The `names` that flags or a model ask for."""
    if not names:
        return []
    columns = Columns(names, "The table")
    found = {columns.find(part) for entry in wanted for part in (entry, *entry.split(",")) if part in columns}
    return [name for name, spelled in zip(names, columns.names, strict=True) if spelled in found]


def whole_of(name: str, columns: Columns | Mapping[str, object]) -> str:
    """The column of which `name` is an element, as e[0] is of e and p.x of p; or else `name` itself."""
    starts = (name[: mark.start()] for mark in re.finditer(r"\[\d+\]|\.", name))
    return next((start for start in starts if start in columns), name)
