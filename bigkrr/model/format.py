"""A model on disk: a zarr group whose attributes describe it, above one subgroup of arrays. It holds no code.

`zarr.json` holds the format, its version, the description and its digest. `arrays-<id>/` holds the intercept, the
penalties, the coefficients, any rows, and the route's own arrays.

Each save has a subgroup of its own name. So an earlier model at the same place stays whole until the new one is.
"""

import hashlib
import json
import uuid
from dataclasses import asdict
from typing import Any

import google_crc32c
import numpy as np

from bigkrr.arrays import Matrix, spans
from bigkrr.errors import BigKRRError, InputError
from bigkrr.kernels.features import feature_map
from bigkrr.kernels.kernel import Precomputed
from bigkrr.kernels.registry import kernel_from_json, kernel_to_json
from bigkrr.model.bases import Basis, FeatureBasis, RowBasis
from bigkrr.model.function import Fit, Record
from bigkrr.model.link import Link
from bigkrr.model.regions import REGIONS, RegionBasis
from bigkrr.model.report import Report
from bigkrr.model.segments import FileRows, Segments
from bigkrr.rows.sources import MemoryRows, Rows
from bigkrr.rows.zarr_rows import ZarrRows
from bigkrr.storage.folder import Folder
from bigkrr.storage.marks import METADATA, read_mark, require_readable, write_marked_group
from bigkrr.storage.outputs import whole_node
from bigkrr.storage.zarr_arrays import create_array, open_store

FORMAT = "model"
VERSION = 3
ARRAYS_PREFIX = "arrays-"
LOADED_BYTES = 100_000_000  # More training rows than this stay in the store, and are read as they are needed.


def save_fit(
    fit: Fit, estimator: dict[str, Any], target: Folder, overwrite: bool = True, link: Link | None = None
) -> None:
    """Write a fit and its link to `target` atomically. `estimator` is any JSON that the caller wants back."""
    description = {
        "kernel": kernel_to_json(fit.kernel),
        "n_features": fit.basis.n_features,
        "rkhs_norm": [None if np.isnan(norm) else norm for norm in fit.rkhs_norm.tolist()],
        "report": asdict(fit.report),
        "history": fit.history,
        "estimator": estimator,
        **({"link": link.to_json()} if link else {}),
    }
    if fit.record.runs:
        description["runs"] = fit.record.runs
    arrays = _arrays_of(fit)
    with whole_node(target, FORMAT, overwrite) as draft:
        name = ARRAYS_PREFIX + uuid.uuid4().hex[:12]
        description |= {"arrays": name, **_write_arrays(arrays, draft / name)}
        description = json.loads(json.dumps(description, allow_nan=False))
        mark = {"format": FORMAT, "version": VERSION, "sha256": _digest(description), "model": description}
        write_marked_group(draft, mark)
    for key, values in arrays.items():
        if isinstance(values, Segments) and values.is_read_from(target):  # Those files are gone now.
            values.rows = _read_array(target, f"{name}/{key}", list(values.shape), None)


def load_fit(folder: Folder) -> tuple[Fit, Link | None, dict[str, Any]]:
    """Read a fit, its link and its estimator's JSON. If the model is replaced meanwhile, the new one is read."""
    mark = read_mark(folder)
    while True:
        try:
            return _load_marked(folder, mark)
        except BigKRRError:
            earlier, mark = mark, read_mark(folder)
            if _digest(mark) == _digest(earlier):
                raise


def _load_marked(folder: Folder, mark: dict[str, Any] | None) -> tuple[Fit, Link | None, dict[str, Any]]:
    if mark is None or mark.get("format") != FORMAT:
        if not folder.exists():
            raise InputError(f"There is no model at {folder}: it does not exist.")
        raise InputError(f"{folder} is not a bigkrr model, or its {METADATA} is missing or damaged.")
    require_readable(folder, mark, VERSION)
    description = mark.get("model", {})
    if mark.get("sha256") != _digest(description):
        raise InputError(f"The model {folder} is damaged: its description does not match its checksum.")
    arrays = {
        name: _read_array(
            folder, f"{description['arrays']}/{name}", shape, description.get("crc32c", {}).get(name)
        )
        for name, shape in description["shapes"].items()
    }
    link = Link.from_json(description["link"]) if "link" in description else None
    return _fit_of(description, arrays), link, description["estimator"]


