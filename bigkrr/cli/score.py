from typing import Any

import click

from bigkrr.cli.flags import LEVEL, data_argument, job_flags, json_flag, plot_flag
from bigkrr.cli.printing import describe_each_target, describe_scores, say, say_json
from bigkrr.jobs.options import in_groups, read_settings


@click.command()
@click.argument("model")
@data_argument
@job_flags(
    ["target", "y", "std_method", *in_groups("reading", "resources")],
    target="The column with the true values, if its name is not the one at fit.",
)
@click.option(
    "--interval", type=LEVEL, metavar="LEVEL", help="The level of the intervals to judge.  [default: 0.95]"
)
@click.option("--no-interval", is_flag=True, help="Judge no intervals, which is quicker.")
@plot_flag("Draw predicted against actual values, or the confusion matrix")
@json_flag
def score(model: str, data: tuple[str, ...], plot: str | None, as_json: bool, **options: Any) -> None:
    """Score MODEL on DATA: RMSE, MAE, R² and its intervals' coverage and width, or the accuracy of a classifier."""
    from bigkrr.jobs.applying import score_model

    level, has_intervals = options.pop("interval"), not options.pop("no_interval")
    scores = score_model(model, data, read_settings(options), plot, level, has_intervals)
    if as_json:
        say_json(scores)
        return
    say(
        "\n".join([f"{scores['n_samples']:,} rows: {describe_scores(scores)}", *describe_each_target(scores)])
    )
    if "coverage" in scores:
        say(
            f"{100 * scores['level']:g}% intervals cover {scores['coverage']:.1%}, "
            f"and are {scores['width']:.4g} wide on average."
        )
    if scores["n_without_target"]:
        say(f"Rows left out for having no target: {scores['n_without_target']:,}.")
