"""The commands that start a job from its file, follow it and stop it: submit, status and cancel."""

import logging
import pickle
import shlex
import sys
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import click
from click.core import ParameterSource

from bigkrr.cli.fitting import fit
from bigkrr.cli.flags import job_flags, json_flag
from bigkrr.cli.printing import say, say_json
from bigkrr.cli.running import stops
from bigkrr.errors import InputError, redact
from bigkrr.jobs.job_files import read_job_file
from bigkrr.jobs.options import OPTIONS, in_groups, read_settings
from bigkrr.progress import Update, format_seconds, logger

if TYPE_CHECKING:
    from bigkrr.jobs.runs import Status, Submission

workdir_flags = job_flags(
    ["scheduler", "scheduler_file", "storage_options"],
    scheduler="Reach WORKDIR through a worker of this cluster.",
    scheduler_file="The same, for the cluster that this file describes.",
)
CLUSTER_OPTIONS = ("workers", "scheduler", "scheduler_file")  # A job has one of these at most.


@click.command()
@click.argument("job_file", metavar="JOB.toml")
@click.option("--detach", is_flag=True, help="Return once the job has begun, and leave it running.")
@job_flags(["workdir", "max_time", *in_groups("resources", "output")])
@json_flag
@click.pass_context
def submit(context: click.Context, job_file: str, detach: bool, as_json: bool, **flags: Any) -> None:
    """Run the fit that a job file describes.

    Its keys are "data" and the long flags of fit, with underscores. A flag given here replaces the file's key.
    """
    keys = read_job_file(job_file)
    given = {
        name: value
        for name, value in flags.items()
        if context.get_parameter_source(name) is ParameterSource.COMMANDLINE
    }
    if given.keys() & CLUSTER_OPTIONS:
        keys = {name: value for name, value in keys.items() if name not in CLUSTER_OPTIONS}
    data = keys.pop("data")
    settings = read_settings({"progress": True, **keys}) | {n: OPTIONS[n].read(v) for n, v in given.items()}
    # These stay unset, so that a base model can supply them.
    settings |= dict.fromkeys(set(in_groups("model")) - keys.keys() - {"intercept"})
    if settings["out"] is None:
        raise InputError(f'{job_file}: say where to save the model, as in out = "model.zarr".')
    if not detach:
        context.invoke(fit, data=data, as_json=as_json, **settings)
        return
    from bigkrr.jobs.job import Job

    submission = Job(data, **settings).submit()
    workdir = redact(settings["workdir"])
    if as_json:
        say_json({**asdict(submission.status()), "workdir": workdir})
        return
    where = [workdir]
    for name in ("scheduler", "scheduler_file"):
        if getattr(submission, name):
            where += [OPTIONS[name].flag, settings[name]]
    say(f"The job has begun. Follow it with: bigkrr status {shlex.join(where)}")


@click.command(hidden=True)
def drive() -> None:
    """The process of a detached job. `Job.submit` starts it, and sends the job on standard input."""
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s"))
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    detached = pickle.load(sys.stdin.buffer)
    stops.must_wait = lambda: detached.job.is_saving
    detached.drive(listener=stops.poll)


@click.command()
@click.argument("workdir")
@click.option("--wait", is_flag=True, help="Wait for the job to end, and fail unless it is done.")
@workdir_flags
@json_flag
def status(workdir: str, wait: bool, as_json: bool, **options: Any) -> None:
    """Show how far the job in WORKDIR is, and whether it still runs."""
    submission = _submission(workdir, options)
    found = submission.wait() if wait else submission.status()
    _show(found, as_json)
    if wait and found.state != "done":
        raise click.exceptions.Exit(1)


@click.command()
@click.argument("workdir")
@workdir_flags
@json_flag
def cancel(workdir: str, as_json: bool, **options: Any) -> None:
    """Checkpoint and stop every job in WORKDIR. Submitting one again resumes it."""
    found = _submission(workdir, options).cancel()
    _show(found, as_json)
    if found.state == "running":
        say("It has not stopped yet, and will once its present step ends.", to_stderr=True)


def _submission(workdir: str, options: dict[str, Any]) -> "Submission":
    from bigkrr.jobs.runs import Submission

    settings = {name: OPTIONS[name].read(value) for name, value in options.items()}
    return Submission(OPTIONS["workdir"].read(workdir), **settings)


def _show(found: "Status", as_json: bool) -> None:
    if as_json:
        say_json(asdict(found))
        return
    update = Update(
        found.phase,
        found.fraction,
        found.iteration,
        found.residual,
        found.seconds_left,
        is_total=found.is_total,
    )
    say(f"{found.state}: {update}")
    silence = format_seconds(found.seconds_silent)
    if found.state == "running":
        say(f"Process {found.pid} on {found.host}, for {format_seconds(found.seconds)}; heard {silence} ago.")
        return
    if found.state == "dead":
        say(f"Process {found.pid} on {found.host} was last heard {silence} ago.")
    else:
        say(f"It ended {silence} ago, after {format_seconds(found.seconds)}.")
    if found.state == "failed":
        say(f"Error: {found.message}")
    elif found.state != "done":
        say("Run or submit the job again to resume it.")
    elif found.out:
        say(f"Saved {found.out}.")
