from typing import Any

import click

from bigkrr.cli.flags import LEVEL, data_argument, job_flags, json_flag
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
    "--interval",
    type=LEVEL,
    metavar="LEVEL",
    help="Add error bars: bounds that hold a new observation with this chance, such as 0.95.",
)
@click.option(
    "--std",
    is_flag=True,
    help="Add the fitted function's standard deviation, in the kernel's units. It leaves out "
    "the noise, so it is no error bar.",
)
@click.option(
    "--scaled-std", is_flag=True, help="The same in the target's units, and still without the noise."
)
@click.option("--proba", is_flag=True, help="Add each class's probability, for a logistic model.")
@job_flags(["std_method", *in_groups("reading", "resources")])
@json_flag
def predict(
    model: str, data: tuple[str, ...], keep: tuple[str, ...], keep_types: bool, as_json: bool, **options: Any
) -> None:
    """Write MODEL's prediction for each row of DATA, in order."""
    from bigkrr.jobs.applying import predict_to_file

    extras = [name for name in ("std", "scaled_std", "proba") if options.pop(name)]
    level = options.pop("interval")
    if len(extras) + bool(level) > 1:
        raise click.UsageError("Give only one of --interval, --std, --scaled-std and --proba.")
    extra = next(iter(extras), None)
    counts = predict_to_file(model, data, keep, read_settings(options), extra, keep_types, level)
    out = redact(options["out"])
    if as_json:
        say_json({**counts, "out": out})
    else:
        say(f"Wrote {counts['n_samples']:,} row(s) of predictions to {out}.")
        if extra in ("std", "scaled_std"):
            units = " They are in the kernel's units; --scaled-std gives the target's." * (extra == "std")
            say(f"The standard deviations leave out the noise; --interval gives error bars.{units}")
