"""The primal route against the dual on the linear kernel, as the columns grow and as the rows do."""

from argparse import ArgumentParser, Namespace

import numpy as np

from benchmarks import cases, plots
from benchmarks.bench import Bench
from benchmarks.processes import Record
from benchmarks.trials import Trial

FIXED = 500


def add_options(parser: ArgumentParser) -> None:
    """It has none of its own."""


def run(bench: Bench, options: Namespace) -> None:
    fixed = bench.by_size(50, FIXED, FIXED)
    sizes = [10, 110] if bench.size == "tiny" else [*range(10, 2_001, 100), 2_001]
    problems = [cases.linear(fixed, p) for p in sizes] + [cases.linear(n, fixed) for n in sizes]
    runs = {}
    for route in ("primal", "dual", "auto"):
        repeats = 1 if route == "auto" else bench.by_size(1, 3, 9)
        runs[route] = bench.series([Trial("bigkrr", c, {"route": route}, route, repeats) for c in problems])
    differences = [
        float(np.linalg.norm(np.subtract(primal["_coef"], dual["_coef"])) / np.linalg.norm(primal["_coef"]))
        for primal, dual in zip(runs["primal"], runs["dual"], strict=True)
        if "_coef" in primal and "_coef" in dual
    ]
    worst = max(differences) if len(differences) == len(problems) else None
    bench.check("largest relative difference between the routes' β", worst, most=1e-6)
    for axis, other, part in (("p", "n", slice(len(sizes))), ("n", "p", slice(len(sizes), None))):
        study = {route: records[part] for route, records in runs.items()}
        crossing = _crossing(study, axis)
        bench.check(f"{other} = {fixed}: the curves cross at {axis} =", crossing)
        _plot(bench, study, axis, f"{other} = {fixed}")


def _crossing(study: dict[str, list[Record]], axis: str) -> float | None:
    """Midway between the two sizes that best divide one route's wins from the other's."""
    pairs = [
        pair for pair in zip(study["primal"], study["dual"], strict=True) if all("seconds" in r for r in pair)
    ]
    leads = [
        np.log(dual["seconds"] / primal["seconds"]) * (1 if axis == "p" else -1) for primal, dual in pairs
    ]
    cut = int(np.argmax(np.cumsum([0, *leads])))
    return (pairs[cut - 1][0][axis] + pairs[cut][0][axis]) / 2 if 0 < cut < len(pairs) else None


def _plot(bench: Bench, study: dict[str, list[Record]], axis: str, fixed: str) -> None:
    title = f"Primal against dual: linear kernel, {fixed}, λ = 10, synthetic data"
    with plots.panels(bench, 1, title, f"-by-{axis}") as (panel,):
        for route, size, colour in (("primal", "p × p", plots.ORANGE), ("dual", "n × n", plots.BLUE)):
            plots.curve(panel, study[route], axis, "seconds", 1e3, color=colour, label=f"{route}: {size}")
        chosen = [study[r["report"]["route"]][i] for i, r in enumerate(study["auto"]) if "report" in r]
        ring = {"markersize": 10, "fillstyle": "none", "linestyle": "none", "color": "black"}
        plots.curve(panel, chosen, axis, "seconds", 1e3, label="the planner's choice", **ring)
        panel.axvline(study["auto"][0]["n" if axis == "p" else "p"], color=plots.GREY, linestyle=":")
        panel.set(
            xlabel=f"{'columns' if axis == 'p' else 'rows'}, {axis} (dotted: p = n)", ylabel="ms to fit"
        )
        plots.logarithmic(panel.yaxis)
