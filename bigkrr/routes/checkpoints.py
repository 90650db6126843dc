"""The last iterate of a solve, kept in the work directory."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np

from bigkrr.errors import BigKRRError
from bigkrr.progress import Progress
from bigkrr.storage.chunks import read_record, write_record
from bigkrr.storage.folder import Folder
from bigkrr.storage.lease import lease

NAME = "checkpoint"
TIME_SHARE = 0.05  # Of a solve, at most, goes into checkpoints.

State = dict[str, Any]  # Arrays and numbers, with "n_iter" among them.


@contextmanager
def checkpoints(
    folder: Folder | None, progress: Progress, state: Callable[[], State], restore: Callable[[State], None]
) -> Iterator[Callable[[], None]]:
    """Restore what an earlier run left, and yield what to call after each step. However it ends, it is saved."""
    if folder is None:
        yield lambda: None
        return
    saved, due = 0, 0.0

    def save() -> None:
        nonlocal saved, due
        began, now = time.monotonic(), state()
        if now["n_iter"] != saved and all(np.isfinite(value).all() for value in now.values()):
            write_record(folder, NAME, **now)
            saved, due = now["n_iter"], began + (time.monotonic() - began) / TIME_SHARE

    with lease(folder, progress):
        if record := read_record(folder, NAME):
            restore(record)
        saved = state()["n_iter"]
        try:
            yield lambda: save() if time.monotonic() >= due else None
        except BaseException:
            with suppress(BigKRRError):  # The first failure is the one to report.
                save()
            raise
        save()
