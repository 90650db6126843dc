"""A relay on loopback that gives a TCP connection the delay and the rate of a distant link."""

import asyncio
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from urllib.parse import urlsplit


@contextmanager
def slow_link(address: str, round_trip: float, bytes_a_second: float) -> Iterator[str]:
    """An address that leads to this one. All its connections share the rate in each direction."""
    target, loop = urlsplit(address), asyncio.new_event_loop()
    free_at = {"up": 0.0, "down": 0.0}

    async def carry(reader: asyncio.StreamReader, writer: asyncio.StreamWriter, direction: str) -> None:
        arrival = 0.0
        with closing(writer), suppress(OSError):
            while content := await reader.read(65_536):
                free_at[direction] = max(free_at[direction], time.monotonic()) + len(content) / bytes_a_second
                arrival = free_at[direction] + round_trip / 2
                loop.call_at(arrival, writer.write, content)
            await asyncio.sleep(arrival + 0.001 - time.monotonic())

    async def serve(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        await asyncio.sleep(round_trip)  # The handshake.
        far_reader, far_writer = await asyncio.open_connection(target.hostname, target.port)
        await asyncio.gather(carry(reader, far_writer, "up"), carry(far_reader, writer, "down"))

    server = loop.run_until_complete(asyncio.start_server(serve, "127.0.0.1", 0))
    (thread := threading.Thread(target=loop.run_forever, daemon=True)).start()
    try:
        yield f"tcp://127.0.0.1:{server.sockets[0].getsockname()[1]}"
    finally:
        loop.call_soon_threadsafe(server.close)
        loop.call_soon_threadsafe(loop.call_later, 0.5, loop.stop)  # Lets the connections end.
        thread.join()
        loop.close()
