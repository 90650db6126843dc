"""Folders with a log that says which of their files hold the table: Delta Lake and its relatives."""

import json
import re
from dataclasses import replace
from typing import Any
from urllib.parse import unquote

from bigkrr.data.data_file import DataFile, partitions_in
from bigkrr.data.files.delta import delta_files
from bigkrr.data.files.listing import names_in
from bigkrr.errors import InputError

DELTA, STREAM = "a Delta Lake table", "the output of a Spark stream"
MARKS = {
    DELTA: r"_delta_log",
    STREAM: r"_spark_metadata",
    "an Iceberg table": r"metadata/.*\.metadata\.json(\.gz)?",
    "a Hudi table": r"\.hoodie",
    "a Paimon table": r"snapshot/snapshot-\d+",
    "a Lance dataset": r"_versions/.*\.manifest",
    "a DuckLake table": r"ducklake-[-0-9a-f]{36}.*\.parquet",
    "a transactional Hive table": r"(base|(delete_)?delta_\d{7})_\d{7}(_\w+)?",
}
HOLDERS_OF_MARKS = {"metadata", "snapshot", "_versions"}
EXPORT = "Export it as plain Parquet files, or hand its rows to bigkrr.Job as a frame."


def table_format(filesystem: Any, folder: str) -> str | None:
    """What the folder is, if it is more than its files."""
    names = names_in(filesystem, folder)
    for holder in HOLDERS_OF_MARKS.intersection(names):
        names += [f"{holder}/{name}" for name in names_in(filesystem, f"{folder}/{holder}")]
    return next((kind for kind, mark in MARKS.items() if any(map(re.compile(mark).fullmatch, names))), None)


def current_files(folder: DataFile, kind: str) -> list[DataFile]:
    """The files that hold the table now, each with its partition values."""
    if kind == DELTA:
        return delta_files(folder)
    if kind != STREAM:
        raise InputError(
            f"{folder.name} is {kind}, whose files may hold deleted rows, so bigkrr does not read it. {EXPORT}"
        )
    try:
        ends = _stream_files(folder.filesystem, f"{folder.path}/_spark_metadata")
    except (ValueError, LookupError, TypeError) as error:
        raise InputError(f"{folder.name} is {kind} whose log is damaged: {error!r}. {EXPORT}") from None
    return [replace(folder, path=f"{folder.path}/{end}", partitions=partitions_in(end)) for end in ends]


def _stream_files(filesystem: Any, log: str) -> set[str]:
    """The log names each file where it was first written, so only the end of that path counts."""
    batches = [name for name in names_in(filesystem, log) if re.fullmatch(r"\d+(\.compact)?", name)]
    lines = (line for batch in batches for line in filesystem.cat_file(f"{log}/{batch}").splitlines()[1:])
    paths = [unquote(json.loads(line)["path"]) for line in lines]
    return {re.findall(r"/((?:[^/]+=[^/]*/)*[^/]+)$", path)[0] for path in paths}
