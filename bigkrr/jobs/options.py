"""The options of a job, stated once: `Job` takes them as keys, and the command line as flags.

This module imports nothing numerical, so that `bigkrr fit --help` answers at once.
"""

import json
import os
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from numbers import Integral, Real
from typing import Any, Literal

from bigkrr.errors import InputError, suggest
from bigkrr.routes import ROUTES
from bigkrr.runtime.waiting import parse_seconds

Group = Literal["columns", "reading", "rows", "model", "route", "solving", "resources", "output"]


@dataclass(frozen=True)
class Kind:
    """A type of value. `convert` takes it as Python or as typed on a command line, or raises `ValueError`."""

    expected: str
    metavar: str
    convert: Callable[[Any], Any]
    repeats: bool = False


@dataclass(frozen=True)
class Option:
    name: str
    group: Group
    kind: Kind
    help: str
    default: Any = None
    sets_accuracy: bool = False  # Whether this way of solving changes the model, and not only the time taken.

    @property
    def changes_answer(self) -> bool:
        return self.sets_accuracy or self.group in ("columns", "reading", "rows", "model")

    @property
    def flag(self) -> str:
        return f"--{self.name.replace('_', '-')}"

    def read(self, value: Any) -> Any:
        try:
            return self.default if value is None else self.kind.convert(value)
        except (ValueError, TypeError):
            shown = "" if self.name == "storage_options" else f", not {value!r}"  # Those may hold secrets.
            raise InputError(f"{self.flag} must be {self.kind.expected}{shown}.") from None


def _checked(value: Any, is_valid: object) -> Any:
    if not is_valid:
        raise ValueError(value)
    return value


def _number(value: Any) -> float:
    return float(_checked(value, isinstance(value, str | Real) and not isinstance(value, bool)))


def _whole(least: int) -> Kind:
    def convert(value: Any) -> int:
        whole = int(_checked(value, isinstance(value, str | Integral) and not isinstance(value, bool)))
        return _checked(whole, whole >= least)

    return Kind(f"a whole number of at least {least}", "N", convert)


def _entries(value: Any) -> list[Any]:
    return list(value) if isinstance(value, Collection) and not isinstance(value, str | Mapping) else [value]


def _numbers(value: Any) -> float | list[float]:
    parts = [part for one in _entries(value) for part in (one.split(",") if isinstance(one, str) else [one])]
    return _number(parts[0]) if len(parts) == 1 else list(map(_number, _checked(parts, parts)))


def _gamma(value: Any) -> Any:
    if isinstance(value, str) and "=" in value:
        # A name may hold commas and equals signs itself.
        pairs = [
            re.split(r"=(?=[^=]*$)", one) for one in re.findall(r"(.+?=\s*[\d.][\d.eE+-]*)\s*(?:,|$)", value)
        ]
        _checked(value, re.search(r"=\s*[\d.][\d.eE+-]*\s*,?$", value))
        value = {name.strip(): number for name, number in pairs}
        _checked(value, len(value) == len(pairs))
    if isinstance(value, Mapping):
        return {name: _number(number) for name, number in _checked(value, value).items()}
    return "median" if str(value).lower() == "median" else _numbers(value)


def names_a_model(kernel: str) -> bool:
    """Whether `--kernel` is a model's path. No kernel's name has a dot or a slash."""
    return bool(re.search(r"[./\\]", kernel))


def _name(value: Any) -> str:
    return str(_checked(value, isinstance(value, str | Integral) and not isinstance(value, bool)))


def _cell(value: Any) -> str:
    return str(_checked(value, isinstance(value, str | Real) and not isinstance(value, bool)))


def _two_names(value: Any) -> list[str]:
    names = [_name(one).strip() for one in (value.split(",") if isinstance(value, str) else _entries(value))]
    return _checked(names, len(names) == len(set(names) - {""}) == 2)


def _path(value: Any) -> str:
    return _checked(os.fspath(value), os.fspath(value))


def _mapping(value: Any) -> dict[str, Any]:
    value = json.loads(value) if isinstance(value, str) else value
    return dict(_checked(value, isinstance(value, Mapping)))


