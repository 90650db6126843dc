from functools import partial
from typing import Any

import click

from bigkrr.cli.flags import data_argument, job_flags, json_flag
from bigkrr.cli.printing import say, say_json
from bigkrr.jobs.options import OPTIONS

IGNORED = "Ignored, so that a fit's command can be planned as it is."


@click.command()
@data_argument
@job_flags(OPTIONS, out=IGNORED, overwrite=IGNORED)
@json_flag
def plan(data: tuple[str, ...], as_json: bool, **options: Any) -> None:
    """Say what fit would do: time, memory, disk, and why."""
    from bigkrr.jobs.job import Job

    chosen = Job(data, **options).plan(announce=partial(say, to_stderr=as_json))
    if as_json:
        say_json(chosen.to_json())
    else:
        say(chosen.describe())