def _fit_of(description: dict[str, Any], arrays: dict[str, Any]) -> Fit:
    kernel, n_features = kernel_from_json(description["kernel"]), description["n_features"]
    report = Report(**description["report"])
    rows = RowBasis.take_rows(arrays, n_features)
    intercept, alphas = arrays.pop("intercept"), arrays.pop("alphas")
    dual_coef = arrays.pop("dual_coef", None)
    basis: Basis
    if REGIONS in arrays:
        basis = RegionBasis.take(kernel, arrays)
    elif "coef" in arrays and (features := feature_map(kernel, n_features)):
        basis = FeatureBasis(features)
    else:
        basis = RowBasis.of(kernel, rows, n_features, report)
    coefficients, norms = arrays.pop("coef", dual_coef), np.array(description["rkhs_norm"], float)
    history = [(iteration, residual) for iteration, residual in description["history"]]
    # The arrays that are left are the route's own.
    record = Record(dual_coef, rows, arrays, tuple(map(tuple, description.get("runs", ()))))
    return Fit(basis, coefficients, intercept, kernel, norms, alphas, report, history, record)


def _arrays_of(fit: Fit) -> dict[str, Any]:
    basis, record = fit.basis, fit.record
    arrays: dict[str, Any] = {
        "intercept": fit.intercept,
        "alphas": fit.alphas,
        "dual_coef": record.dual_coef,
    }
    arrays |= {**record.arrays, **basis.to_arrays()}
    if not isinstance(basis, RowBasis):
        arrays["coef"] = fit.coefficients
    elif isinstance(fit.kernel, Precomputed) and basis.rows is not record.kept_rows:
        arrays.pop("rows", None)  # They are the numbers of all the rows.
    return {name: values for name, values in arrays.items() if values is not None}


def _write_arrays(arrays: dict[str, Any], folder: Folder) -> dict[str, Any]:
    """Write the arrays, and return their shapes and checksums. A chunk's own checksum does not show its place."""
    checksums = dict.fromkeys(arrays, 0)
    folder.write(METADATA, json.dumps({"zarr_format": 3, "node_type": "group"}).encode())
    for name, values in arrays.items():
        array = create_array(
            folder / name, values.shape, values.dtype, whole_rows=isinstance(values, Segments)
        )
        for span in spans(len(values), array.chunks[0]):
            array[span] = chunk = values.read(span) if isinstance(values, Rows) else values[span]
            checksums[name] = _extended(checksums[name], chunk)
    return {"shapes": {name: values.shape for name, values in arrays.items()}, "crc32c": checksums}


def _read_array(folder: Folder, path: str, shape: list[int], checksum: int | None) -> Any:
    """An array, or `Rows` for the training rows. Every chunk is checked now, not at the first prediction.

    Only regions wait until they are needed. Each has a checksum of its own.
    """
    import zarr

    try:
        array = zarr.open_array(open_store(folder / path, read_only=True), mode="r")
        if list(array.shape) != shape:
            raise ValueError(f"its shape is {array.shape}, not {tuple(shape)}")
        if path.endswith(f"/{REGIONS}"):
            name = f"The model {folder} is damaged, or has been replaced since it was loaded:"
            return FileRows(folder / path, "c/{}/0", array.shape, array.chunks[0], name)
        stays = path.endswith("/rows") and array.nbytes > LOADED_BYTES
        values, found = None if stays else np.empty(shape, array.dtype), 0
        for span in spans(shape[0], array.chunks[0]):
            chunk: Matrix = np.asarray(array[span])
            if (np.isnan(chunk) if chunk.dtype.kind == "f" else chunk < 0).any():
                raise ValueError("a chunk is missing")
            if values is not None:
                values[span] = chunk
            found = _extended(found, chunk)
        if checksum not in (None, found):
            raise ValueError("a chunk is not the one that was saved there")
    except BigKRRError:
        raise
    except (ValueError, TypeError, KeyError, OSError) as error:
        cause = "it is missing" if isinstance(error, FileNotFoundError) else error
        raise InputError(f"The model {folder} is damaged: cannot read {path}: {cause}.") from None
    if stays:
        return ZarrRows(array, f"The model {folder} has been replaced or damaged since it was loaded: it")
    return MemoryRows(values) if path.endswith("/rows") else values


def _extended(checksum: int, chunk: Matrix) -> int:
    content = np.ascontiguousarray(chunk, chunk.dtype.newbyteorder("<"))
    return int(google_crc32c.extend(checksum, np.frombuffer(content, np.uint8)))


def _digest(description: Any) -> str:
    return hashlib.sha256(json.dumps(description, sort_keys=True).encode()).hexdigest()
