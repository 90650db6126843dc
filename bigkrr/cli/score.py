from typing import Any

import click

from bigkrr.cli.flags import data_argument, job_flags, json_flag, plot_flag
from bigkrr.cli.printing import describe_each_target, describe_scores, say, say_json
from bigkrr.jobs.options import in_groups, read_settings


@click.command()
@click.argument("model")
@data_argument
@job_flags(
    ["target", "y", *in_groups("reading", "resources")],
    target="The column with the true values, if its name is not the one at fit.",
)
@plot_flag("Draw predicted against actual values, or the confusion matrix")
@json_flag
def score(model: str, data: tuple[str, ...], plot: str | None, as_json: bool, **options: Any) -> None:
    """Score MODEL on DATA: RMSE, MAE and R², or the accuracy of a classifier."""
    from bigkrr.jobs.applying import score_model

    scores = score_model(model, data, read_settings(options), plot)
    if as_json:
        say_json(scores)
        return
    say(
        "\n".join([f"{scores['n_samples']:,} rows: {describe_scores(scores)}", *describe_each_target(scores)])
    )
    if scores["n_without_target"]:
        say(f"Rows left out for having no target: {scores['n_without_target']:,}.")
