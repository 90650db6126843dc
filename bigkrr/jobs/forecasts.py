"""Plans for data, or for a cluster, that exist only as a description."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from bigkrr.errors import InputError
from bigkrr.jobs.job import Announcer, Job
from bigkrr.jobs.options import OPTIONS
from bigkrr.planning.measure import SAMPLE_BYTES, SAMPLE_ROWS, TRIAL_ROWS
from bigkrr.planning.problem import Plan
from bigkrr.planning.projection import Projection

MAX_COLUMNS = 1_000_000


def plan_job(
    data: Sequence[str],
    options: dict[str, Any],
    columns: int | None,
    projection: dict[str, Any],
    announce: Announcer,
) -> Plan:
    """`projection` holds `rows`, `cores` and `bandwidth`. If any is set, `workers` are imagined too."""
    if bool(data) == bool(columns) or (columns and not projection["rows"]):
        raise InputError("Give either DATA, or --rows and --columns.")
    if not any(projection.values()):
        return Job(data, **options).plan(announce=announce)
    projection = {**projection, "workers": OPTIONS["workers"].read(options["workers"])}
    Projection(**projection)  # It refuses absurd sizes before any data is read.
    options = {**options, "workers": None}
    if columns is None:
        return Job(data, **options).plan(announce=announce, **projection)
    if columns > MAX_COLUMNS:
        raise InputError(f"--columns is {columns:,}, and the limit is {MAX_COLUMNS:,}.")
    if options.get("lat_lon"):
        raise InputError("--lat-lon names columns of DATA. Give a sample of the places, with --rows.")
    shape = max(min(SAMPLE_ROWS, SAMPLE_BYTES // (8 * columns)), TRIAL_ROWS), columns
    X = np.random.default_rng(0).standard_normal(shape)
    return Job(X, **{**options, "y": X[:, 0], "target": None}).plan(**projection)
