"""Write predictions on the grid of a cube, as a NetCDF file or an xarray zarr store."""

import math
import re
import shutil
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from functools import partial
from typing import Any
from urllib.parse import quote

import dask
import dask.array
import numpy as np
import xarray as xr

from bigkrr.arrays import Indices, Matrix, spans
from bigkrr.data.files.cube_files import NETCDF_LOCK
from bigkrr.data.files.writing import CUBE_SOURCE, holds_predictions
from bigkrr.data.staging import Stage
from bigkrr.data.tables.cube import CubeTable, Slabs
from bigkrr.errors import InputError
from bigkrr.rows.sources import Rows
from bigkrr.runtime.budget import Budget
from bigkrr.runtime.scratch import Scratch
from bigkrr.storage.folder import Folder
from bigkrr.storage.marks import METADATA
from bigkrr.storage.outputs import whole_file, whole_folder
from bigkrr.storage.zarr_arrays import open_store

CHUNK_CELLS = 500_000
COMPANIONS = ("bounds", "climatology", "edges", "grid_mapping")  # Attributes that name other variables.
# Of the input's encoding, these say what the numbers mean. The rest suits only its own format.
MEANINGS = ("dtype", "scale_factor", "add_offset", "_FillValue", "_Unsigned", "units", "calendar")


def write_cube(
    blocks: Iterable[tuple[Indices, Matrix]],
    cube: CubeTable,
    attributes: Mapping[str, dict[str, Any]],
    kept: Sequence[str],
    out: Folder,
    budget: Budget,
    overwrite: bool,
) -> None:
    """Write a variable for each entry of `attributes`, beside the cube's coordinates and its `kept` columns.

    A block is the rising positions of some cells, and a row of values for each. All other cells are NaN.
    """
    if not all(cube.shape):
        raise InputError(f"{cube.name} has no cells, so there is nothing to predict.")
    result = _copied(cube, kept)
    if doubled := attributes.keys() & result.variables.keys():
        raise InputError(f'"{doubled.pop()}" is the name of the predictions, so it cannot be copied too.')
    stage, slabs = Stage(budget, "the predictions"), Slabs.of(cube.shape, CHUNK_CELLS)
    for order, block in enumerate(_every_cell(blocks, math.prod(cube.shape), len(attributes))):
        stage.put(order, block)
    rows = stage.finish(joins=False)
    rows.is_checked = True
    mappings = {str(one.attrs["grid_mapping"]) for one in _on_grid(cube) if "grid_mapping" in one.attrs}
    shared = {"grid_mapping": mappings.pop()} if len(mappings) == 1 else {}
    for column, (name, own) in enumerate(attributes.items()):
        values = dask.array.map_blocks(
            partial(_slab_of, rows, column),
            name=f"predicted-{column}",
            chunks=slabs.lengths,
            meta=np.empty((0,) * len(cube.dims)),
        )
        # A class's label may hold a slash, which would make a group.
        result[re.sub(r"[/\\\x00-\x1f]", lambda found: quote(found[0], ""), name)] = (
            cube.dims,
            values,
            own | shared,
        )
    with cube.opened(), dask.config.set(scheduler="synchronous"):
        (_write_zarr if out.suffix == ".zarr" else _write_netcdf)(result, out, overwrite)


def _every_cell(blocks: Iterable[tuple[Indices, Matrix]], n_cells: int, width: int) -> Iterator[Matrix]:
    """The blocks, with rows of NaN for the cells that they leave out."""

    def empty(count: int) -> Iterator[Matrix]:
        return (np.full((span.stop - span.start, width), np.nan) for span in spans(count, CHUNK_CELLS))

    done = 0
    for positions, values in blocks:
        yield from empty(positions[0] - done)
        block, done = np.full((positions[-1] + 1 - positions[0], width), np.nan), positions[-1] + 1
        block[positions - positions[0]] = values.reshape(-1, width)
        yield block
    yield from empty(n_cells - done)


def _slab_of(rows: Rows, column: int, block_info: Any = None) -> Matrix:
    info = block_info[None]
    first = int(np.ravel_multi_index([start for start, _ in info["array-location"]], info["shape"]))
    values = rows.read(slice(first, first + math.prod(info["chunk-shape"])), slice(column, column + 1))
    return values.reshape(info["chunk-shape"])


def _on_grid(cube: CubeTable) -> list[xr.Variable]:
    return [one.variable for one in cube.dataset.data_vars.values() if set(one.dims) == set(cube.dims)]


def _copied(cube: CubeTable, kept: Sequence[str]) -> xr.Dataset:
    """The grid's coordinates and the `kept` columns, with their bounds and map projection. They stay unread."""
    source = cube.dataset
    coordinates = {key: one.variable for key, one in source.coords.items() if set(one.dims) <= set(cube.dims)}
    named = [*cube.places, *kept]
    variables = coordinates | {name: cube.variable(name) for name in named if name not in coordinates}
    for variable in [*variables.values(), *_on_grid(cube)]:
        words = " ".join(str(variable.attrs.get(key, "")) for key in COMPANIONS).replace(":", " ").split()
        variables |= {word: source.variables[word] for word in words if word in source.variables}
    for key, variable in variables.items():
        copy = variable.copy(deep=False)
        if variable.ndim > 1 and variable.size > CHUNK_CELLS:
            copy = copy.chunk(dict(zip(copy.dims, Slabs.of(copy.shape, CHUNK_CELLS).lengths, strict=True)))
        own = (
            {"_FillValue": variable.encoding.get("missing_value")}
            if "missing_value" in variable.encoding
            else {}
        )
        own |= {name: value for name, value in variable.encoding.items() if name in MEANINGS}
        copy.encoding = own if variable.dtype.kind in "fiumM" else {}
        variables[key] = copy
    result = xr.Dataset(variables, attrs={"source": CUBE_SOURCE})
    return result.set_coords([*coordinates, *cube.places])


def _write_zarr(result: xr.Dataset, out: Folder, overwrite: bool) -> None:
    with whole_folder(out, METADATA, holds_predictions, overwrite) as draft, warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*(not part in|does not have a) .*specification")
        result.attrs["variables"] = "/".join(map(str, result.variables))
        result.to_zarr(open_store(draft), zarr_format=3)


def _write_netcdf(result: xr.Dataset, out: Folder, overwrite: bool) -> None:
    """The library writes only to a local path."""
    with whole_file(out, overwrite) as draft, closing(Scratch()) as scratch:
        path = draft.path if draft.is_local else scratch.path / "cube.nc"
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with NETCDF_LOCK:
                result.to_netcdf(path, engine="netcdf4")
        except (RuntimeError, TypeError) as error:  # So it reports a full disk, and a name that it refuses.
            raise OSError(f"{error}. Check the free space, or write .zarr") from None
        if not draft.is_local:
            with open(path, "rb") as written, draft.create() as file:
                shutil.copyfileobj(written, file)
