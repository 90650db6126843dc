from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import click

from bigkrr.cli.flags import job_flags, json_flag
from bigkrr.cli.printing import say, say_json
from bigkrr.jobs.options import OPTIONS
from bigkrr.progress import Update, format_seconds

if TYPE_CHECKING:
    from bigkrr.jobs.runs import Status
    from bigkrr.jobs.watching import Submission

reaching_flags = job_flags(
    ["scheduler", "scheduler_file", "storage_options"],
    scheduler="Reach WORKDIR through a worker of this cluster.",
    scheduler_file="The same, for the cluster that this file describes.",
)


@click.command()
@click.argument("workdir")
@click.option("--wait", is_flag=True, help="Wait for the job to end, and fail unless it is done.")
@reaching_flags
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
@reaching_flags
@json_flag
def cancel(workdir: str, as_json: bool, **options: Any) -> None:
    """Checkpoint and stop every job in WORKDIR. Submitting one again resumes it."""
    found = _submission(workdir, options).cancel()
    _show(found, as_json)
    if found.state == "running":
        say("It has not stopped yet, and will once its present step ends.", to_stderr=True)


def _submission(workdir: str, options: dict[str, Any]) -> "Submission":
    from bigkrr.jobs.watching import Submission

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
