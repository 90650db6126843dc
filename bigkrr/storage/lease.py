"""A heartbeat file that says who is working on something, and lapses when they die.

It saves work; it is not what keeps a work directory sound. Every file there is named by its content, replaced
whole and checksummed, so two runs that both believe that they hold a lease still cannot harm each other.
"""

import json
import os
import socket
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import psutil

from bigkrr.errors import StorageError
from bigkrr.progress import Progress
from bigkrr.storage.folder import Folder

BEAT_SECONDS = 2.0
LAPSE_SECONDS = 20.0
LOOK_SECONDS = 0.25
LEASE = "lease.json"


def heartbeat() -> dict[str, Any]:
    """Who this process is, and the time."""
    return {
        "machine": _machine(),
        "pid": os.getpid(),
        "started": psutil.Process().create_time(),
        "time": time.time(),
    }


def is_alive(beat: dict[str, Any]) -> bool:
    """On its own machine a process can be looked up; from elsewhere, only its last beat's age tells."""
    if beat["machine"] == _machine():
        try:
            process = psutil.Process(beat["pid"])
            if abs(process.create_time() - beat["started"]) > 2 or process.status() == psutil.STATUS_ZOMBIE:
                return False
        except psutil.NoSuchProcess:
            return False
    return bool(abs(time.time() - beat["time"]) < LAPSE_SECONDS)


def read_beat(folder: Folder, name: str) -> dict[str, Any] | None:
    """A heartbeat file's content, or `None` if it is missing or damaged."""
    with suppress(ValueError, TypeError):
        beat = json.loads(folder.read(name) or b"")
        if all(isinstance(beat[key], type(value)) for key, value in heartbeat().items() if key in beat):
            return beat if set(heartbeat()) <= set(beat) else None
    return None


@contextmanager
def beating(beat: Callable[[], None], seconds: float = BEAT_SECONDS) -> Iterator[None]:
    """Call `beat` now and then from a thread of its own."""
    over = threading.Event()

    def keep_beating() -> None:
        while not over.wait(seconds):
            with suppress(StorageError):  # The work itself will report failing storage.
                beat()

    thread = threading.Thread(target=keep_beating, name="bigkrr-heartbeat", daemon=True)
    thread.start()
    try:
        yield
    finally:
        over.set()
        thread.join()


@contextmanager
def lease(folder: Folder, progress: Progress) -> Iterator[None]:
    """Hold the folder's lease, after waiting for a living holder to finish."""
    token = uuid.uuid4().hex

    def sign() -> None:
        folder.write(LEASE, json.dumps({**heartbeat(), "token": token}).encode())

    while (holder := read_beat(folder, LEASE)) is None or holder.get("token") != token:
        if holder is not None and is_alive(holder):
            progress.report("waiting for another run of this fit")
            time.sleep(LOOK_SECONDS)
        else:
            sign()
    try:
        with beating(sign):
            yield
    finally:
        with suppress(StorageError):
            (folder / LEASE).remove()


def _machine() -> str:
    """Containers may share a host name but not their process numbers."""
    with suppress(OSError):
        return f"{socket.gethostname()} {os.readlink('/proc/self/ns/pid')}"
    return socket.gethostname()
