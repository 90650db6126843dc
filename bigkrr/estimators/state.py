"""An estimator's parameters and fitted attributes as JSON, for a saved model."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from bigkrr.kernels.foreign import converted, is_process_kernel
from bigkrr.kernels.kernel import Kernel
from bigkrr.kernels.registry import is_builtin, kernel_from_json, kernel_to_json
from bigkrr.model.function import Fit

# These say where and how a fit ran, not what it found.
UNSAVED = ("client", "storage_options", "workdir", "progress", "preconditioner", "warm_start")


def describe(estimator: Any) -> dict[str, Any]:
    parameters = {
        name: value for name, value in estimator.get_params(deep=False).items() if name not in UNSAVED
    }
    names = getattr(estimator, "feature_names_in_", None)
    return {
        "class": next(
            kind.__name__ for kind in type(estimator).__mro__ if kind.__module__.startswith("bigkrr.")
        ),
        "parameters": {name: to_json(value) for name, value in parameters.items()},
        "target_is_vector": estimator._target_is_vector,
        "feature_names": None if names is None else names.tolist(),
        "encoding": None if estimator.encoding_ is None else estimator.encoding_.to_json(),
        "state": estimator._saved_state(),
    }


def restore(kind: Any, description: Mapping[str, Any], model: Fit) -> Any:
    estimator = kind(**{name: from_json(value) for name, value in description["parameters"].items()})
    estimator._adopt(model, None, description["target_is_vector"])
    if description["feature_names"] is not None:
        estimator.feature_names_in_ = np.array(description["feature_names"], object)
    if description["encoding"] is not None:
        from bigkrr.data.encoding import encoding_from_json

        estimator.encoding_ = encoding_from_json(description["encoding"])
    estimator._restore_state(description["state"])
    return estimator


def to_json(value: Any) -> Any:
    """A parameter. Any other object, such as a random generator or a splitter, has done its work: it is dropped."""
    value = converted(value, 1) or value if is_process_kernel(value) else value
    if isinstance(value, Kernel):
        return {"kernel": kernel_to_json(value)} if is_builtin(value) else None
    if isinstance(value, Mapping):
        return {"items": [[to_json(key), to_json(item)] for key, item in value.items()]}
    if isinstance(value, list | tuple):
        return [to_json(item) for item in value]
    if hasattr(value, "tolist"):
        return to_json(value.tolist())
    return value if isinstance(value, str | int | float) else None


def from_json(value: Any) -> Any:
    if isinstance(value, list):
        return [from_json(item) for item in value]
    if not isinstance(value, dict):
        return value
    if "kernel" in value:
        return kernel_from_json(value["kernel"])
    return {key: from_json(item) for key, item in value["items"]}
