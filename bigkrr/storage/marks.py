"""The mark, in a zarr node's attributes, that says what a folder is and that bigkrr wrote it."""

import json
import re
from typing import Any

from bigkrr.errors import InputError
from bigkrr.storage.folder import PARTIAL_SUFFIX, Folder

METADATA = "zarr.json"
DATA = re.compile(r"arrays-[0-9a-f]{12}|c(\.\d+)*")  # In a node: a model's arrays, or an array's chunks.
UNFINISHED = f".unfinished{PARTIAL_SUFFIX}"  # Shows that chunks without a mark are ours.


def read_mark(folder: Folder) -> dict[str, Any] | None:
    """The folder's mark, with its `format` and `version`, or `None` if it has none."""
    try:
        mark = json.loads(folder.read(METADATA) or b"")["attributes"]["bigkrr"]
    except (ValueError, KeyError, TypeError):
        return None
    return mark if isinstance(mark, dict) else None


def write_marked_group(folder: Folder, mark: dict[str, Any]) -> None:
    """Make the folder a zarr group with this mark, in one durable step that touches nothing else."""
    group = {"zarr_format": 3, "node_type": "group", "attributes": {"bigkrr": mark}}
    folder.write(METADATA, json.dumps(group, indent=1).encode(), durable=True)


def require_readable(folder: Folder, mark: dict[str, Any], newest: int) -> None:
    version = mark.get("version")
    if not isinstance(version, int) or version < 1:
        raise InputError(f"{folder} is damaged: its format version is {version!r}.")
    if version > newest:
        raise InputError(
            f"{folder} was written by a newer bigkrr: its {mark.get('format')} format has version {version}, "
            f"and this release reads up to {newest}. Upgrade bigkrr."
        )


def require_replaceable(folder: Folder, format_name: str) -> None:
    """Refuse a place that holds anything other than our own output of this format."""
    # Listed first: another run may be marking the folder at this moment.
    if not is_unused(folder) and (read_mark(folder) or {}).get("format") != format_name:
        raise InputError(
            f"{folder} exists and is not a bigkrr {format_name}, so it is left as it is. Choose another path."
        )


def is_unused(folder: Folder) -> bool:
    """Whether a folder holds nothing, or only what a writer leaves before its mark."""
    names = folder.names()
    rest = [name for name in names if not name.endswith(PARTIAL_SUFFIX)]
    is_file = folder.path.exists() and not folder.is_dir() if folder.is_local else folder.is_file()
    return not is_file and all(
        DATA.fullmatch(name) and (UNFINISHED in names or name.startswith("arrays-")) for name in rest
    )
