"""The commands that read a saved model: predict, score and inspect."""

from dataclasses import asdict, fields
from typing import Any

import click

from bigkrr.cli.flags import LEVEL, data_argument, job_flags, json_flag, plot_flag
from bigkrr.cli.printing import (
    describe_baseline,
    describe_each_target,
    describe_learning,
    describe_report,
    describe_scores,
    describe_value,
    say,
    say_json,
)
from bigkrr.errors import redact
from bigkrr.jobs.options import in_groups, read_settings

PARAMETERS = ("kernel", "gamma", "degree", "coef0", "kernel_params", "alpha", "fit_intercept", "tol")
MOST_COLUMNS = 100
EXTRAS = {"delta": "delta_", "class_weight": "class_weight", "cv_score": "best_score_"}


@click.command()
@click.argument("model")
@data_argument
@job_flags(
    in_groups("output"),
    required=["out"],
    out="A .csv, .tsv, .parquet, .npy or .zarr. For a cube, .nc and .zarr keep its grid.",
)
@click.option(
    "--partition-by",
    metavar="COLUMN",
    multiple=True,
    help="Write --out as a folder of Parquet files, with a subfolder for each value of these columns.",
)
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
@click.option(
    "--proba",
    is_flag=True,
    help="Add each class's probability, for a logistic model or a model of auto on classes.",
)
@job_flags(["std_method", *in_groups("reading", "resources")])
@json_flag
def predict(
    model: str, data: tuple[str, ...], keep: tuple[str, ...], keep_types: bool, as_json: bool, **options: Any
) -> None:
    """Write MODEL's prediction for each row of DATA, in order."""
    from bigkrr.jobs.predicting import predict_to_file

    extras = [name for name in ("std", "scaled_std", "proba") if options.pop(name)]
    level = options.pop("interval")
    if len(extras) + bool(level) > 1:
        raise click.UsageError("Give only one of --interval, --std, --scaled-std and --proba.")
    extra = next(iter(extras), None)
    keys = options.pop("partition_by")
    counts = predict_to_file(model, data, keep, read_settings(options), extra, keep_types, level, keys)
    out = redact(options["out"])
    if as_json:
        say_json({**counts, "out": out})
    else:
        say(f"Wrote {counts['n_samples']:,} row(s) of predictions to {out}.")
        if extra in ("std", "scaled_std"):
            units = " They are in the kernel's units; --scaled-std gives the target's." * (extra == "std")
            say(f"The standard deviations leave out the noise; --interval gives error bars.{units}")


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
    """Score MODEL on DATA.

    Numbers get RMSE, MAE, R² and the intervals' coverage and width. Classes get accuracy, balanced accuracy,
    log-loss, ROC AUC and average precision.
    """
    from bigkrr.jobs.scores import score_model

    level, has_intervals = options.pop("interval"), not options.pop("no_interval")
    scores = score_model(model, data, read_settings(options), plot, level, has_intervals)
    if as_json:
        say_json(scores)
        return
    say(
        "\n".join([f"{scores['n_samples']:,} rows: {describe_scores(scores)}", *describe_each_target(scores)])
    )
    if "baseline" in scores:
        say(describe_baseline(scores))
    if "coverage" in scores:
        say(
            f"{100 * scores['level']:g}% intervals cover {scores['coverage']:.1%}, "
            f"and are {scores['width']:.4g} wide on average."
        )
    if scores["n_without_target"]:
        say(f"Rows left out for having no target: {scores['n_without_target']:,}.")


@click.command()
@click.argument("model")
@job_flags(["storage_options"])
@plot_flag("Draw a learnt model's columns and their effects, or else the residual of each iteration")
@json_flag
def inspect(model: str, plot: str | None, as_json: bool, **options: Any) -> None:
    """Show MODEL's parameters, columns and report. A learnt model's columns are listed by importance."""
    from bigkrr.estimators.auto import learning_of
    from bigkrr.estimators.loading import load

    fitted = load(model, storage_options=read_settings(options)["storage_options"])
    parameters = {name: getattr(fitted, name, None) for name in PARAMETERS} | {"gamma": fitted.gamma_}
    parameters |= getattr(fitted, "best_params_", {})
    parameters |= {
        name: getattr(fitted, source) for name, source in EXTRAS.items() if hasattr(fitted, source)
    }
    if learning := learning_of(fitted):
        parameters |= {"kernel": learning["kernel"], "alpha": learning["alpha"]}
    if plot and learning:
        from bigkrr.jobs.plots import plot_columns

        plot_columns(plot, fitted)
    elif plot:
        from bigkrr.jobs.plots import plot_history

        plot_history(plot, fitted.history_, fitted.report_.solver, fitted.tol)
    encoding = fitted.encoding_
    if as_json:
        say_json(
            {
                "estimator": type(fitted).__name__,
                "parameters": parameters,
                "intercept": fitted.intercept_,
                "rkhs_norm": fitted.rkhs_norm_,
                "encoding": encoding and encoding.to_json(),
                "report": asdict(fitted.report_),
                **learning,
            }
        )
        return
    parameters |= {"kernel": None} if learning else {}  # It is told in words below.
    shown = ", ".join(f"{name}={describe_value(value)}" for name, value in _in_effect(parameters).items())
    say(f"{type(fitted).__name__}: {shown}")
    if encoding is not None:
        say("\n".join([f"Target: {', '.join(encoding.target.names)}.", *encoding.notes]))
    elif hasattr(fitted, "feature_names_in_"):
        say(f"Columns: {', '.join(fitted.feature_names_in_)}.")
    if learning:
        say(describe_learning(learning, MOST_COLUMNS))
    say(describe_report(fitted.report_))
    norm = "" if fitted.report_.n_regions else f" RKHS norm: {describe_value(fitted.rkhs_norm_)}."
    say(f"Intercept: {describe_value(fitted.intercept_)}.{norm}")


def _in_effect(parameters: dict[str, Any]) -> dict[str, Any]:
    """The parameters, without those that the kernel ignores."""
    from bigkrr.kernels.registry import class_of

    kernel = parameters["kernel"]
    used = {field.name for field in fields(class_of(kernel))} if isinstance(kernel, str) else set()
    unused = {"gamma", "degree", "coef0"} - used
    return {name: value for name, value in parameters.items() if value is not None and name not in unused}
