"""Open what a job's `data` names, as a table or as arrays, and turn it into a training set."""

import os
import warnings
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np

from bigkrr.arrays import dense
from bigkrr.data.dataset import stage_sources
from bigkrr.data.encoding.arrow_values import ValueReader
from bigkrr.data.encoding.columns import TableEncoding
from bigkrr.data.encoding.coordinates import are_off_the_earth, describe_limit
from bigkrr.data.encoding.encoding import Target
from bigkrr.data.encoding.from_arrays import learn_arrays
from bigkrr.data.encoding.from_table import learn_table
from bigkrr.data.encoding.reusing import reuse_encoding
from bigkrr.data.encoding.sampling import Examples, Sampling
from bigkrr.data.encoding.scanning import Roles
from bigkrr.data.encoding.training import Scaling, TrainingSet
from bigkrr.data.files.array_files import ArraySource
from bigkrr.data.files.finding import find_files
from bigkrr.data.files.opening import open_files
from bigkrr.data.staging import Stage
from bigkrr.data.tables.containers import has_names, is_dask_frame, is_frame, is_labelled_array
from bigkrr.data.tables.frames import ArrayTable, FrameTable
from bigkrr.data.tables.layout import BY_NUMBER
from bigkrr.data.tables.table import ReadOptions, Table
from bigkrr.errors import InputError, suggest
from bigkrr.jobs.options import OPTIONS, Settings, in_groups
from bigkrr.progress import Progress
from bigkrr.rows.conversion import as_rows
from bigkrr.rows.sources import MemoryRows, Rows
from bigkrr.runtime.budget import Budget

COLUMN_OPTIONS = ("features", "drop", "categorical")


def locations_of(data: Any) -> list[Any] | None:
    """The paths and URLs that `data` names, or `None` if it is the data itself."""
    entries = list(data) if isinstance(data, list | tuple) else [data]
    return entries if entries and all(isinstance(entry, str | os.PathLike) for entry in entries) else None


