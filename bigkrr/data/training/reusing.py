"""Encode training rows as an earlier model's were, so that its kernel and coefficients still apply."""

from dataclasses import replace
from typing import Any

from bigkrr.data.encoding.encoding import LevelEffects, Logarithm
from bigkrr.data.encoding.table_encoding import TableEncoding
from bigkrr.data.passes import Passes
from bigkrr.data.tables.frames import FrameTable
from bigkrr.data.tables.spelling import Levels, listed
from bigkrr.data.tables.table import ReadOptions, Table
from bigkrr.data.training.enriching import Enrichment, add_effects
from bigkrr.data.training.from_table import Choice, StagedTable
from bigkrr.data.training.moments import Scaling
from bigkrr.data.training.sampling import Sampling
from bigkrr.data.training.scanning import Roles, TableScan
from bigkrr.data.training.training_set import TrainingSet
from bigkrr.progress import Progress
from bigkrr.runtime.budget import Budget


def reuse_encoding(
    table: Table,
    roles: Roles,
    scaling: Scaling,
    like: TableEncoding,
    sampling: Sampling,
    passes: Passes,
) -> TrainingSet:
    """The rows in the earlier encoding, if it loses nothing that a fresh one has; and otherwise in the fresh one.

    That one is made of the same columns, and in the same way, as the earlier one was.
    """
    dropped, (roles, scaling) = roles.drop, _as_before(table, roles, scaling, like)
    unknown = [name for name in table.columns.names if name in roles.drop and name not in dropped]
    notes = [f"Left out, as the earlier model was not given them: {listed(unknown)}."] * bool(unknown)
    staged = StagedTable(TableScan(table, roles, like.columns), sampling, passes)
    fresh = staged.choose(scaling)
    places = {reader.name: index for index, reader in enumerate(staged.scan.features)}
    used = [places.get(table.columns.find(name), -1) if name in table.columns else -1 for name in like.names]
    if -1 in used or not _serves(like, used, fresh, staged):
        note = "Encoded afresh: the earlier model's encoding does not cover these rows."
        return staged.encode(
            fresh._replace(encoding=replace(fresh.encoding, notes=(*fresh.encoding.notes, *notes, note)))
        )
    rich, derived = Enrichment(), like.derived
    # A row must not be given effects that its own target went into.
    effects = {one.column: one for one in derived if isinstance(one, LevelEffects)}
    if effects and roles.target:
        add_effects(
            rich, like.columns, list(effects), staged.sample(like.columns, used), sampling.order, like.is_rich
        )
        learnt = {one.column: one for one in rich.derived if one.labels == effects[one.column].labels}
        rich.by_fold = {column: rich.by_fold[column] for column in learnt}
        derived = tuple(
            learnt.get(one.column) or LevelEffects(one.column, [[0.0] * len(row) for row in one.effects])
            if isinstance(one, LevelEffects)
            else one
            for one in derived
        )
    note = f"Encoded as in the earlier model: {listed(like.names)}."
    encoding = staged.described(replace(like, derived=derived), used, [*notes, note])
    return replace(staged.encode(Choice(encoding, used, rich)), is_encoded_as_before=True)


def reuse_for_frame(frame: Any, like: TableEncoding, budget: Budget) -> TrainingSet:
    """`reuse_encoding` for all the rows of a frame whose targets are beside it, and so cannot be asked."""
    table = FrameTable(frame, like.names, ReadOptions(at_fit=like.reading))
    roles = Roles(lat_lon=like.names[:2] * like.lat_lon, is_in_km=like.km_per_unit != 1)
    data = reuse_encoding(table, roles, Scaling(), like, Sampling(), Passes(budget, Progress()))
    return replace(data, encoding=replace(data.encoding, target=like.target))  # type: ignore[type-var]


def _as_before(table: Table, roles: Roles, scaling: Scaling, like: TableEncoding) -> tuple[Roles, Scaling]:
    """The roles and the scaling under which a fresh encoding is made as the earlier one was."""
    columns = table.columns
    if not roles.features:
        offered = {columns.find(name) for name in like.offered or like.names if name in columns}
        named = {*columns.find_all(roles.named), *roles.kept}
        if roles.lat_lon or table.coordinates is not None:  # There, a feature has to be named.
            taken = columns.find_all(replace(roles, categorical=()).named)
            roles = replace(roles, features=[n for n in columns.names if n in offered and n not in taken])
        if offered:
            roles = replace(roles, drop=[*roles.drop, *(set(columns.names) - offered - named)])
    one_hot = [
        c.name
        for i, c in enumerate(like.columns)
        if c.levels and i not in like.replaced and c.name in columns
    ]
    roles = replace(
        roles,
        categorical=[*roles.categorical, *one_hot],
        one_hot=list(map(columns.find, one_hot)),
        is_rich=roles.is_rich or like.is_rich,
        takes_logs=roles.takes_logs
        and (not like.is_rich or any(isinstance(one, Logarithm) for one in like.derived)),
    )
    if numbers := [column for column in like.columns[2 * like.lat_lon :] if column.kind != "text"]:
        is_scaled = any(column.offset or column.scale != 1 for column in numbers)
        scaling = Scaling(any(column.offset for column in numbers), is_scaled)
        plain = [column.name for column in numbers if is_scaled and not column.offset and column.scale == 1]
        roles = replace(roles, unscaled=[*roles.unscaled, *plain])
    return roles, scaling


def _serves(like: TableEncoding, used: list[int], fresh: Choice, staged: StagedTable) -> bool:
    """Whether the earlier encoding has every column, level, class and further feature of the fresh one."""
    places = {index: place for place, index in enumerate(used)}
    new, is_constant = fresh.encoding, staged.moments.is_constant
    kinds = (staged.scan.features[index].kind for index in used)
    if any(kind not in (None, column.kind) for kind, column in zip(kinds, like.columns, strict=True)):
        return False
    if not set(fresh.used) <= set(used) or new.lat_lon != like.lat_lon:
        return False
    levels = [(new.target.labels or (), like.target.labels or new.target.labels or ())]
    for index, column in zip(fresh.used, new.columns, strict=True):
        low, high = like.ranges[places[index]] if like.ranges and index >= 2 * like.lat_lon else (0, 1)
        if column.kind == "text":
            levels.append((column.levels, like.columns[places[index]].levels))
        elif low == high and not is_constant[index]:
            return False
    for now, known in levels:
        if len({code for code in map(Levels(known).code, now) if code >= 0}) < len(now):
            return False
    # Whether a logarithm or an effect is worth its place varies from sample to sample.
    needed = [one for one in new.derived if not isinstance(one, Logarithm | LevelEffects)]
    return all(replace(one, column=places[fresh.used[one.column]]) in like.derived for one in needed)
