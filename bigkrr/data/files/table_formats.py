"""Folders whose log or markers say which files hold the table: Delta Lake, Spark's streams and Databricks' commits."""

import json
import re
from collections.abc import Callable, Collection, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from posixpath import basename, dirname, join
from typing import Any
from urllib.parse import unquote

from bigkrr.data.data_file import DataFile, partitions_in
from bigkrr.data.files.selection import files_below, names_in, warn_of_left
from bigkrr.errors import InputError
from bigkrr.runtime.scratch import Scratch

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
# Reader features that leave the meaning of the files as it is, or whose use is looked for.
FEATURES = {
    "timestampNtz",
    "v2Checkpoint",
    "vacuumProtocolCheck",
    "variantType",
    "columnMapping",
    "deletionVectors",
}
TRANSACTION = re.compile(r"tid-(\d+)-")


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


def delta_files(folder: DataFile) -> list[DataFile]:
    """The files of the latest version. Their rows are read as any Parquet file's are: in order, and in a budget."""
    import pyarrow as pa

    try:
        from deltalake import DeltaTable
    except ImportError:
        raise InputError(f"{folder.name} is a Delta Lake table. To read it, pip install deltalake.") from None
    with _local_log(folder) as path:
        try:
            table = DeltaTable(path)
            schema, added = (
                pa.schema(table.schema().to_arrow()),
                pa.table(table.get_add_actions(flatten=False)),
            )
        except Exception as error:  # deltalake's classes have no common base.
            cause = str(error).partition("\n")[0].rstrip(".")
            raise InputError(
                f"{folder.name} is a Delta Lake table that deltalake cannot read: {cause}. "
                "Have its writer export it as plain Parquet files."
            ) from None
        paths, features = added["path"].to_pylist(), set(table.protocol().reader_features or ())
        for feature, is_used in {
            "deletion vectors": "deletionVectors" in features and _has_deletion_vectors(table),
            "column mapping": table.metadata().configuration.get("delta.columnMapping.mode", "none")
            != "none",
            "files outside its folder": any(re.match(r"\w+:/|/|\.\./", path) for path in paths),
            f"the reader feature {', '.join(sorted(features - FEATURES))}": features - FEATURES,
        }.items():
            if is_used:
                raise InputError(
                    f"{folder.name} is a Delta Lake table with {feature}, which bigkrr does not read. "
                    "Save pyarrow.table(deltalake.DeltaTable(path).scan()) as Parquet, or give it to bigkrr.Job."
                )
    values = added["partition"] if "partition" in added.column_names else [{}] * len(paths)
    return [
        replace(folder, path=f"{folder.path}/{unquote(path)}", partitions=dict(partitions), schema=schema)
        for path, partitions in zip(paths, values, strict=True)
    ]


def _has_deletion_vectors(table: Any) -> bool:
    from deltalake.exceptions import DeltaError

    try:
        return any(batch.num_rows for batch in table.deletion_vectors())
    except (DeltaError, OSError):  # They lie outside the log, so a copy of that lacks them.
        return True


@contextmanager
def _local_log(folder: DataFile) -> Iterator[str]:
    """A local table with this one's log. deltalake knows neither fsspec's options nor all of its protocols."""
    if folder.place.is_local:
        yield folder.path
        return
    log, start = f"{folder.path}/_delta_log", 0
    with suppress(FileNotFoundError, ValueError, KeyError):
        start = json.loads(folder.filesystem.cat_file(f"{log}/_last_checkpoint"))["version"]
    ends = [path[len(log) + 1 :] for path in files_below(folder.filesystem, log)]
    needed = [end for end in ends if re.fullmatch(r"(_sidecars/)?\w[-\w.]*", end) and end >= f"{start:020}"]
    with closing(Scratch()) as scratch:
        (scratch.path / "_delta_log/_sidecars").mkdir(parents=True)
        for end in needed:
            folder.filesystem.get_file(f"{log}/{end}", str(scratch.path / "_delta_log" / end))
        yield str(scratch.path)


def may_be_marked(path: str) -> bool:
    return bool(TRANSACTION.search(basename(path))) or basename(path).startswith("_committed_")


def stale_files(paths: Collection[str], read: Callable[[str], bytes], holder: str) -> set[str]:
    """The files that Databricks' markers among them leave out of the table."""
    added, removed, begun = set(), set(), set()
    for path in paths:
        if marker := re.fullmatch(r"_(started|committed)_(?:vacuum)?(\d+)", basename(path)):
            folder = dirname(path)
            begun.add((folder, marker[2]))
            try:
                lists = json.loads(read(path)) if marker[1] == "committed" else {}
                added |= {join(folder, name) for name in lists.get("added", ())}
                removed |= {join(folder, name) for name in lists.get("removed", ())}
            except (ValueError, TypeError, AttributeError):
                raise InputError(
                    f"{holder}: {marker[0]}, in which Databricks lists the table's files, is damaged. "
                    "Write the table again, or copy the files that you mean to another folder."
                ) from None
    unfinished = [
        path
        for path in sorted(set(paths) - added - removed)
        if (found := TRANSACTION.search(basename(path)))
        and (dirname(path), found[1]) in begun
        and not basename(path).startswith(".")
    ]
    warn_of_left(holder, list(map(basename, unfinished)), "Databricks did not commit them")
    return removed.union(unfinished)
