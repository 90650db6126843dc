"""A frame with text, dates or empty cells, given to an estimator with its targets beside it."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from bigkrr.arrays import Vector
from bigkrr.data.dataset import make_dataset
from bigkrr.data.encoding.columns import TableEncoding
from bigkrr.data.encoding.encoding import Target
from bigkrr.data.encoding.from_table import learn_table
from bigkrr.data.encoding.sampling import Sampling
from bigkrr.data.encoding.scanning import Roles
from bigkrr.data.encoding.training import Scaling
from bigkrr.data.tables.containers import is_dask_frame, is_frame
from bigkrr.data.tables.frames import FrameTable, as_frame
from bigkrr.errors import InputError
from bigkrr.progress import Progress
from bigkrr.rows.sources import Rows

BESIDE = "given beside the frame:"


def is_raw(X: Any) -> bool:
    """Whether it is a frame in memory that holds anything but finite numbers."""
    if not is_frame(X) or is_dask_frame(X):
        return False
    frame = as_frame(X)
    frame = frame if isinstance(frame, pd.DataFrame) else frame.to_pandas()
    return not all(map(pd.api.types.is_numeric_dtype, frame.dtypes)) or bool(frame.isna().any(axis=None))


def encode_frame(
    estimator: Any, X: Any, y: Any, weights: Any, groups: Any, has_labels: bool
) -> tuple[Rows, TableEncoding]:
    """The rich encoding, and the features of all the rows. Labels are given as their codes."""
    estimator.check_parameters()
    settings, frame, progress = estimator._settings(), as_frame(X), Progress()
    beside = make_dataset(np.broadcast_to(0.0, (len(frame), 1)), y, weights, settings.budget, None, progress)
    further = {f"{BESIDE} y{index}": column for index, column in enumerate(beside.read_targets().T)}
    roles = Roles(list(further), labels=has_labels, is_rich=True)
    if weights is not None:
        roles = replace(roles, weight=f"{BESIDE} weight")
        further[str(roles.weight)] = beside.read_weights()
    if groups is not None:
        roles = replace(roles, groups=f"{BESIDE} group")
        further[str(roles.groups)] = group_codes(groups, len(frame))
    sampling = Sampling(seed=settings.draw_seed(), order=estimator.split, is_grouped=groups is not None)
    data = learn_table(
        FrameTable(_widened(frame, further)), roles, Scaling(), sampling, settings.budget, progress
    )
    assert isinstance(data.encoding, TableEncoding)
    return data.train.X, replace(data.encoding, target=Target.unnamed(beside.Y.shape[1]))


def group_codes(groups: Any, n_rows: int) -> Vector | None:
    if groups is None:
        return None
    groups = np.asarray(groups)
    if groups.shape not in ((n_rows,), (n_rows, 1)):
        raise InputError(
            f"groups must hold one value for each of {n_rows:,} rows, but its shape is {groups.shape}."
        )
    codes = pd.factorize(groups.ravel())[0]
    if codes.min() < 0:
        raise InputError(f"groups has no value at row {codes.argmin()}. Every row needs a group.")
    return codes


def _widened(frame: Any, further: dict[str, Any]) -> Any:
    if isinstance(frame, pd.DataFrame):
        return pd.concat([frame.reset_index(drop=True), pd.DataFrame(further)], axis=1)
    for name, values in further.items():
        frame = frame.append_column(name, pa.array(values))
    return frame
