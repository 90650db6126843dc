"""Each route on separate hosts: the bytes and processor time of the client, the scheduler and each worker."""

import time
import uuid
from argparse import ArgumentParser, Namespace
from contextlib import ExitStack
from dataclasses import asdict
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import pandas as pd

from benchmarks import large_files, namespaces
from benchmarks.bench import Bench, add_only_option, ratio, select
from benchmarks.processes import Crash, Record
from benchmarks.slow_link import slow_link

SERIAL_SHARE = 0.15
GROWTH = 2


class Row(NamedTuple):
    """A job on a folder of Parquet files."""

    sizes: tuple[int, int, int]  # The rows at each --size.
    columns: int
    options: dict[str, Any]
    job: str = "Job"
    has_workdir: bool = False  # Beside the files, where all the hosts see it.


GAUSSIAN = {"kernel": "rbf", "gamma": 0.05, "alpha": 0.1}
MAP = {"kernel": "abel", "gamma": 2, "alpha": 1e-3, "gram": "tree"}
ROWS = {
    "primal": Row((2_000, 1_000_000, 12_000_000), 20, {"kernel": "linear"}),
    "direct": Row((200, 2_000, 5_000), 8, GAUSSIAN | {"solver": "direct"}),
    "tiles": Row((500, 30_000, 100_000), 8, GAUSSIAN | {"solver": "cg", "gram": "recompute"}),
    "tree": Row((500, 200_000, 2_000_000), 2, MAP, has_workdir=True),
    "centres": Row((500, 500_000, 10_000_000), 8, GAUSSIAN | {"route": "centres", "n_centres": 500}),
    "regions": Row(
        (500, 200_000, 10_000_000), 8, {"kernel": "abel", "gamma": 0.3, "route": "regions"}, has_workdir=True
    ),
    "auto": Row((40, 2_500, 25_000), 8, {}, "AutoJob"),
}
BEIJING = Row((400, 100_000, 392_029), 15, {}, "AutoJob")
NAMES = *ROWS, "auto-beijing", "slow-link"
ROUND_TRIP, SLOW_BYTES = 0.04, 50e6 / 8


def add_options(parser: ArgumentParser) -> None:
    add_only_option(parser, NAMES)
    parser.add_argument("--files", type=Path, metavar="DIR", help="holds beijing.parquet")
    parser.add_argument(
        "--shared", type=Path, metavar="DIR", help="write the data in this folder, which the workers see too"
    )


def run(bench: Bench, options: Namespace) -> None:
    names = select(NAMES, options.only)
    if bench.scheduler is None and (why := namespaces.why_unavailable()):
        for name in names:
            bench.add({"contender": "bigkrr", "case": name}, {"status": "skipped", "why": why})
        return
    with ExitStack() as stack:
        on_client: namespaces.OnClient = _call
        if bench.scheduler is None:
            _, on_client = stack.enter_context(namespaces.open_hosts(bench.scratch / "hosts"))
        for name in names:
            if name == "slow-link":
                _run_far_away(bench, on_client, options.shared or bench.scratch)
            elif name in ROWS or (options.files and (options.files / "beijing.parquet").exists()):
                _run_row(bench, name, on_client, options)
            else:
                bench.add(
                    {"contender": "bigkrr", "case": name}, {"status": "skipped", "why": "it needs --files"}
                )


