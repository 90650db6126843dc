"""Run a suite of benchmarks, print its table, and write its JSON and plots."""

import argparse
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from benchmarks.bench import Bench
from benchmarks.releases import ReleaseBench
from benchmarks.suites import (
    accuracy,
    centres,
    cubes,
    faults,
    hosts,
    large,
    maps,
    memory,
    million,
    peers,
    primal_dual,
    raw_tables,
    refits,
    rows,
    serving,
    targets,
    uncertainty,
    workers,
)

SUITES = {
    "peers": peers,
    "targets": targets,
    "memory": memory,
    "rows": rows,
    "workers": workers,
    "primal-dual": primal_dual,
    "accuracy": accuracy,
    "million": million,
    "maps": maps,
    "cubes": cubes,
    "centres": centres,
    "large": large,
    "tables": raw_tables,
    "refits": refits,
    "uncertainty": uncertainty,
    "serving": serving,
    "faults": faults,
    "hosts": hosts,
}


def main(arguments: Sequence[str] | None = None) -> int:
    """1 if a run of bigkrr failed. A missed target is a result, not a failure."""
    options = _parser().parse_args(arguments)
    # A run of some rows must not replace the results of others.
    parts = [options.suite, options.size, *(getattr(options, "only", None) or ())]
    if getattr(options, "case", None):
        parts.append(options.case.stem)
    if getattr(options, "kernel", "rbf") != "rbf":
        parts.append(options.kernel)
    if release := getattr(options, "release", None):
        if options.scheduler or options.one_process:
            raise SystemExit("--release needs processes of its own: leave out --scheduler and --one-process.")
        parts.insert(1, "release")
    stem = options.out / "-".join(parts).replace("*", "all")[:200]
    with tempfile.TemporaryDirectory(prefix="bigkrr-bench-") as scratch:
        if release:
            bench: Bench = ReleaseBench(stem, options.size, Path(scratch), release)
        else:
            bench = Bench(stem, options.size, Path(scratch), options.scheduler, options.one_process)
        try:
            SUITES[options.suite].run(bench, options)
        finally:
            bench.show()
    return int(bench.has_failure)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    commands = parser.add_subparsers(dest="suite", required=True)
    for name, suite in SUITES.items():
        command = commands.add_parser(name, help=suite.__doc__, description=suite.__doc__)
        command.add_argument("--size", choices=("tiny", "quick", "full"), default="full")
        command.add_argument("--scheduler", metavar="ADDRESS", help="run bigkrr on this Dask cluster")
        command.add_argument("--out", type=Path, default=Path("benchmark-results"), metavar="DIR")
        command.add_argument(
            "--one-process",
            action="store_true",
            help="run the contenders in this process, for a debugger or a profiler; voids the memory figures",
        )
        suite.add_options(command)
    return parser


if __name__ == "__main__":
    sys.exit(main())
