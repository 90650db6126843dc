"""Test error against time: bigkrr, exactly and on centres, beside Nystroem and random features."""

from argparse import ArgumentParser, Namespace
from dataclasses import replace
from typing import Any

from benchmarks import cases, plots
from benchmarks.bench import Bench, fastest, ratio
from benchmarks.processes import Record
from benchmarks.suites.centres import on_centres
from benchmarks.suites.peers import add_case_options
from benchmarks.trials import Trial

TOLERANCES = (1e-2, 1e-6)
CENTRES, PEERS = "bigkrr on centres", ("Nystroem", "random features")
COLOURS = {
    "bigkrr": plots.BLUE,
    CENTRES: plots.PINK,
    "Nystroem": plots.ORANGE,
    "random features": plots.GREEN,
}
AS_GOOD = 1.01


def add_options(parser: ArgumentParser) -> None:
    add_case_options(parser)


def run(bench: Bench, options: Namespace) -> None:
    n = bench.by_size(400, 30_000, 100_000)
    if options.case:
        problems = [cases.from_file(options.case, n, gamma=options.gamma, alpha=options.alpha)]
    else:
        problems = [cases.flights(bench.scratch, n), cases.waves(n, frequency=0.7, gamma=0.25)]
    widths = bench.by_size([20, 80], [125, 250, 500, 1_000, 2_000], [125, 250, 500, 1_000, 2_000, 4_000])
    exact = [
        Trial("bigkrr", replace(case, tol=tol), label=f"tol {tol:g}", checked_rows=500)
        for case in problems
        for tol in TOLERANCES
    ]
    records = bench.series(exact)
    on_few = [
        replace(on_centres(Trial("bigkrr", case), n_centres=m), label=f"{m:,}")
        for case in problems
        for m in widths
    ]
    records += [record | {"contender": CENTRES} for record in bench.series(on_few)]
    for name in PEERS:
        records += bench.series(
            [Trial(name, case, {"features": m}, f"{m:,}") for case in problems for m in widths]
        )
    with plots.panels(bench, len(problems), "Accuracy against time, with the same γ and λ") as axes:
        for panel, case in zip(axes, problems, strict=True):
            finished = [r for r in records if r["case"] == case.name and r["status"] == "ok"]
            _compare(bench, case.name, finished)
            _draw(panel, finished)
            panel.set_title(f"{case.name}: {case.n:,} rows, γ = {case.gamma:g}", fontsize=11)


def _compare(bench: Bench, title: str, records: list[Record]) -> None:
    exact = next((r for r in records if r["contender"] == "bigkrr" and r["tol"] == min(TOLERANCES)), None)
    if exact is None:
        return
    for name in (CENTRES, *PEERS):
        own = [record for record in records if record["contender"] == name]
        best = min(own, key=lambda record: record["test_rmse"], default={})
        bench.check(f"{title}: least RMSE of {name} / exact", ratio(best, exact, "test_rmse"))
        if close := fastest(r for r in own if r["test_rmse"] <= AS_GOOD * exact["test_rmse"]):
            bench.check(f"{title}: time of {name} to within 1% of that RMSE / exact", ratio(close, exact))


def _draw(panel: Any, records: list[Record]) -> None:
    for name, colour in COLOURS.items():
        own = [record for record in records if record["contender"] == name]
        label = "bigkrr, by tolerance" if name == "bigkrr" else name
        for record in plots.curve(panel, own, "seconds", "test_rmse", color=colour, label=label):
            is_ours, point = name == "bigkrr", (record["seconds"], record["test_rmse"])
            if is_ours and record["tol"] == min(TOLERANCES):
                panel.axhline(point[1], color=colour, linestyle=":", linewidth=1, label="the exact solution")
            if name in (CENTRES, "Nystroem"):  # Their sizes are those of the random features.
                continue
            offset = (-4, -10) if is_ours else (4, 4)
            panel.annotate(
                f"{record['tol']:g}" if is_ours else record["label"],
                point,
                xytext=offset,
                textcoords="offset points",
                ha="left" if offset[0] > 0 else "right",
                fontsize=7,
                color=colour,
            )
    panel.set(xlabel="seconds to fit", ylabel="test RMSE")
    plots.logarithmic(panel.xaxis)
    panel.margins(0.1)
