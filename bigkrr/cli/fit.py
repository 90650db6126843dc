from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from typing import Any

import click

from bigkrr.cli.flags import data_argument, job_flags, json_flag
from bigkrr.cli.printing import describe_each_target, describe_report, describe_scores, say, say_json
from bigkrr.cli.running import stops
from bigkrr.errors import FitInterrupted, redact
from bigkrr.jobs.options import OPTIONS


@click.command()
@data_argument
@job_flags(OPTIONS, required=["out"], out="Where to save the model.")
@json_flag
def fit(data: tuple[str, ...], as_json: bool, **options: Any) -> None:
    """Fit a model to DATA, and save it.

    DATA is CSV, TSV or Parquet (files, a folder or a glob), .npy, .npz or zarr, as a path or a URL.
    """
    from bigkrr.jobs.job import Job

    job = Job(data, **options)
    finish(job, run(job, as_json), as_json, {})


def run(job: Any, as_json: bool) -> Any:
    stops.must_wait = lambda: job.is_saving  # A model that may be saved already must not be called a failure.
    try:
        return job.run(stops.poll, announce=partial(say, to_stderr=as_json))
    except FitInterrupted as stop:
        way_on = (
            "Run the same command to resume."
            if job.settings["workdir"]
            else "With --workdir, a fit can resume."
        )
        raise FitInterrupted(f"{stop} {way_on}") from None


def plot_if_possible(job: Any, draw: Callable[[], None]) -> None:
    with job.after_saving("the plot was not drawn"):
        stops.poll()
        draw()


def finish(job: Any, model: Any, as_json: bool, more: dict[str, Any]) -> None:
    """Print the result. `more` goes into the JSON."""
    scores, out = job.holdout_scores, redact(job.settings["out"])
    if as_json:
        holdout = {"holdout": scores} if scores else {}
        say_json({**asdict(model.report_), **holdout, **more, "notes": model.encoding_.notes, "out": out})
        return
    say(describe_report(model.report_))
    if scores:
        say(
            "\n".join(
                [
                    f"Held out, {scores['n_samples']:,} rows: {describe_scores(scores)}",
                    *describe_each_target(scores),
                ]
            )
        )
        say(f"Baseline, a constant prediction: {describe_scores(scores['baseline'])}")
    say(f"Saved {out}.")
