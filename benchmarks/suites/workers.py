"""Strong and weak scaling over single-thread worker processes, split by where the time goes."""

import os
from argparse import ArgumentParser, Namespace
from typing import Any

import numpy as np

from benchmarks import cases, machine, plots
from benchmarks.bench import Bench, ratio
from benchmarks.clusters import PARTS, connect
from benchmarks.processes import Record
from benchmarks.trials import Trial

STUDIES = ("strong, stored tiles", "strong, recomputed tiles", "weak, recomputed tiles")
MEANINGS = (
    "Gram: computing and storing tiles",
    "factor: building and applying it",
    "sweeps",
    "communication, driver and waiting",
)


def add_options(parser: ArgumentParser) -> None:
    parser.add_argument("--workers", type=int, nargs="+", metavar="N", help="sizes of local clusters")
    parser.add_argument("--rows", type=int, help="for strong scaling with recomputed tiles")


def run(bench: Bench, options: Namespace) -> None:
    cores = machine.hardware()["cores"]
    doubling = [2**power for power in range((2 * cores).bit_length())]
    counts = options.workers or ([1] if bench.scheduler else bench.by_size([1, 2], doubling[:3], doubling))
    rows = options.rows or bench.by_size(900, 60_000, 150_000)
    runs = [_run_cluster(bench, rows, count, count, cores) for count in counts]
    if bench.scheduler:
        with connect(bench.scheduler, None) as client:
            threads, cores = sum(client.nthreads().values()), _cores_of(client)
        runs.append(_run_cluster(bench, rows, None, threads, cores))
    studies = dict(zip(STUDIES, zip(*runs, strict=True), strict=True))
    for study, (first, *others) in studies.items():
        for record in others:
            what = f"{study}: time on {first['threads']} / on {record['threads']}"
            bench.check(what + " (more workers than cores)" * record["oversubscribed"], ratio(first, record))
    with plots.panels(bench, 3, "Scaling with workers: Gaussian kernel, 8 synthetic features") as axes:
        for panel, (study, records) in zip(axes, studies.items(), strict=True):
            _draw(panel, study, [record for record in records if record["status"] == "ok"])


def _run_cluster(bench: Bench, rows: int, workers: int | None, threads: int, cores: int) -> list[Record]:
    """A sweep's work is n², so weak scaling has n grow with the root of the threads."""
    sizes = rows // 3, rows, round(rows * (threads / 4) ** 0.5)
    trials = [
        Trial("bigkrr", cases.waves(n), {"solver": "cg", "gram": gram}, study, checked_rows=500)
        for study, n, gram in zip(STUDIES, sizes, ("zarr", "recompute", "recompute"), strict=True)
    ]
    return bench.series(trials, workers, notes={"threads": threads, "oversubscribed": threads > cores})


def _cores_of(client: Any) -> int:
    from distributed.comm import get_address_host

    return sum({get_address_host(worker): n for worker, n in client.run(os.cpu_count).items()}.values())


def _draw(panel: Any, study: str, records: list[Record]) -> None:
    if not records:
        return
    is_weak, places, top = study.startswith("weak"), np.arange(len(records)), np.zeros(len(records))
    colours = plots.ORANGE, plots.GREEN, plots.BLUE, plots.GREY
    for part, meaning, colour in zip(PARTS, MEANINGS, colours, strict=True):
        heights = np.array([record["split"][part] for record in records])
        panel.bar(places, heights, 0.6, top, color=colour, label=meaning)
        top = top + heights
    first = records[0]
    ideal = [first["seconds"] * (1 if is_weak else first["threads"] / r["threads"]) for r in records]
    panel.hlines(ideal, places - 0.4, places + 0.4, color="black", linestyle="--", label="perfect scaling")
    labels = [
        f"{r['threads']}{' (cluster)' * ('workers' not in r)}"
        + f"\n{r['n']:,} rows" * is_weak
        + "\nmore workers\nthan cores" * r["oversubscribed"]
        for r in records
    ]
    panel.set_xticks(places, labels, fontsize=9)
    panel.grid(False, axis="x")
    title = study.capitalize() + (", n² ∝ workers" if is_weak else f", {first['n']:,} rows")
    panel.set(xlabel="worker threads", ylabel="seconds")
    panel.set_title(title, fontsize=11)
