from dataclasses import asdict
from typing import Any

import click

from bigkrr.cli.flags import job_flags, json_flag
from bigkrr.cli.printing import describe_report, say, say_json
from bigkrr.jobs.options import read_settings

PARAMETERS = ("kernel", "gamma", "degree", "coef0", "kernel_params", "alpha", "fit_intercept", "tol")


@click.command()
@click.argument("model")
@job_flags(["storage_options"])
@json_flag
def inspect(model: str, as_json: bool, **options: Any) -> None:
    """Show MODEL's parameters, columns and report."""
    from bigkrr.estimators.loading import load

    fitted = load(model, storage_options=read_settings(options)["storage_options"])
    parameters = {name: getattr(fitted, name) for name in PARAMETERS} | {"gamma": fitted.gamma_}
    encoding = fitted.encoding_
    if as_json:
        say_json(
            {
                "parameters": parameters,
                "intercept": fitted.intercept_,
                "rkhs_norm": fitted.rkhs_norm_,
                "encoding": encoding and encoding.to_json(),
                "report": asdict(fitted.report_),
            }
        )
        return
    say(", ".join(f"{name}={value}" for name, value in parameters.items() if value is not None))
    if encoding is not None:
        say("\n".join([f"Target: {', '.join(encoding.target.names)}.", *encoding.notes]))
    elif hasattr(fitted, "feature_names_in_"):
        say(f"Columns: {', '.join(fitted.feature_names_in_)}.")
    say(describe_report(fitted.report_))
    say(f"Intercept: {fitted.intercept_}. RKHS norm: {fitted.rkhs_norm_}.")
