"""The speed targets, each as a ratio within this run."""

from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks import cases, yardsticks
from benchmarks.bench import Bench, add_only_option, fastest, ratio, select
from benchmarks.cases import Case
from benchmarks.processes import Record
from benchmarks.suites.peers import add_peer_options, check_cold_starts, run_peers
from benchmarks.trials import Trial


class Reference(NamedTuple):
    file: str
    gamma: float
    alpha: float
    error: float  # Of an exact float64 solve.
    tol: float = 1e-6
    memory_limit: str | None = None


REFERENCES = {
    "protein-20k": Reference("protein-20k", 1, 0.1, 0.5995),
    "protein": Reference("protein", 1, 0.1, 0.5749),
    "california": Reference("california", 0.5, 0.1, 0.4633),
    "california-stiff": Reference("california", 0.1, 1e-4, 0.7371),
    "flights-100k": Reference("flights-100k", 0.05, 0.1, 0.3281),
    "flights": Reference("flights", 0.05, 0.1, 0.3238, memory_limit="2GB"),
    "fashion": Reference("fashion", 0.01, 0.1, 0.098, tol=1e-3),
}
HEADLINE_CASES = ("protein-20k", "california")
# The case, kernel, gamma and alpha, and the aim in times the speed of the first release.
ROUGH = [
    ("protein-20k", "rbf", 1, 0.1, 1.3),
    ("protein-20k", "rbf", 1, 0.01, 1.5),
    ("protein-20k", "abel", 0.5, 0.01, 2),
    ("protein-20k", "matern", 0.5, 0.01, 2),
    ("protein", "abel", 0.3, 1e-4, 4),
]
OTHER_KERNELS = ("laplacian", "abel", "matern", "poly")


class MissingCase(Exception):
    """A case's file is not among those given."""


def add_options(parser: ArgumentParser) -> None:
    add_row_options(parser)
    add_only_option(parser, ROWS)
    add_peer_options(parser)


def add_row_options(parser: ArgumentParser) -> None:
    parser.add_argument("--cases", type=Path, metavar="DIR", help="holds NAME.npz for each real case")
    parser.add_argument(
        "--release",
        type=Path,
        metavar="DIR",
        help="compare with this checkout of bigkrr, in place of the peers",
    )


def run(bench: Bench, options: Namespace) -> None:
    # The planner's rows compare choices within one release.
    rows = {name: row for name, row in ROWS.items() if not (options.release and name.startswith("planner-"))}
    run_rows(bench, options, rows)


def run_rows(bench: Bench, options: Namespace, rows: dict[str, Callable[[Bench, Namespace], None]]) -> None:
    for name in select(rows, options.only):
        try:
            rows[name](bench, options)
        except MissingCase as missing:
            bench.add({"contender": "bigkrr", "case": name}, {"status": "skipped", "why": str(missing)})


def real_trial(bench: Bench, options: Namespace, name: str) -> Trial:
    reference, rows = REFERENCES[name], bench.by_size(400, 8_000, None)
    parameters = {"gamma": reference.gamma, "alpha": reference.alpha, "tol": reference.tol}
    if options.cases and (path := options.cases / f"{reference.file}.npz").exists():
        case = cases.from_file(path, rows, **parameters)
    elif name.startswith("flights"):
        case = cases.flights(bench.scratch, rows or (None if name == "flights" else 100_000), **parameters)
    else:
        raise MissingCase(f"--cases has no {reference.file}.npz")
    limit = {"memory_limit": reference.memory_limit} if reference.memory_limit else {}
    return Trial("bigkrr", replace(case, name=name), limit)


def check_answer(bench: Bench, record: Record, title: str) -> None:
    """A sampled residual is an estimate, and gets a margin. The reference errors are those of whole cases."""
    margin = 2 if "sample" in record.get("residual_of", "") else 1
    bench.check(f"{title}: true residual", record.get("residual"), most=margin * record["tol"])
    if bench.size == "full" and record["kernel"] == "rbf" and record["case"] in REFERENCES:
        error, digit = REFERENCES[record["case"]].error, 1e-3 if "misclassified" in record else 1e-4
        found = record.get("misclassified", record.get("test_rmse"))
        bench.check(f"{title}: test error", found, error - digit, error + digit)


def check_peak(bench: Bench, record: Record, title: str, limit: float) -> None:
    peaks = [record[key] / 1e9 for key in ("peak_bytes", "predict_peak_bytes") if record.get(key)]
    bench.check(f"{title}: peak GB", max(peaks, default=None), most=limit)


