"""From a user's table to a saved model."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from copy import copy
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

import numpy as np

from bigkrr.data.encoding.encoding import Target
from bigkrr.data.files.writing import require_new
from bigkrr.data.training.levels import count_codes
from bigkrr.data.training.tails import describe_link
from bigkrr.data.training.training_set import Examples, TrainingSet
from bigkrr.errors import BigKRRError, InputError, redact, warn_caller
from bigkrr.estimators.inputs import Encoded, choose_link
from bigkrr.estimators.ridge import KernelRidge
from bigkrr.jobs.base_models import base_model_of, inherited, renewed, suits
from bigkrr.jobs.detaching import detach
from bigkrr.jobs.estimator_choice import make_estimator
from bigkrr.jobs.inputs import Deadline, locations_of, open_context
from bigkrr.jobs.job_files import anchor_paths, job_class, read_job_file
from bigkrr.jobs.options import OPTIONS, JobSettings, read_settings
from bigkrr.jobs.overlaps import require_apart
from bigkrr.jobs.plots import require_plottable
from bigkrr.jobs.runs import Run, Submission, taking_turns_to_save
from bigkrr.jobs.scores import Scores, score_holdout
from bigkrr.model.calibration import MOST_ROWS, MOST_TARGETS
from bigkrr.model.link import Link
from bigkrr.planning.measure import SAMPLE_BYTES, SAMPLE_ROWS, TRIAL_ROWS
from bigkrr.planning.plan import Plan
from bigkrr.progress import Listener, Update, logger
from bigkrr.routes.settings import Projection
from bigkrr.storage.folder import Folder, Location
from bigkrr.storage.marks import require_replaceable

# Whether the target holds classes, by loss; `None` says so of text.
TAKES_LABELS = {"squared": None, "huber": False, "logistic": True}
MAX_COLUMNS = 1_000_000  # In a projection.

Announcer = Callable[[str], None]


class Training(NamedTuple):
    """What a job has in hand once it has read its data."""

    settings: JobSettings  # With those that the base model supplies.
    base: Any  # The base model, or `None`.
    deadline: Deadline
    data: TrainingSet
    estimator: Any  # Not fitted yet. It has the job's cluster and listener.


class Job:
    """All that `bigkrr fit` does, for a Python program.

    `data` is a path, folder, glob or URL, a list of those, a pandas, Arrow or Dask frame, or an array.
    The other keys are the command's long flags, with underscores:

        model = Job(data="sales.csv", target="price", holdout=0.2, out="model.zarr").run()

    Each method takes a `listener` for progress updates, and `announce` for the lines that tell how the
    columns were encoded; by default those go to the log.
    """

    command = "fit"
    # An estimator that learns its kernel sees to long tails and the link itself, and suits a kernel to new features.
    learns_kernel = False
    kernels: Sequence[Any] = ()  # Those that a search chooses among.

    def __init__(self, data: Any = None, **options: Any) -> None:
        self.settings = read_settings(options)
        self._given = {name for name, value in options.items() if value is not None}
        if data is None:
            raise InputError('A job needs "data": a path, a URL, a frame or an array.')
        self.data = data
        self.holdout_scores: Scores | None = None  # Of the latest run, if the job has a holdout.
        self._state: Literal["fitting", "saving", "saved"] = "fitting"

    @property
    def is_saving(self) -> bool:
        """Whether the saving has begun. It stays true once the model is saved."""
        return self._state != "fitting"

    @classmethod
    def from_file(cls, path: Location, **changes: Any) -> "Job":
        """The job that a job file describes, with these keys in place of the file's. Its `command` sets the class."""
        keys = read_job_file(path, changes.get("command", cls.command)) | changes
        kind = job_class(keys.pop("command", cls.command))
        return (cls if kind.command == cls.command else kind)(**keys)

    def run(self, listener: Listener | None = None, announce: Announcer | None = None) -> Any:
        """Fit, save the model if the job has an `out`, and return it."""
        base = base_model_of(self.settings)
        self._check(base)
        if self.settings["workdir"] is None:
            return self._fit_and_plot(base, listener, announce or logger.info)
        run = Run(Folder(self.settings["workdir"], self.settings["storage_options"]), self.settings["out"])
        with run.recording():
            return self._fit_and_record(run, base, listener, announce or logger.info)

    def submit(self) -> Submission:
        """Start the job where it outlives this process: on its cluster, or else in a process of its own."""
        return detach(self)

    def check(self) -> None:
        """Raise `InputError` for what is wrong before any data is read."""
        self._check(base_model_of(self.settings))

    def run_as(self, run: Run, listener: Listener | None = None) -> Any:
        """`run` for a detached job, which has been checked, and whose run is being recorded."""
        return self._fit_and_record(run, base_model_of(self.settings), listener, logger.info)

    def result_of(self, model: Any) -> dict[str, Any]:
        """What the job's command prints with --json, for the model of the latest run."""
        holdout, out = {"holdout": self.holdout_scores} if self.holdout_scores else {}, self.settings["out"]
        return {
            **asdict(model.report_),
            **holdout,
            "notes": model.encoding_.notes,
            "out": out and redact(out),
        }

    def anchored(self, **changes: Any) -> Self:
        """A copy with these settings, whose paths mean the same in any process."""
        twin = copy(self)
        twin.settings = anchor_paths({"data": self.data, **self.settings, **changes}, Path.cwd())
        twin.data = twin.settings.pop("data")
        return twin

    def plan(
        self, listener: Listener | None = None, announce: Announcer | None = None, **projection: Any
    ) -> Plan:
        """What `run` would do. It reads the data, and writes nothing that stays.

        `projection` takes the keywords of `KernelRidge.plan`.
        """
        base = base_model_of(self.settings)
        with self._read(self._settings_with(base), base, listener, announce or logger.info) as training:
            estimator, train = training.estimator, training.data.train
            if projection and not isinstance(estimator, KernelRidge):
                raise InputError("A projection is made only for regression with the squared loss.")
            return estimator.plan(train.X, train.y, train.weights, **projection)

    def write_gram(self, listener: Listener | None = None, announce: Announcer | None = None) -> int:
        """Write the kernel matrix of the encoded rows to `out`, and return its number of rows."""
        if self.settings["out"] is None:
            raise InputError("Say where to write the Gram matrix, with --out.")
        self._require_free("gram-matrix")
        require_apart({"data": self.data, **self.settings})
        base = base_model_of(self.settings)
        settings = self._settings_with(base)
        with self._read(settings, base, listener, announce or logger.info, needs_target=False) as training:
            X = training.data.train.X
            training.estimator.write_gram(X, settings["out"], overwrite=settings["overwrite"])
            return len(X)

    # The steps of a run, in order. A subclass overrides `_estimator`, `_train` and `_plot`.

    def _check(self, base: Any) -> None:
        self._estimator(self._settings_with(base)).check_parameters()
        if self.settings["out"] is not None:
            self._require_free("model")
        if plot := self.settings.get("plot"):
            require_plottable(plot)
        require_apart({"data": self.data, **self.settings})

    def _settings_with(self, base: Any) -> JobSettings:
        return inherited(self.settings, self._given, base, self.learns_kernel) if base else self.settings

    def _fit_and_record(self, run: Run, base: Any, listener: Listener | None, announce: Announcer) -> Any:
        """Keep the run's status up to date with the progress, the notes and the result."""

        def tell(update: Update) -> None:
            run(update)
            if listener is not None:
                listener(update)

        def note(line: str) -> None:
            run.notes.append(line)
            announce(line)

        model = self._fit_and_plot(base, tell, note)
        run.result = self.result_of(model)
        return model

    def _fit_and_plot(self, base: Any, listener: Listener | None, announce: Announcer) -> Any:
        model = self._fit(self._settings_with(base), base, listener, announce)
        if plot := self.settings.get("plot"):
            with self._after_saving("the plot was not drawn"):
                if listener is not None:
                    listener(Update("plotting"))  # It raises if a stop has been asked for.
                self._plot(plot, model)
        return model

    def _fit(self, settings: JobSettings, base: Any, listener: Listener | None, announce: Announcer) -> Any:
        """Read and encode, fit, calibrate, save, and score the hold-out."""
        self.holdout_scores, self._state = None, "fitting"
        with (
            self._after_saving("the job did not end cleanly"),
            self._read(settings, base, listener, announce) as training,
        ):
            data, deadline, tell = training.data, training.deadline, training.estimator.progress
            encoding = data.encoding
            if link := self._link(training):
                for note in (notes := describe_link(link, encoding.target.names)):
                    announce(note)
                encoding = replace(encoding, notes=(*encoding.notes, *notes))  # type: ignore[type-var]
            estimator = self._train(training, Encoded(data.train.X, encoding, link))
            estimator.set_params(progress=False)  # Until it is saved, no listener may cost the finished fit.
            if labels := encoding.target.labels:
                counts = count_codes(data.train.y, len(labels)).tolist()
                estimator.model_ = replace(estimator.model_, class_counts=counts)
            if data.test and hasattr(estimator, "calibrate") and len(encoding.target.names) <= MOST_TARGETS:
                _calibrate(estimator, data.test, deadline)
            if settings["out"] is not None:
                with taking_turns_to_save(settings, self._work(estimator)) as overwrite:
                    self._state = "saving"
                    estimator.save(settings["out"], settings["storage_options"], overwrite)
                    self._state = "saved"
            if data.test is not None:
                deadline.is_lifted = True  # The scoring keeps the time itself.
                estimator.set_params(progress=self._state == "saved" and _as_scoring(tell))
                with self._after_saving("the held-out rows were not scored"):
                    self.holdout_scores = score_holdout(estimator, data, deadline.seconds_left)
        return estimator.set_params(client=settings["scheduler"], progress=False)

    @contextmanager
    def _read(
        self,
        settings: JobSettings,
        base: Any,
        listener: Listener | None,
        announce: Announcer,
        needs_target: bool = True,
    ) -> Iterator[Training]:
        """Open the cluster, read and encode the data, and make the estimator that suits it."""
        deadline, labels = Deadline(settings["max_time"]), TAKES_LABELS[settings["loss"]]
        self._estimator(settings).check_parameters()
        labels = True if labels is None and hasattr(base, "classes_") else labels
        with open_context(settings, listener, deadline) as (inputs, tell):
            takes_logs = not self.learns_kernel
            data = inputs.training_set(self.data, labels, needs_target, takes_logs, base, self.kernels)
            if base and not self.learns_kernel and not suits(base, data):
                settings = renewed(
                    self.settings, self._given, base, data, client=inputs.client, progress=tell
                )
            estimator = self._estimator(settings, data.encoding.target if needs_target else None)
            if hasattr(estimator, "std_method"):
                estimator.set_params(std_method=settings["std_method"])
            for note in data.encoding.notes:
                announce(note)
            estimator.set_params(client=inputs.client, progress=tell)
            try:
                yield Training(settings, base, deadline, data, estimator)
            finally:
                # A cluster that was started for this job ends with it.
                estimator.set_params(client=settings["scheduler"], progress=False)

    def _estimator(self, settings: JobSettings, target: Target | None = None) -> Any:
        return make_estimator(settings, target)

    def _link(self, training: Training) -> Link | None:
        """The targets' link. If a base model has one, it is chosen again: new targets may lie past its bounds."""
        settings, base, data = training.settings, training.base, training.data
        is_wanted = base.model_.link if base else settings["encode"] == "rich"
        if self.learns_kernel or not is_wanted or data.encoding.target.labels is not None:
            return None
        may_take_logs = not base or base.model_.link.is_log.any()
        return choose_link(data.train.X, data.train.y, settings["random_state"], may_take_logs)

    def _train(self, training: Training, X: Encoded) -> Any:
        """Fit the estimator to the training rows X, and return the fitted one."""
        settings, base, _, data, estimator = training
        is_warm = settings["warm_start"] and hasattr(estimator, "warm_start") and suits(base, data)
        return estimator.fit(X, data.train.y, data.train.weights, **({"start": base} if is_warm else {}))

    def _work(self, estimator: Any) -> object:
        """What tells this job from another: its options and sources, its encoding, and what it chose."""
        names = [name for name, option in OPTIONS.items() if option.changes_answer]
        sources = [Folder(one) for one in locations_of(self.data) or ()]
        choices = estimator.kernel_, estimator.model_.fit.alphas.tolist(), estimator.encoding_.to_json()
        return type(self).__name__, [self.settings[name] for name in names], sources, choices

    def _plot(self, path: str, model: Any) -> None:
        """Draw what was found. Only a job that has a `plot` among its settings is asked to."""
        raise NotImplementedError

    @contextmanager
    def _after_saving(self, lost: str) -> Iterator[None]:
        """Once the model is saved, a failure or a request to stop is only a warning, of what is `lost`."""
        try:
            yield
        except (BigKRRError, OSError, MemoryError) as error:
            if self._state != "saved":
                raise
            warn_caller(f"The model is saved, but {lost}. {error}")

    def _require_free(self, format_name: str) -> None:
        out = Folder(self.settings["out"], self.settings["storage_options"])
        require_new(out, self.settings["overwrite"])
        require_replaceable(out, format_name)


