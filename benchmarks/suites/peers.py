"""bigkrr beside the exact peers, on one case."""

import statistics
import subprocess
import sys
import timeit
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks import cases
from benchmarks.bench import Bench, fastest, ratio
from benchmarks.oracle import KERNELS
from benchmarks.processes import Record
from benchmarks.rivals import EXACT_PEERS
from benchmarks.trials import Trial


def add_options(parser: ArgumentParser) -> None:
    add_case_options(parser)
    parser.add_argument("--kernel", choices=KERNELS, default="rbf")
    parser.add_argument("--tol", type=float, default=1e-6)
    parser.add_argument("--memory-limit", help="for bigkrr, such as 2GB")
    add_peer_options(parser)
    parser.add_argument("--no-cold", action="store_true", help="leave out the two cold starts")


def add_case_options(parser: ArgumentParser) -> None:
    parser.add_argument("--case", type=Path, metavar="FILE.npz", help="holds X, y, X_test and y_test")
    parser.add_argument("--gamma", type=float, default=0.05)
    parser.add_argument("--alpha", type=float, default=0.1)


def add_peer_options(parser: ArgumentParser) -> None:
    choices = (*EXACT_PEERS, "dense-blocked")
    parser.add_argument("--peers", nargs="*", choices=choices, default=EXACT_PEERS, help="by default, three")


def run(bench: Bench, options: Namespace) -> None:
    parameters = {name: getattr(options, name) for name in ("kernel", "gamma", "alpha", "tol")}
    if options.case:
        case = cases.from_file(options.case, bench.by_size(400, 8_000, None), **parameters)
    else:
        case = cases.flights(bench.scratch, bench.by_size(400, 8_000, 20_000), **parameters)
    trial = Trial("bigkrr", case, {"memory_limit": options.memory_limit} if options.memory_limit else {})
    ours, theirs = bench.once(trial), run_peers(bench, case, options.peers)
    for peer in theirs:
        bench.check(f"{peer['contender']} / bigkrr, time", ratio(peer, ours))
        bench.check(f"{peer['contender']} / bigkrr, memory", ratio(peer, ours, "peak_bytes"))
    if not options.no_cold:
        check_cold_starts(bench, trial, fastest(theirs))


def run_peers(bench: Bench, case: cases.Case, names: Sequence[str]) -> list[Record]:
    records = {name: bench.once(Trial(name, case)) for name in names}
    if records.get("dense", {}).get("status") == "crashed":
        records["dense-blocked"] = bench.once(Trial("dense-blocked", case))
    return list(records.values())


def check_cold_starts(bench: Bench, trial: Trial, peer: Record) -> None:
    """From launching Python to the end of the fit. The first run fills the cache that the second finds."""
    with TemporaryDirectory(dir=bench.scratch) as cache:
        for label in ("cold, numba's cache empty", "cold, numba's cache filled"):
            cold = Trial("bigkrr", trial.case, trial.options, label, checked_rows=500)
            (record,) = bench.series([cold], warm=False, environment={"NUMBA_CACHE_DIR": cache})
            name = f"{trial.case.name}, {label}"
            bench.check(f"{name}: seconds from launch", record.get("seconds_since_launch"))
            if "filled" in label and record["status"] == (warm := bench.once(trial))["status"] == "ok":
                extra = record["seconds_since_launch"] - warm["seconds"]
                bench.check(
                    f"{name}: beyond the warm fit, in imports of numpy and zarr", extra / _importing(), most=5
                )
            bench.check(
                f"{name}: fastest warm peer / that", ratio(peer, record, below_key="seconds_since_launch")
            )


def _importing() -> float:
    launch = partial(subprocess.run, [sys.executable, "-c", "import numpy, zarr"], check=True)
    return statistics.median(timeit.repeat(launch, number=1, repeat=3))
