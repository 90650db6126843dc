"""What every command needs while it runs: a cluster if one is asked for, and someone to tell."""

import math
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from bigkrr.errors import FitInterrupted
from bigkrr.jobs.inputs import Inputs
from bigkrr.jobs.options import Settings
from bigkrr.progress import Listener, Progress, Update, display, format_seconds
from bigkrr.runtime.budget import one_disk_account
from bigkrr.runtime.connect import open_client


class Deadline:
    """A listener that stops the work once `seconds` have passed, unless it `is_lifted`."""

    def __init__(self, seconds: float | None) -> None:
        self._seconds, self._began, self.is_lifted = seconds or math.inf, time.monotonic(), False

    def __call__(self, update: Update) -> None:
        if self.seconds_left < 0 and not self.is_lifted:
            raise FitInterrupted(f"Stopped at --max-time {format_seconds(self._seconds)} ({update}).")

    @property
    def seconds_left(self) -> float:
        return self._seconds - (time.monotonic() - self._began)


@contextmanager
def open_context(
    settings: Settings, listener: Listener | None = None, deadline: Deadline | None = None
) -> Iterator[tuple[Inputs, Listener]]:
    """The job's inputs, which hold its client, and one listener that speaks to all of its listeners."""
    listeners: list[Listener] = [*filter(None, [listener]), deadline or Deadline(settings["max_time"])]

    def tell(update: Update) -> None:
        for each in listeners:
            each(update)

    with one_disk_account(), ExitStack() as stack:
        cluster = {name: settings[name] for name in ("workers", "scheduler_file", "memory_limit")}
        client = stack.enter_context(open_client(settings["scheduler"], **cluster))
        if settings["progress"]:
            listeners.insert(0, stack.enter_context(display()))
        yield Inputs(settings, client, Progress(tell)), tell