def _calibrate(estimator: Any, test: Examples, deadline: Deadline) -> None:
    """Calibrate on the hold-out, unless the validation rows have done so and are far more, or time is up."""
    if estimator.n_calibration_ and deadline.seconds_left < 0:
        return
    if len(test.X) >= min(estimator.n_calibration_, MOST_ROWS // 2):
        with suppress(InputError):  # Scoring will name what is wrong with them, once the model is saved.
            estimator.calibrate(Encoded(test.X), test.y)


def _as_scoring(tell: Listener) -> Listener:
    """A listener that reports every update as "scoring": the progress of single blocks would mislead."""
    return lambda update: tell(Update("scoring"))


def plan_job(
    data: Sequence[str],
    options: dict[str, Any],
    columns: int | None,
    projection: dict[str, Any],
    announce: Announcer,
) -> Plan:
    """Plan a fit of the data, or of so many random `columns`.

    `projection` holds `rows`, `cores` and `bandwidth`. If any is set, `workers` is projected too, and none is started.
    """
    if bool(data) == bool(columns) or (columns and not projection["rows"]):
        raise InputError("Give either DATA, or --rows and --columns.")
    if not any(projection.values()):
        return Job(data, **options).plan(announce=announce)
    projection = {**projection, "workers": OPTIONS["workers"].read(options["workers"])}
    Projection(**projection)  # It refuses absurd sizes before any data is read.
    options = {**options, "workers": None}
    if columns is None:
        return Job(data, **options).plan(announce=announce, **projection)
    if columns > MAX_COLUMNS:
        raise InputError(f"--columns is {columns:,}, and the limit is {MAX_COLUMNS:,}.")
    if options.get("lat_lon"):
        raise InputError("--lat-lon names columns of DATA. Give a sample of the places, with --rows.")
    shape = max(min(SAMPLE_ROWS, SAMPLE_BYTES // (8 * columns)), TRIAL_ROWS), columns
    X = np.random.default_rng(0).standard_normal(shape)
    return Job(X, **{**options, "y": X[:, 0], "target": None}).plan(**projection)
