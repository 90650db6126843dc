from typing import Any

import click

from bigkrr.cli.fit import finish, plot_if_possible, run
from bigkrr.cli.flags import data_argument, job_flags, json_flag, own_flags, plot_flag
from bigkrr.cli.printing import describe_learning, learning_of, say
from bigkrr.jobs.options import AUTO_OPTIONS, LEARNT_OPTIONS, OPTIONS


@click.command()
@data_argument
@own_flags(AUTO_OPTIONS)
@job_flags(
    [name for name in OPTIONS if name not in (*AUTO_OPTIONS, *LEARNT_OPTIONS)],
    required=["out"],
    out="Where to save the model.",
    max_time="End after this long, such as 90, 10m or 2h, with the best model so far. That may be approximate.",
    split="Validate on, and hold out: random rows, the last, or blocks of a map.",
)
@plot_flag("Draw the columns' importance and effects")
@json_flag
def auto(data: tuple[str, ...], plot: str | None, as_json: bool, **options: Any) -> None:
    """Learn the kernel, a scale for each column and the penalty, then fit and save.

    Start here. DATA is as for fit.
    """
    from bigkrr.jobs.auto_job import AutoJob

    job = AutoJob(data, **options)
    model = run(job, as_json)
    if not as_json:
        say(describe_learning(model))
    if plot:
        from bigkrr.jobs.effects import plot_columns

        plot_if_possible(job, lambda: plot_columns(plot, model))
    finish(job, model, as_json, learning_of(model))
