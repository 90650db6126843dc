"""How a fit tells its caller where it is, and how the caller stops it."""

import logging
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeVar

T = TypeVar("T")

logger = logging.getLogger("bigkrr")

PULSE_SECONDS = 0.5
LINE_SECONDS = 5
REPEAT_SECONDS = 60  # After so long, a log may repeat a line, to show that the work goes on.


@dataclass(frozen=True)
class Update:
    """Where a fit is now."""

    phase: str
    fraction: float | None = None  # of this phase
    iteration: int | None = None
    residual: float | None = None
    seconds_left: float | None = None  # in this phase, or in all the steps of `Progress.within`
    note: str | None = None  # such as the best score so far
    step: "Update | None" = None  # the step of a larger piece of work that this phase belongs to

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
            parts.append(f"{format_seconds(self.seconds_left)} left")
        return ", ".join(parts)


Listener = Callable[[Update], None]


class Progress:
    """Passes updates to the log and to a listener, which may raise `FitInterrupted` to stop the fit."""

    def __init__(self, listener: Listener | None = None, is_logged: bool = True) -> None:
        self._listener, self._is_logged = listener, is_logged
        self._latest = Update("starting")
        self._phase_began = self._last_told = time.monotonic()
        self._lock = threading.Lock()
        self._step: Update | None = None
        self._first_step: tuple[float, float] | None = None  # When it began, and at which fraction.

    def report(
        self,
        phase: str,
        fraction: float | None = None,
        iteration: int | None = None,
        residual: float | None = None,
    ) -> None:
        if self._step is not None:
            self._announce(Update(phase, fraction, iteration, residual, step=self._step))
            return
        now, self._first_step = time.monotonic(), None
        is_new = phase != self._latest.phase
        if is_new:
            self._phase_began = now
        seconds_left = None
        if fraction and not is_new:
            seconds_left = (now - self._phase_began) * max(1 - fraction, 0) / fraction
        self._announce(Update(phase, fraction, iteration, residual, seconds_left))

    @contextmanager
    def within(self, phase: str, fraction: float | None = None, note: str | None = None) -> Iterator[None]:
        """One step of a larger piece of work, of which `fraction` is done. Displays show it alone.

        Steps with no report between them belong together, whatever their phases, and share one time left.
        """
        if self._step is not None:
            self.report(phase, fraction)
            yield
            return
        now, done = time.monotonic(), fraction or 0.0
        if self._first_step is None or done <= self._first_step[1]:
            self._first_step = now, done
        self._phase_began, first = self._first_step
        seconds_left = (now - self._phase_began) * max(1 - done, 0) / (done - first) if done > first else None
        self._announce(Update(phase, fraction, seconds_left=seconds_left, note=note))
        self._step = self._latest
        try:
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
                self._listener(self._latest)


def in_background(work: Callable[[], T]) -> Future[T]:
    """On a daemon thread: a pool's would keep the process alive for a call that nobody waits for any more."""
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
