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

CASE = cases.waves(480, alpha=0.1, tol=1e-9)
SOLVING = {"solver": "cg", "gram": "zarr", "tile_size": 160, "rank": 160}
MOST_DIFFERENCE = 1e-6
MOST_LATE_KILLS = 40  # In a row.
# The quicker scenarios get more of the kills.
SHARES = {
    Scenario("driver", "threads", "local"): 80,
    Scenario("driver", "threads", "s3"): 20,
    Scenario("driver", "cluster", "local"): 30,
    Scenario("driver", "cluster", "s3"): 8,
    Scenario("worker", "cluster", "local"): 32,
    Scenario("worker", "cluster", "s3"): 10,
    Scenario("detached", "threads", "local"): 6,
    Scenario("detached", "threads", "s3"): 3,
    Scenario("detached", "cluster", "local"): 8,
    Scenario("detached", "cluster", "s3"): 3,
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
    data, path = CASE.load(), bench.scratch / "data.npz"
    np.savez(path, X=data.X, y=data.y)
    keys = {"data": path, "standardize": False, "intercept": False, **CASE.parameters, **SOLVING}
    random = np.random.default_rng(options.seed)
    with Forks(bench.scratch) as forks:
        for scenario, count in _shared_out(wanted, chosen).items():
            for outcome in _kills(partial(JobRun, scenario, keys, forks, bench.scratch), count, random):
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


def _kills(start: Callable[[], JobRun], count: int, random: np.random.Generator) -> Iterator[Record]:
    """One kill in each of `count` equal parts of the job's time."""
    with start() as whole:
        whole.await_end()
        seconds, expected = time.monotonic() - whole.began, _answer(whole.model())
    if oracle.dual_residual(CASE, CASE.load(), expected[0], CASE.n)["residual"] > 2 * CASE.tol:
        raise SystemExit("The uninterrupted model is itself wrong.")
    for part in range(count):
        for _ in range(MOST_LATE_KILLS):
            began, moment = time.monotonic(), seconds * (part + random.random()) / count
            outcome = _kill(start, moment, int(random.integers(2)), expected)
            if outcome["phase"] is not None or outcome["status"] != "ok":
                yield outcome | {"seconds": time.monotonic() - began}
                break
            seconds *= 0.95  # It came too late.


def _kill(start: Callable[[], JobRun], moment: float, which_worker: int, expected: Any) -> Record:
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
            pairs = zip(_answer(model), expected, strict=True)
            difference = float(np.max([np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in pairs]))
    except (BigKRRError, Crash, TimeoutError) as error:
        return outcome | {"status": "failed", "why": str(error)}
    outcome |= {name: getattr(model.report_, name) for name in ("resumed_from", "tiles_reused")}
    if not difference <= MOST_DIFFERENCE:
        outcome |= {"status": "failed", "why": f"the model differs by {difference:.1e}"}
    return outcome | {"difference": difference}


def _answer(model: Any) -> tuple[np.ndarray, np.ndarray]:
    return model.dual_coef_, model.predict(CASE.load().X_test)
