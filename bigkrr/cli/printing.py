"""Results for people, and as JSON for programs."""

import json
import math
import re
import sys
from collections.abc import Mapping
from typing import Any

import click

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


def describe_report(report: Any) -> str:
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


def learning_of(model: Any) -> dict[str, Any]:
    """What a model has learnt, with the columns by falling importance; nothing for one that was told its kernel."""
    if not hasattr(model, "scales_"):
        return {}
    columns = zip(model.columns_, model.feature_importances_.tolist(), model.scales_.tolist(), strict=True)
    return {
        "kernel": model.kernel_,
        "alpha": model.alpha_,
        "best_score": model.best_score_,
        "scoring": model.scoring_,
        "columns": [
            {"name": name, "importance": importance, "scale": scale}
            for name, importance, scale in sorted(columns, key=lambda column: -column[1])
        ],
        "trials": model.trials_,
        "learnt": model.notes_,
    }


def describe_learning(model: Any, most_columns: int = MOST_ENTRIES) -> str:
    found = learning_of(model)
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
