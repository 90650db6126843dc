"""What a learning estimator takes from an earlier one, matched to today's features by their names."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from bigkrr.data.dataset import Dataset
from bigkrr.data.encoding.array_encoding import ArrayEncoding
from bigkrr.data.tables.spelling import listed
from bigkrr.errors import InputError, warn_caller
from bigkrr.kernels.columns import Names
from bigkrr.kernels.renumbering import Origin, renumbered
from bigkrr.selection.refresh import Earlier

IDLE = 0.01  # The importance of the columns that may be lost.
ANEW = "or learn anew, with no warm start."


def require_refreshable(start: Any) -> None:
    if not hasattr(start, "scales_"):
        raise InputError(
            f"A refresh starts from a model that auto has fitted, and this {type(start).__name__} is none. "
            f"Give such a model, {ANEW}"
        )


def earlier_of(start: Any, dataset: Dataset, encoding: Any) -> Earlier | None:
    """What a refresh keeps of the estimator `start`, for rows in this encoding, or in none.

    It is `None`, with a warning, if the rows have columns that its kernel has no scales for.
    """
    model, now = start.model_, dataset.names
    before = getattr(model.encoding, "feature_names", None) or Names.plain(start.columns_)
    importances = dict(zip(start.columns_, start.feature_importances_, strict=True))
    lost = [column for column in before.by_column if column not in now.by_column]
    is_paired = not {column for pair in start.pairs_ for column in pair}.isdisjoint(lost)
    if lost and (is_paired or encoding is None or sum(importances[column] for column in lost) > IDLE):
        raise InputError(
            f"The earlier model needs {listed(lost)}, which these rows lack or have no values in. Restore that, {ANEW}"
        )
    if getattr(model.encoding, "lat_lon", False) != getattr(encoding, "lat_lon", False):
        raise InputError(
            f"Only one of these rows and the earlier model has --lat-lon. Make them agree, {ANEW}"
        )
    if new := [column for column in now.by_column if column not in before.by_column]:
        warn_caller(f"The earlier model's kernel has no scale for {listed(new)}, so a kernel is learnt anew.")
        return None
    alphas, n_targets = model.fit.alphas, dataset.Y.shape[1]
    kept = np.array([importances[column] for column in now.by_column])
    return Earlier(
        start.notes_[0].removeprefix("Kernel: ").removesuffix("."),
        renumbered(model.fit.kernel, list(_origins(before, model.encoding, now, encoding)), model.n_features),
        alphas if len(alphas) == n_targets else np.full(n_targets, np.median(alphas)),
        model.link.is_log if model.link else np.zeros(n_targets, bool),
        model.fit.report.route,
        kept / (kept.sum() or 1),
        start.pairs_,
    )


def require_same_task(
    start: Any, has_classes: bool, n_targets: int, encoding: Any, missing: Sequence[str]
) -> None:
    """Raise unless the targets are those of `start`, and nothing is `missing` of the groups and weights that it had."""
    if hasattr(start, "classes_") != has_classes:
        kinds = ["numbers", "classes"][:: 1 if has_classes else -1]
        raise InputError(f"The earlier model predicts {kinds[0]}, and this target holds {kinds[1]}.")
    targets = [
        one.target for one in (start.encoding_, encoding) if one and one.target.spellings
    ]  # Of tables.
    is_renamed = len({tuple(name.casefold() for name in target.names) for target in targets}) > 1
    if is_renamed or (not has_classes and n_targets != start.model_.n_targets):
        raise InputError(
            f"The earlier model predicts {listed(start.target_names_)}. Give that target, {ANEW}"
        )
    if missing:
        raise InputError(
            f"The earlier model was fitted with {' and '.join(missing)}. Give those again, {ANEW}"
        )


def _origins(before: Names, earlier_encoding: Any, now: Names, encoding: Any) -> Iterator[Origin]:
    places = {name: place for place, name in enumerate(before.features)}
    all_units = _units(encoding, now), _units(earlier_encoding, before)
    # It concerns only the features beside a place, and the sphere reads no factor of the place's own.
    km = getattr(earlier_encoding, "km_per_unit", 1.0) / getattr(encoding, "km_per_unit", 1.0)
    for feature, column in zip(now.features, now.columns, strict=True):
        if (place := places.get(feature)) is None:
            yield Origin(None, tuple(before.by_column[column]), km)
        else:
            (offset, scale), (old_offset, old_scale) = (units.get(feature, (0.0, 1.0)) for units in all_units)
            yield Origin(place, (place,), km * scale / old_scale, (offset - old_offset) / old_scale)


def _units(encoding: Any, names: Names) -> dict[str, tuple[float, float]]:
    """The offset and the scale of each feature that is a column's own number."""
    if isinstance(encoding, ArrayEncoding) and encoding.scale is not None:
        offset = np.zeros(encoding.n_columns) if encoding.offset is None else encoding.offset
        units = zip(offset.tolist(), encoding.scale.tolist(), strict=True)
        return dict(zip(names.features, units, strict=True))
    return {column.name: (column.offset, column.scale) for column in getattr(encoding, "columns", ())}
