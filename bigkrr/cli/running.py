"""How any command ends: its exit status, its errors and warnings, and the signals that stop it."""

import signal
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import click

from bigkrr.cli.printing import say
from bigkrr.errors import BigKRRError, FitInterrupted, InputError, redact

BAD_INPUT, FAILURE = 2, 1


class Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            with _stopping_on_signals(), warnings.catch_warnings():
                warnings.showwarning = _show_warning
                return super().invoke(ctx)
        except BrokenPipeError:
            raise  # click ends quietly.
        except MemoryError:
            message, status = (
                "The machine ran out of memory. Give a --memory-limit that it has free.",
                FAILURE,
            )
        except (BigKRRError, OSError) as error:
            message, status = redact(str(error)), BAD_INPUT if isinstance(error, InputError) else FAILURE
        say(f"Error: {message}", to_stderr=True)
        raise click.exceptions.Exit(status)


def _show_warning(message: Warning | str, *details: Any, **more: Any) -> None:
    say(f"Warning: {message}", to_stderr=True)


@contextmanager
def _stopping_on_signals() -> Iterator[None]:
    """The first SIGTERM or Ctrl-C lets a fit checkpoint; a second one ends the process at once."""

    def stop(number: int, frame: Any) -> None:
        for each in earlier:
            signal.signal(each, signal.SIG_DFL)
        raise FitInterrupted(f"Stopped by {signal.Signals(number).name}.")

    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    earlier = {number: signal.signal(number, stop) for number in numbers}
    try:
        yield
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)
