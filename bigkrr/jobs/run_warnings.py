"""The warnings of the runs in this process, kept for their status files.

Python has one hook for warnings in a process, and a worker may drive several jobs at once. So they share the hook.
"""

import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_lock = threading.RLock()
_kept: dict[int, list[str]] = {}  # By the thread that drives the run.
_show = warnings.showwarning  # The hook that this module's has replaced.


@contextmanager
def keeping_warnings(messages: list[str]) -> Iterator[None]:
    """Add each warning of the block to `messages`, once. It is still shown."""
    global _show
    with _lock:
        if warnings.showwarning is not _keep_and_show:
            _show, warnings.showwarning = warnings.showwarning, _keep_and_show
        _kept[threading.get_ident()] = messages
        _forget_shown()
    try:
        yield
    finally:
        with _lock:
            _kept.pop(threading.get_ident(), None)
            if not _kept and warnings.showwarning is _keep_and_show:
                warnings.showwarning = _show


def _keep_and_show(message: Warning | str, *details: Any, **more: Any) -> None:
    """A warning from a thread that drives no run, such as a reader's, goes to all the runs."""
    with _lock:
        runs = [_kept[thread]] if (thread := threading.get_ident()) in _kept else list(_kept.values())
        lacking = [messages for messages in runs if str(message) not in messages]
        for messages in lacking:
            messages.append(str(message))
        _forget_shown()
    if lacking or not runs:
        _show(message, *details, **more)


def _forget_shown() -> None:
    """Python shows a warning once in a process, which would hide it from the next run. This resets that record."""
    with warnings.catch_warnings():
        pass
