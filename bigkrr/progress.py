"""How a fit tells its caller where it is, and how the caller stops it."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

logger = logging.getLogger("bigkrr")

PULSE_SECONDS = 0.5


@dataclass(frozen=True)
class Update:
    """Where a fit is now."""

    phase: str
    fraction: float | None = None  # of this phase
    iteration: int | None = None
    residual: float | None = None
    seconds_left: float | None = None  # in this phase

    def __str__(self) -> str:
        parts = [self.phase]
        if self.iteration is not None:
            parts.append(f"iteration {self.iteration}")
        elif self.fraction is not None:
            parts.append(f"{self.fraction:.0%}")
        if self.residual is not None:
            parts.append(f"residual {self.residual:.1e}")
        if self.seconds_left is not None:
            parts.append(f"{format_seconds(self.seconds_left)} left")
        return ", ".join(parts)


Listener = Callable[[Update], None]


class Progress:
    """Passes updates to the log and to a listener, which may raise `FitInterrupted` to stop the fit."""

    def __init__(self, listener: Listener | None = None) -> None:
        self._listener = listener
        self._latest = Update("starting")
        self._phase_began = self._last_told = time.monotonic()
        self._lock = threading.Lock()

    def report(
        self,
        phase: str,
        fraction: float | None = None,
        iteration: int | None = None,
        residual: float | None = None,
    ) -> None:
        now = time.monotonic()
        is_new = phase != self._latest.phase
        if is_new:
            self._phase_began = now
        seconds_left = None
        if fraction and not is_new:
            seconds_left = (now - self._phase_began) * max(1 - fraction, 0) / fraction
        self._latest = Update(phase, fraction, iteration, residual, seconds_left)
        logger.log(logging.INFO if is_new else logging.DEBUG, "%s", self._latest)
        self._tell()

    def pulse(self) -> None:
        """Repeat the latest update during a long step, so that the listener can stop it."""
        if time.monotonic() - self._last_told > PULSE_SECONDS:
            self._tell()

    def _tell(self) -> None:
        self._last_told = time.monotonic()
        if self._listener is not None:
            with self._lock:
                self._listener(self._latest)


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
        yield _occasionally(lambda update: console.out(str(update), highlight=False))
        return
    columns = bars.SpinnerColumn(), bars.BarColumn(), bars.TextColumn("{task.description}", markup=False)
    with bars.Progress(*columns, console=console, transient=True, redirect_stdout=False) as bar:
        task = bar.add_task("starting", total=1)
        yield lambda update: bar.update(
            task, description=str(update), completed=min(update.fraction or 0, 0.999)
        )


def _occasionally(listener: Listener, seconds: float = 5) -> Listener:
    """Pass on the first two updates of each phase, then one every few seconds."""
    phase, count, last = "", 0, 0.0

    def throttled(update: Update) -> None:
        nonlocal phase, count, last
        count = count + 1 if update.phase == phase else 1
        phase = update.phase
        if count <= 2 or time.monotonic() - last > seconds:
            last = time.monotonic()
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
