"""Heartbeat files that say who is working on something, and lapse when they die.

They ask only that a store lists a file once it is written, so they work alike on disks, servers and object stores.
"""

import json
import os
import random
import re
import socket
import threading
import time
import uuid
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from bigkrr.errors import StorageError
from bigkrr.progress import Progress
from bigkrr.storage.folder import PARTIAL_SUFFIX, Folder

BEAT_SECONDS = 2.0
LAPSE_SECONDS = 20.0
ABANDONED_SECONDS = 600.0  # A draft delays nobody, so its writer may be silent for longer.
LOOK_SECONDS = 0.25
DRAFT = "draft"
CLAIMED = re.compile(rf"\.+(bigkrr-(\w+)-[0-9a-f]{{12}})\.(.*\.)?{PARTIAL_SUFFIX[1:]}")


def heartbeat() -> dict[str, Any]:
    """Who this process is, and the time."""
    import psutil  # Loading a model does without it.

    return {
        "machine": _machine(),
        "pid": os.getpid(),
        "started": psutil.Process().create_time(),
        "time": time.time(),
    }


def is_alive(beat: dict[str, Any], lapse: float = LAPSE_SECONDS, may_pause: bool = False) -> bool:
    """Whether a heartbeat's process lives. On this machine it is looked up; elsewhere the beat's age tells."""
    import psutil

    if beat["machine"] == _machine():
        try:
            process = psutil.Process(beat["pid"])
            if abs(process.create_time() - beat["started"]) > 2 or process.status() == psutil.STATUS_ZOMBIE:
                return False
        except psutil.NoSuchProcess:
            return False
        if may_pause:
            return True
    return bool(abs(time.time() - beat["time"]) < lapse)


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


@dataclass(frozen=True)
class Claim:
    """One process's heartbeat file in a folder, and the draft that it keeps from being removed."""

    folder: Folder
    name: str

    @property
    def beat(self) -> str:
        return f".{self.name}{PARTIAL_SUFFIX}"

    @property
    def draft(self) -> Folder:
        return self.folder / f".{self.name}.{DRAFT}{PARTIAL_SUFFIX}"

    def require_held(self) -> None:
        if self.folder.read(self.beat) is None:
            raise StorageError(
                f"Another process took this one for dead, and removed its unfinished work in {self.folder}. "
                "Run it again, and see that the machines' clocks agree."
            )


@contextmanager
def claim(folder: Folder) -> Iterator[Claim]:
    """A place for a draft, which is removed at the end. So is all that dead processes have left in the folder."""
    with _claimed(folder, DRAFT) as ours:
        _other_holders(ours, may_pause=True)
        try:
            yield ours
        finally:
            with suppress(StorageError):  # It would hide the first failure.
                ours.draft.remove()


@contextmanager
def lease(
    folder: Folder, progress: Progress | None = None, subject: str = "", may_pause: bool = False
) -> Iterator[Claim]:
    """Be the only process to hold this subject in the folder, after waiting for a living holder to finish.

    Each signs first and looks second, so of any two at least one sees the other, and steps back. A holder that
    `may_pause` is waited for even while it is suspended.
    """
    pause = LOOK_SECONDS / 16
    while True:
        with _claimed(folder, f"lease{zlib.crc32(subject.encode(errors='replace')):08x}") as ours:
            began = time.monotonic()
            if not _other_holders(ours, may_pause):
                yield ours
                return
        if progress is not None:
            progress.report("waiting for another run of this fit")
        # On a slow store, or among many, a short pause would only meet the others again.
        pause = min(2 * pause, LOOK_SECONDS + 20 * (time.monotonic() - began))
        time.sleep(random.SystemRandom().uniform(0, 2 * pause))


@contextmanager
def _claimed(folder: Folder, kind: str) -> Iterator[Claim]:
    ours = Claim(folder, f"bigkrr-{kind}-{uuid.uuid4().hex[:12]}")

    def sign() -> None:
        folder.write(ours.beat, json.dumps(heartbeat()).encode())

    def renew() -> None:
        ours.require_held()  # A claim that has lapsed stays lost.
        sign()

    try:
        (folder / ours.beat).put(json.dumps(heartbeat()).encode())
        with beating(renew):
            yield ours
    finally:
        with suppress(StorageError):
            (folder / ours.beat).remove()


def _other_holders(ours: Claim, may_pause: bool) -> list[str]:
    """The living claims of the same kind. Dead ones of any kind are removed, with their drafts."""
    found: dict[tuple[str, str], list[str]] = {}
    for match in filter(None, map(CLAIMED.fullmatch, ours.folder.names())):
        found.setdefault((match[1], match[2]), []).append(match[0])
    holders = []
    for (name, kind), files in found.items():
        theirs, is_same_kind = Claim(ours.folder, name), kind in ours.name
        with suppress(StorageError):  # They may be another user's.
            if theirs == ours:
                continue
            if not _is_held(
                theirs, ABANDONED_SECONDS if kind == DRAFT else LAPSE_SECONDS, may_pause or not is_same_kind
            ):
                (ours.folder / theirs.beat).remove()  # First, so that its owner cannot publish half a draft.
                theirs.draft.abort_uploads()
                ours.folder.remove_all(files)
            elif is_same_kind:
                holders.append(name)
    return holders


def _is_held(theirs: Claim, lapse: float, may_pause: bool) -> bool:
    for pause in (0, LOOK_SECONDS, 2 * BEAT_SECONDS):  # A file that is being written reads as damaged.
        time.sleep(pause)
        if (beat := read_beat(theirs.folder, theirs.beat)) is not None:
            return is_alive(beat, lapse, may_pause)
        if not (theirs.folder / theirs.beat).exists():
            break
    return False


def _machine() -> str:
    """A name for the scope of process numbers. Containers and cloned machines may share a host name."""
    with suppress(OSError), open("/proc/sys/kernel/random/boot_id") as boot:
        return f"{socket.gethostname()} {os.readlink('/proc/self/ns/pid')} {boot.read().strip()}"
    return socket.gethostname()
