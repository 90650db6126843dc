"""A job that learns its kernel."""

from copy import copy
from typing import Any, NoReturn, Self

from bigkrr.data.encoding.encoding import Target
from bigkrr.data.tables.containers import is_frame
from bigkrr.data.tables.frames import as_frame
from bigkrr.data.training.training_set import TrainingSet
from bigkrr.errors import InputError
from bigkrr.estimators.auto import AutoKernelRidge, AutoKernelRidgeClassifier
from bigkrr.estimators.inputs import Encoded
from bigkrr.estimators.refreshing import require_refreshable
from bigkrr.jobs.choosing import (
    KERNELS_ON_SPHERE,
    is_model,
    kernel_parameter,
    make_estimator,
    shared_parameters,
)
from bigkrr.jobs.inputs import Deadline
from bigkrr.jobs.job import Announcer, Job
from bigkrr.jobs.job_files import PLOT
from bigkrr.jobs.options import AUTO_OPTIONS, LEARNT_OPTIONS, OPTIONS
from bigkrr.jobs.plots import plot_columns
from bigkrr.jobs.results import learning_of
from bigkrr.model.link import Link
from bigkrr.progress import Listener, logger
from bigkrr.storage.folder import Location

KEPT_OPTIONS = "split", "class_weight"
SAVING_SHARE, SCORING_SHARE, TRIAL_SHARE = 0.03, 0.07, 0.4  # Of `max_time`.


class AutoJob(Job):
    """All that `bigkrr auto` does. `kernel` may list the kernels to choose from."""

    command = "auto"
    takes_logs = False  # Its kernel sees a long-tailed column both ways.
    renumbers_kernel = True

    def __init__(self, data: Any = None, *, plot: Location | None = None, **options: Any) -> None:
        for name in LEARNT_OPTIONS:
            if options.get(name) is not None and str(options[name]) != "squared":
                raise InputError(
                    f"{OPTIONS[name].flag} does not apply where the kernel is learnt. Give it to fit."
                )
        own = {name: option.read(options.pop(name, None)) for name, option in AUTO_OPTIONS.items()}
        self.kernels = own["kernel"] or list(KERNELS_ON_SPHERE if options.get("lat_lon") else ())
        if own["kernel"] and options.get("warm_start") is not None:
            raise InputError("--warm-start keeps its own model's kernel. Leave out --kernel, or learn anew.")
        if any(map(is_model, self.kernels)):
            raise InputError("A model's kernel has been learnt already. Give it to --warm-start, or to fit.")
        super().__init__(data, **options, encode=own["encode"], kernel=next(iter(self.kernels), None))
        self.settings["plot"] = PLOT.read(plot)

    def result_of(self, model: Any) -> dict[str, Any]:
        return super().result_of(model) | learning_of(model)

    def _plot(self, path: str, model: Any) -> None:
        plot_columns(path, model)

    def plan(self, *arguments: Any, **keywords: Any) -> NoReturn:
        raise InputError("Learning a kernel has no single plan. Bound it with max_time.")

    def _fit(self, listener: Listener | None, announce: Announcer | None) -> Any:
        """Fit as a `Job` does. A forecast needs the newest rows, so a hold-out in time is scored by its own run."""
        settings, seconds = self.settings, self.settings["max_time"]
        if not settings["holdout"] or self._with_base_model()[0].settings["split"] != "time":
            return super()._fit(listener, announce)
        deadline, trial = Deadline(seconds), copy(self)
        if is_frame(self.data):  # It may be a stream, which can be read only once.
            trial.data = self.data = as_frame(self.data)
        trial.settings = settings | {"out": None, "max_time": seconds and TRIAL_SHARE * seconds}
        Job._fit(trial, listener, lambda note: None)
        (announce or logger.info)("The hold-out is scored by a run without it. The model has all the rows.")
        left = seconds and max(deadline.seconds_left, (1 - TRIAL_SHARE) * seconds / 2)
        self.settings = settings | {"holdout": None, "max_time": left}
        try:
            model = super()._fit(listener, announce)
        finally:
            self.settings = settings
        self.holdout_scores = trial.holdout_scores
        return model

    def _estimator(self, target: Target | None = None) -> Any:
        settings = self.settings
        make_estimator(settings, target)  # For its checks of the options.
        kernels = [kernel_parameter(one, settings) for one in self.kernels if one != "auto"]
        parameters = shared_parameters(settings)
        parameters.update(kernel=kernels or "auto", split=settings["split"])
        del parameters["alpha"], parameters["gamma"]
        if target is None or target.labels is None:
            return AutoKernelRidge(**parameters)
        return AutoKernelRidgeClassifier(class_weight=settings["class_weight"], **parameters)

    def _with_base_model(self) -> tuple[Self, Any]:
        """A refresh also validates and weighs the rows as its base model did, unless flags say otherwise."""
        twin, earlier = super()._with_base_model()
        if earlier:
            require_refreshable(earlier)
            kept = [name for name in KEPT_OPTIONS if name not in self._given and hasattr(earlier, name)]
            twin.settings = twin.settings | {name: getattr(earlier, name) for name in kept}
            if earlier.route == "auto":  # The estimator keeps the route, and warns if it is approximate.
                twin.settings |= {name: self.settings[name] for name in ("route", "n_centres")}
        return twin, earlier

    def _pass_deadline(self, deadline: Deadline, estimator: Any) -> None:
        """Give the estimator the time that is left. From here on, there is always a model to return."""
        deadline.is_lifted, share = True, SAVING_SHARE + SCORING_SHARE * bool(self.settings["holdout"])
        if seconds := self.settings["max_time"]:
            estimator.set_params(max_time=max(deadline.seconds_left - share * seconds, 1e-3))

    def _link(self, data: TrainingSet, earlier: Any) -> Link | None:
        """No link is given: the estimator chooses one by validation."""
        return None

    def _train(self, estimator: Any, X: Encoded, data: TrainingSet, earlier: Any = None) -> Any:
        train = data.train
        groups = None if train.groups is None else train.groups.read()[:, 0]
        return estimator.fit(X, train.y, train.weights, groups, earlier).set_params(
            max_time=self.settings["max_time"]
        )
