"""A model on disk: a zarr group whose attributes describe it, above one subgroup of arrays. It holds no code.

Saving writes a new subgroup, and then the attributes that name it, in one step. So an earlier model at the same
place stays whole until the new one is.
"""

import hashlib
import json
import uuid
from contextlib import nullcontext
from dataclasses import asdict
from typing import Any

import numpy as np
from scipy import sparse

from bigkrr.arrays import Matrix, spans
from bigkrr.errors import BigKRRError, InputError
from bigkrr.kernels.foreign import Precomputed
from bigkrr.kernels.registry import kernel_from_json, kernel_to_json
from bigkrr.model.function import Model
from bigkrr.model.report import Report
from bigkrr.rows.sources import MemoryRows, Rows
from bigkrr.rows.zarr_rows import ZarrRows
from bigkrr.storage.folder import Folder, sync_tree
from bigkrr.storage.marks import (
    METADATA,
    read_mark,
    require_readable,
    require_replaceable,
    write_marked_group,
)
from bigkrr.storage.outputs import whole_output
from bigkrr.storage.zarr_arrays import create_array

FORMAT = "model"
VERSION = 1
ARRAYS_PREFIX = "arrays-"
LOADED_BYTES = 100_000_000  # More training rows than this stay in the store, and are read as they are needed.

_SMALL_ARRAYS = ("intercept", "alphas", "coef", "dual_coef", "weights", "summary", "shift")
_SPARSE_PARTS = ("data", "indices", "indptr")


def save_model(model: Model, estimator: dict[str, Any], target: Folder) -> None:
    """`estimator` is any JSON that the caller wants back."""
    description = {
        "kernel": kernel_to_json(model.kernel),
        "n_features": model.n_features,
        "rkhs_norm": [None if np.isnan(norm) else norm for norm in model.rkhs_norm.tolist()],
        "report": asdict(model.report),
        "history": model.history,
        "estimator": estimator,
    }
    require_replaceable(target, FORMAT)
    is_new = target.is_local and read_mark(target) is None
    with whole_output(target) if is_new else nullcontext(target) as folder, target.explaining("write"):
        name = ARRAYS_PREFIX + uuid.uuid4().hex[:12]
        try:
            description |= {"arrays": name, "shapes": _write_arrays(model, folder / name)}
            description = json.loads(json.dumps(description, allow_nan=False))
            mark = {
                "format": FORMAT,
                "version": VERSION,
                "sha256": _digest(description),
                "model": description,
            }
            write_marked_group(folder, mark)
        finally:
            current = (read_mark(folder) or {}).get("model", {}).get("arrays")
            for other in folder.names() if current == name else [name]:
                if other.startswith(ARRAYS_PREFIX) and other != current:
                    (folder / other).remove()


def load_model(folder: Folder) -> tuple[Model, dict[str, Any]]:
    mark = read_mark(folder)
    if mark is None or mark.get("format") != FORMAT:
        if not folder.exists():
            raise InputError(f"There is no model at {folder}: it does not exist.")
        raise InputError(f"{folder} is not a bigkrr model, or its {METADATA} is missing or damaged.")
    require_readable(folder, mark, VERSION)
    description = mark.get("model", {})
    if mark.get("sha256") != _digest(description):
        raise InputError(f"The model {folder} is damaged: its description does not match its checksum.")
    arrays = {
        name: _read_array(folder, f"{description['arrays']}/{name}", shape)
        for name, shape in description["shapes"].items()
    }
    rows = arrays.get("rows")
    if "rows-data" in arrays:
        parts = tuple(arrays[f"rows-{part}"] for part in _SPARSE_PARTS)
        rows = MemoryRows(
            sparse.csr_array(parts, shape=(len(arrays["dual_coef"]), description["n_features"]))
        )
    small: dict[str, Any] = {name: arrays.get(name) for name in _SMALL_ARRAYS}
    model = Model(
        kernel=kernel_from_json(description["kernel"]),
        n_features=description["n_features"],
        rkhs_norm=np.array(description["rkhs_norm"], float),
        report=Report(**description["report"]),
        history=[(iteration, residual) for iteration, residual in description["history"]],
        rows=rows,
        **small,
    )
    return model, description["estimator"]


def _write_arrays(model: Model, folder: Folder) -> dict[str, tuple[int, ...]]:
    arrays: dict[str, Any] = {name: getattr(model, name) for name in _SMALL_ARRAYS}
    if model.rows is not None and model.coef is None and not isinstance(model.kernel, Precomputed):
        if model.rows.is_sparse:
            matrix = model.rows.read()
            arrays |= {f"rows-{part}": getattr(matrix, part) for part in _SPARSE_PARTS}
        else:
            arrays["rows"] = model.rows
    arrays = {name: values for name, values in arrays.items() if values is not None}
    folder.write(METADATA, json.dumps({"zarr_format": 3, "node_type": "group"}).encode())
    for name, values in arrays.items():
        array = create_array(folder / name, values.shape, values.dtype)
        for span in spans(len(values), array.chunks[0]):
            array[span] = values.read(span) if isinstance(values, Rows) else values[span]
    if folder.is_local:
        sync_tree(folder.path)
    return {name: values.shape for name, values in arrays.items()}


def _read_array(folder: Folder, path: str, shape: list[int]) -> Any:
    """An array, or `Rows` for the training rows. Every chunk is checked now, not at the first prediction."""
    import zarr

    try:
        array = zarr.open_array((folder / path).zarr_store(read_only=True), mode="r")
        if list(array.shape) != shape:
            raise ValueError(f"its shape is {array.shape}, not {tuple(shape)}")
        stays = path.endswith("/rows") and array.nbytes > LOADED_BYTES
        values = None if stays else np.empty(shape, array.dtype)
        for span in spans(shape[0], array.chunks[0]):
            chunk: Matrix = np.asarray(array[span])
            if (np.isnan(chunk) if chunk.dtype.kind == "f" else chunk < 0).any():
                raise ValueError("a chunk is missing")
            if values is not None:
                values[span] = chunk
    except BigKRRError:
        raise
    except (ValueError, TypeError, KeyError, OSError) as error:
        cause = "it is missing" if isinstance(error, FileNotFoundError) else error
        raise InputError(f"The model {folder} is damaged: cannot read {path}: {cause}.") from None
    if stays:
        return ZarrRows(array, f"The model {folder} has been replaced or damaged since it was loaded: it")
    return MemoryRows(values) if path.endswith("/rows") else values


def _digest(description: Any) -> str:
    return hashlib.sha256(json.dumps(description, sort_keys=True).encode()).hexdigest()
