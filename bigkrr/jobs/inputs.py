"""Open a job's cluster and its `data`, as a table or as arrays, and turn that into a training set."""

import math
import os
import time
import warnings
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import islice
from typing import Any

import numpy as np

from bigkrr.arrays import Vector, dense
from bigkrr.data.dataset import stage_sources
from bigkrr.data.encoding.array_encoding import ArrayEncoding
from bigkrr.data.encoding.drift import are_off_the_earth, describe_limit
from bigkrr.data.encoding.encoding import Target
from bigkrr.data.encoding.table_encoding import TableEncoding
from bigkrr.data.files.array_files import ArraySource
from bigkrr.data.files.finding import find_files
from bigkrr.data.files.opening import open_files
from bigkrr.data.passes import Passes
from bigkrr.data.staging import Stage
from bigkrr.data.tables.column_reader import new_reader
from bigkrr.data.tables.containers import has_names, is_dask_frame, is_dataset, is_frame, is_labelled_array
from bigkrr.data.tables.frames import ArrayTable, FrameTable
from bigkrr.data.tables.header import NUMBERED
from bigkrr.data.tables.spelling import codes_in
from bigkrr.data.tables.table import ReadOptions, Table
from bigkrr.data.training.from_arrays import learn_arrays
from bigkrr.data.training.from_table import learn_table
from bigkrr.data.training.identifiers import are_ids, may_be_id
from bigkrr.data.training.moments import Scaling
from bigkrr.data.training.reusing import reuse_encoding
from bigkrr.data.training.sampling import Sampling
from bigkrr.data.training.scanning import Roles
from bigkrr.data.training.training_set import Examples, TrainingSet
from bigkrr.errors import FitInterrupted, InputError, suggest
from bigkrr.jobs.options import OPTIONS, JobSettings, in_groups
from bigkrr.kernels.columns import KernelColumns, columns_of
from bigkrr.kernels.kernel import Kernel, On, within
from bigkrr.progress import Listener, Progress, Update, display, format_seconds
from bigkrr.rows.conversion import as_rows
from bigkrr.rows.sources import MemoryRows, Rows
from bigkrr.runtime.budget import Budget, one_disk_account
from bigkrr.runtime.connect import open_client

COLUMN_OPTIONS = ("features", "drop", "categorical")


def locations_of(data: Any) -> list[Any] | None:
    """The paths and URLs that `data` names, or `None` if it is the data itself."""
    entries = list(data) if isinstance(data, list | tuple) else [data]
    return entries if entries and all(isinstance(entry, str | os.PathLike) for entry in entries) else None


