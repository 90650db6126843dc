"""A run in which bigkrr's only peer is an earlier release of itself."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from benchmarks import cases, tables
from benchmarks.bench import Bench, ratio
from benchmarks.processes import Record, run_apart
from benchmarks.trials import WARM_ROWS, Trial, run_trials

CHECKED_ROWS = 500


class ReleaseBench(Bench):
    """Makes each of bigkrr's measurements twice. A suite sees only that of this checkout."""

    def __init__(self, stem: Path, size: str, scratch: Path, release: Path) -> None:
        if not (release / "bigkrr/__init__.py").is_file():
            raise SystemExit(
                f"--release takes a checkout of bigkrr, and {release} has no bigkrr/__init__.py."
            )
        super().__init__(stem, size, scratch)
        # The package alone: both are measured by this checkout's benchmarks.
        (path := scratch / "earlier").mkdir()
        (path / "bigkrr").symlink_to(release.resolve() / "bigkrr")
        self._sides = {"bigkrr": {}, "release": {"PYTHONPATH": str(path)}}
        if size != "tiny":  # Or a run with no warm-up would pay for whichever side's numba cache is empty.
            warm_up = partial(run_trials, [Trial("bigkrr", cases.waves(WARM_ROWS + 1))], None, None, True)
            for environment in self._sides.values():
                list(run_apart(warm_up, scratch, environment))

    def series(
        self,
        trials: Sequence[Trial],
        workers: int | None = None,
        warm: bool = True,
        environment: Mapping[str, str] | None = None,
        notes: Record | None = None,
    ) -> list[Record]:
        if trials[0].contender != "bigkrr":
            return [{"contender": trial.contender, "status": "skipped"} for trial in trials]
        trials = [replace(trial, checked_rows=min(trial.checked_rows, CHECKED_ROWS)) for trial in trials]
        series = partial(super().series, trials, workers, warm)
        return self._both(lambda who, own: series({**(environment or {}), **own}, (notes or {}) | who))

    def command(
        self,
        heading: Record,
        arguments: Sequence[str],
        folder: Path,
        environment: Mapping[str, str] | None = None,
    ) -> Record:
        command = super().command
        return self._both(lambda who, own: [command(heading | who, arguments, folder, own)])[0]

    def check(
        self, name: str, value: float | None, least: float | None = None, most: float | None = None
    ) -> None:
        if value is not None:  # Most that are missing need a peer.
            super().check(name, value, least, most)

    def _both(self, measure: Callable[[Record, Mapping[str, str]], list[Record]]) -> list[Record]:
        records = {side: measure({"contender": side}, own) for side, own in self._sides.items()}
        self._sides = dict(reversed(self._sides.items()))  # The second may find the files cached.
        for ours, theirs in zip(records["bigkrr"], records["release"], strict=True):
            ours["speed_over_release"] = ratio(theirs, ours)
            keys = {"time": "seconds_since_launch" if ours["label"].startswith("cold") else "seconds"}
            keys |= {"memory": "peak_bytes"} if "peak_bytes" in ours else {}
            for figure, key in keys.items():
                super().check(f"{tables.title(ours)} / release, {figure}", ratio(ours, theirs, key))
        return records["bigkrr"]
