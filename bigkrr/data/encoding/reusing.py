"""Encode training rows as an earlier model's were, so that its kernel and coefficients still apply."""

import warnings
from dataclasses import replace

from bigkrr.data.encoding.columns import TableEncoding
from bigkrr.data.encoding.derived import LevelEffects
from bigkrr.data.encoding.encoded_rows import StagedValues
from bigkrr.data.encoding.enriching import enrich
from bigkrr.data.encoding.from_table import describe_empty_cells, encode, listed, measure, target_of
from bigkrr.data.encoding.sampling import Sampling
from bigkrr.data.encoding.scanning import Roles, Scan
from bigkrr.data.encoding.training import TrainingSet, describe_rows, order_labels
from bigkrr.data.tables.cells import quoted
from bigkrr.data.tables.table import Table
from bigkrr.errors import InputError
from bigkrr.progress import Progress
from bigkrr.runtime.budget import Budget


def reuse_encoding(
    table: Table, roles: Roles, like: TableEncoding, sampling: Sampling, budget: Budget, progress: Progress
) -> TrainingSet:
    """Only the effects of levels are learnt again: a row must not be given those that its own target went into."""
    others = table.columns.find_all([*roles.target, *roles.drop, *filter(None, [roles.groups])])
    chosen = table.columns.find_all(roles.features)
    for name in map(table.columns.find, like.names):
        if name in others or (chosen and name not in chosen):
            raise InputError(f'The earlier model uses the column "{name}", so it has to stay a feature.')
    roles = replace(roles, features=like.names, lat_lon=like.names if like.lat_lon else ())
    scan = Scan(table, roles, like.columns)
    train, test, n_rows = sampling.split(scan.parts(progress), budget, table.name)
    if not len(train.X):
        raise InputError(f"{table.name} has no rows to fit.")
    labels = None
    if scan.has_labels:
        train, test, labels = order_labels(train, test, scan.targets[0].levels.spellings, budget)
    moments, used, rich = measure(train.X, scan.features, progress)[0], list(range(len(like.columns))), None
    derived = like.derived
    if derived and (effects := {one.column: one for one in derived if isinstance(one, LevelEffects)}):
        rich = enrich(
            like.columns, StagedValues(train.X, used, {}).take, train, len(labels or ()), sampling, roles
        )
        found = [one for one in rich.derived if isinstance(one, LevelEffects) and one.column in effects]
        fresh = {one.column: one for one in found if one.labels == effects[one.column].labels}
        derived = tuple(
            fresh.get(one.column, one) if isinstance(one, LevelEffects) else one for one in derived
        )
        rich = replace(rich, by_fold={column: rich.by_fold[column] for column in fresh})
    for reader in (reader for reader in scan.features if reader.levels.unseen_example):
        warnings.warn(
            f'Column "{reader.name}" has levels that the earlier model has not, such as '
            f"{quoted(reader.levels.unseen_example)}. Only a fit without that model can tell them apart.",
            stacklevel=2,
        )
    encoding = replace(
        like,
        target=target_of(scan, labels),
        notes=(
            *table.notes,
            describe_rows(n_rows, train, test, sampling),
            f"Encoded as in the earlier model: {listed(like.names)}.",
            *describe_empty_cells(scan, roles, used),
        ),
        ranges=tuple(
            (low, high) if count else earlier
            for (low, high), count, earlier in zip(
                moments.ranges.tolist(), moments.count, like.ranges, strict=False
            )
        ),
        empty_shares=tuple((1 - moments.count / len(train.X)).tolist()),
        derived=derived,
    )
    return encode(train, test, encoding, used, {}, rich, budget)
