"""A TCP relay to the API server that can silently drop its connections, as a NAT does."""

import asyncio
import contextlib

from hack.cluster.layout import API_PORT

PORT = API_PORT + 1


class ApiRelay:
    def __init__(self) -> None:
        self._generation = 0

    async def serve(self) -> asyncio.Server:
        return await asyncio.start_server(self._connect, "127.0.0.1", PORT)

    def stall(self) -> None:
        """The present connections stay open, and carry nothing more. New ones work."""
        self._generation += 1

    async def _connect(self, requests: asyncio.StreamReader, client: asyncio.StreamWriter) -> None:
        generation = self._generation

        async def copy(source: asyncio.StreamReader, sink: asyncio.StreamWriter) -> None:
            with contextlib.suppress(OSError):
                while data := await source.read(2**16):
                    if generation == self._generation:
                        sink.write(data)
            if generation == self._generation or source is requests:
                sink.close()

        with contextlib.closing(client), contextlib.suppress(OSError, asyncio.CancelledError):
            answers, server = await asyncio.open_connection("127.0.0.1", API_PORT)
            with contextlib.closing(server):
                await asyncio.gather(copy(requests, server), copy(answers, client))
