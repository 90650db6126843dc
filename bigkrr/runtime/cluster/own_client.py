"""The client that bigkrr opens when it is given an address."""

import asyncio
from contextlib import suppress
from typing import Any

from distributed import Client


class OwnClient(Client):
    """It connects in bounded time, or leaves nothing behind.

    Dask leaves a client that fails to connect to the garbage collector, which can deadlock a later one.
    """

    def start(self, **options: Any) -> None:
        try:
            super().start(**options)
        except BaseException:
            self.discard()
            raise

    def discard(self) -> None:
        with suppress(OSError):  # A dead scheduler must not hide the error that reported it.
            self.close(timeout=5)
        self.status = "closed"
        self._loop_runner.stop()  # `close` leaves the thread if it fails, or if nothing had begun.

    async def _start(self, *arguments: Any, **options: Any) -> Any:
        try:  # Dask's timeout does not cover a port that accepts and then says nothing.
            return await asyncio.wait_for(super()._start(*arguments, **options), 2 * self._timeout + 1)
        except TimeoutError:
            raise OSError("it does not answer") from None
