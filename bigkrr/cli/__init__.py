"""The command line. Each command imports the numerical stack only when it runs."""

import click

from bigkrr import __version__
from bigkrr.cli.auto import auto
from bigkrr.cli.command import Command
from bigkrr.cli.fit import fit
from bigkrr.cli.gram import gram
from bigkrr.cli.inspect import inspect
from bigkrr.cli.plan import plan
from bigkrr.cli.predict import predict
from bigkrr.cli.running import Commands
from bigkrr.cli.score import score
from bigkrr.cli.status import cancel, status
from bigkrr.cli.submit import drive, submit
from bigkrr.cli.tune import tune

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
