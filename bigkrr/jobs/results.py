"""Parts of what a job reports. This module imports nothing numerical, so that the command line starts at once."""

from typing import Any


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
