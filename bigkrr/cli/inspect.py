from dataclasses import asdict, fields
from typing import Any

import click

from bigkrr.cli.flags import job_flags, json_flag, plot_flag
from bigkrr.cli.printing import describe_learning, describe_report, describe_value, learning_of, say, say_json
from bigkrr.jobs.options import read_settings

PARAMETERS = ("kernel", "gamma", "degree", "coef0", "kernel_params", "alpha", "fit_intercept", "tol")
MOST_COLUMNS = 100
EXTRAS = {"delta": "delta_", "class_weight": "class_weight", "cv_score": "best_score_"}


@click.command()
@click.argument("model")
@job_flags(["storage_options"])
@plot_flag("Draw a learnt model's columns and their effects, or else the residual of each iteration")
@json_flag
def inspect(model: str, plot: str | None, as_json: bool, **options: Any) -> None:
    """Show MODEL's parameters, columns and report. A learnt model's columns are listed by importance."""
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
        from bigkrr.jobs.effects import plot_columns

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
        say(describe_learning(fitted, MOST_COLUMNS))
    say(describe_report(fitted.report_))
    say(f"Intercept: {describe_value(fitted.intercept_)}. RKHS norm: {describe_value(fitted.rkhs_norm_)}.")


def _in_effect(parameters: dict[str, Any]) -> dict[str, Any]:
    """Without those that this kernel ignores."""
    from bigkrr.kernels.registry import class_of

    kernel = parameters["kernel"]
    used = {field.name for field in fields(class_of(kernel))} if isinstance(kernel, str) else set()
    unused = {"gamma", "degree", "coef0"} - used
    return {name: value for name, value in parameters.items() if value is not None and name not in unused}
