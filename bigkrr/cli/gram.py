from functools import partial
from typing import Any

import click

from bigkrr.cli.flags import data_argument, job_flags, json_flag
from bigkrr.cli.printing import say, say_json
from bigkrr.errors import redact
from bigkrr.jobs.options import LOSS_OPTIONS, in_groups

UNUSED = ("holdout", "split", "alpha", "intercept", *LOSS_OPTIONS)
FLAGS = [name for name in in_groups("columns", "reading", "rows", "model") if name not in UNUSED]


@click.command()
@data_argument
@job_flags(
    [*FLAGS, "tile_size", *in_groups("resources", "output")],
    required=["out"],
    target="Not a feature: it is left out, with the rows that lack it.",
    out="Where to write the zarr array.",
)
@json_flag
def gram(data: tuple[str, ...], as_json: bool, **options: Any) -> None:
    """Write the kernel matrix of DATA as a plain zarr array.

    The rows are encoded as fit would encode them.
    """
    from bigkrr.jobs.job import Job

    n_rows = Job(data, **options).write_gram(announce=partial(say, to_stderr=as_json))
    out = redact(options["out"])
    if as_json:
        say_json({"n_samples": n_rows, "out": out})
    else:
        say(f"Wrote the {n_rows:,} × {n_rows:,} matrix to {out}.")