@dataclass(frozen=True)
class Inputs:
    """The reader of data under one job's settings."""

    settings: JobSettings
    client: Any
    progress: Progress

    @cached_property
    def budget(self) -> Budget:
        return Budget.parse(self.settings["memory_limit"], self.settings["disk_limit"])

    @cached_property
    def passes(self) -> Passes:
        return Passes(self.budget, Progress(), self.client)

    def read_options(self, **of_model: Any) -> ReadOptions:
        return ReadOptions(**{option: self.settings[option] for option in in_groups("reading")}, **of_model)

    def open(
        self, data: Any, wanted: Collection[str] = (), name: str = "X", **of_model: Any
    ) -> Table | ArraySource:
        """Open data as a table or as arrays. A header should hold `wanted`; `of_model` are further `ReadOptions`."""
        options = self.read_options(**of_model)
        if is_labelled_array(data) and data.ndim == 2 and not any(map(NUMBERED.match, wanted)):
            data = data.to_pandas()
        if is_dataset(data):
            from bigkrr.data.tables.cube import CubeTable

            return CubeTable(data, wanted, options)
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
        base: Any = None,
        rivals: Sequence[Any] = (),
    ) -> TrainingSet:
        """Read and encode the data, and hold rows out.

        `labels` says whether the target holds classes; `None` says so of a text column.
        The rows are encoded as those of a `base` model were, where that loses nothing. They must also suit the
        `rivals`, which are kernels that a search tries beside that of the settings.
        """
        settings, like = self.settings, base and base.encoding_
        if base and not like:
            features = settings["features"] or list(getattr(base, "feature_names_in_", ()))
            settings = settings | {"standardize": False, "encode": "basic", "features": features}
        is_precomputed = settings["kernel"] == "precomputed"
        if is_precomputed and (settings["holdout"] or settings["max_rows"]):
            raise InputError(
                "A precomputed kernel is square, so --holdout and --max-rows cannot take rows of it."
            )
        lat_lon = settings["lat_lon"] or ()
        is_encoded = like and settings["kernel"] is base.kernel_
        owed = _columns_of_base(base) if is_encoded else columns_of([settings["kernel"], *rivals])
        # The places keep their degrees anyway. Any kernel but one that chooses its columns sees all the others in km.
        is_in_km = bool(lat_lon) and not any(map(_chooses_columns, [settings["kernel"], *rivals]))
        keeps_units = owed.all_unscaled and not is_in_km
        scale = settings["standardize"] and not (is_precomputed or keeps_units)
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
            **{option: settings[option] for option in ("target", *COLUMN_OPTIONS, "missing", "spellings")},
            weight=str(weight) if isinstance(weight, str | int) else None,
            labels=labels,
            lat_lon=lat_lon,
            is_in_km=is_in_km,
            is_rich=settings["encode"] == "rich",
            takes_logs=takes_logs and not keeps_units,
            kept=owed.named,
            unscaled=owed.unscaled,
            drops_weightless=not is_precomputed,
            groups=str(groups) if isinstance(groups, str | int) else None,
        )
        at_fit = like.reading if like else {}
        grid = {"targets": roles.target, "places": lat_lon, "is_by_time": settings["split"] == "time"}
        source, options = (
            self.open(data, roles.named, at_fit=at_fit, **grid),
            self.read_options(at_fit=at_fit),
        )
        if isinstance(source, ArraySource) and settings["y"] is None and roles.target and not source.names:
            source = ArrayTable(source.get("X"))
            source.options = options
        names: list[str] = []
        # With y beside it, a frame is a matrix that names its columns. Dask's rows might not line up with y.
        if isinstance(source, FrameTable) and settings["y"] is not None and not is_dask_frame(data):
            chosen = _matrix_columns(source, roles, like.names if like else ())
            names = chosen if has_names(data) else []
            found = source.columns.find_all(name for name in roles.unscaled if name in source.columns)
            roles = replace(roles, features=(), drop=(), unscaled=[name for name in found if name in names])
            source = ArraySource(source.name, {None: partial(self._numbers_of, source, chosen)})
        if isinstance(source, ArraySource):
            source.first_index = at_fit.get("first_index")
            examples = self._examples(source, roles, needs_target)
            if lat_lon:
                _require_places(examples.X, names, lat_lon)
                scaling = Scaling(False, False, False)  # A longitude has no range to be outside of.
            reading = {name: value for name, value in options.remembered.items() if name.endswith("_values")}
            reading |= {} if source.first_index is None else {"first_index": source.first_index}
            roles = replace(roles, features=names, unscaled=roles.unscaled if names else ())
            like = like if isinstance(like, ArrayEncoding) else None
            return learn_arrays(examples, roles, scaling, sampling, self.budget, self.progress, reading, like)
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
        with self.passes.reporting_to(self.progress):
            if isinstance(like, TableEncoding):
                return reuse_encoding(source, roles, scaling, like, sampling, self.passes)
            return learn_table(source, roles, scaling, sampling, self.passes)

    def _examples(self, source: ArraySource, roles: Roles, needs_target: bool) -> Examples:
        for option in COLUMN_OPTIONS:
            if getattr(roles, option):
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

    def _numbers_of(self, table: Table, names: Sequence[str] = ()) -> Rows:
        """The matrix of these columns, or else all of them as targets or weights."""
        if len(table.data_names) > 1 and not names:
            listed = ", ".join(table.data_names)
            warnings.warn(f"Every column of {table.name} is taken as a target: {listed}.", stacklevel=2)
        reader = TableEncoding.plain(names or table.data_names, Target(())).reader(as_matrix(table))
        stage = Stage(self.budget, table.name)
        for order, batch in enumerate(table.batches(reader.names)):
            if batch.gaps is not None:
                raise InputError(
                    f"{batch.place(int((batch.gaps > 0).argmax()))}: a row above it is empty, so the others "
                    "would not line up with the features. Fill it in, or put the column in one table with those."
                )
            values = reader.read(batch)
            stage.put(order, values[:, 0] if values.shape[1] == 1 and not names else values)
        return stage.finish()


