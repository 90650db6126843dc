"""How a fit tells its caller where it is, and how the caller stops it."""

import logging
import sys
import threading
import time
from bisect import bisect_right
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import TypeVar

T = TypeVar("T")

logger = logging.getLogger("bigkrr")

PULSE_SECONDS = 0.5
LINE_SECONDS = 5
REPEAT_SECONDS = 60  # After so long, a log may repeat a line, to show that the work goes on.
TRUSTED_FRACTION = 0.3  # Of a solve. Before that, its pace says less than the plan does.


@dataclass(frozen=True)
class Update:
    """Where a fit is now."""

    phase: str
    fraction: float | None = None  # of this phase
    iteration: int | None = None
    residual: float | None = None
    seconds_left: float | None = None  # `None` while it is unknown
    note: str | None = None  # such as the best score so far
    step: "Update | None" = None  # the step of a larger piece of work that this phase belongs to
    is_total: bool = False  # whether `seconds_left` runs to the end of the work, and not only of this phase

    def __str__(self) -> str:
        parts = [self.phase]
        if self.iteration is not None:
            parts.append(f"iteration {self.iteration}")
        elif self.fraction is not None:
            parts.append(f"{self.fraction:.0%}")
        if self.residual is not None:
            parts.append(f"residual {self.residual:.1e}")
        if self.note:
            parts.append(self.note)
        if self.seconds_left is not None and self.seconds_left >= 1:
            parts.append(
                f"{format_seconds(self.seconds_left)} left{'' if self.is_total else ' in this phase'}"
            )
        return ", ".join(parts)


Listener = Callable[[Update], None]


class _Pace:
    """Estimates when a rising fraction will reach 1."""

    def __init__(self) -> None:
        self._times: list[float] = []
        self._fractions: list[float] = []

    def end(self, fraction: float | None) -> float | None:
        """The expected time of the end, by the slower of the whole run's pace and its later half's."""
        if fraction is None:
            return None
        now, times, fractions = time.monotonic(), self._times, self._fractions
        if not times or fraction <= fractions[0] or fraction < fractions[-1] / 2:  # It has begun again.
            self._times, self._fractions = [now], [fraction]
            return None
        starts = 0, max(bisect_right(times, (times[0] + now) / 2) - 1, 0)
        if now - times[-1] > (now - times[0]) / 100 or fraction >= 1:
            times.append(now)
            fractions.append(fraction)
        if fraction <= fractions[starts[1]]:
            return None
        return now + max(1 - fraction, 0) * max((now - times[i]) / (fraction - fractions[i]) for i in starts)


class Progress:
    """Passes updates to the log and to a listener, which may raise `FitInterrupted` to stop the fit."""

    def __init__(self, listener: Listener | None = None, is_logged: bool = True) -> None:
        self._listener, self._is_logged = listener, is_logged
        self._latest = Update("starting")
        self._last_told = time.monotonic()
        self._lock = threading.Lock()
        self._step: Update | None = None
        self._phase_pace, self._step_pace = _Pace(), _Pace()
        # When the latest phase, the planned fit and all the steps are expected to end.
        self._phase_end: float | None = None
        self._plan_end: float | None = None
        self._steps_end: float | None = None
        self._last_phase: str | None = None

    def report(
        self,
        phase: str,
        fraction: float | None = None,
        iteration: int | None = None,
        residual: float | None = None,
        seconds_left: float | None = None,
    ) -> None:
        """Announce a phase, and how far it is. `seconds_left` replaces the estimate from the fraction's pace."""
        if self._step is None:
            self._step_pace = _Pace()
        if phase != self._latest.phase:
            self._phase_pace = _Pace()
        self._phase_end = (
            self._phase_pace.end(fraction) if seconds_left is None else time.monotonic() + seconds_left
        )
        self._announce(Update(phase, fraction, iteration, residual, step=self._step))

    @contextmanager
    def expecting(self, seconds: float, last_phase: str | None = None) -> Iterator[None]:
        """Enclose a fit that is planned to take `seconds`. Its phases then report the whole fit's time left."""
        self._plan_end, self._last_phase = time.monotonic() + seconds, last_phase
        try:
            yield
        finally:
            self._plan_end = self._last_phase = None

    @contextmanager
    def within(
        self,
        phase: str,
        fraction: float | None = None,
        note: str | None = None,
        seconds_left: float | None = None,
        is_even: bool = True,
    ) -> Iterator[None]:
        """One step of a larger piece of work, of which `fraction` is done. Displays show it alone.

        Steps with no report between them belong together, whatever their phases, and share one time left. That is
        `seconds_left`, or else follows from their pace, if the fraction `is_even` in time.
        """
        if self._step is not None:
            self.report(phase, fraction)
            yield
            return
        self._phase_end, self._steps_end = None, self._step_pace.end(fraction if is_even else None)
        if seconds_left is not None:
            self._steps_end = time.monotonic() + seconds_left
        self._step = Update(phase, fraction, note=note)
        try:
            self._announce(self._step)
            yield
        finally:
            self._step = None

    def wait(self, phase: str, work: Callable[[], T]) -> T:
        """Run one long library call beside this thread, which can still be stopped. The call then runs out unheeded."""
        self.report(phase)
        outcome = in_background(work)
        while not wait([outcome], PULSE_SECONDS).done:
            self._tell()
        return outcome.result()

    def follow(self, other: "Progress") -> None:
        """Tell the other's listener from now on."""
        self._listener = other._listener

    def pulse(self) -> None:
        """Repeat the latest update during a long step, so that the listener can stop it."""
        if time.monotonic() - self._last_told > PULSE_SECONDS:
            self._tell()

    def _announce(self, update: Update) -> None:
        is_news = update.step is None and update.phase != (self._latest.step or self._latest).phase
        if self._is_logged:
            logger.log(logging.INFO if is_news else logging.DEBUG, "%s", update)
        self._latest = update
        self._tell()

    def _tell(self) -> None:
        self._last_told = time.monotonic()
        if self._listener is not None:
            with self._lock:
                self._listener(self._timed(self._latest))

    def _timed(self, update: Update) -> Update:
        """The update with its time left as of now. A past end is unknown, and no whole ends before a part."""
        now = time.monotonic()
        phase, plan, steps = (
            None if end is None or end < now else end - now
            for end in (self._phase_end, self._plan_end, self._steps_end)
        )
        is_last = update.phase == self._last_phase
        if is_last and (update.fraction or 0) >= TRUSTED_FRACTION:
            plan = None
        inner = max(filter(None, (phase, plan)), default=None)
        is_total = is_last or plan is not None
        if self._step is not None:
            longest = max(filter(None, (inner, steps)), default=None)
            step = replace(self._step, seconds_left=longest, is_total=longest == steps or is_total)
            if update.step is None:
                return step
            update = replace(update, step=step)
        return replace(update, seconds_left=inner, is_total=is_total)


