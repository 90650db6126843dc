"""How any command ends: its exit status, its errors and warnings, and the signals that stop it."""

import signal
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import takewhile
from typing import Any

import click

from bigkrr.cli.printing import forget_warnings, say, say_json, say_warning
from bigkrr.errors import BigKRRError, FitInterrupted, InputError, redact

BAD_INPUT, FAILURE = 2, 1
AS_JSON = "bigkrr.as_json"


class _Stops:
    """A signal stops a command wherever it is, unless it `must_wait`. It then does so at the next `poll`."""

    must_wait: Callable[[], bool] = staticmethod(lambda: False)
    pending: FitInterrupted | None = None

    def poll(self, *_: object) -> None:
        if self.pending is not None:
            raise self.pending


stops = _Stops()


class Commands(click.Group):
    """The `bigkrr` group. It turns errors, warnings and signals into messages and an exit status."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        forget_warnings()
        # A usage error comes before the flag is parsed.
        ctx.meta[AS_JSON] = "--json" in takewhile(lambda word: word != "--", args)
        with _reporting_errors(ctx.meta[AS_JSON]):
            return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        with _reporting_errors(ctx.meta[AS_JSON]), _stopping_on_signals(), warnings.catch_warnings():
            warnings.showwarning = _show_warning
            return super().invoke(ctx)


@contextmanager
def _reporting_errors(as_json: bool) -> Iterator[None]:
    try:
        yield
    except (BrokenPipeError, click.exceptions.Exit):
        raise  # click ends quietly.
    except Exception as error:
        message = _describe(error)
        if as_json:
            kind = "UsageError" if isinstance(error, click.UsageError) else type(error).__name__
            say_json({"error": {"type": kind, "message": message}})
        if not isinstance(error, BigKRRError | OSError | MemoryError):
            raise  # click explains a usage error, and a bug deserves its traceback.
        say(f"Error: {message}", to_stderr=True)
        raise click.exceptions.Exit(BAD_INPUT if isinstance(error, InputError) else FAILURE) from None


def _describe(error: Exception) -> str:
    if isinstance(error, MemoryError):
        return "The machine ran out of memory. Give a --memory-limit that it has free."
    return redact(error.format_message() if isinstance(error, click.ClickException) else str(error))


def _show_warning(message: Warning | str, *details: Any, **more: Any) -> None:
    say_warning(redact(str(message)))


@contextmanager
def _stopping_on_signals() -> Iterator[None]:
    """The first SIGTERM, SIGHUP or Ctrl-C lets a fit checkpoint; a second one ends the process at once."""

    def stop(number: int, frame: Any) -> None:
        for each in earlier:  # A closing terminal sends SIGHUP twice.
            signal.signal(each, signal.SIG_IGN if each.name == "SIGHUP" else signal.SIG_DFL)
        stops.pending = FitInterrupted(f"Stopped by {signal.Signals(number).name}.")
        if not stops.must_wait():
            stops.poll()

    stops.pending, stops.must_wait = None, lambda: False
    numbers = [signal.SIGINT, signal.SIGTERM]
    # Under nohup, SIGHUP stays ignored.
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:
        numbers.append(signal.SIGHUP)
    is_main = threading.current_thread() is threading.main_thread()
    earlier = {number: signal.signal(number, stop) for number in numbers if is_main}
    try:
        yield
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)
