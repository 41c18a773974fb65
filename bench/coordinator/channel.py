"""Sends pickled messages over a socket, between the coordinator and the simulated pods."""

import asyncio
import pickle
import socket
from collections.abc import AsyncIterator
from typing import Any

_LENGTH_BYTES = 4
_BATCH_BYTES = 1 << 16


class Channel:
    """One end. Small messages share a write, since Ray's system calls are measured separately."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self.writer = reader, writer
        self._batch = bytearray()

    @classmethod
    async def over(cls, connection: socket.socket) -> "Channel":
        return cls(*await asyncio.open_connection(sock=connection, limit=1 << 20))

    def send(self, *message: Any) -> None:
        if not self._batch:
            asyncio.get_running_loop().call_soon(self._flush)
        data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        self._batch += len(data).to_bytes(_LENGTH_BYTES, "big")
        self._batch += data
        if len(self._batch) > _BATCH_BYTES:
            self._flush()

    async def messages(self) -> AsyncIterator[tuple[Any, ...]]:
        """Every message, until the other end closes."""
        try:
            while True:
                size = int.from_bytes(await self._reader.readexactly(_LENGTH_BYTES), "big")
                yield pickle.loads(await self._reader.readexactly(size))
        except (asyncio.IncompleteReadError, ConnectionError):
            return

    def _flush(self) -> None:
        batch, self._batch = self._batch, bytearray()
        if not self.writer.is_closing():
            self.writer.write(batch)
