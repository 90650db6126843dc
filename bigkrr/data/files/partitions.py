"""Write a stream of predictions as a Parquet folder with Hive's partitions: key=value/part-0.parquet."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from urllib.parse import quote

import numpy as np
import pyarrow as pa
from pyarrow import parquet

from bigkrr.data.data_file import NULL_PARTITION
from bigkrr.data.files.writing import SUFFIXES, suffix_of
from bigkrr.errors import InputError
from bigkrr.runtime.budget import Budget
from bigkrr.storage.folder import PARTIAL_SUFFIX, Folder
from bigkrr.storage.outputs import require_absent, require_creatable, require_own, whole_folder

SUCCESS, SIGNATURE = "_SUCCESS", b"bigkrr predictions\n"
OWN_NAME = re.compile(rf"[^=]+=.*|part-\d+\.parquet|{SUCCESS}|.*{PARTIAL_SUFFIX}")
MOST_PARTITIONS = 10_000
LONGEST_NAME = 255  # Of a folder, on most disks.
MEMORY_SHARE, MOST_HELD_BYTES = 0.1, 256_000_000  # Rows wait in memory, so that a partition gets few files.


def require_partitionable(out: Folder, overwrite: bool) -> None:
    """Refuse, before any work, a place to which such a folder cannot go."""
    if suffix_of(out) in SUFFIXES and suffix_of(out) != ".parquet":
        raise InputError(f"--partition-by writes a folder of Parquet files, so --out cannot be {out}.")
    if not overwrite:
        require_absent(out)
    require_own(out, _is_ours)
    require_creatable(out, is_file=False)


def write_partitions(
    batches: Iterator[pa.Table], keys: Sequence[str], out: Folder, budget: Budget, overwrite: bool
) -> None:
    """Write all of at least one batch, which may have no rows, or nothing. A partition keeps the order of its rows."""
    for key in keys:
        if key.startswith(("_", ".")):
            raise InputError(f'Readers skip a folder whose name starts as "{key}" does. Rename that column.')
    n_files = Counter[tuple[str, ...]]()
    with whole_folder(out, SUCCESS, _is_ours, overwrite) as draft:
        for table in _joined(batches, min(MEMORY_SHARE * budget.free_memory(), MOST_HELD_BYTES)):
            if len(keys) == table.num_columns:
                raise InputError("--partition-by would leave no column in the files. Add one with --keep.")
            for folders, rows in _partitions_of(table, keys):
                with draft.joined(*folders, f"part-{n_files[folders]:05}.parquet").create() as file:
                    parquet.write_table(rows, file)
                n_files[folders] += 1
                _require_few(len(n_files))
        (draft / SUCCESS).put(SIGNATURE)


def _is_ours(folder: Folder) -> bool:
    return folder.read(SUCCESS) == SIGNATURE and all(map(OWN_NAME.fullmatch, folder.names()))


def _joined(batches: Iterator[pa.Table], most_bytes: float) -> Iterator[pa.Table]:
    """Runs of batches, in the types of the first."""
    held = [first := next(batches)]
    size = first.nbytes
    for batch in filter(len, batches):
        if size >= most_bytes:
            yield pa.concat_tables(held)
            held, size = [], 0
        held.append(batch.cast(first.schema))
        size += batch.nbytes
    yield pa.concat_tables(held)


def _partitions_of(table: pa.Table, keys: Sequence[str]) -> Iterator[tuple[tuple[str, ...], pa.Table]]:
    """The folders and the rows of each partition. An empty table is one file, for readers to find its columns in."""
    if not len(table):
        yield (), table
    texts = {str(number): table[key].cast(pa.string()) for number, key in enumerate(keys)}
    numbered = pa.table(texts | {"row": np.arange(len(table))})
    groups = numbered.group_by(list(texts), use_threads=False).aggregate([("row", "list")])
    _require_few(len(groups))
    rest = table.drop_columns(keys).combine_chunks()
    for *values, rows in zip(*(groups[name] for name in (*texts, "row_list")), strict=True):
        folders = (_folder_name(key, value.as_py()) for key, value in zip(keys, values, strict=True))
        yield tuple(folders), rest.take(rows.values)


def _folder_name(key: str, value: str | None) -> str:
    """One name, whatever the text holds: all but letters, digits and -._~ is escaped."""
    if value == NULL_PARTITION:
        raise InputError(
            f'Column "{key}" holds {value}, which readers take for an empty cell. Change that text.'
        )
    text = NULL_PARTITION if value is None else quote(value, safe="")
    if text.upper() == "NULL":  # DuckDB would read no value.
        text = f"%{ord(text[0]):X}{text[1:]}"
    if len(name := f"{quote(key, safe='')}={text}") > LONGEST_NAME:
        raise InputError(
            f'Column "{key}" holds a text that is too long to name a folder: {str(value)[:40]!r}… '
            "Partition by another column."
        )
    return name


def _require_few(n_partitions: int) -> None:
    if n_partitions > MOST_PARTITIONS:
        raise InputError(
            f"--partition-by would make more than {MOST_PARTITIONS:,} folders. Choose a column of fewer values."
        )