def _one_of(*choices: str) -> Kind:
    expected = f"one of {', '.join(map(json.dumps, choices))}"
    return Kind(expected, f"[{'|'.join(choices)}]", lambda value: choices[choices.index(str(value).lower())])


def _list_of(kind: Kind, plural: str, may_be_empty: bool = False) -> Kind:
    def convert(value: Any) -> list[Any]:
        # The commas of name=value pairs are within one entry.
        parts = [
            part
            for one in _entries(value)
            for part in (one.split(",") if isinstance(one, str) and "=" not in one else [one])
        ]
        parts = _checked(parts, parts or may_be_empty)
        return [kind.convert(part.strip() if isinstance(part, str) else part) for part in parts]

    return Kind(f"one or more {plural}", "LIST", convert, repeats=True)


def _folds(value: Any) -> int | float:
    number = _number(value)
    return number if 0 < number < 1 else int(_checked(number, number >= 2 and number.is_integer()))


def _passed_on(metavar: str) -> Kind:
    """The kind of a value that is passed on unchecked, since the estimator or Dask checks it."""
    return Kind("", metavar, lambda value: value)


SWITCH = Kind("true or false", "", lambda value: _checked(value, isinstance(value, bool)))  # --x and --no-x
FLAG = Kind(SWITCH.expected, "--", SWITCH.convert)  # Only --x
TEXT = Kind("text", "TEXT", lambda value: _checked(value, isinstance(value, str)))
PATH = Kind("a path or a URL", "PATH", _path)
NUMBER = Kind("a number", "NUMBER", _number)
NUMBERS = Kind("a number, or one for each target", "NUMBER", _numbers, repeats=True)
NAMES = Kind(
    "one or more column names", "COLUMN", lambda value: list(map(_name, _entries(value))), repeats=True
)
VALUES = _list_of(Kind("", "", _cell), "numbers or words", may_be_empty=True)
LAT_LON = Kind("two columns, the latitude and then the longitude", "LAT,LON", _two_names)
MAPPING = Kind('a JSON object such as {"key": 1}', "JSON", _mapping)
GAMMA = Kind('a number, "median", or name=number for each column', "NUMBER|median|NAME=NUMBER,…", _gamma)
FRACTION = Kind(
    "above 0 and below 1", "FRACTION", lambda value: _checked(_number(value), 0 < _number(value) < 1)
)
DURATION = Kind(
    'seconds, or a time such as "10m" or "2h"', "TIME", lambda value: parse_seconds(value, "a time")
)
KERNEL = Kind(
    "a kernel",
    "NAME",
    lambda value: value.lower() if isinstance(value, str) and not names_a_model(value) else value,
)
MODEL = Kind(
    "a model, or its path", "MODEL", lambda value: value if hasattr(value, "predict") else _path(value)
)
SIZE = _passed_on("SIZE")
FOLDS = Kind("two or more folds, or a fraction such as 0.2", "N|FRACTION", _folds)

