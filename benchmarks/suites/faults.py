"""SIGKILL at random moments of a real job. Each must still end in the uninterrupted model."""

import time
from argparse import ArgumentParser, Namespace
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from benchmarks import cases, oracle
from benchmarks.bench import Bench, add_only_option, select
from benchmarks.forks import Forks
from benchmarks.kills import JobRun, Scenario
from benchmarks.processes import Crash, Record

# Each job's case, and its options. The tree has two blocks of rows, and the regions have several shards.
JOBS: dict[str, tuple[cases.Case, dict[str, Any]]] = {
    "tiles": (
        cases.waves(480, alpha=0.1, tol=1e-9),
        {"solver": "cg", "gram": "zarr", "tile_size": 160, "rank": 160},
    ),
    "tree": (
        cases.clusters(5000, kernel="abel", gamma=1, alpha=0.1, tol=1e-9),
        {"gram": "tree", "preconditioner": "vecchia"},
    ),
    "regions": (cases.waves(8000, kernel="abel", gamma=0.3), {"route": "regions", "region_size": 60}),
}
MOST_DIFFERENCE = 1e-6
MOST_LATE_KILLS = 40  # In a row.
# The quicker scenarios get more of the kills.
SHARES = {
    Scenario("driver", "threads", "local"): 44,
    Scenario("driver", "threads", "s3"): 12,
    Scenario("driver", "cluster", "local"): 16,
    Scenario("driver", "cluster", "s3"): 5,
    Scenario("worker", "cluster", "local"): 20,
    Scenario("worker", "cluster", "s3"): 6,
    Scenario("detached", "threads", "local"): 5,
    Scenario("detached", "threads", "s3"): 3,
    Scenario("detached", "cluster", "local"): 6,
    Scenario("detached", "cluster", "s3"): 3,
    Scenario("driver", "threads", "local", "tree"): 14,
    Scenario("driver", "cluster", "local", "tree"): 6,
    Scenario("worker", "cluster", "local", "tree"): 20,
    Scenario("detached", "cluster", "local", "tree"): 4,
    Scenario("driver", "threads", "local", "regions"): 16,
    Scenario("driver", "cluster", "local", "regions"): 6,
    Scenario("worker", "cluster", "local", "regions"): 10,
    Scenario("worker", "cluster", "s3", "regions"): 4,
}
SCENARIOS = {str(scenario): scenario for scenario in SHARES}


def add_options(parser: ArgumentParser) -> None:
    parser.add_argument("--kills", type=int, help="by default 200, or 25 at the quick size")
    parser.add_argument("--seed", type=int, default=0, help="of the moments")
    add_only_option(parser, SCENARIOS)


def run(bench: Bench, options: Namespace) -> None:
    if bench.scheduler:
        raise SystemExit(
            "This suite kills workers, so it starts a cluster of its own. Leave out --scheduler."
        )
    chosen = [SCENARIOS[name] for name in select(SCENARIOS, options.only)]
    wanted = options.kills or bench.by_size(len(chosen), 25, 200)
    random = np.random.default_rng(options.seed)
    with Forks(bench.scratch) as forks:
        for scenario, count in _shared_out(wanted, chosen).items():
            (case, solving), path = JOBS[scenario.job], bench.scratch / f"{scenario.job}.npz"
            np.savez(path, X=(data := case.load()).X, y=data.y)
            keys = {"data": path, "standardize": False, "intercept": False, **case.parameters, **solving}
            for outcome in _kills(partial(JobRun, scenario, keys, forks, bench.scratch), case, count, random):
                label = f"killed at {outcome['moment']:.2f} s: {outcome['phase']}"
                bench.add({"contender": "bigkrr", "case": str(scenario), "label": label}, outcome)
    kills = [record for record in bench.records if record["phase"] is not None]
    bench.check("kills that fell while the job ran", len(kills), least=wanted)
    bench.check(
        "of those, with the uninterrupted model", sum(kill["status"] == "ok" for kill in kills), least=wanted
    )
    bench.check(
        "largest relative difference",
        max((kill.get("difference", 0) for kill in kills), default=None),
        most=MOST_DIFFERENCE,
    )
    bench.check("runs that reused stored tiles", sum(bool(kill.get("tiles_reused")) for kill in kills))
    bench.check("runs that resumed from a checkpoint", sum(bool(kill.get("resumed_from")) for kill in kills))
    for key in ("case", "phase"):
        for name, count in Counter(kill[key] for kill in kills).items():
            bench.check(f"kills in {key}: {name}", count)


def _shared_out(n_kills: int, scenarios: list[Scenario]) -> Counter[Scenario]:
    """One for each scenario first, and then by their shares."""
    counts: Counter[Scenario] = Counter()
    for _ in range(n_kills):
        counts[min(scenarios, key=lambda scenario: counts[scenario] / SHARES[scenario])] += 1
    return counts


def _kills(
    start: Callable[[], JobRun], case: cases.Case, count: int, random: np.random.Generator
) -> Iterator[Record]:
    """One kill in each of `count` equal parts of the job's time."""
    with start() as whole:
        whole.await_end()
        seconds, expected = time.monotonic() - whole.began, _answer(whole.model(), case)
    if (
        expected[1:]
        and oracle.dual_residual(case, case.load(), expected[1], case.n)["residual"] > 2 * case.tol
    ):
        raise SystemExit("The uninterrupted model is itself wrong.")
    for part in range(count):
        for _ in range(MOST_LATE_KILLS):
            began, moment = time.monotonic(), seconds * (part + random.random()) / count
            outcome = _kill(start, case, moment, int(random.integers(2)), expected)
            if outcome["phase"] is not None or outcome["status"] != "ok":
                yield outcome | {"seconds": time.monotonic() - began}
                break
            seconds = min(0.95 * seconds, moment)  # It came too late.


def _kill(
    start: Callable[[], JobRun], case: cases.Case, moment: float, which_worker: int, expected: Any
) -> Record:
    from bigkrr import BigKRRError

    outcome: Record = {"moment": moment, "phase": None, "status": "ok"}
    try:
        with start() as job:
            outcome["phase"] = job.kill_after(moment, which_worker)
            if outcome["phase"] is None:
                return outcome
            job.resume()
            job.await_end()
            model = job.model()
            pairs = zip(_answer(model, case), expected, strict=True)
            difference = float(np.max([np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in pairs]))
    except (BigKRRError, Crash, TimeoutError) as error:
        return outcome | {"status": "failed", "why": str(error)}
    outcome |= {name: getattr(model.report_, name) for name in ("resumed_from", "tiles_reused")}
    if not difference <= MOST_DIFFERENCE:
        outcome |= {"status": "failed", "why": f"the model differs by {difference:.1e}"}
    return outcome | {"difference": difference}


def _answer(model: Any, case: cases.Case) -> list[np.ndarray]:
    """The model's predictions and, unless it is of regions, its coefficients."""
    predictions = model.predict(case.load().X_test)
    return [predictions] if model.report_.route == "regions" else [predictions, model.dual_coef_]