def _run_row(bench: Bench, name: str, on_client: namespaces.OnClient, options: Namespace) -> None:
    """Fit a tenth of the rows, and then all of them."""
    row, records = ROWS.get(name, BEIJING), []
    size, address = bench.by_size(*row.sizes), bench.scheduler or namespaces.SCHEDULER
    for n in (max(size // 10, 10), size):
        heading = {"contender": "bigkrr", "case": name, "n": n, "p": row.columns, "options": row.options}
        heading["kernel"] = row.options.get("kernel", "learnt")
        with TemporaryDirectory(prefix="bigkrr-bench-", dir=options.shared or bench.scratch) as folder:
            if row is BEIJING:
                table = pd.read_parquet(options.files / "beijing.parquet")[:n].rename(columns={"PM25": "y"})
                table.to_parquet(files := Path(folder, "table.parquet").absolute(), row_group_size=50_000)
            else:
                files = _write_waves(n, row.columns, folder)
            is_cold = not records and bench.size != "tiny"
            records.append(bench.add(heading, _outcome(on_client, _count_job, row, files, address, is_cold)))
    _check(bench, name, *records)


def _run_far_away(bench: Bench, on_client: namespaces.OnClient, parent: Path) -> None:
    """`auto` on a small table: with no cluster, and with the client behind a slow link."""
    n, address, records = bench.by_size(40, 2_500, 2_500), bench.scheduler or namespaces.SCHEDULER, []
    with TemporaryDirectory(prefix="bigkrr-bench-", dir=parent) as folder:
        files = _write_waves(n, 8, folder)
        for label, scheduler in (("no cluster", None), ("40 ms, 50 Mbit/s", address)):
            heading = {"contender": "bigkrr", "case": "slow-link", "label": label}
            records.append(bench.add(heading, _outcome(on_client, _time_auto, files, scheduler)))
    bench.check("slow-link: time / that without a cluster", ratio(*records[::-1]), most=1.5)


def _write_waves(n: int, columns: int, folder: str) -> Path:
    table = large_files.Waves(n)
    table.p = columns
    return large_files.write_parquet(table, Path(folder).absolute())


def _outcome(on_client: namespaces.OnClient, function: Any, *arguments: Any) -> Record:
    try:
        return on_client(partial(function, *arguments))
    except Crash as crash:
        return {"status": "failed", "why": str(crash).strip().splitlines()[-1]}


def _check(bench: Bench, name: str, tenth: Record, whole: Record) -> None:
    for host, counts in whole.get("hosts", {}).items():
        bench.check(f"{name}, {host}: processor seconds", counts["processor_seconds"])
        bench.check(f"{name}, {host}: MB sent", counts["bytes_sent"] / 1e6)
        bench.check(f"{name}, {host}: MB received", counts["bytes_received"] / 1e6)
    share = f"{name}: client's and scheduler's share of processor time"
    bench.check(share, whole.get("serial_share"), most=SERIAL_SHARE)
    bench.check(f"{share} / at a tenth of the rows", ratio(whole, tenth, "serial_share"), most=1)
    for figure, key in (("bytes", "client_bytes"), ("peak memory", "peak_bytes")):
        bench.check(
            f"{name}: client's {figure} / at a tenth of the rows", ratio(whole, tenth, key), most=GROWTH
        )


def _call(function: Any) -> Any:
    """Call a function here, and fail as the client's host does."""
    try:
        return function()
    except Exception as error:
        raise Crash(f"{type(error).__name__}: {error}") from error


def _count_job(row: Row, files: Path, address: str, is_cold: bool) -> Record:
    import bigkrr
    from benchmarks.host_counts import count_hosts

    def fit() -> Record:
        workdir = files.with_name(uuid.uuid4().hex) if row.has_workdir else None
        job = getattr(bigkrr, row.job)(files, target="y", scheduler=address, workdir=workdir, **row.options)
        start = time.perf_counter()
        report = job.run().report_
        return {"seconds": time.perf_counter() - start, "report": asdict(report), "residual": report.residual}

    if is_cold:
        fit()  # Loads the modules and compiled loops on every host.
    record = count_hosts(address, fit)
    own = next(iter(record["hosts"].values()))
    return {"status": "ok", "client_bytes": own["bytes_sent"] + own["bytes_received"], **record}


def _time_auto(files: Path, address: str | None) -> Record:
    """The time of a second run, since the first loads modules and compiled loops."""
    from bigkrr import AutoJob

    with ExitStack() as stack:
        address = address and stack.enter_context(slow_link(address, ROUND_TRIP, SLOW_BYTES))
        for _ in range(2):
            start = time.perf_counter()
            AutoJob(files, target="y", scheduler=address).run()
        return {"status": "ok", "seconds": time.perf_counter() - start}
