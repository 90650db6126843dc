"""From a user's table to a saved model."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from copy import copy
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np

from bigkrr.data.encoding.encoding import Target
from bigkrr.data.files.writing import require_new
from bigkrr.data.training.levels import count_codes
from bigkrr.data.training.tails import describe_link
from bigkrr.data.training.training_set import Examples, TrainingSet
from bigkrr.errors import BigKRRError, InputError, redact, warn_caller
from bigkrr.estimators.inputs import Encoded, choose_link
from bigkrr.estimators.ridge import KernelRidge
from bigkrr.jobs.choosing import TAKES_LABELS, base_model_of, inherited, make_estimator, renewed, suits
from bigkrr.jobs.detaching import detach
from bigkrr.jobs.inputs import Deadline, locations_of, open_context
from bigkrr.jobs.job_files import anchor_paths, job_class, read_job_file
from bigkrr.jobs.options import OPTIONS, read_settings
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

MAX_COLUMNS = 1_000_000  # In a projection.

Announcer = Callable[[str], None]


class Job:
    """All that `bigkrr fit` does, for a Python program.

    `data` is a path, folder, glob or URL, a list of those, a pandas, Arrow or Dask frame, or an array.
    The other keys are the command's long flags, with underscores:

        model = Job(data="sales.csv", target="price", holdout=0.2, out="model.zarr").run()

    Each method takes a `listener` for progress updates, and `announce` for the lines that tell how the
    columns were encoded; by default those go to the log.
    """

    command = "fit"
    takes_logs = True  # Whether the rich encoding takes the logarithm of a long-tailed column.
    renumbers_kernel = False  # Whether its estimator carries a base model's kernel over to new features.
    kernels: Sequence[Any] = ()  # Those that a search chooses among.

    def __init__(self, data: Any = None, **options: Any) -> None:
        self.settings = read_settings(options)
        self._given = {name for name, value in options.items() if value is not None}
        if data is None:
            raise InputError('A job needs "data": a path, a URL, a frame or an array.')
        self.data = data
        self.holdout_scores: Scores | None = None  # Of the latest run, if the job has a holdout.
        self._state: Literal["fitting", "saving", "saved"] = "fitting"
        self._base_model: Any = None  # Held only during `run`, since its file may change between two.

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
        self._base_model = base_model_of(self.settings)
        try:
            self.check()
            if self.settings["workdir"] is None:
                return self._fit_and_plot(listener, announce)
            run = Run(
                Folder(self.settings["workdir"], self.settings["storage_options"]), self.settings["out"]
            )
            with run.recording():
                return self.run_as(run, listener, announce)
        finally:
            self._base_model = None

    def submit(self) -> Submission:
        """Start the job where it outlives this process: on its cluster, or else in a process of its own."""
        return detach(self)

    def check(self) -> None:
        """Raise `InputError` for what is wrong before any data is read."""
        self._with_base_model()[0]._estimator().check_parameters()
        if self.settings["out"] is not None:
            self._require_free("model")
        if plot := self.settings.get("plot"):
            require_plottable(plot)
        require_apart({"data": self.data, **self.settings})

    def run_as(self, run: Run, listener: Listener | None = None, announce: Announcer | None = None) -> Any:
        """Fit and save, without `check`, and keep this run's status up to date."""

        def tell(update: Update) -> None:
            run(update)
            if listener is not None:
                listener(update)

        def note(line: str) -> None:
            run.notes.append(line)
            (announce or logger.info)(line)

        model = self._fit_and_plot(tell, note)
        run.result = self.result_of(model)
        return model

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

    @contextmanager
    def after_saving(self, lost: str) -> Iterator[None]:
        """Once the model is saved, a failure or a request to stop is only a warning, of what is `lost`."""
        try:
            yield
        except (BigKRRError, OSError, MemoryError) as error:
            if self._state != "saved":
                raise
            warn_caller(f"The model is saved, but {lost}. {error}")

    def _fit_and_plot(self, listener: Listener | None, announce: Announcer | None) -> Any:
        model = self._fit(listener, announce)
        if plot := self.settings.get("plot"):
            with self.after_saving("the plot was not drawn"):
                if listener is not None:
                    listener(Update("plotting"))  # It raises if a stop has been asked for.
                self._plot(plot, model)
        return model

    def _plot(self, path: str, model: Any) -> None:
        """Draw what was found. Only a job that has a `plot` among its settings is asked to."""
        raise NotImplementedError

    def _fit(self, listener: Listener | None, announce: Announcer | None) -> Any:
        """Read and encode, fit, calibrate, save, and score the hold-out.

        A subclass overrides `_estimator`, `_pass_deadline`, `_link` and `_train`, which are called in that order.
        """
        self.holdout_scores, self._state = None, "fitting"
        deadline = Deadline(self.settings["max_time"])
        with (
            self.after_saving("the job did not end cleanly"),
            self._open_training_set(listener, announce, deadline) as (estimator, data, earlier),
        ):
            encoding, tell = data.encoding, estimator.progress
            if link := self._link(data, earlier):
                for note in (notes := describe_link(link, encoding.target.names)):
                    (announce or logger.info)(note)
                encoding = replace(encoding, notes=(*encoding.notes, *notes))  # type: ignore[type-var]
            estimator = self._train(estimator, Encoded(data.train.X, encoding, link), data, earlier)
            estimator.set_params(progress=False)  # Until it is saved, no listener may cost the finished fit.
            if labels := encoding.target.labels:
                counts = count_codes(data.train.y, len(labels)).tolist()
                estimator.model_ = replace(estimator.model_, class_counts=counts)
            if data.test and hasattr(estimator, "calibrate") and len(encoding.target.names) <= MOST_TARGETS:
                self._calibrate(estimator, data.test, deadline)
            if self.settings["out"] is not None:
                with taking_turns_to_save(self.settings, self._work(estimator)) as overwrite:
                    self._state = "saving"
                    estimator.save(self.settings["out"], self.settings["storage_options"], overwrite)
                    self._state = "saved"
            if data.test is not None:
                deadline.is_lifted = True  # The scoring keeps the time itself.
                estimator.set_params(progress=self._state == "saved" and _as_scoring(tell))
                with self.after_saving("the held-out rows were not scored"):
                    self.holdout_scores = score_holdout(estimator, data, deadline.seconds_left)
        return estimator.set_params(client=self.settings["scheduler"], progress=False)

    def _work(self, estimator: Any) -> object:
        """What tells this job from another: its options and sources, its encoding, and what it chose."""
        names = [name for name, option in OPTIONS.items() if option.changes_answer]
        sources = [Folder(one) for one in locations_of(self.data) or ()]
        choices = estimator.kernel_, estimator.model_.fit.alphas.tolist(), estimator.encoding_.to_json()
        return type(self).__name__, [self.settings[name] for name in names], sources, choices

    def _estimator(self, target: Target | None = None) -> Any:
        return make_estimator(self.settings, target)

    def _link(self, data: TrainingSet, earlier: Any) -> Link | None:
        """The targets' link. If a base model has one, it is chosen again: new targets may lie past its bounds."""
        former = earlier and earlier.model_.link
        is_wanted = former if earlier else self.settings["encode"] == "rich"
        if not is_wanted or data.encoding.target.labels is not None:
            return None
        may_take_logs = not earlier or former.is_log.any()
        return choose_link(data.train.X, data.train.y, self.settings["random_state"], may_take_logs)

    def _train(self, estimator: Any, X: Encoded, data: TrainingSet, earlier: Any = None) -> Any:
        """Fit the estimator to the training rows X, and return the fitted one."""
        is_warm = self.settings["warm_start"] and hasattr(estimator, "warm_start") and suits(earlier, data)
        return estimator.fit(X, data.train.y, data.train.weights, **({"start": earlier} if is_warm else {}))

    def _calibrate(self, estimator: Any, test: Examples, deadline: Deadline) -> None:
        """Calibrate on the hold-out, unless the validation rows have done so and are far more, or time is up."""
        if estimator.n_calibration_ and deadline.seconds_left < 0:
            return
        if len(test.X) >= min(estimator.n_calibration_, MOST_ROWS // 2):
            with suppress(InputError):  # Scoring will name what is wrong with them, once the model is saved.
                estimator.calibrate(Encoded(test.X), test.y)

    def _pass_deadline(self, deadline: Deadline, estimator: Any) -> None:
        """Give the remaining time to an estimator that keeps the time itself."""

    def _with_base_model(self) -> tuple[Self, Any]:
        """A copy of the job with the settings that its base model supplies, and that model or `None`."""
        twin, earlier = copy(self), self._base_model or base_model_of(self.settings)
        twin.settings = inherited(self.settings, self._given, earlier) if earlier else self.settings
        return twin, earlier

    def plan(
        self, listener: Listener | None = None, announce: Announcer | None = None, **projection: Any
    ) -> Plan:
        """What `run` would do. It reads the data, and writes nothing that stays.

        `projection` takes the keywords of `KernelRidge.plan`.
        """
        with self._open_training_set(listener, announce) as (estimator, data, _):
            if projection and not isinstance(estimator, KernelRidge):
                raise InputError("A projection is made only for regression with the squared loss.")
            return estimator.plan(data.train.X, data.train.y, data.train.weights, **projection)

    def write_gram(self, listener: Listener | None = None, announce: Announcer | None = None) -> int:
        """Write the kernel matrix of the encoded rows to `out`, and return its number of rows."""
        if self.settings["out"] is None:
            raise InputError("Say where to write the Gram matrix, with --out.")
        self._require_free("gram-matrix")
        require_apart({"data": self.data, **self.settings})
        with self._open_training_set(listener, announce, needs_target=False) as (estimator, data, _):
            estimator.write_gram(data.train.X, self.settings["out"], overwrite=self.settings["overwrite"])
            return len(data.train.X)

    @contextmanager
    def _open_training_set(
        self,
        listener: Listener | None,
        announce: Announcer | None,
        deadline: Deadline | None = None,
        needs_target: bool = True,
    ) -> Iterator[tuple[Any, TrainingSet, Any]]:
        """Open the cluster, and read and encode the data. Yields the estimator, the data and any base model."""
        deadline, (job, earlier) = deadline or Deadline(self.settings["max_time"]), self._with_base_model()
        estimator, labels = job._estimator(), TAKES_LABELS[self.settings["loss"]]
        estimator.check_parameters()
        labels = True if labels is None and hasattr(earlier, "classes_") else labels
        with open_context(job.settings, listener, deadline) as (inputs, tell):
            data = inputs.training_set(
                self.data, labels, needs_target, self.takes_logs, earlier, self.kernels
            )
            if earlier and not self.renumbers_kernel and not suits(earlier, data):
                job.settings = renewed(
                    self.settings, self._given, earlier, data, client=inputs.client, progress=tell
                )
            estimator = job._estimator(data.encoding.target if needs_target else None)
            if hasattr(estimator, "std_method"):
                estimator.set_params(std_method=self.settings["std_method"])
            self._pass_deadline(deadline, estimator)
            for note in data.encoding.notes:
                (announce or logger.info)(note)
            try:
                yield estimator.set_params(client=inputs.client, progress=tell), data, earlier
            finally:
                # A cluster that was started for this job ends with it.
                estimator.set_params(client=self.settings["scheduler"], progress=False)

    def _require_free(self, format_name: str) -> None:
        out = Folder(self.settings["out"], self.settings["storage_options"])
        require_new(out, self.settings["overwrite"])
        require_replaceable(out, format_name)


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
