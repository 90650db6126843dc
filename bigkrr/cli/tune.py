from collections.abc import Mapping
from typing import Any

import click

from bigkrr.cli.fit import finish, plot_if_possible, run
from bigkrr.cli.flags import data_argument, job_flags, json_flag, own_flags, plot_flag
from bigkrr.cli.printing import MOST_ENTRIES, SCORE_NAMES, describe_value, say
from bigkrr.jobs.options import OPTIONS, SEARCH_OPTIONS

MOST_LINES = 8


@click.command()
@data_argument
@own_flags(SEARCH_OPTIONS)
@job_flags(
    [name for name in OPTIONS if name not in (*SEARCH_OPTIONS, "delta", "warm_start")],
    required=["out"],
    out="Where to save the best model.",
    loss="Only squared can be tuned.",
)
@plot_flag("Draw the validation curves")
@json_flag
def tune(data: tuple[str, ...], plot: str | None, as_json: bool, **options: Any) -> None:
    """Choose the kernel, gamma and alpha by cross-validation, then fit and save the best.

    A gamma or alpha that is not listed is searched for.
    """
    from bigkrr.jobs.plots import plot_search
    from bigkrr.jobs.tuning_job import TuningJob

    job = TuningJob(data, **options)
    model = run(job, as_json)
    if not as_json:
        say(_describe(job.findings, job.scoring))
    if plot:  # Before the JSON, which tells of its warnings.
        plot_if_possible(job, lambda: plot_search(plot, job.findings, job.scoring))
    found = {name.removesuffix("_"): value for name, value in job.findings.items()}
    finish(job, model, as_json, {**found, "scoring": job.scoring})


def _describe(findings: Mapping[str, Any], scoring: str) -> str:
    """The best alpha of each of the leading kernels, and the winner as flags for fit."""
    results, title = findings["cv_results_"], SCORE_NAMES.get(scoring, scoring)
    leaders: dict[tuple[Any, Any], str] = {}
    for row in results["rank_test_score"].argsort(kind="stable"):
        parameters = results["params"][row]
        spread = f" ± {results['std_test_score'][row]:.2g}" * (findings["n_splits_"] > 1)
        line = f"  {title} {results['mean_test_score'][row]:.4f}{spread}  {_as_flags(parameters)}"
        leaders.setdefault((parameters.get("kernel"), parameters.get("gamma")), line)
    return "\n".join(
        [
            f"Tried {len(results['params']):,} settings on {findings['n_splits_']} fold(s). The leaders:",
            *list(leaders.values())[:MOST_LINES],
            f"Best: {_as_flags(findings['best_params_'])}, with cross-validated {title} {findings['best_score_']:.6g}.",
        ]
    )


def _as_flags(parameters: Mapping[str, Any]) -> str:
    def shown(value: Any) -> str:
        if isinstance(value, str | float):
            return value if isinstance(value, str) else f"{value:.6g}"
        if not hasattr(value, "__len__") or isinstance(value, Mapping):
            return describe_value(value)
        return ",".join(map(shown, value[:MOST_ENTRIES])) + f",… ({len(value):,} in all)" * (
            len(value) > MOST_ENTRIES
        )

    return " ".join(
        f"--{name} {shown(parameters[name])}" for name in ("kernel", "gamma", "alpha") if name in parameters
    )
