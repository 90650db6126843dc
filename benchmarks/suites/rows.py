"""Time, memory and disk against the number of rows, for stored and recomputed tiles and for the peers."""

from argparse import ArgumentParser, Namespace
from shutil import disk_usage

from benchmarks import cases, machine, plots
from benchmarks.bench import Bench, fastest, ratio
from benchmarks.processes import Record
from benchmarks.rivals import PEERS
from benchmarks.suites.peers import add_peer_options
from benchmarks.trials import Trial

GRAMS = {"recompute": "recomputed tiles", "zarr": "stored tiles"}
COLOURS = {
    "bigkrr, recomputed tiles": plots.BLUE,
    "bigkrr, stored tiles": plots.SKY,
    "scikit-learn": plots.ORANGE,
    "himalaya": plots.GREEN,
    "dense": plots.PINK,
    "dense-blocked": plots.RED,
}
TOO_LONG = "left out to save time"


def add_options(parser: ArgumentParser) -> None:
    add_peer_options(parser)


def run(bench: Bench, options: Namespace) -> None:
    doubling = [2_500 * 2**power for power in range(7)]
    sizes = bench.by_size([300, 600], doubling, [*doubling, 294_611])
    problems = [cases.flights(bench.scratch, n) for n in sizes]
    most_stored = min(bench.by_size(600, 40_000, 80_000), (disk_usage(bench.scratch).free / 8) ** 0.5)
    most_dense = bench.by_size(600, 10_000, sizes[-1])

    def series(contender: str, most_rows: float, gram: str = "") -> list[Record]:
        settings = {"gram": gram, "solver": "cg"} if gram else {}
        trials = [
            Trial(contender, case, settings, GRAMS.get(gram, ""), checked_rows=500) for case in problems
        ]
        records = bench.series([trial for trial in trials if trial.case.n <= most_rows])
        return records + [bench.skip(trial, TOO_LONG) for trial in trials[len(records) :]]

    ours = {
        "bigkrr, recomputed tiles": series("bigkrr", sizes[-1], "recompute"),
        "bigkrr, stored tiles": series("bigkrr", most_stored, "zarr"),
    }
    theirs = {name: series(name, most_dense) for name in options.peers}
    for index, n in enumerate(sizes):
        if best := fastest(records[index] for records in theirs.values()):
            speed = ratio(best, ours["bigkrr, recomputed tiles"][index])
            bench.check(f"{n:,} rows: fastest peer ({best['contender']}) / bigkrr, recomputed", speed)
    _plot(bench, ours | theirs)


def _plot(bench: Bench, series: dict[str, list[Record]]) -> None:
    title = "Gaussian kernel ridge regression on real flights, 8 features, to a residual of 1e-6"
    with plots.panels(bench, 3, title) as (time, memory, disk):
        room = machine.spare_memory()
        for name, records in series.items():
            colour = COLOURS[name]
            plots.curve(time, records, "n", "seconds", color=colour, label=name)
            drawn = plots.curve(memory, records, "n", "peak_bytes", 1e-9, color=colour)
            if name not in PEERS:
                sizes = [{"n": r["n"], "disk": _stored_bytes(r) / 1e9} for r in records if "plan" in r]
                plots.curve(disk, sizes, "n", "disk", color=colour)
            elif drawn and any(record["status"] == "cannot fit" for record in records):
                n, peak = drawn[-1]["n"], drawn[-1]["peak_bytes"]
                # Only the matrices grow, not the interpreter.
                base = min(drawn[0]["peak_bytes"], peak / 2)
                wall = n * ((room - base) / (peak - base)) ** 0.5
                memory.plot([n, wall], [peak / 1e9, room / 1e9], ":", color=colour)
                memory.plot(wall, room / 1e9, "X", color=colour, markersize=8)
            for crash in (record for record in records if record["status"] in ("crashed", "failed")):
                time.axvline(crash["n"], color=colour, linestyle="--", label=f"{name} {crash['status']}")
        memory.axhline(room / 1e9, color=plots.GREY, linewidth=1)
        memory.plot([], [], ":X", color=plots.GREY, label="out of memory (extrapolated by n²)")
        time.set(title="Time to fit", xlabel="rows", ylabel="seconds")
        memory.set(title="Peak memory", xlabel="rows", ylabel="GB")
        disk.set(title="Disk for tiles (the others use none)", xlabel="rows", ylabel="GB")
        plots.logarithmic(*(axis for panel in (time, memory, disk) for axis in (panel.xaxis, panel.yaxis)))
        sizes_run = sorted({record["n"] for records in series.values() for record in records})
        for panel in (time, memory, disk):
            panel.set(xlim=(sizes_run[0] / 1.2, sizes_run[-1] * 1.2), xticks=sizes_run[::2])


def _stored_bytes(record: Record) -> int:
    """Counted, since sampling the disk misses the peak of a short fit."""
    plan = record["plan"]
    return record["report"]["tiles_computed"] * plan["disk"] // max(plan["stored_tiles"], 1)
