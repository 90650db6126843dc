from functools import partial
from typing import Any

import click

from bigkrr.cli.flags import job_flags, json_flag
from bigkrr.cli.printing import say, say_json
from bigkrr.jobs.options import OPTIONS

IGNORED = "Ignored, so that a fit's command can be planned as it is."
WORKERS = "Start a local cluster of so many processes; in a projection, the machines to plan for."


def count(text: str) -> int:
    """Large numbers are typed as 1e7 or 10,000,000."""
    number = float(text.replace(",", ""))
    if not (number >= 1 and number % 1 == 0):
        raise click.BadParameter(f"{text} is not a whole number of at least 1.")
    return int(number)


@click.command()
@click.argument("data", nargs=-1)
@click.option("--rows", type=count, help="Project to so many rows.")
@click.option("--columns", type=count, help="With no DATA, project for so many standard normal columns.")
@click.option("--cores", type=count, help="Project to workers with so many cores.")
@click.option(
    "--bandwidth", metavar="SIZE", help="Project to links of so much a second, such as 1GB or 10Gbit."
)
@job_flags(OPTIONS, out=IGNORED, overwrite=IGNORED, workers=WORKERS)
@json_flag
def plan(data: tuple[str, ...], columns: int | None, as_json: bool, **options: Any) -> None:
    """Say what fit would do: time, memory, disk, and why.

    --rows, --cores or --bandwidth make it a projection, for data or a cluster that you do not have yet.
    """
    from bigkrr.jobs.forecasts import plan_job

    projection = {name: options.pop(name) for name in ("rows", "cores", "bandwidth")}
    chosen = plan_job(data, options, columns, projection, partial(say, to_stderr=as_json))
    if as_json:
        say_json(chosen.to_json())
    else:
        say(chosen.describe())
