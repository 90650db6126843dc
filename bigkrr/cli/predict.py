from typing import Any

import click

from bigkrr.cli.flags import data_argument, job_flags, json_flag
from bigkrr.cli.printing import say, say_json
from bigkrr.errors import redact
from bigkrr.jobs.options import in_groups, read_settings


@click.command()
@click.argument("model")
@data_argument
@job_flags(in_groups("output"), required=["out"], out="A .csv, .tsv, .parquet, .npy or .zarr.")
@click.option(
    "--keep", metavar="COLUMN", multiple=True, help="Copy these columns, as text, before the predictions."
)
@click.option("--keep-types", is_flag=True, help="Give the --keep columns the types that they have in DATA.")
@click.option(
    "--std", is_flag=True, help="Add the Gaussian process's standard deviation, in the kernel's units."
)
@click.option("--scaled-std", is_flag=True, help="The same, in the target's units.")
@click.option("--proba", is_flag=True, help="Add each class's probability, for a logistic model.")
@job_flags(in_groups("reading", "resources"))
@json_flag
def predict(
    model: str, data: tuple[str, ...], keep: tuple[str, ...], keep_types: bool, as_json: bool, **options: Any
) -> None:
    """Write MODEL's prediction for each row of DATA, in order."""
    from bigkrr.jobs.applying import predict_to_file

    extras = [name for name in ("std", "scaled_std", "proba") if options.pop(name)]
    if len(extras) > 1:
        raise click.UsageError("Give only one of --std, --scaled-std and --proba.")
    counts = predict_to_file(model, data, keep, read_settings(options), next(iter(extras), None), keep_types)
    out = redact(options["out"])
    if as_json:
        say_json({**counts, "out": out})
    else:
        say(f"Wrote {counts['n_samples']:,} row(s) of predictions to {out}.")
        if extras == ["std"]:
            say("The standard deviations are in the kernel's units; --scaled-std gives the target's.")