def _columns_of_base(base: Any) -> KernelColumns:
    """The columns that a base model's kernel needs in their units. It has their positions, so its encoding tells."""
    needed, encoding = columns_of(base.kernel_), base.encoding_
    if not needed.all_unscaled:
        return KernelColumns([], [], False)
    if isinstance(encoding, TableEncoding):
        units = [(one.name, one.offset, one.scale) for one in encoding.columns if one.kind != "text"]
    elif encoding.scale is None:
        return KernelColumns([], [], True)
    else:
        offsets = np.zeros(encoding.n_columns) if encoding.offset is None else encoding.offset
        units = list(zip(encoding.names, offsets, encoding.scale, strict=False))  # An array has no names.
    unscaled = [name for name, offset, scale in units if not offset and scale == 1]
    return KernelColumns([], unscaled, 0 < len(unscaled) == len(units))


def training_groups(data: TrainingSet) -> Vector | None:
    """Each training row's group, as an estimator's `fit` takes it."""
    return None if data.train.groups is None else data.train.groups.read()[:, 0]


def as_matrix(table: Table) -> Table:
    """The table with the numbers of --na-values left in it, for an array's encoding to fill in."""
    words = [entry for entry in table.options.na_values if not codes_in([entry])]
    table.options = replace(table.options, na_values=words, at_fit={})
    return table


def _chooses_columns(kernel: Any) -> bool:
    return isinstance(kernel, Kernel) and any(isinstance(part, On) for part in within(kernel))


def _matrix_columns(frame: FrameTable, roles: Roles, earlier: Sequence[str]) -> list[str]:
    """The features of a frame that has its targets beside it."""
    dropped = frame.columns.find_all(roles.drop)
    names = [
        name for name in frame.columns.find_all(roles.features) or frame.data_names if name not in dropped
    ]
    if doubtful := [name for name in names if may_be_id(name) and name not in (*roles.kept, *earlier)]:
        with closing(frame.batches(names)) as batches:
            for batch in islice(batches, 0 if roles.features else 1):
                rows = np.unique([np.nan_to_num(new_reader(frame, n).read(batch)) for n in names], axis=1)
                names = [
                    n for n, row in zip(names, rows, strict=True) if n not in doubtful or not are_ids(n, row)
                ]
    if not names:
        raise InputError(f"{frame.name} has no column left to be a feature. --features can name an ID.")
    return names


def _require_places(X: Rows, names: Sequence[str], lat_lon: Sequence[str]) -> None:
    """Refuse a matrix that holds anything but a latitude and a longitude on the Earth."""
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


class Deadline:
    """A listener that stops the work once `seconds` have passed, unless it `is_lifted`."""

    def __init__(self, seconds: float | None) -> None:
        self._seconds, self._began, self.is_lifted = seconds or math.inf, time.monotonic(), False

    def __call__(self, update: Update) -> None:
        if self.seconds_left < 0 and not self.is_lifted:
            raise FitInterrupted(f"Stopped at --max-time {format_seconds(self._seconds)} ({update}).")

    @property
    def seconds_left(self) -> float:
        return self._seconds - (time.monotonic() - self._began)


@contextmanager
def open_context(
    settings: JobSettings, listener: Listener | None = None, deadline: Deadline | None = None
) -> Iterator[tuple[Inputs, Listener]]:
    """Open a command's cluster and display. Yields its `Inputs`, and one listener that tells all the others."""
    listeners: list[Listener] = [*filter(None, [listener]), deadline or Deadline(settings["max_time"])]

    def tell(update: Update) -> None:
        for each in listeners:
            each(update)

    with one_disk_account(), ExitStack() as stack:
        cluster = {name: settings[name] for name in ("workers", "scheduler_file", "memory_limit")}
        client = stack.enter_context(open_client(settings["scheduler"], **cluster))
        if settings["progress"]:
            listeners.insert(0, stack.enter_context(display()))
        inputs = Inputs(settings, client, Progress(tell))
        stack.callback(inputs.passes.close)
        yield inputs, tell
