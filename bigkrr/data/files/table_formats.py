"""Folders with a log that says which of their files hold the table: Delta Lake and its relatives."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any
from urllib.parse import unquote

from bigkrr.data.data_file import DeclaredText, Partitions, partitions_in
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


def current_files(filesystem: Any, folder: str, kind: str, name: str) -> dict[str, Partitions]:
    """The files that hold the table now, as paths within its folder, each with its partition values."""
    try:
        if kind == DELTA:
            return _delta_files(filesystem, f"{folder}/_delta_log", name)
        if kind == STREAM:
            return _stream_files(filesystem, f"{folder}/_spark_metadata")
    except (ValueError, KeyError, TypeError) as error:
        if isinstance(error, InputError):
            raise
        raise InputError(f"{name} is {kind} whose log is damaged: {error!r}. {EXPORT}") from None
    raise InputError(
        f"{name} is {kind}, whose files may hold deleted rows, so bigkrr does not read it. {EXPORT}"
    )


def _delta_files(filesystem: Any, log: str, name: str) -> dict[str, Partitions]:
    added: dict[str, Any] = {}
    settings: dict[str, str] = {}
    texts: set[str] = set()
    for actions in _delta_versions(filesystem, log, name):
        for action in actions:
            if action.get("metaData"):
                settings = dict(action["metaData"].get("configuration") or {})
                fields = json.loads(action["metaData"].get("schemaString") or "{}").get("fields", ())
                texts = {field["name"] for field in fields if field["type"] == "string"}
            if action.get("remove"):
                added.pop(action["remove"]["path"], None)
        added |= {action["add"]["path"]: action["add"] for action in actions if action.get("add")}
    for feature, is_used in {
        "deletion vectors": any(file.get("deletionVector") for file in added.values()),
        "column mapping": settings.get("delta.columnMapping.mode", "none") != "none",
        "files outside its folder": any(re.match(r"\w+:/|/", path) for path in added),
    }.items():
        if is_used:
            raise InputError(f"{name} is {DELTA} with {feature}, which bigkrr does not read. {EXPORT}")
    return {
        unquote(path): {
            key: DeclaredText(value) if value and key in texts else value or None
            for key, value in dict(file.get("partitionValues") or {}).items()
        }
        for path, file in added.items()
    }


def _delta_versions(filesystem: Any, log: str, name: str) -> Iterator[list[dict[str, Any]]]:
    """The actions of the last checkpoint, and then of each later commit."""
    from pyarrow import parquet

    names = names_in(filesystem, log)
    start = max((int(n[:20]) for n in names if re.fullmatch(r"\d{20}\.checkpoint\.parquet", n)), default=-1)
    commits = sorted(int(n[:20]) for n in names if re.fullmatch(r"\d{20}\.json", n) and int(n[:20]) > start)
    if commits != list(range(start + 1, start + 1 + len(commits))) or max([start, *commits]) < 0:
        raise InputError(f"{name} is {DELTA} whose log bigkrr cannot follow from its start. {EXPORT}")
    if start >= 0:
        with filesystem.open(f"{log}/{start:020}.checkpoint.parquet") as file:
            actions = parquet.ParquetFile(file).read(["add", "metaData", "sidecar"]).to_pylist()
        if any(action.get("sidecar") for action in actions):
            raise InputError(f"{name} is {DELTA} with sidecar files, which bigkrr does not read. {EXPORT}")
        yield actions
    for version in commits:
        lines = filesystem.cat_file(f"{log}/{version:020}.json").splitlines()
        yield [json.loads(line) for line in lines if line.strip()]


def _stream_files(filesystem: Any, log: str) -> dict[str, Partitions]:
    """The log names each file where it was first written, so only the end of that path counts."""
    batches = [name for name in names_in(filesystem, log) if re.fullmatch(r"\d+(\.compact)?", name)]
    lines = (line for batch in batches for line in filesystem.cat_file(f"{log}/{batch}").splitlines()[1:])
    paths = [unquote(json.loads(line)["path"]) for line in lines]
    ends = [re.findall(r"/((?:[^/]+=[^/]*/)*[^/]+)$", path)[0] for path in paths]
    return {end: partitions_in(end) for end in ends}


def names_in(filesystem: Any, folder: str) -> list[str]:
    with suppress(FileNotFoundError, NotADirectoryError, PermissionError):
        return [path.rstrip("/").rpartition("/")[2] for path in filesystem.ls(folder, detail=False)]
    return []
