"""What a learning estimator takes from an earlier one, matched to today's features by their names."""

from typing import Any

import numpy as np

from bigkrr.data.dataset import Dataset
from bigkrr.errors import InputError, warn_caller
from bigkrr.kernels.columns import Names
from bigkrr.kernels.renumbering import Origin, renumbered
from bigkrr.selection.refresh import Earlier


def require_refreshable(start: Any, has_classes: bool) -> None:
    if not hasattr(start, "scales_"):
        raise InputError(
            f"A refresh needs a fitted model of auto, and this is a {type(start).__name__}. Give it to fit."
        )
    if hasattr(start, "classes_") != has_classes:
        kinds = ["numbers", "classes"][:: 1 if has_classes else -1]
        raise InputError("The earlier model predicts {}, and this target holds {}.".format(*kinds))


def earlier_of(start: Any, dataset: Dataset, encoding: Any) -> Earlier:
    """What a refresh keeps of the estimator `start`, for rows in this encoding, or in none."""
    model, now = start.model_, dataset.names
    before = getattr(model.encoding, "feature_names", None) or Names.plain(start.columns_)
    if new := [column for column in now.by_column if column not in start.columns_]:
        if len(new) == len(now.by_column):
            raise InputError(
                f'These rows have no column of the earlier model, such as "{start.columns_[0]}".'
            )
        warn_caller(
            f"The earlier model's kernel was not learnt with {', '.join(new[:30])}. Learn anew to use them well."
        )
    places, units = {name: place for place, name in enumerate(before.features)}, _units(encoding)
    earlier_units, origins = _units(model.encoding), []
    # It concerns only the features beside a place, and the sphere reads no factor of the place's own.
    km = getattr(model.encoding, "km_per_unit", 1.0) / getattr(encoding, "km_per_unit", 1.0)
    for feature, column in zip(now.features, now.columns, strict=True):
        if feature not in places:
            origins.append(Origin(None, tuple(before.by_column.get(column, ())), km))
            continue
        (offset, scale), (old_offset, old_scale) = (
            one.get(feature, (0.0, 1.0)) for one in (units, earlier_units)
        )
        origins.append(
            Origin(
                places[feature], (places[feature],), km * scale / old_scale, (offset - old_offset) / old_scale
            )
        )
    importances = dict(zip(start.columns_, start.feature_importances_, strict=True))
    alphas, n_targets = model.fit.alphas, dataset.Y.shape[1]
    return Earlier(
        start.notes_[0].removeprefix("Kernel: ").removesuffix("."),
        renumbered(model.fit.kernel, origins, model.n_features),
        alphas if len(alphas) == n_targets else np.full(n_targets, np.median(alphas)),
        bool(model.link and model.link.is_log.any()),
        model.fit.report.route,
        np.array([importances.get(column, 0.0) for column in now.by_column]),
    )


def _units(encoding: Any) -> dict[str, tuple[float, float]]:
    """The offset and the scale of each feature that is a column's own number."""
    return {column.name: (column.offset, column.scale) for column in getattr(encoding, "columns", ())}
