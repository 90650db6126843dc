"""The commands that start a job from its file, follow it and stop it: submit, status and cancel."""

import logging
import pickle
import shlex
import sys
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import click
from click.core import ParameterSource

from bigkrr.cli.fitting import run_job
from bigkrr.cli.flags import job_flags, json_flag
from bigkrr.cli.printing import describe_result, say, say_json, say_warning
from bigkrr.cli.running import stops
from bigkrr.errors import InputError, redact
from bigkrr.jobs.job_files import job_class, read_job_file
from bigkrr.jobs.options import OPTIONS, in_groups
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
    """Run the fit, auto or tune that a job file describes.

    Its keys are "command", "data" and that command's long flags, with underscores. A flag given here replaces
    the file's key.
    """
    keys = read_job_file(job_file)
    given = {
        name: value
        for name, value in flags.items()
        if context.get_parameter_source(name) is ParameterSource.COMMANDLINE
    }
    replaced = [f"no_{name}" for name in given] + [*CLUSTER_OPTIONS] * bool(given.keys() & CLUSTER_OPTIONS)
    keys = {"progress": True} | {name: value for name, value in keys.items() if name not in replaced} | given
    if "out" not in keys:
        raise InputError(f'{job_file}: say where to save the model, as in out = "model.zarr".')
    job = job_class(keys.pop("command", "fit"))(**keys)
    if not detach:
        run_job(job, as_json)
        return
    submission, settings = job.submit(), job.settings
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
    """Show how far the job in WORKDIR is, whether it still runs, and its warnings and result."""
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
    for warning in found.warnings:
        say_warning(warning)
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
    elif found.state == "dead":
        say(f"Process {found.pid} on {found.host} was last heard {silence} ago.")
    else:
        say(f"It ended {silence} ago, after {format_seconds(found.seconds)}.")
    for note in found.notes:
        say(note)
    if found.state == "done":
        say(describe_result(found.result or {}) + f"\nSaved {found.out}." * bool(found.out))
    elif found.state == "failed":
        say(f"Error: {found.message}")
    elif found.state != "running":
        say("Run or submit the job again to resume it.")