def check_forecast(bench: Bench, record: Record, title: str) -> None:
    bench.check(f"{title}: planned / taken", ratio(record, record, "predicted_seconds", "seconds"), 0.5, 2)


def one_sweep(bench: Bench, case: Case) -> Record:
    return bench.once(Trial("bigkrr", case, label="one float64 sweep", timer=yardsticks.sweep))


def _ours(bench: Bench, trial: Trial, title: str) -> Record:
    record = bench.once(trial)
    check_answer(bench, record, title)
    check_forecast(bench, record, title)
    return record


def _headline(name: str, bench: Bench, options: Namespace) -> None:
    trial = real_trial(bench, options, name)
    ours, theirs = _ours(bench, trial, name), run_peers(bench, trial.case, options.peers)
    best = fastest(theirs)
    bench.check(f"{name}: fastest peer ({best.get('contender')}) / bigkrr", ratio(best, ours), least=10)
    reference = next((peer for peer in theirs if peer["contender"] == "scikit-learn"), {})
    bench.check(f"{name}: scikit-learn / bigkrr, time", ratio(reference, ours))
    bench.check(f"{name}: scikit-learn / bigkrr, memory", ratio(reference, ours, "peak_bytes"), least=10)


def _cold(bench: Bench, options: Namespace) -> None:
    trial = real_trial(bench, options, "protein-20k")
    check_cold_starts(bench, trial, fastest(run_peers(bench, trial.case, options.peers)))


def with_kernel(name: str, kernel: str, bench: Bench, options: Namespace) -> Trial:
    case = real_trial(bench, options, name).case
    return Trial("bigkrr", replace(case, kernel=kernel, gamma=1 / case.p if kernel == "poly" else case.gamma))


def _other_kernel(name: str, kernel: str, bench: Bench, options: Namespace) -> None:
    trial, title = with_kernel(name, kernel, bench, options), f"{name}, {kernel}"
    ours = _ours(bench, trial, title)
    dense = run_peers(bench, trial.case, ["dense-blocked" if "dense-blocked" in options.peers else "dense"])
    bench.check(f"{title}: dense solve / bigkrr", ratio(fastest(dense), ours), least=3)


def _rough(name: str, changes: dict[str, Any], speed: float, bench: Bench, options: Namespace) -> None:
    case = real_trial(bench, options, name).case
    title = f"{name}, {changes['kernel']}, alpha {changes['alpha']:g}"
    ours = _ours(bench, Trial("bigkrr", replace(case, name=title, **changes), checked_rows=2000), title)
    if options.release:
        bench.check(f"{title}: the release / bigkrr", ours.get("speed_over_release"), least=speed)


def _stiff(bench: Bench, options: Namespace) -> None:
    _ours(bench, real_trial(bench, options, "california-stiff"), "california-stiff")


def _sweep(bench: Bench, options: Namespace) -> None:
    case = cases.waves(bench.by_size(400, 20_480, 40_960))
    theirs = bench.once(Trial("NumPy", case, label="one float64 sweep", timer=yardsticks.numpy_sweep))
    bench.check("sweep: NumPy on 2048² tiles / bigkrr", ratio(theirs, one_sweep(bench, case)), least=4)


def _protein(bench: Bench, options: Namespace) -> None:
    whole = _ours(bench, real_trial(bench, options, "protein"), "protein")
    part = bench.once(real_trial(bench, options, "protein-20k"))
    bench.check("protein / protein-20k", ratio(whole, part), most=4.5)


def _flights(bench: Bench, options: Namespace) -> None:
    trial = real_trial(bench, options, "flights")
    ours = _ours(bench, trial, "flights")
    bench.check("flights: time in float64 sweeps", ratio(ours, one_sweep(bench, trial.case)), most=8)
    check_peak(bench, ours, "flights", 2)


def _fashion(bench: Bench, options: Namespace) -> None:
    trial = real_trial(bench, options, "fashion")
    ours = _ours(bench, trial, "fashion")
    upper = bench.once(Trial("NumPy", trial.case, label="upper half of XXᵀ", timer=yardsticks.upper_product))
    times = ratio(ours, upper)
    bench.check("fashion: bigkrr / upper triangle of XXᵀ", times, most=4)


def _primal_trial(bench: Bench, options: Namespace) -> Trial:
    return Trial("bigkrr", cases.linear(bench.by_size(2_000, 400_000, 2_000_000), 100), repeats=3)


