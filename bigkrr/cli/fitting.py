"""The commands that read training data: auto, fit, tune, plan and gram."""

from functools import partial
from typing import Any

import click

from bigkrr.cli.flags import data_argument, job_flags, json_flag, own_flags, plot_flag
from bigkrr.cli.printing import describe_result, say, say_json
from bigkrr.cli.running import stops
from bigkrr.errors import FitInterrupted, redact
from bigkrr.jobs.options import AUTO_OPTIONS, LEARNT_OPTIONS, LOSS_OPTIONS, OPTIONS, SEARCH_OPTIONS, in_groups

IGNORED_HELP = "Ignored, so that a fit's command can be planned as it is."
WORKERS_HELP = "Start a local cluster of so many processes; in a projection, the machines to plan for."
NOT_FOR_GRAM = ("holdout", "split", "alpha", "intercept", *LOSS_OPTIONS)
GRAM_FLAGS = [name for name in in_groups("columns", "reading", "rows", "model") if name not in NOT_FOR_GRAM]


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
def auto(data: tuple[str, ...], as_json: bool, **options: Any) -> None:
    """Learn the kernel, a scale for each column and the penalty, then fit and save.

    Start here. DATA is as for fit.
    """
    from bigkrr.jobs.auto_job import AutoJob

    run_job(AutoJob(data, **options), as_json)


@click.command()
@data_argument
@job_flags(OPTIONS, required=["out"], out="Where to save the model.")
@json_flag
def fit(data: tuple[str, ...], as_json: bool, **options: Any) -> None:
    """Fit a model to DATA, and save it.

    DATA is CSV, TSV or Parquet (files, a folder or a glob), .npy, .npz or zarr, as a path or a URL.
    """
    from bigkrr.jobs.job import Job

    run_job(Job(data, **options), as_json)


@click.command()
@data_argument
@own_flags(SEARCH_OPTIONS)
@job_flags(
    [name for name in OPTIONS if name not in (*SEARCH_OPTIONS, "delta", "warm_start")],
    required=["out"],
    out="Where to save the best model.",
    loss="Only squared can be tuned.",
)
@plot_flag("Draw the validation curves")
@json_flag
def tune(data: tuple[str, ...], as_json: bool, **options: Any) -> None:
    """Choose the kernel, gamma and alpha by cross-validation, then fit and save the best.

    A gamma or alpha that is not listed is searched for.
    """
    from bigkrr.jobs.tuning_job import TuningJob

    run_job(TuningJob(data, **options), as_json)


def _count(text: str) -> int:
    """Read a whole number, which may be typed as 1e7 or 10,000,000."""
    number = float(text.replace(",", ""))
    if not (number >= 1 and number % 1 == 0):
        raise click.BadParameter(f"{text} is not a whole number of at least 1.")
    return int(number)


@click.command()
@click.argument("data", nargs=-1)
@click.option("--rows", type=_count, help="Project to so many rows.")
@click.option("--columns", type=_count, help="With no DATA, project for so many standard normal columns.")
@click.option("--cores", type=_count, help="Project to workers with so many cores.")
@click.option(
    "--bandwidth", metavar="SIZE", help="Project to links of so much a second, such as 1GB or 10Gbit."
)
@job_flags(OPTIONS, out=IGNORED_HELP, overwrite=IGNORED_HELP, workers=WORKERS_HELP)
@json_flag
def plan(data: tuple[str, ...], columns: int | None, as_json: bool, **options: Any) -> None:
    """Say what fit would do: time, memory, disk, and why.

    --rows, --cores or --bandwidth make it a projection, for data or a cluster that you do not have yet.
    """
    from bigkrr.jobs.job import plan_job

    projection = {name: options.pop(name) for name in ("rows", "cores", "bandwidth")}
    chosen = plan_job(data, options, columns, projection, partial(say, to_stderr=as_json))
    if as_json:
        say_json(chosen.to_json())
    else:
        say(chosen.describe())


@click.command()
@data_argument
@job_flags(
    [*GRAM_FLAGS, "tile_size", *in_groups("resources", "output")],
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


def run_job(job: Any, as_json: bool) -> None:
    """Run a job in the foreground, and print its result."""
    stops.must_wait = lambda: job.is_saving  # A model that may be saved already must not be called a failure.
    try:
        model = job.run(stops.poll, announce=partial(say, to_stderr=as_json))
    except FitInterrupted as stop:
        way_on = (
            "Run the same command to resume."
            if job.settings["workdir"]
            else "With --workdir, a fit can resume."
        )
        raise FitInterrupted(f"{stop} {way_on}") from None
    result = job.result_of(model)
    if as_json:
        say_json(result)
    else:
        say(f"{describe_result(result)}\nSaved {result['out']}.")
