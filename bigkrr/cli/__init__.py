"""The command line. Each command imports the numerical stack only when it runs."""

import click

from bigkrr import __version__
from bigkrr.cli.fitting import auto, fit, gram, plan, tune
from bigkrr.cli.flags import Command
from bigkrr.cli.job_control import cancel, drive, status, submit
from bigkrr.cli.running import Commands
from bigkrr.cli.saved_models import inspect, predict, score

COMMANDS = auto, fit, tune, predict, score, inspect, plan, gram, submit, status, cancel, drive


@click.group(
    cls=Commands,
    commands=list(map(Command.of, COMMANDS)),
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
@click.version_option(__version__, prog_name="bigkrr")
def main() -> None:
    """Exact kernel ridge regression for data that does not fit in memory.

    \b
        bigkrr auto sales.csv --target price --holdout 0.2 --out model.zarr
        bigkrr predict model.zarr new.csv --out predictions.csv
    """