def _primal(bench: Bench, options: Namespace) -> None:
    trial = _primal_trial(bench, options)
    ours = _ours(bench, trial, "primal")
    bench.check(
        "primal: bigkrr / Ridge", ratio(ours, bench.once(replace(trial, contender="Ridge"))), most=1.25
    )
    bench.check("primal: dask-ml / bigkrr", ratio(bench.once(Trial("dask-ml", trial.case)), ours), least=5)


def _small_trial(bench: Bench, options: Namespace, p: int = 100, kernel: str = "rbf") -> Trial:
    return Trial("bigkrr", cases.linear(500, p, kernel=kernel, alpha=1.0), repeats=bench.by_size(1, 9, 9))


def _small(bench: Bench, options: Namespace) -> None:
    widths = bench.by_size([10], [10, 2_000], [10, 100, 500, 2_000])
    trials = [_small_trial(bench, options, p, kernel) for kernel in ("rbf", "linear") for p in widths]
    theirs = bench.series([replace(trial, contender="scikit-learn") for trial in trials])
    for ours, peer in zip(bench.series(trials), theirs, strict=True):
        title = f"500 × {ours['p']:,}, {ours['kernel']}"
        bench.check(f"{title}: bigkrr / scikit-learn", ratio(ours, peer), most=3)


def _two_workers(bench: Bench, options: Namespace) -> None:
    trial = replace(real_trial(bench, options, "flights-100k"), repeats=3)
    one, two = bench.once(trial, workers=1), bench.once(trial, workers=2)
    check_answer(bench, two, "flights-100k, two workers")
    check_forecast(bench, two, "flights-100k, two workers")
    bench.check("flights-100k: one worker / two", ratio(one, two), least=1.7)
    plain = Trial("Dask", trial.case, label="plain tasks", timer=yardsticks.plain_tasks)
    bench.check("plain tasks: one worker / two", ratio(*(bench.once(plain, workers=n) for n in (1, 2))))


def _planner(name: str, make: Callable[[Bench, Namespace], Trial], bench: Bench, options: Namespace) -> None:
    """A forced choice is stopped once it has lost."""
    trial = make(bench, options)
    auto = bench.once(trial)
    if auto["status"] != "ok":
        return
    forced = [
        replace(
            trial,
            options=trial.options | choice,
            label=", ".join(f"{key}={value}" for key, value in choice.items()),
            checked_rows=200,
            patience=max(auto["seconds"], 0.5),
        )
        for choice in _other_choices(auto)
    ]
    best = fastest([auto, *bench.series(forced)])
    bench.check(f"planner, {name}: auto / best ({best['label'] or 'auto'})", ratio(auto, best), most=1.3)
    check_forecast(bench, auto, f"planner, {name}")


def _other_choices(auto: Record) -> list[dict[str, Any]]:
    plan, rank = auto["plan"], auto["report"]["rank"]
    if plan["route"] == "primal":
        return [{"route": "dual"}]
    if plan["solver"] == "direct":
        return [{"solver": "cg"}]
    return [
        {"gram": "recompute" if plan["gram"] == "zarr" else "zarr"},
        {"precision": "float64" if plan["precision"] == "mixed" else "mixed"},
        {"rank": rank // 2},
        {"rank": min(max(2 * rank, 256), auto["n"])},
        *[{"solver": "direct"}] * (auto["n"] <= 12_000),  # A factorisation cannot be stopped.
    ]


PLANNED: dict[str, Callable[[Bench, Namespace], Trial]] = {
    **{name: partial(real_trial, name=name) for name in REFERENCES},
    **{kernel: partial(with_kernel, "protein-20k", kernel) for kernel in OTHER_KERNELS},
    "primal": _primal_trial,
    "small": _small_trial,
}
ROWS: dict[str, Callable[[Bench, Namespace], None]] = {
    **{name: partial(_headline, name) for name in HEADLINE_CASES},
    "cold": _cold,
    **{
        f"kernel-{kernel}-{name}": partial(_other_kernel, name, kernel)
        for name in HEADLINE_CASES
        for kernel in OTHER_KERNELS
    },
    **{
        f"rough-{kernel}-{alpha:g}": partial(
            _rough, name, {"kernel": kernel, "gamma": gamma, "alpha": alpha}, speed
        )
        for name, kernel, gamma, alpha, speed in ROUGH
    },
    "california-stiff": _stiff,
    "sweep": _sweep,
    "protein": _protein,
    "flights": _flights,
    "fashion": _fashion,
    "primal": _primal,
    "small": _small,
    "two-workers": _two_workers,
    **{f"planner-{name}": partial(_planner, name, make) for name, make in PLANNED.items()},
}