# fmt: off
OPTIONS = {option.name: option for option in (
    Option("target", "columns", NAMES, "The column to predict. Repeat it for several.", ()),
    Option("y", "columns", _passed_on("PATH"), "A file with the targets, where DATA is an array."),
    Option("features", "columns", NAMES, "Use only these columns, beside --lat-lon and a cube's coordinates. "
           "Repeat it, or list them with commas.", ()),
    Option("drop", "columns", NAMES, "Leave these columns out.", ()),
    Option("categorical", "columns", NAMES, "Take these as categories, even if they hold numbers.", ()),
    Option("lat_lon", "columns", LAT_LON, "Fit on the sphere, with these two columns in degrees, and distances in km. "
           "Other columns are features only if --features names them."),
    Option("weight", "columns", _passed_on("COLUMN"), "Row weights: a column, an array member or a file."),
    Option("missing", "columns", _one_of("mean", "drop", "error"), "What to do with empty cells.", "mean"),
    Option("spellings", "columns", _one_of("auto", "merge", "keep"), "Whether levels such as Oslo and oslo are one. "
           "auto keeps apart those that the target tells apart.", "auto"),
    Option("standardize", "columns", SWITCH, "Give numeric columns mean 0 and variance 1.", True),
    Option("encode", "columns", _one_of("basic", "rich"), "rich adds whether a cell is empty, and the hour, "
           "weekday and season; and takes logarithms of long tails.", "basic"),

    Option("delimiter", "reading", TEXT, 'The character between cells, or "tab" or "space".'),
    Option("decimal", "reading", _one_of(".", ","), "The decimal mark."),
    Option("thousands", "reading", TEXT, "The mark between thousands."),
    Option("date_order", "reading", _one_of("dmy", "mdy", "ymd"), "How to read a date such as 01/02/03."),
    Option("skip_rows", "reading", _whole(0), "Lines to skip above the header."),
    Option("encoding", "reading", TEXT, "The text encoding, if it is not UTF-8."),
    Option("no_header", "reading", FLAG, "The first row is data: name columns column0, column1, ...", False),
    Option("na_values", "reading", VALUES, "Cells that stand for an empty one, such as -9999,n.d.", ()),
    Option("real_values", "reading", VALUES, "Cells that only look as if they did, such as 9999,NA.", ()),

    Option("holdout", "rows", FRACTION, "Keep this part of the rows out of the fit, and score on it."),
    Option("split", "rows", _one_of("shuffled", "ordered", "time", "blocks"), "Hold out random rows, the last, or "
           "blocks of a map. Folds are random rows, runs of rows, rows after all those trained on, or blocks.",
           "shuffled"),
    Option("groups", "rows", _passed_on("COLUMN"), "Rows that agree in this column are held out together. "
           "It is no feature."),
    Option("max_rows", "rows", _whole(1), "Fit on a random sample of at most so many rows."),
    Option("random_state", "rows", _whole(0), "The seed of every random choice.", 0),

    Option("loss", "model", _one_of("squared", "huber", "logistic"), "With squared, a text target means "
           "classification; logistic takes any target as classes.", "squared"),
    Option("delta", "model", NUMBER, "Where the Huber loss turns linear, in the target's units."),
    Option("class_weight", "model", _one_of("balanced"), "Give every class the same total weight."),
    Option("alpha", "model", NUMBERS, "The ridge penalty. Repeat it for one per target.", 0.1),
    Option("kernel", "model", KERNEL, "linear, poly, rbf, abel, laplacian, matern, sigmoid, cosine, chi2, "
           "additive_chi2, rational_quadratic, periodic, tanimoto or precomputed; "
           "or the path of a model, for its kernel, encoding and alpha.", "rbf"),
    Option("gamma", "model", GAMMA, "The kernel's scale, or one for each column by name; median takes it from "
           "the data.", "median"),
    Option("degree", "model", NUMBER, "The polynomial's degree.", 3),
    Option("coef0", "model", NUMBER, "The constant in the polynomial and sigmoid kernels.", 1),
    Option("kernel_params", "model", MAPPING, 'Further kernel parameters, such as {"nu": 2.5}.'),
    Option("intercept", "model", SWITCH, "Fit an unpenalised intercept.", True),

    Option("route", "route", _one_of("auto", *ROUTES), "Solve exactly for features or for "
           "rows; or approximately, on a few centres or region by region. With fit, auto is always exact.", "auto",
           sets_accuracy=True),
    Option("max_distance", "route", NUMBER, "With --route centres: how far the fitted values may be from the "
           "exact ones, as a share of the target's standard deviation.", 0.01, sets_accuracy=True),
    Option("n_centres", "route", _whole(1), "With --route centres: so many, whatever the distance.",
           sets_accuracy=True),
    Option("region_size", "route", _whole(2), "With --route regions: the rows in one local solve, with its halo.",
           1000, sets_accuracy=True),

    Option("solver", "solving", _one_of("auto", "direct", "cg", "minres"), "On the dual route.", "auto"),
    Option("gram", "solving", _one_of("auto", "zarr", "recompute", "tree"), "Store the Gram tiles, recompute them, "
           "or use a tree, which serves one to three columns.", "auto"),
    Option("preconditioner", "solving", _one_of("auto", "low_rank", "vecchia", "combined"), "A low-rank factor "
           "suits smooth kernels, and each row's neighbours rough ones.", "auto"),
    Option("precision", "solving", _one_of("auto", "mixed", "float64"), "Of the sweeps only.", "auto"),
    Option("tol", "solving", NUMBER, "The true relative residual to reach.", 1e-6, sets_accuracy=True),
    Option("max_iter", "solving", _whole(1), "The most iterations."),
    Option("tile_size", "solving", _whole(1), "Rows in a Gram tile."),
    Option("rank", "solving", _whole(0), "The preconditioner's rank."),
    Option("workdir", "solving", PATH, "Keep tiles and checkpoints here, and resume from them."),
    Option("std_method", "solving", _one_of("auto", "exact", "nearest"), "For deviations on the dual route: nearest "
           "is far quicker, and an upper bound. auto is exact, but for intervals from many rows.", "auto"),
    Option("warm_start", "solving", MODEL, "Start from this earlier model, and keep its encoding, kernel and alpha."),
    Option("max_time", "solving", DURATION, "Checkpoint and stop after this long, such as 90, 10m or 2h."),

    Option("memory_limit", "resources", SIZE, "For each process, such as 2GB."),
    Option("disk_limit", "resources", SIZE, "For each process, such as 50GB."),
    Option("workers", "resources", _whole(1), "Start a local cluster of so many processes."),
    Option("scheduler", "resources", _passed_on("ADDRESS"), "Join the Dask cluster at this address."),
    Option("scheduler_file", "resources", PATH, "Join the Dask cluster that this file describes."),
    Option("storage_options", "resources", MAPPING, "fsspec's options for every URL given."),
    Option("progress", "resources", SWITCH, "Show progress on standard error.", False),

    Option("out", "output", PATH, "Where to write the result."),
    Option("overwrite", "output", FLAG, "Replace an earlier result at --out.", False),
)}

