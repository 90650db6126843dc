"""A job that learns its kernel."""

from typing import Any, NoReturn

from bigkrr.data.encoding.encoding import Target
from bigkrr.data.tables.containers import is_frame
from bigkrr.data.tables.frames import as_frame
from bigkrr.errors import InputError
from bigkrr.estimators.auto import AutoKernelRidge, AutoKernelRidgeClassifier, learning_of
from bigkrr.estimators.inputs import Encoded
from bigkrr.jobs.base_models import is_model
from bigkrr.jobs.estimator_choice import kernel_parameter, make_estimator, shared_parameters
from bigkrr.jobs.inputs import Deadline, training_groups
from bigkrr.jobs.job import Announcer, Job, Training
from bigkrr.jobs.options import AUTO_OPTIONS, KERNELS_ON_SPHERE, LEARNT_OPTIONS, OPTIONS, PLOT, JobSettings
from bigkrr.jobs.plots import plot_columns
from bigkrr.progress import Listener
from bigkrr.storage.folder import Location

SAVING_SHARE, SCORING_SHARE, TRIAL_SHARE = 0.03, 0.07, 0.4  # Of `max_time`.


class AutoJob(Job):
    """All that `bigkrr auto` does. `kernel` may list the kernels to choose from."""

    command = "auto"
    learns_kernel = True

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

    def plan(self, *arguments: Any, **keywords: Any) -> NoReturn:
        raise InputError("Learning a kernel has no single plan. Bound it with max_time.")

    def _fit(self, settings: JobSettings, base: Any, listener: Listener | None, announce: Announcer) -> Any:
        """Fit as a `Job` does. A forecast needs the newest rows, so a hold-out in time is scored by its own run."""
        if not settings["holdout"] or settings["split"] != "time":
            return super()._fit(settings, base, listener, announce)
        deadline = Deadline(seconds := settings["max_time"])
        if is_frame(self.data):  # It may be a stream, which can be read only once.
            self.data = as_frame(self.data)
        trial = settings | {"out": None, "max_time": seconds and TRIAL_SHARE * seconds}
        super()._fit(trial, base, listener, lambda note: None)
        scores = self.holdout_scores
        announce("The hold-out is scored by a run without it. The model has all the rows.")
        left = seconds and max(deadline.seconds_left, (1 - TRIAL_SHARE) * seconds / 2)
        model = super()._fit(settings | {"holdout": None, "max_time": left}, base, listener, announce)
        self.holdout_scores = scores
        return model

    def _estimator(self, settings: JobSettings, target: Target | None = None) -> Any:
        make_estimator(settings, target)  # For its checks of the options.
        kernels = [kernel_parameter(one, settings) for one in self.kernels if one != "auto"]
        parameters = shared_parameters(settings)
        parameters.update(kernel=kernels or "auto", split=settings["split"])
        del parameters["alpha"], parameters["gamma"]
        if target is None or target.labels is None:
            return AutoKernelRidge(**parameters)
        return AutoKernelRidgeClassifier(class_weight=settings["class_weight"], **parameters)

    def _train(self, training: Training, X: Encoded) -> Any:
        """Learn and fit in the time that is left, or refresh the base model."""
        settings, base, deadline, data, estimator = training
        deadline.is_lifted = True  # The estimator keeps the time itself, and always has a model to return.
        if seconds := settings["max_time"]:
            share = SAVING_SHARE + SCORING_SHARE * bool(settings["holdout"])
            estimator.set_params(max_time=max(deadline.seconds_left - share * seconds, 1e-3))
        estimator.fit(X, data.train.y, data.train.weights, training_groups(data), base)
        return estimator.set_params(max_time=self.settings["max_time"])

    def _plot(self, path: str, model: Any) -> None:
        plot_columns(path, model)
