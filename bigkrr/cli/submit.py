import logging
import pickle
import shlex
import sys
from dataclasses import asdict
from typing import Any

import click
from click.core import ParameterSource

from bigkrr.cli.fit import fit
from bigkrr.cli.flags import job_flags, json_flag
from bigkrr.cli.printing import say, say_json
from bigkrr.errors import InputError, redact
from bigkrr.jobs.job_files import read_job_file
from bigkrr.jobs.options import OPTIONS, in_groups, read_settings
from bigkrr.progress import logger

PLACES = ("workers", "scheduler", "scheduler_file")  # A job has one of these at most.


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
    if given.keys() & PLACES:
        keys = {name: value for name, value in keys.items() if name not in PLACES}
    data = keys.pop("data")
    settings = read_settings({"progress": True, **keys}) | {n: OPTIONS[n].read(v) for n, v in given.items()}
    settings |= dict.fromkeys(
        set(in_groups("model")) - keys.keys() - {"intercept"}
    )  # An earlier model may say.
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
    pickle.load(sys.stdin.buffer).drive()