# A search takes these too, the first three in place of those above.
SEARCH_OPTIONS = {option.name: option for option in (
    Option("alpha", "model", _list_of(NUMBER, "numbers"), "The penalties to try, with commas."),
    Option("gamma", "model", _list_of(GAMMA, 'numbers or "median"'), "The gammas to try, with commas."),
    Option("kernel", "model", _list_of(KERNEL, "kernels"), "The kernels to try, with commas.",
           ("rbf", "abel", "laplacian")),
    Option("cv", "rows", FOLDS, "The number of folds, or the part of the rows to validate on.", 5),
    Option("scoring", "model", TEXT, "correlation, or a scikit-learn scorer's name, in place of r2."),
    Option("alpha_per_target", "model", FLAG, "Choose alpha for each target alone.", False),
    Option("min_alpha", "model", NUMBER, "How low the search for alpha may go, while that still helps.", 1e-12),
)}

# Learning a kernel takes these in place of those above, and none of `LEARNT_OPTIONS`.
AUTO_OPTIONS = {option.name: option for option in (
    Option("kernel", "model", _list_of(KERNEL, "kernels"), "The kernels to choose from, with commas. By default "
           "matern, abel, rbf, and a sum of laplacian and matern."),
    replace(OPTIONS["encode"], default="rich"),
)}
# fmt: on
PLOT = Option("plot", "output", PATH, "Where to draw what was found.")
LOSS_OPTIONS = ("loss", "delta", "class_weight")
LEARNT_OPTIONS = ("alpha", "gamma", "loss", "delta")
KERNELS_ON_SPHERE = ("abel", "matern", "rbf")  # Those that a search tries with `lat_lon`.

JobSettings = dict[str, Any]


def read_settings(given: Mapping[str, Any]) -> JobSettings:
    """A value for every option: those given, checked, and the defaults."""
    values = dict(given)
    if "client" in values:  # As the estimators call it.
        values["scheduler"] = values.pop("client") or values.get("scheduler")
    for name in given:
        if (
            (switch := OPTIONS.get(name.removeprefix("no_")))
            and switch.kind is SWITCH
            and name != switch.name
        ):
            values[switch.name] = not switch.read(values.pop(name))
    for name in values.keys() - OPTIONS.keys():
        raise InputError(f'A job has no option "{name}". {suggest(name, OPTIONS)}')
    return {name: option.read(values.get(name)) for name, option in OPTIONS.items()}


def in_groups(*groups: Group) -> list[str]:
    return [name for name, option in OPTIONS.items() if option.group in groups]