def in_background(work: Callable[[], T]) -> Future[T]:
    """Run `work` on a daemon thread. A pool's thread would keep the process alive for an abandoned call."""
    outcome: Future[T] = Future()

    def run() -> None:
        try:
            outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=run, name="bigkrr-background", daemon=True).start()
    return outcome


@contextmanager
def track(progress: bool | Listener) -> Iterator[Progress]:
    """The `Progress` for an estimator's `progress` parameter."""
    if callable(progress):
        yield Progress(progress)
    elif progress:
        with display() as listener:
            yield Progress(listener)
    else:
        yield Progress()


@contextmanager
def display() -> Iterator[Listener]:
    """Show updates on standard error: a live bar on a terminal, occasional lines elsewhere."""
    from rich import progress as bars
    from rich.console import Console

    console = Console(stderr=True)
    if not (console.is_terminal or console.is_jupyter):
        yield _outermost(_occasionally(lambda update: console.out(str(update), highlight=False)))
        return
    columns = bars.SpinnerColumn(), bars.BarColumn(), bars.TextColumn("{task.description}", markup=False)
    # Lines for the same terminal go above the bar, or each would leave a copy of the bar behind.
    shares_terminal = console.is_terminal and sys.stdout.isatty()
    with bars.Progress(*columns, console=console, transient=True, redirect_stdout=shares_terminal) as bar:
        task = bar.add_task("starting", total=1)
        yield _outermost(
            lambda update: bar.update(
                task, description=str(update), completed=min(update.fraction or 0, 0.999)
            )
        )


def _outermost(listener: Listener) -> Listener:
    return lambda update: listener(update.step or update)


def _occasionally(listener: Listener) -> Listener:
    """Pass on the first update of each phase, and then one that says something new every few seconds."""
    shown, last = Update(""), 0.0

    def throttled(update: Update) -> None:
        nonlocal shown, last
        pause = REPEAT_SECONDS if str(update) == str(shown) else LINE_SECONDS
        if update.phase != shown.phase or time.monotonic() - last > pause:
            shown, last = update, time.monotonic()
            listener(update)

    return throttled


def format_seconds(seconds: float) -> str:
    for unit, size in (("days", 86_400), ("h", 3_600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:,.1f} {unit}"
    return f"{seconds:.2g} s" if seconds < 10 else f"{seconds:.0f} s"


def format_bytes(size: float) -> str:
    for unit, scale in (("PB", 1e15), ("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if size >= scale:
            return f"{size / scale:.3g} {unit}" if size < 999 * scale else f"{size / scale:.0f} {unit}"
    return f"{size:.0f} B"
