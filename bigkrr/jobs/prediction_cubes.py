"""A model's predictions as the variables of a cube, with their units, and with labels of text as CF's flags."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from bigkrr.arrays import Indices, Matrix
from bigkrr.data.encoding.encoding import Target
from bigkrr.data.files.opening import JoinedTable, require_cube_libraries
from bigkrr.errors import InputError
from bigkrr.jobs.inputs import Inputs
from bigkrr.storage.folder import Folder


def write_on_grid(
    predictions: Iterator[tuple[Matrix, Any]],
    cube: Any,
    target: Target,
    names: Sequence[str],
    has_scaled_std: bool,
    keep: Sequence[str],
    out: Folder,
    inputs: Inputs,
) -> None:
    """Write the predictions of a cube's batches. `names` has one for each of their columns."""
    require_cube_libraries(f"{out} is a cube", is_netcdf=out.suffix == ".nc")
    from bigkrr.data.files.cube_writing import write_cube

    if isinstance(cube, JoinedTable):
        raise InputError(
            f"{out} can hold the grid of one cube. Predict the files one by one, or write a table."
        )
    cube.require_on_grid(kept := cube.columns.find_all(keep))
    attributes: dict[str, dict[str, Any]] = {name: {} for name in names}
    for name in () if target.labels else target.names:
        units = cube.options.at_fit.get("units", {}).get(name) or cube.reading["units"].get(name)
        for end in ("pred", "low", "high", *["std"] * has_scaled_std):
            if units and f"{name}_{end}" in attributes:
                attributes[f"{name}_{end}"]["units"] = units
    is_text = target.decode(np.zeros(1)).dtype.kind == "U"
    if is_text and target.labels:
        attributes[names[0]]["flag_values"] = np.arange(len(target.labels), dtype=float)
        attributes[names[0]]["flag_meanings"] = " ".join(re.sub(r"\s", "_", label) for label in target.labels)

    def blocks() -> Iterator[tuple[Indices, Matrix]]:
        for predicted, batch in predictions:
            values = np.array(predicted, np.float64).reshape(len(predicted), -1)
            if not is_text:
                values[:, 0] = target.decode(values[:, 0])
            yield batch.positions, values

    write_cube(blocks(), cube, attributes, kept, out, inputs.budget, inputs.settings["overwrite"])
