"""How the tiles in a work directory were cut and rounded. Later runs follow it, whatever they measure."""

import json
from contextlib import suppress

from bigkrr.planning.problem import KeptLayout, Plan
from bigkrr.runtime.places import Place
from bigkrr.storage.folder import Folder
from bigkrr.storage.workdir import LAYOUT


def keep_layout(place: Place, plan: Plan) -> None:
    folder = place.folder
    assert folder is not None
    layout = KeptLayout(int(plan.tile_size), plan.tile_dtype, bool(plan.stored_tiles))
    if layout.stored or read_layout(folder) is None:
        folder.write(LAYOUT, json.dumps(layout._asdict()).encode())


def read_layout(folder: Folder) -> KeptLayout | None:
    with suppress(ValueError, TypeError):
        layout = KeptLayout(**json.loads(folder.read(LAYOUT) or b""))
        if (
            layout.dtype in ("float32", "float64")
            and isinstance(layout.tile_size, int)
            and layout.tile_size > 0
        ):
            return layout
    return None
