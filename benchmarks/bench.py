"""One run of a suite: it starts the contenders, and keeps each result on disk as soon as it has it."""

import json
import re
from argparse import ArgumentParser
from collections.abc import Iterable, Mapping, Sequence
from fnmatch import fnmatch
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any, TypeVar

from benchmarks import machine, tables
from benchmarks.processes import Crash, Record, run_apart, run_command, run_here
from benchmarks.rivals import PEERS
from benchmarks.trials import Trial, run_trials

T = TypeVar("T")

FORMAT_VERSION = 1
PLACES = re.compile(r"\w+://\S+|(?<![\w.])/\S+")  # Addresses and paths, in an error's text.


class Bench:
    def __init__(
        self, stem: Path, size: str, scratch: Path, scheduler: str | None = None, one_process: bool = False
    ) -> None:
        self.stem, self.size, self.scratch, self.scheduler = stem, size, scratch, scheduler
        self.records: list[Record] = []
        self.checks: list[Record] = []
        self.is_one_process = one_process
        self._known: dict[str, Record] = {}
        self.about = {
            "format_version": FORMAT_VERSION,
            "size": size,
            "own_processes": not one_process,
            "remote_cluster": scheduler is not None,
            **machine.describe(),
        }
        stem.parent.mkdir(parents=True, exist_ok=True)

    @property
    def has_failure(self) -> bool:
        return any(r["contender"] == "bigkrr" and r["status"] in ("failed", "crashed") for r in self.records)

    def by_size(self, tiny: T, quick: T, full: T) -> T:
        return {"tiny": tiny, "quick": quick, "full": full}[self.size]

    def once(self, trial: Trial, workers: int | None = None) -> Record:
        """A trial in a process of its own, unless this run has already had it."""
        key = json.dumps([_heading(trial), workers])
        if key not in self._known:
            (self._known[key],) = self.series([trial], workers)
        return self._known[key]

    def series(
        self,
        trials: Sequence[Trial],
        workers: int | None = None,
        warm: bool = True,
        environment: Mapping[str, str] | None = None,
        notes: Record | None = None,
    ) -> list[Record]:
        """One contender's trials, in one process. Give them smallest first, if their memory matters."""
        shared = ({"workers": workers} if workers else {}) | (notes or {})
        records = [_heading(trial) | shared for trial in trials]
        waiting = []
        for trial, record in zip(trials, records, strict=True):
            if objection := _objection(trial):
                self.add(record, objection)
            else:
                waiting.append((trial, record))
        while waiting:
            scheduler = self.scheduler if trials[0].contender == "bigkrr" else None
            work = partial(run_trials, [trial for trial, _ in waiting], scheduler, workers, warm)
            is_here = self.is_one_process and environment is None
            try:
                for outcome in (
                    run_here(work) if is_here else run_apart(work, self.scratch, environment or {})
                ):
                    self.add(waiting.pop(0)[1], outcome)
            except Crash as crash:
                if waiting:
                    self.add(waiting.pop(0)[1], {"status": "crashed", "why": str(crash)})
        return records

    def command(
        self,
        heading: Record,
        arguments: Sequence[str],
        folder: Path,
        environment: Mapping[str, str] | None = None,
    ) -> Record:
        """A bigkrr command. Its relative paths lie in a subfolder that is named after the contender."""
        (own := folder / heading["contender"]).mkdir(exist_ok=True)
        try:
            return self.add(dict(heading), {"status": "ok", **run_command(arguments, own, environment or {})})
        except Crash as crash:
            return self.add(dict(heading), {"status": "failed", "why": str(crash)})

    def skip(self, trial: Trial, why: str) -> Record:
        return self.add(_heading(trial), _objection(trial) or {"status": "skipped", "why": why})

    def add(self, record: Record, outcome: Record) -> Record:
        record |= outcome
        if "why" in record:
            record["why"] = PLACES.sub("…", record["why"])
        self.records.append(record)
        print(tables.line(record), flush=True)
        self._write()
        return record

    def check(
        self, name: str, value: float | None, least: float | None = None, most: float | None = None
    ) -> None:
        """A figure and its target. One that could not be measured is neither met nor missed."""
        met = None
        if value is not None and (least is not None or most is not None):
            met = bool((least is None or value >= least) and (most is None or value <= most))
        self.checks.append({"name": name, "value": value, "least": least, "most": most, "met": met})
        self._write()

    def show(self) -> None:
        print(tables.summary(self.records, self.checks))
        if self.records or self.checks:
            print(f"Written: {self.stem}.json")

    def _write(self) -> None:
        runs = [{key: value for key, value in r.items() if not key.startswith("_")} for r in self.records]
        partial_file = Path(f"{self.stem}.partial")
        partial_file.write_text(json.dumps({**self.about, "runs": runs, "checks": self.checks}, indent=1))
        partial_file.replace(f"{self.stem}.json")


def ratio(above: Record, below: Record, key: str = "seconds", below_key: str | None = None) -> float | None:
    """`None` unless both runs finished: another's crash is no win."""
    top, bottom = above.get(key), below.get(below_key or key)
    return top / bottom if top is not None and bottom else None


def fastest(records: Iterable[Record]) -> Record:
    return min((r for r in records if r["status"] == "ok"), key=lambda r: r["seconds"], default={})


def add_only_option(parser: ArgumentParser, names: Iterable[str]) -> None:
    parser.add_argument("--only", nargs="+", metavar="NAME", help=f"names or globs: {', '.join(names)}")


def select(names: Iterable[str], patterns: Sequence[str] | None) -> list[str]:
    """The names that match, in the order of the patterns."""
    names, chosen = list(names), []
    for pattern in patterns or ["*"]:
        if not (matches := [name for name in names if fnmatch(name, pattern)]):
            raise SystemExit(f'Nothing is called "{pattern}". Choose from: {", ".join(names)}.')
        chosen += matches
    return list(dict.fromkeys(chosen))


def _heading(trial: Trial) -> dict[str, Any]:
    case = trial.case
    names = {"contender": trial.contender, "label": trial.label, "case": case.name}
    return {**names, "n": case.n, "p": case.p, **case.parameters, "options": trial.options}


def _objection(trial: Trial) -> Record | None:
    if (peer := PEERS.get(trial.contender)) is None:
        return None
    if trial.case.kernel not in peer.kernels:
        return {"status": "skipped", "why": f"has no {trial.case.kernel} kernel"}
    if find_spec(peer.package) is None:
        return {"status": "not installed"}
    if (needed := peer.needs(trial.case, **trial.options)) > machine.spare_memory():
        return {"status": "cannot fit", "why": f"would need about {needed / 1e9:,.0f} GB"}
    return None
