"""Results for people, and as JSON for programs."""

import json
import math
import re
import sys
from collections.abc import Mapping
from dataclasses import fields
from typing import Any

import click

from bigkrr.model.report import Report
from bigkrr.progress import format_seconds

SCORE_NAMES = {"rmse": "RMSE", "mae": "MAE", "r2": "R²", "accuracy": "accuracy"}
SCORE_NAMES |= {"balanced_accuracy": "balanced accuracy", "weighted_accuracy": "weighted accuracy"}
SCORE_NAMES |= {"log_loss": "log-loss", "roc_auc": "ROC AUC", "average_precision": "average precision"}
MOST_ENTRIES = 8

_warnings: list[str] = []  # Not in click's context, which the threads that warn do not see.


def say(text: str, to_stderr: bool = False) -> None:
    """Print a line. Control characters from a user's file must not steer the terminal."""
    text = re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda found: repr(found[0])[1:-1], text)
    stream = sys.stderr if to_stderr else sys.stdout
    # While the progress bar shows, rich stands in for the stream, and click would write past it.
    click.echo(text, stream if hasattr(stream, "rich_proxied_file") else None, err=to_stderr)


def say_warning(message: str) -> None:
    """Print a warning, once, and keep it for the command's JSON."""
    if message not in _warnings:
        _warnings.append(message)
        say(f"Warning: {message}", to_stderr=True)


def forget_warnings() -> None:
    _warnings.clear()


def say_json(result: Mapping[str, Any]) -> None:
    click.echo(json.dumps(_plain({**result, "warnings": _warnings}), indent=2))


def describe_value(value: Any) -> str:
    """Six digits of a number, and the first few entries of a list."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, list | tuple):
        more = f", … {len(value):,} in all" * (len(value) > MOST_ENTRIES)
        return f"[{', '.join(map(describe_value, value[:MOST_ENTRIES]))}{more}]"
    return re.sub(r"\d+\.\d+(e[+-]\d+)?", lambda found: f"{float(found[0]):.6g}", str(value))


def describe_scores(scores: Mapping[str, Any]) -> str:
    shown = {title: scores[key] for key, title in SCORE_NAMES.items() if key in scores}
    return ", ".join(
        f"{title} {'undefined' if value is None else f'{value:.6g}'}" for title, value in shown.items()
    )


def describe_each_target(scores: Mapping[str, Any]) -> list[str]:
    return [f"  {name}: {describe_scores(one)}" for name, one in scores.get("targets", {}).items()]


def describe_baseline(scores: Mapping[str, Any]) -> str:
    return f"Baseline, a constant prediction: {describe_scores(scores['baseline'])}"


def describe_result(result: Mapping[str, Any]) -> str:
    """What a job found, fitted and scored. Its `result` may have been through JSON."""
    report = Report(**{field.name: result[field.name] for field in fields(Report) if field.name in result})
    lines = []
    if "learnt" in result:
        lines.append(describe_learning(result, MOST_ENTRIES))
    if "cv_results" in result:
        lines.append(_describe_search(result))
    lines.append(describe_report(report))
    if scores := result.get("holdout"):
        lines += [
            f"Held out, {scores['n_samples']:,} rows: {describe_scores(scores)}",
            *describe_each_target(scores),
            describe_baseline(scores),
        ]
    return "\n".join(lines)


def describe_report(report: Report) -> str:
    steps = f", {report.n_iter} iterations" if report.n_iter > 1 else ""
    resumed = f" (resumed from {report.resumed_from})" if report.resumed_from else ""
    measure = "residual" if report.gradient_norm is None else "gradient norm"
    approximation = (
        ""
        if report.distance is None
        else f" It is approximate: on {report.approximation}, at an estimated {report.distance:.2g} "
        "standard deviations from the exact fit."
    )
    return (
        f"Fitted {report.n_samples:,} rows × {report.n_features:,} features "
        f"in {format_seconds(report.seconds)}: "
        f"{report.route} route, {report.solver}{steps}{resumed}, {measure} {report.residual:.1e}.{approximation}"
    )


def describe_learning(found: Mapping[str, Any], most_columns: int) -> str:
    """What `learning_of` has found, in words and as a table of the leading columns."""
    columns, score = found["columns"], found["best_score"]
    width = max(len("column"), *(len(one["name"]) for one in columns[:most_columns]))
    validated = "" if score is None else f", with validated {SCORE_NAMES[found['scoring']]} {score:.4g}"
    return "\n".join(
        [
            *found["learnt"],
            f"Penalty: alpha {describe_value(found['alpha'])}{validated}.",
            f"  {'column':{width}}  importance  scale",
            *(
                f"  {c['name']:{width}}  {c['importance']:10.1%}  {c['scale']:.3g}"
                for c in columns[:most_columns]
            ),
            *[f"  … and {len(columns) - most_columns:,} more"] * (len(columns) > most_columns),
        ]
    )


def _describe_search(findings: Mapping[str, Any]) -> str:
    """The best alpha of each of the leading kernels, and the winner as flags for fit."""
    results, title = findings["cv_results"], SCORE_NAMES.get(findings["scoring"], findings["scoring"])
    leaders: dict[str, str] = {}
    for row in sorted(range(len(results["params"])), key=results["rank_test_score"].__getitem__):
        parameters = results["params"][row]
        spread = f" ± {results['std_test_score'][row]:.2g}" * (findings["n_splits"] > 1)
        line = f"  {title} {results['mean_test_score'][row]:.4f}{spread}  {_as_flags(parameters)}"
        leaders.setdefault(repr([parameters.get("kernel"), parameters.get("gamma")]), line)
    return "\n".join(
        [
            f"Tried {len(results['params']):,} settings on {findings['n_splits']} fold(s). The leaders:",
            *list(leaders.values())[:MOST_ENTRIES],
            f"Best: {_as_flags(findings['best_params'])}, with cross-validated {title} {findings['best_score']:.6g}.",
        ]
    )


def _as_flags(parameters: Mapping[str, Any]) -> str:
    def shown(value: Any) -> str:
        if isinstance(value, float):
            return f"{value:.6g}"
        if not hasattr(value, "__len__") or isinstance(value, str | Mapping):
            return describe_value(value)
        return ",".join(map(shown, value[:MOST_ENTRIES])) + f",… ({len(value):,} in all)" * (
            len(value) > MOST_ENTRIES
        )

    return " ".join(
        f"--{name} {shown(parameters[name])}" for name in ("kernel", "gamma", "alpha") if name in parameters
    )


def _plain(value: Any) -> Any:
    """The value in strict JSON's types: no NumPy types, NaN or infinity."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, Mapping):
        return {key: _plain(entry) for key, entry in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    return value if value is None or isinstance(value, str | int) else repr(value)
