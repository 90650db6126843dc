"""The files, partition values and schema of a Delta Lake table, as the deltalake library finds them in its log."""

import json
import re
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from typing import Any
from urllib.parse import unquote

from bigkrr.data.data_file import DataFile
from bigkrr.data.files.listing import files_below
from bigkrr.errors import InputError
from bigkrr.runtime.scratch import Scratch

# Reader features that leave the meaning of the files as it is, or whose use is looked for.
FEATURES = {
    "timestampNtz",
    "v2Checkpoint",
    "vacuumProtocolCheck",
    "variantType",
    "columnMapping",
    "deletionVectors",
}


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