@dataclass(frozen=True)
class Inputs:
    """Opens data under one job's settings."""

    settings: Settings
    client: Any
    progress: Progress

    @cached_property
    def budget(self) -> Budget:
        return Budget.parse(self.settings["memory_limit"], self.settings["disk_limit"])

    def open(
        self, data: Any, wanted: Collection[str] = (), name: str = "X", **of_model: Any
    ) -> Table | ArraySource:
        """`wanted` are names that a header is expected to hold. `of_model` are further `ReadOptions`."""
        options = ReadOptions(
            **{option: self.settings[option] for option in in_groups("reading")}, **of_model
        )
        if is_labelled_array(data) and data.ndim == 2 and not any(map(BY_NUMBER.match, wanted)):
            data = data.to_pandas()
        if is_frame(data):
            return FrameTable(data, wanted, options, self.client, self.budget)
        if (locations := locations_of(data)) is None:
            return ArraySource(name, {None: partial(self._rows, data, name)})
        files = find_files(locations, self.settings["storage_options"])
        return open_files(files, wanted, options, self.budget)

    def beside(self, source: ArraySource, given: Any, name: str) -> Rows:
        """The targets or weights that go with an array: a member of its source, a file, or an array."""
        if isinstance(given, str) and source.find(given):
            return source.get(given)
        other = self.open(given, name=name)
        return self._numbers_of(other) if isinstance(other, Table) else other.get(name)

    def targets_beside(self, source: ArraySource) -> Rows | None:
        given, target = self.settings["y"], self.settings["target"]
        if given is None and target and (len(target) > 1 or not source.find(target[0])):
            raise InputError(
                f'{source.name} holds no array named "{", ".join(target)}". '
                f"{suggest(target[0], source.names)}"
            )
        if given is None:
            given = source.find(target[0] if target else "y")
        return None if given is None else self.beside(source, given, "y")

    def training_set(
        self,
        data: Any,
        labels: bool | None,
        needs_target: bool = True,
        takes_logs: bool = True,
        earlier: Any = None,
    ) -> TrainingSet:
        """`labels` says whether the target holds classes; `None` says so of a text column.

        The rows are encoded as those of an `earlier` model were.
        """
        settings, like = self.settings, earlier and earlier.encoding_
        if earlier and not like:
            features = settings["features"] or list(getattr(earlier, "feature_names_in_", ()))
            settings = settings | {"standardize": False, "encode": "basic", "features": features}
        is_precomputed = settings["kernel"] == "precomputed"
        if is_precomputed and (settings["holdout"] or settings["max_rows"]):
            raise InputError(
                "A precomputed kernel is square, so --holdout and --max-rows cannot take rows of it."
            )
        lat_lon = settings["lat_lon"] or ()
        scale = settings["standardize"] and not is_precomputed and not lat_lon
        # The chi-squared kernels are defined for non-negative values only.
        scaling = Scaling(
            scale and settings["kernel"] not in ("chi2", "additive_chi2"), scale, not is_precomputed
        )
        weight, groups = settings["weight"], settings["groups"]
        sampling = Sampling(
            settings["holdout"],
            settings["max_rows"],
            settings["random_state"],
            settings["split"],
            groups is not None,
        )
        roles = Roles(
            **{option: settings[option] for option in ("target", *COLUMN_OPTIONS, "missing")},
            weight=str(weight) if isinstance(weight, str | int) else None,
            labels=labels,
            lat_lon=lat_lon,
            is_rich=settings["encode"] == "rich",
            takes_logs=takes_logs,
            groups=str(groups) if isinstance(groups, str | int) else None,
        )
        source = self.open(data, roles.named, at_fit=getattr(like, "reading", {}))
        if isinstance(source, ArraySource) and settings["y"] is None and roles.target and not source.names:
            source = ArrayTable(source.get("X"))
        names: tuple[str, ...] = ()
        # With y beside it, a frame is a matrix that names its columns. Dask's rows might not line up with y.
        if isinstance(source, FrameTable) and settings["y"] is not None and not is_dask_frame(data):
            names = tuple(source.data_names) if has_names(data) else ()
            source = ArraySource(source.name, {None: partial(self._numbers_of, source, is_matrix=True)})
        if like and isinstance(source, ArraySource) == isinstance(like, TableEncoding):
            kind = (
                "a table, with --target" if isinstance(like, TableEncoding) else "a matrix, with y beside it"
            )
            raise InputError(f"The earlier model was fitted on {kind}. Give {source.name} in the same way.")
        if isinstance(source, ArraySource):
            examples = self._examples(source, needs_target)
            if lat_lon:
                _require_places(examples.X, names, lat_lon)
                scaling = Scaling(False, False, False)  # A longitude has no range to be outside of.
            return learn_arrays(
                examples, bool(labels), scaling, sampling, self.budget, self.progress, names, like
            )
        if settings["y"] is not None or (weight is not None and roles.weight is None):
            raise InputError(
                f"{source.name} is a table, so its targets and weights must be columns of it, "
                "named with --target and --weight."
            )
        if groups is not None and roles.groups is None:
            raise InputError(f"{source.name} is a table, so --groups must name one of its columns.")
        if needs_target and not roles.target:
            raise InputError(
                f"Name the column of {source.name} to predict with --target. "
                f"{suggest('', source.columns.names)}"
            )
        if like:
            return reuse_encoding(source, roles, like, sampling, self.budget, self.progress)
        return learn_table(source, roles, scaling, sampling, self.budget, self.progress)

    def _examples(self, source: ArraySource, needs_target: bool) -> Examples:
        for option in COLUMN_OPTIONS:
            if self.settings[option]:
                raise InputError(
                    f"{OPTIONS[option].flag} names columns of a table, but {source.name} is an array."
                )
        X, y, weight = source.get("X"), self.targets_beside(source), self.settings["weight"]
        if X.is_vector:
            raise InputError(f"{X.name} has one dimension, but X needs two: (rows, features).")
        if y is None and needs_target:
            raise InputError(f"{source.name} holds no y. Give a file with --y, or a column with --target.")
        return Examples(
            X,
            MemoryRows(np.zeros(len(X)), "y") if y is None else y,
            None if weight is None else self.beside(source, weight, "sample_weight"),
            self._groups_beside(source),
        )

    def _groups_beside(self, source: ArraySource) -> Rows | None:
        if (given := self.settings["groups"]) is None:
            return None
        if locations_of(given) is None:  # The labels themselves, which need not be numbers.
            given = np.unique(np.asarray(given), return_inverse=True)[1]
        if (groups := self.beside(source, given, "groups")).shape[1] != 1:
            raise InputError(f"--groups takes one value for each row, but has {groups.shape[1]} columns.")
        return groups

    def _rows(self, data: Any, name: str) -> Rows:
        return as_rows(stage_sources({name: data}, self.budget, self.client, self.progress)[name], name)

    def _numbers_of(self, table: Table, is_matrix: bool = False) -> Rows:
        if len(table.data_names) > 1 and not is_matrix:
            names = ", ".join(table.data_names)
            warnings.warn(f"Every column of {table.name} is taken as a target: {names}.", stacklevel=2)
        reader = ValueReader(TableEncoding.plain(table.data_names, Target(())), table)
        stage = Stage(self.budget, table.name)
        for order, batch in enumerate(table.batches(reader.names)):
            values = reader.read(batch)
            stage.put(order, values[:, 0] if values.shape[1] == 1 and not is_matrix else values)
        return stage.finish()


def _require_places(X: Rows, names: Sequence[str], lat_lon: Sequence[str]) -> None:
    """A matrix is taken whole."""
    if X.shape[1] != 2 or list(lat_lon) not in (list(names), ["0", "1"], ["column0", "column1"]):
        raise InputError(
            f"{X.name} is a matrix with its targets beside it, so it must hold just the latitude and then the "
            "longitude, with --lat-lon 0,1. To choose among columns, give a table and --target."
        )
    for span in X.spans():
        places = dense(X.read(span))
        for row, column in np.argwhere(are_off_the_earth(places))[:1]:
            raise InputError(
                f"{X.name}, row {span.start + row}: {places[row, column]:g}, {describe_limit(column)}. "
                "Correct it. The latitude comes first."
            )
